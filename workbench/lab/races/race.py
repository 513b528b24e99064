"""Checks whole programs, then times them in turns."""

import contextlib
import functools
import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.common.errors import Cause, CheckError, InputError, first_line
from workbench.common.host import move_to, physical_cpus
from workbench.common.precisions import FLOAT32, PRECISIONS
from workbench.common.statistics import NOISY_SPREAD
from workbench.common.workers.worker import WorkerError
from workbench.lab.devices.device import Device, OwnCpu
from workbench.lab.devices.device_worker import DeviceLost, DeviceService, DeviceWorker, on_device
from workbench.lab.devices.options import Devices
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.timing.clock import TURN_SECONDS, Runner, Timed, in_turns, median_ms, wait_until_idle
from workbench.lab.timing.results import Measurement
from workbench.runtime.arrays import aligned_copy
from workbench.runtime.checking import Allowance, Arrays
from workbench.runtime.example import Example
from workbench.runtime.manifest import EXAMPLE, read_manifest
from workbench.runtime.program import Program
from workbench.runtime.targets import parse_target

TURNS_PER_ROUND, ROUND_SECONDS = 4, 0.2  # fast contenders take several short turns in a round
# A call this long refills the caches many times over, so a warm-up before each turn would change nothing.
SELF_WARMING_MS = 100
# Each round gets new processes if opening them all fits in OPENING_SECONDS. Otherwise several rounds share one.
MIN_PROCESSES, OPENING_SECONDS = 8, 8


@dataclass(frozen=True)
class Contender:
    """One variant in a race: how to load it on a device, and how to check it."""

    name: str
    open: Callable[[Device], Runner]
    tolerance: float = FLOAT32.tolerance
    with_torch: bool = False
    bytes_and_flops: tuple[int, int] = (0, 0)  # these set its timeout over RPC
    allowances: tuple[Allowance, ...] = ()
    # The example that it passed when it was compiled. On the same inputs, this replaces the race's reference.
    example: Example | None = None
    more_examples: tuple[Example, ...] = ()  # it is checked on these as well as on the race's inputs
    # A quantised program is checked on this. `tolerance` then limits its loss against the race's reference.
    own_source: Example | None = None
    spec: DeviceSpec | None = None  # on this machine, another device or thread count than the race's
    program: str = ""  # as in `Measurement`
    dtype: str = ""  # as in `Measurement`
    comment: str = ""
    on_own_inputs: bool = False  # it is timed on its example, whatever the race's inputs are
    in_process: bool = False  # for a user's function, which may hold what cannot be sent to a worker


def exported(name: str, folder: Path, dtype: str = "float32") -> Contender:
    """Return the program that was exported to `folder` as a contender."""
    example = Example.load(folder / EXAMPLE) if (folder / EXAMPLE).exists() else None
    return Contender(
        name,
        lambda device: device.open(folder),
        max(PRECISIONS[dtype].tolerance, example.tolerance if example and example.is_quantised else 0),
        bytes_and_flops=bytes_and_flops(folder),
        allowances=example.allowances if example else (),
        example=example,
        program=read_manifest(folder).identity,
    )


def stored(name: str, folder: Path) -> Contender:
    """Return an export as a contender with its own inputs and device. If it cannot run here, raise InputError."""
    from workbench.lab.devices.finding import find_device_spec  # a race's workers have no need of it

    contender, target = exported(name, folder), parse_target(read_manifest(folder).target)
    if contender.example is None:
        raise InputError(f"{folder} has no example to be checked on")
    return replace(contender, spec=find_device_spec(target, Devices(), fixed_threads=True), on_own_inputs=True)


def is_decoder(value: object) -> bool:
    """Tell a `Decoder` without importing it, which takes seconds."""
    return hasattr(value, "next_pass")


def example_of(program: Program) -> Example:
    if program.example is None:
        raise InputError("inputs: a program is checked before it is timed; compile it with example inputs")
    return program.example


def bytes_and_flops(folder: Path) -> tuple[int, int]:
    return sum(path.stat().st_size for path in folder.rglob("*")), 4 * read_manifest(folder).flops


class ContenderRunner(DeviceService):
    """Holds contenders open, inside their worker."""

    def __init__(self) -> None:
        self._runners: dict[str, Runner] = {}
        self._timers: dict[str, Timed] = {}

    def open(self, contender: Contender) -> None:
        if contender.name not in self._runners:
            self._runners[contender.name] = contender.open(self.device)

    def run(self, contender: Contender, inputs: Arrays) -> Arrays:
        self.open(contender)
        return self._runners[contender.name].run(*inputs)

    def check(self, contender: Contender, inputs: Arrays, expected: Arrays, has_passed: bool) -> float:
        """Return the contender's error. If it `has_passed` in an earlier process, it is checked on one example."""
        self.open(contender)
        runner = self._runners[contender.name]
        if contender.on_own_inputs and contender.example:
            inputs = tuple(map(aligned_copy, contender.example.inputs))
        for example in () if has_passed else contender.more_examples:
            example.check(runner.run(*example.inputs))
        own = contender.own_source or Example(tuple(inputs), tuple(expected), contender.tolerance, contender.allowances)
        if (known := contender.example) and all(map(np.array_equal, known.inputs, inputs)):
            own = known
        # `Runner.check` also runs made-up inputs, which a user's function may refuse.
        error = own.check(runner.run(*own.inputs)) if contender.in_process or has_passed else runner.check(own)
        if contender.own_source and not has_passed:
            _require_same_model(runner.run(*inputs), expected, contender.tolerance)
        self._timers[contender.name] = runner.timer(inputs, self.device.flush_cache)
        return error

    def turn(self, name: str, cpu: int, warm_up: bool) -> tuple[float, Any]:
        """Return the contender's time, and what its runner then observes."""
        move_to(cpu)
        if warm_up:
            self._timers[name]()
        time_ms, observe = median_ms(self._timers[name], 1, TURN_SECONDS), self._runners[name].observe
        return time_ms, observe() if observe else None


def race(
    contenders: Sequence[Contender | Measurement],
    inputs: Arrays,
    expected: Arrays,
    spec: DeviceSpec,
    rounds: int,
    flush_cache: bool = False,
) -> dict[str, Measurement]:
    """Check each contender, then take one sample of it a round. One that fails gets a row with the cause.

    On this machine each has its own process, and all but one are stopped. On a tracker they share one device.
    The addresses of its buffers can favour a program for a whole process, so on this CPU it gets several in turn.
    """
    running = {each.name: each for each in contenders if isinstance(each, Contender)}
    remote = {name: each for name, each in running.items() if not each.in_process}
    spec, here = replace(spec, flush_cache=flush_cache), ContenderRunner()
    here.device = OwnCpu(flush_cache)

    def run(workers: Mapping[str, DeviceWorker[ContenderRunner]]) -> dict[str, Measurement]:
        rows = [
            Measurement(each.name, comment=each.comment, program=each.program, dtype=each.dtype)
            if isinstance(each, Contender)
            else each
            for each in contenders
        ]
        results = {row.variant: row for row in rows}

        def ask(name: str, method: Callable[..., Any], *arguments: object) -> Any:
            """Return the method's result, or None if the contender has failed."""
            if results[name].status != "ok":
                return None
            try:
                if name not in workers:
                    return _in_process(lambda: method(here, *arguments))
                with workers[name].awake() as worker:
                    worker.attach()
                    timeout = worker.spec.timeout_for(*running[name].bytes_and_flops)
                    return worker.call(method, *arguments, timeout=timeout)
            except DeviceLost:
                raise
            except WorkerError as error:
                results[name] = replace(
                    Measurement.of_failure(name, error.cause, str(error)), dtype=running[name].dtype
                )
                return None

        last_ms = dict.fromkeys(running, 0.0)

        def turn(name: str, cpu: int) -> float:
            answer = ask(name, ContenderRunner.turn, name, cpu, last_ms[name] < SELF_WARMING_MS)
            last_ms[name], observed = answer or (math.nan, None)
            if observed is not None:
                results[name].observations[-1].append(answer)
            return last_ms[name]

        def open_all(names: list[str], have_passed: bool = False) -> float:
            """Load and check these contenders, and return the seconds that it took."""
            started = time.perf_counter()
            for name in random.sample(names, len(names)):
                error = ask(name, ContenderRunner.check, running[name], inputs, expected, have_passed)
                if results[name].status == "ok":
                    results[name].error = error
            return time.perf_counter() - started

        # PyTorch takes too long to start again.
        renewed = [name for name, worker in workers.items() if worker.spec.is_own_cpu and not running[name].with_torch]
        open_all([name for name in running if name not in renewed])
        for name in renewed:  # the first worker may have to wait for its server
            ask(name, ContenderRunner.ready)
        processes = min(max(int(OPENING_SECONDS / open_all(renewed)), MIN_PROCESSES), rounds) if renewed else 1
        for number, share in enumerate(np.array_split(range(rounds), processes)):
            if number:
                for name in renewed:
                    workers[name].close()
                open_all(renewed, have_passed=True)
            cpu = random.choice(physical_cpus())  # a process stays where it is, and one core may be the busier
            turns = [functools.partial(turn, name, cpu) for name in running]
            for _ in share:
                for name in running:
                    results[name].observations.append([])
                for name, sample in zip(running, _round(turns), strict=True):
                    if results[name].status == "ok":
                        results[name].samples_ms.append(sample)
                        results[name].processes = processes if name in renewed else 1
        return results

    if spec.tracker and remote:
        return on_device(spec, ContenderRunner, lambda worker: run(dict.fromkeys(remote, worker)))
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, each in remote.items():
            worker = DeviceWorker(replace(each.spec or spec, flush_cache=flush_cache), ContenderRunner, each.with_torch)
            workers[name] = stack.enter_context(worker)
            worker.start()
        return run(workers)


def _require_same_model(actual: Arrays, expected: Arrays, limit: float) -> None:
    """Quantising can move single values far, so the outputs are compared as a whole."""
    if [each.shape for each in actual] != [each.shape for each in expected]:
        raise CheckError("wrong output: its shapes are not those of the other variants")
    for found, wanted in zip(actual, expected, strict=True):
        a, b = (each[np.isfinite(wanted)].astype(float) for each in (found, wanted))
        if wanted.dtype.kind == "f" and b.any() and not (lost := np.linalg.norm(a - b) / np.linalg.norm(b)) <= limit:
            raise CheckError(
                f"wrong output: it is {lost:.0%} from the other variants, which is more than quantising explains. "
                "Race one model, on inputs like its calibration's"
            )


def _round(turns: Sequence[Timed]) -> list[float]:
    """Return one sample of each contender. If the times of their turns differ much, they take as many again."""
    deadline = time.perf_counter() + ROUND_SECONDS * len(turns)
    times = np.array(in_turns(turns, 1, ROUND_SECONDS * len(turns), TURNS_PER_ROUND)) if turns else np.ones((0, 1))
    if (times.max(axis=1) > (1 + NOISY_SPREAD) * times.min(axis=1)).any():
        times = np.hstack([times, in_turns(turns, 0, deadline - time.perf_counter(), TURNS_PER_ROUND)])
    # Plain medians could fall on either side of a change in the machine's speed, so that is taken out first.
    running = times[np.isfinite(times).all(axis=1)]
    slowness = np.exp(np.log(running).mean(axis=0)) if len(running) else np.ones(times.shape[1])
    return np.median(times * (np.median(slowness) / slowness), axis=1).tolist()


def _in_process(work: Callable[[], Any]) -> Any:
    """Do the work here. This process cannot be stopped for the others' turns, so it then waits until it is idle."""
    try:
        return work()
    except Exception as error:  # a user's function may raise anything
        raise WorkerError(Cause.of(error), first_line(error)) from error
    finally:
        wait_until_idle()
