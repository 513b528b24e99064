"""Runs an ONNX graph node by node. An operator without a rule runs as the function that ONNX defines it by."""

import functools
import inspect
import itertools
import re
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench.frontend.importers.onnx import (  # noqa: F401  # they register their rules
    detection,
    flow,
    layers,
    maths,
    quantised_operators,
    recurrent,
    resizing,
    shapes,
    signals,
)
from workbench.frontend.importers.onnx.rules import RULES, torch_type
from workbench.frontend.importers.operands import require
from workbench.frontend.importers.own_kernels import OwnKernels
from workbench.frontend.importers.tracer import dtype_name
from workbench.frontend.importers.tracing import Notes, in_layer

Scope = MutableMapping[str, Any]
STANDARD = ("", "ai.onnx")
# Their results need not have their inputs' type.
OWN_TYPES = {"Cast", "CastLike", "BitCast", "EyeLike", "Range", "LayerNormalization", "Loop", "Scan", "SequenceInsert"}
OWN_TYPES |= {"QuantizeLinear", "DequantizeLinear"}
OLDEST_OPSET = 7  # before it, broadcasting had other rules
FROM_START = "workbench.from_start"
NEVER_NEGATIVE = re.compile(r"target=torch\.ops\.aten\.(embedding|gather|scatter|index_select)")


def fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def keep_pytorchs_index_ranges(model: onnx.ModelProto) -> None:
    """Marks the nodes of our own export from PyTorch that take negative indices in ONNX, and did not in PyTorch."""
    for node in model.graph.node:
        origin = "".join(each.value for each in node.metadata_props if each.key == "pkg.torch.onnx.fx_node")
        if node.op_type.startswith(("Gather", "Scatter")) and NEVER_NEGATIVE.search(origin):
            node.metadata_props.add(key=FROM_START)


def names_of(node: onnx.NodeProto) -> list[str]:
    """Those by which a user's kernel may replace it."""
    kinds = [f"{node.domain}{mark}{node.op_type}" for mark in ("::", ".") if node.domain]
    return [node.name or f"{node.op_type}({node.output[0]})", *kinds, node.op_type]


def run_model(
    model: onnx.ModelProto, inputs: Sequence[torch.Tensor], notes: Notes, kernels: OwnKernels | None = None
) -> list[torch.Tensor]:
    scope = {value.name: tensor for value, tensor in zip(fed_inputs(model), inputs, strict=True)}
    if _version(model.opset_import) < OLDEST_OPSET:
        with in_layer("(all)", f"operator set {_version(model.opset_import)}"):
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    outputs = _Runner(model, kernels or OwnKernels(), _version(model.opset_import), notes).graph(model.graph, scope)
    for value in model.graph.output:
        notes.used(value.name)
    return [leaf for leaf in tree_leaves(outputs) if leaf is not None]


def _version(imports: Sequence[onnx.OperatorSetIdProto], default: int = OLDEST_OPSET) -> int:
    return next((each.version for each in imports if each.domain in STANDARD), default)


def _tensor(proto: onnx.TensorProto) -> torch.Tensor:
    torch_type(proto.data_type)
    return torch.from_numpy(np.array(numpy_helper.to_array(proto)))


@functools.cache
def _parameters(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)


def _in_float32(run: Callable[..., Any], inputs: list[Any]) -> Any:
    """As in ONNX Runtime, a chain of float16 operators works in float32, and only what leaves it is rounded."""
    if {each.dtype for each in inputs if isinstance(each, torch.Tensor) and each.is_floating_point()} != {
        torch.float16
    }:
        return run(*inputs)

    def widened(x: Any) -> Any:
        if getattr(x, "dtype", None) != torch.float16:
            return x
        return x.unrounded if hasattr(x, "unrounded") else x.float()

    def rounded(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32:
            return x
        (result := x.half()).unrounded = x
        return result

    return tree_map_only(torch.Tensor, rounded, run(*map(widened, inputs)))


class _Runner:
    def __init__(
        self,
        model: onnx.ModelProto,
        kernels: OwnKernels,
        opset: int,
        notes: Notes,
        layer: str = "",
        bound: dict[str, Any] | None = None,
    ) -> None:
        """Within a function, `layer` is the node that called it, and `bound` holds that node's attributes."""
        self._model, self._opset, self._notes, self._layer, self._bound = model, opset, notes, layer, bound or {}
        self._kernels = kernels

    def graph(self, graph: onnx.GraphProto, scope: Scope) -> list[Any]:
        for tensor in graph.initializer:
            with in_layer(tensor.name, "a weight"):
                scope[tensor.name] = _tensor(tensor)
        self._nodes(graph.node, scope)
        return [scope[value.name] for value in graph.output]

    def _nodes(self, nodes: Sequence[onnx.NodeProto], scope: Scope) -> None:
        for node in nodes:
            layer = self._layer or names_of(node)[0]
            for name in node.input:
                self._notes.used(name)
            with in_layer(layer, node.op_type):
                inputs, own = (
                    [scope[name] if name else None for name in node.input],
                    self._kernels.first_of(names_of(node)),
                )
                if any(each.key == FROM_START for each in node.metadata_props):
                    require(scope[node.input[1]] >= 0, "an index is negative")
                results = (
                    self._node(node, inputs, scope, layer)
                    if own is None
                    else self._own(own, node, inputs, scope, layer)
                )
                results = results if isinstance(results, tuple) else (results,)
                if any(node.output[len(results) :]):
                    raise NotImplementedError(f"its output number {len(results)} is not supported")
            for name, value in zip(node.output, results, strict=False):
                if name:
                    scope[name] = value
                    self._notes.made(name, layer, value)

    def _own(self, name: str, node: onnx.NodeProto, inputs: list[Any], scope: Scope, layer: str) -> tuple[Any, ...]:
        """A standard operator is traced too, for its shapes. Nothing reads its results, so it is dropped."""
        like, operands = None, [each for each in inputs if each is not None]
        if node.domain in STANDARD and node.op_type in RULES:
            like = tree_leaves(self._node(node, inputs, scope, layer))[: len(node.output)]
        return tuple(self._kernels.call(name, operands, 0, like))

    def _node(self, node: onnx.NodeProto, inputs: list[Any], scope: Scope, layer: str) -> Any:
        given = {
            each.name: self._bound.get(each.ref_attr_name) if each.ref_attr_name else each for each in node.attribute
        }
        attributes = {name: each for name, each in given.items() if each is not None}
        if not (function := RULES.get(node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}")):
            return self._call(node, inputs, attributes, layer)
        if unknown := set(attributes) - _parameters(function):
            raise NotImplementedError(f"its attribute {min(unknown)} is not supported")
        values = {name: self._attribute(each, scope) for name, each in attributes.items()}
        context = {"opset": self._opset, "outputs": len(node.output)}
        while inputs and inputs[-1] is None:
            inputs.pop()
        values = {name: context[name] for name in _parameters(function) & set(context)} | values
        run = functools.partial(function, **values)
        return run(*inputs) if node.op_type in OWN_TYPES else _in_float32(run, inputs)

    def _attribute(self, attribute: onnx.AttributeProto, scope: Scope) -> Any:
        def subgraph(graph: onnx.GraphProto, *inputs: Any) -> list[Any]:
            inner = ChainMap({value.name: each for value, each in zip(graph.input, inputs, strict=True)}, scope)
            return _Runner(self._model, self._kernels, self._opset, Notes(), self._layer, self._bound).graph(
                graph, inner
            )

        def converted(value: Any) -> Any:
            match value:
                case bytes():
                    return value.decode()
                case onnx.TensorProto():
                    return _tensor(value)
                case onnx.GraphProto():
                    return functools.partial(subgraph, value)
                case list():
                    return [converted(each) for each in value]
            return value

        return converted(helper.get_attribute_value(attribute))

    def _call(self, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any], layer: str) -> tuple[Any, ...]:
        own = (
            each
            for each in self._model.functions
            if (each.domain, each.name, each.overload) == (node.domain, node.op_type, node.overload)
        )
        body, defaults = next(own, None), {}
        if body is None:
            body, defaults = self._definition(node, inputs, attributes)
        defaults |= {each.name: each for each in body.attribute_proto}
        scope = dict(itertools.zip_longest(body.input, inputs[: len(body.input)]))
        inner = _Runner(
            self._model, self._kernels, _version(body.opset_import, self._opset), Notes(), layer, defaults | attributes
        )
        inner._nodes(body.node, scope)
        return tuple(scope.get(name) for name in body.output)

    def _definition(self, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]) -> Any:
        """The standard's function for this node, and its attributes' defaults."""
        if node.domain not in STANDARD or not onnx.defs.has(node.op_type, self._opset):
            advice = f" in the domain {node.domain}; give it one with kernels={{{node.op_type!r}: kernel}}"
            raise NotImplementedError(f"there is no rule for it{advice * bool(node.domain)}")
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}

        def nearest(versions: Sequence[int]) -> int:
            return max((each for each in versions if each <= self._opset), default=min(versions))

        if versions := schema.function_opset_versions:
            return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(nearest(versions))), defaults
        if not (versions := schema.context_dependent_function_opset_versions):
            raise NotImplementedError("there is no rule for it")
        call = helper.make_node(
            node.op_type,
            [name * (each is not None) for name, each in zip(node.input, inputs, strict=True)],
            node.output,
        )
        for name, attribute in attributes.items():
            call.attribute.add().CopyFrom(attribute)
            call.attribute[-1].name = name
        types = [_type_of(each).SerializeToString() for each in inputs]
        text = schema.get_context_dependent_function_with_opset_version(
            nearest(versions), call.SerializeToString(), types
        )
        if not text:
            raise NotImplementedError("ONNX does not define it for these inputs")
        return onnx.FunctionProto.FromString(text), defaults


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0]))
    if value is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype_name(value.dtype))), shape)
