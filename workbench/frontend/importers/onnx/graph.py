"""Runs an ONNX graph node by node. An operator without a rule runs as the function that ONNX defines it by."""

import functools
import inspect
import itertools
import re
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from workbench.frontend.importers.onnx import (  # noqa: F401
    attention,
    flow,
    fused,
    layers,
    maths,
    quantisation,
    recurrent,
    shapes,
    vision,
)
from workbench.frontend.importers.onnx.rules import RULES, FourBits, is_four_bits, torch_type
from workbench.frontend.importers.operands import require
from workbench.frontend.importers.own_kernels import OwnKernels
from workbench.frontend.importers.tracer import dtype_name
from workbench.frontend.importers.tracing import Notes, in_layer
from workbench.frontend.torch_internals import tree_leaves, tree_map_only

Scope = MutableMapping[str, Any]
STANDARD = ("", "ai.onnx")
# Their results need not have their inputs' type.
OWN_TYPES = {"Cast", "CastLike", "BitCast", "EyeLike", "Range", "LayerNormalization", "Loop", "Scan", "SequenceInsert"}
OWN_TYPES |= {"QuantizeLinear", "DequantizeLinear"}
READING_FOUR_BITS = {"DequantizeLinear", "GatherBlockQuantized", "Cast"}
OLDEST_OPSET = 7  # before it, broadcasting had other rules
FROM_START = "workbench.from_start"
NEVER_NEGATIVE = re.compile(r"target=torch\.ops\.aten\.(embedding|gather|scatter|index_select)")


def fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs that a caller must give, which are those that are not weights."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def keep_pytorchs_index_ranges(model: onnx.ModelProto) -> None:
    """In a model that we exported from PyTorch, mark the nodes that must go on refusing negative indices."""
    for node in model.graph.node:
        origin = "".join(each.value for each in node.metadata_props if each.key == "pkg.torch.onnx.fx_node")
        if node.op_type.startswith(("Gather", "Scatter")) and NEVER_NEGATIVE.search(origin):
            node.metadata_props.add(key=FROM_START)


def names_of(node: onnx.NodeProto) -> list[str]:
    """Return the names by which a user's kernel can replace this node. The first is its layer's name."""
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


def _tensor(proto: onnx.TensorProto) -> torch.Tensor | FourBits:
    if is_four_bits(array := numpy_helper.to_array(proto)):
        return FourBits(torch.from_numpy(array.astype("int8")))
    torch_type(proto.data_type)
    return torch.from_numpy(np.array(array))


def _in_float32(run: Callable[..., Any], inputs: list[Any]) -> Any:
    """As in ONNX Runtime, a chain of float16 operators works in float32, and only what leaves it is rounded."""
    float_types = {each.dtype for each in inputs if isinstance(each, torch.Tensor) and each.is_floating_point()}
    if float_types != {torch.float16}:
        return run(*inputs)

    def widened(x: Any) -> Any:
        if getattr(x, "dtype", None) != torch.float16:
            return x
        return x.unrounded if hasattr(x, "unrounded") else x.float()

    def rounded(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32:
            return x
        result = x.half()
        result.unrounded = x
        return result

    return tree_map_only(torch.Tensor, rounded, run(*map(widened, inputs)))


@dataclass
class _Runner:
    model: onnx.ModelProto
    kernels: OwnKernels
    opset: int
    notes: Notes
    layer: str = ""  # inside a function, the name of the node that called it
    bound: dict[str, Any] = field(default_factory=dict)  # that node's attributes

    def graph(self, graph: onnx.GraphProto, scope: Scope) -> list[Any]:
        for tensor in graph.initializer:
            with in_layer(tensor.name, "a weight"):
                scope[tensor.name] = _tensor(tensor)
        self._nodes(graph.node, scope)
        return [scope[value.name] for value in graph.output]

    def _nodes(self, nodes: Sequence[onnx.NodeProto], scope: Scope) -> None:
        for node in nodes:
            layer = self.layer or names_of(node)[0]
            for name in node.input:
                self.notes.used(name)
            with in_layer(layer, node.op_type):
                inputs = [scope[name] if name else None for name in node.input]
                if any(isinstance(each, FourBits) for each in inputs):
                    if node.op_type not in READING_FOUR_BITS:
                        raise NotImplementedError("4-bit integers are supported only as weights that are dequantised")
                    inputs = [each.steps if isinstance(each, FourBits) else each for each in inputs]
                if any(each.key == FROM_START for each in node.metadata_props):
                    require(scope[node.input[1]] >= 0, "an index is negative")
                if (own := self.kernels.first_of(names_of(node))) is None:
                    results = self._node(node, inputs, scope, layer)
                else:
                    results = self._own(own, node, inputs, scope, layer)
                results = results if isinstance(results, tuple) else (results,)
                if any(node.output[len(results) :]):
                    raise NotImplementedError(f"its output number {len(results)} is not supported")
            for name, value in zip(node.output, results, strict=False):
                if name:
                    scope[name] = value
                    self.notes.made(name, layer, value)

    def _own(self, name: str, node: onnx.NodeProto, inputs: list[Any], scope: Scope, layer: str) -> tuple[Any, ...]:
        """Call a user's kernel. A standard operator is traced too, for its shapes, and later dropped as dead code."""
        like, operands = None, [each for each in inputs if each is not None]
        if node.domain in STANDARD and node.op_type in RULES:
            like = tree_leaves(self._node(node, inputs, scope, layer))[: len(node.output)]
        return tuple(self.kernels.call(name, operands, 0, like))

    def _node(self, node: onnx.NodeProto, inputs: list[Any], scope: Scope, layer: str) -> Any:
        given = {a.name: self.bound.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
        attributes = {name: each for name, each in given.items() if each is not None}
        if not (function := RULES.get(node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}")):
            return self._call(node, inputs, attributes, layer)
        parameters = set(inspect.signature(function).parameters)
        if "attributes" not in parameters and (unknown := set(attributes) - parameters):
            raise NotImplementedError(f"its attribute {min(unknown)} is not supported")
        context = {"opset": self.opset, "outputs": len(node.output)}
        values = {name: context[name] for name in parameters & set(context)}
        values |= {name: self._attribute(each, scope) for name, each in attributes.items()}
        while inputs and inputs[-1] is None:
            inputs.pop()
        run = functools.partial(function, **values)
        return run(*inputs) if node.op_type in OWN_TYPES else _in_float32(run, inputs)

    def _attribute(self, attribute: onnx.AttributeProto, scope: Scope) -> Any:
        def subgraph(graph: onnx.GraphProto, *inputs: Any) -> list[Any]:
            inner = ChainMap({value.name: each for value, each in zip(graph.input, inputs, strict=True)}, scope)
            return replace(self, notes=Notes()).graph(graph, inner)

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
        own = {(each.domain, each.name, each.overload): each for each in self.model.functions}
        body, defaults = own.get((node.domain, node.op_type, node.overload)), {}
        if body is None:
            body, defaults = self._definition(node, inputs, attributes)
        defaults |= {each.name: each for each in body.attribute_proto}
        scope = dict(itertools.zip_longest(body.input, inputs[: len(body.input)]))
        opset = _version(body.opset_import, self.opset)
        _Runner(self.model, self.kernels, opset, Notes(), layer, defaults | attributes)._nodes(body.node, scope)
        return tuple(scope.get(name) for name in body.output)

    def _definition(self, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]) -> Any:
        """Return the function by which ONNX defines this node, and the defaults of its attributes."""
        if node.domain not in STANDARD or not onnx.defs.has(node.op_type, self.opset):
            advice = f" in the domain {node.domain}; give it one with kernels={{{node.op_type!r}: kernel}}"
            raise NotImplementedError(f"there is no rule for it{advice if node.domain else ''}")
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}

        def nearest(versions: Sequence[int]) -> int:
            return max((each for each in versions if each <= self.opset), default=min(versions))

        if versions := schema.function_opset_versions:
            return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(nearest(versions))), defaults
        if not (versions := schema.context_dependent_function_opset_versions):
            raise NotImplementedError("there is no rule for it")
        names = ["" if each is None else name for name, each in zip(node.input, inputs, strict=True)]
        call, version = helper.make_node(node.op_type, names, node.output), nearest(versions)
        for name, attribute in attributes.items():
            call.attribute.add().CopyFrom(attribute)
            call.attribute[-1].name = name
        types = [_type_of(each).SerializeToString() for each in inputs]
        text = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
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
