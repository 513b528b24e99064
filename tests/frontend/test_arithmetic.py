"""The source's arithmetic, exactly: NaN, division, promotion, long sums, keywords."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_like_onnx_runtime, assert_like_torch, onnx_text
from torch import nn, tensor

import workbench


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def together(functions):
    """One function for all, since a program takes longer to start compiling than to compile more operators."""
    return lambda *inputs: [each(*inputs) for each in functions.values()]


def with_nan(*shape):
    values = torch.randn(shape)
    return values.masked_fill(torch.rand(shape) < 0.15, torch.nan)


NAN = {
    "extremes": lambda a, b: (torch.maximum(a, b), torch.minimum(a, b), a.amax(3), a.amin(1), a.clamp(b, b + 1)),
    "positions": lambda a, b: (a.argmax(3), a.argmin(1), *a.max(2), a.sort(2).values, a.topk(3).values),
    "pooling": lambda a, b: (F.max_pool2d(a, 3, 2, 1), F.max_pool3d(a, 2), F.adaptive_max_pool2d(a, 3)),
    "comparisons": lambda a, b: (a == a, a != a, a != b, ~(a < b), ~(a >= 0), a.bool(), a.isnan(), a.nan_to_num()),
    "activations": lambda a, b: (a.relu(), F.relu6(a), F.hardswish(a), F.leaky_relu(a), a * 0, a - a),
    "doubles": lambda a, b: (torch.maximum(a.double(), b.double()), a.double().amax(1), a.double().relu()),
}


def test_nan_goes_where_it_does_in_torch():
    shape = (1, 9, 6, 19)
    later = [[with_nan(*shape), with_nan(*shape)]]
    assert_like_torch(together(NAN), torch.randn(shape), torch.randn(shape), later=later)


def test_division_is_exact():
    def divisions(x, y):
        by_mode = (torch.div(x, y, rounding_mode=mode) for mode in ("floor", "trunc"))
        return x / 41, x / 0.0, x * 1e-42 / 1e-40, x // 0.1, x % y, x.fmod(y), *by_mode

    x = torch.arange(-20, 21) * 41.0
    assert_like_torch(divisions, x, tensor([0.1, -0.3, 7.0] * 14)[:41], tolerance=0)


def test_a_mean_that_is_floored_truly_divides():
    x = torch.arange(1.0, 65).view(64, 1).expand(64, 41).contiguous()
    assert_like_torch(lambda x: (x.mean(1).floor(), F.avg_pool1d(x, 41).long()), x, tolerance=0)


def test_integers_divide_and_promote_as_in_torch():
    def mixed(n, m, byte):
        truncated = torch.div(n, m, rounding_mode="trunc")
        return n // m, n % m, n.fmod(m), truncated, n / m, n * 0.5, n**2, byte / 255, byte + n, byte * 2, n > 0.5

    program = assert_like_torch(mixed, tensor([7, -7, 2**40]), tensor([2, 2, -3]), tensor([3, 200, 255]).byte())
    with pytest.raises(workbench.InputError, match="divides a whole number by zero"):  # a trap would end the process
        program(np.array([1, -(2**63), 3]), np.array([0, -1, 0]), np.zeros(3, "uint8"))


def test_functions_keep_their_precision_near_zero():
    names = ["erf", "log1p", "expm1", "sinh", "asinh", "atanh", "asin", "atan", "tan"]
    x = torch.cat([torch.logspace(-20, -0.1, 60), -torch.logspace(-20, -0.1, 60)])
    program = workbench.compile(Function(lambda _, x: [getattr(torch, name)(x) for name in names]), x, cache=False)
    for name, found in zip(names, program(x), strict=True):
        np.testing.assert_allclose(found, getattr(torch, name)(x.double()), rtol=5e-6, err_msg=name)


def test_variance_beside_a_large_mean():
    module = nn.Sequential(nn.Conv2d(8, 8, 1, groups=8), nn.InstanceNorm2d(8)).eval()
    nn.init.ones_(module[0].weight)
    x = torch.randn(1, 8, 64, 64) / 2 + 250
    np.testing.assert_allclose(workbench.compile(module, x)(x), module.double()(x.double()).detach(), atol=4e-4)


def test_long_sums_do_not_drift():
    def sums(x):
        return x.sum(0), x.mean(), x.view(-1, 3)[:, 0].cumsum(0)[-1], x[:, 0] @ x[:, 1], x.T.softmax(1)[:, 0]

    x = torch.full((300_007, 3), 0.7)
    program = workbench.compile(Function(lambda _, x: sums(x)), x, cache=False)
    for found, exact in zip(program(x), sums(x.double()), strict=True):
        np.testing.assert_allclose(found, exact, rtol=6e-5)


@pytest.mark.parametrize("dtype", ["float16", "float16_acc32"])
@pytest.mark.parametrize("masked", [-1e4, -1e9, float(np.finfo("float32").min)])
def test_a_fully_masked_row_survives_float16(dtype, masked):
    mask = tensor([[0, 0, masked], [0, 0, 0], [masked] * 3])
    assert_like_torch(
        lambda q, mask: (q @ q.mT + mask).softmax(-1), torch.randn(2, 3, 4), mask, dtype=dtype, tolerance=0.02
    )


def test_a_scale_is_folded_only_along_the_filters():
    bias, scale = torch.randn(1, 4, 1, 1), torch.randn(1, 4, 1, 1) + 3
    for filters in (1, 4):
        module = Function(lambda m, x: (m.conv(x) + bias) * scale, conv=nn.Conv2d(3, filters, 3, bias=False))
        assert_like_torch(module, torch.randn(1, 3, 6, 6))


KEYWORDS = {
    "alpha": lambda x: (torch.add(x, x.flip(3), alpha=0.2), torch.sub(x, 2, alpha=3), torch.rsub(x, 1, alpha=2)),
    "divisor": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=5),
    "pool indices": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "dtype": lambda x: (x.sum(1, dtype=torch.float64), x.cumsum(2, dtype=torch.int32), x.softmax(1, torch.float64)),
    "correction": lambda x: (x.var(1, correction=2), x.std((2, 3), unbiased=False)),
    "resizing": lambda x: [
        F.interpolate(x, scale_factor=scale, mode=mode, antialias=antialias)
        for scale, mode, antialias in [(1.5, "bilinear", False), (0.4, "bicubic", True), (1.7, "nearest-exact", False)]
    ],
    "one piece": lambda x: (x.split(99, 1)[0] * 2, x.chunk(1)[0] + 1),
    "sampling": lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), padding_mode="reflection", align_corners=True),
}


def test_keywords_are_honoured():
    assert_like_torch(together(KEYWORDS), torch.randn(1, 4, 7, 45), tolerance=3e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.float64, 1e-7)])
def test_a_module_of_another_float_type(dtype, tolerance):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.MaxPool2d(2), nn.LayerNorm(3), nn.Linear(3, 5)
    assert_like_torch(nn.Sequential(*layers).to(dtype), torch.randn(1, 3, 8, 8).to(dtype), tolerance=tolerance)


def test_assignment_by_index_and_by_mask():
    def assign(x, rows):
        y = x * 2
        y[y < 0] = 0.5
        y[rows] = x[:2]
        y[:, 1::2] += 1
        return y

    assert_like_torch(assign, torch.randn(4, 6), tensor([3, 1]), later=[[torch.randn(4, 6), tensor([-1, 0])]])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_from_both_formats_pack_their_weights_once(kind, tmp_path):
    module, x = kind(16, 32, bidirectional=True, batch_first=True).eval(), torch.randn(2, 4, 16)
    torch.onnx.export(module, (x,), tmp_path / "m.onnx", dynamo=False)
    for program in (assert_like_torch(module, x), assert_like_onnx_runtime(tmp_path / "m.onnx", x)):
        assert program.manifest.weight_bytes < 1.5 * sum(each.nbytes for each in module.parameters())


@pytest.mark.parametrize(
    "layer",
    [nn.Conv3d(4, 6, 3, 2, 1, groups=2), nn.ConvTranspose3d(4, 2, 3, 2, 1, 1), nn.ConvTranspose3d(4, 4, 2, dilation=2)],
)
def test_volumes_and_transposed_convolutions_take_the_fast_kernels(layer):
    assert not assert_like_torch(layer, torch.randn(1, 4, 4, 5, 6)).fallback_layers


def test_an_onnx_clip_is_fused_and_a_gather_costs_only_itself(tmp_path):
    def forward(m, tokens):
        return F.relu6(m.conv(m.table(tokens).permute(0, 3, 1, 2)))

    module, tokens = (
        Function(forward, table=nn.Embedding(9, 8), conv=nn.Conv2d(8, 8, 1)).eval(),
        torch.randint(9, (1, 5, 5)),
    )
    torch.onnx.export(module, (tokens,), tmp_path / "m.onnx", dynamo=False)
    program = assert_like_onnx_runtime(tmp_path / "m.onnx", tokens)
    assert ("/conv/Conv", "/Clip") in [layers for _, layers, _ in program.manifest.sites]
    assert not program.fallback_layers
    with pytest.raises(workbench.InputError, match=r"table/Gather.*out of range"):
        program(tokens + 99)


@pytest.mark.parametrize(
    ("node", "named"),
    [
        ('Pad <mode = "mirror"> (x, pads)', "mode='mirror'"),
        ("BatchNormalization <spatial = 0> (x, c, c, c, c)", "spatial=0"),
        ("MaxPool <kernel_shape = [1], colour = 1> (x)", "colour"),
        ('Constant <value_string = "a"> ()', "attribute value_string"),
        ("RandomUniformLike(x)", "RandomUniformLike"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(node, named, tmp_path):
    graph = f"g (float[2,2] x) => (float[2,2] y) <int64[4] pads = {{0,0,0,0}}, float[2] c = {{1,1}}> {{ y = {node} }}"
    with pytest.raises(workbench.InputError, match=named):
        workbench.compile(onnx_text(tmp_path, graph, opset=8 if "spatial" in node else 19))
