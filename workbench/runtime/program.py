"""A compiled model: call it, export it to a folder, load it in another process."""

import functools
import hashlib
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from workbench.common.errors import InputError, as_input_error, first_line
from workbench.common.folders import Folder, checksum
from workbench.runtime.arrays import aligned_bytes, pack_weights
from workbench.runtime.caller import Caller, open_vm
from workbench.runtime.calling import BaseProgram
from workbench.runtime.example import Example
from workbench.runtime.library import Library, generated_code
from workbench.runtime.manifest import EXAMPLE, MANIFEST, PARTS, WEIGHTS, Manifest, read_manifest
from workbench.runtime.runnable import require_runnable
from workbench.runtime.standalone.writing import add_standalone
from workbench.runtime.targets import describe, is_gpu, parse_target
from workbench.runtime.threads import fork_safe_lock, use_threads

PART_BYTES = 64 * 1024  # a smaller weight stays in a file with its neighbours


class Program(BaseProgram):
    """Is called as its model is, and returns numpy arrays. Several threads may call it at once."""

    manifest: Manifest
    trials: Any = None  # the table of trials, in a program from `workbench.tune` or `workbench.choose_precision`
    dtype: Any = None  # the mix, in a program from the latter
    layers: Any = None  # and the table of its layers

    def __init__(
        self, library: Library, manifest: Manifest, weights: np.ndarray, example: Example | None = None
    ) -> None:
        super().__init__(manifest, fork_safe_lock())
        self.library, self._weights = library, weights
        self.target = parse_target(manifest.target)
        self.threads = manifest.threads
        self.example = example
        self._idle: list[Caller] = []
        self._opening = fork_safe_lock()
        self.lender: Program | None = None  # holds the weights that the manifest marks as borrowed

    def __repr__(self) -> str:
        layers = self.fallback_layers
        named = ", ".join(layers[:8]) + (", ..." if len(layers) > 8 else "")
        fallback = f"{len(layers)} layer(s) take the fallback schedule: {named}" if layers else "no fallback"
        return f"<Program for {describe(self.target)}: {len(self.manifest.sites)} kernel calls, {fallback}>"

    @property
    def fallback_layers(self) -> list[str]:
        """The layers with a kernel that has no schedule of its own. `workbench.profile` gives their time."""
        kernels, sites = self.manifest.kernels, self.manifest.sites
        slow = (layer for kernel, layers, _ in sites if kernels[kernel].schedule == "fallback" for layer in layers)
        return list(dict.fromkeys(slow))

    @property
    def flops(self) -> int:
        return self.manifest.flops

    @property
    def weights(self) -> list[np.ndarray]:
        lent, borrowed = self.lender.weights if self.lender else [], self.manifest.borrowed
        return [
            lent[borrowed[number]] if number in borrowed else np.frombuffer(self._weights, dtype, size, start)
            for number, (start, size, dtype) in enumerate(self.manifest.weights)
        ]

    @functools.cached_property
    def digests(self) -> list[str]:
        return [hashlib.sha256(each.view("uint8").data).hexdigest() + each.dtype.name for each in self.weights]

    def borrowing(self, digests: Sequence[str]) -> "Program":
        """Return a copy without the weights that have these digests. Set its `lender` to the program that has them."""
        numbers = {digest: number for number, digest in enumerate(digests)}
        borrowed = {n: numbers[each] for n, each in enumerate(self.digests) if each in numbers} if digests else {}
        weights, layout = pack_weights([each[:0] if n in borrowed else each for n, each in enumerate(self.weights)])
        manifest = self.manifest.model_copy(update={"weights": layout, "borrowed": borrowed})
        return Program(self.library, manifest, weights, self.example)

    def source(self) -> str:
        """Return the generated code: CUDA, OpenCL or Metal, or a CPU's assembly. It needs no device.

        Where an export does not hold the text, it is generated again from the kernels' scheduled TensorIR. That
        needs the compiler to be imported, which a program from `workbench.load` does by itself.
        """
        if (text := self.library.source()) or not self.manifest.kernels:
            return text
        with self.manifest.lowering():
            built = tvm.tirx.build(
                self.manifest.kernel_module(), self.manifest.code_target, pipeline=self.manifest.pipeline
            )
        return generated_code([built], self.target)

    def _first_state(self) -> list[Any]:
        return [tvm.runtime.tensor(each, self._device) for each in self.weights[: len(self.manifest.state)]]

    def _execute(self, inputs: Sequence[np.ndarray], state: list[Any]) -> tuple[np.ndarray, ...]:
        use_threads(self.threads)
        try:
            caller = self._idle.pop()
        except IndexError:
            with self._opening:
                caller = Caller(self.new_vm(), self._device, self._weight_tensors, self.manifest)
        try:
            results = caller(inputs, state)
        except (RuntimeError, ValueError) as error:  # sizes that depend on data are checked as it runs
            raise InputError(f"the program cannot run on these inputs: {first_line(error)}") from error
        self._idle.append(caller)
        return results

    def new_vm(self) -> relax.VirtualMachine:
        device = self._device  # first, as it says why a target cannot run here
        return open_vm(self.library.module, device, self.target)

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        """Return what the VM's `main` takes: these inputs, checked, then the weights."""
        tensors = [tvm.runtime.tensor(array, self._device) for array in self.checked(inputs)]
        return tensors + self._first_state() + self._weight_tensors[len(self.manifest.state) :]

    def export(self, folder: str | Path, *, in_parts: bool = False, standalone: bool = False) -> Path:
        """Write the program with its weights, for `workbench.load`. Other files in an earlier export stay.

        With `in_parts`, each large weight gets its own file, which similar programs can then share on disk. With
        `standalone`, the folder also gets TVM's runtime, a C library with an example, and a loader for numpy alone.
        """
        if in_parts and standalone:
            raise InputError("in_parts: a standalone export keeps its weights in one file")
        whole, files = self.borrowing(()) if self.lender else self, Folder(Path(folder), "export")
        try:
            files.require_ours_or_empty("an exported program")
            with files.replacing() as draft:
                whole.write(draft, in_parts, standalone)
        except OSError as error:
            raise InputError(f"cannot export to {folder}: {error.strerror or error}") from error
        return Path(folder)

    def write(self, folder: Path, in_parts: bool = False, standalone: bool = False) -> None:
        """Write the program's files into an empty folder."""
        self.library.write(folder)
        if self.example:
            self.example.save(folder / EXAMPLE)
        checksums = {path.name: checksum(path) for path in folder.iterdir()} | {WEIGHTS: zlib.crc32(self._weights.data)}
        parts = self._weight_parts() if in_parts else []
        for name, part in parts or [(WEIGHTS, self._weights)]:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(part.data)
        version = 4 if self.manifest.ranges else 3 if parts else 2  # the oldest that can hold it
        update = {"checksums": checksums, "parts": [name for name, _ in parts], "format_version": version}
        (folder / MANIFEST).write_text(self.manifest.model_copy(update=update).model_dump_json())
        if standalone:
            add_standalone(folder, self.manifest, self.signature, self.example, self.source)

    def _weight_parts(self) -> list[tuple[str, np.ndarray]]:
        """Cut the block before and after each large weight, and name each part for its content."""
        spans = [(start, start + size * np.dtype(dtype).itemsize) for start, size, dtype in self.manifest.weights]
        cuts = sorted({edge for start, end in spans if end - start >= PART_BYTES for edge in (start, end)})
        parts = [each for each in np.split(self._weights, cuts) if each.size]
        return [(f"{PARTS}/{hashlib.sha256(each.data).hexdigest()[:24]}.bin", each) for each in parts]

    @classmethod
    def load(cls, folder: str | Path) -> "Program":
        """Open an export. A damaged folder, or any other, raises InputError."""
        folder = Path(folder)
        manifest = read_manifest(folder)
        with as_input_error(f"{folder} is not a whole exported program", OSError, ValueError, RuntimeError):
            paths = [folder / name for name in manifest.parts or [WEIGHTS]]
            weights, filled = aligned_bytes(sum(path.stat().st_size for path in paths)), 0
            for path in paths:
                with path.open("rb") as file:
                    filled += file.readinto(weights[filled:].data)
            label = f"{PARTS}/" if manifest.parts else WEIGHTS
            if any(start + size * np.dtype(dtype).itemsize > weights.size for start, size, dtype in manifest.weights):
                raise ValueError(f"{label} is cut short")
            for name, wanted in manifest.checksums.items():
                if (zlib.crc32(weights.data) if name == WEIGHTS else checksum(folder / name)) != wanted:
                    raise ValueError(f"{label if name == WEIGHTS else name} is damaged: it is not as it was written")
            library = Library.read(folder, parse_target(manifest.target))
            example = Example.load(folder / EXAMPLE) if (folder / EXAMPLE).exists() else None
            return cls(library, manifest, weights, example)

    @functools.cached_property
    def _device(self) -> Any:
        require_runnable(self.target, self.library.holds_source)
        return tvm.device(self.target.get_target_device_type())

    @functools.cached_property
    def _weight_tensors(self) -> list[Any]:
        if is_gpu(self.target):
            return [tvm.runtime.tensor(view, self._device) for view in self.weights]
        return [tvm.runtime.from_dlpack(view) for view in self.weights]
