"""The JSON files of an export, which describe a program's inputs, weights, kernels and calls."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
import tvm

from workbench.common.errors import as_input_error
from workbench.common.folders import Folder
from workbench.runtime.calling import IndexRange, TensorSpec, WrittenInput
from workbench.runtime.ranges import Ranges, Shapes, value_of
from workbench.runtime.signature import Signature
from workbench.runtime.targets import for_llvm, parse_target

MANIFEST, WEIGHTS, EXAMPLE = "program.json", "weights.bin", "example.npz"
PARTS = "weights"  # the folder that takes the place of weights.bin in format 3
CALLS, CONSTANTS = "calls.json", "constants.npz"  # for OpenCL


class KernelInfo(pydantic.BaseModel):
    family: str
    schedule: Literal["tuned", "default", "fallback", "own"]
    flops: int
    executed_flops: int
    bytes: int
    formulas: dict[str, str] = {}  # for those of the three that vary. The numbers are then the example's
    function: str  # the scheduled TensorIR, in TVM's JSON

    def at(self, numbers: Mapping[str, int]) -> "KernelInfo":
        return self.model_copy(update={key: value_of(formula, numbers) for key, formula in self.formulas.items()})

    @pydantic.field_validator("function")
    @classmethod
    def _without_folders(cls, function: str) -> str:
        """Drop the folders from the source paths that TVMScript stores with each statement."""
        return re.sub(r'("type": ?"ir\.SourceName", ?"data": ?")(?:[^"\\]|\\.)*\\?/', r"\1", function)


class Manifest(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(ser_json_inf_nan="constants")

    format_version: Literal[1, 2, 3, 4] = 2  # 2 added `fixed`, `watched` and `state`, 3 `parts`, and 4 `ranges`
    target: str
    pipeline: str
    needs_little_optimising: bool = False
    inputs: list[TensorSpec | None]
    weights: list[tuple[int, int, str]]  # offset in bytes, elements, dtype
    kernels: dict[str, KernelInfo]
    sites: list[tuple[str, tuple[str, ...], str]]  # kernel, layers, shapes
    in_order: bool
    fixed: dict[int, Any] = {}  # the values that these inputs must have
    watched: list[IndexRange | WrittenInput] = []  # one for each of the tensors that follow the outputs
    state: list[str] = []  # the buffers that each call updates; the first weights are their starting values
    ranges: Ranges | None = None  # where the inputs' shapes vary
    signature: Signature | None = None  # how the model is called, and what it returns
    fresh: list[int] = []  # the results whose memory each call allocates for them alone
    any_alignment: bool = False  # whether its kernels read inputs at any address
    borrowed: dict[int, int] = {}  # the weights that are another program's, each with its number there
    disabled: list[str] = []  # the passes that were switched off
    checksums: dict[str, int] = {}  # CRC-32 of the folder's other files
    parts: list[str] = []  # the files that make up weights.bin, in order

    @property
    def threads(self) -> int:
        return int(json.loads(self.target).get("num-cores", 1))

    @property
    def written(self) -> list[int]:
        """The numbers of the inputs that a call writes into."""
        return [each.input for each in self.watched if isinstance(each, WrittenInput)]

    @property
    def identity(self) -> str:
        """Equal for exports of the same code and weights for the same target, whose times can differ only by noise."""
        files = sorted(item for item in self.checksums.items() if item[0] != EXAMPLE)
        return f"{self.target} {files}" if files else ""

    def at(self, shapes: Shapes) -> "Manifest":
        """Return the manifest with the work and the shapes of a call whose inputs have these shapes."""
        if not self.ranges:
            return self
        numbers = self.ranges.numbers(shapes)
        kernels = {name: kernel.at(numbers) for name, kernel in self.kernels.items()}
        sites = [(*site, re.sub("{(.*?)}", lambda m: str(value_of(m[1], numbers)), text)) for *site, text in self.sites]
        return self.model_copy(update={"kernels": kernels, "sites": sites})

    def lowering(self) -> tvm.transform.PassContext:
        """Return the context in which `pipeline` builds a kernel exactly as the program has it."""
        return tvm.transform.PassContext(disabled_pass=self.disabled)

    @property
    def code_target(self) -> tvm.target.Target:
        """The target for which `pipeline` builds a kernel exactly as the program has it."""
        return for_llvm(parse_target(self.target), self.needs_little_optimising)

    def kernel_module(self) -> tvm.IRModule:
        """Return the scheduled kernels, each under its name."""
        return tvm.IRModule({name: self.kernel(name) for name in self.kernels})

    def kernel(self, name: str) -> tvm.tirx.PrimFunc:
        return tvm.ir.load_json(self.kernels[name].function).with_attr("global_symbol", name)

    def build(self, name: str) -> tvm.runtime.Module:
        """Build one kernel exactly as the program has it. The compiler must have been imported."""
        with self.lowering():
            return tvm.tirx.build(self.kernel(name), self.code_target, pipeline=self.pipeline)

    @property
    def flops(self) -> int:
        return sum(self.kernels[kernel].flops for kernel, _, _ in self.sites)

    @property
    def executed_flops(self) -> int:
        """The FLOPs that are left after Winograd's and Strassen's algorithms have saved some."""
        return sum(self.kernels[kernel].executed_flops for kernel, _, _ in self.sites)

    @property
    def weight_bytes(self) -> int:
        return sum(size * np.dtype(dtype).itemsize for _, size, dtype in self.weights)


class Calls(pydantic.BaseModel):
    """An OpenCL program as a list of calls, for running it without TVM's OpenCL runtime, which the wheel lacks.

    Tensors are numbered. A kernel's parameters give each its shape and memory scope.
    """

    inputs: list[int] = []  # then the weights
    outputs: list[int] = []
    # Of the outputs, with formulas where they vary. The first release's kernels gave them theirs.
    shapes: list[list[int | str]] = []
    calls: list[tuple[str, list[int]]] = []
    unsupported: str | None = None


def read_manifest(folder: Path) -> Manifest:
    with as_input_error(f"{folder} is not an exported program of formats 1 to 4", OSError, ValueError):
        Folder(folder, "export").finish_replacing()
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
