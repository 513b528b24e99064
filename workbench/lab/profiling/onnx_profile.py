"""ONNX Runtime's own profile of a model, in terms of the source model's layers."""

import ast
import contextlib
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from workbench.common.workers.worker import START_SECONDS, Worker
from workbench.lab.profiling.difference import LayerTimes
from workbench.lab.races.peers import onnx_session
from workbench.runtime.example import Example

WARM_UP_RUNS = 2


def onnx_layer_times(
    path: Path, example: Example, threads: int, rounds: int, by_module: bool, exact: bool
) -> LayerTimes:
    """The layers of a PyTorch model are its modules. Those of an ONNX file are its nodes, wherever it came from."""
    with contextlib.closing(Worker(_Profiler, path, by_module, threads=threads)) as worker:
        return worker.call(_Profiler.layer_times, example, threads, rounds, exact, timeout=START_SECONDS)


class _Profiler:
    def __init__(self, path: Path, by_module: bool) -> None:
        self._path, self._by_module = path, by_module

    def layer_times(self, example: Example, threads: int, rounds: int, exact: bool) -> LayerTimes:
        with tempfile.TemporaryDirectory() as scratch:
            session = onnx_session(self._path, threads, Path(scratch, "profile"), exact)
            feed = dict(zip((each.name for each in session.get_inputs()), example.inputs, strict=True))
            example.check(session.run(None, feed))
            for _ in range(rounds + WARM_UP_RUNS - 1):
                session.run(None, feed)
            events = json.loads(Path(session.end_profiling()).read_text())
        samples = defaultdict(list)
        for event in events:
            if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
                samples[event["name"].removesuffix("_kernel_time")].append(event["dur"] / 1e3)
        layers = self._layers_by_name()
        return [
            (_match(name, layers), np.reshape(times, (rounds + WARM_UP_RUNS, -1)).sum(axis=1)[WARM_UP_RUNS:])
            for name, times in samples.items()
        ]

    def _layers_by_name(self) -> dict[str, list[str]]:
        """ONNX Runtime names a fused node after one of its original nodes, or after the tensor that it makes."""
        import onnx

        by_node, by_tensor = {}, dict[str, list[str]]()
        for node in onnx.load(self._path, load_external_data=False).graph.node:
            scopes: list[str] = next(
                (
                    ast.literal_eval(entry.value)
                    for entry in node.metadata_props
                    if entry.key == "pkg.torch.onnx.name_scopes"
                ),
                [],
            )
            layer = (scopes[-2] or scopes[-1]) if self._by_module and len(scopes) > 1 else node.name
            by_node[node.name] = [layer]
            # An activation or a residual sum is fused into the convolution that ran last before it.
            fused = node.op_type in ("Relu", "Clip", "Add", "HardSigmoid", "HardSwish", "LeakyRelu", "Sigmoid", "Tanh")
            source = next((by_tensor[name] for name in node.input if name in by_tensor), None)
            by_tensor |= dict.fromkeys(node.output, source if fused and source else [layer])
        return by_tensor | by_node


def _match(name: str, layers: dict[str, list[str]]) -> list[str]:
    stem = name.removeprefix("fused ")
    while stem and stem not in layers:
        stem = stem[: max(stem.rfind("_"), stem.rfind("/"), 0)]
    return layers.get(stem, [])
