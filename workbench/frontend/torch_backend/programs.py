"""The programs of one graph: one for each set of weights that it is called with."""

import threading
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from workbench.common.errors import InputError
from workbench.frontend.api import compile
from workbench.frontend.models.widening import is_narrow, widened
from workbench.frontend.torch_backend.graphs import FlatGraph, inverse, memory_order, value_of
from workbench.frontend.torch_backend.weights import Watch, can_be_watched
from workbench.frontend.torch_internals import disable_dispatch_modes, tree_leaves

MAX_SETS = 64  # of weights, as when the layers of a model share a graph. Past this, those that differ become inputs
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


class Programs:
    """Runs a graph. Weights and float settings are compiled in, until they turn out to change."""

    def __init__(self, graph: torch.fx.GraphModule, weights: Collection[int], options: dict[str, Any]) -> None:
        self._graph, self._options, self._lock = graph, options, threading.Lock()
        used = {n: value_of(node) for n, node in enumerate(graph.graph.find_nodes(op="placeholder")) if node.users}
        self._weights = [number for number in used if number in weights]
        # PyTorch passes a Python float in such a tensor.
        self._floats = [
            n
            for n, x in used.items()
            if torch.is_tensor(x) and (x.ndim, x.dtype) == (0, torch.float64) and n not in weights
        ]
        self._sizes = [number for number, each in used.items() if isinstance(each, torch.SymInt)]
        self._reads_storage = any("as_strided" in str(each.target) for each in graph.graph.nodes)
        self._watch, self._changes = Watch(), Counter[int]()
        self._compiled: dict[tuple[Any, ...], list[_Bound]] = {}

    def __call__(self, *arguments: Any) -> list[torch.Tensor]:
        if self._reads_storage and not all(_is_dense(each) for each in arguments if torch.is_tensor(each)):
            raise InputError("the graph reads the storage behind a view; call `contiguous` first")
        with self._lock:
            known = self._compiled and self._compiled.get(self._key(arguments))
            candidates = known or self._compiled.setdefault(self._new_key(arguments), [])
        for bound in candidates:
            inputs = bound.inputs(arguments)
            try:
                return bound.tensors(bound.program.run_afresh(*inputs))
            except InputError:
                if _takes(bound, inputs) or len(candidates) >= MAX_PROGRAMS:
                    raise
        with self._lock, disable_dispatch_modes():  # PyTorch watches a graph's first call
            constants = {
                number: arguments[number] for number in (*self._weights, *self._floats, *self._negative(arguments))
            }
            candidates.append(bound := _Bound(self._graph, constants, arguments, self._options))
        return bound.tensors(bound.program.run_afresh(*bound.inputs(arguments)))

    def _negative(self, arguments: Sequence[Any]) -> list[int]:
        """Return the whole numbers that cannot be an axis's length."""
        return [number for number in self._sizes if arguments[number] < 0]

    def _key(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        stamps = self._watch.stamps([arguments[number] for number in self._weights])
        floats = tuple(arguments[number].item().hex() for number in self._floats)
        return stamps, floats, tuple((number, arguments[number]) for number in self._negative(arguments))

    def _new_key(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Forget the programs whose constants are out of date. A parameter may change once, as when one is loaded."""
        self._weights = [number for number in self._weights if can_be_watched(arguments[number])]
        stamps, floats, _ = key = self._key(arguments)
        varying = set[int]()
        for old in list(self._compiled):
            pairs = zip(self._weights, old[0], stamps, strict=False)
            differing = {number: before[0] == now[0] for number, before, now in pairs if before != now}
            if written := [number for number, is_same_tensor in differing.items() if is_same_tensor]:
                del self._compiled[old]
                self._changes.update(written)
            varying |= {n for n in written if self._changes[n] > isinstance(arguments[n], torch.nn.Parameter)}
            varying |= differing.keys() if len(self._compiled) >= MAX_SETS else set()
            varying |= {
                n
                for n, before, now in zip(self._floats, old[1], floats, strict=False)
                if before != now and not differing
            }
        if not varying:
            return key
        self._weights, self._floats = ([n for n in some if n not in varying] for some in (self._weights, self._floats))
        self._compiled.clear()
        return self._key(arguments)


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
