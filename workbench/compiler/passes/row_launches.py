"""On a GPU, joins reductions along rows and the formulas around them into one launch."""

import functools
from collections.abc import Sequence

from workbench.compiler.kernels.access import Access, coalesce
from workbench.compiler.kernels.expressions import accesses, gathers
from workbench.compiler.kernels.gpu.elementwise import Map
from workbench.compiler.kernels.gpu.reduction import Reduction, Rows, result_size, store_of
from workbench.compiler.layout.groups import Groups
from workbench.compiler.layout.steps import Step, Steps, joined
from workbench.compiler.layout.views import Storage
from workbench.compiler.options import Options

SHORTEST_ROW = 16  # a block for each shorter one would leave most of its threads idle
MAX_FORMULAS = 3  # each is written out again wherever it is read


def run(steps: Steps, _: Options) -> None:
    groups, calls = Groups(steps), dict(enumerate(steps.calls))
    shapes = {(each.rows, each.depth) for step in steps.calls if isinstance(each := step.kernel, Reduction)}
    for last, step in reversed(list(calls.items())):
        for rows, depth in sorted(shapes):
            ends = isinstance(step.kernel, Map) and _is_by_row(step, rows, depth) and result_size(step.kernel) > rows
            if depth < SHORTEST_ROW or calls.get(last) is not step or not ends:
                continue
            group = groups.ending_at(last, functools.partial(_joins, rows=rows, depth=depth))
            parts = [steps.calls[number] for number in group]
            kernels = tuple(part.kernel for part in parts if isinstance(part.kernel, Reduction | Map))
            if any(isinstance(each, Reduction) for each in kernels):
                calls[last] = joined(parts, functools.partial(Rows, parts=kernels, rows=rows, depth=depth))
                for number in group[:-1]:
                    del calls[number]
    steps.calls[:] = calls.values()


def _is_by_row(step: Step, rows: int, depth: int) -> bool:
    kernel = step.kernel
    if isinstance(kernel, Reduction):
        return (kernel.rows, kernel.depth, kernel.columns) == (rows, depth, 1)
    is_whole = isinstance(kernel, Map) and len(kernel.parts) == 1 and result_size(kernel) in (rows, rows * depth)
    return is_whole and not gathers(store_of(kernel).formula)  # type: ignore[arg-type]


def _joins(step: Step, group: Sequence[Step], rows: int, depth: int) -> bool:
    kernel, result = step.kernel, step.outputs[0].storage
    if not (
        isinstance(kernel, Reduction | Map) and _is_by_row(step, rows, depth) and result.size == result_size(kernel)
    ):
        return False
    fills = store_of(kernel).target == Access(-1, coalesce([(result.size, 1)]))
    has_room = sum(isinstance(each.kernel, Map) for each in (step, *group)) <= MAX_FORMULAS
    return fills and has_room and all(_reads_in_place(each, result, rows, depth) for each in group)


def _reads_in_place(step: Step, storage: Storage, rows: int, depth: int) -> bool:
    """Whether it reads an earlier result only at its own row and step."""
    kernel = step.kernel
    assert isinstance(kernel, Reduction | Map)
    reads = [(each, result_size(kernel)) for each in accesses(store_of(kernel).formula)]
    reads += [(each, rows * depth) for each in accesses(kernel.source)] if isinstance(kernel, Reduction) else []
    return all(
        size >= storage.size
        and (access.start, access.dims) == (0, coalesce([(storage.size, 1), (size // storage.size, 0)]))
        for access, size in reads
        if step.inputs[access.operand].storage is storage
    )
