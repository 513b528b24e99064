import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import zlib
from decimal import Decimal
from pathlib import Path

import nbformat
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
import tvm
import tvm_ffi
from bs4 import BeautifulSoup
from playwright.sync_api import sync_playwright
from tvm import tirx

from workbench import compile
from workbench.compiler.build import build
from workbench.compiler.planning import make_plan
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.models.sources import TorchSource
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.trials.timer import Outcome
from workbench.reports.runs.record import read_record
from workbench.runtime.arrays import as_array
from workbench.runtime.checking import relative_error

ROOT = Path(__file__).parents[1]
WORKBENCH = str(Path(sys.executable).with_name("workbench"))


class Function(torch.nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def torch_outputs(module, inputs):
    with torch.no_grad():
        result = module(*(torch.tensor(array) for array in inputs))
    return tuple(as_array(leaf) for leaf in torch.utils._pytree.tree_leaves(result) if leaf is not None)


def released(commit, folder):
    """Unpacks what that commit wrote; see released/README.md."""
    shutil.unpack_archive(ROOT / "tests" / "released" / f"{commit}.tar.xz", folder / commit, filter="data")
    return folder / commit


def plan_of(module, *inputs, threads=1, target=None, dtype="float32", **options):
    network = TorchSource(module.eval(), [as_array(each) for each in inputs]).network
    return make_plan(network, resolve_target(target, threads), dtype, **options)


def families(plan):
    return [plan.kernels[site.kernel].family for site in plan.sites]


def error_of(plan, module, *inputs, schedules=None):
    arrays = [tensor.numpy() for tensor in inputs]
    return relative_error(build(plan, schedules).run(*arrays), torch_outputs(module, arrays))


def assert_matches_torch(module, *inputs, threads=2, **options):
    plan = plan_of(module, *inputs, threads=threads, **options)
    assert error_of(plan, module, *inputs) < 1e-4
    return plan


def _assert_like(model, reference, inputs, later, tolerance, options):
    """By a comparison of its own, so that a fault in the compiler's check cannot hide one in the program."""
    program = compile(model, inputs, **{"threads": 1, "cache": False} | options)
    for case in (inputs, *later):
        arrays = [np.asarray(each) for each in case]
        for found, wanted in zip(program.run(*arrays), reference(arrays), strict=True):
            largest = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0) * (wanted.dtype.kind == "f")
            np.testing.assert_allclose(found, wanted, 0, tolerance * largest, strict=True)
    return program


def assert_like_torch(model, *inputs, later=(), tolerance=1e-5, **options):
    """`model` is a module or a plain function. `later` holds more sets of inputs."""
    module = model.eval() if isinstance(model, torch.nn.Module) else Function(lambda _, *values: model(*values))
    return _assert_like(module, lambda arrays: torch_outputs(module, arrays), inputs, later, tolerance, options)


def assert_like_onnx_runtime(path, *inputs, later=(), tolerance=1e-5, **options):
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    reference = lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))  # noqa: E731
    return _assert_like(path, reference, inputs, later, tolerance, options)


def onnx_text(folder, graph, opset=19):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {graph}'), folder / "m.onnx")
    return folder / "m.onnx"


def here(threads=1):
    return DeviceSpec(str(resolve_target(threads=threads)))


# For searches that run nothing, and whose outcome depends on the spaces, which differ from CPU to CPU.
ZEN_3 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "znver3"}


def dense_tasks(rows=24, columns=32, depth=16, target=None):
    return extract_tasks(plan_of(torch.nn.Linear(depth, columns), torch.randn(rows, depth), target=target))


def workbench(*arguments, cwd):
    return subprocess.run([WORKBENCH, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)


def with_numpy_alone(scratch, *arguments, cwd=None, **environment):
    """Runs Python where it can import no package but numpy."""
    if not (packages := scratch / "packages").exists():
        packages.mkdir()
        for each in Path(np.__file__).parents[1].glob("numpy*"):
            (packages / each.name).symlink_to(each)
    command = [sys.executable, "-S", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env={"PYTHONPATH": packages} | environment, capture_output=True, text=True)


def papermill(notebook, *arguments, cwd):
    source = notebook if isinstance(notebook, Path) else ROOT / "notebooks" / f"{notebook}.ipynb"
    command = [Path(sys.executable).with_name("papermill"), source, f"{source.stem}.out.ipynb"]
    environment = os.environ | {"JUPYTER_PREFER_ENV_PATH": "1"}
    return subprocess.run([*map(str, (*command, *arguments))], cwd=cwd, env=environment, capture_output=True, text=True)


def figures_in_no_table(findings, report):
    """The numbers in the findings that no cell of the page's tables rounds to."""
    page = BeautifulSoup(report, "html.parser")
    cells = {cell.get_text() for cell in page.select("td")}
    values = pd.to_numeric(pd.Series([cell.replace(",", "") for cell in cells]), errors="coerce").dropna().to_numpy()
    names = sorted((cell for cell in cells if re.search("[a-df-zA-Z]", cell)), key=len, reverse=True)
    missing = []
    for text in findings:
        for name in ["95% intervals", *names]:
            text = text.replace(name, "_")
        for figure, percent in re.findall(r"(?<![\w.=-])(\d+(?:,\d{3})*(?:\.\d+)?(?:e-\d+)?)(%?)(?![\w-]|\.\d)", text):
            shown = Decimal(figure.replace(",", "")).scaleb(-2 * bool(percent))
            step = 10.0 ** shown.as_tuple().exponent * (bool(percent) or not figure.isdigit())
            if not (np.abs(values - float(shown)) <= 0.56 * step + 1e-12).any():
                missing.append(f"{figure}{percent} in: {text}")
    return missing


def assert_report_holds(folder):
    """It is complete, its findings' figures stand in its tables, and each figure and table has its forms for print."""
    record, report = read_record(folder), (folder / "report.html").read_text()
    assert record.status == "complete"
    assert figures_in_no_table(record.findings, report) == []
    assert not re.search(r">(None|nan|&lt;NA&gt;)</td>", report)
    for name in record.figures:
        assert all((folder / "figures" / f"{name}.{suffix}").exists() for suffix in ("png", "csv", "pdf"))
    for path in folder.glob("*.tex"):
        rows = len(pd.read_csv(path.with_suffix(".csv")))
        assert path.read_text().count("\\\\\n") - 1 == path.with_suffix(".md").read_text().count("\n") - 2 == rows


def notebook_names(notebook, *tags):
    """What a notebook's tagged cells define: the schedules that are studied live there."""
    names = {}
    for cell in nbformat.read(ROOT / "notebooks" / f"{notebook}.ipynb", as_version=4).cells:
        if set(tags) & set(cell.metadata.get("tags", [])):
            exec(cell.source, names)
    return names


def example_in(page, word):
    """The manual's first block of Python with this word in it."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(block for block in blocks if word in block)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("google-chrome")
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


def needs(available, what):
    """A missing tool fails in CI, and skips elsewhere."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class FixedTimings:
    """Gives each program a made-up time that depends on nothing else."""

    width = 1

    def measure(self, workload, candidates, best_ms=None):
        for module in candidates:
            yield Outcome(1 + zlib.crc32(module.script().encode()) / 2**32)


def search(folder, tasks, name, trials, timer, seed=0, earlier=None, **settings):
    from workbench.lab.search.options import SearchOptions
    from workbench.lab.search.resolving import resolve_strategy
    from workbench.lab.tuning.journal import Journal
    from workbench.lab.tuning.loop import SearchSettings, run_searches

    journal, strategy = Journal(folder, tasks), resolve_strategy(name, SearchOptions(population=16))
    run_searches(journal, SearchSettings([strategy], trials, seed, **settings), timer, earlier=earlier)
    return journal


def with_statement(module, statement):
    function = module["main"]
    return tvm.IRModule({"main": function.with_body(statement(function))})


def wrong(module):
    body = tvm_ffi.structural_map(module["main"].body, (tirx.FloatImm, lambda zero: tirx.const(0.5, "float32")))
    return with_statement(module, lambda _: body)


def calling(module, name):
    return with_statement(module, lambda _: tirx.Evaluate(tirx.call_extern("int32", name)))


# A study that takes the tuning notebook's parameters, and whose made-up time is its number of trials.
STUDY = """
import pathlib, time, pandas, workbench
from workbench.lab.timing.results import Measurement, results_table
from workbench.reports.plots import tuning_plots
run = workbench.Run("tuning", globals())
with open("started.txt", "a") as file:
    print(run.parameters.seed, file=file)
while pathlib.Path(f"hold{run.parameters.seed}").exists():
    time.sleep(0.05)
if run.parameters.seed == 13:
    raise workbench.RunError("unlucky")
times = [run.parameters.trials * share for share in (0.99, 1, 1.01) * 3]
rows = [Measurement("tuned", samples_ms=times, comment=run.parameters.tag)]
results = results_table(rows, run.parameters.model, "cpu", "float32", 10**6)
"""
SHOW = """
run.show(results, save_as="results")
run.plot("latency", tuning_plots.latency(results, []))
run.show_code("Where", str(pathlib.Path.home() / "secret project" / "model.pt2"))
"""


def write_notebook(path, parameters, *cells):
    first = nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})
    cells = [nbformat.v4.new_markdown_cell("# My own study"), first, *map(nbformat.v4.new_code_cell, cells)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


def write_study(folder):
    write_notebook(folder / "mine.ipynb", "seed = 0", STUDY, SHOW, "run.finish([run.parameters.tag])")


def assert_close(program, module, *inputs):
    assert relative_error([program(*(each.numpy() for each in inputs))], [module(*inputs).detach().numpy()]) < 1e-4
