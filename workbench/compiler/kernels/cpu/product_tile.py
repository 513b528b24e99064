"""One register tile of a `Gemm`, for the kernels whose loops are written out."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.tiles import Tile
from workbench.compiler.kernels.kernel import divisors
from workbench.compiler.kernels.nests import Body, loop, register_tile, with_buffer


def product_tile(
    gemm: Gemm,
    weights: Any,
    tile: Tile,
    left: Index,
    first: Index,
    data: Callable[[Index, Sequence[Index]], Any],
    finish: Body,
    batch: Index = 0,
) -> Any:
    """From row `left` and vector `first`. `data` takes a row and the depth's indices; `finish` stores each sum."""
    axes, sizes = (
        {"x": tile.rows, "vector": tile.vectors, "lane": gemm.columns.lanes},
        [s for s, _ in gemm.depth] or [1],
    )
    unrolled = divisors(sizes[-1], 4)[-1]

    def body(sums: Any) -> list[Any]:
        def depth(*taps: Index) -> Any:
            if len(taps) < len(sizes):
                count = sizes[len(taps)] // (unrolled if len(taps) == len(sizes) - 1 else 1)
                return loop(f"k{len(taps)}", count, lambda tap: depth(*taps, tap))

            def update(step: Index, x: Index, vector: Index, lane: Index) -> Any:
                at, packed = (*taps[:-1], taps[-1] * unrolled + step), batch * gemm.columns.count + first + vector
                for tap, size in zip(at, sizes, strict=True):
                    packed = packed * size + tap
                term = data(left + x, at) * weights[packed * gemm.columns.lanes + lane]
                return tirx.BufferStore(sums, sums[x, vector, lane] + term, [x, vector, lane])

            return register_tile({"step": unrolled} | axes, update)

        return [
            register_tile(axes, lambda *at: tirx.BufferStore(sums, tirx.const(0, "float32"), list(at))),
            depth(),
            register_tile(axes, lambda x, v, lane: finish(left + x, first + v, lane, sums[x, v, lane])),
        ]

    return with_buffer("sums", tuple(axes.values()), "local", body)
