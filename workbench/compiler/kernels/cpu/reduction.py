"""Sums and maxima along axes: the passes of softmax and normalisation, and global pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.blocks import Stages, Vectors
from workbench.compiler.kernels.cpu.kernel import PARALLEL_WORK, CpuKernel, compute_locally
from workbench.compiler.kernels.expressions import evaluate
from workbench.compiler.kernels.forms import REDUCERS, ReductionForm
from workbench.compiler.kernels.kernel import as_register_tile, choose, divisors
from workbench.compiler.symbolic import is_fixed, most
from workbench.compiler.targets.cpu import Cpu

WAYS = 4  # sums at once, which hide the latency of each


@dataclass(frozen=True)
class Reduction(ReductionForm, CpuKernel):
    """Vectors run along the columns. With a single column they run along the depth, and their lanes are added last."""

    lanes: int
    is_product: bool = False

    @property
    def flops(self) -> int:
        return 2 * self.result_size * self.depth * self.is_product

    @property
    def _depth_lanes(self) -> int:
        """One long row has no others beside it to hide the latency of each step, so it takes several vectors."""
        return min(self.depth, self.lanes) if is_fixed(self.depth) else self.lanes * (WAYS if self.rows == 1 else 1)

    @property
    def _has_rest(self) -> bool:
        """Whether the terms after the last whole vector need a loop, because their number varies."""
        return self.columns == 1 and not is_fixed(self.depth % self._depth_lanes)

    def workload(self) -> tirx.PrimFunc:
        stages, columns = Stages(self.operands), Vectors(self.columns, self.lanes)
        combine, identity = REDUCERS[self.kind]
        is_across = columns.size != 1
        lanes = columns.lanes if is_across else self._depth_lanes
        steps = self.depth if is_across else self.depth // lanes

        def source(row: Index, step: Index, column: Index) -> Any:
            return evaluate(self.source, stages.buffers, (row, step, column), (self.rows, self.depth, columns.size))

        def term(row: Index, vector: Index, lane: Index, step: Index) -> Any:
            if is_across:
                return columns.value_or(lane, source(row, step, columns.element(vector, lane)), identity)
            return source(row, step * lanes + lane, 0)

        def tree(values: Sequence[Any]) -> Any:
            half = len(values) // 2
            return combine(tree(values[:half]), tree(values[half:])) if half else values[0]

        def left_over(row: Index, step: Index) -> Any:
            return source(row, step + steps * lanes, 0)

        def tail(row: Index) -> list[Any]:
            return [rest[row]] if self._has_rest else [left_over(row, step) for step in range(self.depth % lanes)]

        def finish(row: Index, vector: Index, lane: Index) -> Any:
            result = sums[row, vector, lane]
            if not is_across:
                result = tree([*(sums[row, vector, each] for each in range(lanes)), *tail(row)])
            at = (row, columns.element(vector, lane))
            return columns.if_present(lane, self.store.statement(stages.buffers, at, (self.rows, columns.size), result))

        axes = {"row": self.rows} | columns.axes
        sums = stages.reduce("sums", axes | {"lane": lanes}, {"step": steps}, term, combine, identity)
        if self._has_rest:
            rest = stages.reduce("rest", {"row": self.rows}, {"step": self.depth % lanes}, left_over, combine, identity)
        stages.store("result", axes, finish)
        return stages.function()

    def schedule(self, sch: s_tir.Schedule, cpu: Cpu) -> None:
        # Several sums at once hide the latency of each.
        heights = divisors(self.rows, 8 if self.columns == 1 else 1)
        widths = divisors(Vectors(self.columns, self.lanes).count, 8)
        row, vector, lane = sch.get_loops(sch.get_sblock("result"))
        row_tile, row = sch.split(row, [None, choose(sch, heights, max(size for size in heights if size <= 4))])
        column_tile, vector = sch.split(vector, [None, choose(sch, widths, widths[-1])])
        sch.reorder(row_tile, column_tile, row, vector)
        as_register_tile(sch, [row, vector, lane])
        *tile, step = compute_locally(sch, "sums", column_tile, 4)
        sch.reorder(step, *tile)
        as_register_tile(sch, tile)
        steps = {"sums": step}
        if self._has_rest:
            steps["rest"] = compute_locally(sch, "rest", column_tile, 1)[0]
        if cpu.threads > 1 and most(self.result_size * self.depth) > PARALLEL_WORK:
            sch.parallel(sch.fuse(row_tile, column_tile))
        for name, loop in steps.items():
            sch.decompose_reduction(sch.get_sblock(name), loop)
