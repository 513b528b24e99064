"""Puts a user's kernels in place of layers and operators while a model is traced."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import tvm
from torch.fx import Node
from tvm import relax, tirx

from workbench.common.errors import InputError
from workbench.common.validation import nearest
from workbench.compiler.kernels.function import OWN_FLOPS, signature
from workbench.frontend.importers.tracer import tracer
from workbench.frontend.torch_internals import schema_of, tree_leaves
from workbench.runtime.checking import Outputs

OPAQUE = 8  # as an `op_pattern`, it keeps TVM from fusing a function with others
Type = tuple[tuple[int, ...], str]


@dataclass(frozen=True)
class OwnKernel:
    function: tirx.PrimFunc  # scheduled, with its inputs first
    input_count: int
    flops: int
    reference: Callable[[Outputs], Outputs]  # for an operator that the model's own runtime lacks

    @property
    def inputs(self) -> list[Type]:
        return signature(self.function.params)[: self.input_count]

    @property
    def outputs(self) -> list[Type]:
        return signature(self.function.params)[self.input_count :]

    def in_network(self) -> tirx.PrimFunc:
        marks = {OWN_FLOPS: self.flops, "tirx.is_scheduled": True, "op_pattern": OPAQUE}
        return self.function.without_attr("global_symbol").with_attrs(marks)


class OwnKernels:
    """A user's kernels, by the name of what they replace. If a name has several, the first that fits is used."""

    def __init__(self, kernels: Mapping[str, Sequence[OwnKernel]] | None = None) -> None:
        self.kernels = dict(kernels or {})
        self._offered: set[str] = set()
        self._used: set[str] = set()

    def identity(self) -> list[str]:
        return [name + tvm.ir.save_json(each.function) for name, some in self.kernels.items() for each in some]

    def first_of(self, names: Sequence[str]) -> str | None:
        if not self.kernels:
            return None
        self._offered.update(names)
        return next((name for name in names if name in self.kernels), None)

    def require_all_used(self) -> None:
        for name in self.kernels.keys() - self._used:
            if name in self._offered:
                raise InputError(f"kernels: {name!r} lies inside something that another kernel replaces")
            hint = f"; the nearest is {nearest(name, sorted(self._offered))!r}" if self._offered else ""
            raise InputError(f"kernels: the model has no layer or operator {name!r}{hint}")

    def fitting(self, name: str, operands: Sequence[Type], required: int) -> tuple[OwnKernel, list[int]]:
        """Return a kernel that fits, and the operand for each of its inputs. It must use the first `required`."""
        for kernel in self.kernels[name]:
            order = _matched(kernel.inputs, operands)
            if order is not None and set(range(required)) <= set(order):
                return kernel, order
        takes = " or ".join(_shown(each.inputs) for each in self.kernels[name])
        raise InputError(f"kernels: {name!r} reads {_shown(operands)}, and its kernel takes {takes}")

    def call(self, name: str, operands: Sequence[torch.Tensor], required: int, like: Sequence[Any] | None) -> list[Any]:
        """Emits the call. `like` holds tensors of the shapes and types that the model expects, where it says."""
        if any(not isinstance(size, int) for each in (*operands, *(like or ())) for size in each.shape):
            raise InputError(
                f"kernels: {name!r} has a size that varies or depends on data, and a kernel's sizes are fixed"
            )
        kernel, order = self.fitting(name, list(map(type_of, operands)), required)
        wanted = kernel.outputs if like is None else list(map(type_of, like))
        if (places := _matched(wanted, kernel.outputs)) is None:
            raise InputError(f"kernels: {name!r} gives {_shown(wanted)}, and its kernel {_shown(kernel.outputs)}")
        active, types = tracer(), [relax.TensorType(*each) for each in kernel.outputs]
        inputs = zip(order, kernel.inputs, strict=True)
        arguments = [active.value(operands[at].reshape(shape)) for at, (shape, _) in inputs]
        function = active.builder.add_func(kernel.in_network(), "own_" + re.sub(r"\W", "_", name, flags=re.ASCII))
        call = active.builder.emit(relax.call_tir(function, arguments, types if len(types) > 1 else types[0]))
        active.layers[call.name] = active.layer
        results = [active.emit(call[number] if len(types) > 1 else call) for number in range(len(types))]
        self._used.add(name)
        return [results[at].reshape(shape) for at, (shape, _) in zip(places, wanted, strict=True)]

    def in_module(self, module: tvm.IRModule) -> tvm.IRModule:
        """Replace the named PrimFuncs of a Relax module by kernels with the same parameters."""
        module = module.clone()
        for variable, function in list(module.functions_items()):
            if isinstance(function, tirx.PrimFunc) and (name := self.first_of([variable.name_hint])) is not None:
                wanted = signature(function.params)
                if not (found := [each for each in self.kernels[name] if each.inputs + each.outputs == wanted]):
                    raise InputError(f"kernels: {name!r} has the parameters {_shown(wanted)}, and its kernel does not")
                module[variable] = found[0].in_network()
                self._used.add(name)
        return module


@dataclass(frozen=True)
class Region:
    """A part of an exported PyTorch graph that a kernel replaces: one call of a module, or one operator."""

    name: str  # of its kernel
    layer: str
    nodes: list[Node]

    def operands(self, weights: set[str]) -> tuple[list[Node], int]:
        """Return the tensors that the region reads, and how many of them a kernel must take.

        For an operator they are in the order of its arguments. For a module, its inputs come before its weights.
        """
        inside = set(self.nodes)
        read = [each for node in self.nodes for each in node.all_input_nodes if each not in inside]
        tensors = [each for each in dict.fromkeys(read) if isinstance(each.meta.get("val"), torch.Tensor)]
        if self.name != self.layer:
            leaves = tree_leaves((self.nodes[0].args, self.nodes[0].kwargs))
            arguments = [each for each in leaves if isinstance(each, Node) and each in tensors]
            return arguments, len(arguments)
        ordered = sorted(tensors, key=lambda each: (each.name in weights, each))
        return ordered, sum(each.name not in weights for each in tensors)

    def results(self) -> list[Node]:
        inside = set(self.nodes)
        return [node for node in self.nodes if not inside.issuperset(node.users)]


def find_regions(graph: torch.fx.Graph, kernels: OwnKernels, layer_of: Callable[[Node], str]) -> dict[Node, Region]:
    members: dict[tuple[str, str, object], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op != "call_function" or not kernels.kernels:
            continue
        calls = {path: call for call, (path, _) in node.meta.get("nn_module_stack", {}).items()}
        names = [*calls, layer_of(node)]
        if schema := schema_of(node.target):
            namespace, _, short = schema.name.partition("::")
            names += [schema.name, f"{namespace}.{short}", *([] if namespace == "aten" else [short])]
        if (name := kernels.first_of(names)) is not None:
            members[(name, name, calls[name]) if name in calls else (name, layer_of(node), node)].append(node)
    regions = [Region(name, layer, nodes) for (name, layer, _), nodes in members.items()]
    return {node: region for region in regions for node in region.nodes}


def type_of(tensor: Any) -> Type:
    return tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")


def _matched(wanted: Sequence[Type], offered: Sequence[Type]) -> list[int] | None:
    """Pair each wanted type with the first unused one of the same shape, or else of the same size as a matrix."""

    def as_matrix(kind: Type) -> tuple[Any, ...]:
        sizes = [size for size in kind[0] if size > 1]
        return math.prod(sizes[:-1]), sizes[-1:], kind[1]

    found: dict[int, int] = {}
    for form in (lambda kind: kind, as_matrix):
        for number, kind in enumerate(wanted):
            free = [at for at, other in enumerate(offered) if at not in found.values() and form(other) == form(kind)]
            if free and number not in found:
                found[number] = free[0]
    return [found[number] for number in range(len(wanted))] if len(found) == len(wanted) else None


def _shown(types: Sequence[Type]) -> str:
    return "(" + ", ".join(f"{dtype} {list(shape)}" for shape, dtype in types) + ")"
