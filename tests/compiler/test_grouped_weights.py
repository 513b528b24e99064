"""Weights in groups of 4 and 8 bits: each micro-kernel on numbers that it must multiply exactly."""

import contextlib

import numpy as np
import onnx
import pytest
from helpers import families, here, needs
from onnx import helper, numpy_helper

import workbench
from benchmarks.gpu_graphs import random_schedules
from workbench.compiler.build import build
from workbench.compiler.planning import make_plan
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.models.files import open_file
from workbench.lab.devices.emulators import arm
from workbench.lab.trials.timer import KernelTimer
from workbench.runtime.example import Example
from workbench.runtime.runnable import reason_not_runnable

X86 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu"}
ARM = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76"}


def nibbles(steps):
    steps = np.pad(steps, [(0, 0)] * (steps.ndim - 1) + [(0, steps.shape[-1] % 2)])
    return steps[..., ::2] | steps[..., 1::2] << 4


def layer_file(folder, rows, depth, columns, bits=4, block=32, has_zeros=False, level=4):
    """Returns a file of one `MatMulNBits`, an input whose groups round exactly, and the layer's weights."""
    draw, blocks = np.random.default_rng(depth), -(-depth // block)
    steps = draw.integers(0, 2**bits, (columns, blocks, block), dtype="uint8")
    steps[0], steps[1] = 2**bits - 1, 0  # which would overflow a careless sum in 16 bits
    zeros = draw.integers(0, 2**bits, (columns, blocks), dtype="uint8") if has_zeros else np.uint8(2 ** (bits - 1))
    scales, pack = draw.choice(np.float32([-1, 0.5, 1]), (columns, blocks)), nibbles if bits == 4 else np.asarray
    tensors = {"w": pack(steps), "s": scales} | ({"z": pack(zeros)} if has_zeros else {})
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    node = helper.make_node("MatMulNBits", ["x", *tensors], ["y"], "dense", domain="com.microsoft", **sizes)
    x, y = (helper.make_tensor_value_info(*each) for each in (("x", 1, ["rows", depth]), ("y", 1, ["rows", columns])))
    graph = helper.make_graph([node], "m", [x], [y], list(map(numpy_helper.from_array, tensors.values(), tensors)))
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), folder / "m.onnx")
    data = draw.integers(-127, 128, (rows, depth)).astype("float32")
    data[:, ::32], data[0] = -127, 127
    weights = (steps - np.asarray(zeros, float)[..., None]) * scales[..., None]
    return folder / "m.onnx", data, weights.reshape(columns, -1)[:, :depth].T


@pytest.mark.parametrize(
    ("target", "dot", "sizes", "form"),
    [
        (X86 | {"mcpu": "cascadelake"}, "vpdpbusd_int4", (13, 96, 40), {}),
        (X86 | {"mcpu": "cascadelake"}, "vpdpbusd_int8_grouped", (1, 100, 16), {"bits": 8, "has_zeros": True}),
        (X86 | {"mcpu": "haswell"}, "vpmaddubsw_int4", (7, 128, 19), {"block": 64, "has_zeros": True}),
        (X86 | {"mcpu": "haswell"}, "vpmaddubsw_int8_grouped", (9, 32, 24), {"bits": 8, "has_zeros": True}),
        (X86 | {"mcpu": "skylake-avx512"}, "vpmaddubsw_int8_grouped", (5, 64, 32), {"bits": 8}),
        (X86 | {"mcpu": "haswell"}, "fma_int4", (9, 70, 21), {"level": 0, "has_zeros": True}),
        (X86 | {"mcpu": "haswell"}, "fma_int8_grouped", (2, 64, 3), {"bits": 8}),
        (ARM, "sdot_int4", (7, 64, 10), {}),
        (ARM, "sdot_int8_grouped", (3, 64, 9), {"bits": 8, "has_zeros": True}),
    ],
)
def test_each_micro_kernel_is_exact(target, dot, sizes, form, tmp_path):
    path, data, weights = layer_file(tmp_path, *sizes, **form)
    source = open_file(path, inputs=[data])
    plan = make_plan(source.network, resolve_target(target, 2), "int4" if source.rounding_layers else "float32")
    (kernel,) = (each for each in plan.kernels.values() if each.flops)
    assert kernel.dot.name == dot and sum(each.nbytes for each in plan.weights) < weights.size * 2.5
    example = Example((data,), ((data @ weights).astype("float32"),), 1e-6)
    program = build(plan, random_schedules(plan, 0) if form.get("has_zeros") else None)
    assert dot.startswith("fma") or dot.partition("_")[0] in program.source()
    program.example = example
    if target is ARM:
        needs(not arm.reason_not_emulated(plan.target), "QEMU for ARM")
        assert arm.emulate(program.export(tmp_path / "program")) < 1e-6
    elif not reason_not_runnable(plan.target):  # QEMU has no AVX-512
        example.check(program.run(data))


def test_rows_may_vary_and_a_bad_value_stays_in_its_row(tmp_path):
    path, data, weights = layer_file(tmp_path, 20, 64, 32)
    program = workbench.compile(path, data, threads=1)
    data[3, 5], data[4, 40], data[5], data[6] = np.nan, np.inf, 0, data[6] * 2.0**-100
    for rows in (20, 1, 7):
        found, wanted = program(data[:rows]), data[:rows].astype(float) @ weights
        assert not np.isfinite(found[3:5]).any()
        np.testing.assert_allclose(np.delete(found, np.s_[3:5], 0), np.delete(wanted, np.s_[3:5], 0), 1e-4)


def test_a_file_is_exact_unless_it_or_its_user_allows_rounding(tmp_path):
    path, data, weights = layer_file(tmp_path, 5, 64, 32, level=0)
    data = np.random.default_rng(0).standard_normal(data.shape, "float32")
    exact, rounded = (workbench.compile(path, data, dtype=each, dynamic_shapes=False) for each in ("float32", "int4"))
    np.testing.assert_allclose(exact(data), data @ weights, atol=1e-4)
    assert exact.example.tolerance < rounded.example.tolerance
    assert [each.family for each in exact.manifest.kernels.values()] == ["float_int4_dense"]
    source = open_file(path, inputs=[data])
    assert families(make_plan(source.network, exact.target, disable="grouped_weights")) == ["dense"]


def test_the_tuner_checks_them_against_stock_tvm(tmp_path):
    path, data, _ = layer_file(tmp_path, 12, 64, 32, has_zeros=True)
    plan = make_plan(open_file(path, inputs=[data]).network, resolve_target(None, 1), "int4")
    (task,) = (each for each in extract_tasks(plan).values() if each.kernel.flops)
    assert families(plan)[-1].endswith("int4_dense")
    with contextlib.closing(KernelTimer(here())) as timer:
        (outcome,) = timer.measure(task.workload, [task.default().mod])
    assert outcome.cause is None, outcome.comment
