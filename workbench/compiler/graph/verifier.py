"""States what a valid graph is. Tests and dumps check it after every pass."""

import operator

import numpy as np

from workbench.compiler.graph import nodes
from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.nodes import BYTES, Node, Shape, is_operator
from workbench.compiler.graph.primitives import resized
from workbench.compiler.kernels.expressions import OPERATORS
from workbench.compiler.symbolic import broadcast_shapes, most, usual


def verify_graph(graph: Graph) -> None:
    """Raises ValueError, naming the first node that breaks a rule."""
    inputs = set(graph.inputs)
    for node in graph.nodes():
        try:
            _require(not isinstance(node, nodes.Input) or node in inputs, "it is not among the graph's inputs")
            _require(not node.is_computed or bool(node.layers), "it has no layer")
            reads_call = any(isinstance(each, nodes.KernelCall) for each in node.inputs)
            _require(isinstance(node, nodes.Item) or not reads_call, "only an Item may read a KernelCall")
            _require(all(most(size) > 0 for size in node.shape), "it is empty")
            _require(node.shape == (shape := _shape(node)), f"its inputs give the shape {list(shape)}")
            _require(all(each.dtype == node.dtype for each in _same_type(node)), "its inputs have another type")
        except (ValueError, IndexError) as error:
            which = f"{type(node).__name__} {node.dtype}{list(node.shape)} of {', '.join(node.layers) or 'no layer'}"
            raise ValueError(f"{which} is not valid: {error}") from error


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _same_type(node: Node) -> list[Node]:
    if isinstance(node, nodes.Reduce | nodes.Sliding) and node.inputs[0].dtype in BYTES:
        return []
    keeps_type = isinstance(node, nodes.Reindexing | nodes.Assemble | nodes.Reduce | nodes.MatMul | nodes.Sliding)
    if keeps_type or is_operator(node, "add", "multiply"):
        return node.inputs
    return node.inputs[:1] if isinstance(node, nodes.Take) else []


def _shape(node: Node) -> Shape:
    shapes = [source.shape for source in node.inputs]
    match node:
        case nodes.Constant():
            return node.data.shape
        case nodes.Lookup():
            _require(node.inputs[0].dtype in BYTES and node.table.shape == (256,), "it needs an entry for each byte")
            return shapes[0]
        case nodes.Elementwise():
            _require(node.operator in OPERATORS, f"there is no operator {node.operator!r}")
            return broadcast_shapes(*shapes)
        case nodes.Reshape():
            _require(usual(node.size) == usual(node.inputs[0].size), "it changes the number of elements")
        case nodes.Broadcast():
            return broadcast_shapes(shapes[0], node.shape)
        case nodes.Permute():
            _require(sorted(node.axes) == list(range(len(shapes[0]))), "its axes are no permutation")
            return tuple(shapes[0][axis] for axis in node.axes)
        case nodes.Slice():
            count, size = node.shape[node.axis], usual(shapes[0][node.axis])
            ends = usual(node.start), usual(node.start + (count - 1) * node.step)
            _require(not usual(count) or 0 <= min(ends) <= max(ends) < size, "it reaches outside its input")
            return resized(shapes[0], node.axis, count)
        case nodes.Assemble():
            _require(sum(source.size for source in node.inputs) == node.size, "its parts do not fill it once")
            corners = (map(operator.add, *box) for box in zip(node.corners, shapes, strict=True))
            return tuple(max(reversed(sizes), key=usual) for sizes in zip(*corners, strict=True))
        case nodes.Take():
            return shapes[0][: node.axis] + shapes[1] + shapes[0][node.axis + 1 :]
        case nodes.Reduce():
            return tuple(1 if axis in node.axes else size for axis, size in enumerate(shapes[0]))
        case nodes.MatMul() | nodes.IntegerMatMul():
            _require(shapes[0][-1] == shapes[1][-2], "its inputs differ in depth")
            return (*broadcast_shapes(shapes[0][:-2], shapes[1][:-2]), shapes[0][-2], shapes[1][-1])
        case nodes.Sliding():
            return _image_shape(node)
        case nodes.Item(inputs=[nodes.KernelCall() as call]):
            return call.results[node.index][0]
    return node.shape


def _image_shape(node: nodes.Sliding) -> Shape:
    (batch, channels, *sides), window = node.inputs[0].shape, node.window
    span = (np.array(window.size) - 1) * window.dilation + 1
    steps = (np.sum([[*map(usual, sides)], window.before, window.after], axis=0) - span) / window.stride
    outputs = [*map(usual, node.shape[2:])]
    if isinstance(node, nodes.Pool):  # it may round up
        _require(bool((abs(steps + 1 - outputs) < 1).all()), "its window does not give its sides")
        return (batch, channels, *node.shape[2:])
    filters, depth, *size = node.inputs[1].shape
    groups = channels if isinstance(node, nodes.DepthwiseConv) else getattr(node, "groups", 1)
    _require((depth * groups, *size) == (channels, *window.size), "its weights do not fit")
    return (
        batch,
        filters,
        *(
            side if int(step) + 1 == usual(side) else int(step) + 1
            for step, side in zip(steps, node.shape[2:], strict=True)
        ),
    )
