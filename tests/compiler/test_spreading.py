"""No output is spoilt by an input that it does not depend on, whichever algorithm computes it."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_like_torch, families, plan_of
from torch import nn

from benchmarks.graphs import assert_stays_local
from workbench.compiler.build import build
from workbench.compiler.planning import make_plan


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_graph(draw):
    """One block for each kind of choice, in a random order, each with a residual and an activation."""

    def block(*layers):
        return Function(lambda m, x: m.last(m.body(x) + x), body=nn.Sequential(*layers), last=activation())

    def activation():
        return draw.choice([nn.ReLU, nn.Identity, nn.SiLU])()

    def attend(_, x):
        rows = x.permute(0, 2, 3, 1)
        return F.scaled_dot_product_attention(rows, rows, rows).permute(0, 3, 1, 2)

    wide = 32 * draw.randint(8, 9)
    blocks = [
        block(nn.Conv2d(32, 32, 3, padding=1)),
        block(nn.Conv2d(32, wide, 1), activation(), nn.Conv2d(wide, wide, 1), activation(), nn.Conv2d(wide, 32, 1)),
        block(nn.Conv2d(32, 96, 1), activation(), nn.Conv2d(96, 96, 3, 1, 1, groups=96), nn.Conv2d(96, 32, 1)),
        block(nn.AvgPool2d(3, 1, 1), nn.Conv2d(32, 16, 1), activation(), nn.Conv2d(16, 32, 1)),
    ]
    # Attention comes last, since after it every pixel of a row depends on all the others.
    graph = nn.Sequential(*draw.sample(blocks, len(blocks)), Function(attend))
    return graph.eval(), torch.randn(3, 32, draw.randint(22, 27), draw.randint(22, 27))


@pytest.mark.parametrize(("seed", "tile"), enumerate(["2x5", "3x6", "4x4", "5x2", "6x3"]))
def test_no_algorithm_spreads_a_value_in_a_random_graph(seed, tile):
    """Between them, the graphs take each size of Winograd's tile along each axis, and every other algorithm."""
    graph, x = random_graph(draw := random.Random(seed))
    first = plan_of(graph, x, threads=1 + seed % 2)
    kinds = {each.kind for each in first.choices.values()}
    assert kinds >= {"winograd", "strassen", "chains", "pool_order", "row_blocks"}
    chosen = {
        key: f"winograd {tile}" if each.kind == "winograd" else each.algorithms[seed % len(each.algorithms)]
        for key, each in first.choices.items()
    }
    plan = make_plan(first.options.network, first.target, algorithms=chosen)
    assert all(chosen.get(key, taken) == taken for key, taken in plan.algorithms.items())
    assert assert_stays_local(graph, build(plan).run, [x], draw) > 3 * x.numel()


def assert_each_output_is_right(layer, x, family, later):
    """Within 1e-4 of the terms that it adds up, so that a large output cannot hide the error of a small one."""
    plan = plan_of(layer, x)
    assert family in families(plan)
    program, wide = build(plan), layer.double().requires_grad_(False)
    for case in later:
        wanted = wide(case.double()).numpy()
        sizes = torch.func.functional_call(
            wide, {n: each.abs() for n, each in wide.named_parameters()}, case.abs().double()
        )
        found, finite = program(case.numpy()), np.isfinite(wanted)
        np.testing.assert_array_equal(found[~finite], wanted[~finite])
        assert (np.abs(found[finite] - wanted[finite]) <= 1e-4 * sizes.numpy()[finite]).all()


def changed(x, at, value):
    (y := x.clone())[at] = value
    return y


def test_strassen_keeps_rows_of_any_size_apart():
    x = torch.randn(191, 1024)
    later = [x * 10 ** torch.empty(191, 1).uniform_(-30, 30), changed(x, np.s_[::3], 0), changed(x, (-1, 5), torch.inf)]
    assert_each_output_is_right(nn.Linear(1024, 512, bias=False), x, "strassen", later)


def test_winograd_keeps_regions_of_any_size_apart():
    x = torch.randn(2, 36, 21, 23)
    later = [changed(x, np.s_[:, :, 7:, 9:], value) for value in (0, 1e-30, -9999, 1e37, torch.nan)]
    later += [changed(x, (1, 35, 20, 22), -torch.inf), changed(x * 1e-30, np.s_[0, :, 9, 9], 1e-24)]
    assert_each_output_is_right(nn.Conv2d(36, 44, 3, padding=1, bias=False), x, "winograd", later)


def test_a_channel_of_large_values_hides_no_outlier_in_another():
    layer, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 20, 20)
    layer.weight.data[:, 0] *= 1e-7
    x[:, 0] = 1e7
    assert_each_output_is_right(layer, x, "winograd", [changed(x, (0, 1, 9, 9), 1e7)])


def test_a_masked_convolution_does_not_feel_the_pixels_that_it_leaves_out():
    layer, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 20, 20)
    layer.weight.data[:, :, 1:] = 0
    later = [changed(x, np.s_[:, :, start::2], 1e9) for start in (0, 1)]
    assert_each_output_is_right(layer, x, "winograd", later)


@pytest.mark.parametrize(
    ("at", "factor"), [(np.s_[:, 7], 1e-6), (np.s_[7], 1e-6), (np.s_[7, :256], 0), (np.s_[3, 3], torch.inf)]
)
def test_strassen_is_not_offered_weights_that_would_spoil_each_other(at, factor):
    layer = nn.Linear(512, 512)
    layer.weight.data[at] *= factor
    assert families(plan_of(layer, torch.randn(96, 512), algorithms={"strassen": "strassen"})) == ["dense"]


def test_winograd_is_not_offered_outputs_that_see_only_padding():
    assert "winograd" not in families(plan_of(nn.Conv2d(32, 32, 3, padding=3), torch.randn(1, 32, 20, 20)))


GRID = torch.linspace(-1.6, 1.3, 100).view(2, 5, 5, 2)


@pytest.mark.parametrize(
    "layer",
    [
        nn.ConvTranspose2d(4, 6, 3, 2, 1, 1),
        nn.ConvTranspose2d(4, 6, (2, 3), (3, 1), dilation=2, groups=2),
        lambda x: F.grid_sample(x, GRID, align_corners=False),
        lambda x: F.grid_sample(x, GRID, "nearest", align_corners=True),
        lambda x: F.scaled_dot_product_attention(x[:1].nan_to_num(), x[1:], x[1:].nan_to_num(), is_causal=True),
    ],
)
def test_an_operator_has_nan_exactly_where_pytorch_has(layer):
    x = torch.randn(2, 4, 6, 7)
    later = [(changed(x, at, torch.nan),) for at in ((0, 0, 0, 0), (1, 2, 3, 4))]
    assert_like_torch(layer, x, later=later)
