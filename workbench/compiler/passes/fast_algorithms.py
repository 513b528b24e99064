"""Picks Winograd's or Strassen's algorithm for the layers where it saves time."""

import numpy as np

from workbench.common.precisions import FLOAT32
from workbench.compiler.choices import DIRECT
from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.nodes import (
    Conv,
    IntegerConv,
    IntegerWinogradConv,
    MatMul,
    Node,
    StrassenConv,
    StrassenMatMul,
    WinogradConv,
)
from workbench.compiler.kernels.cpu.dots import BYTE_PAIRS
from workbench.compiler.kernels.cpu.integer_winograd import exact_transforms
from workbench.compiler.kernels.cpu.strassen import Halves
from workbench.compiler.kernels.cpu.winograd import Pair, estimated_cycles
from workbench.compiler.options import Options
from workbench.compiler.sites import describe_shapes
from workbench.compiler.targets.cpu import Cpu


def _name(pair: Pair | None) -> str:
    return f"winograd {pair[0].outputs}x{pair[1].outputs}" if pair else DIRECT


def winograd(graph: Graph, options: Options) -> None:
    """Picks Winograd's algorithm for each convolution where the cost model finds it cheaper."""
    cpu = Cpu.of(options.target)

    def as_winograd(node: Node) -> Node | None:
        if not isinstance(node, Conv | IntegerConv) or node.groups > 1:
            return None
        if node.window.stride != (1, 1) or node.window.dilation != (1, 1):
            return None
        (data, weights), (batch, filters, *sides) = node.inputs, node.shape
        if weights.value is None:  # they are transformed at compile time
            return None
        sizes = node.window.size, (batch, *sides), data.shape[1], filters
        if len(cycles := estimated_cycles(*sizes, cpu)) == 1 or node.window.size == (1, 1):
            return None
        shapes = describe_shapes([data.shape, weights.shape], node.shape)
        if isinstance(node, IntegerConv):
            return in_integers(node, cycles, shapes)
        # An output that sees only padding, or an infinite weight, would be spoilt in a way that no guard can see.
        window = node.window
        if (np.maximum(window.before, window.after) >= window.size).any() or not np.isfinite(weights.value).all():
            return None
        offers = {_name(pair): pair for pair in sorted(cycles, key=cycles.__getitem__)}
        generic = Cpu(cpu.lanes, cpu.registers, cpu.threads, cpu.multiplies_by_lane)
        without_caches = estimated_cycles(*sizes, generic, with_caches=False)
        synonyms = {"ignoring caches": _name(min(without_caches, key=without_caches.__getitem__))}
        transforms = options.choices.choose("winograd", shapes, offers, node.layers, synonyms)
        return transforms and WinogradConv(node.inputs, node.shape, node.dtype, node.window, transforms)

    def in_integers(node: IntegerConv, cycles: dict[Pair | None, float], shapes: str) -> Node | None:
        """Offers Winograd only without VNNI or sdot, whose byte products are twice as fast as 16-bit ones."""
        (data, weights), lanes = node.inputs, cpu.lanes
        if cpu.integer_products != BYTE_PAIRS.name or data.shape[1] < 2 * lanes or node.shape[1] < lanes:
            return None
        ranked = sorted(cycles, key=cycles.__getitem__)
        whole = {pair: pair and exact_transforms(pair, np.asarray(weights.value)) for pair in ranked}
        offers = {_name(pair): found for pair, found in whole.items() if found or not pair}
        chosen = options.choices.choose("winograd", f"int8 {shapes}", offers, node.layers)
        return chosen and IntegerWinogradConv(node.inputs, node.shape, node.dtype, node.window, chosen, zero=node.zero)

    if options.precision == FLOAT32:  # its transforms would lose too many of float16's digits
        graph.rewrite(as_winograd)


# It saves an eighth of the products, and pays for each element of the data and the result. With few rows, it waits
# for its weights, which are 1.75 times as large. So the default needs these many rows, and this much for
# depth * columns / (depth + columns). A search tries half of each.
MIN_ROWS, MIN_SIZE = 96, 200


def strassen(graph: Graph, options: Options) -> None:
    """Picks Strassen's algorithm for large dense layers and pointwise convolutions."""
    cpu = Cpu.of(options.target)

    def as_strassen(node: Node) -> Node | None:
        new: Node
        if isinstance(node, MatMul) and len(node.inputs[1].shape) == 2:
            depth, columns = node.inputs[1].shape
            new = StrassenMatMul(node.inputs, node.shape, node.dtype)
        elif isinstance(node, Conv) and node.groups == 1 and node.window.size == (1, 1):
            columns, depth = node.inputs[1].shape[:2]
            new = StrassenConv(node.inputs, node.shape, node.dtype, node.window, 1)
        else:
            return None
        rows, weights = node.size // columns, node.inputs[1].value
        promise = min(rows / MIN_ROWS, depth * columns / (depth + columns) / MIN_SIZE)
        if promise < 0.5 or depth % (2 * cpu.lanes) or columns % (2 * cpu.lanes):
            return None
        if weights is None:  # they are added up at compile time
            return None
        matrix = weights if isinstance(node, MatMul) else weights[:, :, 0, 0].T
        if not Halves.of(rows, depth, columns, cpu).are_alike(matrix):
            return None
        offers = {"strassen": new, DIRECT: None} if promise >= 1 else {DIRECT: None, "strassen": new}
        return options.choices.choose("strassen", f"{rows}x{columns}x{depth}", offers, node.layers)

    if options.precision == FLOAT32:
        graph.rewrite(as_strassen)
