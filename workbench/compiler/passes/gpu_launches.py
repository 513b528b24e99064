"""Shapes a GPU's kernel launches: it splits deep products, joins the work on rows, and limits registers."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from workbench.compiler.ir import constant_size, mapping, nodes_of, with_body
from workbench.compiler.kernels.access import coalesce
from workbench.compiler.kernels.expressions import gathers
from workbench.compiler.kernels.forms import reads_of
from workbench.compiler.kernels.gpu.elementwise import Map
from workbench.compiler.kernels.gpu.gemm import Gemm
from workbench.compiler.kernels.gpu.reduction import Reduction, Rows
from workbench.compiler.layout.steps import Joiner, Step, Steps, joined
from workbench.compiler.layout.views import Storage
from workbench.compiler.options import Options
from workbench.compiler.symbolic import magnitude, most
from workbench.compiler.targets.gpu import Gpu

MOST_OFFERED = 3
SHORTEST_ROW = 16  # a block for each shorter one would leave most of its threads idle
MAX_FORMULAS = 3  # each is written out again wherever it is read
RESIDENT_THREADS = 512  # on a multiprocessor, which leaves each 128 registers
WARP = 32


def split_depth(steps: Steps, options: Options) -> None:
    """Shares a product's depth among blocks, where its rows and columns alone would leave multiprocessors idle."""
    gpu = Gpu.of(options.target)
    for number, step in enumerate(steps.calls):
        if isinstance(kernel := step.kernel, Gemm) and len(counts := kernel.product.ranked_parts(gpu)) > 1:
            offers = {f"{count} parts" if count > 1 else "1 part": count for count in (*counts[:MOST_OFFERED], 1)}
            parts = options.choices.choose("split_depth", kernel.signature, offers, step.layers[:1])
            steps.calls[number] = replace(step, kernel=replace(kernel, parts=parts))


def join_rows(steps: Steps, _: Options) -> None:
    """Joins reductions along rows and the formulas around them into one launch."""
    joiner = Joiner(steps)
    shapes = {(each.rows, each.depth) for step in steps.calls if isinstance(each := step.kernel, Reduction)}
    for last in steps.calls[::-1]:
        for rows, depth in sorted(shapes, key=lambda shape: [*map(magnitude, shape)]):
            ends = isinstance(last.kernel, Map) and _is_by_row(last, rows, depth) and last.kernel.result_size != rows
            if most(depth) < SHORTEST_ROW or not ends or last not in steps.calls:
                continue
            parts = joiner.ending_at(last, functools.partial(_joins, rows=rows, depth=depth))
            kernels = tuple(part.kernel for part in parts if isinstance(part.kernel, Reduction | Map))
            if any(isinstance(each, Reduction) for each in kernels):
                steps.replace(parts, joined(parts, functools.partial(Rows, parts=kernels, rows=rows, depth=depth)))


def _is_by_row(step: Step, rows: int, depth: int) -> bool:
    kernel = step.kernel
    if isinstance(kernel, Reduction):
        return (kernel.rows, kernel.depth, kernel.columns) == (rows, depth, 1)
    if not isinstance(kernel, Map) or len(kernel.parts) != 1:
        return False
    return kernel.result_size in (rows, rows * depth) and not gathers(kernel.store.formula)


def _joins(step: Step, group: Sequence[Step], rows: int, depth: int) -> bool:
    kernel, result = step.kernel, step.outputs[0].storage
    if not (isinstance(kernel, Reduction | Map) and _is_by_row(step, rows, depth) and kernel.store.fills(result.size)):
        return False
    has_room = sum(isinstance(each.kernel, Map) for each in (step, *group)) <= MAX_FORMULAS
    return has_room and all(_reads_in_place(each, result) for each in group)


def _reads_in_place(step: Step, storage: Storage) -> bool:
    """Returns whether a call reads an earlier result only at its own row and step."""
    return all(
        size % storage.size == 0
        and (access.start, access.dims) == (0, coalesce([(storage.size, 1), (size // storage.size, 0)]))
        for access, size in reads_of(step.kernel)
        if step.inputs[access.operand].storage is storage
    )


def _bounded(loop: tirx.For, function: tirx.PrimFunc) -> tirx.For:
    """Tells NVIDIA's assembler how many registers a thread may have, or it would spill some to fit more blocks."""
    thread = loop.thread_binding
    if thread is None or thread.thread_tag != "blockIdx.x" or function.attrs["target"].kind.name != "cuda":
        return loop
    bound = [each for each in nodes_of(tirx.For, loop.body) if each.thread_binding is not None]
    sizes = {each.thread_binding.thread_tag: constant_size(each.extent) or 1 for each in bound}
    threads = math.prod(size for axis, size in sizes.items() if axis.startswith("threadIdx"))
    blocks = tirx.IntImm("int32", max(RESIDENT_THREADS // max(threads, WARP), 1))
    return with_body(loop, tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", blocks, loop.body))


launch_bounds = mapping(tirx.For, _bounded)
