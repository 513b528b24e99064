"""Decides which products multiply bfloat16, and which tensors are stored in it."""

from dataclasses import replace
from enum import IntEnum

from workbench.common.precisions import BFLOAT16
from workbench.compiler.graph import nodes
from workbench.compiler.graph.graph import Graph, node_pass
from workbench.compiler.graph.nodes import Node, is_operator
from workbench.compiler.graph.primitives import apply, sliced
from workbench.compiler.kernels.cpu.dots import Dot, bfloat16_dot
from workbench.compiler.options import Options
from workbench.compiler.symbolic import is_fixed, most
from workbench.compiler.targets.cpu import Cpu

MIN_ROWS = 16


def dot_of(node: Node, options: Options) -> Dot | None:
    """Returns the micro-kernel with which a node multiplies pairs of bfloat16, if it does."""
    if type(node) not in (nodes.MatMul, nodes.Conv) or options.precision_of(node).factors != BFLOAT16:
        return None
    weights, cpu = node.inputs[1].shape, Cpu.of(options.target)
    if node.inputs[1].value is None and (not is_fixed(*weights[-2:]) or not _repays_packing(node) or weights[-2] % 2):
        return None
    if isinstance(node, nodes.Conv):
        return bfloat16_dot(cpu, weights[-1 if pairs_pixels(node, cpu) else 1], weights[0] // node.groups)
    return bfloat16_dot(cpu, *weights[-2:])


def _repays_packing(node: Node) -> bool:
    """Returns whether its weights arrive at run time, and it has enough rows to repay packing them in each call."""
    return type(node) is nodes.MatMul and node.inputs[1].value is None and most(node.shape[-2]) >= MIN_ROWS


@node_pass
def even_depth(node: Node, options: Options) -> Node | None:
    """Takes the last term out of a product of odd depth whose weights are not constant, and adds it afterwards."""
    if not _repays_packing(node) or (depth := node.inputs[0].shape[-1]) % 2 != 1:
        return None
    parts = (0, depth - 1), (depth - 1, 1)
    even, last = ([sliced(*each, *part) for each in zip(node.inputs, (-1, -2), strict=True)] for part in parts)
    product = nodes.MatMul(even, node.shape, node.dtype)
    has_dot = depth != 1 and dot_of(replace(product, layers=node.layers), options)
    return apply("weighted_sum", product, *last) if has_dot else None


def pairs_pixels(node: nodes.Conv, cpu: Cpu) -> bool:
    """Returns whether a pair is two pixels of a row, as suits a first layer, and not two channels of a pixel."""
    channels = node.inputs[1].shape[1]
    return channels % 2 == 1 and channels < cpu.lanes and node.window.size[-1] > 1 and node.window.dilation[-1] == 1


class Need(IntEnum):
    """What a reader asks of a tensor. Among several readers, the largest counts."""

    EITHER, NARROW, WIDE = range(3)


def store(graph: Graph, options: Options) -> None:
    """Stores a tensor in bfloat16 if a product would round it anyway, and its other readers can do with that."""
    users, needs = graph.users(), dict[Node, Need]()

    def need(reader: Node | None) -> Need:
        if reader is None:
            return Need.WIDE
        if dot_of(reader, options) or getattr(reader, "in_pairs", False):
            return Need.NARROW
        # Rounding before these is the same as rounding after them.
        if isinstance(reader, nodes.Reindexing | nodes.Assemble) or getattr(reader, "kind", "") == "max_pool":
            return needs[reader]
        is_window = isinstance(reader, nodes.WinogradConv | nodes.DepthwiseConv | nodes.Pool)
        is_sum = isinstance(reader, nodes.Reduce) and reader.kind == "sum" and len(reader.inputs) == 1
        # An image is too large to be worth storing twice. A transformer's residual sums keep their digits.
        is_image = len(reader.shape) == 4 and (is_sum or is_operator(reader, "add", "multiply"))
        return Need.EITHER if is_window or is_image or is_operator(reader, "weighted_sum") else Need.WIDE

    for node in reversed(graph.nodes()):
        needs[node] = max(map(need, users[node]))
        node.in_bfloat16 = needs[node] == Need.NARROW and bool(node.inputs)
