"""Element-wise formulas and copies: activations, layout changes, padding and concatenation."""

from dataclasses import dataclass
from typing import Any

from tvm import s_tir

from workbench.compiler.kernels.access import Index, regroup
from workbench.compiler.kernels.blocks import Stages, Vectors
from workbench.compiler.kernels.cpu.kernel import PARALLEL_WORK, CpuKernel
from workbench.compiler.kernels.expressions import Store, accesses
from workbench.compiler.kernels.forms import MapForm
from workbench.compiler.kernels.kernel import as_register_tile, choose, divisors
from workbench.compiler.symbolic import magnitude, most, usual
from workbench.compiler.targets.cpu import Cpu


@dataclass(frozen=True)
class Map(MapForm, CpuKernel):
    lanes: int

    def layout(self, store: Store, size: int) -> tuple[int, Vectors]:
        """Returns a part's rows and columns. The columns are the longest run that every access walks evenly."""
        walks = [access.dims for access in (store.target, *accesses(store.formula)) if access.dims]
        columns = min((dims[-1][0] for dims in walks), default=1, key=magnitude)
        if size % columns or any(regroup(dims, (size // columns, columns)) is None for dims in walks):
            columns = 1
        return size // columns, Vectors(columns, self.lanes)

    def add_part(self, stages: Stages, name: str, store: Store, size: int) -> None:
        rows, columns = self.layout(store, size)

        def statement(row: Index, vector: Index, lane: Index) -> Any:
            at = row, columns.element(vector, lane)
            return columns.if_present(lane, store.statement(stages.buffers, at, (rows, columns.size)))

        stages.store(name, {"row": rows} | columns.axes, statement)

    def schedule(self, sch: s_tir.Schedule, cpu: Cpu) -> None:
        for number, (store, size) in enumerate(self.parts):
            rows, columns = self.layout(store, size)
            row, vector, lane = sch.get_loops(sch.get_sblock(f"part{number}"))
            step, unrolled = sch.split(vector, [None, choose(sch, divisors(columns.count, 4), 1)])
            as_register_tile(sch, [unrolled, lane])
            if cpu.threads > 1 and most(size) > PARALLEL_WORK:
                sch.parallel(row if usual(rows) >= 4 * cpu.threads else sch.fuse(row, step))
