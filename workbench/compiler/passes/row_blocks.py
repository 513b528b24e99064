"""Joins a reduction along rows with the kernels around it that also work on each row by itself."""

import functools
from collections.abc import Mapping, Sequence

from workbench.common.precisions import BFLOAT16
from workbench.compiler.choices import APART
from workbench.compiler.graph.nodes import BYTES
from workbench.compiler.kernels.access import Access, coalesce, extent, regroup
from workbench.compiler.kernels.cpu.elementwise import Map
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.kernel import PARALLEL_WORK
from workbench.compiler.kernels.cpu.reduction import Reduction
from workbench.compiler.kernels.cpu.row_blocks import RowBlocks, RowKernel, panel_vectors
from workbench.compiler.kernels.cpu.tiles import best_tile
from workbench.compiler.kernels.expressions import gathers
from workbench.compiler.kernels.forms import reads_of
from workbench.compiler.layout.steps import Joiner, Step, Steps, joined, outer_shapes
from workbench.compiler.layout.views import Storage
from workbench.compiler.options import Options
from workbench.compiler.symbolic import is_fixed, least, magnitude, most, usual
from workbench.compiler.targets.cpu import Cpu

BLOCK = 8  # rows whose reductions overlap in time
MANY_ROWS = 840  # stands for rows that vary. Every height of tile divides it


def run(steps: Steps, options: Options) -> None:
    if options.precision.is_half:
        return
    cpu, joiner = Cpu.of(options.target), Joiner(steps)
    counts = {each.rows for step in steps.calls if isinstance(each := step.kernel, Reduction) and each.columns == 1}
    taken: set[Step] = set()

    def joining(last: Step, rows: int) -> tuple[list[Step], Mapping[str, Step | None]]:
        parts = joiner.ending_at(last, functools.partial(_joins, rows=rows, cpu=cpu), first=Gemm)
        offers = _offers(parts, rows, cpu) if len(parts) > 1 else {}
        return parts if offers else [], offers

    for last in (each for each in steps.calls[::-1] if each not in taken):
        fitting = (rows for rows in sorted(counts, key=magnitude, reverse=True) if _is_by_row(last, rows, cpu))
        parts, offers = max((joining(last, rows) for rows in fitting), key=lambda each: len(each[0]), default=([], {}))
        if offers:
            taken.update(parts)
            layers = [layer for part in parts for layer in part.layers[:1]]
            if together := options.choices.choose("row_blocks", outer_shapes(parts), offers, layers):
                steps.replace(parts, together)


def _is_by_row(step: Step, rows: int, cpu: Cpu) -> bool:
    kernel = step.kernel
    if isinstance(kernel, Reduction):
        # A long row is summed in stages, each of which has several sums for the row.
        is_staged = is_fixed(kernel.rows, kernel.depth, rows) and kernel.rows % rows == 0
        fits = kernel.columns == 1 and (is_staged or (kernel.rows == rows and most(kernel.depth) >= cpu.lanes))
    elif isinstance(kernel, Gemm):  # a dense layer has its own ways, and its weights would be read for each block
        fits = kernel.kind == "batch_matmul" and extent(kernel.batch) * extent(kernel.rows) == rows
        fits = fits and len(kernel.depth) == 1 and kernel.accumulator == "float32"
    elif isinstance(kernel, Map) and len(kernel.parts) == 1 and kernel.result_size % rows == 0:
        columns, width = kernel.layout(*kernel.parts[0])[1].size, kernel.result_size // rows
        fits = columns % width == 0 or (is_fixed(columns, width) and width % columns == 0)
    else:
        return False
    return fits and not gathers(kernel.store.formula) and step.outputs[0].storage.dtype in ("float32", BFLOAT16, *BYTES)


def _joins(step: Step, group: Sequence[Step], rows: int, cpu: Cpu) -> bool:
    kernel, result = step.kernel, step.outputs[0].storage
    if not (isinstance(kernel, RowKernel) and _is_by_row(step, rows, cpu) and kernel.store.fills(result.size)):
        return False
    return result.dtype in ("float32", BFLOAT16) and all(_reads_own_row(each, result, rows) for each in group)


def _reads_own_row(step: Step, storage: Storage, rows: int) -> bool:
    kernel, width, reads = step.kernel, storage.size // rows, reads_of(step.kernel)
    if isinstance(kernel, Gemm):
        if step.inputs[1].storage is storage:
            return False
        dims = coalesce([*kernel.batch, *kernel.rows, *kernel.depth])
        reads.append((Access(0, dims, kernel.start), extent(dims)))
    for access, size in reads:
        if step.inputs[access.operand].storage is storage:
            if (groups := regroup(access.dims, (rows, size // rows))) is None:
                return False
            reaches = [((n - 1) * stride, least(stride) >= 0) for n, stride in groups[1]]
            first, last = (access.start + sum(n for n, rises in reaches if rises == up) for up in (False, True))
            if groups[0] != coalesce([(rows, width)]) or least(first) < 0 or most(last - width) >= 0:
                return False
    return True


def _offers(parts: Sequence[Step], rows: int, cpu: Cpu) -> Mapping[str, Step | None]:
    kernels = [part.kernel for part in parts if isinstance(part.kernel, RowKernel)]
    reductions = [each for each in kernels if isinstance(each, Reduction)]
    depths = [each.depth * (each.rows // rows) for each in reductions if most(each.depth) >= cpu.lanes]
    products = [each for each in kernels if isinstance(each, Gemm)]
    batches = {extent(each.batch) for each in products} or {1}
    if not depths or len(batches) > 1 or all(each.rows != rows for each in reductions):
        return {}
    count, longest = batches.pop(), max(max(map(usual, depths)), 1)
    many = rows // count if is_fixed(rows // count) else min(most(rows // count), MANY_ROWS)  # in each batch
    all_rows = many * usual(count)
    is_large = all_rows * longest * len(parts) > 2 * PARALLEL_WORK
    if is_large and all_rows < 2 * cpu.threads:  # apart, the threads can share a row
        return {}
    block = max(min(BLOCK, cpu.l1_bytes // 4 // longest, all_rows // cpu.threads), 1)
    if products:
        block = best_tile(many, panel_vectors(products[0]), cpu).rows

    def together(block: int) -> Step:
        form = count, rows // count, block, cpu, is_large and cpu.threads > 1
        return joined(parts, lambda operands, numbers: RowBlocks(operands, tuple(kernels), numbers, *form))

    sizes = [min(size, many) for size in ([block, 2 * block] if products else [block])]
    first, *others = ((f"{size} rows together", together(size)) for size in sizes)
    return dict([first, (APART, None), *others])
