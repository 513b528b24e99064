"""Tells NVIDIA's assembler how many registers a thread may have. Left to itself, it spills some to fit more blocks."""

import math

from tvm import tirx

from workbench.compiler.kernels.function import constant_size, nodes_of
from workbench.compiler.passes.loops import mapping

RESIDENT_THREADS = 512  # on a multiprocessor, which leaves each 128 registers
WARP = 32


def _bounded(loop: tirx.For, function: tirx.PrimFunc) -> tirx.For:
    thread = loop.thread_binding
    if thread is None or thread.thread_tag != "blockIdx.x" or function.attrs["target"].kind.name != "cuda":
        return loop
    bound = [each for each in nodes_of(tirx.For, loop.body) if each.thread_binding is not None]
    sizes = {each.thread_binding.thread_tag: constant_size(each.extent) or 1 for each in bound}
    threads = math.prod(size for axis, size in sizes.items() if axis.startswith("threadIdx"))
    blocks = tirx.IntImm("int32", max(RESIDENT_THREADS // max(threads, WARP), 1))
    body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", blocks, loop.body)
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, thread, loop.annotations)


run = mapping(tirx.For, _bounded)
