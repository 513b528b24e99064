"""Picks Winograd's algorithm for each convolution where the cost model finds it cheaper."""

import numpy as np

from workbench.common.precisions import FLOAT32
from workbench.compiler.choices import DIRECT
from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.nodes import Conv, IntegerConv, IntegerWinogradConv, Node, WinogradConv
from workbench.compiler.kernels.cpu.dots import BYTE_PAIRS
from workbench.compiler.kernels.cpu.integer_winograd import exact_transforms
from workbench.compiler.kernels.cpu.winograd import Pair, estimated_cycles
from workbench.compiler.options import Options
from workbench.compiler.sites import describe_shapes
from workbench.compiler.targets.cpu import Cpu


def _name(pair: Pair | None) -> str:
    return f"winograd {pair[0].outputs}x{pair[1].outputs}" if pair else DIRECT


def run(graph: Graph, options: Options) -> None:
    cpu = Cpu.of(options.target)

    def as_winograd(node: Node) -> Node | None:
        if (
            not isinstance(node, Conv | IntegerConv)
            or node.groups > 1
            or not node.window.stride == node.window.dilation == (1, 1)
        ):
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
        """Only without VNNI or sdot, whose direct products of bytes are twice as fast as those of 16 bits."""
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
