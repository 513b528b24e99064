"""Sums and maxima along axes, alone or with the work on each row around them: softmax and the normalisations."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.blocks import Stages
from workbench.compiler.kernels.expressions import Computed, evaluate
from workbench.compiler.kernels.forms import ReductionForm
from workbench.compiler.kernels.gpu.elementwise import Map
from workbench.compiler.kernels.gpu.kernel import GpuKernel, power_of_two, powers_of_two, thread_each
from workbench.compiler.kernels.kernel import Sketch, ceil_div, choose, compute_in, divisors
from workbench.compiler.symbolic import usual
from workbench.compiler.targets.gpu import Gpu

Term = Callable[..., Any]
SHORTEST_SHARED = 32  # a shorter reduction is quicker in one thread
STEPS_EACH = 4  # of a team's threads


def _reduced(stages: Stages, name: str, kind: str, axes: dict[str, int], depth: int, term: Term) -> Term:
    """Adds the stage, and returns its value at a position.

    Threads can share only a reduction that TVM knows, and its maximum of floats starts above minus infinity.
    So a maximum is taken of integers that are in the same order.
    """
    if kind == "sum":
        sums = stages.reduce(name, axes, {"step": depth}, term)
        return lambda *at: sums[at]

    def flipped(bits: Any) -> Any:
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    def key(*at: Index) -> Any:
        return flipped(tirx.reinterpret("int32", term(*at)))

    keys = stages.reduce(name, axes, {"step": depth}, key, tirx.max, -(2**31), "int32")
    return lambda *at: tirx.reinterpret("float32", flipped(keys[at]))


@dataclass(frozen=True)
class Reduction(ReductionForm, GpuKernel):
    def workload(self) -> tirx.PrimFunc:
        stages, axes = Stages(self.operands), {"row": self.rows, "column": self.columns}

        def term(row: Index, column: Index, step: Index) -> Any:
            return evaluate(self.source, stages.buffers, (row, step, column), (self.rows, self.depth, self.columns))

        sums = _reduced(stages, "sums", self.kind, axes, self.depth, term)
        extents = self.rows, self.columns
        stages.store("result", axes, lambda *at: self.store.statement(stages.buffers, at, extents, sums(*at)))
        return stages.function()

    def sketches(self, gpu: Gpu) -> Sequence[Sketch]:
        if power_of_two(self.depth + 1) <= SHORTEST_SHARED:
            return [self._thread_each]
        is_busy = usual(self.columns) >= 32 and usual(self.rows * self.columns) >= 512 * gpu.processors
        return [self._thread_each, self._team_each] if is_busy else [self._team_each, self._thread_each]

    def _thread_each(self, sch: s_tir.Schedule, gpu: Gpu) -> None:
        thread = thread_each(sch, sch.get_loops(sch.get_sblock("result")), self.rows * self.columns, gpu)
        *_, step = compute_in(sch, sums := sch.get_sblock("sums"), thread, "local")
        sch.decompose_reduction(sums, step)

    def _team_each(self, sch: s_tir.Schedule, gpu: Gpu) -> None:
        """Neighbouring threads read neighbouring columns or, where there is only one, neighbouring steps."""
        width = max(divisors(self.columns, 32))
        across, down = ("threadIdx.x", "threadIdx.y") if width > 1 else ("threadIdx.y", "threadIdx.x")
        row, column = sch.get_loops(sch.get_sblock("result"))
        block, column = sch.split(column, [None, width])
        sch.bind(block := sch.fuse(row, block), "blockIdx.x")
        sch.bind(column, across)
        *_, column, step = compute_in(sch, sch.get_sblock("sums"), block, "shared")
        sch.bind(column, across)
        sch.bind(sch.split(step, [None, _team(sch, self.depth, min(gpu.threads, 256) // width)])[1], down)


def _team(sch: s_tir.Schedule, depth: int, most: int) -> Any:
    sizes = powers_of_two(most // 8, min(most, power_of_two(depth)))
    return choose(sch, sizes, max(min(power_of_two(ceil_div(usual(depth), STEPS_EACH)), sizes[-1]), sizes[0]))


@dataclass(frozen=True)
class Rows(GpuKernel):
    """Reductions along rows and the formulas between them, in one launch with a block for each row.

    A part reads an earlier one's result only at its own position. The last part has an element for each step.
    """

    # Of each part's inputs: a number among this kernel's operands, or else, counting on, an earlier part's result.
    numbers: tuple[tuple[int, ...], ...]
    parts: tuple[Reduction | Map, ...]
    rows: int
    depth: int

    family = "normalisation"

    @property
    def signature(self) -> str:
        return f"{self.rows}x{self.depth}"

    def workload(self) -> tirx.PrimFunc:
        stages, reduced, extents = Stages(self.operands), dict[int, Any](), (self.rows, self.depth)

        def buffers(number: int, row: Index, step: Index) -> list[Any]:
            """An earlier part's result is not stored, but computed again where it is read."""
            earlier = (Computed(functools.partial(value, each, row, step)) for each in range(number))
            every = [*stages.buffers, *earlier]
            return [*(every[each] for each in self.numbers[number]), stages.buffers[-1]]

        def value(number: int, row: Index, step: Index, _address: Index) -> Any:
            part, total = self.parts[number], reduced[number](row) if number in reduced else None
            rank = 1 if part.result_size == self.rows else 2
            return evaluate(part.store.formula, buffers(number, row, step), (row, step)[:rank], extents[:rank], total)

        for number, part in enumerate(self.parts):
            if isinstance(part, Reduction):

                def term(*at: Index, number: int = number, part: Reduction = part) -> Any:
                    return evaluate(part.source, buffers(number, *at), at, extents)

                reduced[number] = _reduced(stages, f"sums{number}", part.kind, {"row": self.rows}, self.depth, term)
        last, axes = len(self.parts) - 1, {"row": self.rows, "step": self.depth}
        stages.store("result", axes, lambda *at: self.parts[last].store.statement(buffers(last, *at), at, extents))
        return stages.function()

    def schedule(self, sch: s_tir.Schedule, gpu: Gpu) -> None:
        row, step = sch.get_loops(sch.get_sblock("result"))
        sch.bind(row, "blockIdx.x")
        steps, team = [step], _team(sch, self.depth, min(gpu.threads, 256))
        for number in reversed([number for number, part in enumerate(self.parts) if isinstance(part, Reduction)]):
            steps.append(compute_in(sch, sch.get_sblock(f"sums{number}"), row, "shared")[-1])
        for step in steps:
            sch.bind(sch.split(step, [None, team])[1], "threadIdx.x")
