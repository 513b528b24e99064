"""Models by name and from files."""

import functools
import os
import zipfile

import pytest
import torch
import transformers
from helpers import Function, assert_close

import workbench
from workbench.frontend.compiling import Settings, compile
from workbench.frontend.models.catalog import load_model
from workbench.frontend.models.networks import ALIASES, NAMED, Options, builder_of
from workbench.frontend.opening import open_source
from workbench.runtime.checking import relative_error


def test_pt2_and_onnx_files_with_a_dynamic_batch(network, image, tmp_path):
    exported = torch.export.export(network, (image,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(exported, tmp_path / "m.pt2")
    torch.onnx.export(exported, (), tmp_path / "m.onnx", verbose=False)
    larger = torch.randn(3, 3, 8, 8)
    for name in ("m.pt2", "m.onnx"):
        assert_close(workbench.compile(tmp_path / name, [larger]), network, larger)
        assert load_model(str(tmp_path / name), input_shapes=[[4, 3, 8, 8]]).expected[0].shape == (4, 5)
    assert load_model(str(tmp_path / "m.pt2")).inputs[0].shape == image.shape
    with pytest.raises(workbench.InputError, match=r"dynamic dimension.*input_shapes"):
        load_model(str(tmp_path / "m.onnx"))
    for name in ("m.pt2", "m.onnx"):
        os.truncate(tmp_path / name, (tmp_path / name).stat().st_size // 2)
        with pytest.raises(workbench.InputError, match=f"{name} is damaged"):
            load_model(str(tmp_path / name))


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickles_are_refused_not_loaded(network, image, tmp_path):
    torch.save(LeavesAMark(tmp_path / "mark"), tmp_path / "m.pth")
    (tmp_path / "renamed.pt2").write_bytes((tmp_path / "m.pth").read_bytes())
    torch.export.save(torch.export.export(network, (image,)), tmp_path / "clean.pt2")
    with zipfile.ZipFile(tmp_path / "clean.pt2") as clean, zipfile.ZipFile(tmp_path / "inside.pt2", "w") as archive:
        for name in clean.namelist():
            archive.writestr(name, (tmp_path / "m.pth").read_bytes() if "sample_inputs" in name else clean.read(name))
    for name in ("m.pth", "renamed.pt2", "inside.pt2"):
        with pytest.raises(workbench.InputError, match=r"pickled.*torch.export.save"):
            load_model(str(tmp_path / name))
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("name", ["matmul:0x1x1", "matmul:4x4", "conv2d:axb", "dense:99999x99999x9"])
def test_bad_operator_sizes_are_refused(name):
    with pytest.raises(workbench.InputError, match="model: "):
        load_model(name)


def test_a_model_that_ignores_its_input_is_refused():
    with pytest.raises(workbench.CheckError, match="ignores its input"):
        open_source(Function(lambda _, x: x * 0 + 1), torch.randn(4)).informative()


SHAPES = {"bert": (2, 7), "gpt2": (2, 7), "multilayer_perceptron": (2, 784)}


@pytest.mark.parametrize("name", sorted({*NAMED, *ALIASES, "vgg16"} - {"bert", "mobilenet"}))
def test_every_name_builds_at_the_size_asked_for(name):
    with torch.device("meta"):
        _, inputs = builder_of(name)(Options(batch=2, input_size=96, sequence_length=7))
    assert tuple(inputs[0].shape) == SHAPES.get(name, (2, 3, 96, 96))


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("resnet18", Options(input_size=64), "float32"),
        ("bert", Options(sequence_length=9), "float32"),
        ("deeplabv3", Options(input_size=65), "float16_acc32"),
    ],
)
def test_named_networks_match_torch(name, options, dtype, monkeypatch):
    shallow = functools.partial(transformers.AutoConfig.for_model, num_hidden_layers=2, vocab_size=100)
    monkeypatch.setattr(transformers.AutoConfig, "for_model", shallow)  # all of BERT's layers have the same kernels
    model = load_model(name, options)
    program = compile(model, Settings.from_keywords(dtype=dtype))
    assert relative_error(program.run(*model.inputs), model.expected) < program.example.tolerance
    fallbacks = [kernel.family for kernel in program.manifest.kernels.values() if kernel.schedule == "fallback"]
    assert not fallbacks
