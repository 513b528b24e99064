"""Quantised models: exact sums with each micro-kernel, every form of file, and the check that holds them to a step."""

import contextlib
import random
import re

import numpy as np
import onnx
import pytest
import torch
import tvm
from helpers import Function, families, here, needs, onnx_text
from onnxruntime import quantization
from torch import nn

import workbench
from benchmarks.gpu_graphs import random_schedules
from workbench.compiler.build import build
from workbench.compiler.kernels import expressions
from workbench.compiler.kernels.assembly import busiest_loop
from workbench.compiler.planning import make_plan
from workbench.compiler.records.database import Record
from workbench.compiler.records.record_files import RecordSet
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.models.files import open_file
from workbench.frontend.models.quantisation_loss import loss
from workbench.lab.devices.emulators import arm
from workbench.lab.trials.runner import operands
from workbench.lab.trials.timer import KernelTimer
from workbench.runtime.example import Example
from workbench.runtime.runnable import reason_not_runnable
from workbench.runtime.targets import describe

X86 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu"}
ARM = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76"}
ARM_I8MM = ARM | {"mattr": ["+i8mm"]}
Type = quantization.QuantType


def product_file(folder, weights, rows, data="uint8"):
    depth, columns = weights.shape
    values, zero = ", ".join(map(str, weights.reshape(-1))), 100 * (weights.dtype == "uint8")
    graph = f"""m ({data}[{rows}, {depth}] x, {data}[1] zero) => (int32[{rows}, {columns}] y)
        <{weights.dtype}[{depth}, {columns}] w = {{{values}}}, {weights.dtype} z = {{{zero}}}>
        {{ y = MatMulInteger(x, w, zero, z) }}"""
    return onnx_text(folder, graph)


def exact_case(folder, target, largest, rows, depth, columns, kinds=("uint8", "int8")):
    """With whole rows and columns at their extremes, which saturate a 16-bit sum of pairs."""
    draw, limits = np.random.default_rng(depth), np.iinfo(kinds[0])
    weights = draw.integers(-largest * (kinds[1] == "int8"), largest, (depth, columns), endpoint=True).astype(kinds[1])
    x, zero = draw.integers(limits.min, limits.max, (rows, depth)).astype(kinds[0]), np.array([7], kinds[0])
    x[0], weights[:, 0] = limits.max, largest
    plan = make_plan(
        open_file(product_file(folder, weights, rows, kinds[0]), inputs=[x, zero]).network, resolve_target(target, 2)
    )
    expected = (x.astype(int) - 7) @ (weights.astype(int) - 100 * (kinds[1] == "uint8"))
    return plan, Example((x, zero), (expected.astype("int32"),), 0)


@pytest.mark.parametrize(
    ("target", "largest", "dot"),
    [
        (None, 127, None),
        (X86 | {"mcpu": "haswell"}, 64, "vpmaddubsw"),
        (X86 | {"mcpu": "haswell"}, 65, "vpmaddwd"),
        (X86 | {"mcpu": "nehalem"}, 127, "plain"),
    ],
)
def test_sums_are_exact_at_random_shapes_and_schedules(target, largest, dot, tmp_path):
    needs(not reason_not_runnable(resolve_target(target)), "an x86 CPU with AVX2")
    draw = random.Random(largest)
    kinds = ("uint8", "int8") if dot else ("int8", "uint8")
    shape = draw.randint(1, 30), draw.randint(5, 70), draw.randint(16, 70)
    plan, example = exact_case(tmp_path, target, largest if dot else 255, *shape, kinds)
    (task,) = (each for each in extract_tasks(plan).values() if each.kernel.family == "int8_dense")
    assert dot in (None, task.kernel.dot.name) and plan.flops == 2 * np.prod(shape)
    space = DecisionSpace(task.design_spaces)
    point = tuple(draw.randrange(len(knob.options)) for knob in space.knobs)
    for schedules in ({}, {task.name: space.schedule(point, task.context(None, seed=1))}):
        np.testing.assert_array_equal(build(plan, schedules)(*example.inputs), example.expected[0])


@pytest.mark.parametrize(
    ("cpu", "window", "channels", "is_full", "tile"),
    [
        ("cascadelake", (3, 3), 40, False, [4, 4]),
        ("haswell", (3, 3), 120, True, [2, 4]),  # 4x4 would overflow
        ("haswell", (1, 7), 33, False, [1, 2]),
    ],
)
def test_winograd_in_whole_numbers_is_exact_at_the_extremes(cpu, window, channels, is_full, tile, tmp_path):
    target = resolve_target(X86 | {"mcpu": cpu}, 2)
    draw, pads = np.random.default_rng(channels), [each // 2 for each in window]
    weights, x = draw.choice([-127, 127], (19, channels, *window)), draw.choice([0, 255], (1, channels, 15, 16))
    x[:, :, :7], weights[0] = 255, 127 if is_full else weights[0]
    graph = f"""m (uint8{list(x.shape)} x) => (float[1, 19, 15, 16] y)
        <int8{list(weights.shape)} w = {{{", ".join(map(str, weights.flat))}}}, float one = {{1}}, uint8 zero = {{9}}>
        {{ a = DequantizeLinear(x, one, zero) b = DequantizeLinear(w, one) y = Conv<pads = {pads * 2}>(a, b) }}"""
    network = open_file(onnx_text(tmp_path, graph), inputs=[image := x.astype("uint8")]).network
    wanted = nn.functional.conv2d(torch.tensor(x - 9.0), torch.tensor(weights).double(), padding=pads).numpy()
    plan = make_plan(network, target, algorithms=dict.fromkeys(["winograd", "vnni_winograd"], "winograd 4x4"))
    (task,) = (each for each in extract_tasks(plan).values() if each.kernel.family == "int8_winograd")
    assert sorted(each.outputs for each in task.kernel.transforms) == tile
    space = DecisionSpace(task.design_spaces)
    point = tuple(int(draw.integers(len(knob.options))) for knob in space.knobs)
    for schedules in ({}, {task.name: space.schedule(point, task.context(None, seed=1))}):
        program = build(plan, schedules)
        if not reason_not_runnable(target):  # QEMU has no AVX-512
            np.testing.assert_allclose(program(image), wanted, rtol=2e-7, atol=0.5)  # float32 rounds sums past 2**24


@pytest.mark.parametrize("target", [None, X86 | {"mcpu": "haswell"}], ids=["host", "avx2"])
@pytest.mark.parametrize(("groups", "channels", "filters"), [(8, 4, 4), (6, 3, 5), (16, 1, 2), (3, 8, 7)])
def test_narrow_groups_share_a_vector_and_stay_exact(groups, channels, filters, target, tmp_path):
    needs(not reason_not_runnable(target := resolve_target(target, 2)), "an x86 CPU with AVX2")
    draw = np.random.default_rng(groups)
    weights = draw.integers(-127, 128, (groups * filters, channels, 3, 3))
    x = draw.integers(0, 256, (2, groups * channels, 7, 9))
    wanted = nn.functional.conv2d(torch.tensor(x - 9.0), torch.tensor(weights).double(), padding=1, groups=groups)
    graph = f"""m (uint8{list(x.shape)} x) => (float{list(wanted.shape)} y)
        <int8{list(weights.shape)} w = {{{", ".join(map(str, weights.flat))}}}, float one = {{1}}, uint8 zero = {{9}}>
        {{ a = DequantizeLinear(x, one, zero) b = DequantizeLinear(w, one)
           y = Conv<pads = [1, 1, 1, 1], group = {groups}>(a, b) }}"""
    plan = make_plan(open_file(onnx_text(tmp_path, graph), inputs=[image := x.astype("uint8")]).network, target)
    (kernel,) = (each for each in plan.kernels.values() if each.family == "int8_conv")
    assert kernel.dot.name != "plain" and kernel.flops == 2 * wanted.numel() * channels * 9
    np.testing.assert_array_equal(build(plan)(image), wanted.numpy())


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (X86 | {"mcpu": "cascadelake"}, "vpdpbusd"),
        (X86 | {"mcpu": "alderlake"}, "vpdpbusd"),
        (ARM, "sdot"),
        (ARM_I8MM, "smmla"),
    ],
)
def test_the_inner_loop_is_dot_products_without_spills(target, instruction, tmp_path):
    plan, example = exact_case(tmp_path, target, 127, 48, 256, 64)
    (kernel,) = (each for each in plan.kernels.values() if each.flops)
    assembly = tvm.tirx.build(kernel.default(plan.target).mod, plan.target, kernel.pipeline).inspect_source("asm")
    loop = busiest_loop(assembly)
    assert loop.fmas == len(re.findall(instruction, loop.text)) >= loop.instructions / 2 and loop.spills == 0
    if target is ARM:
        needs(not arm.reason_not_emulated(plan.target), "the ARM emulator")
        program = build(plan)
        program.example = example
        assert arm.emulate(program.export(tmp_path / "program")) == 0


@pytest.mark.parametrize(("rows", "depth", "dot"), [(23, 72, "smmla"), (1, 16, "smmla"), (9, 36, "sdot")])
def test_smmla_takes_two_rows_at_once_and_is_exact(rows, depth, dot, tmp_path):
    plan, example = exact_case(tmp_path, ARM_I8MM, 127, rows, depth, 22)
    (task,) = (each for each in extract_tasks(plan).values() if each.kernel.flops)
    assert (task.kernel.family, task.kernel.dot.name) == ("int8_dense", dot)
    needs(not arm.reason_not_emulated(plan.target), "the ARM emulator")
    for number, schedules in enumerate([{}, *[random_schedules(plan, 1)] * (rows > 16)]):
        program = build(plan, schedules)
        program.example = example
        assert arm.emulate(program.export(tmp_path / str(number))) == 0


def test_smmla_serves_the_short_tiles_of_rows_that_vary(tmp_path):
    draw, zero = np.random.default_rng(0), np.array([7], "uint8")
    weights, x = draw.integers(-127, 128, (32, 24), "int8"), draw.integers(0, 256, (30, 32), "uint8")
    program = workbench.compile(product_file(tmp_path, weights, "rows"), (x, zero), ARM_I8MM, threads=1)
    needs(not arm.reason_not_emulated(program.target), "the ARM emulator")
    for rows in (11, 14):
        program.example = Example((x[:rows], zero), (((x[:rows].astype("int32") - 7) @ weights),), 0)
        assert arm.emulate(program.export(tmp_path / str(rows))) == 0


def test_records_from_before_smmla_keep_their_kernel(tmp_path):
    network, target = exact_case(tmp_path, ARM_I8MM, 127, 8, 32, 16)[0].options.network, resolve_target(ARM_I8MM, 2)

    def plan_with(algorithms):
        return make_plan(network, target, algorithms=algorithms)

    (old,) = (each for each in extract_tasks(plan_with({"instruction": "one row"})).values() if each.kernel.flops)
    records = RecordSet([Record(old.identity, describe(target), 1e-3, "[]", "", "")], asked_for=True)
    assert old.kernel.dot.name == "sdot" and old.kernel in records.plan(target, plan_with).kernels.values()
    assert old.kernel not in plan_with({}).kernels.values()


@pytest.mark.parametrize("target", [None, X86 | {"mcpu": "haswell"}, ARM], ids=["host", "avx2", "arm"])
@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 131), ("int8", -3)])
def test_a_gated_activation_is_looked_up_for_every_byte(target, dtype, zero, tmp_path):
    target = resolve_target(target, 1)
    needs(not (arm.reason_not_emulated if "aarch64" in str(target) else reason_not_runnable)(target), "that CPU")
    graph = f"""m ({dtype}[3, 256] x) => ({dtype}[3, 256] y) <float s = {{0.047}}, float t = {{0.0041}},
        float u = {{0.029}}, {dtype} z = {{{zero}}}, {dtype} low = {{{np.iinfo(dtype).min}}}>
        {{ a = DequantizeLinear(x, s, z)  b = Sigmoid(a)  c = QuantizeLinear(b, t, low)  d = DequantizeLinear(c, t, low)
           e = Mul(a, d)  y = QuantizeLinear(e, u, z) }}"""
    x = np.random.default_rng(0).permutation(768).astype(dtype).reshape(3, 256)
    a = (x.astype(float) - zero) * 0.047
    wanted = np.clip(
        np.rint(a * np.rint(1 / (1 + np.exp(-a)) / 0.0041) * 0.0041 / 0.029) + zero, None, np.iinfo(dtype).max
    )
    network = open_file(onnx_text(tmp_path, graph), inputs=[x]).network
    for disable in ([], ["byte_tables"]):
        plan = make_plan(network, target, disable=disable)
        assert any("sigmoid" in repr(kernel) for kernel in plan.kernels.values()) == bool(disable)
        program = build(plan)
        program.example = Example((x,), (wanted.astype(dtype),), 0)
        if "aarch64" in str(target):
            assert arm.emulate(program.export(tmp_path / str(len(disable)))) == 0
        else:
            np.testing.assert_array_equal(program(x), wanted)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.wide = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, padding=1)
        self.depthwise, self.side, self.head = (
            nn.Conv2d(16, 16, 3, 1, 1, groups=16),
            nn.Conv2d(16, 6, 1),
            nn.Linear(22, 9),
        )

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(x).relu(), 3, 2, 1)
        x = (x + self.depthwise(nn.functional.relu6(self.wide(x)))).relu()
        x = torch.cat([x, self.side(nn.functional.avg_pool2d(x, 3, 1, 1))], 1)
        return self.head(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    torch.manual_seed(0)
    path, images = tmp_path_factory.mktemp("block") / "block.onnx", torch.randn(4, 1, 3, 18, 18)
    torch.onnx.export(Block().eval(), (images[0],), path, dynamo=False, input_names=["x"])
    return path, images.numpy()


def quantised(block, folder, **settings):
    feeds = iter({"x": image} for image in block[1])
    reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    quantization.quantize_static(block[0], folder / "int8.onnx", reader, **settings)
    return folder / "int8.onnx"


@pytest.mark.parametrize(
    "settings",
    [
        {"per_channel": True},
        {"activation_type": Type.QUInt8, "weight_type": Type.QUInt8},
        {"quant_format": quantization.QuantFormat.QOperator, "activation_type": Type.QUInt8, "per_channel": True},
    ],
    ids=["signed by channel", "unsigned by tensor", "operators"],
)
def test_each_form_of_file_runs_in_integers(settings, block, tmp_path):
    path, image = quantised(block, tmp_path, **settings), block[1][0]
    program = workbench.compile(path, image, cache=False)
    plan = make_plan(open_file(path, inputs=[image]).network, program.target)
    assert [each for each in families(plan) if "conv" in each or "dense" in each] == ["int8_conv"] * 3 + ["int8_dense"]
    convolutions = [each for each in plan.kernels.values() if each.family in ("int8_conv", "depthwise", "max_pool")]
    assert {each.operands[0].dtype for each in convolutions} == {"uint8"} and not program.fallback_layers
    assert loss([program(image)], program.example.expected) < 0.01


def test_the_tuner_checks_quantised_kernels_on_outputs_that_vary(block, tmp_path):
    network = open_file(quantised(block, tmp_path, per_channel=True), inputs=[block[1][0]]).network
    tasks = [each for each in extract_tasks(make_plan(network, resolve_target(None, 1))).values() if each.kernel.flops]
    assert {"int8_conv", "depthwise"} <= {task.kernel.family for task in tasks}
    with contextlib.closing(KernelTimer(here())) as timer:
        for task in tasks:
            arrays, (output,) = operands(task.module["main"], task.quantised_weights)
            tensors = [tvm.runtime.tensor(array) for array in arrays]
            tvm.tirx.build(task.module, task.target)["main"](*tensors)
            assert len(np.unique(tensors[output].numpy())) >= min(20, arrays[output].size // 3), task.name
            (outcome,) = timer.measure(task.workload, [task.default().mod])
            assert outcome.cause is None, outcome.comment


def test_without_its_passes_a_file_gives_the_same_from_other_code(block, tmp_path):
    path, image = quantised(block, tmp_path), block[1][0]
    usual, *others = (
        workbench.compile(path, image, disable=names, cache=False)
        for names in ([], ["integers"], ["dot_products"], ["float_rounding"])
    )
    for program in others:
        assert program.source() != usual.source() and loss([program(image)], [usual(image)]) < 0.01


def test_the_check_names_a_layer_that_is_two_steps_off(block, tmp_path, monkeypatch):
    right = expressions.OPERATORS["quantise"]
    monkeypatch.setitem(
        expressions.OPERATORS, "quantise", right._replace(tir=lambda x, *rest: right.tir(x + 2.0, *rest))
    )
    with pytest.raises(workbench.CheckError, match=r"layer x_QuantizeLinear is [23] rounding steps off"):
        workbench.compile(quantised(block, tmp_path), block[1][0], cache=False)


def test_attention_multiplies_two_quantised_tensors(tmp_path):
    attention = Function(lambda self, x: (self.project(x) @ x.mT).softmax(-1) @ x, project=nn.Linear(16, 16))
    cases = list(torch.randn(3, 2, 20, 16))
    program = workbench.compile(attention, cases[0], dtype="int8", calibration=cases, cache=False)
    kernels = [program.manifest.kernels[name] for name, _, _ in program.manifest.sites]
    assert [each.family for each in kernels if each.flops] == ["int8_dense", "int8_batch_matmul", "int8_batch_matmul"]
    assert 0 < loss([program(cases[0])], [attention(cases[0]).detach().numpy()]) < 0.05


def test_a_dynamically_quantised_file(tmp_path):
    torch.onnx.export(nn.Linear(24, 20), (x := torch.randn(1, 5, 24),), tmp_path / "m.onnx", dynamo=False)
    quantization.quantize_dynamic(tmp_path / "m.onnx", tmp_path / "q.onnx")
    assert "MatMulInteger" in [node.op_type for node in onnx.load(tmp_path / "q.onnx").graph.node]
    program = workbench.compile(tmp_path / "q.onnx", x, cache=False)
    assert "int8_dense" in [each.family for each in program.manifest.kernels.values()] and not program.fallback_layers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float32", "calibration": [np.ones((2, 4), "float32")]}, 'applies to dtype="int8"'),
        ({"calibration": []}, "holds no inputs"),
        ({"calibration": np.ones((2, 4), "float32")}, "must be a list"),
        ({"calibration": [np.ones((3, 4), "float32")]}, r"item 0 must be float32 \[2, 4\]"),
        ({"calibration": [np.full((2, 4), np.nan, "float32")]}, "item 0 holds NaN"),
        ({"calibration": "absent.npy"}, "cannot be read"),
        ({"target": "cuda"}, "only CPUs have int8 kernels"),
    ],
)
def test_bad_calibration_is_refused(options, message):
    with pytest.raises(workbench.InputError, match=message):
        workbench.compile(nn.Linear(4, 4), torch.ones(2, 4), **{"dtype": "int8"} | options)
