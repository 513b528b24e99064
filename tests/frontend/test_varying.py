"""Programs whose shapes vary, and state that is updated in place."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_close, assert_like_onnx_runtime, assert_like_torch, families, onnx_text, plan_of
from torch import nn
from torch.export import Dim

import workbench
from benchmarks.varying_graphs import VaryingGraphSuite
from workbench.frontend import compiling
from workbench.frontend.compiling import Settings
from workbench.frontend.dynamic_shapes import with_ranges
from workbench.frontend.models.checked_sizes import checked_shapes
from workbench.frontend.models.importing import export
from workbench.frontend.models.size_guards import guards_of, input_sizes
from workbench.frontend.models.sources import TorchSource
from workbench.frontend.torch_internals import guards_code
from workbench.lab.tuning.builder import Builder
from workbench.runtime.program import Program
from workbench.runtime.ranges import holds

ROWS = ({0: Dim("rows", max=64)},)
WITHOUT_TORCH = """
import sys; sys.modules["torch"] = sys.modules["onnx"] = None
import numpy, workbench
numpy.save(sys.argv[2], workbench.load(sys.argv[1])(*numpy.load(sys.argv[2]).values()))
"""


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    module = Function(
        lambda self, x, mask: self.layer(x * mask[..., None]),
        layer=nn.TransformerEncoderLayer(32, 2, 64, batch_first=True),
    )
    tokens = Dim("tokens", max=40)
    inputs = torch.randn(1, 12, 32), torch.ones(1, 12)
    return module.eval(), workbench.compile(module, inputs, threads=1, dynamic_shapes=({1: tokens}, {1: tokens}))


def test_every_length_runs_without_compiling(encoder, monkeypatch):
    module, program = encoder
    monkeypatch.delattr(compiling, "compile")
    for length in np.random.default_rng(0).permutation(range(1, 41)):
        assert_close(program, module, torch.randn(1, length, 32), torch.rand(1, length))


def test_an_export_holds_the_weights_once_and_runs_a_new_size_without_pytorch(encoder, tmp_path):
    (module, program), inputs = encoder, (torch.randn(1, 29, 32), torch.rand(1, 29))
    assert program.manifest.weight_bytes < 1.2 * sum(each.nbytes for each in module.parameters())
    np.savez(tmp_path / "x.npz", *inputs)
    subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, program.export(tmp_path / "p"), tmp_path / "x.npz"], check=True
    )
    np.testing.assert_allclose(np.load(tmp_path / "x.npz.npy"), module(*inputs).detach(), atol=1e-4)


def test_the_check_covers_both_ends_and_every_remainder_of_a_tile(encoder):
    lengths = {shapes[0][1] for shapes in checked_shapes(encoder[1].manifest, ((1, 12, 32), (1, 12)))}
    assert lengths >= {*range(1, 10), 40}


def test_a_program_that_is_wrong_at_another_size_is_caught(monkeypatch):
    run = Program.run_afresh
    monkeypatch.setattr(Program, "run_afresh", lambda self, x: [each + (len(x) == 7) for each in run(self, x)])
    with pytest.raises(workbench.CheckError, match=r"shapes \[7, 8\]"):
        workbench.compile(nn.Linear(8, 8), torch.randn(1, 8), dynamic_shapes=ROWS, cache=False)


def test_profile_and_race_take_a_list_of_sizes(encoder):
    module, program = encoder
    profiles = workbench.profile(program, sizes=[2, 40], rounds=3)
    assert profiles[40].summary["flops"] > 15 * profiles[2].summary["flops"]
    table = workbench.race({"ours": program, "torch": module}, sizes=[2, 40], rounds=3)
    assert [*zip(table["size"], table.status, strict=True)] == [(2, "ok"), (2, "ok"), (40, "ok"), (40, "ok")]
    for sizes, message in ([41], "1 to 40, got 41"), ([], "at least one"), ([2.5], "whole number"), (3, "a list"):
        with pytest.raises(workbench.InputError, match=f"sizes: .*{message}"):
            workbench.profile(program, sizes=sizes)


@pytest.mark.parametrize("strategy", ["bayesian", "evolutionary"])
def test_a_program_tuned_for_some_sizes_takes_the_others(strategy, tmp_path):
    module, options = nn.Linear(64, 96), {"threads": 1, "dynamic_shapes": ROWS, "strategy": strategy}
    result = workbench.tune(module, torch.randn(4, 64), sizes=[3, 20], trials=3, out=tmp_path, **options)
    assert result.trials.status.tolist() == ["ok"] * 3
    assert_close(result, module, torch.randn(33, 64))
    with pytest.raises(workbench.InputError, match="sizes: the shapes are fixed"):
        workbench.tune(module, torch.randn(4, 64), sizes=[3], trials=1, out=tmp_path / "other")


@pytest.mark.parametrize("most", [64, 200])
def test_strassen_is_right_whether_or_not_the_rows_ever_suit_it(most):
    module, rows = nn.Linear(256, 384), ({0: Dim("rows", max=most)},)
    source = with_ranges(TorchSource(module, [np.ones((4, 256), "float32")]), rows)
    builder = Builder(source, Settings.from_keywords(None, 1, pretuned=False, cache=False), None, 3, [])
    plan = builder.plan(dict.fromkeys(builder.plan({}).algorithms, "strassen"))
    program = builder.compile(plan)
    assert "strassen" in families(plan)
    for count in 1, 2, 3, most - 1, most:
        assert_close(program, module, torch.randn(count, 256))


@pytest.mark.parametrize("case", ["13", "19", "22", "27", "36", "5 onnx"])
def test_a_random_graph_matches_pytorch_at_random_sizes(case):
    row = VaryingGraphSuite().run(case)
    assert (row["outcome"], row["cause"], row["sizes"] > 1) == ("right", "", True)


def test_windows_diagonals_and_resizing_follow_the_size():
    def forward(x):
        resized = F.interpolate(x[None], scale_factor=1.3, mode="linear")  # a copy, up to three elements
        return F.pad(x, (2, 0)).unfold(1, 3, 2), (x.T @ x).diagonal(), resized

    later = [(torch.randn(3, length),) for length in (3, 11)]
    assert_like_torch(forward, torch.randn(3, 6), later=later, dynamic_shapes=[{1: Dim.DYNAMIC}])


def test_the_named_axes_of_a_file_vary_and_a_past_may_be_empty(tmp_path):
    nodes = "all = Concat<axis = 0>(past, x) t = Transpose(all) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, all)"
    path = onnx_text(tmp_path, f"g (float[n, 8] x, float[m, 8] past) => (float[n, 8] y) {{ {nodes} }}")
    first, *later = ((torch.randn(n, 8), torch.randn(m, 8)) for n, m in ((1, 1), (5, 0), (19, 33)))
    assert_like_onnx_runtime(path, *first, later=later)
    with pytest.raises(workbench.InputError, match="shape"):
        workbench.compile(path, first, dynamic_shapes=False)(*later[0])


def test_int8_varies_and_is_calibrated_on_any_sizes():
    module, cases = nn.Sequential(nn.Linear(32, 32), nn.ReLU()), [torch.randn(rows, 32) for rows in (5, 60, 21)]
    program = workbench.compile(module, cases[0], dtype="int8", calibration=cases, dynamic_shapes=ROWS, cache=False)
    for case in cases:
        wanted = module(case).detach().numpy()
        assert 1e-4 < np.linalg.norm(program(case) - wanted) / np.linalg.norm(wanted) < 0.05


def test_the_batch_and_the_tokens_vary_on_a_gpu(opencl_driver, tmp_path):
    from workbench.lab.devices.opencl.device import OpenClDevice

    module = Function(lambda self, x: (self.layer(x) @ x.mT).softmax(-1), layer=nn.Linear(16, 16))
    free = ({0: Dim("batch", max=4), 1: Dim("tokens", max=80)},)
    program = workbench.compile(module, torch.randn(2, 5, 16), target="opencl", dynamic_shapes=free, cache=False)
    runner = OpenClDevice("").open(program.export(tmp_path))
    for x in torch.randn(1, 1, 16), torch.randn(3, 70, 16):
        np.testing.assert_allclose(runner.run(x.numpy())[0], module(x).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(1, 41, 32), (1, 41)], "axis 1 of input 0 must be 1 to 40, got 41"),
        ([(2, 5, 32), (2, 5)], "axis 0 of input 0 must be 1, got 2"),
        ([(1, 5, 32), (1, 6)], "axis 1 of input 1 must be 5, to go with axis 1 of input 0"),
        ([(1, 5, 32)], "takes 2 input"),
    ],
)
def test_a_size_out_of_range_is_refused(encoder, shapes, message):
    with pytest.raises(workbench.InputError, match=message):
        encoder[1](*(np.ones(shape, "float32") for shape in shapes))


def test_a_dynamic_export_takes_other_batches_and_image_sizes():
    module, side = nn.Conv2d(32, 32, 3, padding=1).eval(), 2 * Dim("half", min=4, max=32)
    exported = torch.export.export(
        module, (torch.randn(2, 32, 28, 28),), dynamic_shapes=({0: Dim("batch"), 2: side, 3: side},)
    )
    program = workbench.compile(exported, threads=1)
    assert_close(program, module, torch.randn(3, 32, 10, 10))
    with pytest.raises(workbench.InputError, match="8 to 64, in steps of 2, got 11"):
        program(torch.randn(1, 32, 11, 11))
    assert not workbench.compile(exported, threads=1, dynamic_shapes=False).manifest.ranges


def test_sizes_at_which_the_model_takes_another_branch_are_refused_by_axis(tmp_path):
    def forward(m, scale, x):
        if x.shape[0] == 1 and x.shape[1] == 1:
            return x
        m.total.add_(2 if x.shape[2] == 1 else 1)  # only a later call would show this branch
        return x * scale if x.shape[1] % 3 != 2 else -x

    (module := Function(forward)).register_buffer("total", torch.zeros(()))
    marks, scale = (None, dict.fromkeys(range(3), Dim.AUTO)), torch.ones(1)
    program = workbench.compile(module, (scale, torch.zeros(2, 6, 4)), dynamic_shapes=marks, cache=False)
    program = workbench.load(program.export(tmp_path))
    for shape in [(1, 6, 4), (2, 1, 4), (5, 7, 2)]:
        np.testing.assert_array_equal(program(2 * scale, torch.ones(shape)), np.full(shape, 2))
    for shape, named in {(2, 5, 4): "1 of input 1 is 5", (1, 1, 4): "0 of input 1 is 1", (2, 6, 1): "2 of"}.items():
        with pytest.raises(workbench.InputError, match=f"axis {named}.*Compile another program"):
            program(scale, torch.ones(shape))


def test_a_size_of_one_that_changes_nothing_is_taken():
    module = Function(lambda m, x, mask: m.conv(x) * (mask.shape[0] == 1 or 2), conv=nn.Conv2d(2, 2, 3, 4, 1))
    inputs, free = [np.ones((2, 2, 9, 9), "float32"), np.ones(3, "float32")], Dim.DYNAMIC
    source = TorchSource(module, inputs, export(module, inputs, ({0: free, 2: free, 3: free}, {0: free})))
    assert any(each.endswith("!= 1") for each in guards_code(source.program))
    guards = guards_of(source, input_sizes(source.program), has_module=True)
    assert all(holds(each, ((1, 2, 4, 4), (2,))) for each in guards)
    assert not all(holds(each, ((2, 2, 9, 9), (1,))) for each in guards)


def test_a_branch_on_a_size_of_one_and_on_another_size_is_found():
    module = Function(lambda _, x: -x if x.shape[0] == 1 and x.shape[1] > 8 else x + 1)
    inputs = [np.ones((2, 6), "float32")]
    source = TorchSource(module, inputs, export(module, inputs, ({0: Dim("rows", max=4), 1: Dim("tokens", max=64)},)))
    guards = guards_of(source, input_sizes(source.program), has_module=True)
    assert [all(holds(each, (shape,)) for each in guards) for shape in ((1, 12), (3, 12))] == [False, True]


class Ring(nn.Module):
    def __init__(self, reads_old):
        super().__init__()
        self.reads_old = reads_old
        self.register_buffer("rows", torch.zeros(6, 4))
        self.register_buffer("last", torch.zeros(4))

    def forward(self, x, row):
        old, last = self.rows.clone(), self.last.clone()
        self.rows.index_copy_(0, row, x[None])
        self.last.copy_(x)
        return self.rows.sum(0) + last, (old * self.rows if self.reads_old else x)


@pytest.mark.parametrize("reads_old", [False, True])
def test_rows_of_state_are_written_in_place_unless_the_old_ones_are_still_needed(reads_old):
    module, inputs = Ring(reads_old), (torch.ones(4), torch.tensor([[2]])[0])
    assert ("update" in families(plan_of(module, *inputs))) != reads_old
    assert "update" not in families(plan_of(module, *inputs, disable=["in_place_state"]))
    program = workbench.compile(module, inputs, cache=False)
    for _ in range(2):
        fresh = Ring(reads_old)
        for row in (1, 4, 1):
            case = torch.randn(4), torch.tensor([row])
            for found, wanted in zip(program.run(*case), fresh(*case), strict=True):
                np.testing.assert_allclose(found, wanted, atol=1e-6)
        program.reset()


def test_columns_that_are_always_fewer_than_a_vector():
    module = Function(lambda _, queries, keys: queries @ keys.mT)
    shapes, (queries, keys) = (None, {1: Dim("tokens", max=3)}), torch.randn(2, 2, 5, 8)
    program = workbench.compile(module, (queries, keys[:, :2]), dynamic_shapes=shapes)
    np.testing.assert_allclose(program(queries, keys[:, :3]), queries @ keys[:, :3].mT, atol=1e-5)
