"""`explain`, and a kernel as a program. What depends on a time is in the benchmark `faults`."""

import numpy as np
import pytest
import torch
from tvm import te

import workbench
from benchmarks import faults
from workbench import InputError
from workbench.compiler.kernels import hvx
from workbench.compiler.targets.cpu import Cpu
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.explaining import advice, caches, pipeline
from workbench.lab.explaining.bounds import ARITHMETIC, CHAIN, bounded_parts
from workbench.lab.explaining.explanation import explain
from workbench.lab.explaining.tracing import trace

CPU = Cpu.of(resolve_target(threads=1))
FAULTS = {each.name: each for each in faults.faults(CPU)}


def planted(name):
    tensors, reference = FAULTS[name].definition
    inputs = [np.random.default_rng(0).random(tuple(map(int, each.shape)), "float32") for each in tensors[:-1]]
    kernel = workbench.kernel(tensors, FAULTS[name].planted, reference, threads=1, inputs=inputs)
    return kernel, trace(kernel.program, inputs, "own_out")


def test_the_simulated_caches_count_as_a_plain_model_does():
    random, (sets, ways) = np.random.default_rng(0), (8, 3)
    simulated, held, misses = caches.Caches([(sets, ways)], 1), [[] for _ in range(sets)], 0
    lines = random.integers(1, 60, 2000)
    simulated.waiting[: 1 + 3 * len(lines)] = [len(lines), *np.ravel([(64 * each + 8, 4, 0) for each in lines])]
    for line in lines:
        misses += line not in (own := held[line % sets])
        own[:] = [line, *(each for each in own if each != line)][:ways]
    (counts,) = simulated.take_counts()
    assert (counts[caches.ACCESSES], counts[caches.MISSES :].sum()) == (len(lines), misses)


@pytest.mark.parametrize(
    ("loop", "longest"),
    [
        (["vfmadd231ps\t(%rax), %ymm1, %ymm0", "vmulps\t%ymm1, %ymm1, %ymm2", "addq\t$32, %rax"], 1),
        (["vmovups\t(%rdi), %ymm0", "vaddps\t(%rax), %ymm0, %ymm0", "vmovups\t%ymm0, (%rdi)", "addq\t$32, %rax"], 3),
        (["vmovups\t(%rax), %ymm0", "vaddps\t%ymm1, %ymm0, %ymm0"], 0),
        (["ldr\tq1, [x0], #16", "fmla\tv0.4s, v1.4s, v2.4s", "fmul\tv0.4s, v0.4s, v3.4s"], 2),
    ],
)
def test_a_chain_runs_through_registers_and_through_memory(loop, longest):
    assert max(map(len, pipeline.chains(loop)), default=0) == longest


def test_the_counts_are_those_of_the_loops_and_a_chain_is_found():
    kernel, traced = planted("one accumulator in a product")
    parts = bounded_parts(traced, 1)
    hot = max(parts, key=lambda part: part.ms[CHAIN])
    assert 2 * hot.code.fmas * hot.blocks[0].runs * CPU.lanes == kernel.flops and hot.ms[ARITHMETIC] > 0
    assert all("fm" in each or "mov" in each for each in hot.chain)
    # The times here are given, not measured.
    modelled = sum(max(part.ms.values()) for part in parts)
    near, far = (explain(kernel.program, kernel.example.inputs, "own_out", times * modelled) for times in (1, 50))
    assert near.bound and far.bound is None and "No bound explains" in far.advice
    assert list(near.bounds.evidence[:2]) == ["measured", "modelled"] and near.assembly == hot.code.text
    assert "share of the measured time" in workbench.plot(near.bounds).title


@pytest.mark.parametrize(
    "name", ["no vectors in a sum", "a tile too tall for the registers", "vectors across the rows"]
)
def test_a_fault_in_the_instructions_is_named(name):
    traced = planted(name)[1]
    hot = max(bounded_parts(traced, 1), key=lambda part: part.ms[ARITHMETIC])
    assert advice.in_the_code(hot, traced, CPU)[0] == FAULTS[name].bound


def test_a_walk_down_the_columns_misses_with_a_stride():
    kernel, traced = planted("a strided copy")
    first_level = traced.misses.sum(0)[0]
    assert first_level[caches.ALIASED] == pytest.approx(kernel.bytes / (4 * CPU.lanes), rel=0.05)
    assert traced.operands[traced.misses.sum((1, 2)).argmax()][caches.ALIASED] in ("`x`", "`out`")


def test_a_profile_explains_a_layer_by_its_name(network, image):
    profile = workbench.profile(network, image, threads=2, rounds=3)
    assert profile.explain("0").kernel.startswith("conv") and profile.explain().measured_ms > 0
    with pytest.raises(InputError, match="no layer or kernel '44'; the nearest is '4'"):
        profile.explain("44")


def test_a_kernel_is_profiled_and_exported_as_a_program(tmp_path):
    x = te.placeholder((64, 48), name="x")
    outputs = te.compute((64, 48), lambda i, j: x[i, j] * 2), te.compute((64, 48), lambda i, j: x[i, j] * 3)
    kernel = workbench.kernel([x, *outputs], reference=lambda x: (x * 2, x * 3), threads=1)
    (row,) = workbench.profile(kernel, rounds=3).operators.itertuples()
    assert (row.schedule, row.flops) == ("own", kernel.flops)
    values = torch.randn(64, 48)
    np.testing.assert_array_equal(workbench.load(kernel.export(tmp_path / "kernel"))(values), [values * 2, values * 3])


@pytest.mark.filterwarnings("ignore:.*compiled, but not run")
@pytest.mark.parametrize(
    ("alignment", "lanes", "words"), [(128, 128, "reached"), (64, 128, "align"), (128, 1, "scalar")]
)
def test_hexagons_packets_are_explained(alignment, lanes, words):
    target = hvx.hexagon_target("v68", auto_vectorise=False)
    function = hvx.workload(hvx.OPERATORS["add"], "int8", 128 * 64 + (lanes == 1), "global", alignment, lanes == 1)
    kernel = workbench.kernel(function, lambda sch: faults.in_vectors(sch, lanes, "result"), target=target)
    why = kernel.explain()
    assert words in why.advice and why.packets.packet.max() == kernel.inner_loop.packets
    assert why.packets.query("kind == 'vector store'").slot.eq(0).all()
    assert not why.packets.query("slot < 3").duplicated(["packet", "slot"]).any()
    assert "slots" in workbench.plot(why.packets).title
    with pytest.raises(InputError, match="cannot run on Hexagon"):
        kernel.export("nowhere")
