"""The programs of one graph: one for each set of weights that it is called with."""

import threading
import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.common.errors import InputError
from workbench.frontend.api import compile
from workbench.frontend.models.widening import is_narrow, widened
from workbench.frontend.torch_backend.graphs import FlatGraph, inverse, memory_order, value_of
from workbench.frontend.torch_backend.weights import Stamp, Watch
from workbench.frontend.torch_internals import disable_dispatch_modes, tree_leaves

MAX_SETS = 64  # of weights, as when the layers of a model share a graph. Past this, those that differ become inputs
FREE_CHANGES = 1  # of a weight, as when a checkpoint is loaded. At the next, it becomes an input
MAX_LENGTH = 2**24  # of the tensor that stands for a whole number
MAX_PROGRAMS = 16  # for one set, each for other values of an input that decides a shape


class _Bound:
    """A program, and the way from the graph's arguments to its inputs."""

    def __init__(
        self, graph: torch.fx.GraphModule, constants: dict[int, Any], arguments: Sequence[Any], options: Any
    ) -> None:
        flat = FlatGraph(graph, constants)
        self._orders, self._lengths = flat.orders, flat.lengths
        self._results = [
            (order and inverse(order), value_of(node).dtype)
            for order, node in zip(flat.result_orders, graph.graph.output_node().args[0], strict=True)
        ]
        marks = flat.dynamic_shapes()
        module = widened(flat) if is_narrow(tree_leaves(list(map(value_of, graph.graph.nodes)))) else flat
        self.program = compile(module, self.inputs(arguments), dynamic_shapes=marks if any(marks) else None, **options)

    def inputs(self, arguments: Sequence[Any]) -> list[np.ndarray]:
        arrays = []
        for number, order in self._orders.items():
            tensor = arguments[number]
            tensor = tensor.float() if tensor.dtype is torch.bfloat16 else tensor
            array = np.from_dlpack(tensor.detach() if tensor.requires_grad else tensor)
            arrays.append(array.transpose(order) if order else array)
        return arrays + [np.zeros(arguments[number], bool) for number in self._lengths] or [np.zeros(1, bool)]

    def tensors(self, outputs: Sequence[np.ndarray]) -> list[torch.Tensor]:
        pairs = zip(outputs, self._results, strict=True)
        return [torch.from_numpy(each.transpose(order) if order else each).to(dtype) for each, (order, dtype) in pairs]


class _Key(NamedTuple):
    """What a graph's programs have compiled in."""

    weights: tuple[Stamp, ...]
    floats: tuple[str, ...]
    integers: tuple[tuple[int, int], ...]  # by their numbers, those that cannot be the length of an axis


class Programs:
    """Runs a graph. Weights and float settings are compiled in, until they turn out to change."""

    def __init__(self, graph: torch.fx.GraphModule, weights: Collection[int], options: dict[str, Any]) -> None:
        self._graph, self._options, self._lock = graph, options, threading.Lock()
        used = {n: value_of(node) for n, node in enumerate(graph.graph.find_nodes(op="placeholder")) if node.users}
        self._weights = [number for number in used if number in weights]
        self._floats = [number for number, each in used.items() if _holds_float(each) and number not in weights]
        self._integers = [number for number, each in used.items() if isinstance(each, torch.SymInt)]
        self._reads_storage = any("as_strided" in str(each.target) for each in graph.graph.nodes)
        self._watch, self._changes, self._sets = Watch(), Counter[int](), 0
        self._compiled: dict[_Key, list[_Bound]] = {}
        self._owners: dict[_Key, list[weakref.ref[torch.Tensor]]] = {}  # the weights that each key stands for

    def __call__(self, *arguments: Any) -> list[torch.Tensor]:
        if self._reads_storage and not all(_is_dense(each) for each in arguments if torch.is_tensor(each)):
            raise InputError("the graph reads the storage behind a view; call `contiguous` first")
        with self._lock:
            if (key := self._key(arguments)) not in self._compiled:
                key = self._add_key(key, arguments)
            programs, numbers = self._compiled[key], (*self._weights, *self._floats, *dict(key.integers))
        for bound in programs:
            inputs = bound.inputs(arguments)
            try:
                return bound.tensors(bound.program.run_afresh(*inputs))
            except InputError:
                if _takes(bound, inputs) or bound in programs[MAX_PROGRAMS - 1 :]:
                    raise
        with self._lock, disable_dispatch_modes():  # PyTorch watches a graph's first call
            programs.append(bound := _Bound(self._graph, {n: arguments[n] for n in numbers}, arguments, self._options))
        return bound.tensors(bound.program.run_afresh(*bound.inputs(arguments)))

    def _key(self, arguments: Sequence[Any]) -> _Key:
        return _Key(
            self._watch.stamps([arguments[number] for number in self._weights]),
            tuple(arguments[number].item().hex() for number in self._floats),
            tuple((number, arguments[number]) for number in self._integers if not 0 <= arguments[number] <= MAX_LENGTH),
        )

    def _add_key(self, key: _Key, arguments: Sequence[Any]) -> _Key:
        """Forget the programs that are out of date, and make inputs of the constants that keep changing."""
        varying = {number for number, stamp in zip(self._weights, key.weights, strict=True) if stamp is None}
        for old, owners in list(self._owners.items()):
            rows = zip(self._weights, old.weights, key.weights, owners, strict=True)
            differing = {number: owner() is arguments[number] for number, before, now, owner in rows if before != now}
            self._changes.update(written := [number for number, is_same in differing.items() if is_same])
            varying |= {n for n in differing if self._sets >= MAX_SETS or self._changes[n] > FREE_CHANGES}
            if not differing:
                varying |= {n for n, a, b in zip(self._floats, old.floats, key.floats, strict=True) if a != b}
            if written or any(owner() is None for owner in owners):
                del self._compiled[old], self._owners[old]
        if varying:
            self._weights = [number for number in self._weights if number not in varying]
            self._floats = [number for number in self._floats if number not in varying]
            self._compiled, self._owners, key = {}, {}, self._key(arguments)
        self._compiled[key], self._owners[key] = [], [weakref.ref(arguments[number]) for number in self._weights]
        self._sets += 1
        return key


def _holds_float(value: Any) -> bool:
    """PyTorch passes a Python float in such a tensor."""
    return torch.is_tensor(value) and (value.ndim, value.dtype) == (0, torch.float64)


def _takes(bound: _Bound, inputs: Sequence[np.ndarray]) -> bool:
    try:
        bound.program.checked(inputs)
    except InputError:
        return False
    return True


def _is_dense(tensor: torch.Tensor) -> bool:
    return (
        tensor.permute(memory_order(tensor) or list(range(tensor.ndim))).is_contiguous() and not tensor.storage_offset()
    )
