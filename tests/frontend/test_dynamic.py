"""Control flow, and shapes that depend on data or on an input."""

import numpy as np
import onnx
import pytest
import torch
import torchvision
from helpers import Function, assert_like_onnx_runtime, assert_like_torch, onnx_text
from torch import nn

import workbench


def selections(x):
    positive = x[x > 0]
    return {
        "mask": positive * 2,
        "rows": x[x[:, 0] > 0].softmax(1)[:, 1:],
        "nonzero": (x > 1).nonzero(),
        "sum of the selected": positive.sum() + x,
        "joined": torch.cat([positive, x[x < -1]]).sort().values[:3],
        "assigned": x.index_put([x > 0], positive * 3),
        "any and all": ((positive > 1).any(), (positive > 1).all()),
        "counted": torch.arange((x > 0).sum().item()) * 2,
        "unique": x.round().unique(return_inverse=True, return_counts=True),
    }


def test_selections_follow_the_data():
    torch.manual_seed(0)
    later = [[torch.randn(6, 4) * 2], [torch.zeros(6, 4)], [torch.full((6, 4), 3.0)]]
    assert_like_torch(selections, torch.randn(6, 4), later=later)


def test_picking_from_an_empty_selection_is_an_error_as_in_torch():
    program = assert_like_torch(lambda x: x[x[:, 0] > 0][0], torch.rand(6, 4))
    with pytest.raises(workbench.InputError, match="refuses these inputs"):
        program(-torch.rand(6, 4))


def test_a_detection_head_leaves_the_backbone_on_the_fast_kernels(tmp_path):
    def forward(m, image):
        found = m.head(m.backbone(image).relu())[0].flatten(1).T
        scores, corners = found[:, 0].sigmoid(), found[:, 1:]
        confident = scores > 0.55
        scores, corners = scores[confident], torch.cat([corners, corners + 0.5], 1)[confident]
        kept = torchvision.ops.nms(corners, scores, 0.4)[:7]
        return corners[kept], scores[kept]

    torch.manual_seed(0)
    module = Function(forward, backbone=nn.Conv2d(3, 16, 3), head=nn.Conv2d(16, 3, 1)).eval()
    image, later = torch.randn(1, 3, 9, 9), [[torch.randn(1, 3, 9, 9) * scale] for scale in (0, 0.5, 9)]
    torch.onnx.export(module, (image,), tmp_path / "m.onnx", dynamo=False)
    for program in (
        assert_like_torch(module, image, later=later),
        assert_like_onnx_runtime(tmp_path / "m.onnx", image, later=later),
    ):
        schedules = [kernel.schedule for kernel in program.manifest.kernels.values() if kernel.flops]
        assert schedules == ["default", "default"]
        assert program.fallback_layers
        assert not any("backbone" in layer for layer in program.fallback_layers)
    profile = workbench.profile(program, rounds=3)
    assert set(profile.fallbacks.layer) <= set(program.fallback_layers)
    assert profile.fallbacks.share.sum() == pytest.approx(profile.summary["fallback_share"])
    assert 0 < profile.summary["fallback_share"] < 1


def test_both_branches_run_on_the_fast_kernels():
    def forward(m, x):
        y = m.first(x)
        return torch.cond(x.sum() > 0, lambda y: m.left(y).relu(), lambda y: m.right(y) * 2, (y,)) + y

    module = Function(forward, **{name: nn.Linear(8, 8) for name in ("first", "left", "right")})
    program = assert_like_torch(module, torch.rand(4, 8), later=[[-torch.rand(4, 8)]])
    assert not program.fallback_layers


def test_a_while_loop_runs_as_often_as_its_data_say():
    def halve(x):
        return torch.while_loop(
            lambda n, y: y.abs().amax() > 1, lambda n, y: (n + 1, y / 2 + x / 999), (torch.tensor(0), x * 2)
        )

    assert_like_torch(halve, torch.randn(3, 4) * 4, later=[[torch.rand(3, 4)], [torch.randn(3, 4) * 90]])


def test_onnx_branches_and_loops(tmp_path):
    path = onnx_text(
        tmp_path,
        """g (float[2,3] x, int64 n) => (float[2,?] y, float[2,3] z, float[3,2,3] all) {
            total = ReduceSum <keepdims = 0> (x)
            zero = Constant <value_float = 0.0> ()
            positive = Greater(total, zero)
            y = If (positive) <
                then_branch = a () => (float[2,6] wide) { wide = Concat <axis = 1> (x, x) },
                else_branch = b () => (float[2,3] same) { same = Neg(x) }>
            z = Loop (n, positive, x) <body = c (int64 i, bool go, float[2,3] v) => (bool on, float[2,3] w) {
                on = Identity(go)
                w = Add(v, x) }>
            three = Constant <value_int = 3> ()
            last, all = Loop (three, , x) <body = d (int64 j, bool g2, float[2,3] p)
                => (bool o2, float[2,3] q, float[2,3] r) {
                o2 = Identity(g2)
                q = Mul(p, x)
                r = Identity(p) }>
        }""",
    )
    x = torch.rand(2, 3)
    assert_like_onnx_runtime(path, x, torch.tensor(2), later=[[-x, torch.tensor(4)], [x, torch.tensor(7)]])


def test_an_input_that_decides_a_shape_is_fixed_and_guarded(tmp_path):
    path = onnx_text(tmp_path, "g (float[2,6] x, int64[2] shape) => (float[?,?] y) { y = Reshape(x, shape) }")
    x = np.arange(12, dtype="float32").reshape(2, 6)
    for shape in ([3, 4], [4, 3]):  # the second must not come from the first one's cache entry
        program = workbench.load(workbench.compile(path, [x, np.array(shape)]).export(tmp_path / "program"))
        np.testing.assert_array_equal(program(x, np.array(shape)), x.reshape(shape))
        with pytest.raises(workbench.InputError, match=r"input 1 decides a shape.*got \[6, 2\]"):
            program(x, np.array([6, 2]))
    assert len(workbench.profile(program, rounds=3).summary)


@pytest.mark.parametrize(
    "function", [lambda x, n: x[:n] * 2, lambda x, n: x * 2 if n > 2 else x, lambda x, n: x[: n.item()]]
)
def test_a_scalar_that_decides_a_shape_or_a_branch_is_fixed(function):
    program = workbench.compile(Function(lambda _, *inputs: function(*inputs)), [x := torch.randn(5), 3])
    np.testing.assert_array_equal(program(x, 3), function(x, torch.tensor(3)))
    with pytest.raises(workbench.InputError, match="fixed at its example's value, 3"):
        program(x, 2)


def test_other_scalars_stay_free():
    program = workbench.compile(Function(lambda _, x, scale, shift: x * scale + shift), [x := torch.randn(5), 0.5, 2])
    np.testing.assert_allclose(program(x, 4.0, -1), x * 4 - 1, atol=1e-6)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_file_with_dynamic_height_and_width(dynamo, tmp_path):
    def forward(m, x):
        y = nn.functional.interpolate(m.conv(x), size=x.shape[2:], mode="bicubic")
        return y.flatten(2) / y.size(2) ** 0.5

    free = torch.export.Dim.DYNAMIC
    axes = {"dynamic_shapes": [({2: free, 3: free},)]} if dynamo else {"dynamic_axes": {"x": {2: "h", 3: "w"}}}
    module, path = Function(forward, conv=nn.Conv2d(3, 4, 3, 2)).eval(), tmp_path / "m.onnx"
    torch.onnx.export(module, (torch.randn(1, 3, 8, 9),), path, input_names=["x"], dynamo=dynamo, verbose=False, **axes)
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[2].dim_param
    program = assert_like_onnx_runtime(path, torch.randn(1, 3, 13, 6), later=[(torch.randn(1, 3, 4, 31),)])
    # Only the scale, a single number, takes the fallback.
    assert not any(each.formulas for each in program.manifest.kernels.values() if each.schedule == "fallback")
