"""ONNX Runtime's own profile of a model, in terms of the source model's layers."""

import ast
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from workbench.common.workers.worker import call_in_worker
from workbench.lab.profiling.difference import LayerTimes
from workbench.lab.races.peers import onnx_session
from workbench.runtime.example import Example

WARM_UP_RUNS = 2


def onnx_layer_times(
    path: Path, example: Example, threads: int, rounds: int, by_module: bool, exact: bool
) -> LayerTimes:
    """Profile a file in a worker. With `by_module` its layers are PyTorch's modules, and otherwise its own nodes."""
    samples = call_in_worker(_node_times, path, example, threads, rounds, exact, threads=threads)
    layers = _layers_by_name(path, by_module)
    return [
        (_match(name, layers), np.reshape(times, (rounds + WARM_UP_RUNS, -1)).sum(axis=1)[WARM_UP_RUNS:])
        for name, times in samples.items()
    ]


def _node_times(path: Path, example: Example, threads: int, rounds: int, exact: bool) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as scratch:
        session = onnx_session(path, threads, Path(scratch, "profile"), exact)
        feed = dict(zip((each.name for each in session.get_inputs()), example.inputs, strict=True))
        example.check(session.run(None, feed))
        for _ in range(rounds + WARM_UP_RUNS - 1):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_text())
    samples = defaultdict(list)
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            samples[event["name"].removesuffix("_kernel_time")].append(event["dur"] / 1e3)
    return samples


def _layers_by_name(path: Path, by_module: bool) -> dict[str, list[str]]:
    """Return the layer of each node and tensor. ONNX Runtime names a fused node after either."""
    import onnx

    by_node, by_tensor = {}, dict[str, list[str]]()
    for node in onnx.load(path, load_external_data=False).graph.node:
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        scopes = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))
        layer = (scopes[-2] or scopes[-1]) if by_module and len(scopes) > 1 else node.name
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
