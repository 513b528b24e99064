"""The interface through which a worker builds, runs and times code on any hardware."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from workbench.compiler import backends  # noqa: F401  # they register the passes that lower their kernels
from workbench.lab.timing.clock import Runner, Timed

GUARD = np.full(64 * 1024, 0xA5, np.uint8)  # a kernel that writes past its output spoils this, and not the heap


@dataclass(frozen=True)
class Counts:
    """What Hexagon's emulator counted during one call."""

    packets: int
    instructions: int
    hvx_instructions: int


class Device(ABC):
    """To add a device, subclass this and open it in `DeviceService.attach`. Raise LimitError for what it cannot do."""

    def __init__(self, flush_cache: bool) -> None:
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
        """Copy an array to the device. The result has the methods `numpy` and `copyfrom`."""

    def guarded_tensor(
        self, array: np.ndarray, scope: str = "global", guard: np.ndarray = GUARD
    ) -> tuple[Any, Callable[[], bool]]:
        """Return a tensor that `guard` follows in memory, and a function that says whether the guard is intact."""
        if scope != "global":
            return self.tensor(array, scope), lambda: True
        whole = self.tensor(np.concatenate([np.frombuffer(array.tobytes(), np.uint8), guard]))
        return self.view(whole, array), lambda: np.array_equal(whole.numpy()[array.nbytes :], guard)

    def view(self, tensor: Any, like: np.ndarray) -> Any:
        """Return the start of a tensor, with the shape and type of `like`."""
        return tensor._create_view(like.shape, like.dtype.name)

    @abstractmethod
    def timed(self, loaded: Any, name: str, arguments: Iterator[Sequence[Any]]) -> Timed:
        """Return a function that times one call of a kernel. Each call takes the next tensors from `arguments`."""

    @abstractmethod
    def open(self, folder: Path) -> Runner:
        """Load an exported program."""

    def is_alive(self) -> bool:
        return True
