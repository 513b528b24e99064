"""`workbench.kernel`."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import filelock
import pandas as pd
from pydantic import Field

from workbench.common import host
from workbench.common.errors import InputError, RunError
from workbench.common.folders import Folder
from workbench.common.progress import progress
from workbench.common.validation import Amount, Count, Whole, validated
from workbench.compiler.targets.resolving import TargetLike
from workbench.lab.devices.options import Devices
from workbench.lab.own_kernels.checked import CheckedKernel
from workbench.lab.own_kernels.placing import find_place, kernel_target
from workbench.lab.own_kernels.roofline import roofline
from workbench.lab.own_kernels.spaces import ScheduleFunction, UserKernel
from workbench.lab.search.history import read_history
from workbench.lab.search.options import SearchOptions, require_read, strategy_name
from workbench.lab.search.own_strategies import own_search
from workbench.lab.search.strategies import Search, built_in
from workbench.lab.timing.requirements import require_clock
from workbench.lab.tuning.journal import COLUMNS, Trial
from workbench.lab.tuning.kernels import open_journal, search_kernels
from workbench.lab.tuning.tuner import Budget
from workbench.reports.runs.record import RECORD


class _Settings(Devices):
    tolerance: Annotated[Amount, Field(lt=1)] | None = None
    timeout: Annotated[Amount, Field(gt=0)] | None = None
    pipeline: Literal["default"] | None = None


class _Tuning(SearchOptions):
    trials: Annotated[Count, Field(le=1_000_000)]
    seed: Annotated[Whole, Field(lt=2**32)]


@dataclass(eq=False, repr=False)
class Kernel(CheckedKernel):
    """A checked kernel. Call it on its inputs, race it, tune it, or give it to `workbench.compile`."""

    trials: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=COLUMNS), init=False)

    def roofline(self) -> pd.DataFrame:
        """One row: its time, GFLOPS and FLOPs per byte, the CPU's ceilings, and its share of them."""
        with progress(f"Timing {self.name} beside the FMA peak"):
            return roofline(self, self.spec)

    def tune(
        self,
        trials: int = 64,
        strategy: Any = "bayesian",
        *,
        out: str | Path | None = None,
        seed: int = 0,
        history: Sequence[str | Path] | str | Path = (),
        **options: Any,
    ) -> "Kernel":
        """Search the schedule's `sample_*` decisions, or TVM's stock rules where it has none.

        Args:
            trials: Schedules to check and time, of which this kernel's is the first. A small space ends sooner.
            strategy: `bayesian`, `evolutionary` or `random`; a `workbench.Strategy`; or a MetaSchedule strategy.
            out: A folder that keeps every trial. The same call again goes on from what it holds.
            history: The `out` folders of other shapes or targets, or notebooks' runs, for `bayesian` to learn from.
            options: Those of the built-in strategies, as in the tuning notebook.

        Returns:
            A kernel with the table `trials`. Its schedule is this one's, unless another beat that on fresh timings.

        Raises:
            InputError: An argument is bad, there is nothing to search, or the device has no clock.
            RunError: No trial was valid, or the device was lost.
        """
        given = validated(_Tuning, {"trials": trials, "seed": seed} | options)
        earlier = read_history([history] if isinstance(history, str | Path) else history)
        search, tasks = _search(strategy, given, [*options, *["history"] * bool(earlier)]), {self.name: self.task}
        require_clock(self.name, self.spec)
        with progress(f"Tuning {self.name}") as step, _folder(out) as folder:

            def report(trial: Trial) -> None:
                step(f"Tuning {self.name}, trial {trial.trial} of {given.trials}")

            _ = self.task.design_spaces  # a kernel without any should leave no files
            journal = open_journal(folder, tasks, f"{self.target} {self.spec.key} {host.machine()['cpu']}")
            budget = Budget(given.trials, {self.name: 1.0}, history=earlier)
            winners = search_kernels(tasks, [search], budget, self.spec, journal, given.seed, report)
            if not ((table := journal.table()).status == "ok").any():
                raise RunError(f"none of the {len(table)} trials was valid. The first: {table.comment.iloc[0]}")
            best = self._with(winners[self.name].schedule(self.task) if winners else self.task.default())
        evidence = "modelled" if self.spec.emulated else "measured"
        best.trials = table.assign(gflops=self.flops / table.latency_ms / 1e6, evidence=evidence)
        return best

    def _with(self, sch: Any) -> "Kernel":
        assert isinstance(self.task.kernel, UserKernel)
        task = replace(self.task, kernel=replace(self.task.kernel, tuned=sch))
        (other := replace(self, task=task, sch=sch)).check()
        return other


def kernel(
    func: Any,
    schedule: ScheduleFunction | None = None,
    reference: Callable[..., Any] | None = None,
    target: TargetLike = None,
    threads: int | None = None,
    *,
    inputs: Any = None,
    **options: Any,
) -> Kernel:
    """Schedule, build and check one function.

    Args:
        func: A PrimFunc, an IRModule of one, or TE tensors. The buffers that it writes are its outputs.
        schedule: A function of a TVM `Schedule`; with none, the workbench chooses.
        reference: A numpy or torch function of the inputs; with none, the unscheduled function.
        target, threads: As for `compile`, or `hexagon`. ARM and Hexagon code without a device runs under QEMU.
        inputs: What to check and time it on. By default it is timed on random values, and also checked on large,
            tiny and negative ones.
        options: `tolerance`, as a share of the output's size; `timeout`, in seconds for one call;
            `pipeline="default"`, for TVM's own lowering; `rpc_key` and the others that choose a device.

    Returns:
        The kernel. If nothing here can run it, it is only compiled, with a warning.

    Raises:
        InputError: An argument is bad, the schedule raises an error, or TVM cannot build the result.
        CheckError: It differs from the reference, reads outside a buffer, or writes outside its outputs.
        RunError: It crashed or hung. This process goes on.
    """
    given = validated(_Settings, options)
    for name, function in (("schedule", schedule), ("reference", reference)):
        if function is not None and not callable(function):
            raise InputError(f"{name}: must be a function, got {type(function).__name__}")
    arrays = inputs if inputs is None or isinstance(inputs, list | tuple) else [inputs]
    with progress("Building and checking"):
        place = find_place(resolved := kernel_target(target, threads), given, fixed_threads=bool(threads))
        settings = given.tolerance, given.timeout, given.pipeline
        (made := Kernel.prepare(func, schedule, reference, resolved, place, arrays, *settings)).check()
    if isinstance(made.place, str):
        warnings.warn(f"{made.name} was compiled, but not run or checked: {made.place}.", stacklevel=2)
    return made


def _search(strategy: Any, given: _Tuning, options: list[str]) -> Search:
    require_read(options, strategy)
    if not isinstance(strategy, str):
        return own_search(getattr(strategy, "__name__", type(strategy).__name__), strategy)
    return built_in(strategy_name(strategy), given, given.population)


@contextlib.contextmanager
def _folder(out: str | Path | None) -> Iterator[Path]:
    if out is None:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    if ((folder := Path(out).expanduser()) / RECORD).exists():
        raise InputError(f"out: {folder} is a notebook's run; name a folder of its own, such as one inside it")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"out: another search is using {folder}") from None
    except OSError as error:
        raise InputError(f"out: cannot write to {folder}: {error.strerror}") from error
    with lock, Folder(folder, "search"):
        yield folder
