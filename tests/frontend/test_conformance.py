"""Short seeded draws of the suites that `make bench BENCH=conformance` runs in full."""

from benchmarks import onnx_suite, pytorch_suite
from benchmarks.conformance import drawn

# The cases in the draw that must be refused, each with a part of its message. All the others must be right.
REFUSED = {
    "test_bernoulli_seed": "uses RandomUniformLike",
    "test_bernoulli_seed_expanded": "uses RandomUniformLike",
    "test_flexattention_gqa": "in the domain ai.onnx.preview",
    "test_melweightmatrix": "uses MelWeightMatrix",
    "test_scan_sum": "before operator set 9",
}


def not_right(suite, names):
    rows = {name: suite.run(name) for name in names}
    return {name: row for name, row in rows.items() if row["outcome"] != "right"}


def test_a_draw_of_the_onnx_node_tests():
    missed = not_right(onnx_suite.OnnxSuite(), drawn(onnx_suite.cases(), 30))
    assert {name: row["outcome"] for name, row in missed.items()} == dict.fromkeys(REFUSED, "refused"), missed
    for name, cause in REFUSED.items():
        assert cause in missed[name]["cause"]


def test_a_draw_of_pytorchs_samples():
    cases = [case for name in drawn(pytorch_suite.operators(), 12) for case in drawn(pytorch_suite.cases([name]), 1)]
    assert len(cases) == 12
    assert not_right(pytorch_suite.PytorchSuite(), cases) == {}
