"""Quantising gives the right result or is refused, and a quantised program is held to ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import Function, onnx_text

import workbench
from workbench.compiler.graph.primitives import apply
from workbench.compiler.graph.rules.registry import RULES
from workbench.frontend.importers.onnx import rules as onnx_rules
from workbench.frontend.models import quantising
from workbench.frontend.models.files import open_file
from workbench.frontend.models.quantisation_loss import loss
from workbench.frontend.opening import with_dtype
from workbench.studies.network_benchmark import NetworkStudy


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def constant(name, values):
    return f"float{list(values.shape)} {name} = {{{', '.join(map(str, values.flat))}}}"


def in_onnx_runtime(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {each.name: array for each, array in zip(session.get_inputs(), inputs, strict=True)})


def compiled(model, *inputs, **options):
    return workbench.compile(model, inputs, threads=1, cache=False, **options)


KEEP = np.float32([[1] * 6 + [0] * 2])
MASKS = {
    "added in attention": ("k = Sub(m, one) b = Mul(k, big) t = Add(s, b) p = Softmax(t) y = MatMul(p, x)", KEEP),
    "an infinite input": ("t = Add(s, m) y = Softmax(t)", np.where(KEEP, 0, -np.inf).astype("float32")),
    "selected": ("k = Less(m, one) b = Neg(big) t = Where(k, b, s) p = Sigmoid(t) y = MatMul(p, x)", KEEP),
    "a product's bias": ("t = Gemm(x, w, m) y = Softmax(t)", (KEEP - 1) * 1e9),
    "in the output": ("y = Add(s, m)", (KEEP - 1) * 1e9),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_stays_in_floats_even_if_the_calibration_masks_nothing(name, tmp_path):
    nodes, mask = MASKS[name]
    weights = f"{constant('w', noise(8, 8) / 3)}, float one = {{1}}, float big = {{1e4}}"
    graph = f"g (float[8, 8] x, float[1, 8] m) => (float[8, 8] y) <{weights}> {{ s = MatMul(x, w) {nodes} }}"
    path, unmasked = onnx_text(tmp_path, graph), np.full_like(mask, mask[0, 0])
    cases = [(noise(8, 8, seed=seed), unmasked) for seed in range(3)]
    wanted = in_onnx_runtime(path, x := cases[1][0], mask)[0]
    for more in ([], [(x, mask)]):
        model = with_dtype(open_file(path, inputs=cases[0]), "int8", [*more, *cases, cases[0]], for_study=True)
        found, kept = model.run([x, mask])[0], np.abs(wanted) < 1e3
        assert np.linalg.norm((found - wanted)[kept]) < 0.05 * np.linalg.norm(wanted[kept])
        np.testing.assert_allclose(found[~kept], wanted[~kept], rtol=1e-6)


def test_a_mask_does_not_hide_a_loss():
    exact = np.float32([1, 2, -2, -1e9, -np.inf])
    assert loss([np.float32([0, 0, 0, -1e9, -np.inf])], [exact]) == 1
    assert loss([np.float32([1, 2, -2, -1e9, 0])], [exact]) > 1


def perceptron(folder, bias=0, end="y = Identity(c)", result="float[4, 8]"):
    """The last layer ignores the first column of the second's result, which has this bias."""
    last = noise(8, 8, seed=3) * (np.arange(8) > 0)[:, None]
    values = {"u": noise(8, 8, seed=1), "v": noise(8, 8, seed=2), "w": last, "shift": np.eye(8)[0] * bias}
    graph = f"""g (float[4, 8] x) => ({result} y) <{", ".join(constant(*each) for each in values.items())}>
        {{ [first] a = Gemm(x, u) [second] b = Gemm(a, v, shift) [third] c = Gemm(b, w) {end} }}"""
    return onnx_text(folder, graph)


CASES = [noise(4, 8, seed=seed) for seed in range(10, 14)]


@pytest.mark.parametrize(
    ("model", "example", "options", "message"),
    [
        ({}, CASES[0], {"calibration": None}, r"calibration: .* Give a list .* float32 \[4, 8\]"),
        ({"bias": 1e4}, CASES[0], {}, "on its calibration inputs, .* loses most is second"),
        ({"bias": 1e4, "end": "y = ArgMax<axis = 1>(c)", "result": "int64[4, 1]"}, CASES[0], {}, "most is second"),
        ({}, CASES[0], {"calibration": [*CASES, CASES[0] * 1e3]}, "on half of its calibration inputs"),
        ({}, CASES[0] * 9, {}, "on the example"),
        ({}, CASES[0], {"max_loss": 1e-4}, "the limit is 0.0%"),
        ({}, CASES[0], {"max_loss": float("nan")}, "max_loss: must be a number above 0"),
    ],
)
def test_a_model_that_would_lose_too_much_is_refused(model, example, options, message, tmp_path):
    with pytest.raises(workbench.InputError, match=message):
        compiled(perceptron(tmp_path, **model), example, **{"dtype": "int8", "calibration": CASES} | options)


def test_the_limit_can_be_raised_and_an_example_of_zeros_is_no_loss(tmp_path):
    path = perceptron(tmp_path, bias=1e4)
    program = compiled(path, CASES[0] * 0, dtype="int8", calibration=CASES, max_loss=2)
    assert 0.25 < loss(program.run(CASES[1]), in_onnx_runtime(path, CASES[1])) < 2


@pytest.mark.parametrize(
    ("forward", "name"), [(lambda m, x: x + m.total.add_(1), "total"), (lambda m, x: x.add_(1) * 2, "input")]
)
def test_a_side_effect_is_refused_by_name(forward, name):
    (module := Function(forward)).register_buffer("total", torch.zeros(8))
    with pytest.raises(workbench.InputError, match=name):
        compiled(module, CASES[0], dtype="int8", calibration=CASES)


def test_a_negative_token_id_raises_as_in_pytorch():
    torch.manual_seed(0)
    module, ids = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.Linear(8, 8)), np.arange(9)
    program = compiled(module, ids, dtype="int8", calibration=[ids])
    with pytest.raises(workbench.InputError, match="an index is negative"):
        program(ids - 1)


def test_a_notebook_needs_calibration_for_a_file_and_exports_none_of_it(tmp_path, open_run):
    path = perceptron(tmp_path)
    with pytest.raises(workbench.InputError, match="calibration: int8 takes its ranges from typical inputs"):
        NetworkStudy(open_run("network_benchmark", model=str(path), dtype="int8")).measure()
    model = with_dtype(open_file(path, inputs=CASES[:1]), "int8", CASES[1:], for_study=True)
    assert np.array_equal(model.example().inputs, CASES[:1]) and np.array_equal(model.held_out, CASES[-1:])


ROUND_TRIP = """g (float[8, 32] x) => (float[8, 32] y) <float s = {0.03}, uint8 z = {128}>
    { a = Tanh(x) [rounding] q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z) y = Sigmoid(d) }"""


def test_a_fault_of_the_importer_is_not_excused_by_the_importer(tmp_path, monkeypatch):
    path, x = onnx_text(tmp_path, ROUND_TRIP), noise(8, 32)
    usual = open_file(path, inputs=[x]).example().allowances
    monkeypatch.setitem(onnx_rules.RULES, "Tanh", lambda x: (x * 1e6).sin())
    assert open_file(path, inputs=[x]).example().allowances == usual
    with pytest.raises(workbench.CheckError, match=r"layer rounding is \d+ rounding steps off"):
        compiled(path, x)


@pytest.mark.parametrize(
    ("operator", "error", "message"),
    [("tanh", 0.02, "layer rounding rounds the wrong way"), ("sigmoid", 0.002, "the floats are not")],
)
def test_a_fault_of_less_than_a_step_is_caught_by_notebooks_too(
    operator, error, message, tmp_path, monkeypatch, open_run
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # a planted fault is not in the key of the cache
    monkeypatch.setitem(RULES, operator, lambda call: apply("add", apply(operator, *call.args), error))
    with pytest.raises(workbench.CheckError, match=message):
        compiled(path := onnx_text(tmp_path, ROUND_TRIP), noise(8, 32))
    with pytest.raises(workbench.RunError, match=message):
        NetworkStudy(open_run("network_benchmark", model=str(path), runtimes="workbench")).measure()


def test_the_reference_does_not_saturate(tmp_path):
    graph = f"g (uint8[2, 8] x) => (int32[2, 1] y) <int8[8, 1] w = {{{'127, ' * 7}127}}> {{ y = MatMulInteger(x, w) }}"
    inputs = [np.full((2, 8), 255, "uint8")]
    assert (open_file(onnx_text(tmp_path, graph), inputs=inputs).run(inputs)[0] == 8 * 255 * 127).all()


def test_quantised_pooling_counts_its_overhang_as_onnx_runtime_does(tmp_path):
    graph = """<ir_version: 9, opset_import: ["" : 17, "com.microsoft" : 1]>
        g (uint8[1, 2, 7, 8] x) => (uint8[1, 2, 4, 3] y) <float s = {0.1}, float t = {0.1013}, uint8 z = {3}>
        { y = com.microsoft.QLinearAveragePool<kernel_shape = [2, 3], strides = [2, 3], ceil_mode = 1,
              count_include_pad = 1>(x, s, z, t, z) }"""
    onnx.save(onnx.parser.parse_model(graph), path := tmp_path / "m.onnx")
    x = np.random.default_rng(0).integers(0, 256, (1, 2, 7, 8), "uint8")
    np.testing.assert_array_equal(compiled(path, x)(x), in_onnx_runtime(path, x)[0])


def test_quantising_is_cached_by_model_and_calibration(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write, written = quantising._write_qdq, []
    monkeypatch.setattr(quantising, "_write_qdq", lambda *given: written.append(write(*given)))
    module, x = torch.nn.Linear(16, 8), torch.randn(4, 16)

    def run(calibration):
        return workbench.compile(module, x, dtype="int8", calibration=[calibration])(x).tolist(), len(written)

    first, again, wider = run(x), run(x), run(3 * x)
    assert (again, wider[1], wider[0] != first[0]) == ((first[0], 1), 2, True)
    for path in tmp_path.rglob("*.quantised.onnx"):
        path.write_bytes(path.read_bytes()[:-9])
    assert run(x) == (first[0], 3)
