"""The interface through which a worker builds, runs and times code, and the devices that TVM's runtime drives."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import rpc

from workbench.common.errors import InputError, RunError, first_line
from workbench.compiler import backends  # noqa: F401  # they register the passes that lower their kernels
from workbench.lab.timing.clock import Runner, Timed, clocked
from workbench.runtime.arrays import aligned_copy
from workbench.runtime.caller import as_arrays, open_vm
from workbench.runtime.checking import Arrays
from workbench.runtime.library import LIBRARY, link
from workbench.runtime.program import Program
from workbench.runtime.targets import triple_of

HUGE_TENSOR_BYTES = 64 * 1024 * 1024
BIG_CORES = 1  # a mode of TVM's thread pool
FLUSH_BYTES = 32 * 1024 * 1024  # TVM allocates this twice, on boards that may have little memory


@dataclass(frozen=True)
class Counts:
    """What Hexagon's emulator counted during one call."""

    packets: int
    instructions: int
    hvx_instructions: int


class Device(ABC):
    """To add a device, subclass this and open it in `DeviceService.attach`. Raise LimitError for what it cannot do."""

    def __init__(self, flush_cache: bool = False) -> None:
        self.flush_cache = flush_cache
        # An emulator sets these: the files of its last build, and the counts of its last call.
        self.files: dict[str, bytes] = {}
        self.counts: Counts | None = None

    def build(self, module: tvm.IRModule, target: tvm.target.Target, pipeline: str) -> Any:
        """Compile, without touching the device."""
        with target:  # or CUDA would be compiled for this machine's GPU
            return tvm.tirx.build(module, target, pipeline=pipeline)

    def load(self, built: Any) -> Any:
        """Send what was built to the device."""
        return built

    @abstractmethod
    def tensor(self, array: np.ndarray, scope: str = "global") -> Any:
        """Copy an array to the device. Like TVM's tensors, the result has `numpy`, `copyfrom` and `_create_view`."""

    def guarded_tensor(self, array: np.ndarray, scope: str, guard: np.ndarray) -> tuple[Any, Callable[[], bool]]:
        """Return a tensor that `guard` follows in memory, and a function that says whether the guard is intact."""
        if scope != "global":
            return self.tensor(array, scope), lambda: True
        whole = self.tensor(np.concatenate([np.frombuffer(array.tobytes(), np.uint8), guard]))
        start = whole._create_view(array.shape, array.dtype.name)
        return start, lambda: np.array_equal(whole.numpy()[array.nbytes :], guard)

    @abstractmethod
    def timed(self, loaded: Any, name: str, arguments: Iterator[Sequence[Any]]) -> Timed:
        """Return a function that times one call of a kernel. Each call takes the next tensors from `arguments`."""

    @abstractmethod
    def open(self, folder: Path) -> Runner:
        """Load an exported program."""


class OwnCpu(Device):
    """The CPU of the process that opens it."""

    def build(self, module: tvm.IRModule, target: tvm.target.Target, pipeline: str) -> Any:
        built = super().build(module, target, pipeline)
        # LLVM writes machine code at the first lookup. Do that now, because builds run in parallel and checks do not.
        for function in module.functions.values():
            if name := function.attrs.get("global_symbol"):
                built.get_function(str(name))
        return built

    def tensor(self, array: np.ndarray, scope: str = "global") -> Any:
        if array.nbytes < HUGE_TENSOR_BYTES:
            return tvm.runtime.tensor(array)
        return tvm.runtime.from_dlpack(aligned_copy(array))

    def guarded_tensor(self, array: np.ndarray, scope: str, guard: np.ndarray) -> tuple[Any, Callable[[], bool]]:
        """On this CPU, a second guard lies before the tensor."""
        whole = aligned_copy(np.concatenate([guard, np.frombuffer(array.tobytes(), np.uint8), guard]))
        before, inside, after = np.split(whole, [guard.size, -guard.size])
        tensor = tvm.runtime.from_dlpack(inside.view(array.dtype).reshape(array.shape))
        return tensor, lambda: np.array_equal(before, guard) and np.array_equal(after, guard)

    def timed(self, loaded: Any, name: str, arguments: Iterator[Sequence[Any]]) -> Timed:
        kernel = loaded[name]
        return clocked(lambda: kernel(*next(arguments)), self.flush_cache)

    def open(self, folder: Path) -> Runner:
        return Runner(Program.load(folder).run_afresh)


class TvmDevice(Device):
    """A device that its own clock times: one on an RPC server, or a GPU in this machine."""

    def __init__(self, target: tvm.target.Target, flush_cache: bool, session: rpc.RPCSession | None = None) -> None:
        super().__init__(flush_cache)
        self._target, self._session, self._uploads = target, session, itertools.count()
        kind = target.get_target_device_type()
        self._device = session.device(kind) if session else tvm.device(kind)
        if session and target.kind.name != "llvm":
            with contextlib.suppress(RuntimeError):
                if self._device.exist:
                    return
            raise InputError(f"the server has no {target.kind.name} device, or its TVM runtime was built without one")

    def use_threads(self, threads: int) -> int:
        """Ask the server for this many threads, and return how many it grants."""
        assert self._session
        self._session.get_function("runtime.config_threadpool")(BIG_CORES, threads)
        return int(self._session.get_function("runtime.NumThreads")())

    def build(self, module: tvm.IRModule, target: tvm.target.Target, pipeline: str) -> Any:
        built = super().build(module, target, pipeline)
        return link(built, target) if self._session else built

    def load(self, built: Any) -> Any:
        if not self._session:
            return built
        name = f"library{next(self._uploads)}.so"  # the server's loader remembers libraries by name
        self._session.upload(bytearray(built), name)
        try:
            return self._session.load_module(name)
        except (RuntimeError, ValueError) as error:
            cause = first_line(str(error).strip().rpartition("\n")[2])[-120:]
            # The loader says "No such file" of a library for another architecture.
            raise RunError(
                f"the device cannot load a library for {triple_of(self._target)}: is that its architecture? ({cause})"
            ) from error
        finally:
            self._session.remove(name)

    def tensor(self, array: np.ndarray, scope: str = "global") -> Any:
        return tvm.runtime.tensor(array, self._device, None if scope == "global" else scope)

    def timed(self, loaded: Any, name: str, arguments: Iterator[Sequence[Any]]) -> Timed:
        # Each sample follows an untimed call. Calls under a millisecond are averaged, unless caches must be cold.
        settings = {"cache_flush_bytes": FLUSH_BYTES} if self.flush_cache else {"min_repeat_ms": 1}
        evaluator = loaded.time_evaluator(name, self._device, number=1, repeat=1, **settings)
        return lambda: float(evaluator(*next(arguments)).mean) * 1e3

    def open(self, folder: Path) -> Runner:
        program = Program.load(folder)
        if self._session and LIBRARY not in program.library.files:
            raise RunError("an RPC device needs a linked library: install lld, and export the program again")
        module = self.load(program.library.files[LIBRARY]) if self._session else program.library.module
        vm, weights = open_vm(module, self._device, self._target), [self.tensor(each) for each in program.weights]

        def run(*inputs: np.ndarray) -> Arrays:
            vm.set_input("main", *map(self.tensor, program.checked(inputs)), *weights)
            vm.invoke_stateful("main")
            return program.outputs(as_arrays(vm.get_outputs("main")))

        # The VM keeps the inputs of its last run.
        return Runner(run, lambda _: self.timed(vm.module, "invoke_stateful", itertools.repeat(["main"])))
