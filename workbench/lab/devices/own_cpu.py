"""The worker's own CPU."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from workbench.lab.devices.device import GUARD, Device
from workbench.lab.timing.clock import Runner, Timed, clocked
from workbench.runtime.arrays import aligned_copy
from workbench.runtime.program import Program

HUGE_TENSOR_BYTES = 64 * 1024 * 1024


class OwnCpu(Device):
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

    def guarded_tensor(
        self, array: np.ndarray, scope: str = "global", guard: np.ndarray = GUARD
    ) -> tuple[Any, Callable[[], bool]]:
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
