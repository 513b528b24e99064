"""`workbench.load`, and programs whose shapes vary. A new size is compiled on its first call."""

import shutil
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from workbench.common.errors import CheckError, InputError, RunError, as_input_error
from workbench.common.files import PrivateFolder
from workbench.runtime.arrays import as_array, resized
from workbench.runtime.example import Example
from workbench.runtime.manifest import EXAMPLE, GRAPH, RANGES, SIZES
from workbench.runtime.program import Program
from workbench.runtime.ranges import Ranges, Shapes
from workbench.runtime.threads import fork_safe_lock

MAX_OPEN = 16  # how many sizes stay in memory; the others are loaded from disk again
COMPILE_SECONDS = 3600
COMPILER = "workbench.frontend.specialising"  # the fork server imports it once, which saves seconds on each new size


class LoadedProgram(Program):
    """A program that was read from a folder, perhaps by a process that has not imported the compiler."""

    def source(self) -> str:
        import workbench.compiler.backends  # noqa: F401  # this registers the pipelines that generate the code again

        return super().source()


class VaryingProgram(LoadedProgram):
    """The program for the example's shapes. It passes other sizes to programs that borrow its weights."""

    def __init__(self, example: Program, ranges: Ranges, folder: PrivateFolder) -> None:
        """`folder` holds the graph, and a folder under `sizes` for each size that has been met."""
        super().__init__(example.library, example.manifest, example._weights, example.example)
        self.ranges, self._kept, self._folder = ranges, folder, folder.path
        self._own = tuple(tuple(spec.shape) for spec in self.manifest.inputs if spec)
        self._open: dict[Shapes, Program] = {}
        self._specialising = fork_safe_lock()

    def for_inputs(self, *inputs: Any) -> Program:
        if (shapes := tuple(tuple(np.shape(each)) for each in inputs)) == self._own:
            return self
        with self._specialising:
            # The dict is ordered from the least recently used size to the most.
            program = self._open.pop(shapes) if shapes in self._open else self._opened(shapes, inputs)
            self._open[shapes] = program
            if len(self._open) > MAX_OPEN:
                del self._open[next(iter(self._open))]
        return program

    def write(self, folder: Path, in_parts: bool = False) -> None:
        shutil.copyfile(self._folder / GRAPH, folder / GRAPH)
        (folder / RANGES).write_text(self.ranges.model_dump_json())
        with self._specialising, zipfile.ZipFile(folder / SIZES, "w") as archive:
            for size in filter(self._holds_only_the_example, sorted(self._folder.glob("sizes/[!.]*"))):
                for path in sorted(size.iterdir()):
                    archive.write(path, path.relative_to(self._folder))
        super().write(folder, in_parts)

    def _example_like(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Resize the example to these shapes. Other sizes are built on it, so that none holds a caller's data."""
        assert self.example
        return [resized(own, each.shape) for own, each in zip(self.example.inputs, inputs, strict=True)]

    def _holds_only_the_example(self, size: Path) -> bool:
        inputs = Example.load(size / EXAMPLE).inputs
        return all(a.tobytes() == b.tobytes() for a, b in zip(inputs, self._example_like(inputs), strict=True))

    def _opened(self, shapes: Shapes, inputs: Sequence[Any]) -> Program:
        self.ranges.require(shapes)
        folder = self._folder / "sizes" / "_".join("x".join(map(str, shape)) for shape in shapes)
        if not folder.exists():
            self._specialise(inputs, folder)
        # The VM keeps each block that it has ever needed, and every size needs others.
        tvm.get_global_func("vm.builtin.memory_manager.clear")()
        program = LoadedProgram.load(folder)
        program.lender = self
        return program

    def _specialise(self, inputs: Sequence[Any], folder: Path) -> None:
        """Compile in a worker, so that this process never holds PyTorch, the unpacked weights or LLVM's memory."""
        from workbench.common.workers.worker import WorkerError, call_in_worker

        arrays = []
        for number, (value, spec) in enumerate(zip(inputs, self.manifest.inputs, strict=True)):
            assert spec
            arrays.append(np.array(value, spec.dtype) if type(value) in (bool, int, float) else as_array(value))
            if arrays[-1].dtype != spec.dtype:
                raise InputError(f"input {number} must be {spec.dtype}, got {arrays[-1].dtype}")
        job = self._folder / GRAPH, arrays, self._example_like(arrays), self.manifest, self.ranges, self.digests, folder
        try:
            found = call_in_worker(
                _specialise, *job, timeout=COMPILE_SECONDS, threads=self.threads, with_torch=True, preload=COMPILER
            )
        except WorkerError as error:
            raise RunError(f"compiling for the shapes {folder.name} failed: {error}") from None
        if isinstance(found, Exception):
            raise found
        for message in found:
            warnings.warn(message, stacklevel=6)


def _specialise(*arguments: Any) -> list[str] | Exception:
    """Run in the worker, and return the warnings. An error is returned too, so that it keeps its type."""
    from workbench.frontend.specialising import specialise  # only the worker needs PyTorch and the compiler

    try:
        with warnings.catch_warnings(record=True) as caught:
            specialise(*arguments)
    except (InputError, CheckError) as error:
        return error
    return [str(each.message) for each in caught if each.category is UserWarning]


def load(folder: str | Path) -> Program:
    """Open what `export` wrote. It holds native code, so load only folders that you trust.

    A folder that is damaged or is no export raises InputError, which names the file.
    """
    program, folder = LoadedProgram.load(folder), Path(folder)
    if RANGES not in program.manifest.checksums:
        return program
    kept = PrivateFolder()  # the export may be replaced while the program lives
    with as_input_error(f"{folder} cannot be opened", OSError):
        shutil.copyfile(folder / GRAPH, kept.path / GRAPH)
        shutil.unpack_archive(folder / SIZES, kept.path)
        return VaryingProgram(program, Ranges.model_validate_json((folder / RANGES).read_bytes()), kept)
