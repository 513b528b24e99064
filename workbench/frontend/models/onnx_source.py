"""An ONNX graph as a source. Its reference is ONNX Runtime, and our importer has no part in it."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from workbench.common.errors import CheckError, InputError, first_line
from workbench.common.files import PrivateFolder
from workbench.common.precisions import INT4, INT8
from workbench.compiler.network import Network
from workbench.frontend.importers.onnx.graph import STANDARD, fed_inputs, names_of, run_model
from workbench.frontend.importers.onnx.rules import is_four_bits
from workbench.frontend.importers.own_kernels import type_of
from workbench.frontend.importers.tracing import trace
from workbench.frontend.models.onnx_files import names_read
from workbench.frontend.models.onnx_nodes import ROUNDED_DATA, Values, accuracy_level, exact_form, is_inexact
from workbench.frontend.models.onnx_runtime import reference_session
from workbench.frontend.models.rounding import InFloat64, Rounding
from workbench.frontend.models.sources import Source
from workbench.runtime.checking import Arrays, Outputs
from workbench.runtime.signature import Signature
from workbench.runtime.structure import NamedOutputs, flatten

Visit = Callable[[onnx.NodeProto, Values], None]

MAX_EVALUATED_BYTES = 256 * 1024  # ONNX's own evaluator loops in Python
TAKING_EMPTY_PAST = ("Concat", "Shape", "Attention", "MultiHeadAttention", "GroupQueryAttention")


class OnnxSource(Source):
    path: Path

    def __init__(
        self,
        path: Path,
        model: onnx.ModelProto,
        inputs: Arrays,
        signature: Signature,
        folder: PrivateFolder | None = None,
    ) -> None:
        """If the file is temporary, `folder` holds it, and is kept for as long as this source lives."""
        super().__init__(path.name, inputs, signature)
        self.path, self.model, self._folder = path, model, folder
        kinds = " ".join(node.op_type for node in model.graph.node)
        self.quantised_to = INT4 if "NBits" in kinds else INT8 if re.search("uantize|QLinear|Integer", kinds) else ""
        self.rounding_layers = [names_of(each)[0] for each in model.graph.node if accuracy_level(each) == ROUNDED_DATA]
        self._weight_names = {each.name for each in model.graph.initializer}
        self._node_sessions: dict[Any, Callable[..., Any]] = {}

    def identity(self) -> list[str | np.ndarray]:
        graph = self.model.graph
        parts = (*graph.node, *graph.initializer, *graph.sparse_initializer, *graph.input, *graph.output)
        parts += (*self.model.functions, *self.model.opset_import)
        shapes = repr([(each.shape, each.dtype) for each in self.inputs])
        return [shapes, *(np.frombuffer(part.SerializeToString(), np.uint8) for part in parts)]

    @property
    def declared_shapes(self) -> Sequence[Sequence[int | str]]:
        return list(declared_shapes(self.model).values())

    def import_network(self) -> Network:
        def model(inputs: Any, _weights: Any, notes: Any) -> Any:
            return run_model(self.model, inputs, notes, self.kernels)

        return trace(model, self.inputs, {}, ranges=self.ranges)

    def run(self, inputs: Arrays) -> Outputs:
        if any(map(is_inexact, self.model.graph.node)):
            return self.run_by_node(inputs)
        return self._outputs(self._reference, inputs)

    def layer_names(self) -> Iterator[str]:
        return (names_of(node)[0] for node in self.model.graph.node)

    def onnx_file(self) -> Path:
        return self.path

    def may_be_empty(self, number: int) -> bool:
        """Some of ONNX Runtime's operators crash on an empty tensor. A decoder's past is only joined to the present."""
        name = fed_inputs(self.model)[number].name
        return all(node.op_type in TAKING_EMPTY_PAST for node in self.model.graph.node if name in names_read(node))

    def with_inputs(self, inputs: Arrays) -> Source:
        return OnnxSource(self.path, self.model, inputs, self.signature, self._folder)

    def second_opinion(self, inputs: Arrays) -> Outputs | None:
        weights = sum(each.ByteSize() for each in self.model.graph.initializer)
        if weights + self.path.stat().st_size + sum(each.nbytes for each in inputs) > MAX_EVALUATED_BYTES:
            return None
        try:
            return self._outputs(ReferenceEvaluator(self.model).run, inputs)
        except (InputError, RuntimeError):
            return None

    def run_by_node(
        self, inputs: Arrays, rounding: Rounding = None, replaced: Values | None = None, visit: Visit | None = None
    ) -> Outputs:
        """`visit` sees what each node reads and makes. Later nodes then read any values in `replaced` instead."""
        graph, replacements = self.model.graph, replaced or {}
        weights, outputs = {each.name: each for each in graph.initializer}, [each.name for each in graph.output]
        last_reader = {name: number for number, node in enumerate(graph.node) for name in names_read(node)}

        def run(_names: None, values: Values) -> list[Any]:
            def value_of(name: str) -> Any:
                return values[name] if name in values else numpy_helper.to_array(weights[name])

            for number, node in enumerate(graph.node):
                given = {name: value_of(name) for name in names_read(node) if name in values or name in weights}
                run_node = functools.partial(self.run_node, node)
                made = rounding.run_node(node, given, run_node) if rounding else run_node(given)
                if visit:
                    visit(node, given | made)
                for name, value in made.items():
                    is_replaced = name in replacements and replacements[name].shape == value.shape
                    values[name] = replacements[name] if is_replaced else value
                for name in given:
                    if last_reader[name] == number and name not in outputs:
                        values.pop(name, None)
            return list(map(value_of, outputs))

        return () if isinstance(rounding, InFloat64) else self._outputs(run, inputs)

    def intermediates(self, inputs: Arrays, names: Sequence[str], replaced: Values | None = None) -> Values:
        found, wanted = {}, set(names)

        def keep(node: onnx.NodeProto, values: Values) -> None:
            found.update({name: values[name] for name in wanted.intersection(node.output)})

        self.run_by_node(inputs, None, replaced, keep)
        return found

    def run_node(self, node: onnx.NodeProto, given: Values) -> Values:
        node, given = exact_form(node, given)
        # ONNX Runtime cannot be fed 4-bit weights, and they never change.
        held = [numpy_helper.from_array(each, name) for name, each in given.items() if is_four_bits(each)]
        given = {name: each for name, each in given.items() if not is_four_bits(each)}
        made = list(filter(None, node.output))
        # Some of ONNX Runtime's own operators open only if the sizes of their weights are known.
        sized = given if "EmbedLayerNormalization" in node.op_type else self._weight_names
        inputs = [helper.make_value_info(name, _type_of(value, name in sized)) for name, value in given.items()]
        if (key := (made[0], *(each.SerializeToString() for each in inputs))) not in self._node_sessions:
            graph = helper.make_graph(
                [node], "node", inputs, list(map(helper.make_empty_tensor_value_info, made)), held
            )
            whole = self.model
            part = helper.make_model(
                graph, ir_version=whole.ir_version, opset_imports=whole.opset_import, functions=whole.functions
            )
            self._node_sessions[key] = self._open(part.SerializeToString())
        results = self._node_sessions[key](None, given)
        return {name: np.asarray(each) if np.isscalar(each) else each for name, each in zip(made, results, strict=True)}

    @functools.cached_property
    def _reference(self) -> Callable[..., Any]:
        return self._open(str(self.path))

    def _open(self, model: str | bytes) -> Callable[..., Any]:
        """Open the model in ONNX Runtime, or in ONNX's slower evaluator if it lacks an operator or a version."""
        try:
            return reference_session(model).run
        except Exception as error:
            with contextlib.suppress(Exception):
                return ReferenceEvaluator(model, new_ops=self._own_operators()).run
            cause = first_line(error)
            raise InputError(f"model: ONNX Runtime, the reference, cannot run {self.path}: {cause}") from error

    def _own_operators(self) -> list[type[OpRun]]:
        """Define each custom operator by the reference of the user's kernel, since no runtime knows it."""

        def run(operator: OpRun, *inputs: Any, **_attributes: Any) -> Outputs:
            name = self.kernels.first_of(names_of(operator.onnx_node))
            arrays = [each for each in inputs if each is not None]
            kernel, order = self.kernels.fitting(str(name), list(map(type_of, arrays)), 0)
            return kernel.reference(
                tuple(arrays[at].reshape(shape) for at, (shape, _) in zip(order, kernel.inputs, strict=True))
            )

        defined = {(each.domain, each.name) for each in self.model.functions}
        nodes = [each for each in self.model.graph.node if self.kernels.first_of(names_of(each)) is not None]
        custom = {(each.domain, each.op_type) for each in nodes if each.domain not in STANDARD} - defined
        return [type(name, (OpRun,), {"op_domain": domain, "_run": run}) for domain, name in custom]

    def _outputs(self, run: Callable[..., Any], inputs: Arrays) -> Outputs:
        feed = {value.name: array for value, array in zip(fed_inputs(self.model), inputs, strict=True)}
        try:
            with np.errstate(all="ignore"):
                results = run(None, feed)
        except CheckError:
            raise
        except Exception as error:
            raise InputError(
                f"model: the reference cannot run {self.path} on these inputs: {first_line(error)}"
            ) from error
        names = [each.name for each in self.model.graph.output]
        is_named = len(set(names)) == len(names)
        whole = (
            results[0]
            if len(names) == 1
            else NamedOutputs.of(zip(names, results, strict=True))
            if is_named
            else tuple(results)
        )
        leaves, tree = flatten(whole)
        self._note_outputs(tree)
        return tuple(map(np.asarray, leaves))


def declared_shapes(model: onnx.ModelProto) -> dict[str, list[int | str]]:
    """Return each input's shape. An axis that may vary has its name, or else a question mark."""

    def declared(size: Any) -> int | str:
        return size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or "?"

    return {value.name: list(map(declared, value.type.tensor_type.shape.dim)) for value in fed_inputs(model)}


def _type_of(value: Any, with_sizes: bool) -> onnx.TypeProto:
    if isinstance(value, list):  # a sequence, whose tensors may differ in shape
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(kind, None))
    shape = value.shape if with_sizes else [None] * value.ndim
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
