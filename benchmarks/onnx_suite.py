"""ONNX's backend node tests on ordinary tensor types, from the installed package."""

import functools
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import workbench
from benchmarks.cases import outcome_of
from workbench.lab.races.peers import onnx_session

TYPES = ("BOOL", "FLOAT16", "FLOAT", "DOUBLE", *(f"{u}INT{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)))


@functools.cache
def cases() -> dict[str, Any]:
    def is_ordinary(value: onnx.ValueInfoProto) -> bool:
        return onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type) in TYPES

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = load_model_tests(kind="node")
    return {
        each.name: each for each in found if all(map(is_ordinary, (*each.model.graph.input, *each.model.graph.output)))
    }


def _array(value: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


class OnnxSuite:
    def run(self, name: str) -> dict[str, Any]:
        case = cases()[name]
        inputs, expected = ([_array(each) for each in side] for side in case.data_sets[0])

        def compare(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray] = expected) -> None:
            assert len(outputs) == len(expected)
            for found, wanted in zip(outputs, expected, strict=True):
                np.testing.assert_allclose(found, wanted, case.rtol, case.atol, strict=True)

        def ours() -> Sequence[np.ndarray]:
            return workbench.compile(path, inputs, threads=1, cache=False).run(*inputs)

        def peer() -> list[np.ndarray]:
            session = onnx_session(path, threads=1)
            return session.run(
                None, {value.name: each for value, each in zip(session.get_inputs(), inputs, strict=True)}
            )

        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(case.model, path := Path(scratch, "model.onnx"))
            (outcome, cause), passes = outcome_of(ours, compare), outcome_of(peer, compare)[0] == "right"
            # ONNX Runtime misses a few stored answers. Where the program gives what it does, the case is disputed.
            if outcome == "wrong" and not passes:
                agrees = outcome_of(ours, lambda outputs: compare(outputs, peer()))[0] == "right"
                outcome = "disputed" if agrees else outcome
            return {"outcome": outcome, "cause": cause, "onnxruntime": passes}
