"""From a source to a checked program: the cache, the records and the check, around the compiler."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import tvm

from workbench.common.errors import CheckError
from workbench.common.precisions import PRECISIONS
from workbench.compiler.backends.base import Backend
from workbench.compiler.build import build
from workbench.compiler.cache import cached
from workbench.compiler.network import Network
from workbench.compiler.plan import Plan
from workbench.compiler.planning import make_plan
from workbench.compiler.records.record_files import RecordSet
from workbench.compiler.user_passes import UserPass
from workbench.frontend.models.rounding import allowances
from workbench.frontend.models.sources import Source
from workbench.frontend.models.verifying import output_names, verify
from workbench.runtime.example import Example
from workbench.runtime.program import Program
from workbench.runtime.runnable import reason_not_runnable


@dataclass(frozen=True)
class Settings:
    """How to compile. Most are the keywords of `workbench.compile`, validated."""

    target: tvm.target.Target
    dtype: str = "float32"
    records: RecordSet = field(default_factory=lambda: RecordSet([]))
    check: str = "raise"
    disabled: tuple[str, ...] = ()
    cache: bool = False
    passes: Sequence[UserPass] = ()
    dump: Path | None = None
    algorithms: Mapping[str, str] = field(default_factory=dict)  # if any, they replace those of the records
    backend: Backend | None = None  # by default, the target's


def compile(source: Source, settings: Settings, plan: Plan | None = None) -> Program:
    """Build the source, and check the program against it. A caller that has `plan_of`'s result can pass it on."""
    program = _program(source, settings, plan=plan)
    try:
        make = None if settings.check == "off" else functools.partial(_program, source, replace(settings, dump=None))
        _attach_example(program, source, settings.dtype, make)
    except CheckError as error:
        if settings.check == "raise":
            raise
        warnings.warn(str(error), stacklevel=3)
    return program


def plan_of(source: Source, settings: Settings, part: Network | None = None) -> Plan:
    """The kernels that `compile` would schedule, for the source or for a beginning of it."""

    def planning(recorded: Mapping[str, str]) -> Plan:
        return make_plan(
            part or source.network,
            settings.target,
            settings.dtype,
            backend=settings.backend,
            disable=settings.disabled,
            passes=settings.passes,
            dump=settings.dump,
            algorithms=settings.algorithms or recorded,
        )

    return settings.records.plan(settings.target, planning)


def _program(source: Source, settings: Settings, part: Network | None = None, plan: Plan | None = None) -> Program:
    def make() -> Program:
        planned = plan or plan_of(source, settings, part)
        return build(planned, settings.records.schedules(planned))

    if not settings.cache:
        return make()
    identity = [
        str(settings.target),
        settings.dtype,
        repr(settings.records),
        repr(settings.disabled),
        repr(part and output_names(part)),
    ]
    return cached([*identity, *source.identity(), *source.kernels.identity()], make, source.inputs)


def _attach_example(program: Program, source: Source, dtype: str, make: Callable[[Network], Program] | None) -> None:
    """With `make`, which builds other programs to find a wrong layer, it also checks the program."""
    if program.manifest.inputs and not source.inputs:
        return
    expected, tolerance = source.run(source.inputs), PRECISIONS[dtype].tolerance
    program.example = Example(source.inputs, expected, tolerance, is_quantised=source.is_quantised)
    if make and reason_not_runnable(program.target):  # a cross build is checked where it is profiled
        program.example = replace(program.example, allowances=allowances(source, source.inputs, dtype))
    elif make:
        verify(program, source, dtype, make)
