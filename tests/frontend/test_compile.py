"""`workbench.compile` and `workbench.load`, on modules, names and files."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from helpers import Function, assert_close
from torch import nn

import workbench
from workbench.frontend import compiling as building


def test_compile_leaves_the_module_alone_and_checks_its_inputs(network, image):
    program = workbench.compile(network.train(), (image,), threads=2)
    assert network.training
    assert_close(program, network.eval(), torch.randn_like(image))
    with pytest.raises(workbench.InputError, match=r"input 0 must be float32 of shape \[2, 3, 8, 8\], got float64"):
        program(image.double().numpy())


def test_several_outputs_come_as_a_tuple():
    first, second = workbench.compile(Function(lambda _, x: {"a": x + 1, "b": x > 0}), torch.ones(3))(
        np.full(3, -4, "float32")
    )
    assert (first.tolist(), second.tolist()) == ([-3] * 3, [False] * 3)


def test_the_cache_is_keyed_on_graph_weights_and_target(network, image, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    builds, build = [], building.build
    monkeypatch.setattr(building, "build", lambda *arguments: builds.append(1) or build(*arguments))

    def builds_after(**options):
        assert_close(workbench.compile(network, [image], **{"threads": 1} | options), network, image)
        return len(builds)

    assert [builds_after(), builds_after(), builds_after(threads=3), builds_after(cache=False)] == [1, 1, 2, 3]
    network[1].running_mean += 1
    assert builds_after() == 4
    network[2] = nn.Tanh()
    assert builds_after() == 5


@pytest.mark.parametrize("linker", [True, False])
def test_an_export_runs_and_is_profiled_in_a_fresh_process(linker, network, image, tmp_path, monkeypatch):
    if not linker:
        monkeypatch.setattr("workbench.runtime.library.find_tool", lambda *names: None)
    program = workbench.compile(network, [image], threads=2, cache=False)
    program.export(tmp_path / "library")
    np.save(tmp_path / "x.npy", image.numpy())
    script = """
import numpy, workbench
numpy.save("y", workbench.load("library")(numpy.load("x.npy")))
print(len(workbench.profile("library").calls))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == [str(len(program.manifest.sites))], done.stderr[-2000:]
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), program(image))


def test_exports_never_overwrite_other_files_and_damage_is_named(network, image, tmp_path):
    program = workbench.compile(network, [image])
    os.truncate(program.export(tmp_path / "library") / "weights.bin", 100)
    with pytest.raises(workbench.InputError, match="cut short"):
        workbench.load(tmp_path / "library")
    with pytest.raises(workbench.InputError, match="not an exported program"):
        program.export(tmp_path)


def test_unsupported_operators_are_named(tmp_path):
    module = nn.Sequential(nn.Identity(), Function(lambda _, x: torch.linalg.inv(x)))
    with pytest.raises(workbench.InputError, match=r"layer 1 uses aten.linalg_inv"):
        workbench.compile(module, [torch.eye(3)])
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [3, 3]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Strange", ["x"], ["y"], domain="mine")], "g", [x], [y])
    onnx.save(
        onnx.helper.make_model(
            graph, opset_imports=[onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("mine", 1)]
        ),
        tmp_path / "m.onnx",
    )
    with pytest.raises(workbench.InputError, match="Strange"):
        workbench.compile(tmp_path / "m.onnx")
