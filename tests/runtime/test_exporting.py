"""An export survives being cut short, and says nothing of the machine that it was made on."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from tvm.script import tirx as T

import workbench


@T.prim_func(s_tir=True)
def relu(x: T.Buffer((4, 8), "float32"), y: T.Buffer((4, 8), "float32")):
    for row, column in T.grid(4, 8):
        with T.sblock("relu"):
            i, j = T.axis.remap("SS", [row, column])
            y[i, j] = T.max(x[i, j], T.float32(0))


def test_loading_finishes_an_export_that_stopped_while_its_files_moved(tmp_path, monkeypatch):
    def replace_once(*arguments, move=os.replace):
        if moves:
            raise OSError(errno.EIO, "Input/output error")
        moves.append(move(*arguments))

    x, moves = torch.randn(3), []
    folder, new = workbench.compile(nn.ReLU(), x).export(tmp_path / "program"), workbench.compile(nn.Tanh(), x)
    with monkeypatch.context() as patch, pytest.raises(workbench.InputError, match="Input/output error"):
        patch.setattr(os, "replace", replace_once)
        new.export(folder)
    np.testing.assert_allclose(workbench.load(folder)(x), x.tanh(), atol=1e-6)


@pytest.mark.parametrize("kind", ["own kernel", "varying shapes"])
def test_an_export_holds_no_path(kind, tmp_path):
    if kind == "own kernel":
        options = {"kernels": {"1": workbench.kernel(relu, reference=lambda x: x.clip(0))}}
    else:
        options = {"dynamic_shapes": ({0: torch.export.Dim("rows", max=64)},)}
    program = workbench.compile(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), torch.randn(4, 8), cache=False, **options)
    files = {path.name: path.read_bytes().replace(b"\\", b"") for path in program.export(tmp_path).iterdir()}
    folders = [bytes(Path(each).parent) for each in (__file__, torch.__file__, workbench.__file__)]
    assert [(name, folder) for name, content in files.items() for folder in folders if folder in content] == []
