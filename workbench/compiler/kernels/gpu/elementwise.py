"""Element-wise formulas and copies: a thread for each vector."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.blocks import Stages
from workbench.compiler.kernels.expressions import Apply, Store
from workbench.compiler.kernels.gpu.kernel import GpuKernel, Sketch, thread_each
from workbench.compiler.targets.gpu import Gpu


@dataclass(frozen=True)
class Map(GpuKernel):
    """Fills one or more parts of the output, with a launch for each."""

    parts: tuple[tuple[Store, int], ...]  # each with its number of elements

    @property
    def family(self) -> str:
        return "elementwise" if any(isinstance(store.formula, Apply) for store, _ in self.parts) else "copy"

    @property
    def signature(self) -> str:
        return str(sum(size for _, size in self.parts))

    def workload(self) -> tirx.PrimFunc:
        stages = Stages(self.operands)

        def statement(store: Store, extents: Sequence[int], *at: Index) -> Any:
            return store.statement(stages.buffers, at, extents)

        for number, (store, size) in enumerate(self.parts):
            lanes = self.lanes(store, size)
            axes = {"vector": size // lanes, "lane": lanes}
            stages.store(f"part{number}", axes, functools.partial(statement, store, list(axes.values())))
        return stages.function()

    def sketches(self, gpu: Gpu) -> Sequence[Sketch]:
        return [self._schedule]

    def _schedule(self, sch: s_tir.Schedule, gpu: Gpu) -> None:
        for number, (store, size) in enumerate(self.parts):
            vector, lane = sch.get_loops(sch.get_sblock(f"part{number}"))
            thread_each(sch, [vector], size // self.lanes(store, size), gpu)
            sch.vectorize(lane)
