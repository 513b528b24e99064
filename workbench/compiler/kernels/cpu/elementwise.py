"""Element-wise formulas and copies: activations, layout changes, padding and concatenation."""

from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.blocks import Stages, Vectors
from workbench.compiler.kernels.cpu.kernel import PARALLEL_WORK, CpuKernel, as_register_tile
from workbench.compiler.kernels.expressions import Apply, Store
from workbench.compiler.kernels.kernel import choose, divisors
from workbench.compiler.targets.cpu import Cpu

COPY = "copy"


@dataclass(frozen=True)
class Part:
    rows: int
    columns: Vectors
    store: Store


@dataclass(frozen=True)
class Map(CpuKernel):
    """Fills one or more parts of the output."""

    parts: tuple[Part, ...]

    @property
    def family(self) -> str:
        return "elementwise" if any(isinstance(part.store.formula, Apply) for part in self.parts) else COPY

    @property
    def signature(self) -> str:
        return str(sum(part.rows * part.columns.size for part in self.parts))

    def workload(self) -> tirx.PrimFunc:
        stages = Stages(self.operands)
        for number, part in enumerate(self.parts):

            def statement(row: Index, vector: Index, lane: Index, part: Part = part) -> Any:
                at = (row, part.columns.element(vector, lane))
                return part.store.statement(stages.buffers, at, (part.rows, part.columns.size))

            axes = {"row": part.rows, "vector": part.columns.count, "lane": part.columns.lanes}
            stages.store(f"part{number}", axes, statement)
        return stages.function()

    def schedule(self, sch: s_tir.Schedule, cpu: Cpu) -> None:
        for number, part in enumerate(self.parts):
            row, vector, lane = sch.get_loops(sch.get_sblock(f"part{number}"))
            step, unrolled = sch.split(vector, [None, choose(sch, divisors(part.columns.count, 4), 1)])
            as_register_tile(sch, [unrolled, lane])
            if cpu.threads > 1 and part.rows * part.columns.size > PARALLEL_WORK:
                sch.parallel(row if part.rows >= 4 * cpu.threads else sch.fuse(row, step))
