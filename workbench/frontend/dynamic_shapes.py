"""Decides which axes of a model's inputs vary: by `dynamic_shapes`, an export's ranges or an ONNX file's names."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from workbench.common.errors import CheckError, InputError, first_line
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.frontend import compiling
from workbench.frontend.compiling import Settings
from workbench.frontend.models.arguments import Exported
from workbench.frontend.models.importing import export
from workbench.frontend.models.size_guards import guards_of, input_sizes, with_empty_axes
from workbench.frontend.models.sources import Source, TorchSource
from workbench.frontend.torch_internals import tree_leaves
from workbench.runtime.arrays import resized, shapes_of
from workbench.runtime.checking import Arrays
from workbench.runtime.program import Program
from workbench.runtime.ranges import Ranges, Size
from workbench.runtime.targets import is_hexagon


def at_any_size(
    source: Source, dynamic_shapes: Any, settings: Settings, prepare: Callable[[Source], Source]
) -> Program:
    """Compile the prepared source for all the sizes that it declares. `dynamic_shapes=False` keeps the example's.

    A file's axes are only an offer. Its program has fixed shapes if the user's tuning records are for those, or
    if it cannot be compiled otherwise.
    """
    if "adreno" in settings.target.keys or is_hexagon(settings.target):
        if dynamic_shapes not in (None, False):
            raise InputError("dynamic_shapes: shapes cannot vary on Adreno or Hexagon")
        dynamic_shapes = False
    if (varying := with_ranges(source, dynamic_shapes)) is source:
        return compiling.compile(prepare(source), settings)
    if dynamic_shapes is not None:
        program = compiling.compile(prepare(varying), settings)
        return program if torch.export.Dim.AUTO in tree_leaves(dynamic_shapes) else _as_declared(program)
    try:
        if _has_records(varying := prepare(varying), settings):
            return compiling.compile(varying, settings)
        return compiling.compile(prepare(source), settings)
    except (InputError, CheckError) as error:
        program, why = compiling.compile(prepare(source), settings), first_line(error)
    warnings.warn(f"The program takes only the example's shapes. With the file's axes varying: {why}", stacklevel=3)
    return program


def _as_declared(program: Program) -> Program:
    if program.manifest.ranges and (fixed := program.manifest.ranges.fixed_by):
        (axis, layer), *_ = fixed.items()
        raise InputError(f"dynamic_shapes: {axis} cannot vary, since layer {layer} needs its size when compiling")
    return program


def _has_records(source: Source, settings: Settings) -> bool:
    """Return whether the user gave no records, or some that fit this source's kernels."""
    if not settings.records.asked_for:
        return True
    tasks = extract_tasks(compiling.plan_of(source, replace(settings, dump=None)))
    found = replace(settings.records, asked_for=False).for_tasks(tasks)
    return any(found.get(name) for name, task in tasks.items() if task.kernel.varies)


def with_ranges(source: Source, dynamic_shapes: Any = None) -> Source:
    """Return a source whose `ranges` say which axes vary, or this one if none does."""
    module = source.module if isinstance(source, TorchSource) else None
    if dynamic_shapes is False:
        return source
    if dynamic_shapes is not None and (module is None or isinstance(module, Exported)):
        raise InputError(
            "dynamic_shapes: applies to a torch module that is not quantised; an export or an ONNX file brings its own"
        )
    if isinstance(module, Exported):
        return _of_export(source, module, module.exported())
    if module is not None and dynamic_shapes is not None:
        marks = source.signature.marks(dynamic_shapes, "dynamic_shapes")
        return _of_export(source, module, export(module, _long_enough(source.inputs, marks), marks, source.signature))
    return _of_names(source)


def _long_enough(inputs: Arrays, dynamic_shapes: Sequence[Any]) -> Arrays:
    """Lengthen the axes that are to vary and have fewer than two elements, which PyTorch would take to be fixed."""
    shapes = [list(each.shape) for each in inputs]
    for shape, marks in zip(shapes, dynamic_shapes, strict=False):
        for axis, mark in (
            marks.items() if isinstance(marks, Mapping) else enumerate(marks if isinstance(marks, Sequence) else ())
        ):
            is_varying = isinstance(mark, torch.export.Dim) or mark == torch.export.Dim.DYNAMIC
            if is_varying and axis in range(-len(shape), len(shape)) and shape[axis] < 2:
                shape[axis] += 2
    return list(map(resized, inputs, shapes))


def _of_export(source: Source, module: torch.nn.Module, exported: torch.export.ExportedProgram) -> Source:
    if not (declared := input_sizes(exported)):
        return source
    varying = TorchSource(module, source.inputs, exported, source.name, source.signature)
    varying.path, varying.kernels = source.path, source.kernels
    varying.ranges = Ranges(
        inputs=declared, guards=guards_of(varying, declared, not isinstance(module, Exported))
    ).renamed()
    varying.ranges = with_empty_axes(varying, varying.ranges)
    varying.ranges.numbers(shapes_of(source.inputs))
    return varying


def _of_names(source: Source) -> Source:
    names: dict[Any, str] = {}

    def size(declared: int | str, place: tuple[int, int], length: int) -> int | Size:
        """Axes vary together if they have the same name, and the same length in the example."""
        if isinstance(declared, int):
            return declared
        name = names.setdefault((declared if declared != "?" else place, length), f"s{len(names)}")
        return Size(name=name, low=0, high=None)

    shapes = enumerate(zip(source.declared_shapes, source.inputs, strict=True))
    sizes = [[size(each, (n, axis), x.shape[axis]) for axis, each in enumerate(shape)] for n, (shape, x) in shapes]
    if not names:
        return source
    varying = source.with_inputs(source.inputs)
    varying.name, varying.kernels = source.name, source.kernels
    varying.ranges = with_empty_axes(varying, Ranges(inputs=sizes))
    return varying
