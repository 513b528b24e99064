"""The check: it finds planted faults and names their layer, and raises no false alarm."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Function, onnx_text
from torch import nn

import workbench
from workbench.compiler.graph.primitives import apply
from workbench.compiler.graph.rules.registry import RULES
from workbench.frontend.models.catalog import load_model
from workbench.frontend.models.sources import TorchSource
from workbench.runtime.checking import Allowance, check
from workbench.runtime.program import Program


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def faulty_tanh(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", lambda call: apply("multiply", apply("tanh", *call.args), 1.003))


def compiled(model, *inputs, **options):
    module = (
        Function(lambda _, *values: model(*values)) if not isinstance(model, nn.Module) and callable(model) else model
    )
    return workbench.compile(module, inputs, threads=1, cache=False, **options)


def test_a_wrong_program_raises_and_names_the_first_layer_that_differs(faulty_tanh, tmp_path):
    module = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()).eval()
    torch.onnx.export(module, (x := torch.randn(4, 8),), tmp_path / "m.onnx", dynamo=False)
    with pytest.raises(workbench.CheckError, match=r"first layer that differs is 3\."):
        compiled(module, x)
    with pytest.raises(workbench.CheckError, match=r"first layer that differs is /3/Tanh\."):
        compiled(tmp_path / "m.onnx", x)
    with pytest.warns(UserWarning, match="On the example inputs"):
        compiled(module, x, check="warn")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        unchecked = compiled(module, x, check="off")
    with pytest.raises(workbench.CheckError):  # still, no time without a check
        workbench.profile(unchecked)
    with pytest.raises(workbench.InputError, match="check: must be one of raise, warn, off"):
        compiled(module, x, check=False)


HIDING = {
    "a mask": (lambda x: x.tanh().masked_fill(torch.arange(64) > 2, -1e9), torch.randn(8, 64)),
    "an added mask": (lambda x: x.tanh() - 1e4 * (torch.arange(64) > 2), torch.randn(8, 64)),
    "a large value": (lambda x: torch.cat([x.tanh(), x[:1] * 1e6]), torch.randn(6)),
    "large columns": (lambda x: torch.cat([x.abs() * 640, x[:, :1].tanh()], 1), torch.randn(50, 4)),
    "a zero example": (lambda x: x.tanh(), torch.zeros(4, 8)),
    "a dead example": (lambda x: (x - 5).relu().tanh(), torch.randn(4, 8)),
    "a distant threshold": (lambda x: (x - 1e4).relu().tanh(), torch.randn(4, 8)),
}


@pytest.mark.parametrize("name", HIDING)
def test_nothing_hides_an_error(name, faulty_tanh):
    with pytest.raises(workbench.CheckError, match="tanh"):
        compiled(*HIDING[name])


def test_the_model_never_runs_beside_the_working_memory_of_its_program(monkeypatch):
    calls, of_model, of_program = [], TorchSource.run, Program._execute
    monkeypatch.setattr(TorchSource, "run", lambda *arguments: calls.append("model") or of_model(*arguments))
    monkeypatch.setattr(Program, "_execute", lambda *arguments: calls.append("program") or of_program(*arguments))
    workbench.compile(nn.Linear(8, 8), torch.randn(2, 8), cache=False)
    assert calls[-3:] == ["model", "program", "program"]


def test_a_module_that_export_misreads_is_caught():
    odd = Function(lambda _, x: x * (2 if torch.compiler.is_exporting() else 3))
    with pytest.raises(workbench.CheckError, match=r"differs is 1: .*torch.export traced"):
        compiled(nn.Sequential(nn.Linear(4, 4), odd, nn.Linear(4, 4)), torch.randn(2, 4))


def test_a_model_that_is_rightly_zero_is_checked_by_its_inner_layers(faulty_tanh):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        program = compiled(lambda x: x.abs().neg().relu(), x := torch.randn(4, 8))
    assert not program(x).any()
    with pytest.raises(workbench.CheckError, match="all zero, but before it layer tanh"):
        compiled(lambda x: (x.tanh() - 5).relu(), x)


ILL_CONDITIONED = {
    "cancellation": (lambda m, x: m.dense(x + 3e3) - m.dense(torch.full_like(x, 3e3)), (16, 256)),
    "a sharp softmax": (lambda m, x: (m.dense(x) * 3e3).softmax(1), (300, 256)),
    "quantising": (lambda m, x: m.dense((m.dense(x) * 4096).round() / 4096).mul(4096).round(), (64, 256)),
    "near ties": (lambda m, x: m.dense(x * 1e-6 + 1).argmax(0), (64, 256)),
    "ties": (lambda m, x: m.dense(x).relu().topk(200).indices, (4, 256)),
}


@pytest.mark.parametrize("name", ILL_CONDITIONED)
def test_an_ill_conditioned_model_is_judged_against_its_own_rounding(name):
    forward, shape = ILL_CONDITIONED[name]
    program = compiled(Function(forward, dense=nn.Linear(256, 256)), x := torch.randn(shape))
    with pytest.raises(workbench.CheckError):  # so the allowance is what let it pass
        check(program.run(x), program.example.expected, program.example.tolerance)
    assert workbench.profile(program, rounds=3).summary["output_error"] > 1e-4


def test_rounding_does_not_excuse_a_fault_before_a_step(faulty_tanh):
    with pytest.raises(workbench.CheckError):
        compiled(Function(lambda m, x: (m.dense(x).tanh() * 100).round(), dense=nn.Linear(64, 64)), torch.randn(64, 64))


def with_ties(end):
    """Rounding decides which of the similarities on the diagonal are below 1."""
    return lambda x: end(F.normalize(x) @ F.normalize(x).T)


@pytest.mark.parametrize("end", [lambda s: s.tanh()[s < 1], lambda s: s.tanh() + (s < 1)], ids=["selects", "adds"])
def test_a_near_tie_excuses_only_the_values_that_it_decides(end, request):
    example = compiled(with_ties(end), x := torch.randn(16, 8)).example
    (wanted,) = example.expected
    assert example.allowances and np.isfinite(example.allowances).all()
    for wrong in (wanted * 0, wanted[::-1], wanted[:8], wanted * 1.1):
        with pytest.raises(workbench.CheckError):
            example.check([wrong])
    request.getfixturevalue("faulty_tanh")
    with pytest.raises(workbench.CheckError):
        compiled(with_ties(end), x)


def test_a_selection_may_gain_and_lose_only_so_many_items():
    draw = np.random.default_rng(0)
    for _ in range(30):
        items, axis = draw.standard_normal((int(draw.integers(50, 3000)), 3)), int(draw.integers(2))
        gone = draw.choice(len(items), 2 * (count := int(draw.integers(1, 12))), replace=False)
        found, wanted = (np.moveaxis(np.delete(items, each, 0), 0, axis) for each in (gone[:count], gone[count + 1 :]))
        check([found], [wanted], 1e-4, [Allowance(0, count, 0, axis)])
        with pytest.raises(workbench.CheckError, match="have no match"):
            check([found], [wanted], 1e-4, [Allowance(0, count - 1, 0, axis)])


def test_an_output_that_is_nothing_but_rounding_is_refused():
    noise = Function(lambda m, x: m.dense(x * 3) / 3 - m.dense(x), dense=nn.Linear(256, 16, bias=False))
    with pytest.raises(workbench.CheckError, match="Rounding alone can change all of output 0"):
        compiled(noise, torch.randn(4, 256))


def test_a_column_that_underflows_raises_no_alarm():
    x = torch.rand(16, 3) + torch.tensor([0.0, 0.0, -90.0])
    np.testing.assert_allclose(compiled(lambda x: x.softmax(1), x)(x), x.softmax(1), atol=1e-6)


def test_a_mask_and_a_winograd_convolution_raise_no_alarm():
    module = Function(lambda m, x: F.pad(m.conv(x).sigmoid(), (0, 40), value=-1e9), conv=nn.Conv2d(64, 64, 3))
    assert "winograd" in {
        each.family for each in compiled(module, torch.randn(1, 64, 30, 30)).manifest.kernels.values()
    }


@pytest.mark.parametrize(
    "graph", ["(float[1] x) => (float[1] y) { y = Sign(x) }", "(float[2] x) => (int64[1] y) { y = ArgMax(x) }"]
)
def test_a_tiny_or_discrete_model_is_not_taken_for_deaf(graph, tmp_path):
    assert load_model(str(onnx_text(tmp_path, f"g {graph}"))).expected[0].any()
