"""A device behind TVM's runtime, timed by its own clock: one on an RPC server, or a GPU in this machine."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import rpc

from workbench.common.errors import InputError, RunError, first_line
from workbench.lab.devices.device import Device
from workbench.lab.timing.clock import Runner, Timed
from workbench.runtime.caller import as_arrays, open_vm
from workbench.runtime.checking import Arrays
from workbench.runtime.library import LIBRARY, link
from workbench.runtime.program import Program
from workbench.runtime.targets import triple_of

BIG_CORES = 1  # a mode of TVM's thread pool
FLUSH_BYTES = 32 * 1024 * 1024  # it allocates this twice, on boards that may have little memory


class TvmDevice(Device):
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

        def timed(inputs: Arrays) -> Timed:
            run(*inputs)  # the VM keeps its last inputs
            return self.timed(vm.module, "invoke_stateful", itertools.repeat(["main"]))

        return Runner(run, timed)

    def is_alive(self) -> bool:
        try:
            return not self._session or bool(self._session.get_function("runtime.NumThreads"))
        except (RuntimeError, AttributeError):
            return False
