"""A user's function with its first schedule and its search space, in the form that the tuner takes."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import s_tir, tirx

from workbench.common.errors import InputError, first_line
from workbench.compiler.ir import nodes_of
from workbench.compiler.kernels.cpu.automatic import stages
from workbench.compiler.kernels.cpu.fallback import Fallback
from workbench.compiler.kernels.cpu.kernel import PIPELINE
from workbench.compiler.kernels.function import FunctionKernel, has_blocks, signature
from workbench.compiler.kernels.gpu.dlight import DlightKernel
from workbench.compiler.kernels.texture.lowering import TEXTURE_PIPELINE
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.compiler.spaces.tasks import Task
from workbench.compiler.targets.cpu import Cpu
from workbench.lab.own_kernels.definition import count_operations
from workbench.runtime.example import Example
from workbench.runtime.targets import is_gpu, is_hexagon

ScheduleFunction = Callable[[s_tir.Schedule], Any]


@dataclass(frozen=True)
class UserKernel(FunctionKernel):
    start: s_tir.Schedule = field(compare=False)
    target: tvm.target.Target = field(compare=False)
    is_automatic: bool  # whether the workbench chose the schedule
    checked_on: Example = field(compare=False)
    tuned: s_tir.Schedule | None = field(default=None, compare=False)  # it then takes the place of `start`
    pipeline: str = field(kw_only=True)  # type: ignore[misc]
    stock_space = False

    @functools.cached_property
    def has_rule(self) -> bool:  # type: ignore[override]
        """Whether the schedule has decisions. One without may be far too slow to time beside every trial."""
        return DecisionSpace([self.start]).size > 1

    @property
    def is_own(self) -> bool:
        return True

    @property
    def flops(self) -> int:
        return count_operations(self.function.body)

    def default(self, target: tvm.target.Target) -> s_tir.Schedule:
        return self.tuned or self.start

    def example(self) -> Example:
        return self.checked_on

    def design_spaces(self, target: tvm.target.Target) -> list[s_tir.Schedule]:
        stock = self._stock.design_spaces if self._stock else []
        return [self.start, *stock] if self.has_rule else stock

    def postprocs(self, target: tvm.target.Target) -> list[Any]:
        steps = self._stock.context(None, seed=1).space_generator.postprocs if self._stock else []
        return [each.clone() for each in steps]

    @functools.cached_property
    def _stock(self) -> Task | None:
        """The task for TVM's own rules, or None if the user's schedule has decisions to search."""
        if self.has_rule and not self.is_automatic:
            return None
        if not _takes_rules(self.function, self.target):
            raise InputError(
                "there is nothing to search: the schedule has no `sample_*` call, and TVM's rules take only "
                "unscheduled blocks, for a CPU or a GPU"
            )
        return Task(self.name, FunctionKernel.of(self.name, self.function), self.target)


def applied(schedule: ScheduleFunction, function: tirx.PrimFunc) -> s_tir.Schedule:
    """Apply a user's schedule to a function."""
    sch = s_tir.Schedule(tvm.IRModule({"main": function}), seed=1)
    try:
        returned = schedule(sch)
    except Exception as error:  # a user's function may raise anything
        lines = str(error).partition("Error message:")  # TVM prints the whole function before its reason
        reason = first_line(lines[2] or error)
        raise InputError(f"schedule: {type(error).__name__}: {reason}") from error
    sch = returned if isinstance(returned, s_tir.Schedule) else sch
    if (after := signature(sch.mod["main"].params)) != (before := signature(function.params)):
        raise InputError(
            f"schedule: it changes the parameters from {before} to {after}. Define the function in that layout, "
            "or transform a copy that `cache_read` makes"
        )
    return sch


def chosen(function: tirx.PrimFunc, target: tvm.target.Target) -> s_tir.Schedule:
    """Choose a schedule for a function that was given none. On Hexagon, LLVM vectorises what it can."""
    plain = FunctionKernel.of("main", function)
    if not _takes_rules(function, target):
        return plain.unscheduled()
    if is_gpu(target):
        return DlightKernel.of("main", function).default(target)
    with contextlib.suppress(s_tir.ScheduleError, ValueError):
        sch = plain.unscheduled()
        stages.schedule(sch, Cpu.of(target))
        return sch
    return Fallback.of("main", function).default(target)


def _takes_rules(function: tirx.PrimFunc, target: tvm.target.Target) -> bool:
    """Whether rules can schedule the function. They need unscheduled blocks, and a CPU or a GPU."""
    is_serial = all(loop.kind == tirx.ForKind.SERIAL for loop in nodes_of(tirx.For, function.body))
    return is_serial and has_blocks(function) and not is_hexagon(target)


def pipeline_for(function: tirx.PrimFunc, target: tvm.target.Target) -> str:
    if not is_gpu(target):
        return PIPELINE
    return TEXTURE_PIPELINE if any("texture" in buffer.scope() for buffer in function.params) else "default"
