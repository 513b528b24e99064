"""Picks Winograd's or Strassen's algorithm for the layers where it saves time."""

import math
from typing import Any

import numpy as np

from workbench.common.precisions import BFLOAT16, FLOAT32
from workbench.compiler.choices import DIRECT
from workbench.compiler.graph import nodes
from workbench.compiler.graph.graph import node_pass
from workbench.compiler.graph.nodes import Conv, IntegerConv, MatMul, Node, describe_shapes
from workbench.compiler.kernels.cpu.dots import BYTE_PAIRS, BYTES, SHORTS, dots_for
from workbench.compiler.kernels.cpu.integer_winograd import exact_transforms
from workbench.compiler.kernels.cpu.strassen import MIN_ROWS, Halves, share_of_direct
from workbench.compiler.kernels.cpu.winograd import Pair, estimated_cycles
from workbench.compiler.options import Options
from workbench.compiler.passes.bfloat16 import dot_of
from workbench.compiler.symbolic import is_fixed, most, usual
from workbench.compiler.targets.balance import USUAL_CYCLES, memory_cycles
from workbench.compiler.targets.cpu import Cpu

BFLOAT16_PRODUCTS = 4  # the largest transform, along one axis, that is computed in bfloat16
EXACT_BONUS = 0.8  # float32 tiles are far more exact, so they win unless they are clearly slower
VNNI_WINOGRAD = "vnni_winograd"  # a kind of choice of its own, which earlier records do not have
GROWTHS = 1, 2, 4  # of the axes that vary, until a call has four times the example's pixels


def _name(pair: Pair | None, in_pairs: bool = False) -> str:
    name = f"winograd {pair[0].outputs}x{pair[1].outputs}" if pair else DIRECT
    return f"{name} in {BFLOAT16}" if in_pairs else name


def _cycles(window: Any, pixels: tuple[int, ...], *others: Any, **options: Any) -> dict[Any, float]:
    """Where the pixels vary, one algorithm serves all calls. A larger call then counts as much as the example."""
    calls = [tuple(usual(size, growth) for size in pixels) for growth in GROWTHS]
    larger = next((each for each in calls if math.prod(each) >= GROWTHS[-1] * math.prod(calls[0])), calls[-1])
    first, second = (estimated_cycles(window, each, *others, **options) for each in (calls[0], larger))
    scale = math.prod(calls[0]) / max(math.prod(larger), 1)
    return {pair: (cost + second[pair] * scale) / 2 for pair, cost in first.items() if pair in second}


@node_pass
def winograd(node: Node, options: Options) -> Node | None:
    """Picks Winograd's algorithm where the cost model finds it cheaper. In float16 it would lose too many digits."""
    if options.precision.is_half or not isinstance(node, Conv | IntegerConv) or node.groups > 1 or len(node.shape) > 4:
        return None
    (data, weights), (batch, filters, *sides), window = node.inputs, node.shape, node.window
    # The weights are transformed at compile time.
    if weights.value is None or window.stride != (1, 1) or window.dilation != (1, 1) or window.size == (1, 1):
        return None
    cpu, sizes = Cpu.of(options.target), (window.size, (batch, *sides), data.shape[1], filters)
    if data.shape[1] < cpu.lanes or len(cycles := _cycles(*sizes, cpu, memory_cycles(options.target))) == 1:
        return None
    shapes = describe_shapes([data.shape, weights.shape], node.shape)
    if isinstance(node, IntegerConv):
        return _in_whole_numbers(node, sizes, shapes, options)
    # An output that sees only padding, or an infinite weight, would be spoilt in a way that no guard can see.
    if (np.maximum(window.before, window.after) >= window.size).any() or not np.isfinite(weights.value).all():
        return None
    generic = Cpu(cpu.lanes, cpu.registers, cpu.threads, cpu.multiplies_by_lane)
    without_caches = _cycles(*sizes, generic, USUAL_CYCLES, with_caches=False)
    synonyms = {"ignoring caches": _name(min(without_caches, key=without_caches.__getitem__))}
    dot = dot_of(node, options)
    costs = {(pair, False): cost * (EXACT_BONUS if dot else 1) for pair, cost in cycles.items()}
    if dot:
        # Only the smallest transforms keep enough of bfloat16's eight bits. The others still run in float32.
        for pair, cost in _cycles(*sizes, cpu, memory_cycles(options.target), step=dot.terms).items():
            if not pair or (max(each.size for each in pair) <= BFLOAT16_PRODUCTS and data.shape[1] % dot.terms == 0):
                costs[pair, bool(pair)] = cost
        shapes = f"{BFLOAT16} {shapes}"
    offers = {_name(*each): each for each in sorted(costs, key=costs.__getitem__)}
    pair, in_pairs = options.choices.choose("winograd", shapes, offers, node.layers, synonyms)
    return pair and nodes.WinogradConv(node.inputs, node.shape, node.dtype, window, pair, in_pairs)


def _in_whole_numbers(node: IntegerConv, sizes: Any, shapes: str, options: Options) -> Node | None:
    """Winograd's algorithm multiplies 16-bit numbers. With VNNI, direct convolution's bytes are twice as fast."""
    cpu, (data, weights) = Cpu.of(options.target), node.inputs
    if not (dots := dots_for(cpu, SHORTS)) or data.shape[1] < 2 * cpu.lanes or node.shape[1] < cpu.lanes:
        return None
    sizes = *sizes, cpu, memory_cycles(options.target)
    cycles, kind = _cycles(*sizes), "winograd"
    if (direct := dots_for(cpu, BYTES)[0]) is not BYTE_PAIRS:
        cycles = _cycles(*sizes, step=dots[0].terms) | {None: _cycles(*sizes, step=direct.terms)[None]}
        kind = VNNI_WINOGRAD
    ranked = sorted(cycles, key=cycles.__getitem__)
    whole = {pair: pair and exact_transforms(pair, np.asarray(weights.value)) for pair in ranked}
    exact = {_name(pair): found for pair, found in whole.items() if found or not pair}
    pair = options.choices.choose(kind, f"int8 {shapes}", exact, node.layers)
    return pair and nodes.IntegerWinogradConv(node.inputs, node.shape, node.dtype, node.window, pair, zero=node.zero)


# It pays for each element of the data and the result, so it needs this much for depth * columns / (depth + columns).
MIN_SIZE = 100
STRASSEN_SHARE = 0.98  # the direct product is more exact and takes less memory, so it wins a near tie
MANY_ROWS = 256  # stand for rows that vary


@node_pass
def strassen(node: Node, options: Options) -> Node | None:
    """Picks Strassen's algorithm for large dense layers and pointwise convolutions."""
    # The weights are added up at compile time.
    if type(node) not in (MatMul, Conv) or (weights := node.inputs[1].value) is None:
        return None
    if options.precision_of(node) != FLOAT32:
        return None
    new: Node
    if isinstance(node, MatMul) and weights.ndim == 2:
        new = nodes.StrassenMatMul(node.inputs, node.shape, node.dtype)
    elif isinstance(node, Conv) and node.groups == 1 and node.window.size == (1, 1):
        new, weights = nodes.StrassenConv(node.inputs, node.shape, node.dtype, node.window, 1), weights[:, :, 0, 0].T
    else:
        return None
    (depth, columns), cpu = weights.shape, Cpu.of(options.target)
    rows = node.size // columns
    is_large = 2 * most(rows) >= MIN_ROWS and depth * columns >= MIN_SIZE * (depth + columns)
    is_aligned = depth % (2 * cpu.lanes) == columns % (2 * cpu.lanes) == 0
    if not (is_large and is_aligned) or not Halves.of(rows, depth, columns, cpu).are_alike(weights):
        return None
    many = rows if is_fixed(rows) else min(most(rows), max(usual(rows), MANY_ROWS))
    pays = share_of_direct(many, columns, depth, cpu, memory_cycles(options.target)) < STRASSEN_SHARE
    pays &= is_fixed(rows) or many >= MIN_ROWS  # with fewer, a kernel whose rows vary multiplies directly
    offers = {"strassen": new, DIRECT: None} if pays else {DIRECT: None, "strassen": new}
    return options.choices.choose("strassen", f"{rows}x{columns}x{depth}", offers, node.layers)
