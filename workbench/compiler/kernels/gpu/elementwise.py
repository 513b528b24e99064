"""Element-wise formulas and copies: a thread for each vector."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.blocks import Stages
from workbench.compiler.kernels.expressions import Store
from workbench.compiler.kernels.forms import MapForm
from workbench.compiler.kernels.gpu.kernel import GpuKernel, thread_each
from workbench.compiler.targets.gpu import Gpu


@dataclass(frozen=True)
class Map(MapForm, GpuKernel):
    """Each part takes a launch of its own."""

    def workload(self) -> tirx.PrimFunc:
        stages = Stages(self.operands)

        def statement(store: Store, extents: Sequence[int], *at: Index) -> Any:
            return store.statement(stages.buffers, at, extents)

        for number, (store, size) in enumerate(self.parts):
            lanes = self.lanes(store, size)
            axes = {"vector": size // lanes, "lane": lanes}
            stages.store(f"part{number}", axes, functools.partial(statement, store, list(axes.values())))
        return stages.function()

    def schedule(self, sch: s_tir.Schedule, gpu: Gpu) -> None:
        for number, (store, size) in enumerate(self.parts):
            vector, lane = sch.get_loops(sch.get_sblock(f"part{number}"))
            thread_each(sch, [vector], size // self.lanes(store, size), gpu)
            sch.vectorize(lane)
