"""Reads an ONNX file as ONNX Runtime does, which is more lenient than ONNX's own loader and checker."""

import graphlib
import heapq
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import external_data_helper

from workbench.common.errors import InputError, as_input_error
from workbench.frontend.models.onnx_runtime import reference_session


def read_onnx(path: Path) -> onnx.ModelProto:
    """Return the model with all its weights, and with each node after those that it reads."""
    with as_input_error(f"model: {path} is damaged or not an ONNX file. Export it again. Reading it failed", Exception):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        for graph in _graphs(model.graph):
            _sort(graph)
            constants = (attribute.t for node in graph.node for attribute in node.attribute)
            for tensor in filter(external_data_helper.uses_external_data, (*graph.initializer, *constants)):
                _read_data(tensor, path)
        try:
            onnx.checker.check_model(path)
        except onnx.checker.ValidationError:
            reference_session(str(path))
    return model


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names of the node's inputs, and of all that its subgraphs read."""
    yield from node.input
    for attribute in node.attribute:
        yield from (value.name for value in attribute.g.output)
        for inner in attribute.g.node:
            yield from names_read(inner)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            yield from _graphs(attribute.g) if attribute.HasField("g") else ()


def _sort(graph: onnx.GraphProto) -> None:
    """Move nodes only as far as is needed, since their order decides how long tensors live."""
    makers = {name: number for number, node in enumerate(graph.node) for name in node.output if name}
    needs = {
        n: {makers[name] for name in names_read(node) if name in makers} - {n} for n, node in enumerate(graph.node)
    }
    if all(maker < number for number, some in needs.items() for maker in some):
        return
    sorter, ready, nodes = graphlib.TopologicalSorter(needs), list[int](), []
    sorter.prepare()
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        sorter.done(number := heapq.heappop(ready))
        nodes.append(onnx.NodeProto.FromString(graph.node[number].SerializeToString()))
    del graph.node[:]
    graph.node.extend(nodes)


def _read_data(tensor: onnx.TensorProto, path: Path) -> None:
    """A model may name any file, so the data must lie beside it. In the hub's cache, both are links into one folder."""
    place = external_data_helper.ExternalDataInfo(tensor)
    file = (path.parent / place.location).resolve()
    if not any(map(file.is_relative_to, (path.parent.resolve(), path.resolve().parent))):
        raise InputError(f"model: {path} keeps weights in {place.location}, which lies outside its folder")
    if not file.is_file():
        raise InputError(f"model: {path} keeps weights in {place.location}, which is missing; put that file beside it")
    with file.open("rb") as data:
        data.seek(place.offset or 0)
        tensor.raw_data = content = data.read(place.length or -1)
    if len(content) < (place.length or 0):
        raise ValueError(f"{place.location} is cut short")
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
