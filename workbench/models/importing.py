"""Imports PyTorch programs and ONNX graphs into Relax, remembering which layer each operator came from."""

import contextlib
import io
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import tvm
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from workbench.compiler.network import Network, as_array
from workbench.errors import InputError, first_line
from workbench.models.importer_gaps import converters, decompositions

WAY_OUT = "Replace it in the model, or try the other file format (.pt2 or .onnx), whose importer differs"


def export(module: torch.nn.Module, inputs: Sequence[Any]) -> torch.export.ExportedProgram:
    """The module as it behaves in evaluation mode. Its own mode is left as it was."""
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        return torch.export.export(module, tuple(torch.tensor(as_array(value)) for value in inputs))
    except Exception as error:
        raise InputError(f"model: torch.export cannot trace it on these inputs: {first_line(error)}") from error
    finally:
        for part, training in modes.items():
            part.training = training


def import_program(program: torch.export.ExportedProgram) -> Network:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        program = program.run_decompositions(decompositions())
    program.graph.eliminate_dead_code()
    importer, layers = ExportedProgramImporter(), dict[str, str]()
    importer.update_convert_map(converters(importer))
    for node in program.graph.nodes:
        if node.op == "call_function" and node.target.__name__ not in importer.convert_map:
            raise InputError(f"model: layer {_layer(node)} uses {node.target}, which TVM cannot import. {WAY_OUT}.")

    def labelled(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def run(node: torch.fx.Node) -> Any:
            try:
                result = convert(node)
            except Exception as error:
                cause = f"TVM cannot import {node.target} in layer {_layer(node)}: {first_line(error)}"
                raise InputError(f"model: {cause}. {WAY_OUT}.") from error
            if isinstance(result, tvm.ir.Var):
                layers.setdefault(result.name, _layer(node))
            return result

        return run

    importer.convert_map = {name: labelled(convert) for name, convert in importer.convert_map.items()}
    module = importer.from_exported_program(program, True, False, False, None)
    module["main"] = module["main"].without_attr("params").without_attr("num_input")
    names = program.graph_signature.inputs_to_parameters
    return Network(module, {name: as_array(program.state_dict[source]) for name, source in names.items()}, layers)


def _layer(node: torch.fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1] if paths and paths[-1] else re.sub(r"_default", "", node.name)


def import_onnx(model: Any, inputs: dict[str, np.ndarray]) -> Network:
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

    layers: dict[str, str] = {}

    class Importer(ONNXGraphImporter):
        def _convert_operator(self, op_name: str, inputs: Any, attrs: dict[str, Any], opset: int) -> Any:
            layer = attrs["tvm_custom"]["name"] or op_name
            try:
                result = super()._convert_operator(op_name, inputs, attrs, opset)
            except Exception as error:
                raise InputError(
                    f"model: TVM cannot import {op_name} in {layer}: {first_line(error)}. {WAY_OUT}."
                ) from error
            if isinstance(result, tvm.ir.Call):
                result = self.bb.emit(result)
            if isinstance(result, tvm.ir.Var):
                layers.setdefault(result.name, layer)
            return result

    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 1)
    importer = Importer({name: list(value.shape) for name, value in inputs.items()}, "float32")
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")  # it warns of each name that it changes, and prints each error
            return Network(importer.from_onnx(model.graph, opset), {}, layers)
    except tvm.error.OpNotImplemented as error:
        raise InputError(f"model: {first_line(error)}. {WAY_OUT}.") from error
