"""One register tile of a `Gemm`, for the kernels whose loops are written out."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.tiles import Tile
from workbench.compiler.kernels.kernel import divisors
from workbench.compiler.kernels.nests import Body, loop, register_tile, tiles, with_buffer

Data = Callable[[Index, Sequence[Index]], Any]  # from a row and the depth's indices to an element


def product_tiles(gemm: Gemm, weights: Any, tile: Tile, rows: int, data: Data, finish: Body, batch: Index = 0) -> Any:
    """Returns the loops over all the tiles of this many rows, one panel of weights at a time."""

    def panel(first: Index) -> Any:
        return tiles(
            "tile", rows, tile.rows, lambda left: product_tile(gemm, weights, tile, left, first, data, finish, batch)
        )

    return tiles("panel", gemm.columns.count, tile.vectors, panel)


def product_tile(
    gemm: Gemm, weights: Any, tile: Tile, left: Index, first: Index, data: Data, finish: Body, batch: Index = 0
) -> Any:
    """Returns the loops of the tile that starts at row `left` and vector `first`. `finish` stores each sum."""
    axes = {"x": tile.rows, "vector": tile.vectors, "lane": gemm.columns.lanes}
    sizes = [size for size, _ in gemm.depth] or [1]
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
