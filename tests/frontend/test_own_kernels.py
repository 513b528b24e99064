"""A user's kernels inside a network."""

import numpy as np
import pytest
import torch
from helpers import Function, onnx_text
from kernel_cases import doubled, matmul
from torch import nn
from tvm import relax, te, topi

import workbench
from workbench import CheckError, InputError


@torch.library.custom_op("lab::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2)


twice.register_fake(torch.empty_like)


def own_layers(program):
    kernels = program.manifest.kernels
    return [layers[0] for name, layers, _ in program.manifest.sites if kernels[name].schedule == "own"]


def test_a_kernel_replaces_a_module_and_shows_in_the_profile(tmp_path):
    x, weight, bias = te.placeholder((12, 16)), te.placeholder((32, 16)), te.placeholder((32,))
    kernel = workbench.kernel([x, weight, bias, topi.nn.relu(topi.nn.dense(x, weight, bias))])
    model = nn.Sequential(nn.LayerNorm(16), nn.Sequential(nn.Linear(16, 32), nn.ReLU()), nn.Linear(32, 4))
    tokens = torch.randn(2, 6, 16)
    plain, ours = workbench.compile(model, tokens), workbench.compile(model, tokens, kernels={"1": kernel})
    assert (own_layers(plain), own_layers(ours), ours.fallback_layers) == ([], ["1"], [])
    loaded = workbench.load(ours.export(tmp_path / "program"))
    np.testing.assert_allclose(loaded(tokens), model(tokens).detach(), atol=1e-5)
    profile = workbench.profile(loaded, rounds=3)
    assert profile.operators.query("schedule == 'own'")[["layer", "flops"]].values.tolist() == [["1", kernel.flops]]
    assert list(profile.difference(workbench.profile(plain, rounds=3)).dropna(subset="ratio").layer) == ["0", "1", "2"]
    for name, error, message in (
        ("1.0", CheckError, r"first layer that differs is 1.0"),  # it is the same but for a second ReLU
        ("2", InputError, r"'2' reads \(float32 \[2, 6, 32\]"),
        ("1.5", InputError, "no layer or operator '1.5'; the nearest"),
    ):
        with pytest.raises(error, match=message):
            workbench.compile(
                model if name != "1.0" else nn.Sequential(model[0], model[1][:1]), tokens, kernels={name: kernel}
            )


def test_a_convolution_is_replaced_between_layers_in_another_layout():
    image, filters = te.placeholder((1, 16, 8, 8)), te.placeholder((16, 16, 3, 3))
    kernel = workbench.kernel([image, filters, topi.nn.conv2d_nchw(image, filters, 1, 1, 1)])
    shared = nn.Conv2d(16, 16, 3, padding=1, bias=False)
    model = Function(
        lambda m, x: m.conv(m.norm(m.conv(m.stem(x)))), stem=nn.Conv2d(3, 16, 1), conv=shared, norm=nn.BatchNorm2d(16)
    )
    assert own_layers(workbench.compile(model, torch.randn(1, 3, 8, 8), kernels={"conv": kernel})) == ["conv"] * 2


def test_a_custom_pytorch_operator_takes_the_kernel_that_fits():
    model, x = Function(lambda _, x: twice(twice(x).sum(0) + 1)), torch.randn(3, 8)
    with pytest.raises(InputError, match="'lab::twice': kernel"):
        workbench.compile(model, x)
    kernels = [workbench.kernel(doubled(*shape)) for shape in ((8,), (3, 8))]
    program = workbench.compile(model, x, kernels={"lab::twice": kernels})
    np.testing.assert_allclose(program(x), 4 * x.sum(0) + 2, atol=1e-5)
    with pytest.raises(InputError, match="must map names"):
        workbench.compile(model, x, kernels={"lab::twice": twice})


def test_onnx_nodes_custom_or_standard(tmp_path):
    graph = """g (float[1,32,16] a, float[16,48] b) => (float[1,32,48] y) {
        c = MatMul(a, b)  d = lab.Twice <unused = 1> (c)  y = Relu(d) }"""
    path = onnx_text(tmp_path, graph, '19, "lab": 1')
    with pytest.raises(InputError, match="'Twice': kernel"):
        workbench.compile(path)
    kernels = {"Twice": workbench.kernel(doubled(1, 32, 48)), "MatMul": workbench.kernel(matmul())}
    program = workbench.compile(path, kernels=kernels)
    a, b = program.example.inputs
    np.testing.assert_allclose(program(a, b), np.maximum(2 * a @ b, 0), atol=1e-4)
    assert len(own_layers(program)) == 2


def test_a_relax_modules_function():
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([4, 8], "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit_te(lambda each: each * 2, x, primfunc_name_hint="scale"))
    program = workbench.compile(builder.get(), torch.randn(4, 8), kernels={"scale": workbench.kernel(doubled(4, 8))})
    assert len(own_layers(program)) == 1


def test_on_a_gpu_the_kernel_keeps_its_schedule(opencl_driver):
    kernel = workbench.kernel(doubled(24), lambda sch: sch.bind(*sch.get_loops("y"), "blockIdx.x"), target="opencl")
    model, x = Function(lambda _, x: twice(x + 1).relu()), torch.randn(24)
    with pytest.raises(InputError, match="is for opencl"):
        workbench.compile(model, x, kernels={"twice": kernel})
    profile = workbench.profile(model, x, rounds=3, target="opencl", kernels={"twice": kernel})
    (name,) = profile.operators.query("schedule == 'own'").kernel
    assert "threadIdx" not in profile.code(name)["TensorIR"]
