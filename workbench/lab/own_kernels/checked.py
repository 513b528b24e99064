"""Schedules a user's function, checks it against its reference, and calls it."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import tvm

from workbench.common.errors import CheckError, InputError, NoDeviceError, RunError
from workbench.common.precisions import FLOAT32, PRECISIONS
from workbench.compiler.kernels.assembly import InnerLoop, busiest_loop
from workbench.compiler.kernels.function import FunctionKernel
from workbench.compiler.one_kernel import program_of
from workbench.compiler.spaces.tasks import Task
from workbench.lab.devices.device import Counts, OwnCpu
from workbench.lab.devices.finding import name_of
from workbench.lab.devices.spec import SLOWEST_FLOPS, DeviceSpec
from workbench.lab.own_kernels import running
from workbench.lab.own_kernels.definition import as_function, count_operations
from workbench.lab.own_kernels.extremes import check_extremes
from workbench.lab.own_kernels.generated_code import generate, marked_assembly, source
from workbench.lab.own_kernels.inputs import conforming, drawn_inputs, given_inputs, index_limits, usable
from workbench.lab.own_kernels.spaces import ScheduleFunction, UserKernel, applied, chosen, pipeline_for
from workbench.lab.races.race import Contender
from workbench.lab.timing.clock import Runner
from workbench.lab.timing.results import Evidence
from workbench.lab.trials.runner import open_function
from workbench.runtime.checking import Outputs
from workbench.runtime.example import Example
from workbench.runtime.program import Program
from workbench.runtime.targets import describe, is_gpu, parse_target, threads_of
from workbench.runtime.threads import use_threads

if TYPE_CHECKING:
    from workbench.frontend.importers.own_kernels import OwnKernel

BASE_SECONDS, EMULATOR_SLOWDOWN = 20, 20
UNSCHEDULED, GIVEN = "the unscheduled function", "the given reference"


@dataclass(eq=False, repr=False)
class CheckedKernel:
    """A task with its schedule, the device that runs it, and the examples that it is checked on."""

    task: Task
    place: DeviceSpec | str  # or the reason why it cannot run
    examples: list[Example]
    reference: running.Reference
    checked_against: str
    timeout: float
    takes_any_values: bool  # False if the user gave `inputs`, since it may be meant only for their range

    def __post_init__(self) -> None:
        self.name, self.target, self.sch = self.task.name, self.task.target, self.task.default()
        self.example, self.flops = self.examples[0], self.task.kernel.flops
        self.bytes = sum(array.nbytes for array in (*self.example.inputs, *self.example.expected))
        self.error: float | None = None  # the largest, as a share of the reference's size
        self.counts: Counts | None = None
        self.files: running.Files = {}  # the assembly and binary that an emulator built
        self._index_limits = index_limits(self.task.module["main"], self.example.inputs)
        self._calling = threading.Lock()

    @classmethod
    def prepare(
        cls,
        func: Any,
        schedule: ScheduleFunction | None,
        reference: Callable[..., Any] | None,
        target: tvm.target.Target,
        place: DeviceSpec | str,
        inputs: Sequence[Any] | None = None,
        tolerance: float | None = None,
        timeout: float | None = None,
        pipeline: str | None = None,
    ) -> Self:
        """Schedule the function and compute its reference's outputs. The caller must then call `check`."""
        name, function, count = as_function(func)
        buffers, emulated = list(function.params), isinstance(place, DeviceSpec) and place.emulated
        target = parse_target(place.target) if isinstance(place, DeviceSpec) else target
        slowest = count_operations(function.body) / SLOWEST_FLOPS * (EMULATOR_SLOWDOWN if emulated else 1)
        seconds = timeout or round(BASE_SECONDS + slowest)
        if schedule:
            sch = running.tried_in_fork(lambda: applied(schedule, function), timeout or BASE_SECONDS)
        else:
            sch = chosen(function, target)
        if tolerance is None:
            is_half = any(str(each.dtype) == "float16" for each in buffers)
            tolerance = (PRECISIONS["float16_acc32"] if is_half else FLOAT32).tolerance
        cases = drawn_inputs(function, count) if inputs is None else given_inputs(conforming(inputs, buffers[:count]))
        running.require_reads_in_bounds(name, function, cases[0], seconds)
        compare: running.Reference = functools.partial(running.unscheduled, function, cases[0], seconds)
        if reference:
            compare = functools.partial(running.python_reference, reference, buffers[count:])
        try:
            with compare() as run:
                made = [Example(each, run(each), tolerance) for each in cases]
        except (CheckError, InputError, RunError) as error:
            if reference:
                raise
            raise type(error)(
                f"With no `reference`, the unscheduled function is run on this CPU, and {error}"
            ) from error
        examples = usable(made, keep_first=inputs is not None)
        plain, lowering = FunctionKernel.of(name, function), pipeline or pipeline_for(function, target)
        definition = plain.operands, name, plain.identity, function
        kernel = UserKernel(*definition, sch, target, not schedule, examples[0], pipeline=lowering)
        against = GIVEN if reference else UNSCHEDULED
        return cls(Task(name, kernel, target), place, examples, compare, against, seconds, inputs is None)

    def check(self) -> None:
        """Run the kernel and compare its outputs. If nothing can run it, only build it, and put why in `place`."""
        if isinstance(self.place, str):
            self.source()
            return
        try:
            contender = self.contender(self.name, guard_inputs=True)
            self.error = running.run_in_worker(contender, self.place, self.timeout, self._checked_with, self._keep)
        except NoDeviceError as error:
            self.place = error.reason
        except (CheckError, InputError, RunError) as error:
            raise type(error)(f"{self.name}: {error}") from None

    @property
    def evidence(self) -> Evidence:
        """Whether the kernel was checked on a device, under an emulator, or only compiled."""
        return "compiled" if isinstance(self.place, str) else "emulated" if self.place.emulated else "measured"

    @property
    def spec(self) -> DeviceSpec:
        if isinstance(self.place, str):
            raise NoDeviceError(f"{self.name} was only compiled: {self.place}")
        return self.place

    def script(self) -> str:
        """Return the scheduled TensorIR."""
        return self.sch.mod["main"].script()

    def source(self) -> str:
        """Return the assembly, or the device code for a GPU. This needs no device."""
        return generate(source, self.task, self.sch)

    @functools.cached_property
    def inner_loop(self) -> InnerLoop | None:
        """The innermost loop that does the most work. It is None for a GPU, and for code without a loop."""
        if is_gpu(self.target):
            return None
        return busiest_loop(self.source(), generate(marked_assembly, self.task, self.sch))

    @functools.cached_property
    def program(self) -> Program:
        """A program that only calls this kernel."""
        return program_of(self.task, self.example)

    def __repr__(self) -> str:
        if isinstance(self.place, str):
            return f"<Kernel {self.name} for {describe(self.target)}: compiled, but not run or checked: {self.place}>"
        how = f"within {self.error:.1g} of" if self.error else "equal to"
        warning = " (no reference was given)" if self.checked_against == UNSCHEDULED else ""
        return f"<Kernel {self.name} for {name_of(self.place)}: {how} {self.checked_against}{warning}>"

    def __call__(self, *inputs: Any) -> Any:
        """Run the kernel on its inputs, and return its output, or a tuple of several."""
        arrays = self.checked(inputs)
        if self.spec.is_own_cpu:
            use_threads(threads_of(self.target))
            with self._calling:
                outputs = tuple(self._here.run(*arrays))
        else:
            outputs = running.run_in_worker(self.contender(self.name), self.spec, self.timeout, lambda run: run(arrays))
        return outputs[0] if len(outputs) == 1 else outputs

    def checked(self, inputs: Sequence[Any]) -> tuple[np.ndarray, ...]:
        """Convert the inputs to arrays. A wrong shape or type, or an index out of range, raises `InputError`."""
        buffers = list(self.task.module["main"].params)[: len(self.example.inputs)]
        arrays = conforming(inputs, buffers)
        for number, limit in self._index_limits.items():
            if (outside := arrays[number][(arrays[number] < 0) | (arrays[number] >= limit)]).size:
                raise InputError(
                    f"input {buffers[number].name}: the index {outside[0]} is out of range; it takes 0 to {limit - 1}"
                )
        return arrays

    def contender(self, name: str, guard_inputs: bool = False) -> Contender:
        settings = self.sch.mod, str(self.target), self.task.kernel.pipeline, self.example.inputs
        opening = functools.partial(open_function, *settings, guard_inputs=guard_inputs)
        return Contender(name, opening, self.example.tolerance, bytes_and_flops=(4 * self.bytes, 4 * self.flops))

    def as_own_kernel(self) -> "OwnKernel":
        """Return the kernel in the form that `workbench.compile(kernels=...)` puts into a model."""
        from workbench.frontend.importers.own_kernels import OwnKernel  # it imports PyTorch

        def reference(inputs: Outputs) -> Outputs:
            with self.reference() as run:
                return run(inputs)

        return OwnKernel(self.sch.mod["main"], len(self.example.inputs), self.flops, reference)

    @functools.cached_property
    def _here(self) -> Runner:
        return self.contender(self.name).open(OwnCpu())

    def _checked_with(self, run: running.Run) -> float:
        """Compare the kernel with its reference, and return the largest error on the examples."""
        outputs = [run(each.inputs) for each in self.examples]
        try:
            worst = max(each.check(found) for each, found in zip(self.examples, outputs, strict=True))
        except CheckError as error:
            raise CheckError(f"against {self.checked_against}, it gives a {error}.{self._blame()}") from None
        if self.takes_any_values:
            with self.reference() as reference:
                check_extremes(run, reference, self.sch.mod["main"], self.examples)
        return worst

    def _keep(self, files: running.Files, counts: Counts | None) -> None:
        self.files, self.counts = files, self.counts or counts

    def _blame(self) -> str:
        """Return a sentence that says whether the schedule or the definition is at fault."""
        if self.checked_against == UNSCHEDULED:
            return " The schedule changes the result, or the function leaves part of its output unwritten."
        try:
            with running.unscheduled(self.task.module["main"], self.example.inputs, self.timeout) as run:
                plain = [run(each.inputs) for each in self.examples]
        except (CheckError, InputError, RunError):  # it may need its own device
            return ""
        try:
            for example, outputs in zip(self.examples, plain, strict=True):
                example.check(outputs)
        except CheckError:
            return " So does the unscheduled function: the definition and the reference disagree."
        return " The unscheduled function is right, so the schedule is at fault."
