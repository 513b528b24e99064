"""Opens a standalone export with numpy alone.

import loader

program = loader.load()
outputs = program(*arrays)  # it is called as a program of the workbench is
"""

import json
import platform
import threading
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from workbench.common.errors import InputError, RunError, as_input_error
from workbench.common.host import cpu_flags
from workbench.runtime.arrays import aligned_copy
from workbench.runtime.calling import BaseProgram, IndexRange, TensorSpec, WrittenInput
from workbench.runtime.ranges import Ranges
from workbench.runtime.signature import Signature
from workbench.runtime.standalone.ffi import CPU, CUDA, POOLED_ALLOCATOR, RUNTIME, Object, Runtime, open_gpu

ABOUT = "standalone.json"


def load(folder: str | Path = Path(__file__).parent) -> "StandaloneProgram":
    """Open the export, by default the one beside this file. A damaged file or an unfit CPU raises ValueError."""
    folder = Path(folder).resolve()
    with as_input_error(f"{folder} is not a whole standalone export", OSError, ValueError):
        about, manifest = (json.loads((folder / name).read_bytes()) for name in (ABOUT, "program.json"))
        for name, checksum in about["checksums"].items():  # a damaged library would kill the process
            if zlib.crc32((folder / name).read_bytes()) != checksum:
                raise ValueError(f"{name} is damaged: it is not as it was written")
    if (here := f"{platform.system()} on {platform.machine()}") != f"Linux on {about['machine']}":
        raise InputError(f"the program is for Linux on {about['machine']}, and this is {here}")
    if lacking := sorted(set(about["cpu_features"]) - cpu_flags()):
        raise InputError(f"the program needs {', '.join(lacking)}, which this CPU lacks; compile it for this CPU")
    return StandaloneProgram(folder, about, manifest)


class StandaloneProgram(BaseProgram):
    def __init__(self, folder: Path, about: dict[str, Any], stored: dict[str, Any]) -> None:
        manifest = SimpleNamespace(
            inputs=[TensorSpec(**each) for each in stored["inputs"]],
            fixed={int(number): value for number, value in stored["fixed"].items()},
            ranges=stored["ranges"] and Ranges.from_json(stored["ranges"]),
            watched=[(WrittenInput if "input" in each else IndexRange)(**each) for each in stored["watched"]],
            state=stored["state"],
            signature=stored["signature"] and Signature(**stored["signature"]),
        )
        super().__init__(manifest, threading.Lock())
        self.threads, self._runtime = json.loads(stored["target"]).get("num-cores", 1), Runtime(folder / RUNTIME)
        self.on_gpu = bool(about["architecture"])
        self.gpu = open_gpu(self._runtime, folder, about["architecture"]) if self.on_gpu else ""  # its name
        self._device, self._idle = CUDA if self.on_gpu else CPU, list[tuple[Object, Object]]()
        self._library = self._runtime.call("ffi.ModuleLoadFromFile", str(folder / about["library"]))
        block = aligned_copy(np.fromfile(folder / "weights.bin", np.uint8))
        # numpy alone has no bfloat16, and the kernels read only its bits.
        layout = ((dtype.replace("bfloat16", "uint16"), size, start) for start, size, dtype in stored["weights"])
        self._arrays = [np.frombuffer(block, *each) for each in layout]
        self._weights = [self._runtime.tensor(each, self._device) for each in self._arrays]

    def _first_state(self) -> list[Any]:
        return list(map(aligned_copy, self._arrays[: len(self.manifest.state)]))

    def _execute(self, inputs: Sequence[np.ndarray], state: list[Any]) -> tuple[np.ndarray, ...]:
        self._runtime.use_threads(self.threads)
        try:
            machine = self._idle.pop()
        except IndexError:
            machine = self._new_machine()
        tensors = [self._runtime.tensor(each, self._device) for each in (*inputs, *state)]
        try:
            results = self._runtime.arrays(self._runtime.call(machine[1], *tensors, *self._weights[len(state) :]))
        except RunError as error:  # sizes that depend on data are checked as it runs
            raise InputError(f"the program cannot run on these inputs: {error}") from None
        self._idle.append(machine)
        count = len(results) - len(state)
        state[:] = map(aligned_copy, results[count:])
        return tuple(results[:count])

    def call_in_place(self, inputs: Sequence[np.ndarray]) -> Callable[[], None]:
        """Return a call to time: its inputs are on the device already, and it waits for its outputs but leaves them."""
        self._runtime.use_threads(self.threads)
        tensors = [self._runtime.tensor(aligned_copy(each), self._device) for each in (*inputs, *self._first_state())]
        machine, wait = self._new_machine(), self._runtime.waiting_for(self._device)
        main = self._runtime.bound(machine[1], *tensors, *self._weights[len(self.manifest.state) :])

        def call(_kept: Any = machine) -> None:
            main()
            wait()

        return call

    def _new_machine(self) -> tuple[Object, Object]:
        """Return a VM and its `main`, which does not keep it alive."""
        runtime = self._runtime
        vm = runtime.call(runtime.member(self._library, "vm_load_executable"))
        devices = [number for each in dict.fromkeys([self._device, CPU]) for number in (each, 0, POOLED_ALLOCATOR)]
        runtime.call(runtime.member(vm, "vm_initialization"), *devices)
        return vm, runtime.member(vm, "main")
