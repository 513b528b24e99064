"""`workbench sweep`: a grid of runs from one file, then their comparison."""

import contextlib
import hashlib
import io
import itertools
import json
import math
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from workbench.cli.batch import device_lock, find_notebook, run_notebook
from workbench.cli.cluster import run_on_cluster
from workbench.common.errors import InputError, RunError
from workbench.common.files import slug, write_atomically
from workbench.common.folders import Folder
from workbench.common.validation import Values, validated
from workbench.lab.search.options import STRATEGY_PARAMETERS
from workbench.reports.pages.pages import refresh_index
from workbench.reports.parameters.parameter_files import read_parameters
from workbench.reports.runs.folder import check_folder
from workbench.reports.runs.record import NOTEBOOK, OUTPUTS, RECORD, REPORT, is_complete, run_files, stored_record

MAX_POINTS = 1000
COMPARISON = "comparison"


def read_sweep(path: Path) -> tuple[str, dict[str, Values]]:
    """Return the notebook, and each point's validated parameters by the name of its folder."""
    fixed = read_parameters(path)
    notebook, grid = fixed.pop("notebook", None), fixed.pop("grid", None)
    if not isinstance(notebook, str) or not isinstance(grid, Values) or not grid:
        raise InputError(f"{path}: a sweep needs `notebook: NAME`, and under `grid:` a list for each parameter to vary")
    for name in grid:
        if name in fixed or not grid[name]:
            problem = "is given twice" if name in fixed else "has no values"
            raise InputError(f"{grid.origins[name]}: {name!r} {problem}")
    if "out" in fixed or "out" in grid:
        raise InputError(f"{path}: give the sweep's folder with --out; each point gets its own inside it")
    axes = {name: values if isinstance(values, list) else str(values).split(",") for name, values in grid.items()}
    if (size := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise InputError(f"{path}: the grid has {size:,} points; the limit is {MAX_POINTS:,}")
    if notebook.endswith(".ipynb") and (path.parent / notebook).exists():
        notebook = str(path.parent / notebook)
    _, study, declared = find_notebook(notebook)
    points = {}
    for chosen in itertools.product(*axes.values()):
        values = fixed | Values(dict(zip(axes, chosen, strict=True)), grid.origins)
        settled = validated(declared, values).model_dump(exclude_defaults=True)
        # Named by its content, so that a grid can grow without repeating what it has.
        digest = hashlib.sha256(json.dumps([study, settled], sort_keys=True).encode()).hexdigest()[:8]
        words = (f"{name}_{Path(str(value)).name}" for name, value in zip(axes, chosen, strict=True))
        points[f"{slug(*words)[:120]}-{digest}"] = values
    return notebook, points


def sweep(file: Path, out: Path | None, scheduler: str | None = None) -> None:
    """Run each point that is not yet complete, and compare them. At the end, raise RunError if any failed."""
    notebook, points = read_sweep(file)
    out, failed = (out or OUTPUTS / f"sweep-{slug(file.stem)}").expanduser(), []
    _comparison(out)  # a refusal should come before the work
    # Only the digest identifies a point: the rest of its name changes when the grid gains a parameter.
    known = {path.name.rpartition("-")[2]: path.name for path in out.glob("*-*")}
    points = {known.get(name.rpartition("-")[2], name): values for name, values in points.items()}
    if scheduler:
        outcomes = run_on_cluster(scheduler, notebook, _unfinished_groups(notebook, points, out), out)
    else:
        outcomes = _run_here(notebook, points, out)
    for name, error in outcomes:
        if error:
            print(f"workbench: {name}: {error}", file=sys.stderr)
            failed.append(name)
    if finished_runs := [str(out / name) for name in points if name not in failed]:
        with device_lock(next(reversed(points.values()))):
            _compare(finished_runs, out, file.stem)
    if failed:
        raise RunError(f"{len(failed)} point(s) failed: {', '.join(failed)}")


def _run_here(notebook: str, points: Mapping[str, Values], out: Path) -> Iterator[tuple[str, str]]:
    """Yield the name and the error of each point that fails."""
    for number, (name, values) in enumerate(points.items(), start=1):
        try:
            with device_lock(values):
                finished = is_complete(out / name)
                print(f"== {number} of {len(points)}: {name}{', already finished' if finished else ''}", flush=True)
                if not finished:
                    run_notebook(notebook, values | {"out": str(out / name)})
        except (InputError, RunError) as error:
            yield name, str(error)


def _unfinished_groups(notebook: str, points: Mapping[str, Values], out: Path) -> list[dict[str, Values]]:
    """Group the points that differ only in their strategy. They are compared, so they must share a machine."""
    _, study, declared = find_notebook(notebook)
    groups: dict[str, dict[str, Values]] = {}
    for name, values in points.items():
        if not is_complete(out / name):
            check_folder(out / name, study, parameters := validated(declared, values))
            groups.setdefault(parameters.model_dump_json(exclude=STRATEGY_PARAMETERS), {})[name] = values
    return list(groups.values())


def _comparison(out: Path) -> Folder:
    """Return the comparison's folder, or raise InputError if something else has taken its name."""
    files = run_files(out / COMPARISON)
    files.require_ours_or_empty("a sweep's comparison")
    if record := stored_record(files.path):
        runs = record.parameters.get("runs")
        if record.notebook != "compare" or not runs or not all(re.search(r"-[0-9a-f]{8}$", each) for each in runs):
            raise InputError(f"{files.path} holds a run that is not the sweep's; move it, or choose another --out")
    files.require_free([RECORD, REPORT, NOTEBOOK])
    return files


def _compare(runs: list[str], out: Path, tag: str) -> None:
    """Replace the sweep's comparison, whose baseline is its first point."""
    fresh = out / f".{COMPARISON}.tmp"  # beside the old one, so that its links to the points hold there too
    shutil.rmtree(fresh, ignore_errors=True)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it would name a report that is about to move
            run_notebook("compare", {"runs": runs, "baseline": runs[0], "out": str(fresh), "tag": tag})
        with _comparison(out).replacing() as draft:
            files = run_files(fresh)
            for name in filter(files.owns, files.listed):
                write_atomically(draft / name, (fresh / name).read_bytes())
    finally:
        shutil.rmtree(fresh, ignore_errors=True)
    refresh_index(out / COMPARISON)
    print(f"Report: {out / COMPARISON / REPORT}")
