"""How the blocks of a function read memory."""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx

from workbench.compiler.ir import nodes_of, substituted
from workbench.compiler.targets.cpu import Cpu

MIN_REUSE = 16  # rows that must share an operand, for a packed copy of it to pay


@dataclass(frozen=True)
class Nest:
    """A block that is one store, under one plain loop for each of its axes."""

    block: Any
    node: s_tir.SBlock

    @property
    def sizes(self) -> list[int]:
        return [int(axis.dom.extent) for axis in self.node.iter_vars]

    @property
    def loads(self) -> list[Any]:
        found = nodes_of(tvm.ir.TensorLoad, self.node.body.value)
        return [load for load in found if not load.source.same_as(self.node.body.buffer)]

    def axes(self, kind: int) -> list[int]:
        return [number for number, axis in enumerate(self.node.iter_vars) if axis.iter_type == kind]

    @property
    def spatial(self) -> list[int]:
        """The spatial axes that are longer than one, with the output's contiguous axis last."""
        found = [axis for axis in self.axes(tirx.IterVar.DataPar) if self.sizes[axis] > 1]
        return sorted(found, key=lambda axis: self.stride(self.node.body, axis) == 1)

    @property
    def reduced(self) -> list[int]:
        return self.axes(tirx.IterVar.CommReduce)

    def stride(self, access: Any, axis: int) -> int | None:
        """Returns an access's stride along an axis if it is 0 or 1, and None if it is larger or uneven."""
        variable = self.node.iter_vars[axis].var
        moving = [any(map(variable.same_as, nodes_of(tvm.ir.Var, index))) for index in access.indices]
        if not any(moving):
            return 0
        last = access.indices[-1]
        following = substituted(last, {variable: variable + 1})
        return 1 if not any(moving[:-1]) and tvm.sym.Analyzer().can_prove_equal(following - last, 1) else None

    def loops(self, sch: s_tir.Schedule) -> list[Any]:
        return list(sch.get_loops(self.block))[-len(self.sizes) :] if self.sizes else []

    def is_output(self, sch: s_tir.Schedule) -> bool:
        return any(map(self.node.body.buffer.same_as, sch.mod["main"].params))

    def rows_axis(self) -> int | None:
        """The axis along which a reduction reads the same vectors again, as a matrix product does along its rows."""
        if not self.reduced or len(self.spatial) < 2:
            return None
        *others, last = self.spatial
        varying = [load for load in self.loads if self.stride(load, last) != 0]
        sharing = [axis for axis in others if varying and all(self.stride(load, axis) == 0 for load in varying)]
        is_product = len(varying) < len(self.loads)
        return max(reversed(sharing), key=lambda axis: self.sizes[axis]) if sharing and is_product else None

    def packable(self) -> list[Any]:
        """The loads that enough rows share for a packed copy to pay."""
        rows, last = self.rows_axis(), self.spatial[-1]
        if rows is None or self.sizes[rows] < MIN_REUSE:
            return []
        once = [load for load in self.loads if sum(load.source.same_as(each.source) for each in self.loads) == 1]
        plain = [load for load in once if all(isinstance(index, tvm.ir.Var) for index in load.indices)]
        return [load for load in plain if self.stride(load, last) != 0]

    def runs_across(self, cpu: Cpu) -> bool:
        """Whether a reduction's vectors should lie along its output, and not along its sum."""
        if not self.spatial:
            return False
        strided = [load for load in self.loads if self.stride(load, self.spatial[-1]) is None]
        if all(any(map(load.same_as, self.packable())) for load in strided):
            return self.sizes[self.spatial[-1]] >= cpu.lanes // 2 or self.summed_lanes(cpu) is None
        return self.summed_lanes(cpu) is None

    def summed_lanes(self, cpu: Cpu) -> list[int] | None:
        """How many partial sums the innermost reduction could keep in vectors."""
        if not self.reduced or any(self.stride(load, self.reduced[-1]) is None for load in self.loads):
            return None
        depth = self.sizes[self.reduced[-1]]
        return [size for size in (4, 8, 16, 32, 64) if size <= 4 * cpu.lanes and depth % size == 0] or None


def nest_of(sch: s_tir.Schedule, block: Any) -> Nest:
    return Nest(block, sch.get(block))


def nests_in(sch: s_tir.Schedule) -> list[Nest]:
    nests = [nest_of(sch, block) for block in sch.get_child_blocks(sch.get_sblock("root"))]
    for nest in nests:
        extents = [int(sch.get(loop).extent) for loop in sch.get_loops(nest.block)]
        known = len(nest.axes(tirx.IterVar.DataPar)) + len(nest.reduced) == len(nest.sizes)
        if not (isinstance(nest.node.body, tirx.BufferStore) and known and extents == nest.sizes):
            raise ValueError(f"block {nest.node.name_hint} is no plain nest of loops")
    return nests
