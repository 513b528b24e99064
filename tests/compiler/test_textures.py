"""TVM's OpenCL kernels on a real driver."""

import json
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch
import tvm
from helpers import needs, notebook_names

from workbench.compiler.kernels.gpu.opencl import lower
from workbench.compiler.kernels.gpu.traffic import count_traffic
from workbench.compiler.kernels.texture.conv2d import Layer, TextureConv
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.compiler.spaces.tasks import Task
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.trials.races import race_kernels
from workbench.reports.published import HIERARCHIES

pytestmark = pytest.mark.usefixtures("opencl_driver")


TARGET = resolve_target("adreno")
SCHEDULE = notebook_names("texture_conv2d", "schedule")["schedule"]


def task_of(layer, hierarchy, dtype="float32"):
    return Task(layer, TextureConv((), Layer.named(layer), hierarchy, dtype, SCHEDULE), TARGET)


def run_all(contenders):
    rows = race_kernels(
        DeviceSpec(str(TARGET)), {str(n): (task.workload, sch.mod) for n, (task, sch) in enumerate(contenders)}, 1
    )
    return list(rows.values())


def test_random_layers_and_knobs_match_numpy():
    draw, contenders = random.Random(7), []
    for hierarchy in HIERARCHIES * 2:
        channels, height, width, filters = (draw.randint(3, 11) for _ in range(4))
        window = f"{draw.choice([1, 3])}x{draw.randint(1, 2)}x{draw.randint(0, 2)}"
        sizes = f"{channels}x{height}x{width}"
        task = task_of(
            f"conv2d:{sizes}x{filters}x{window}" if len(contenders) < 3 else f"depthwise:{sizes}x{window}", hierarchy
        )
        space, context = DecisionSpace(task.design_spaces), task.context(None, 1)
        points = (tuple(draw.randrange(len(knob.options)) for knob in space.knobs) for _ in range(50))
        contenders.append((task, next(filter(None, (space.schedule(point, context) for point in points)))))
    assert [(row.status, row.comment) for row in run_all(contenders)] == [("ok", "")] * 6


@pytest.mark.parametrize("name", ["conv2d:5x7x6x6x3x2x1", "depthwise:6x7x6x3x1x2"])
def test_the_numpy_reference_is_a_convolution(name):
    layer = (kernel := task_of(name, "texture_local").kernel).layer
    example = kernel.example()
    (data, filters), (expected,) = example.inputs, example.expected
    image, result = (torch.tensor(each).permute(0, 1, 4, 2, 3).flatten(1, 2).float() for each in (data, expected))
    weights = torch.tensor(filters).permute(0, 4, 1, 2, 3).flatten(0, 1)
    groups = image.shape[1] if layer.depthwise else 1
    torch.testing.assert_close(torch.conv2d(image, weights, None, layer.stride, layer.padding, groups=groups), result)


@pytest.mark.parametrize("hierarchy", HIERARCHIES)
def test_only_texture_variants_read_images_and_only_shared_ones_use_local_memory(hierarchy):
    task = task_of("conv2d:8x8x8x8x3", hierarchy)
    source = lower(task.default().mod["main"], TARGET, task.kernel.pipeline).source
    body = source[source.rindex("__kernel") :]
    assert ("READ_IMAGEF" in body) == ("__global" not in body) == ("texture" in hierarchy)
    assert ("__local" in body) == ("barrier(" in body) == ("shared" in hierarchy)


def test_without_the_workaround_texture_stores_are_wrong():
    """When this fails, TVM has been fixed and `keep_texel_stores_whole` can go."""
    script = """
import itertools, pickle, sys, numpy, tvm
from tvm.tirx import compilation_pipeline as pipelines
from workbench.lab.devices.opencl.device import OpenClDevice
from workbench.compiler import backends
from workbench.runtime.checking import relative_error
stock = tvm.tirx.get_tir_pipeline("adreno"), pipelines.finalize_host_passes, pipelines.finalize_device_passes
pipelines.register_tir_pipeline("stock", lambda: stock)
(module, target, ours, example), device = pickle.load(sys.stdin.buffer), OpenClDevice("")
for pipeline in (ours, "stock"):
    arrays = zip((*example.inputs, numpy.zeros_like(example.expected[0], "float32")), module["main"].params)
    tensors = [device.tensor(array, buffer.scope()) for array, buffer in arrays]
    device.timed(device.build(module, tvm.target.Target(target), pipeline), "main", itertools.repeat(tensors))()
    print(relative_error([tensors[-1].numpy()], example.expected) < 1e-4)
"""
    task = task_of("conv2d:4x4x4x4x1", "texture_local")
    given = pickle.dumps((task.default().mod, str(TARGET), task.kernel.pipeline, task.kernel.example()))
    done = subprocess.run([sys.executable, "-c", script], input=given, capture_output=True)
    assert done.stdout.split() == [b"True", b"False"], done.stderr[-2000:]


def test_what_the_device_lacks_is_a_skipped_row():
    wide, crowded = task_of("conv2d:4x1x200000x4x1", "texture_local"), task_of("conv2d:4x128x128x4x1", "shared_local")
    deep, half = (
        task_of("conv2d:4096x16x16x64x1", "shared_local"),
        task_of("conv2d:4x4x4x4x1", "texture_local", "float16"),
    )
    whole = [-1, 1, 128, 1]
    hungry = {"tile_y": [-1, 1, 16, 1], "tile_x": [-1, 1, 16, 1], "tile_rcc": [-1, 1024]}
    schedules = [
        wide.default(),
        crowded.kernel.configured({"tile_y": whole, "tile_x": whole}),
        deep.kernel.configured(hungry),
    ]
    *rows, in_half = run_all([*zip((wide, crowded, deep), schedules, strict=True), (half, half.default())])
    for row, reason in zip(rows, ("image of", "work-group of", "local memory"), strict=True):
        assert (row.status, reason in row.comment) == ("skipped", True), row
    assert in_half.status == "ok" or (in_half.status, "float16" in in_half.comment) == ("skipped", True)


OCLGRIND_SCRIPT = """
import itertools, json, sys, numpy, tvm
from workbench.lab.devices.opencl.device import OpenClDevice
from workbench.compiler.kernels.texture.lowering import TEXTURE_PIPELINE
from workbench.compiler.targets.resolving import resolve_target
device = OpenClDevice("oclgrind")
for text in json.load(sys.stdin):
    kernel = device.build(tvm.ir.load_json(text), resolve_target("adreno"), TEXTURE_PIPELINE)
    parameters = kernel.at({}).lowered.parameters
    tensors = [device.tensor(numpy.ones(each.shape, each.dtype), each.scope) for each in parameters]
    device.timed(kernel, "main", itertools.repeat(tensors))()
"""
# Oclgrind lists calls by their mangled names, in which AS1 is global memory and AS3 is local.
OCLGRIND_CALLS = {
    r"vload4\w*AS1": ("global_read", 16),
    r"vstore4\w*AS1": ("global_written", 16),
    r"vload4\w*AS3": ("local_read", 16),
    r"vstore4\w*AS3": ("local_written", 16),
    r"read_imagef": ("texture_read", 16),
    r"write_imagef": ("texture_written", 16),
    r"barrier": ("barriers", 1),
}


def test_traffic_counts_agree_with_oclgrind():
    needs(shutil.which("oclgrind"), "Oclgrind")
    tasks = [task_of("conv2d:12x7x6x8x3x1x1", hierarchy) for hierarchy in HIERARCHIES]
    modules = [task.default().mod for task in tasks]
    command = ["oclgrind", "--inst-counts", "--build-options", "-cl-opt-disable", sys.executable, "-c", OCLGRIND_SCRIPT]
    given = json.dumps([tvm.ir.save_json(module) for module in modules])
    done = subprocess.run(
        command, input=given, capture_output=True, text=True, env=os.environ | {"PYOPENCL_NO_CACHE": "1"}
    )
    reports = done.stdout.split("Instructions executed for kernel")[1:]
    assert len(reports) == 3, done.stderr[-2000:]
    for task, module, report in zip(tasks, modules, reports, strict=True):
        seen = Counter()
        for count, what in re.findall(r"([\d,]+) - (.*)", report):
            for pattern, (name, size) in OCLGRIND_CALLS.items():
                seen[name] += size * int(count.replace(",", "")) * bool(re.search(pattern, what))
            if plain := re.match(r"(load|store) (global|local) \(([\d,]+) bytes", what):
                seen[f"{plain[2]}_{'read' if plain[1] == 'load' else 'written'}"] += int(plain[3].replace(",", ""))
        assert count_traffic(lower(module["main"], TARGET, task.kernel.pipeline)) == dict(seen)
