"""The package's shape: what may import what."""

import ast
import subprocess
import sys

import pytest
from helpers import ROOT

from workbench.studies.hvx_elementwise import HvxStudy
from workbench.studies.network_benchmark import NetworkStudy
from workbench.studies.texture_conv2d import TextureStudy
from workbench.studies.tuning import TuningStudy
from workbench.studies.vm_profiler import ProfilerStudy

PACKAGE = ROOT / "workbench"
# Each may import only those before it.
ORDER = [
    *("errors", "common", "published"),
    *("targets", "runtime", "schedules", "compiler", "importers", "models", "decoding"),
    *("devices", "measure", "search", "kernels", "programs"),
    *("config", "runs", "logs", "views", "session", "studies", "api", "cli"),
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [".".join(filter(None, [getattr(node, "module", None), alias.name])) for alias in node.names]
            yield from (name.split(".")[1] for name in names if name.startswith("workbench."))


def test_a_part_imports_only_those_before_it():
    paths = [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]
    parts = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in paths}
    assert set(parts.values()) == set(ORDER)
    later = [
        (path, used)
        for path, part in parts.items()
        for used in imported_parts(path)
        if ORDER.index(used) > ORDER.index(part)
    ]
    assert later == []


def test_the_tests_mirror_the_package():
    folders = [
        {path.name for path in root.iterdir() if path.is_dir() and list(path.glob("*.py"))}
        for root in (PACKAGE, ROOT / "tests")
    ]
    assert folders[0] == folders[1]


def test_parameters_runs_logs_and_views_need_no_tvm():
    folders = ("config", "runs", "logs", "views", "session")
    modules = [f"workbench.{name}.{path.stem}" for name in folders for path in (PACKAGE / name).glob("[a-z]*.py")]
    script = f"import sys, workbench.cli, {', '.join(modules)}; assert not {{'tvm', 'torch'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("notebook", "study", "arguments"),
    [
        ("tuning", TuningStudy, ()),
        ("vm_profiler", ProfilerStudy, ()),
        ("network_benchmark", NetworkStudy, ()),
        ("texture_conv2d", TextureStudy, (None,)),
        ("hvx_elementwise", HvxStudy, ({}, {})),
    ],
)
def test_a_studys_constructor_does_no_work(notebook, study, arguments, open_run):
    run = open_run(notebook, target="no such target")
    assert study(run, *arguments).run is run
    assert {path.name for path in run.folder.iterdir()} == {"run.json", ".lock", ".workbench-run"}
