"""Bfloat16 on this CPU, on one without instructions for it, and on ARM under QEMU."""

import random
import re

import numpy as np
import pytest
import torch
import tvm
from helpers import Function, families, needs, plan_of, torch_outputs
from torch import nn

import workbench
from workbench.common.precisions import PRECISIONS
from workbench.compiler.build import build
from workbench.compiler.kernels.assembly import busiest_loop
from workbench.compiler.kernels.cpu.dots import PAIRS, dots_for
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.compiler.targets.cpu import Cpu
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.device import OwnCpu
from workbench.lab.devices.emulators import arm
from workbench.lab.trials.runner import KernelRunner
from workbench.runtime.example import Example

ZEN_4 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "znver4"}
HASWELL = ZEN_4 | {"mcpu": "haswell"}
ARM = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1", "mattr": ["+bf16"]}
HAS_PAIRS = bool(dots_for(Cpu.of(resolve_target()), PAIRS))


def whole_numbers(module, *shapes):
    """Sets the weights, and returns inputs, so small that every product and stored value is exact in bfloat16."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data = torch.randint(-1, 2, parameter.shape).float()
    return [torch.randint(-1, 3, shape).float() for shape in shapes]


def assert_exact(plan, module, inputs, folder, schedules=None):
    arrays = tuple(each.numpy() for each in inputs)
    program, example = build(plan, schedules), Example(arrays, torch_outputs(module, arrays), 0)
    if "aarch64" in str(plan.target):
        needs(not arm.reason_not_emulated(plan.target), "the ARM emulator")
        program.example = example
        assert arm.emulate(program.export(folder / "program")) == 0
    else:
        np.testing.assert_array_equal(program(*arrays), example.expected[0])


def clipped(*layers):
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU6())))


def attention(_, q, k, v):
    scores = (q @ k.mT).clamp(0, 6)
    return (scores - scores.amax(-1, keepdim=True)) @ v


CASES = {
    "odd depth": (nn.Linear(37, 21), [(9, 37)], "bf16_dense"),
    "first layer": (nn.Conv2d(3, 16, 5, 2, 2), [(2, 3, 9, 11)], "bf16_conv"),
    "odd channels": (nn.Conv2d(17, 19, (1, 2), dilation=2), [(1, 17, 4, 7)], "bf16_conv"),
    "groups": (nn.Conv2d(12, 16, 3, 2, groups=2), [(1, 12, 7, 7)], "bf16_conv"),
    "winograd": (clipped(nn.Conv2d(8, 40, 1), nn.Conv2d(40, 20, 3, padding=1)), [(1, 8, 7, 9)], "bf16_winograd"),
    "chain": (
        clipped(nn.Conv2d(7, 65, 1), nn.Conv2d(65, 65, 3, padding=1, groups=65), nn.Conv2d(65, 16, 1)),
        [(1, 7, 17, 17)],
        "bf16_chain",
    ),
    "attention": (Function(attention), [(2, 19, 16)] * 3, "bf16_attention"),
}


@pytest.mark.parametrize("target", [None, ARM], ids=["host", "arm"])
@pytest.mark.parametrize("case", CASES)
def test_each_kernel_is_exact_on_small_whole_numbers(case, target, tmp_path):
    module, shapes, family = CASES[case]
    inputs = whole_numbers(module, *shapes)
    algorithms = {"winograd": "winograd 2x2 in bfloat16" if HAS_PAIRS or target else "direct"}
    plan = plan_of(module, *inputs, threads=2, target=target, dtype="bfloat16", algorithms=algorithms)
    assert (family in families(plan)) == bool(HAS_PAIRS or target)
    assert_exact(plan, module, inputs, tmp_path)


@pytest.mark.parametrize("name", ["even_depth", "bfloat16_storage"])
def test_without_a_pass_other_kernels_give_the_same(name, tmp_path):
    module, shapes, _ = CASES["attention"]
    inputs, settings = whole_numbers(module, *shapes), {"target": None if HAS_PAIRS else ARM, "dtype": "bfloat16"}
    plan, usual = plan_of(module, *inputs, disable=name, **settings), plan_of(module, *inputs, **settings)
    assert set(plan.kernels.values()) != set(usual.kernels.values())
    assert_exact(plan, module, inputs, tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_sums_are_exact_at_random_shapes_and_schedules(seed, tmp_path):
    draw = random.Random(seed)
    module = nn.Linear(depth := draw.randint(2, 700), draw.randint(16, 70))
    inputs = whole_numbers(module, (draw.randint(1, 30), depth))
    plan = plan_of(module, *inputs, threads=2, target=None if HAS_PAIRS else ARM, dtype="bfloat16")
    (task,) = (each for each in extract_tasks(plan).values() if each.kernel.family == "bf16_dense")
    space = DecisionSpace(task.design_spaces)
    point = tuple(draw.randrange(len(knob.options)) for knob in space.knobs)
    assert_exact(plan, module, inputs, tmp_path, {task.name: space.schedule(point, task.context(None, seed=1))})


def test_an_odd_run_keeps_infinities_and_spreads_no_nan(tmp_path):
    module = nn.Conv2d(1, 16, (1, 3), bias=False)
    module.weight.data.fill_(1)
    image = torch.ones(1, 1, 2, 9)
    image[0, 0, :, 4] = torch.tensor([torch.nan, torch.inf])
    plan = plan_of(module, image, target=None if HAS_PAIRS else ARM, dtype="bfloat16")
    assert "bf16_conv" in families(plan)
    assert_exact(plan, module, [image], tmp_path)


@pytest.mark.parametrize(("target", "instruction"), [(ZEN_4, "vdpbf16ps"), (ARM, "bfdot")])
def test_the_inner_loop_is_dot_products_without_spills(target, instruction):
    plan = plan_of(nn.Linear(256, 64), torch.randn(48, 256), target=target, dtype="bfloat16")
    (kernel,) = (each for each in plan.kernels.values() if each.flops)
    built = tvm.tirx.build(kernel.default(plan.target).mod, plan.target, kernel.pipeline)
    loop = busiest_loop(built.inspect_source("asm"))
    assert loop.fmas == len(re.findall(instruction, loop.text)) >= loop.instructions / 2 and loop.spills == 0


def test_a_cpu_without_the_instruction_stores_only_the_weights_in_16_bits():
    plan = plan_of(
        clipped(nn.Linear(64, 64, False), nn.Linear(64, 64, False)),
        torch.randn(4, 64),
        target=HASWELL,
        dtype="bfloat16",
    )
    assert [each.dtype.name for each in plan.weights] == ["bfloat16"] * 2
    assert {kernel.operands[0].dtype for kernel in plan.kernels.values()} == {"float32"}


@pytest.mark.parametrize(
    ("other_reader", "stored"),
    [(lambda x: 0, "bfloat16"), (lambda x: x, "float32"), (torch.floor, "float32")],
    ids=["none", "residual", "floor"],
)
def test_a_tensor_is_rounded_only_if_all_its_readers_can_bear_it(other_reader, stored):
    module = Function(lambda m, x: m.b(y := m.a(x)) + other_reader(y), a=nn.Linear(32, 16), b=nn.Linear(16, 16))
    plan = plan_of(module, torch.randn(4, 32), target=ZEN_4, dtype="bfloat16")
    (first,) = (each for each in plan.kernels.values() if each.signature == "4x16x32")
    assert first.operands[-1].dtype == stored


def test_stock_tvm_agrees_with_each_kernel_that_the_tuner_checks_against_it():
    module = clipped(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, padding=1), nn.MaxPool2d(2), nn.Conv2d(32, 16, 1))
    algorithms = {"winograd": "winograd 2x2 in bfloat16"}
    plan = plan_of(module, torch.randn(1, 3, 6, 6), dtype="bfloat16", algorithms=algorithms)
    runner = KernelRunner()
    runner.device = OwnCpu()
    for task in (each for each in extract_tasks(plan).values() if each.kernel.flops):
        runner.load(task.workload, runner.reference(task.workload), PRECISIONS["bfloat16"].tolerance)
        assert runner.enter(task.default().mod) < 0.02


def test_a_network_is_checked_tuned_exported_and_profiled(network, image, tmp_path):
    program = workbench.tune(network, image, 4, "random", threads=1, dtype="bfloat16")
    assert set(program.trials.status) == {"ok"}
    loaded, exact = workbench.load(program.export(tmp_path / "program")), network(image).detach().numpy()
    assert 1e-5 < np.abs(loaded(image.numpy()) - exact).max() / np.abs(exact).max() < 0.02
    assert (workbench.profile(loaded).limits.narrow_type == "bfloat16") == HAS_PAIRS


def test_a_gpu_is_refused_by_name(network, image):
    with pytest.raises(workbench.InputError, match="only CPUs and CUDA from sm_80 on have bfloat16"):
        workbench.compile(network, image, target="1080ti", dtype="bfloat16")
