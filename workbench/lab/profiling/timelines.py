"""Times every kernel call of a program: in its place, through the VM's instrument hook, wherever that can be used."""

import functools
import itertools
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from workbench.common.errors import Cause, CheckError, RunError
from workbench.common.statistics import MIN_ROUNDS
from workbench.common.workers.worker import WorkerError
from workbench.lab.devices.device import Device, Runner
from workbench.lab.devices.device_worker import DeviceService, DeviceWorker, on_device
from workbench.lab.devices.own_cpu import OwnCpu
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.races.contenders import bytes_and_flops
from workbench.lab.timing.clock import clocked
from workbench.lab.timing.turns import in_turns
from workbench.lab.trials.runner import operands
from workbench.runtime.checking import Arrays
from workbench.runtime.inputs import other_inputs
from workbench.runtime.manifest import Manifest, read_manifest
from workbench.runtime.program import Program
from workbench.runtime.threads import use_threads

# Small models get more rounds, up to this long or this many.
MIN_SECONDS, MAX_ROUNDS = 1.0, 200
_Turn = tuple[np.ndarray, float]  # each call's start and end, and the time of a run without the instrument


@dataclass(frozen=True)
class Timeline:
    manifest: Manifest
    kernels: list[str]  # in the order of their calls
    shapes: list[list[tuple[int, ...]]]  # of each call's arguments
    start_ms: np.ndarray  # by round and call
    duration_ms: np.ndarray
    end_to_end_ms: np.ndarray  # by round: a whole call as users make it, without the instrument
    activation_bytes: float
    error: float
    recording: uuid.UUID  # timelines that share it were taken in turns, so their rounds pair up
    in_place: bool = True  # or each kernel alone, with warm caches

    def kernel_ms(self, name: str) -> np.ndarray:
        """The total over a kernel's calls, by round."""
        return self.duration_ms[:, np.array(self.kernels) == name].sum(axis=1)


def record_timelines(
    folders: Sequence[Path],
    rounds: int,
    plain: bool = True,
    inputs: Arrays | None = None,
    spec: DeviceSpec | None = None,
) -> list[Timeline]:
    """Checks exported programs on their examples, then profiles them in turns. `plain` adds uninstrumented runs."""
    rounds = max(rounds, MIN_ROUNDS)
    manifests = [read_manifest(folder) for folder in folders]
    spec = spec or DeviceSpec(max(manifests, key=lambda manifest: manifest.threads).target)
    size, flops = np.sum([bytes_and_flops(folder) for folder in folders], axis=0).tolist()

    def job(worker: DeviceWorker[_Profiler]) -> list[Timeline]:
        errors = worker.call(_Profiler.check, folders, timeout=spec.timeout_for(size, flops))
        found = worker.call(_Profiler.record, inputs, rounds, plain, timeout=4 * spec.timeout_for(size, flops * rounds))
        recording = uuid.uuid4()
        return [
            Timeline(each, error=error, recording=recording, **rest)
            for each, error, rest in zip(manifests, errors, found, strict=True)
        ]

    try:
        return on_device(spec, _Profiler, job)
    except WorkerError as error:
        raise (CheckError if error.cause == Cause.WRONG else RunError)(str(error)) from error


class Probe:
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
        """One run that is not timed, to see the calls and the memory."""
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
        assert runner.timed
        self._whole, manifest = runner.timed(inputs), program.manifest
        self._calls = [kernel for kernel, _, _ in manifest.sites]
        functions = {name: tvm.ir.load_json(info.function) for name, info in manifest.kernels.items()}
        shapes = [[tuple(map(int, buffer.shape)) for buffer in functions[name].params] for name in self._calls]
        in_place = runner.kernel_ms is not None
        self.calls_and_memory = {
            "kernels": self._calls,
            "shapes": shapes,
            "activation_bytes": np.nan,
            "in_place": in_place,
        }
        self._kernel_ms = runner.kernel_ms or self._alone(device, program, functions)

    def _alone(self, device: Device, program: Program, functions: dict[str, Any]) -> Callable[[], list[float]]:
        module = tvm.IRModule({name: each.with_attr("global_symbol", name) for name, each in functions.items()})
        with program.manifest.lowering():
            library, timers = device.load(device.build(module, program.target, program.manifest.pipeline)), {}
        for name, function in functions.items():
            pairs = zip(operands(function)[0], function.params, strict=True)
            tensors = [device.tensor(array, buffer.scope()) for array, buffer in pairs]
            timers[name] = device.timed(library, name, itertools.repeat(tensors))

        def kernel_ms() -> list[float]:
            times = {name: timed() for name, timed in timers.items()}
            return [times[name] for name in self._calls]

        return kernel_ms

    def turn(self, plain: bool, warm_up: bool) -> _Turn:
        ends = np.cumsum([0, *self._kernel_ms()])
        return np.stack([ends[:-1], ends[1:]], axis=1), self._whole() if plain else np.nan


class _Profiler(DeviceService):
    def check(self, folders: Sequence[Path]) -> list[float]:
        self._programs, errors = [Program.load(folder) for folder in folders], []
        own = isinstance(self.device, OwnCpu)
        self._runners = [
            Runner(program.run_afresh) if own else self.device.open(folder)
            for program, folder in zip(self._programs, folders, strict=True)
        ]
        for program, runner in zip(self._programs, self._runners, strict=True):
            assert program.example
            inputs = program.example.inputs
            runner.run(*other_inputs(inputs))  # leaves junk in every buffer that the VM reuses
            errors.append(program.example.check(runner.run(*inputs)))
        return errors

    def record(self, inputs: Arrays | None, rounds: int, plain: bool) -> list[dict[str, Any]]:
        probes: list[Probe | _DeviceProbe] = []
        for program, runner in zip(self._programs, self._runners, strict=True):
            assert program.example
            timed = inputs or program.example.inputs
            probes.append(_DeviceProbe(self.device, program, runner, timed) if runner.timed else Probe(program, timed))
        # Only weights that fit a cache can be pushed out of it by the other programs.
        warm_ups = [len(probes) > 1 and each.manifest.weight_bytes < 64 * 1024 * 1024 for each in self._programs]
        turns = [functools.partial(probe.turn, plain, warm) for probe, warm in zip(probes, warm_ups, strict=True)]
        found = []
        for probe, taken in zip(probes, in_turns(turns, rounds, MIN_SECONDS * len(probes), MAX_ROUNDS), strict=True):
            stamps, whole = map(np.array, zip(*taken, strict=True))
            times = {"start_ms": stamps[:, :, 0] - stamps[:, :1, 0], "duration_ms": stamps[:, :, 1] - stamps[:, :, 0]}
            found.append(probe.calls_and_memory | times | {"end_to_end_ms": whole})
        return found
