"""Splits a strided convolution into one for each phase of its stride, so that Winograd's algorithm applies."""

import itertools
from collections.abc import Iterator, Sequence

from workbench.common.precisions import FLOAT32
from workbench.compiler.choices import DIRECT
from workbench.compiler.graph.graph import node_pass
from workbench.compiler.graph.nodes import Conv, Node, WindowShape, describe_shapes
from workbench.compiler.graph.primitives import apply, sliced
from workbench.compiler.kernels.cpu.winograd import Pair, estimated_cycles
from workbench.compiler.options import Options
from workbench.compiler.symbolic import is_fixed
from workbench.compiler.targets.balance import memory_cycles
from workbench.compiler.targets.cpu import Cpu

SUM_CYCLES = 0.3  # for each value of a phase's result, which is written and read again
MOST_SHARE = 0.75  # of the direct cycles. It is low because the model omits the cost of each kernel and guard


@node_pass
def run(node: Node, options: Options) -> Node | None:
    """Returns the sum of the phases, if the cost model finds that cheaper."""
    if type(node) is not Conv or len(node.shape) != 4 or node.groups > 1 or "winograd" in options.disabled:
        return None
    (data, weights), window, cpu = node.inputs, node.window, Cpu.of(options.target)
    if weights.value is None or not is_fixed(*data.shape) or options.precision_of(node) != FLOAT32:
        return None
    has_phases = window.dilation == (1, 1) and max(window.stride) > 1 and data.shape[1] >= cpu.lanes
    if not has_phases or not all(step < size <= side - step for step, size, side in _axes(node)):
        return None

    def cycles(size: Sequence[int]) -> dict[Pair | None, float]:
        pixels = node.shape[0], *node.shape[2:]
        return estimated_cycles(size, pixels, data.shape[1], node.shape[1], cpu, memory_cycles(options.target))

    parts = list(_phases(node))
    apart = sum(min(cycles(each.window.size).values()) + SUM_CYCLES * node.size for each in parts)
    total: Node = parts[0]
    for part in parts[1:]:
        total = apply("add", total, part)
    offers = {"phases": total, DIRECT: None}
    if apart > MOST_SHARE * cycles(window.size)[None]:
        offers = dict(reversed(offers.items()))
    shapes = describe_shapes([data.shape, weights.shape], node.shape)
    return options.choices.choose("phases", shapes, offers, node.layers)


def _axes(node: Conv) -> Iterator[tuple[int, int, int]]:
    return zip(node.window.stride, node.window.size, node.inputs[0].shape[2:], strict=True)


def _phases(node: Conv) -> Iterator[Conv]:
    """Each takes the taps that lie a stride apart, and the pixels that those taps read."""
    for firsts in itertools.product(*map(range, node.window.stride)):
        (data, weights), before, after = node.inputs, [], []
        for axis, (first, (step, size, side)) in enumerate(zip(firsts, _axes(node), strict=True), start=2):
            shift, start = divmod(first - node.window.before[axis - 2], step)
            taps = len(range(first, size, step))
            needed = node.shape[axis] + taps - 1 + shift
            count = min(needed, len(range(start, side, step)))
            data, weights = sliced(data, axis, start, count, step), sliced(weights, axis, first, taps, step)
            before.append(-shift)
            after.append(needed - count)
        window = WindowShape(weights.shape[2:], (1, 1), (1, 1), tuple(before), tuple(after))
        yield Conv([data, weights], node.shape, node.dtype, window, 1)
