"""Seeded property tests of volumes, transposed convolution, transposition and what is fused, against torch."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_matches_torch, families, plan_of
from torch import nn

import workbench
from workbench.compiler.build import build


def sizes(draw, rank, low, high):
    return [draw.randint(low, high) for _ in range(rank)]


@pytest.mark.parametrize("seed", range(6))
def test_convolutions_of_volumes_and_transposed_ones_match_torch(seed):
    draw, is_transposed = random.Random(seed), seed % 2
    rank, groups = draw.randint(1, 3) if is_transposed else 3, draw.choice([1, 1, 2])
    channels, filters = groups * draw.choice([3, 16, 20]), groups * draw.choice([3, 16])
    settings = [sizes(draw, rank, *each) for each in ((1, 3), (1, 2), (0, 2))]
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    layer = kind(channels, filters, *settings, dilation=sizes(draw, rank, 1, 2), groups=groups, bias=seed > 1)
    pool = getattr(nn, f"{draw.choice(['Max', 'Avg'])}Pool{rank}d")(2, padding=1)
    model = nn.Sequential(layer, nn.GroupNorm(1, filters), pool)
    assert_matches_torch(model, torch.randn(2, channels, *sizes(draw, rank, 6, 9)), threads=1 + seed % 2)


@pytest.mark.parametrize(("groups", "bias"), [(1, True), (2, False)])
def test_the_phases_of_a_transposed_convolution_share_one_input_and_write_in_place(groups, bias):
    layer = nn.ConvTranspose3d(16, 16 * groups, 3, 2, groups=groups, bias=bias)
    plan = assert_matches_torch(layer, torch.randn(2, 16, 4, 5, 6))
    assert families(plan).count("copy") <= 3 < families(plan).count("conv")


@pytest.mark.parametrize("seed", range(4))
def test_results_that_are_reshaped_and_transposed_into_a_concatenation_match_torch(seed):
    draw = random.Random(seed)
    layers, axes, axis = nn.ModuleList(nn.Conv2d(16, 20, 1) for _ in range(2)), draw.sample(range(4), 4), seed

    def joined(_, x):
        parts = [each(x).flatten(2).unflatten(1, (4, 5)).permute(axes) for each in layers]
        return torch.cat([parts[0], parts[1].tanh() if seed % 2 else parts[1]], axis)

    (model := Function(joined)).layers = layers
    assert_matches_torch(model, torch.randn(2, 16, 3, 7))


@pytest.mark.parametrize("seed", range(6))
def test_a_last_convolution_of_a_few_channels_needs_no_copy(seed):
    draw, rank = random.Random(seed), 1 + seed % 3
    size, stride, dilation = sizes(draw, rank, 1, 3), [*sizes(draw, rank - 1, 1, 2), 1], sizes(draw, rank, 1, 2)
    layer = getattr(nn, f"Conv{rank}d")(draw.randint(1, 3), draw.randint(1, 21), size, stride, 0, dilation)
    x = torch.randn(draw.randint(1, 2), layer.in_channels, *sizes(draw, rank - 1, 5, 7), draw.randint(20, 90))
    assert families(assert_matches_torch(nn.Sequential(layer, nn.ReLU()), x, threads=1 + seed % 2)) == ["conv"]


@pytest.mark.parametrize("seed", range(6))
def test_the_phases_of_a_strided_convolution_add_up_to_it(seed):
    draw = random.Random(seed)
    stride = draw.choice([(2, 2), (1, 2), (3, 2)])
    size = [step + draw.randint(1, 2) for step in stride]
    layer = nn.Conv2d(draw.choice([16, 20]), draw.choice([8, 24]), size, stride, sizes(draw, 2, 0, 5))
    x = torch.randn(draw.randint(1, 2), layer.in_channels, *sizes(draw, 2, 8, 14))
    plan = assert_matches_torch(nn.Sequential(layer, nn.ReLU()), x, algorithms={"phases": "phases"})
    assert sum(each in ("conv", "winograd") for each in families(plan)) == math.prod(stride)


def test_a_large_strided_convolution_takes_winograd():
    assert "winograd" in families(plan_of(nn.Conv2d(256, 384, 3, 2), torch.randn(1, 256, 65, 65), threads=1))


def test_a_volume_with_many_channels_takes_winograd():
    plan = assert_matches_torch(nn.Conv3d(64, 64, 3, padding=1), torch.randn(1, 64, 3, 24, 24))
    assert "winograd" in families(plan)


def test_explicit_zeros_become_the_padding_of_a_convolution():
    padded, own = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(64, 64, 3)), nn.Conv2d(64, 64, 3, padding=1)
    image = torch.randn(1, 64, 24, 24)
    assert families(assert_matches_torch(padded, image)) == families(plan_of(own, image, threads=2))


@pytest.mark.parametrize("seed", range(8))
def test_a_transposition_is_exact(seed):
    draw = random.Random(seed)
    shape = [draw.choice([3, 8, 16, 21, 300]), draw.randint(1, 3), draw.choice([9, 16, 37, 270])]
    x, bias = torch.randn(shape), torch.randn(shape[0])
    model = Function(
        lambda _, x, bias: F.pad(x.permute(2, 1, 0), (0, seed % 2)) if seed < 4 else x.permute(2, 1, 0) + bias
    )
    program = build(plan_of(model, x, bias, threads=1 + seed % 2))
    np.testing.assert_array_equal(program.run(x.numpy(), bias.numpy())[0], model(x, bias))


@pytest.mark.parametrize(
    "function",
    [F.leaky_relu, F.mish, F.softplus, F.elu, F.logsigmoid, lambda x: (x * x.flip(0)).sum(0), lambda x: x.prod(0)],
)
def test_one_pass_serves_a_whole_formula(function):
    plan = assert_matches_torch(Function(lambda _, x: function(x)), 3 * torch.randn(6, 64))
    assert len(plan.sites) == 1 and not any(each.is_fallback for each in plan.kernels.values())


def test_log_and_mish_are_as_exact_as_torch_over_all_floats():
    bits = np.random.default_rng(0).integers(0, 2**32, 50_000, "uint32")
    special = [0, -0.0, 1, np.inf, -np.inf, np.nan, 1e-45, 1 + 2**-23, 1 - 2**-24]
    x = torch.tensor(np.concatenate([bits.view("float32"), np.linspace(0.5, 2, 999), special], dtype="float32"))
    model = Function(lambda _, x: (x.log(), F.mish(x)))
    found = build(plan_of(model, x)).run(x.numpy())
    for ours, exact, smallest in zip(found, model(x.double()), (0, 1e-35), strict=True):
        np.testing.assert_allclose(ours, exact.float(), 1e-6, smallest)


@pytest.mark.parametrize("shapes", [[(5, 300), (300, 1)], [(2, 5, 70), (2, 70, 1)], [(1, 90), (90, 40)]])
def test_a_product_with_one_row_or_column_is_a_sum_that_keeps_its_flops(shapes):
    a, b = map(torch.randn, shapes)
    plan = assert_matches_torch(Function(lambda _, a, b: a @ b), a, b)
    assert (families(plan), plan.flops) == (["reduction"], 2 * a.shape[-1] * (a @ b).numel())


@pytest.mark.parametrize("axis", range(3))
def test_scans_and_strided_reads_match_torch(axis):
    model = Function(lambda _, x: (x.cumsum(axis), x.cumprod(axis), x.flip(axis) + 1, x[..., axis :: axis + 2] * 2))
    assert_matches_torch(model, torch.rand(3, 7, 70) + 0.5)


def test_a_large_input_is_read_where_it_lies():
    x = torch.randn(96, 32, 16)
    model = Function(lambda self, x: (self.dense(x), x.softmax(-1), x.sum(0), x.mT + 1), dense=nn.Linear(16, 32))
    program, memory = workbench.compile(model, x, threads=1, cache=False), np.empty(x.numel() + 16, "float32")
    for start in (1, 4, 9):
        (shifted := memory[start : start + x.numel()].reshape(x.shape))[:] = x
        for found, wanted in zip(program(shifted), program(x), strict=True):
            np.testing.assert_array_equal(found, wanted)
    assert not program._idle[0]._buffers


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.GroupNorm(2, 6), (3, 6, 20, 33)), (nn.InstanceNorm2d(3), (2, 3, 17, 200)), (nn.Softmax(1), (5, 8192))],
)
def test_the_stages_of_a_long_row_run_together(layer, shape):
    assert families(assert_matches_torch(layer, torch.randn(shape) + 3)) == ["normalisation"]
