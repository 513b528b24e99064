"""Whole graphs: what is fused, folded or left to TVM, and that it all matches torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_matches_torch, error_of, families, plan_of
from torch import nn

from workbench.common.errors import InputError
from workbench.common.precisions import PRECISIONS
from workbench.compiler.build import build
from workbench.frontend.models.networks import rescale_weights


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def block(channels, filters, size, **options):
    norm = nn.BatchNorm2d(filters)
    (
        norm.running_mean.normal_(),
        norm.running_var.uniform_(0.5, 2),
        norm.weight.data.normal_(),
        norm.bias.data.normal_(),
    )
    return nn.Sequential(nn.Conv2d(channels, filters, size, **options), norm)


def test_normalisation_residual_and_activation_run_inside_the_convolution():
    def forward(m, x):
        y = m.stem(x).relu()
        return (m.b(m.a(y).relu()) + y).relu().mean((2, 3))

    module = Function(forward, stem=block(3, 16, 1), a=block(16, 8, 1), b=block(8, 16, 1, bias=False))
    plan = assert_matches_torch(module, torch.randn(1, 3, 9, 9))
    assert families(plan) == ["conv", "conv", "conv", "reduction"]
    assert plan.sites[1].layers[:2] == ("a.0", "a.1")


def test_a_convolution_that_is_also_used_unnormalised_is_not_folded():
    def forward(m, x):
        y = m.a[0](x)
        return m.a[1](y), y

    assert_matches_torch(Function(forward, a=block(3, 8, 3)), torch.randn(1, 3, 8, 8))


def test_branches_write_straight_into_their_concatenation():
    def forward(m, x):
        inner = torch.cat([m.b(x), m.c(x).relu()], 1)
        return m.head(torch.cat([m.a(x), inner], 1)).mean((2, 3))

    parts = {"a": nn.Conv2d(3, 12, 1), "b": nn.Conv2d(3, 5, 1), "c": nn.Conv2d(3, 16, 1), "head": nn.Conv2d(33, 8, 1)}
    assert "copy" not in families(assert_matches_torch(Function(forward, **parts), torch.randn(2, 3, 7, 6)))


def test_fully_masked_attention_rows_are_zero_and_need_no_fallback():
    mask = torch.rand(1, 1, 9, 11) > 0.4
    mask[..., 3, :] = False
    inputs = torch.randn(2, 3, 9, 16), torch.randn(2, 3, 11, 16), torch.randn(2, 3, 11, 16), mask
    plan = assert_matches_torch(Function(lambda _, *values: F.scaled_dot_product_attention(*values)), *inputs)
    assert all(kernel.has_rule for kernel in plan.kernels.values())


def shuffle(x):
    return x.view(x.shape[0], 2, -1, *x.shape[2:]).transpose(1, 2).reshape(x.shape)


AFTER_A_CONVOLUTION = {
    "squeeze and excite": lambda x: x * F.hardsigmoid(x.mean((2, 3), keepdim=True)),
    "channel shuffle": lambda x: shuffle(x).chunk(2, 1)[1] + 1,
    "bilinear": lambda x: F.interpolate(x, (13, 20), mode="bilinear"),
    "bilinear, corners": lambda x: F.interpolate(x, (5, 17), mode="bilinear", align_corners=True),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, (4, 5)),
    "uneven adaptive pool": lambda x: F.adaptive_avg_pool2d(x, 3),
    "group norm": lambda x: F.group_norm(x, 3),
    "padding": lambda x: F.pad(x, (1, 2, 0, 3), value=1.5),
    "reflection": lambda x: F.pad(x, (1, 2, 2, 1), mode="reflect"),
    "tokens": lambda x: F.layer_norm(x.flatten(2).transpose(1, 2), [12])[:, 0],
    "flatten": lambda x: x.flatten(1).relu(),
    "same part twice": lambda x: torch.cat([x, x.exp(), x], 2),
    "overlapping concatenations": lambda x: (torch.cat([x, x + 1], 1) * 2, torch.cat([x - 1, x], 3), x),
    "stack": lambda x: torch.stack([x, -x], 2),
    "own transpose": lambda x: (y := x[..., :8].relu()) + y.transpose(2, 3),
    "flip and roll": lambda x: x.flip(3).roll(2, 2),
    "cumulative sum": lambda x: x.cumsum(1).sin(),
    "argmax": lambda x: x.argmax(1),
    "top k": lambda x: x.flatten(1).topk(5).values,
    "comparison": lambda x: torch.where(x > 0, x, F.leaky_relu(x, 0.2) * 3) * (x < 1),
    "pixel shuffle": lambda x: F.pixel_shuffle(x, 2),
    "scalar": lambda x: x.sum() * 2,
    "long chain": lambda x: [x := x * x.sigmoid() + x for _ in range(8)][-1],
}


@pytest.mark.parametrize("name", AFTER_A_CONVOLUTION)
def test_operators_on_a_channels_last_tensor(name):
    module = Function(lambda m, x: AFTER_A_CONVOLUTION[name](m.conv(x)), conv=nn.Conv2d(3, 12, 3, padding=1))
    assert_matches_torch(module, torch.randn(2, 3, 8, 10))


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.Conv1d(9, 10, 3, 2, 1), (2, 9, 21)),
        (nn.ConvTranspose2d(4, 6, 3, 2), (1, 4, 5, 5)),
        (nn.Conv2d(8, 16, 3, groups=8), (1, 8, 9, 9)),
        (nn.Identity(), (3, 4)),
        (nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, activation="gelu"), (2, 7, 32)),
    ],
)
def test_layers(module, shape):
    assert_matches_torch(module, torch.randn(shape))


def test_an_operator_without_a_rule_is_parallel_and_vectorised():
    plan = assert_matches_torch(Function(lambda _, x: x.sin()), torch.randn(64, 1024))
    (info,) = build(plan).manifest.kernels.values()
    script = next(iter(plan.kernels.values())).default(plan.target).mod.script()
    assert info.schedule == "fallback"
    assert "T.parallel" in script
    assert "T.vectorized" in script


def test_embedding_refuses_any_bad_token_without_reading_outside_its_table():
    module, tokens = nn.Embedding(10, 12), torch.tensor([[0, 9, 3]])
    program = build(assert_matches_torch(module, tokens))
    with pytest.raises(InputError, match="the index 1000000 is out of range; it takes 0 to 9"):
        program(np.array([[10**6, 2**32 + 3, -1]]))


def test_nan_passes_through_activations_as_in_torch():
    values = torch.tensor([1.0, torch.nan, -2.0] * 8)
    assert_matches_torch(Function(lambda _, x: (x.relu(), F.relu6(x), F.gelu(x))), values)


def test_float16_halves_the_weights_and_summing_in_float32_is_more_exact():
    module = nn.Sequential(
        block(3, 64, 3), nn.ReLU(), block(64, 64, 3, groups=64), block(64, 64, 3, padding=1), nn.MaxPool2d(2)
    )
    image = torch.randn(1, 3, 16, 16)
    rescale_weights(module, [image])
    plans = {dtype: plan_of(module, image, dtype=dtype) for dtype in PRECISIONS}
    errors = {dtype: error_of(plan, module, image) for dtype, plan in plans.items()}
    assert errors["float32"] < errors["float16_acc32"] < errors["float16"] / 2
    assert all(errors[dtype] < PRECISIONS[dtype].tolerance for dtype in errors)
    assert max(plans["float16"].weights, key=np.size).dtype == "float16"
