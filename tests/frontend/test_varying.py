"""Programs whose shapes vary, and state that is updated in place."""

import io
import os
import weakref
import zipfile

import numpy as np
import pytest
import torch
from helpers import Function, assert_close, families, plan_of
from torch import nn
from torch.export import Dim

import workbench
from workbench.frontend.models.importing import export
from workbench.frontend.models.size_guards import guards_of, input_sizes
from workbench.frontend.models.sources import TorchSource
from workbench.frontend.torch_internals import guards_code
from workbench.runtime.ranges import holds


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


def test_other_sizes_share_the_weights_and_survive_an_export(encoder, tmp_path, monkeypatch):
    module, program = encoder
    assert_close(program, module, *(one := (torch.randn(1, 1, 32), torch.ones(1, 1))))
    own = program.for_inputs(*one).weights
    shared = [each for each in own if any(np.shares_memory(each, other) for other in program.weights)]
    assert sum(each.nbytes for each in shared) == sum(each.nbytes for each in own) > 0

    loaded = workbench.load(program.export(tmp_path / "program"))
    with zipfile.ZipFile(tmp_path / "program" / "sizes.zip") as archive:
        stored = np.load(io.BytesIO(archive.read("sizes/1x1x32_1x1/example.npz")))
    np.testing.assert_array_equal(stored["arr_0"], program.example.inputs[0][:, :1])  # and not the caller's data
    assert __file__.encode() not in (tmp_path / "program" / "graph.pt2").read_bytes()
    with monkeypatch.context() as patched:
        patched.delattr(type(loaded), "_specialise")  # a size that was met needs no compiler
        assert_close(loaded, module, *one)
    profile = workbench.profile(loaded, longest := (torch.randn(1, 40, 32), torch.ones(1, 40)), rounds=3)
    assert profile.summary["flops"] > 3 * program.flops
    assert_close(loaded, module, *longest)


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


def test_a_dynamic_export_takes_other_batches_and_image_sizes_with_the_same_winograd_weights():
    module, side = nn.Conv2d(32, 32, 3, padding=1).eval(), 2 * Dim("half", min=4, max=32)
    exported = torch.export.export(
        module, (torch.randn(2, 32, 28, 28),), dynamic_shapes=({0: Dim("batch"), 2: side, 3: side},)
    )
    program = workbench.compile(exported, threads=1)
    assert_close(program, module, image := torch.randn(3, 32, 10, 10))
    assert program.manifest.packings and program.for_inputs(image).manifest.weight_bytes == 0
    with pytest.raises(workbench.InputError, match="8 to 64, in steps of 2, got 11"):
        program(torch.randn(1, 32, 11, 11))
    with pytest.raises(workbench.InputError, match=r"cannot vary with kernels or passes.*dynamic_shapes=False"):
        workbench.compile(exported, passes=[lambda module: module])
    assert not hasattr(workbench.compile(exported, threads=1, dynamic_shapes=False), "ranges")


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
        program.ranges.require(((1,), shape))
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


def test_a_forked_child_leaves_its_parents_files(encoder, tmp_path):
    (removal,) = (each for each in weakref.finalize._registry if each.peek() and each.peek()[0] is encoder[1]._kept)
    if not (child := os.fork()):
        removal()  # as its exit would
        os._exit(0)
    os.waitpid(child, 0)
    assert (encoder[1].export(tmp_path) / "graph.pt2").exists()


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
