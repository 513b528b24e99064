"""The generated code for CPUs that this machine need not be."""

import re

import pytest
import torch
import tvm
from helpers import plan_of

import workbench
from workbench.common import host
from workbench.compiler.kernels.assembly import innermost_loops
from workbench.compiler.kernels.cpu.tiles import SUMS_IN_FLIGHT
from workbench.compiler.targets.cpu import Cpu
from workbench.compiler.targets.resolving import resolve_target

X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
# The target, its vector FMA, and a vector moving to or from the stack.
CPUS = {
    "avx2": ({"mtriple": X86, "mcpu": "haswell"}, r"vfmadd\d+ps.*%ymm", r"%ymm.*\(%r[sb]p\)|\(%r[sb]p\).*%ymm"),
    "avx512": (
        {"mtriple": X86, "mcpu": "skylake-avx512"},
        r"vfmadd\d+ps.*%zmm",
        r"%zmm.*\(%r[sb]p\)|\(%r[sb]p\).*%zmm",
    ),
    "neon": ({"mtriple": ARM, "mcpu": "cortex-a72"}, r"fmla\s+v\d+\.4s", r"\sq\d+.*\[sp"),
}
LAYERS = {
    "dense": (torch.nn.Linear(3072, 768), (32, 3072)),
    "strassen": (torch.nn.Linear(768, 768), (128, 768)),
    "conv": (torch.nn.Conv2d(128, 128, 3, 2), (1, 128, 57, 57)),
    "winograd": (torch.nn.Conv2d(128, 128, 3, padding=1), (1, 128, 28, 28)),
}


@pytest.mark.parametrize("family", LAYERS)
@pytest.mark.parametrize("name", CPUS)
def test_inner_loop_is_vector_fmas_without_spills(name, family):
    (config, fma, spill), (layer, shape) = CPUS[name], LAYERS[family]
    plan = plan_of(layer, torch.randn(shape), target={"kind": "llvm"} | config, threads=2)
    (kernel,) = (kernel for kernel in plan.kernels.values() if kernel.family == family)
    assembly = tvm.tirx.build(kernel.default(plan.target).mod, plan.target, kernel.pipeline).inspect_source("asm")
    # Winograd's transforms have FMAs too, but they store; the product's loop does not.
    loops = [each.text for each in innermost_loops(assembly) if re.search(r"broadcast|1to16|\.s\[|ld1r", each.text)]
    loop = max(loops, key=lambda loop: len(re.findall(fma, loop)))
    accumulators = {
        line.split(",")[0 if name == "neon" else -1].split()[-1] for line in loop.splitlines() if re.search(fma, line)
    }
    assert len(accumulators) >= 2 * SUMS_IN_FLIGHT
    assert not re.search(spill, loop)


class Attention(torch.nn.Module):
    def forward(self, x, mask):
        return (x @ x.mT / 5 + mask).softmax(-1) @ x


def test_a_tile_is_stored_without_branches_where_its_axis_may_be_short():
    tokens = torch.export.Dim("tokens", max=512)
    inputs, axes = (torch.randn(12, 100, 32), torch.randn(100)), ({1: tokens}, {0: tokens})
    target = {"kind": "llvm"} | CPUS["avx512"][0]
    manifest = workbench.compile(Attention(), inputs, target, 1, check="off", dynamic_shapes=axes).manifest
    (kernel,) = (each for each in manifest.kernels.values() if each.family == "attention")
    function = tvm.ir.load_json(kernel.function).with_attr("global_symbol", "attention")
    assembly = tvm.tirx.build(function, manifest.code_target, manifest.pipeline).inspect_source("asm")
    divisions = [len(re.findall(r"vdivps.*%zmm", block)) for block in re.split(r"\n\tj\w+\t", assembly)]
    assert max(divisions) >= 2 * SUMS_IN_FLIGHT


def test_caches_come_from_the_machine_or_else_from_the_target():
    own, other = (
        Cpu.of(resolve_target()),
        Cpu.of(resolve_target({"kind": "llvm", "mtriple": ARM, "mcpu": "neoverse-v1"})),
    )
    assert (other.l1_bytes, other.l2_bytes, other.fma_units) == (64 * 1024, 1024 * 1024, 4)
    assert own.l2_bytes == (host.cache_bytes(2) or own.l2_bytes) > own.l1_bytes


def test_a_smaller_cache_cuts_the_depth_into_more_blocks():
    def blocks(name):
        target = {"kind": "llvm", "mtriple": X86, "mcpu": name}
        plan = plan_of(torch.nn.Linear(3072, 96), torch.randn(40, 3072), target=target)
        (kernel,) = plan.kernels.values()
        found = re.search(r'depth_blocks": (\d+)', kernel.default(plan.target).mod.script())
        return int(found[1]) if found else 1

    assert blocks("icelake-client") > blocks("icelake-server") > 1
