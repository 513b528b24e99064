"""`workbench.kernel`."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import Field

from workbench.common import host
from workbench.common.errors import InputError
from workbench.common.progress import progress
from workbench.common.validation import Amount, validated
from workbench.compiler.targets.resolving import TargetLike
from workbench.lab.devices.options import Devices
from workbench.lab.own_kernels.checked import CheckedKernel
from workbench.lab.own_kernels.placing import find_place, kernel_target
from workbench.lab.own_kernels.roofline import roofline
from workbench.lab.own_kernels.spaces import ScheduleFunction, UserKernel
from workbench.lab.timing.requirements import require_clock
from workbench.lab.tuning.arguments import TuningArguments, search_folder
from workbench.lab.tuning.journal import COLUMNS
from workbench.lab.tuning.kernels import tune_kernels


class _Settings(Devices):
    tolerance: Annotated[Amount, Field(lt=1)] | None = None
    timeout: Annotated[Amount, Field(gt=0)] | None = None
    pipeline: Literal["default"] | None = None


@dataclass(eq=False, repr=False)
class Kernel(CheckedKernel):
    """A checked kernel. Call it on its inputs, race it, tune it, or give it to `workbench.compile`."""

    trials: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=COLUMNS), init=False)

    def roofline(self) -> pd.DataFrame:
        """Return one row with the kernel's time, GFLOPS and FLOPs per byte, and its share of the CPU's limits."""
        with progress(f"Timing {self.name} beside the FMA peak"):
            return roofline(self, self.spec)

    def tune(
        self,
        trials: int = 64,
        strategy: Any = "bayesian",
        *,
        out: str | Path | None = None,
        seed: int = 0,
        minutes: float | None = None,
        history: Sequence[str | Path] | str | Path = (),
        **options: Any,
    ) -> "Kernel":
        """Search the schedule's `sample_*` decisions, or TVM's stock rules where it has none.

        Args:
            trials: How many schedules to check and time, starting with this kernel's. A small space ends sooner.
            strategy: `bayesian`, `evolutionary` or `random`; a `workbench.Strategy`; or a MetaSchedule strategy.
            out: A folder that keeps every trial. A later call with that folder resumes the search.
            minutes: Also stop the search after this long.
            history: The `out` folders of other shapes or targets, or notebooks' runs, for `bayesian` to learn from.
            options: Those of the built-in strategies, as in the tuning notebook.

        Returns:
            A kernel with the table `trials`. It keeps this schedule unless another is faster when measured again.

        Raises:
            InputError: An argument is bad, there is nothing to search, or the device has no clock.
            RunError: No trial was valid, or the device was lost.
        """
        values = {"trials": trials, "seed": seed, "minutes": minutes, "history": history, "out": out}
        given = validated(TuningArguments, values | options)
        search, tasks = given.search_settings(strategy), {self.name: self.task}
        require_clock(self.name, self.spec)
        _ = self.task.design_spaces  # this raises if there is nothing to search, before any file is written
        conditions = f"{self.target} {self.spec.key} {host.machine()['cpu']}"
        with progress(f"Tuning {self.name}") as step, search_folder(given.out) as folder:
            winners, journal = tune_kernels(tasks, search, self.spec, folder, step, conditions=conditions)
            table = journal.table_with_gflops("modelled" if self.spec.emulated else "measured")
            best = self._with(winners[self.name].schedule(self.task) if winners else self.task.default())
        best.trials = table
        return best

    def _with(self, sch: Any) -> "Kernel":
        assert isinstance(self.task.kernel, UserKernel)
        task = replace(self.task, kernel=replace(self.task.kernel, tuned=sch))
        other = replace(self, task=task, sch=sch)
        other.check()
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
        resolved = kernel_target(target, threads)
        place = find_place(resolved, given, fixed_threads=bool(threads))
        settings = given.tolerance, given.timeout, given.pipeline
        made = Kernel.prepare(func, schedule, reference, resolved, place, arrays, *settings)
        made.check()
    if isinstance(made.place, str):
        warnings.warn(f"{made.name} was compiled, but not run or checked: {made.place}.", stacklevel=2)
    return made
