"""An ONNX graph as a source. Its reference is ONNX Runtime, and our importer has no part in it."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from workbench.common.errors import CheckError, InputError, first_line
from workbench.compiler.network import Network
from workbench.frontend.importers.onnx.graph import STANDARD, fed_inputs, names_of, run_model
from workbench.frontend.importers.own_kernels import type_of
from workbench.frontend.importers.tracing import trace
from workbench.frontend.models.onnx_nodes import BYTE_WEIGHTS, NodeRunner, Values, Visit, as_written
from workbench.frontend.models.onnx_runtime import reference_session
from workbench.frontend.models.rounding import InFloat64, Rounding
from workbench.frontend.models.sources import Source
from workbench.frontend.torch_internals import tree_leaves
from workbench.runtime.checking import Arrays, Outputs
from workbench.runtime.private_folder import PrivateFolder

MAX_EVALUATED_BYTES = 256 * 1024  # ONNX's own evaluator loops in Python


class OnnxSource(Source):
    path: Path

    def __init__(self, path: Path, model: onnx.ModelProto, inputs: Arrays, folder: PrivateFolder | None = None) -> None:
        """If the file is temporary, `folder` holds it, and is kept for as long as this source lives."""
        super().__init__(path.name, inputs)
        self.path, self.model, self._folder = path, model, folder
        self.is_quantised = any(re.search("uantize|QLinear|Integer", node.op_type) for node in model.graph.node)

    def identity(self) -> list[str | np.ndarray]:
        graph = self.model.graph
        parts = (*graph.node, *graph.initializer, *graph.sparse_initializer, *graph.input, *graph.output)
        parts += (*self.model.functions, *self.model.opset_import)
        shapes = repr([(each.shape, each.dtype) for each in self.inputs])
        return [shapes, *(np.frombuffer(part.SerializeToString(), np.uint8) for part in parts)]

    def import_network(self) -> Network:
        return trace(lambda inputs, _, notes: run_model(self.model, inputs, notes, self.kernels), self.inputs, {})

    def run(self, inputs: Arrays) -> Outputs:
        if any(node.op_type in BYTE_WEIGHTS for node in self.model.graph.node):
            return self.run_by_node(inputs, as_written)  # which keeps their sums exact
        return self._outputs(self._reference, inputs)

    def onnx_file(self, folder: Path) -> Path:
        return self.path

    def run_with_rounding(self, inputs: Arrays, rounding: Rounding) -> Outputs:
        if isinstance(rounding, InFloat64):
            return ()
        return self.run_by_node(inputs, rounding.run_node) if rounding else self.run(inputs)

    def second_opinion(self, inputs: Arrays) -> Outputs | None:
        weights = sum(each.ByteSize() for each in self.model.graph.initializer)
        if weights + self.path.stat().st_size + sum(each.nbytes for each in inputs) > MAX_EVALUATED_BYTES:
            return None
        try:
            return self._outputs(ReferenceEvaluator(self.model).run, inputs)
        except (InputError, RuntimeError):
            return None

    def run_by_node(self, inputs: Arrays, visit: Visit) -> Outputs:
        return self._outputs(lambda _, feed: self._nodes.run(feed, visit), inputs)

    def intermediates(self, inputs: Arrays, names: Sequence[str]) -> Mapping[str, np.ndarray]:
        found, wanted = {}, set(names)

        def keep(_node: onnx.NodeProto, given: Values, run: Callable[[Values], Values]) -> Values:
            made = run(given)
            found.update({name: made[name] for name in wanted.intersection(made)})
            return made

        self.run_by_node(inputs, keep)
        return found

    @functools.cached_property
    def _nodes(self) -> NodeRunner:
        return NodeRunner(self.model, self._open)

    @functools.cached_property
    def _reference(self) -> Callable[..., Any]:
        return self._open(str(self.path))

    def _open(self, model: str | bytes) -> Callable[..., Any]:
        """Open the model in ONNX Runtime, or in ONNX's slower evaluator if it lacks an operator or a version."""
        try:
            return reference_session(model).run
        except Exception as error:
            try:
                return ReferenceEvaluator(model, new_ops=self._own_operators()).run
            except Exception:
                raise InputError(
                    f"model: ONNX Runtime, the reference, cannot run {self.path}: {first_line(error)}"
                ) from error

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
                return tuple(np.asarray(leaf) for leaf in tree_leaves(run(None, feed)) if leaf is not None)
        except CheckError:
            raise
        except Exception as error:
            raise InputError(
                f"model: the reference cannot run {self.path} on these inputs: {first_line(error)}"
            ) from error
