"""Cuts a graph of PyTorch's into the part that a program computes, and the views and sizes that are taken from that."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from workbench.frontend.torch_internals import assume, formula_of, hint_of

aten = torch.ops.aten


def value_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def split(graph: fx.GraphModule, make: Callable[[fx.GraphModule], Any]) -> fx.GraphModule:
    """Return a graph that calls `make`'s result on all the inputs, and takes the last views itself.

    A view must go on sharing its tensor's memory, since the caller may write into either.
    """
    outside, results = set[fx.Node](), list[fx.Node]()
    for node in (waiting := list(graph.graph.output_node().all_input_nodes)):
        if node.op != "placeholder" and node not in outside and node not in results:
            if _is_view(node) or not isinstance(value_of(node), torch.Tensor):
                outside.add(node)
                waiting += node.all_input_nodes
            else:
                results.append(node)
    inner, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    inner.graph_copy(graph.graph, copies)
    inner.output([copies[each] for each in results])
    inner.eliminate_dead_code()
    has_work = bool(results) or any(each.op == "call_function" for each in inner.nodes)

    outer = fx.Graph()
    copies = {each: outer.node_copy(each) for each in graph.graph.find_nodes(op="placeholder")}
    if has_work:
        program = make(fx.GraphModule(graph, inner))
        computed = outer.call_function(program.__call__, tuple(copies.values()))
        copies |= {each: outer.call_function(operator.getitem, (computed, n)) for n, each in enumerate(results)}
    for node in graph.graph.nodes:
        if node in outside or node.op == "output":
            copies[node] = outer.node_copy(node, copies.__getitem__)
    return fx.GraphModule(graph, outer)


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return getattr(node.target, "is_view", False)


def memory_order(tensor: torch.Tensor) -> list[int] | None:
    """Return the axes from the longest stride to the shortest, or None if that is their own order."""
    strides: list[Any] = [hint_of(each) for each in tensor.stride()]
    if None in strides:
        return None
    spread = [axis for axis, size in enumerate(tensor.shape) if hint_of(size) != 1 and strides[axis]]
    ordered = iter(sorted(spread, key=lambda axis: -strides[axis]))
    order = [next(ordered) if axis in spread else axis for axis in range(tensor.ndim)]
    return None if order == sorted(order) else order


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class FlatGraph(torch.nn.Module):
    """The graph with its weights bound. Its other tensors come and go with their axes in the order of memory.

    A whole number is read from an axis of that size. If no input has one, the caller adds a tensor that does.
    """

    def __init__(self, graph: fx.GraphModule, constants: Mapping[int, Any]) -> None:
        super().__init__()
        self.model = copy.deepcopy(graph)
        for node in self.model.graph.nodes:
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default  # the strides here need not be the caller's
        self.model.recompile()
        nodes = graph.graph.find_nodes(op="placeholder")
        values = {n: value_of(node) for n, node in enumerate(nodes) if node.users and n not in constants}
        tensors = {number: each for number, each in values.items() if isinstance(each, torch.Tensor)}
        self.orders = {number: memory_order(each) for number, each in tensors.items()}
        self.result_orders = [memory_order(value_of(each)) for each in graph.graph.output_node().args[0]]
        self._axes: dict[str, list[tuple[int, int]]] = {}  # of each size that varies
        for number, tensor in tensors.items():
            for axis, size in enumerate(tensor.shape):
                if not isinstance(size, int):
                    self._axes.setdefault(str(formula_of(size)), []).append((number, axis))
        sizes = {n: str(formula_of(each)) for n, each in values.items() if isinstance(each, torch.SymInt)}
        self._sizes = {number: self._axes[size][0] for number, size in sizes.items() if size in self._axes}
        self.lengths = [number for number in sizes if number not in self._sizes]
        self._count, self._numbers = len(nodes), {n: x for n, x in constants.items() if not torch.is_tensor(x)}
        self._weights = {number: f"weight{number}" for number in constants if number not in self._numbers}
        for number, name in self._weights.items():
            setattr(self, name, torch.nn.Parameter(constants[number].detach(), requires_grad=False))

    def dynamic_shapes(self) -> list[dict[int, Any]]:
        varying = {place for places in self._axes.values() for place in places}
        marks = [
            {
                at: torch.export.Dim.AUTO
                for n, axis in varying
                if n == number
                for at in [order.index(axis) if order else axis]
            }
            for number, order in self.orders.items()
        ]
        return marks + [{0: torch.export.Dim.AUTO} for _ in self.lengths]

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        given: dict[int, Any] = self._numbers | {number: getattr(self, name) for number, name in self._weights.items()}
        for (number, order), tensor in zip(self.orders.items(), inputs, strict=False):
            given[number] = tensor.permute(inverse(order)) if order else tensor
        for (first, at), *others in self._axes.values():
            for number, axis in others:
                assume(given[number].shape[axis] == given[first].shape[at])
        given |= {number: given[source].shape[axis] for number, (source, axis) in self._sizes.items()}
        given |= {number: each.shape[0] for number, each in zip(self.lengths, inputs[len(self.orders) :], strict=False)}
        results = self.model(*map(given.get, range(self._count)))
        return [x.permute(order) if order else x for x, order in zip(results, self.result_orders, strict=True)]
