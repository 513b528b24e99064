"""Joins a convolution, the window over its result and a pointwise convolution after that into one kernel."""

import math

from workbench.common.precisions import BFLOAT16
from workbench.compiler.choices import APART
from workbench.compiler.kernels.access import coalesce, extent, regroup
from workbench.compiler.kernels.cpu.chain import Chain
from workbench.compiler.kernels.cpu.dots import GroupDot
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.tiles import Tile, best_tile
from workbench.compiler.kernels.cpu.window import Window
from workbench.compiler.kernels.expressions import accesses
from workbench.compiler.kernels.kernel import ceil_div
from workbench.compiler.layout.steps import Joiner, Step, Steps, joined
from workbench.compiler.options import Options
from workbench.compiler.symbolic import is_fixed, least, usual
from workbench.compiler.targets.cpu import Cpu

MIN_WIDTH = 7  # a tile lies in one row
MAX_WINDOW = 7
FLOATS = "float32", BFLOAT16
# A convolution that sums this many products for each lane hides its result's traffic, and is faster in its own tiles.
DEEP_PATCH = 16
TILE_CYCLES = 16  # to start a tile's sums and to store them


def run(steps: Steps, options: Options) -> None:
    if options.precision.is_half:
        return
    cpu, successors = Cpu.of(options.target), _successors(steps)
    heads = [each for each in steps.calls if each in successors and _is_head(each, successors[each])]
    for head in heads:
        parts = [head, window := successors[head]]
        if (tail := successors.get(window)) and tail not in heads and _is_tail(window, tail):
            parts.append(tail)
        shapes = " -> ".join([parts[0].shapes, *(part.shapes.partition(" -> ")[2] for part in parts[1:])])
        layers = [layer for part in parts for layer in part.layers[:1]]  # not their epilogues, which blocks often share
        offers = _offers(parts, cpu)
        if offers and (chain := options.choices.choose("chains", shapes, offers, layers)):
            count, step = chain
            steps.replace(parts[:count], step)


def _successors(steps: Steps) -> dict[Step, Step]:
    """Maps each call to the next one, if that alone reads its whole result, and reads it as its data."""
    joiner, found, whole = Joiner(steps), {}, set()
    for step in steps.calls:
        if not isinstance(kernel := step.kernel, Gemm | Window) or kernel.operands[0].dtype not in FLOATS:
            continue
        if isinstance(kernel, Gemm) and isinstance(kernel.dot, GroupDot):
            continue
        data, result = step.inputs[0].storage, step.outputs[0].storage
        is_private = data in whole and len(joiner.writers[data]) == len(joiner.readers[data]) == 1
        if is_private and all(each.operand for each in accesses(kernel.store.formula)):
            found[joiner.writers[data][0]] = step
        if kernel.store.fills(result.size):
            whole.add(result)
    return found


def _is_head(step: Step, next_step: Step) -> bool:
    head, window = step.kernel, next_step.kernel
    if not (isinstance(head, Gemm) and isinstance(window, Window) and not head.batch and is_fixed(*head.sizes[2:])):
        return False
    image, channels = window.image, window.channels
    return (
        head.columns == channels
        and coalesce(zip(image.shape, image.strides, strict=True)) == ((extent(head.rows), channels.size),)
        and regroup(head.rows, image.shape) is not None
        and least(window.output[2]) >= MIN_WIDTH
        and max(window.size) <= MAX_WINDOW
    )


def _is_tail(step: Step, next_step: Step) -> bool:
    window, tail = step.kernel, next_step.kernel
    if not (isinstance(window, Window) and isinstance(tail, Gemm) and not tail.batch and is_fixed(*tail.sizes[2:])):
        return False
    channels, terms = window.channels.size, tail.dot.terms
    return (tail.rows, tail.depth) == (((math.prod(window.output), channels),), ((ceil_div(channels, terms), terms),))


def _offers(parts: list[Step], cpu: Cpu) -> dict[str, tuple[int, Step] | None]:
    """Returns the possible chains by name, best first, each with the number of parts that it joins."""
    head, window = parts[0].kernel, parts[1].kernel
    assert isinstance(head, Gemm) and isinstance(window, Window)
    wide_bytes = 4 * usual(head.operands[-1].size)
    weight_bytes = [usual(part.kernel.operands[1].bytes) for part in parts[::2]]
    # A chain does not fetch its weights ahead, and reads them for each row.
    if wide_bytes < cpu.l1_bytes or weight_bytes[0] > cpu.l2_bytes // 2:
        return {}
    counts = [3, 2] if len(parts) == 3 and weight_bytes[1] <= cpu.l2_bytes // 4 else [2]
    tiles = [_tile(width, window, cpu) for width in range(1, min(window.channels.count, 4) + 1)]
    pixels, vectors = usual(window.image.shape[2]), window.channels.count

    def cycles(tile: Tile) -> float:
        count = ceil_div(pixels, tile.rows) * ceil_div(vectors, tile.vectors)
        return tile.cost(pixels, vectors, cpu) * extent(head.depth) + count * TILE_CYCLES

    tiles.sort(key=cycles)
    chains = {
        f"{'all three' if count == 3 else 'first two'}, {tile.vectors} vectors": (
            count,
            _joined(parts[:count], tile, cpu),
        )
        for tile in tiles
        for count in counts
    }
    if len(head.depth) > 1 and extent(head.depth) >= DEEP_PATCH * cpu.lanes:
        return {APART: None} | chains
    best = next(iter(chains))
    return {best: chains[best], APART: None} | chains


def _tile(width: int, window: Window, cpu: Cpu) -> Tile:
    pixels = window.image.shape[2]
    most = 3 * cpu.registers // 4 // (width + cpu.multiplies_by_lane)
    tiles = [Tile(rows, width) for rows in range(1, min(most, least(pixels), 14) + 1)]
    return min(tiles, key=lambda tile: tile.cost(usual(pixels), width, cpu))


def _joined(parts: list[Step], tile: Tile, cpu: Cpu) -> Step:
    head, window, tail = (*(part.kernel for part in parts), None)[:3]
    assert isinstance(head, Gemm) and isinstance(window, Window) and isinstance(tail, Gemm | None)
    batch, height, pixels = window.output
    tail_tile = best_tile(least(pixels), tail.columns.count, cpu) if tail else None
    bands = min(cpu.threads // math.gcd(cpu.threads, batch if is_fixed(batch) else 1), usual(height))
    sizes = tile, tail_tile, bands, cpu.threads > 1
    return joined(parts, lambda operands, numbers: Chain(operands, head, window, tail, numbers, *sizes))
