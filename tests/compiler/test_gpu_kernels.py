"""The GPU schedules, on a real OpenCL driver and as CUDA source run on the CPU."""

import math
import random
import re

import numpy as np
import pytest
import torch
from helpers import Function, families, plan_of, torch_outputs
from torch import nn
from tvm import tirx
from tvm.s_tir import dlight

from benchmarks.gpu_graphs import ROUTES, run_plan
from benchmarks.gpus import convolution_bytes, is_tiled, tiled_share
from workbench.common.errors import InputError
from workbench.common.precisions import FLOAT32
from workbench.compiler.build import build
from workbench.compiler.choices import DLIGHT_ROUTE
from workbench.compiler.ir import before_packing
from workbench.compiler.kernels.gpu.dlight import DlightFallback
from workbench.compiler.kernels.gpu.kernel import PIPELINE
from workbench.compiler.kernels.gpu.opencl import lower
from workbench.compiler.targets.gpu import MAX_BLOCKS
from workbench.runtime.checking import relative_error

pytestmark = pytest.mark.usefixtures("opencl_driver")


def assert_right(plan, module, *inputs, seed=None):
    arrays = [each.numpy() for each in inputs]
    limit = 1e-5 if plan.options.precision == FLOAT32 else 1e-2
    assert relative_error(run_plan(plan, arrays, seed), torch_outputs(module, arrays)) < limit


def launches(plan):
    lowered = (
        lower(each.default(plan.target).mod["main"], plan.target, each.pipeline) for each in plan.kernels.values()
    )
    return [launch for each in lowered for launch in each.launches]


@pytest.mark.parametrize(("seed", "route"), list(enumerate(ROUTES)))
def test_random_layers_are_right_at_a_random_point_of_their_spaces(seed, route):
    draw, (target, dtype) = random.Random(seed), ROUTES[route]
    first, second, size = draw.choice([3, 6, 16]), draw.choice([20, 24, 40]), draw.choice([2, 3])
    module = nn.Sequential(
        nn.Conv2d(first, second, size, draw.randint(1, 2), draw.randint(1, 2), draw.randint(1, 2)),
        nn.Conv2d(second, second, 3, padding=1, groups=draw.choice([2, second])),
        *(nn.ReLU(), nn.Flatten(2), nn.LazyLinear(draw.choice([18, 36])), nn.Softmax(-1)),
    )
    module(image := torch.randn(draw.randint(1, 2), first, draw.randint(7, 11), draw.randint(7, 11)))
    assert_right(plan_of(module, image, target=target, dtype=dtype), module, image, seed=seed)


def test_bfloat16_takes_tensor_cores_from_sm_80_on():
    module, image = nn.Sequential(nn.Conv2d(16, 24, 3, padding=1), nn.Conv2d(24, 6, 1)), torch.randn(1, 16, 5, 5)
    plan = plan_of(module, image, target="nvidia/nvidia-h100", dtype="bfloat16")
    assert re.search(r"matrix_a, 16, 16, 16, nv_bfloat16", build(plan).source())
    assert 1e-4 < relative_error(run_plan(plan, [image.numpy()]), torch_outputs(module, [image.numpy()])) < 1e-2
    with pytest.raises(InputError, match="from sm_80 on"):
        plan_of(module, image, target="1080ti", dtype="bfloat16")


def test_half_precision_takes_tensor_cores_and_a_deep_sum_is_shared_among_blocks():
    module, image = (
        nn.Sequential(nn.Conv2d(128, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU()),
        torch.randn(1, 128, 5, 5),
    )
    plan = plan_of(module, image, target="nvidia/nvidia-h100", dtype="float16")
    (kernel,) = (each for each in plan.kernels.values() if each.flops)
    assert kernel.parts > 1 and len(kernel.operands) == 4  # the image, the weights, one bias and the result
    assert "wmma::mma_sync" in build(plan).source()
    assert "wmma" not in build(plan_of(module, image, target="1080ti", dtype="float16")).source()
    assert_right(plan, module, image)


def test_softmax_and_layer_norm_are_one_launch_and_a_maximum_keeps_minus_infinity():
    module = Function(lambda self, x: (self.norm(x.softmax(-1)), (x - math.inf).amax(1)), norm=nn.LayerNorm(70))
    plan = plan_of(module, x := torch.randn(3, 70), target="opencl")
    assert families(plan) == ["normalisation", "elementwise", "reduction"]
    normalised, largest = run_plan(plan, [x.numpy()])
    np.testing.assert_allclose(normalised, torch_outputs(module, [x.numpy()])[0], atol=1e-5)
    assert largest.tolist() == [-math.inf] * 3


def extremes(self, x, y):
    image = self.conv(x)
    return nn.functional.max_pool2d(image.clamp(-1, 1), 2), torch.minimum(image, y).relu(), y.amin(-1), y**5


@pytest.mark.parametrize(
    ("target", "dtype"), [("opencl", "float32"), ("adreno", "float32"), ("nvidia/nvidia-h100", "float16")]
)
def test_extremes_keep_nan_of_either_sign(target, dtype):
    torch.manual_seed(0)
    module, (x, y) = Function(extremes, conv=nn.Conv2d(4, 4, 1)), torch.randn(2, 1, 4, 4, 8)
    plan = plan_of(module, x, y, target=target, dtype=dtype)
    x.view(-1)[3::37], y.view(-1)[::19], y.view(-1)[12::41] = math.nan, math.nan, -math.nan
    for found, wanted in zip(run_plan(plan, [x.numpy(), y.numpy()]), module(x, y), strict=True):
        np.testing.assert_allclose(found, wanted.detach(), rtol=1e-2, atol=1e-2)


def test_metal_and_rocm_get_a_power_and_a_test_for_nan_that_their_compilers_keep():
    def lowered(target):
        plan = plan_of(Function(lambda _, x: (x**5).relu()), torch.randn(8), target=target)
        modules = (
            before_packing(each.default(plan.target).mod, plan.target, PIPELINE) for each in plan.kernels.values()
        )
        return "".join(tirx.get_tir_pipeline(PIPELINE)[2]()(each).script() for each in modules)

    metal, rocm = lowered("apple-m1"), lowered("gfx900")
    assert "precise::pow" in metal and 'reinterpret("uint32' in metal
    assert "__ocml_pow_f32" in rocm and "operand == operand" in rocm


def test_tiles_cut_a_convolutions_traffic_and_mali_takes_no_shared_memory():
    module, image = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 28, 28)
    ours, mali = (plan_of(module, image, target=each) for each in ("opencl", "mali-t860"))
    theirs = plan_of(module, image, target="opencl", algorithms=DLIGHT_ROUTE)
    assert [tiled_share(each) for each in (ours, mali)] == [1, 1]
    (kernel,) = (each for each in theirs.kernels.values() if each.flops)
    assert not is_tiled(dlight.gpu.Fallback().apply(kernel.workload(), theirs.target, False).mod["main"])
    assert convolution_bytes(ours) < convolution_bytes(theirs, as_fallback=True) / 10
    assert [any(each.shared_bytes for each in launches(plan)) for plan in (ours, mali)] == [True, False]


@pytest.mark.parametrize("algorithms", [{}, DLIGHT_ROUTE], ids=["ours", "dlight"])
def test_a_large_batch_stays_within_the_grid(algorithms):
    plan = plan_of(Function(lambda _, x: x @ x), torch.randn(65536, 2, 2), target="cuda", algorithms=algorithms)
    assert all(np.less_equal(each.groups, list(MAX_BLOCKS.values())).all() for each in launches(plan))


def test_operators_without_a_kernel_fall_back_even_if_they_are_plain_loops():
    module = Function(lambda _, x, rows: (x.index_put([rows], x[:2] * 2), x.sin()))
    plan = plan_of(module, *(inputs := (torch.randn(5, 6), torch.tensor([3, 1]))), target="opencl")
    assert sum(isinstance(each, DlightFallback) for each in plan.kernels.values()) >= 2
    assert_right(plan, module, *inputs)
