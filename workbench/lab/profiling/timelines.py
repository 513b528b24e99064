"""Times every kernel call of a program. On this CPU, the VM's instrument hook times them inside a whole run."""

import functools
import itertools
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from workbench.common.errors import Cause, CheckError, RunError
from workbench.common.statistics import MIN_ROUNDS
from workbench.common.workers.worker import WorkerError
from workbench.compiler.ir import parameters_at
from workbench.lab.devices.device import Device, OwnCpu
from workbench.lab.devices.device_worker import DeviceService, on_device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.races.race import Contender, bytes_and_flops, example_of
from workbench.lab.timing.clock import Runner, clocked, in_turns
from workbench.lab.timing.results import Measurement
from workbench.lab.trials.runner import operands
from workbench.runtime.arrays import shapes_of
from workbench.runtime.checking import Arrays
from workbench.runtime.example import Example
from workbench.runtime.manifest import EXAMPLE, Manifest, read_manifest
from workbench.runtime.program import Program
from workbench.runtime.threads import use_threads

# Small models get more rounds, up to this long or this many.
MIN_SECONDS, MAX_ROUNDS = 1.0, 200
CACHED_BYTES = 64 * 1024 * 1024
_Turn = tuple[np.ndarray, float]  # each call's start and end, and the time of a run without the instrument


@dataclass(frozen=True)
class Timeline:
    """The time of each of a program's kernel calls, in each round."""

    manifest: Manifest
    start_ms: np.ndarray  # by round and call
    duration_ms: np.ndarray
    end_to_end_ms: np.ndarray  # by round: a whole call as users make it, without the instrument
    error: float
    recording: uuid.UUID  # timelines that share it were taken in turns, so their rounds pair up
    kernels: list[str]  # in the order of their calls
    shapes: list[list[tuple[int, ...]]]  # of each call's arguments
    activation_bytes: float
    in_place: bool = True  # False if each kernel was timed alone, with warm caches

    def kernel_ms(self, name: str) -> np.ndarray:
        """Return the total time of a kernel's calls in each round."""
        return self.duration_ms[:, np.array(self.kernels) == name].sum(axis=1)


def record_timelines(
    folders: Sequence[Path],
    rounds: int,
    plain: bool = True,
    inputs: Arrays | None = None,
    spec: DeviceSpec | None = None,
) -> list[Timeline]:
    """Check exported programs on their examples, then profile them in turns. `plain` also times whole calls."""
    rounds = max(rounds, MIN_ROUNDS)
    spec = spec or DeviceSpec(max(map(read_manifest, folders), key=lambda manifest: manifest.threads).target)
    size, flops = np.sum([bytes_and_flops(folder) for folder in folders], axis=0).tolist()
    seconds, arguments = 8 * spec.timeout_for(size, flops * rounds), (folders, inputs, rounds, plain)
    try:
        return on_device(spec, _Profiler, lambda worker: worker.call(_Profiler.record, *arguments, timeout=seconds))
    except WorkerError as error:
        raise (CheckError if error.cause == Cause.WRONG else RunError)(str(error)) from error


def summed_timelines(folders: Sequence[Path], rounds: int, calls: Sequence[Arrays], spec: DeviceSpec) -> list[Timeline]:
    """Profile the programs on each call's inputs in turn, and add up each kernel's times."""
    recorded, timelines = [record_timelines(folders, rounds, False, inputs, spec) for inputs in calls], []
    for own in zip(*recorded, strict=True):
        kept = min(len(each.duration_ms) for each in own)
        names = "start_ms", "duration_ms", "end_to_end_ms"
        timelines.append(replace(own[0], **{name: sum(getattr(each, name)[:kept] for each in own) for name in names}))
    return timelines


def profiled(contender: Contender, folder: Path) -> Contender:
    """Return a contender for the program in `folder` whose kernels are timed too, in each of its turns."""

    def open_with_probe(device: Device) -> Runner:
        program, runner = _opened(device, folder)
        probe = _probe(device, program, runner, example_of(program).inputs)
        return replace(runner, observe=lambda: (probe.turn(False, False)[0], probe.calls_and_memory))

    return replace(contender, open=open_with_probe)


def raced_timelines(rows: Mapping[str, Measurement], folders: Mapping[str, Path]) -> dict[str, Timeline]:
    """Return the timeline of each `profiled` contender that finished a race. Its rounds are those of the race."""
    timelines, recording = {}, uuid.uuid4()
    for name, row in rows.items():
        if row.status == "ok" and any(row.observations):
            typical = []
            for sample, turns in zip(row.samples_ms, row.observations, strict=True):
                # A race divides the machine's drift out of each turn. Its kernels get the same correction.
                scaled = [(stamps - stamps[:1, :1]) * sample / time_ms for time_ms, (stamps, _) in turns]
                typical.append(sorted(scaled, key=lambda stamps: np.diff(stamps).sum())[(len(scaled) - 1) // 2])
            (starts, ends), (_, (_, calls)) = np.moveaxis(np.array(typical), 2, 0), row.observations[0][0]
            times = starts, ends - starts, np.array(row.samples_ms)
            timelines[name] = Timeline(_manifest_of(folders[name]), *times, row.error or 0.0, recording, **calls)
    return timelines


def _manifest_of(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    return manifest.at(shapes_of(Example.load(folder / EXAMPLE).inputs)) if manifest.ranges else manifest


class Probe:
    """Times a program's kernel calls inside whole runs on this CPU."""

    def __init__(self, program: Program, inputs: Arrays) -> None:
        self._program, self._arguments = program, program.arguments(inputs)
        self._vm = program.new_vm()
        self._instrumented, self._plain = self._vm["main"], clocked(lambda: program.run_afresh(*inputs))
        self._stamps: list[float] = []
        self.calls_and_memory = self._observe()
        names, stamps, clock = frozenset(program.manifest.kernels), self._stamps, time.perf_counter

        # CPU kernels return only when all their threads have finished, so there is nothing to synchronise.
        def stamp(_function: Any, name: str, *_: Any) -> int:
            if name in names:
                stamps.append(clock())
            return relax.VMInstrumentReturnKind.NO_OP

        self._vm.set_instrument(stamp)

    def _observe(self) -> dict[str, Any]:
        """Run once without timing, to list the calls and measure the memory."""
        kernels, shapes, blocks = [], [], dict[int, int]()

        def note(_function: Any, name: str, before: bool, result: Any, *arguments: Any) -> int:
            if before and name in self._program.manifest.kernels:
                kernels.append(str(name))
                shapes.append([tuple(each.shape) for each in arguments if hasattr(each, "shape")])
            elif not before and name == "vm.builtin.alloc_tensor":
                size = int(np.prod(result.shape)) * tvm.DataType(str(result.dtype)).itemsize
                blocks[result.data_ptr()] = max(size, blocks.get(result.data_ptr(), 0))
            return relax.VMInstrumentReturnKind.NO_OP

        self._vm.set_instrument(note)
        use_threads(self._program.threads)
        self._instrumented(*self._arguments)
        # The VM's pool returns nothing during a run, so its peak is all the distinct blocks that it handed out.
        return {"kernels": kernels, "shapes": shapes, "activation_bytes": sum(blocks.values())}

    def turn(self, plain: bool, warm_up: bool) -> _Turn:
        use_threads(self._program.threads)
        if warm_up:
            self._plain()
        self._stamps.clear()
        self._instrumented(*self._arguments)
        return np.array(self._stamps).reshape(-1, 2) * 1e3, self._plain() if plain else np.nan


class _DeviceProbe:
    """An instrument cannot cross RPC or wait for a GPU, so there the program's kernels are timed one by one."""

    def __init__(self, device: Device, program: Program, runner: Runner, inputs: Arrays) -> None:
        self._whole, self._kernel_ms, module = runner.timer(inputs), runner.kernel_ms, program.manifest.kernel_module()
        self._calls, self._timers = [kernel for kernel, _, _ in program.manifest.sites], {}
        numbers = program.manifest.ranges.numbers(shapes_of(inputs)) if program.manifest.ranges else {}
        buffers = (
            [each for each in parameters_at(module[name], numbers) if not isinstance(each, int)] for name in self._calls
        )
        shapes = [[tuple(map(int, buffer.shape)) for buffer in each] for each in buffers]
        self.calls_and_memory: dict[str, Any] = {"kernels": self._calls, "shapes": shapes, "activation_bytes": np.nan}
        self.calls_and_memory["in_place"] = runner.kernel_ms is not None
        if not runner.kernel_ms:
            with program.manifest.lowering():
                library = device.load(device.build(module, program.manifest.code_target, program.manifest.pipeline))
            for name in program.manifest.kernels:
                pairs = zip(operands(module[name], numbers=numbers)[0], module[name].params, strict=True)
                tensors = [each if isinstance(each, int) else device.tensor(each, kind.scope()) for each, kind in pairs]
                self._timers[name] = device.timed(library, name, itertools.repeat(tensors))

    def turn(self, plain: bool, warm_up: bool) -> _Turn:
        alone = {name: timed() for name, timed in self._timers.items()}
        ends = np.cumsum([0, *(self._kernel_ms() if self._kernel_ms else [alone[name] for name in self._calls])])
        return np.stack([ends[:-1], ends[1:]], axis=1), self._whole() if plain else np.nan


def _opened(device: Device, folder: Path) -> tuple[Program, Runner]:
    program = Program.load(folder)
    return program, Runner(program.run_afresh) if isinstance(device, OwnCpu) else device.open(folder)


def _probe(device: Device, program: Program, runner: Runner, inputs: Arrays) -> Probe | _DeviceProbe:
    return _DeviceProbe(device, program, runner, inputs) if runner.timed else Probe(program, inputs)


class _Profiler(DeviceService):
    def record(self, folders: Sequence[Path], inputs: Arrays | None, rounds: int, plain: bool) -> list[Timeline]:
        """Load and check each program, then time them in turns on `inputs` or else on their examples."""
        opened, turns = [], []
        for folder in folders:
            program, runner = _opened(self.device, folder)
            example = example_of(program)
            error, probe = runner.check(example), _probe(self.device, program, runner, inputs or example.inputs)
            opened.append((program.manifest.at(shapes_of(inputs or example.inputs)), error, probe))
            # Each program pushes the others' weights out of the cache, so those that fit it get a warm-up.
            warm_up = len(folders) > 1 and program.manifest.weight_bytes < CACHED_BYTES
            turns.append(functools.partial(probe.turn, plain, warm_up))
        return _in_turns(opened, turns, rounds)


def timeline_here(program: Program, inputs: Arrays, rounds: int) -> Timeline:
    """Profile a program that was checked when it was built, in this process. A decoder's caches need not be copied."""
    probe = Probe(program, inputs)
    opened = program.manifest.at(shapes_of(inputs)), np.nan, probe
    return _in_turns([opened], [functools.partial(probe.turn, True, False)], max(rounds, MIN_ROUNDS))[0]


def _in_turns(opened: Sequence[tuple[Manifest, float, Any]], turns: Sequence[Any], rounds: int) -> list[Timeline]:
    results, recording, timelines = in_turns(turns, rounds, MIN_SECONDS * len(turns), MAX_ROUNDS), uuid.uuid4(), []
    for (manifest, error, probe), taken in zip(opened, results, strict=True):
        stamps, whole = map(np.array, zip(*taken, strict=True))
        starts, ends = stamps[:, :, 0], stamps[:, :, 1]
        times = starts - starts[:, :1], ends - starts, whole
        timelines.append(Timeline(manifest, *times, error, recording, **probe.calls_and_memory))
    return timelines
