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


def is_output(sch: s_tir.Schedule, nest: Nest) -> bool:
    return any(map(nest.node.body.buffer.same_as, sch.mod["main"].params))


def rows_axis(nest: Nest) -> int | None:
    """The axis along which a reduction reads the same vectors again, as a matrix product does along its rows."""
    if not nest.reduced or len(nest.spatial) < 2:
        return None
    *others, last = nest.spatial
    varying = [load for load in nest.loads if nest.stride(load, last) != 0]
    sharing = [axis for axis in others if varying and all(nest.stride(load, axis) == 0 for load in varying)]
    is_product = len(varying) < len(nest.loads)
    return max(reversed(sharing), key=lambda axis: nest.sizes[axis]) if sharing and is_product else None


def packable(nest: Nest) -> list[Any]:
    rows, last = rows_axis(nest), nest.spatial[-1]
    if rows is None or nest.sizes[rows] < MIN_REUSE:
        return []
    once = [load for load in nest.loads if sum(load.source.same_as(each.source) for each in nest.loads) == 1]
    plain = [load for load in once if all(isinstance(index, tvm.ir.Var) for index in load.indices)]
    return [load for load in plain if nest.stride(load, last) != 0]


def runs_across(nest: Nest, cpu: Cpu) -> bool:
    """Whether a reduction's vectors should lie along its output, and not along its sum."""
    if not nest.spatial:
        return False
    strided = [load for load in nest.loads if nest.stride(load, nest.spatial[-1]) is None]
    if all(any(map(load.same_as, packable(nest))) for load in strided):
        return nest.sizes[nest.spatial[-1]] >= cpu.lanes // 2 or summed_lanes(nest, cpu) is None
    return summed_lanes(nest, cpu) is None


def summed_lanes(nest: Nest, cpu: Cpu) -> list[int] | None:
    """How many partial sums the innermost reduction could keep in vectors."""
    if not nest.reduced or any(nest.stride(load, nest.reduced[-1]) is None for load in nest.loads):
        return None
    depth = nest.sizes[nest.reduced[-1]]
    return [size for size in (4, 8, 16, 32, 64) if size <= 4 * cpu.lanes and depth % size == 0] or None
