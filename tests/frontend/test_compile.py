"""`workbench.compile` and `workbench.load`, on modules, names and files."""

import os
from dataclasses import replace

import onnx
import pytest
import torch
from helpers import Function, assert_close
from torch import nn

import workbench
from workbench.common.files import cache_folder
from workbench.compiler.backends.stock import StockBackend
from workbench.compiler.records.record_files import shipped_files
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend import compiling
from workbench.frontend.compiling import Settings
from workbench.frontend.opening import open_source


def test_compile_leaves_the_module_alone_and_checks_its_inputs(network, image):
    program = workbench.compile(network.train(), (image,), threads=2)
    assert network.training
    assert_close(program, network.eval(), torch.randn_like(image))
    with pytest.raises(workbench.InputError, match=r"input 0 must be float32 of shape \[2, 3, 8, 8\], got float64"):
        program(image.double().numpy())


def test_the_cache_is_keyed_on_graph_weights_and_target(monkeypatch, tmp_path):
    network, image = nn.Sequential(nn.Identity(), nn.BatchNorm1d(4), nn.ReLU()).eval(), torch.randn(2, 4)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    builds, build = [], compiling.build
    monkeypatch.setattr(compiling, "build", lambda *arguments: builds.append(1) or build(*arguments))

    def builds_after(**options):
        assert_close(workbench.compile(network, [image], **{"threads": 1} | options), network, image)
        return len(builds)

    assert [builds_after(), builds_after(), builds_after(threads=3), builds_after(cache=False)] == [1, 1, 2, 3]
    network[1].running_mean += 1
    assert builds_after() == 4
    network[2] = nn.Tanh()
    assert builds_after() == 5


def test_every_setting_is_in_the_key_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source, usual = open_source(nn.Tanh(), torch.randn(3)), Settings.from_keywords(threads=1, cache=True)
    changes = [{}, {"check": "off"}, {"backend": StockBackend()}, {"backend": StockBackend()}]
    changes += [{"algorithms": {"winograd": "direct"}}, {"disabled": ("strassen",)}]
    entries = []
    for change in changes:
        compiling.compile(source, replace(usual, **change))
        entries.append(len(list(cache_folder().iterdir())))
    assert entries == [1, 1, 2, 2, 3, 4]


def test_records_that_do_not_apply_are_reported_once_on_a_cache_hit_too(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for _ in range(2):
        with pytest.warns(UserWarning) as caught:
            workbench.compile("dense:3x5x7", records=min(shipped_files()))
        assert sum("None of the records apply" in str(each.message) for each in caught) == 1
        monkeypatch.setattr(compiling, "build", None)


def test_candidates_share_one_plan_and_one_measured_example(monkeypatch):
    source, settings = open_source(nn.Tanh(), torch.randn(3)), Settings(resolve_target(threads=1), check="later")
    plan, example = compiling.plan_of(source, settings), source.example()
    monkeypatch.delattr(compiling, "make_plan")
    monkeypatch.setattr(source, "run", None)
    program = compiling.compile(source, settings, plan)
    assert program.example is example and example.allowances
    example.check(program.run(*example.inputs))


def test_exports_never_overwrite_other_files_and_damage_is_named(tmp_path):
    program = workbench.compile(nn.Linear(8, 8), torch.randn(2, 8))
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
