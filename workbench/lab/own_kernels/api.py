"""`workbench.kernel`."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import tvm
from pydantic import Field

from workbench.common import host
from workbench.common.errors import InputError, NoDeviceError, RunError
from workbench.common.progress import progress
from workbench.common.validation import Amount, validated
from workbench.compiler.kernels import hvx
from workbench.compiler.targets.resolving import TargetLike, resolve_target
from workbench.lab.devices.emulators import arm
from workbench.lab.devices.finding import find_device_spec, name_of
from workbench.lab.devices.options import Devices
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.explaining.explanation import Explanation, explain
from workbench.lab.explaining.packets import PacketExplanation, explain_packets
from workbench.lab.own_kernels.checked import CheckedKernel
from workbench.lab.own_kernels.roofline import COLUMNS as ROOFLINE_COLUMNS
from workbench.lab.own_kernels.roofline import SECONDS, rooflines
from workbench.lab.own_kernels.spaces import ScheduleFunction, UserKernel
from workbench.lab.trials.races import race_kernels
from workbench.lab.tuning.journal import COLUMNS, search_folder
from workbench.lab.tuning.kernels import tune_kernels
from workbench.lab.tuning.loop import TuningArguments
from workbench.runtime.targets import is_hexagon

ROUNDS = 9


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
        return rooflines({self.name: self}, ROUNDS)[ROOFLINE_COLUMNS]

    def explain(self) -> Explanation | PacketExplanation:
        """Say what limits the kernel, and what to try. It must run on this machine's CPU, or be for Hexagon."""
        if is_hexagon(self.target):
            if not self.inner_loop:
                raise InputError(f"explain: {self.name} has no loop")
            return explain_packets(self.inner_loop)
        if not self.spec.is_own_cpu:
            raise InputError(f"explain: it needs this machine's CPU, and {self.name} runs on {name_of(self.spec)}")
        with progress(f"Explaining {self.name}"):
            (row,) = race_kernels(self.spec, {"": (self.task.workload, self.sch.mod)}, ROUNDS, SECONDS).values()
            if row.status != "ok":
                raise RunError(f"{self.name} could not be timed: {row.comment}")
            (name,) = self.program.manifest.kernels
            return explain(self.program, self.example.inputs, name, float(np.median(row.samples_ms)))

    def export(self, folder: str | Path, *, standalone: bool = False) -> Path:
        """Write the kernel as a program, for `workbench.load`. The arguments are those of a program's `export`."""
        return self.program.export(folder, standalone=standalone)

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
            out: A folder that keeps every trial. A later call with that folder resumes the search.
            strategy, seed, minutes, history: As for `workbench.tune`.
            options: Those of the built-in strategies, such as `kappa`.

        Returns:
            A kernel with the table `trials`. It keeps this schedule unless another is faster when measured again.

        Raises:
            InputError: An argument is bad, there is nothing to search, or the device has no clock.
            RunError: No trial was valid, or the device was lost.
        """
        values = {"trials": trials, "seed": seed, "minutes": minutes, "history": history, "out": out}
        given = validated(TuningArguments, values | options)
        search, tasks = given.search_settings(strategy), {self.name: self.task}
        self.spec.require_clock(self.name)
        _ = self.task.design_spaces  # this raises if there is nothing to search, before any file is written
        conditions = f"{self.target} {self.spec.key} {host.machine()['cpu']}"
        with progress(f"Tuning {self.name}") as step, search_folder(given.out) as folder:
            winners, journal = tune_kernels(tasks, search, self.spec, folder, step, conditions=conditions)
            table = journal.table_with_gflops("modelled" if self.spec.emulated else "measured")
            assert isinstance(self.task.kernel, UserKernel)
            tuned = replace(self.task.kernel, tuned=winners[self.name].schedule(self.task) if winners else self.sch)
            best = replace(self, task=replace(self.task, kernel=tuned))
            best.check()
        best.trials = table
        return best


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
        resolved = _kernel_target(target, threads)
        place = _find_place(resolved, given, fixed_threads=bool(threads))
        settings = given.tolerance, given.timeout, given.pipeline
        made = Kernel.prepare(func, schedule, reference, resolved, place, arrays, *settings)
        made.check()
    if isinstance(made.place, str):
        warnings.warn(f"{made.name} was compiled, but not run or checked: {made.place}.", stacklevel=2)
    return made


def _kernel_target(target: TargetLike, threads: int | None) -> tvm.target.Target:
    """Resolve a program's target, or `hexagon` or `hexagon-v73`, which use one thread by default."""
    found = isinstance(target, str) and re.fullmatch(r"(?:qcom/)?hexagon(?:[- ]?(v\d+))?", target.strip().lower())
    if found:
        if (version := found[1] or "v68") not in hvx.ARCHITECTURES:
            raise InputError(f"target: Hexagon's version must be one of {', '.join(hvx.ARCHITECTURES)}, got {version}")
        return resolve_target(hvx.hexagon_target(version, True), 1 if threads is None else threads)
    return resolve_target(target, threads)


def _find_place(target: tvm.target.Target, devices: Devices, fixed_threads: bool) -> DeviceSpec | str:
    """Return the device, or else an emulator, or else the reason why the kernel can only be compiled."""
    try:
        return find_device_spec(target, devices, fixed_threads)
    except NoDeviceError as error:
        if is_hexagon(target) or not arm.reason_not_emulated(target):
            return DeviceSpec(str(target), emulated=True)
        return error.reason
