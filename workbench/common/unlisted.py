"""Tells which files we wrote in a folder that has no listing, from its own metadata and format.

The releases before listings wrote such folders. Their names are spelled out here, because they can no longer change.
"""

import html
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

_SEARCH = ["trials.csv", "database/baselines.json", "database/schedule.txt"] + [
    f"{folder}/{name}.json"
    for folder in ("database", "best")
    for name in ("database_workload", "database_tuning_record", "algorithms")
]
_TABLES = {
    "tuning": "algorithms failures gains knobs operators searches strategies strategy_summary tasks trials",
    "network_benchmark": "ablation int8 kernels layers losses results_on_earlier_machine sizes targets",
    "vm_profiler": "books calls fallbacks operators",
    "decoding": "bandwidth breakdown perplexity",
    "texture_conv2d": "texture traffic",
    "hvx_elementwise": "modelled products",
    "compiler_passes": "passes",
    "kernel_lab": "inner_loops network profile roofline search_trials sweep",
    "compare": "changes differences logs ranking runs",
}
_OTHERS = {
    "tuning": [*_SEARCH, "logs/meta_schedule.log", "logs/search_profile.txt"],
    "texture_conv2d": _SEARCH,
    "vm_profiler": ["trace.json"],
    "hvx_elementwise": ["hvx.tsv", *(f"configurations/*/{name}" for name in ("lowered.py", "kernel.*"))],
}


def listing(folder: Path, kind: str) -> dict[str, list[int]]:
    """Each name with its checksums, which only some exports give."""
    if kind == "export":
        return _export(folder)
    readers = {"run": _run, "search": _search, "site": _site, "index": _index, "dump": _dump}
    return {name: [] for name in readers[kind](folder) if (folder / name).is_file()} if kind in readers else {}


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _json(path: Path, *keys: str) -> dict[str, Any]:
    """Empty unless the file holds an object with these keys."""
    try:
        content = json.loads(_text(path))
    except ValueError:
        return {}
    return content if isinstance(content, dict) and content.keys() >= set(keys) else {}


def _page(path: Path) -> str:
    """Empty unless it came from our template."""
    return text if "default-src 'none'; img-src data:; style-src" in (text := _text(path)) else ""


def _links(markup: str) -> list[str]:
    return [unquote(html.unescape(link)) for link in re.findall(r'<a href="([^"]+)"', markup)]


def _figures(names: list[str]) -> list[str]:
    patterns = ("figures/{}.png", "figures/{}.csv", "figures/{}.pdf", "figures/narrow/{}.png")
    return [pattern.format(name) for name in names for pattern in patterns]


def _export(folder: Path) -> dict[str, list[int]]:
    if not (manifest := _json(folder / "program.json", "format_version", "target", "pipeline", "weights", "kernels")):
        return {}
    if checksums := manifest.get("checksums"):
        return {name: [checksum] for name, checksum in checksums.items()} | {"program.json": []}
    code = ["program.so"] if (folder / "program.so").exists() else ["program.vm", "kernels.ll"]
    calls = ["calls.json", "constants.npz"] * ("opencl" in manifest["target"])
    names = ["program.json", "weights.bin", "example.npz", *code, *calls]
    return {name: [] for name in names if (folder / name).is_file()}


def _run(folder: Path) -> Iterator[str]:
    if not (record := _json(folder / "run.json", "format_version", "notebook", "parameters")):
        return
    study, notebook = record["notebook"], _json(folder / "notebook.ipynb", "cells", "nbformat")
    yield from [
        "run.json",
        *["notebook.ipynb"] * bool(notebook),
        *["report.html"] * bool(_page(folder / "report.html")),
    ]
    if study == "own":
        return
    for pattern in _OTHERS.get(study, []):
        yield from (path.relative_to(folder).as_posix() for path in folder.glob(pattern))
    code = "\n".join("".join(cell.get("source", "")) for cell in notebook.get("cells", []))
    tables = [
        "results",
        *_TABLES.get(study, "").split(),
        *re.findall(r"""(?:run\.save\(|save_as=)["']([^"']+)""", code),
    ]
    tables += [path.stem for path in folder.glob("difference_*.csv") if study == "vm_profiler"]
    # A name that a cell computed shows in the two forms for a paper that were written beside the table.
    printed = [
        path.stem
        for path in folder.glob("*.tex")
        if re.match(r"\\begin\{tabular\}\{[lr]*\}\n\\toprule\n", _text(path))
        and re.match(r"\| .* \|\n\| ---", _text(path.with_suffix(".md")))
    ]
    # A finished run's report links to every table that was there when it ended.
    linked = _links(_page(folder / "report.html")) if record.get("status") == "complete" else []
    yield from (f"{name}.csv" for name in (*tables, *printed) if not linked or "/" in name or f"{name}.csv" in linked)
    yield from (f"{name}.{suffix}" for name in printed for suffix in ("tex", "md"))
    # A run names its figures only when it finishes. Before that, each has its data beside it.
    drawn = [path.stem for path in folder.glob("figures/*.png") if path.with_suffix(".csv").exists()]
    yield from _figures(record.get("figures", []) if record.get("status") == "complete" else drawn)


def _search(folder: Path) -> list[str]:
    return _SEARCH if _text(folder / "trials.csv").startswith("task,strategy,repeat,trial,status,") else []


def _site(folder: Path) -> Iterator[str]:
    if not (folder / ".workbench-site").is_file():
        return
    yield from [".nojekyll", *["index.html"] * bool(index := _page(folder / "index.html"))]
    for page in {link.partition("/")[0] for link in _links(index) if link.endswith("/report.html")}:
        linked = _links(_page(folder / page / "report.html").rpartition("<h2>This run</h2>")[2])
        figures = [Path(name).stem for name in linked if name.startswith("figures/")]
        figures += _json(folder / page / "run.json").get("figures", [])
        names = ["report.html", "run.json", "parameters.yaml", *linked, *_figures(figures)]
        yield from (f"{page}/{name}" for name in names if not name.startswith(".."))


def _index(folder: Path) -> list[str]:
    is_index = "<title>TVM Workbench runs</title>" in _page(folder / "index.html")
    return ["index.html"] if is_index and not (folder / ".workbench-site").exists() else []


def _dump(folder: Path) -> list[str]:
    """A whole dump has one file for each number, from the imported module to the generated code."""
    names: list[str] = []
    while not names or not names[-1].endswith(".code.txt"):
        pattern = rf"{len(names):02}_\w+\.(relax\.py|tir\.py|(graph|calls|code)\.txt)"
        found = [path.name for path in folder.glob("[0-9][0-9]_*") if re.fullmatch(pattern, path.name)]
        if len(found) != 1 or (not names and found != ["00_imported.relax.py"]):
            return []
        names += found
    return names
