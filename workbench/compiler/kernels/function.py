"""Any TensorIR function as a kernel."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from workbench.compiler.ir import constant_size, nodes_of
from workbench.compiler.kernels.blocks import Operand
from workbench.compiler.kernels.kernel import Kernel

# On a user's kernel inside a network. It is scheduled already.
OWN_FLOPS = "workbench.own_flops"


@dataclass(frozen=True)
class FunctionKernel(Kernel):
    """A TensorIR function. It is left unscheduled unless a subclass schedules it, and TVM's rules search it."""

    name: str
    identity: int  # the function's structural hash
    function: tirx.PrimFunc = field(compare=False)
    filler_flops: int = field(default=0, compare=False, kw_only=True)  # spent on zeros that only fill a layout up

    has_rule = False
    stock_space = True

    @classmethod
    def of(cls, name: str, function: tirx.PrimFunc, buffers: Iterable[tuple[Sequence[int], str]] = ()) -> Self:
        """`buffers` gives each operand's shape and type, where the function's own shapes have variables."""
        function = function.with_attr("global_symbol", "main")
        buffers = buffers or signature(filter(tirx.is_buffer_var, function.params))
        operands = tuple(Operand(math.prod(shape), dtype) for shape, dtype in buffers)
        return cls(operands, name, tvm_ffi.structural_hash(function), function)

    @property
    def is_own(self) -> bool:
        return OWN_FLOPS in self.function.attrs

    @property
    def family(self) -> str:
        return self.name

    @property
    def signature(self) -> str:
        return str(self.operands[-1].size if self.operands else 0)

    @property
    def flops(self) -> int:
        if self.is_own:
            return int(self.function.attrs[OWN_FLOPS])
        return self.executed_flops - self.filler_flops

    @property
    def executed_flops(self) -> int:
        if self.is_own:
            return self.flops
        return sum(map(_multiply_add_flops, nodes_of(s_tir.SBlock, self.function.body)))

    def workload(self) -> tirx.PrimFunc:
        return self.function

    def default(self, target: tvm.target.Target) -> s_tir.Schedule:
        return self.unscheduled()


def _multiply_add_flops(block: s_tir.SBlock) -> int:
    update = block.body.value if isinstance(block.body, tirx.BufferStore) else None
    sums = any(axis.iter_type == tirx.IterVar.CommReduce for axis in block.iter_vars)
    if sums and isinstance(update, tirx.Add) and isinstance(update.b, tirx.Mul):
        return 2 * math.prod(constant_size(axis.dom.extent) or 0 for axis in block.iter_vars)
    return 0


def has_blocks(function: tirx.PrimFunc) -> bool:
    """Returns False for plain loops or a call into TVM's runtime, which cannot be scheduled."""
    return isinstance(function.body, s_tir.SBlockRealize) and function.body.block.name_hint == "root"


def signature(buffers: Iterable[Any]) -> list[tuple[tuple[int, ...], str]]:
    return [(tuple(constant_size(size) or 0 for size in each.shape), str(each.dtype)) for each in buffers]
