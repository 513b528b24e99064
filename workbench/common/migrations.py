"""All the code that exists only to open what earlier releases stored: records, tables and output folders.

File and algorithm names are spelled out here, because the stored data can no longer change.
"""

import html
import json
import math
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np

from workbench.common.statistics import Interval, verdict

if TYPE_CHECKING:
    import pandas as pd

# The first release stored schedules but no algorithms. Planning with these algorithms gives its kernels again.
FIRST_RELEASE_ALGORITHMS: Mapping[str, str] = {
    "winograd": "ignoring caches",
    "strassen": "direct",
    "copies": "separate",
    "phases": "direct",
    "chains": "apart",
    "row_blocks": "apart",
    "pool_order": "as written",
    "split_depth": "1 part",
    "route floats": "floats",
    "route dlight": "dlight",
}
# The second release did not have these kinds of choice, and always did as follows.
BEFORE_LATER_CHOICES: Mapping[str, str] = {
    "copies": "separate",
    "instruction": "one row",
    "phases": "direct",
    "vnni_winograd": "direct",
}


def plan_before_later_choices(
    default: Any, stored: Mapping[str, str], make_plan: Callable[[Mapping[str, str]], Any], recorded: Callable[..., Any]
) -> Any:
    """Returns the plan that fits records from before some kinds of choice existed, if it fits more than `default`."""
    choices = {key: each.kind for key, each in default.choices.items() if key not in stored}
    if not (
        earlier := {key: BEFORE_LATER_CHOICES[kind] for key, kind in choices.items() if kind in BEFORE_LATER_CHOICES}
    ):
        return default
    return max(default, make_plan({**stored, **earlier}), key=lambda plan: len(recorded(plan)))


def plan_for_old_records(
    default: Any, make_plan: Callable[[Mapping[str, str]], Any], recorded: Callable[[Any], set[str]]
) -> Any:
    """Returns the plan that fits records which name no algorithms, or `default` if that fits as many of them.

    A layer that has a record keeps the first release's algorithm, and the other layers take today's default.
    `make_plan` plans with the given algorithms, and `recorded` names the kernels of a plan that have a record.
    """
    old = make_plan(FIRST_RELEASE_ALGORITHMS)
    kernels = recorded(old)
    if len(kernels) <= len(recorded(default)):
        return default
    layers = {layer for site in old.sites if site.kernel in kernels for layer in site.layers}
    mixed = make_plan({key: choice.taken for key, choice in old.choices.items() if choice.layers & layers})
    return mixed if len(recorded(mixed)) >= len(kernels) else old  # a kernel also depends on its neighbours


def with_verdicts(results: "pd.DataFrame") -> "pd.DataFrame":
    """Adds the column `verdict` to a network benchmark's results, where the first release stored none."""
    if results.empty or "verdict" in results:
        return results
    speedups = results[["speedup", "speedup_low", "speedup_high"]].dropna(subset="speedup")
    verdicts = {row: verdict(Interval(*ends)) for row, *ends in speedups.itertuples()}
    return results.assign(verdict=[verdicts.get(row) for row in results.index])


def is_cut_short(library: bytes) -> bool:
    """Tells whether an ELF library is truncated. The first exports have no checksums, and loading one would crash."""
    if not library.startswith(b"\x7fELF"):
        return False
    layout = "<40xQ10xHH" if library[4:5] == b"\2" else "<32xI10xHH"
    if len(library) < struct.calcsize(layout):
        return True
    start, size, count = struct.unpack_from(layout, library)  # of the table of sections, which comes last
    return len(library) < start + size * count


def first_release_measure(stored: Mapping[str, Any]) -> Callable[..., float] | None:
    """Returns `coarse_error` for an example that the first release saved, which stored no allowances."""
    return None if "allowances" in stored else coarse_error


def coarse_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Returns the worst difference, as a share of its output's largest value."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return np.inf
    worst = 0.0
    for found, wanted in zip(actual, expected, strict=True):
        finite = np.isfinite(wanted)
        if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(found[finite]).all():
            return np.inf
        largest = np.abs(wanted[finite].astype(float)).max(initial=1e-300)
        worst = max(worst, np.abs(found[finite].astype(float) - wanted[finite]).max(initial=0) / largest)
    return float(worst)


def bounded_allowance(row: list[float]) -> list[float]:
    """Drops an allowance that accepts anything. The second release stored one where rounding could change a shape."""
    return row if math.isfinite(row[1]) else [0, 0]


# The files that the releases before listings wrote into a run folder.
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


def infer_listing(folder: Path, kind: str) -> dict[str, list[int]]:
    """Tells which files the workbench wrote in a folder that has no listing, from the folder's own metadata.

    Returns each name with its checksums, which only some exports give.
    """
    if kind == "export":
        return _export(folder)
    readers = {"run": _run, "search": _search, "site": _site, "index": _index, "dump": _dump}
    return {name: [] for name in readers[kind](folder) if (folder / name).is_file()} if kind in readers else {}


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _json(path: Path, *keys: str) -> dict[str, Any]:
    """Returns the object in the file, or an empty one if it cannot be read or lacks one of these keys."""
    try:
        content = json.loads(_text(path))
    except ValueError:
        return {}
    return content if isinstance(content, dict) and content.keys() >= set(keys) else {}


def _page(path: Path) -> str:
    """Returns the text of a page that came from our HTML template, and an empty string for any other file."""
    text = _text(path)
    return text if "default-src 'none'; img-src data:; style-src" in text else ""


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
    calls = ["calls.json", "constants.npz"] if "opencl" in manifest["target"] else []
    names = ["program.json", "weights.bin", "example.npz", *code, *calls]
    return {name: [] for name in names if (folder / name).is_file()}


def _run(folder: Path) -> Iterator[str]:
    if not (record := _json(folder / "run.json", "format_version", "notebook", "parameters")):
        return
    study, notebook = record["notebook"], _json(folder / "notebook.ipynb", "cells", "nbformat")
    yield "run.json"
    if notebook:
        yield "notebook.ipynb"
    if _page(folder / "report.html"):
        yield "report.html"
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
    # A table whose name a cell computed is recognised by the LaTeX and Markdown files that were written beside it.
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
    yield ".nojekyll"
    if index := _page(folder / "index.html"):
        yield "index.html"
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
