"""Compiles a model whose shapes vary, for its example. `specialising` compiles the other sizes later."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.common.errors import InputError, as_input_error
from workbench.common.files import PrivateFolder
from workbench.common.precisions import INT8
from workbench.compiler.choices import STRASSEN
from workbench.frontend import compiling
from workbench.frontend.compiling import Settings
from workbench.frontend.models.files import FlatCall, save_without_paths
from workbench.frontend.models.importing import export
from workbench.frontend.models.size_guards import guards_of, input_sizes
from workbench.frontend.models.sources import Source, TorchSource
from workbench.frontend.torch_internals import set_call_signature, tree_structure
from workbench.frontend.varying import VaryingProgram
from workbench.runtime.manifest import GRAPH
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
    obstacles = {
        "on another device than this machine's CPU": is_gpu(settings.target) or reason_not_runnable(settings.target),
        "in int8": settings.dtype == INT8,
        "with kernels or passes of your own": source.kernels.kernels or settings.passes,
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):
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
    _save_graph(symbolic, folder.path / GRAPH)
    return VaryingProgram(example, ranges, folder)


def _save_graph(source: TorchSource, path: Path) -> None:
    """Save the graph with plain tuples as inputs and outputs, so that reading it needs none of the model's classes."""
    program = copy.copy(source.decomposed)
    whole, *_ = program.module_call_graph
    count = len(program.graph_signature.user_outputs)
    takes, gives = tree_structure((tuple(range(len(source.inputs))), {})), tree_structure(tuple(range(count)))
    set_call_signature(program, replace(whole.signature, in_spec=takes, out_spec=gives, forward_arg_names=None))
    with as_input_error("model: PyTorch cannot save its graph, as varying shapes need", Exception):
        save_without_paths(program, path)
