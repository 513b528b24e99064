"""What a worker needs from the hardware that runs its code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from workbench.compiler import backends  # noqa: F401  # they register the passes that lower their kernels
from workbench.lab.timing.clock import Timed
from workbench.runtime.checking import Arrays

GUARD = np.full(64 * 1024, 0xA5, np.uint8)  # a kernel that writes past its output spoils this, and not the heap


@dataclass(frozen=True)
class Runner:
    """A whole program, open on a device."""

    run: Callable[..., Arrays]
    # Without these, it is timed from arrays in to arrays out, and its kernels cannot be timed in place.
    timed: Callable[[Arrays], Timed] | None = None
    kernel_ms: Callable[[], Sequence[float]] | None = None


@dataclass(frozen=True)
class Counts:
    """Of one call, by Hexagon's emulator."""

    packets: int
    instructions: int
    hvx_instructions: int


class Device(ABC):
    """To add one, subclass this and open it in `DeviceService.attach`. What it lacks raises LimitError."""

    def __init__(self, flush_cache: bool) -> None:
        self.flush_cache = flush_cache
        # An emulator leaves these, from its last build and its last call.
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
        """A copy on the device, with `numpy` and `copyfrom`."""

    def guarded_tensor(
        self, array: np.ndarray, scope: str = "global", guard: np.ndarray = GUARD
    ) -> tuple[Any, Callable[[], bool]]:
        """A tensor followed by `guard`, and a test of whether that is still whole."""
        if scope != "global":
            return self.tensor(array, scope), lambda: True
        whole = self.tensor(np.concatenate([np.frombuffer(array.tobytes(), np.uint8), guard]))
        return self.view(whole, array), lambda: np.array_equal(whole.numpy()[array.nbytes :], guard)

    def view(self, tensor: Any, like: np.ndarray) -> Any:
        """The beginning of a tensor, in another shape and type."""
        return tensor._create_view(like.shape, like.dtype.name)

    @abstractmethod
    def timed(self, loaded: Any, name: str, arguments: Iterator[Sequence[Any]]) -> Timed:
        """A kernel that takes the next set of tensors at each call."""

    @abstractmethod
    def open(self, folder: Path) -> Runner:
        """An exported program."""

    def is_alive(self) -> bool:
        return True
