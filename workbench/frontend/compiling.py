"""The one route from a source to a checked program: the cache, the tuning records, the compiler and the check."""

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import tvm
from tvm import relax

from workbench.common.errors import CheckError, InputError
from workbench.common.mixes import DtypeLike, Mix
from workbench.compiler.backends.base import Backend, backend_for
from workbench.compiler.build import build
from workbench.compiler.cache import cached
from workbench.compiler.network import Network
from workbench.compiler.pass_manager import optional_names
from workbench.compiler.plan import Plan
from workbench.compiler.planning import UserPass, as_user_passes, make_plan, require_precision
from workbench.compiler.records.record_files import RecordSet, choose_records
from workbench.compiler.targets.resolving import TargetLike, resolve_target
from workbench.frontend.models.sources import Source
from workbench.frontend.models.verifying import verify
from workbench.runtime.program import Program
from workbench.runtime.runnable import reason_not_runnable
from workbench.runtime.targets import is_gpu

CHECKS = ("raise", "warn", "off")


@dataclass(frozen=True)
class Settings:
    """How to compile. Most fields are the keywords of `workbench.compile`, validated."""

    target: tvm.target.Target
    dtype: str = "float32"  # for a source with a `mix`, the coarsest of that
    records: RecordSet = field(default_factory=lambda: RecordSet([]))
    check: str = "raise"  # one of CHECKS, or "later" for a program that a race or a profile is about to check
    disabled: tuple[str, ...] = ()
    cache: bool = False
    passes: Sequence[UserPass] = ()
    dump: Path | None = None
    algorithms: Mapping[str, str] = field(default_factory=dict)  # if any, they replace those of the records
    backend: Backend | None = None  # by default, the target's

    @classmethod
    def from_keywords(
        cls,
        target: TargetLike = None,
        threads: int | None = None,
        records: str | Path | None = None,
        *,
        host: TargetLike = None,
        dtype: DtypeLike = "float32",
        any_target: bool = False,
        pretuned: bool = True,
        cache: bool = False,
        check: str = "raise",
        disable: str | Iterable[str] = (),
        passes: UserPass | Iterable[UserPass] = (),
        dump: str | Path | None = None,
    ) -> "Settings":
        """Validate the keywords that `workbench.compile` documents. A bad one raises InputError, which names it."""
        if check not in CHECKS:
            raise InputError(f"check: must be one of {', '.join(CHECKS)}, got {check!r}")
        resolved = resolve_target(target, threads, host)
        disabled = optional_names(disable or (), backend_for(resolved).passes, "disable")
        for each in (mix := Mix.of(dtype)).dtypes:
            require_precision(each, resolved)
        if mix.is_by_layer and is_gpu(resolved):
            raise InputError("dtype: only a CPU takes a precision for each layer")
        chosen = choose_records(records, any_target, resolved if pretuned else None)
        folder = Path(dump).expanduser() if dump else None
        return cls(resolved, mix.coarsest, chosen, check, disabled, cache, as_user_passes(passes), folder)


def compile(source: Source, settings: Settings, plan: Plan | None = None) -> Program:
    """Build the source, and check the program against it. A caller that has `plan_of`'s result can pass it on.

    The program carries its example, so that it is checked again wherever it is timed. That is the only check of a
    program that this machine cannot run.
    """
    if plan:
        settings = replace(settings, algorithms=plan.algorithms)
    program = build_unchecked(source, settings, plan=plan)
    if source.inputs or not program.manifest.inputs:  # or else there is nothing to run it on
        _check(program, source, settings)
    if len(source.signature.names) == len(program.manifest.inputs):  # a decoder's pass has no example to tell them
        program.manifest = program.manifest.model_copy(update={"signature": source.signature})
    return program


def _check(program: Program, source: Source, settings: Settings) -> None:
    is_deferred = settings.check == "later" or (settings.check != "off" and reason_not_runnable(program.target))
    try:
        program.example = source.example(settings.dtype) if is_deferred else source.strict_example(settings.dtype)
        if settings.check != "off" and not is_deferred:
            build_part = functools.partial(build_unchecked, source, replace(settings, dump=None))
            verify(program, source, settings.dtype, build_part)
    except CheckError as error:
        if settings.check != "warn":
            raise
        warnings.warn(str(error), stacklevel=4)


def plan_of(source: Source, settings: Settings, part: Network | None = None) -> Plan:
    """Cut the source, or `part` of its network, into the kernels that `compile` would schedule."""

    def plan_with(algorithms: Mapping[str, str]) -> Plan:
        return make_plan(
            replace(part or source.network, dtypes=source.layer_dtypes()),
            settings.target,
            settings.dtype,
            backend=settings.backend,
            disable=settings.disabled,
            passes=settings.passes,
            dump=settings.dump,
            algorithms=algorithms,
        )

    return plan_with(settings.algorithms) if settings.algorithms else settings.records.plan(settings.target, plan_with)


def build_unchecked(
    source: Source, settings: Settings, part: Network | None = None, plan: Plan | None = None
) -> Program:
    """Build the source, or load it from the cache. The check builds `part`s of it to find the first wrong layer."""
    planned = functools.cache(lambda: plan or plan_of(source, settings, part))

    def make() -> Program:
        program = build(planned(), replace(settings.records, asked_for=False).schedules(planned()))
        return program if part else source.after_build(program)

    # A user's pass has no key, and a dump needs a build.
    is_cached = settings.cache and not (settings.passes or settings.dump)
    program = cached(_cache_key(source, settings, part), make, source.inputs) if is_cached else make()
    is_tuned = any(each.schedule == "tuned" for each in program.manifest.kernels.values())
    if settings.records.asked_for and not (is_tuned or part):
        settings.records.schedules(planned())  # this warns that none apply, and says why
    return program


def _cache_key(source: Source, settings: Settings, part: Network | None) -> list[str | np.ndarray]:
    """Every setting is in the key but `check`, since a program from the cache is checked anew."""
    backend = settings.backend and (type(settings.backend), vars(settings.backend))
    key = vars(settings) | {"target": str(settings.target), "backend": backend, "check": None}
    outputs = part and [each.name for each in relax.analysis.free_vars(part.module["main"].body.body)]
    return [repr((key, outputs, source.ranges, source.mix)), *source.identity(), *source.kernels.identity()]
