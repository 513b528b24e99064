"""Short seeded draws of the suites that `make bench BENCH=conformance` runs in full."""

from benchmarks import onnx_suite, pytorch_suite
from benchmarks.conformance import drawn


def test_a_draw_of_the_onnx_node_tests():
    rows = {name: onnx_suite.OnnxSuite().run(name) for name in drawn(onnx_suite.cases(), 30)}
    theirs = {name: row for name, row in rows.items() if row["onnxruntime"]}
    assert not {name: row for name, row in rows.items() if row["outcome"] in ("wrong", "exception")}
    assert sum(row["outcome"] == "right" for row in theirs.values()) >= 0.85 * len(theirs) > 15


def test_a_draw_of_pytorchs_samples():
    cases = [case for name in drawn(pytorch_suite.operators(), 12) for case in drawn(pytorch_suite.cases([name]), 1)]
    rows = {name: pytorch_suite.PytorchSuite().run(name) for name in cases}
    missed = {name: row for name, row in rows.items() if row["outcome"] != "right"}
    assert len(rows) == 12
    assert len(missed) <= 1, missed
    assert {row["outcome"] for row in missed.values()} <= {"refused"}
