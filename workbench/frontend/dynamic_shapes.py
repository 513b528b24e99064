"""Compiles a model whose shapes vary, for its example. `specialising` compiles the other sizes later."""

from dataclasses import replace
from typing import Any

from workbench.common.errors import InputError
from workbench.common.precisions import INT8
from workbench.compiler.choices import STRASSEN
from workbench.frontend import compiling
from workbench.frontend.compiling import Settings
from workbench.frontend.models.files import FlatCall
from workbench.frontend.models.importing import export
from workbench.frontend.models.size_guards import guards_of
from workbench.frontend.models.sources import Source, TorchSource
from workbench.frontend.models.symbolic import input_sizes, save_graph
from workbench.frontend.varying import VaryingProgram
from workbench.runtime.manifest import GRAPH
from workbench.runtime.private_folder import PrivateFolder
from workbench.runtime.ranges import Ranges
from workbench.runtime.runnable import reason_not_runnable
from workbench.runtime.targets import is_gpu


def varying_program(source: Source, settings: Settings, dynamic_shapes: Any, pretuned: bool) -> VaryingProgram | None:
    """Return None if the shapes are fixed. `dynamic_shapes=False` fixes those of a dynamic export too."""
    if dynamic_shapes is False:
        return None
    module = source.module if isinstance(source, TorchSource) else None
    if dynamic_shapes is not None and (module is None or isinstance(module, FlatCall)):
        raise InputError(
            "dynamic_shapes: applies to a torch module; an export brings its own, and other models have none"
        )
    if dynamic_shapes is None and not (isinstance(module, FlatCall) and input_sizes(module.exported())):
        return None
    assert module is not None
    if obstacle := _obstacle(source, settings):
        raise InputError(
            f"dynamic_shapes: shapes cannot vary {obstacle}. "
            "Pass dynamic_shapes=False for a program that takes only the example's shapes"
        )
    exported = module.exported() if isinstance(module, FlatCall) else export(module, source.inputs, dynamic_shapes)
    if not (sizes := input_sizes(exported)):
        return None
    ranges = Ranges(inputs=sizes, dtype=settings.dtype, check=settings.check, pretuned=pretuned)
    ranges.require(tuple(each.shape for each in source.inputs))
    symbolic, folder = TorchSource(module, source.inputs, exported), PrivateFolder()
    # Strassen's algorithm suits only long inputs, so short ones would need a second copy of the weights.
    example = compiling.compile(symbolic, replace(settings, disabled=(*settings.disabled, STRASSEN)))
    ranges.guards = guards_of(symbolic, sizes, has_module=not isinstance(module, FlatCall))
    save_graph(symbolic, folder.path / GRAPH)
    return VaryingProgram(example, ranges, folder)


def _obstacle(source: Source, settings: Settings) -> str | None:
    obstacles = {
        "on another device than this machine's CPU": is_gpu(settings.target) or reason_not_runnable(settings.target),
        "in int8": settings.dtype == INT8,
        "with kernels or passes of your own": source.kernels.kernels or settings.passes,
    }
    return next((name for name, applies in obstacles.items() if applies), None)
