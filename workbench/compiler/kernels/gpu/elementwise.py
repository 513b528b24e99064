"""Element-wise formulas and copies: a thread for each vector."""

from dataclasses import dataclass

from tvm import s_tir

from workbench.compiler.kernels.blocks import Stages
from workbench.compiler.kernels.expressions import Store
from workbench.compiler.kernels.forms import MapForm
from workbench.compiler.kernels.gpu.kernel import GpuKernel, thread_each
from workbench.compiler.targets.gpu import Gpu


@dataclass(frozen=True)
class Map(MapForm, GpuKernel):
    """Each part takes a launch of its own."""

    def add_part(self, stages: Stages, name: str, store: Store, size: int) -> None:
        lanes = self.lanes(store, size)
        axes = {"vector": size // lanes, "lane": lanes}
        stages.store(name, axes, lambda *at: store.statement(stages.buffers, at, list(axes.values())))

    def schedule(self, sch: s_tir.Schedule, gpu: Gpu) -> None:
        for number, (store, size) in enumerate(self.parts):
            vector, lane = sch.get_loops(sch.get_sblock(f"part{number}"))
            thread_each(sch, [vector], size // self.lanes(store, size), gpu)
            sch.vectorize(lane)
