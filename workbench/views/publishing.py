"""`workbench publish`: runs as a static site."""

import html
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import nbformat

from workbench.common.files import decoded, replacing_folder, slug, write_atomically
from workbench.config.notebooks import NOTEBOOKS
from workbench.config.parameter_files import parameters_text
from workbench.config.paths import INPUTS
from workbench.errors import InputError
from workbench.runs.record import BUNDLE, NOTEBOOK, RECORD, REPORT, SITE_MARK, RunRecord, current_record, find_runs
from workbench.views import pages


def publish(sources: Sequence[Path], site: Path) -> Path:
    if site.exists() and (site.is_file() or (any(site.iterdir()) and not (site / SITE_MARK).exists())):
        raise InputError(f"{site} exists and is not a published site; choose a new or empty folder")
    if any(site.absolute() in (source.absolute(), *source.absolute().parents) for source in sources):
        raise InputError(f"{site} holds the runs that would be published into it")
    folders = list(dict.fromkeys(folder for source in sources for folder in find_runs(source)))
    if not folders:
        raise InputError(f"there are no runs in {', '.join(map(str, sources))}")
    with replacing_folder(site) as draft:
        names: dict[Path, str] = {}
        for folder in folders:
            name = slug(*folder.absolute().name.split("-"))
            while name in names.values():
                name += "_"
            names[folder.resolve()] = name
        for folder in list(names):
            try:
                current_record(folder)
            except InputError as error:
                print(f"Left out: {error}")
                del names[folder]
        entries = [_publish_run(folder, draft / name, names) for folder, name in names.items()]
        entries.sort(key=lambda entry: entry.record.started, reverse=True)
        (draft / pages.INDEX).write_text(without_home(pages.index_html(entries)))
        (draft / ".nojekyll").touch()  # or GitHub Pages hides names that start with an underscore
        (draft / SITE_MARK).touch()
        for kept in (".git", "CNAME"):
            if (site / kept).exists():
                (site / kept).rename(draft / kept)
    return site / pages.INDEX


def without_home(text: str) -> str:
    """Cut every path under a home folder down to its last part."""
    homes = "|".join([re.escape(str(Path.home())), r"/(?:home|Users)/[^/\s\"'<>,]+", "~"])
    folder = r"""[^/\n\t"'<>,\\]*[^/\s"'<>,\\]/"""  # it may hold spaces, but not end in one
    # Not after a letter or digit, which also keeps it out of base64.
    return re.sub(rf"(?<![\w+/])(?:{homes})/(?:{folder})*", "", text)


def _publish_run(folder: Path, page: Path, names: Mapping[Path, str]) -> pages.Entry:
    """`names` gives the page of each run on the site."""
    record = current_record(folder)
    images = [path.relative_to(folder).as_posix() for path in folder.glob("figures/**/*.png")]
    for name in [*pages.data_files(folder), *images]:
        content = (folder / name).read_bytes()
        write_atomically(page / name, content if name.endswith((".png", ".pdf")) else without_home(decoded(content)))
    write_atomically(page / RECORD, without_home(record.model_dump_json(indent=2)))
    parameters, needs = _to_reproduce(record, names)
    write_atomically(page / "parameters.yaml", without_home(parameters_text(parameters)))
    # A run that was started again and then killed still holds the notebook of its earlier attempt.
    has_notebook = (folder / NOTEBOOK).exists() and (record.status == "complete" or record.error)
    notebook = nbformat.read(folder / NOTEBOOK, as_version=4) if has_notebook else None
    command = shlex.join(
        ["workbench", "run", record.notebook if record.notebook in NOTEBOOKS else NOTEBOOK, "-f", "parameters.yaml"]
    )
    if record.notebook == BUNDLE:
        command, needs = "python run.py", ["It runs in the folder that `workbench bundle` wrote, which is not here."]

    def relinked(link: re.Match[str]) -> str:
        name = names.get((folder / unquote(html.unescape(link[1]))).resolve().parent)
        return f'<a href="../{name}/{REPORT}">{link[2]}</a>' if name else link[2]

    text = pages.report_html(page, record, notebook, command=command, needs=needs)
    write_atomically(page / REPORT, without_home(re.sub(r'<a class="run" href="([^"]*)">(.*?)</a>', relinked, text)))
    return pages.Entry(page, page.name, record)


def _to_reproduce(record: RunRecord, names: Mapping[Path, str]) -> tuple[dict[str, Any], list[str]]:
    """The parameters, and a sentence for each other thing that it needs."""
    defaults = NOTEBOOKS[record.notebook]().model_dump() if record.notebook in NOTEBOOKS else {}
    chosen = {name: value for name, value in record.parameters.items() if defaults.get(name, ...) != value}
    if "threads" in defaults and record.threads:  # by default it is whatever the machine has
        chosen["threads"] = record.threads
    files = [
        each
        for name in INPUTS
        for each in (chosen[name] if isinstance(chosen.get(name), list) else [chosen.get(name)])
        if each
    ]
    needs = []
    if record.inputs:
        chosen["runs"] = [f"../{names[path]}" if path in names else str(path) for path in map(Path, record.inputs)]
        files = [*chosen.get("logs", []), *(path for path in record.inputs if Path(path) not in names)]
        needs += ["It reads other runs from the folders beside this one, so copy the whole site."]
    elif record.notebook == "compare" and not files:
        needs += ["It compares the runs under outputs/, and this report does not say which those were."]
    if files := [
        each for each in files if each not in chosen.get("model", []) or each.lower().endswith((".pt2", ".onnx"))
    ]:
        needs += [f"It also needs these, which are not on this site: {', '.join(files)}."]
    if chosen.get("rpc_key"):
        needs += [f"It needs a tracker with a device under the key {chosen['rpc_key']}."]
    if defaults:
        needs += [f"If this notebook's code was edited, name {NOTEBOOK} in place of {record.notebook}."]
    return chosen, needs
