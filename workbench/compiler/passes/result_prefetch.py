"""While a tile adds up its products, fetches what its epilogue will read and write: a row at each of the first steps.

A tile's rows are short runs, far apart, which the hardware does not foresee.
"""

import tvm
from tvm import tirx

from workbench.compiler.kernels.cpu.tiles import PREFETCH_RESULT
from workbench.compiler.passes.loops import at_first_iteration, mapping, path_to
from workbench.compiler.passes.tile_loops import INTO_L2, TileLoop, fetch, found_in, substituted, walking


def _with_prefetch(loop: tirx.For, function: tirx.PrimFunc) -> tirx.For:
    if not int(loop.annotations.get(PREFETCH_RESULT, 0)):
        return loop
    tiles = TileLoop(loop, function)
    path = path_to(loop.body, lambda each: isinstance(each, tirx.BufferStore) and each.buffer.scope() == "global")
    loops = [each for each in path or [] if isinstance(each, tirx.For)]
    if not path or len(loops) < 2 or len(tiles.serial) < 2 or loops[-1].kind != tirx.ForKind.VECTORIZED:
        return loop
    store, (row, *vectors, lane), step = path[-1], loops, tiles.count(tiles.serial[1:])[0]
    loads = [(each.source, each.indices[0]) for each in found_in(store.value, tvm.ir.TensorLoad)]
    fetches = {}
    for buffer, address in [(store.buffer, store.indices[0]), *loads]:
        # A gather's address would be read, and an edge tile may not read it.
        if buffer.scope() == "global" and walking([row], address) and not found_in(address, tvm.ir.TensorLoad):
            at = substituted(at_first_iteration(address, [lane]), {row.loop_var: step})
            fetches[buffer.name] = fetch(buffer, at, INTO_L2, walking(vectors, address))
    guarded = [tirx.IfThenElse(step < row.extent, each, None) for each in fetches.values()]
    return tiles.with_first(tiles.serial[-1], guarded) if guarded else loop


run = mapping(tirx.For, _with_prefetch)
