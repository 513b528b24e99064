"""A pass, a kernel family, a back end and a study are each one file and one line, added to a copy of the package."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, write_notebook

from workbench.reports.runs.record import read_record

FAMILY = """
from dataclasses import dataclass
from workbench.compiler.layout.steps import Anchor
from workbench.compiler.backends.cpu.backend import family
from workbench.compiler.backends.cpu.families import matmul
from workbench.compiler.graph.nodes import MatMul
from workbench.compiler.kernels.cpu.gemm import Gemm

@dataclass(frozen=True)
class Gemv(Gemm):
    family = "gemv"

    def sketches(self, cpu):
        return [lambda sch, _: sch.vectorize(sch.get_loops(sch.get_sblock("result"))[-1])]

@family(MatMul)
def gemv(node, context, arguments):
    if node.shape[-2] > 1:
        return None
    usual = matmul(node, context, arguments)
    return Anchor(usual.order, lambda *parts: Gemv(**vars(usual.kernel(*parts))))
"""
BACKEND = """
from workbench.compiler.backends.base import register
from workbench.compiler.backends.gpu import GpuBackend

@register
class VulkanBackend(GpuBackend):
    passes = [each for each in GpuBackend.passes if each.name != "fusion"]

    def accepts(self, target):
        return target.kind.name == "vulkan"
"""
SCRIPT = """
import torch, workbench
from workbench.compiler.planning import make_plan
from workbench.frontend.models.sources import TorchSource
from workbench.compiler.targets.resolving import resolve_target
module, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.ReLU()), torch.randn(1, 8)
for disable in ("fusion", "fusion,single_relu"):
    program = workbench.compile(module, x, disable=disable)
    print(*(program.manifest.kernels[name].family for name, _, _ in program.manifest.sites))
print(len(make_plan(TorchSource(module, [x]).network, resolve_target({"kind": "vulkan"})).sites) > 2)
"""


@pytest.fixture
def checkout(tmp_path):
    for name in ("workbench", "notebooks"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


def add_line(path, line, before=None):
    text = path.read_text()
    path.write_text(text + line + "\n" if before is None else text.replace(before, f"{line}\n{before}", 1))


def run(checkout, script):
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    done = subprocess.run([sys.executable, "-c", script], cwd=checkout, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.splitlines()


def test_the_manuals_pass_a_kernel_family_and_a_back_end(checkout):
    manual = (ROOT / "docs" / "architecture.md").read_text().partition("### A pass")[2]
    file, line = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[:2]
    compiler = checkout / "workbench" / "compiler"
    (compiler / "passes" / "single_relu.py").write_text(file)
    entry = next(each for each in line.splitlines() if "GraphPass" in each)
    add_line(compiler / "pipelines.py", line.splitlines()[0], before="_FOLDING =")
    add_line(compiler / "pipelines.py", entry, before="    # Each stretch of static operators")
    (compiler / "backends" / "cpu" / "gemv.py").write_text(FAMILY)
    add_line(compiler / "backends" / "cpu" / "__init__.py", "from workbench.compiler.backends.cpu import gemv")
    (compiler / "backends" / "vulkan.py").write_text(BACKEND)
    add_line(compiler / "backends" / "__init__.py", "from workbench.compiler.backends import vulkan")
    assert run(checkout, SCRIPT) == ["gemv" + " elementwise" * 2, "gemv" + " elementwise" * 3, "True"]


def test_a_study(checkout):
    cells = (
        'import workbench\nrun = workbench.Run("mine", globals())',
        "run.finish([repr(run.parameters.sizes * run.parameters.threads)])",
    )
    write_notebook(checkout / "notebooks" / "mine.ipynb", "sizes = [1]\nthreads = None", *cells)
    add_line(
        checkout / "workbench" / "reports" / "parameters" / "notebooks.py",
        '"mine": declared_by("mine"),',
        before='    "compare":',
    )
    run(checkout, "from workbench import cli; exit(cli.main('run mine -p sizes 4,8 -p threads 2 --out run'.split()))")
    assert read_record(checkout / "run").findings == ["[4, 8, 4, 8]"]
