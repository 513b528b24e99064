"""From a source to a checked program: the cache, the records and the check, around the compiler."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import tvm

from workbench.common.precisions import PRECISIONS
from workbench.compiler.build import build
from workbench.compiler.cache import cached
from workbench.compiler.network import Network
from workbench.compiler.planning import make_plan
from workbench.compiler.user_passes import UserPass
from workbench.errors import CheckError
from workbench.models.rounding import allowances
from workbench.models.sources import Source
from workbench.models.verifying import output_names, verify
from workbench.runtime.example import Example
from workbench.runtime.program import Program
from workbench.search.record_files import RecordSet
from workbench.targets import reason_not_runnable


@dataclass(frozen=True)
class Settings:
    """As `workbench.compile` takes them, but validated."""

    target: tvm.target.Target
    dtype: str
    records: RecordSet
    check: str
    disabled: tuple[str, ...]
    cache: bool = False
    passes: Sequence[UserPass] = ()
    dump: Path | None = None
    algorithms: Mapping[str, str] = field(default_factory=dict)  # if any, they replace those of the records


def checked_program(source: Source, settings: Settings) -> Program:
    program = _program(source, settings)
    try:
        make = None if settings.check == "off" else functools.partial(_program, source, replace(settings, dump=None))
        _attach_example(program, source, settings.dtype, make)
    except CheckError as error:
        if settings.check == "raise":
            raise
        warnings.warn(str(error), stacklevel=3)
    return program


def _program(source: Source, settings: Settings, part: Network | None = None) -> Program:
    """Of the source, or of a beginning of it."""

    def make() -> Program:
        options = {"disable": settings.disabled, "passes": settings.passes, "dump": settings.dump}
        planning = functools.partial(make_plan, part or source.network, settings.target, settings.dtype, **options)  # type: ignore[arg-type]
        plan = settings.records.plan(settings.target, lambda own: planning(algorithms=settings.algorithms or own))
        return build(plan, settings.records.schedules(plan))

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
