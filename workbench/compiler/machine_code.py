"""Generates a CPU's machine code in several parts at once. TVM would give all the kernels to one LLVM on one core."""

import tempfile
from concurrent.futures import Executor, Future
from pathlib import Path

import tvm
from tvm import relax, tirx

from workbench.compiler.kernels.kernel import ceil_div
from workbench.runtime.library import Part, linker
from workbench.runtime.targets import is_gpu, is_hexagon

# The parts do not follow the number of cores, so that a model gives the same library on every machine.
FEWEST_KERNELS, KERNELS_PER_PART, MAX_PARTS = 8, 2, 8


def suits_parts(target: tvm.target.Target, kernels: int) -> bool:
    """LLVM's own options are global, so a target that sets one must have LLVM to itself."""
    is_plain = not (is_gpu(target) or is_hexagon(target) or "cl-opt" in target.attrs)
    return kernels >= FEWEST_KERNELS and is_plain and bool(linker(target))


class Parts:
    """Takes kernels as they are scheduled. They are lowered on this thread, as some of the passes are in Python."""

    def __init__(self, target: tvm.target.Target, pipeline: str, kernels: int, pool: Executor) -> None:
        self._target, self._pipeline, self._pool = target, pipeline, pool
        self._size = max(ceil_div(kernels, MAX_PARTS), KERNELS_PER_PART)
        self._names, self._waiting = set[str](), dict[str, tirx.PrimFunc]()
        self._parts: list[Future[Part]] = []

    def add(self, name: str, kernel: tirx.PrimFunc) -> None:
        self._names.add(name)
        self._waiting[name] = kernel.with_attr("global_symbol", name)
        if len(self._waiting) == self._size:
            self._start()

    def take_kernels(self, module: tvm.IRModule) -> tvm.IRModule:
        """As the last Relax pass, leaves only the kernels' names in the module. Relax may have added some kernels."""
        module = module.clone()
        for variable, function in list(module.functions_items()):
            if isinstance(function, tirx.PrimFunc):
                if variable.name_hint not in self._names:
                    self.add(variable.name_hint, function)
                module[variable] = relax.ExternFunc(variable.name_hint)
        self._start()
        return module

    def finished(self) -> list[Part]:
        return [each.result() for each in self._parts]

    def _start(self) -> None:
        if self._waiting:
            lower, finish, _ = tirx.get_tir_pipeline(self._pipeline)
            module = tirx.transform.BindTarget(self._target.with_host(self._target))(tvm.IRModule(self._waiting))
            self._parts.append(self._pool.submit(_generate, finish()(lower(module)), self._target))
            self._waiting = {}


def _generate(module: tvm.IRModule, target: tvm.target.Target) -> Part:
    built = tvm.get_global_func("target.build.llvm")(module, target)
    with tempfile.TemporaryDirectory() as scratch:
        built.write_to_file(str(path := Path(scratch, "part.o")))
        return Part(built, path.read_bytes())
