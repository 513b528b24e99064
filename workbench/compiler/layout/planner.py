"""Turns the graph into a list of kernel calls over flat storage, with element-wise operators fused into them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.common.precisions import BFLOAT16
from workbench.compiler.graph import nodes
from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.nodes import Node, describe_shapes
from workbench.compiler.kernels.access import Access, coalesce, regroup
from workbench.compiler.kernels.blocks import Operand
from workbench.compiler.kernels.expressions import (
    Apply,
    Formula,
    Gather,
    Load,
    Position,
    Result,
    Store,
    accesses,
    gathers,
)
from workbench.compiler.kernels.kernel import Kernel
from workbench.compiler.layout.fusion import Fusion
from workbench.compiler.layout.steps import Anchor, Arguments, Step, Steps, store_to
from workbench.compiler.layout.views import Storage, View, channels_last_after
from workbench.compiler.options import Options
from workbench.compiler.symbolic import is_fixed, usual

SMALLEST_MASK = 1e4


@dataclass(frozen=True)
class Group:
    """A seed and the element-wise operators fused after it."""

    members: dict[Node, View]
    order: Sequence[int]
    arguments: Arguments
    anchor: Anchor | None


class Planner(ABC):
    """A back end subclasses this, to say which kernels serve the nodes."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self._graph, self.options, self.target, self.precision = graph, options, options.target, options.precision
        self.packed: dict[Any, tuple[Any, View]] = {}
        self._steps: list[Step] = []
        self._views = {node: View.allocate(node.shape, node.dtype) for node in graph.inputs}
        self._users, self._position = graph.users(), {node: number for number, node in enumerate(graph.nodes())}
        self._groups: dict[Node, Group] = {}
        self._fusion = Fusion(self._users, self._position, self._groups, self._views, self.fuses_widely)
        self._assemblies: dict[Node, View] = {}
        self._deferred: dict[Storage, Group] = {}  # those that a reduction may compute as it goes
        self._call_results: dict[Node, list[View]] = {}

    @abstractmethod
    def anchor(self, node: Node, arguments: Arguments) -> Anchor | None:
        """Returns the kernel for a node that is not element-wise."""

    @abstractmethod
    def map(self, operands: tuple[Operand, ...], parts: Sequence[tuple[Store, int]]) -> Kernel:
        """Returns the kernel that makes each store at its given number of points."""

    @property
    def fuses_widely(self) -> bool:
        """Whether its reductions compute their inputs, and its maps may write in another order than they read."""
        return False

    def reads_channels_last(self, node: Node) -> bool:
        """Returns whether it would be worth laying out a node's input with its channels last."""
        return False

    def plan(self) -> Steps:
        for node in self._position:
            if isinstance(node, nodes.Reindexing) and node not in self._groups:
                self._views[node] = self._derived_view(node)
            elif isinstance(node, nodes.Assemble):
                self._assemble(node)
            elif isinstance(node, nodes.KernelCall):
                self._call(node)
            elif isinstance(node, nodes.Item):
                self._views[node] = self._call_results[node.inputs[0]][node.index]
            elif node.is_computed:
                if node not in self._groups:
                    self._start_group(node)
                if node is next(reversed(self._groups[node].members)):
                    self._finish_group(self._groups[node])
        outputs = [self._whole(node, node) for node in self._graph.outputs]
        return Steps([self._views[node] for node in self._graph.inputs], self._steps, outputs)

    def view(self, node: Node) -> View:
        if node not in self._views:
            self._views[node] = View.of_constant(np.asarray(node.value))
        return self._views[node]

    def ends_as_output(self, node: Node) -> bool:
        """Returns whether only the graph's caller reads the node, after the operators that would be fused with it."""
        members = self._fusion.members(node, View.allocate(node.shape, node.dtype))
        readers = self._users[next(reversed(members))]
        while len(readers) == 1 and isinstance(readers[0], nodes.Reshape):
            readers = self._users[readers[0]]
        return readers == [None]

    def copy(self, parts: Sequence[tuple[View, View]], node: Node, walk: Sequence[int] = ()) -> None:
        """Fills parts of one storage. Constants that fill all of it are copied now, not at run time.

        `walk` is the order of the loops over the axes, if it is not the one in which they lie in that storage.
        """
        output = parts[0][1]
        if not isinstance(node, nodes.Assemble) and all(source.is_constant for source, _ in parts):
            output.storage.data = np.empty(output.storage.size, output.storage.dtype)
            for source, target in parts:
                target.array()[...] = source.array()
            return
        arguments, pieces = Arguments(), []
        for source, target in parts:
            if 0 in target.shape:  # such as the whole vectors of an axis that is always shorter than one
                continue
            formula = arguments.load(source, walk or target.order, source.storage.dtype)
            pieces.append((store_to(target, walk or target.order, formula), math.prod(target.shape)))
        shapes = describe_shapes([parts[0][0].shape], node.shape if isinstance(node, nodes.Assemble) else output.shape)
        self._steps.append(arguments.step(self.map(arguments.operands(output), pieces), output, node.layers, shapes))

    def convert(self, source: View, target: View, node: Node, kernel: Callable[[tuple[Operand, ...]], Kernel]) -> None:
        """Calls a kernel that prepares one of the node's operands. `kernel` makes it from its two operands."""
        (arguments := Arguments()).add(source)
        shapes = describe_shapes([source.shape], source.shape)
        self._steps.append(arguments.step(kernel(arguments.operands(target)), target, node.layers, shapes))

    def rearranged(self, view: View, order: Sequence[int] | None, node: Node, dtype: str | None = None) -> View:
        target = View.allocate(view.shape, dtype or view.storage.dtype, order)
        self.copy([(view, target)], node)
        return target

    def _whole(self, source: Node, reader: Node) -> View:
        view = self.view(source)
        if view.is_whole and view.storage.dtype == source.dtype:
            return view
        return self.rearranged(view, None, reader, source.dtype)

    def _derived_view(self, node: Node) -> View:
        source = self.view(node.inputs[0])
        if isinstance(node, nodes.Permute):
            return source.permute(node.axes)
        if isinstance(node, nodes.Slice):
            return source.slice(node.axis, node.start, node.shape[node.axis], node.step)
        if isinstance(node, nodes.Broadcast):
            return source.broadcast(node.shape)
        if view := source.reshape(node.shape):
            return view
        self._compute_now(source)
        order = self._order_for_readers(node.inputs[0], source.order, may_turn=True, users=[node])
        return (order and self.rearranged(source, order, node).reshape(node.shape)) or self._reshaped_copy(source, node)

    def _order_for_readers(
        self, node: Node, order: Sequence[int], may_turn: bool, users: Sequence[Node | None]
    ) -> list[int] | None:
        """Returns the order that leaves the node's channels last after its users transpose and reshape it.

        It is None unless that saves a copy. Only with `may_turn` can its innermost axis differ from that of `order`.
        """
        moves: list[nodes.Permute | nodes.Reshape] = []
        while len(users) == 1 and isinstance(user := users[0], nodes.Permute | nodes.Reshape):
            moves, users = [*moves, user], self._users[user]
        if not is_fixed(*node.shape) or not (wanted := channels_last_after(node.shape, moves)):
            return None
        while any(isinstance(each, nodes.Slice) for each in users):
            users = [
                each for user in users for each in (self._users[user] if isinstance(user, nodes.Slice) else [user])
            ]
        if may_turn and any(user and self.reads_channels_last(user) for user in users):
            return wanted.order
        given = View.allocate(node.shape, "", order)
        return wanted.order if wanted.order[-1] == given.order[-1] and not given.moved(*moves) else None

    def _reshaped_copy(self, source: View, node: Node) -> View:
        """Copies a tensor for a reshape. An image's channels stay innermost, as after a channel shuffle."""
        kept = 0
        while kept < min(len(source.shape), len(node.shape)) - 1 and source.shape[-1 - kept] == node.shape[-1 - kept]:
            kept += 1
        rank = len(source.shape)
        if kept and source.order[-1] < rank - kept and len(node.shape) == 4:
            copied = self.rearranged(source, [0, *range(rank - kept, rank), *range(1, rank - kept)], node)
            if view := copied.reshape(node.shape):
                return view
            source = copied
        return replace(View.allocate(node.shape, ""), storage=self.rearranged(source, None, node).storage)

    def _call(self, node: nodes.KernelCall) -> None:
        inputs = [self._whole(source, node) for source in node.inputs]
        self._call_results[node] = outputs = [View.allocate(*result) for result in node.results]
        shapes = describe_shapes([view.shape for view in inputs], outputs[0].shape)
        self._steps.append(Step(node.kernel, inputs, outputs, node.layers, shapes))

    def _destination(self, node: Node, order: Sequence[int], dtype: str, may_turn: bool) -> View:
        """Where to write `node`: straight into the concatenation or padded image that it is part of, if any.

        With `may_turn`, its kernel can write along another axis than the innermost of `order`.
        """
        assemblies = [user for user in self._users[node] if isinstance(user, nodes.Assemble) and user.in_place]
        assemblies = [each for each in assemblies if each.in_bfloat16 == node.in_bfloat16]
        if not assemblies or None in self._users[node]:
            may_turn &= dtype == "float32" and is_fixed(*node.shape)
            wanted = self._order_for_readers(node, order, may_turn, self._users[node])
            keeps_rows = list(order[-1:]) == [len(order) - 1] and is_fixed(*node.shape)
            if self._users[node] == [None] and (may_turn or keeps_rows):
                wanted = list(range(len(node.shape)))
            layouts = {View.allocate(node.shape, "", each).dims() for each in (order, wanted or order)}
            order = wanted if wanted and len(layouts) > 1 and self.fuses_widely else order
            return View.allocate(node.shape, BFLOAT16 if node.in_bfloat16 else dtype, order)
        assembly = assemblies[0]
        if assembly not in self._assemblies:
            self._assemblies[assembly] = self._destination(assembly, order, dtype, False)
        return self._assemblies[assembly].region(assembly.corners[assembly.inputs.index(node)], node.shape)

    def _assemble(self, node: nodes.Assemble) -> None:
        sources = [self.view(source) for source in node.inputs]
        if node not in self._assemblies:
            largest = max(sources, key=lambda view: (view.storage.data is None, usual(math.prod(view.shape))))
            self._assemblies[node] = self._destination(node, largest.order, node.dtype, True)
        self._views[node] = whole = self._assemblies[node]
        targets = [whole.region(corner, view.shape) for corner, view in zip(node.corners, sources, strict=True)]
        missing = [(source, target) for source, target in zip(sources, targets, strict=True) if source != target]
        if missing:
            self.copy(missing, node)

    def _start_group(self, seed: Node) -> None:
        arguments = Arguments()
        anchor = self.anchor(seed, arguments)
        order = anchor.order if anchor else self._inherited_order(seed)
        members = self._fusion.members(seed, View.allocate(seed.shape, seed.dtype, order))
        self._groups |= dict.fromkeys(members, Group(members, order, arguments, anchor))

    def _inherited_order(self, seed: Node) -> list[int]:
        if isinstance(seed, nodes.Take):
            return self.view(seed.inputs[0]).order if len(seed.inputs[1].shape) == 1 else list(range(len(seed.shape)))
        if isinstance(seed, nodes.Count):
            return [0]
        largest = max((source for source in seed.inputs if source.value is None), key=lambda each: usual(each.size, 2))
        order = (view := self.view(largest).broadcast(seed.shape)).order
        # What a fixed size would fold into a constant, such as a column of positions, has no layout to pass on.
        stored = [axis for axis in order if view.strides[axis]]
        return sorted(order) if not is_fixed(*seed.shape) and stored == sorted(stored) else order

    def _formula(self, group: Group, arguments: Arguments) -> Formula:
        (seed, *_), formulas = group.members, dict[Node, Formula]()
        for node, view in group.members.items():
            if node is seed and group.anchor:
                formulas[node] = Result()
            elif isinstance(node, nodes.Take):
                formulas[node] = self._gather(node, view.order, arguments)
            elif isinstance(node, nodes.Count):
                formulas[node] = Position(Access(0, coalesce([(node.size, node.step)]), node.start), node.dtype)
            elif isinstance(node, nodes.Reindexing):
                formulas[node] = formulas[node.inputs[0]]
            else:
                assert isinstance(node, nodes.Elementwise), f"no kernel family serves {type(node).__name__}"
                # Each layer has its own scales, so with those written into it no two would share a kernel.
                literals = node.operator not in ("weighted_sum", "dequantise")
                terms = [formulas.get(each) or self._load(each, view, arguments, literals) for each in node.inputs]
                if isinstance(node, nodes.Lookup):
                    formulas[node] = _looked_up(node, terms[0], view, arguments)
                else:
                    formulas[node] = Apply(node.operator, tuple(terms), node.dtype)
        return formulas[next(reversed(group.members))]

    def _finish_group(self, group: Group) -> None:
        (seed, *_), last = group.members, next(reversed(group.members))
        keeps_layout = len(last.shape) == len(seed.shape) and group.members[last] == group.members[seed]
        order = group.order if keeps_layout else group.members[last].order
        is_activation = isinstance(seed, nodes.MatMul | nodes.Sliding) and last.dtype == "float32"
        dtype = self.precision.storage if is_activation and not self._may_be_masked(group) else last.dtype
        self._views[last] = output = self._destination(last, order, dtype, may_turn=not group.anchor)
        is_in_order = output.dims(order) == coalesce([(last.size, 1)])
        if not group.anchor and is_in_order and self._only_feeds_reduction(last) and self.fuses_widely:
            self._deferred[output.storage] = group
        else:
            self._emit(group, order)

    def _only_feeds_reduction(self, node: Node) -> bool:
        user, *others = self._users[node]
        if isinstance(user, nodes.Reshape) and not others:
            return self._only_feeds_reduction(user)
        return isinstance(user, nodes.Reduce) and not others and user.inputs == [node] and node.dtype == "float32"

    def _compute_now(self, view: View) -> None:
        if group := self._deferred.pop(view.storage, None):
            self._emit(group, self._views[next(reversed(group.members))].order)

    def reduced_source(self, node: Node, order: Sequence[int], sizes: Sequence[int], arguments: Arguments) -> Formula:
        """Returns what a reduction reads, in this order. If it can, it computes that from the element-wise inputs."""
        view = self.view(node.inputs[0])
        if (group := self._deferred.get(view.storage)) and view.dims(order) == coalesce([(view.storage.size, 1)]):
            formula = self._formula(group, Arguments())
            walks = [regroup(each.dims, sizes) for each in accesses(formula)]
            innermost = [groups and (groups[-1] or groups[-2] or ((1, 0),)) for groups in walks]
            if not gathers(formula) and all(dims and len(dims) == 1 and dims[0][1] in (0, 1) for dims in innermost):
                del self._deferred[view.storage]
                node.layers = (*(layer for each in group.members for layer in each.layers), *node.layers)
                return self._formula(group, arguments)
        self._compute_now(view)
        return arguments.load(view, order, node.dtype)

    def _emit(self, group: Group, order: Sequence[int]) -> None:
        (seed, *_), last, arguments = group.members, next(reversed(group.members)), group.arguments
        store = store_to(output := self._views[last], order, self._formula(group, arguments))
        operands = arguments.operands(output)
        kernel = group.anchor.kernel(operands, store) if group.anchor else self.map(operands, [(store, last.size)])
        layers = [layer for node in group.members for layer in node.layers]
        shapes = describe_shapes([source.shape for source in seed.inputs], seed.shape)
        self._steps.append(arguments.step(kernel, output, layers, shapes))
        for each in group.anchor.followers if group.anchor else ():
            arguments.inputs[1] = each.weights.storage
            self._steps.append(arguments.step(each.kernel(arguments.operands(output), kernel), output, layers, shapes))

    def _may_be_masked(self, group: Group) -> bool:
        """Scores on their way to a softmax, or with a huge constant in them, would overflow float16."""
        if not self.precision.is_half:
            return False
        constants = (source.value for node in list(group.members)[1:] for source in node.inputs)
        if any(value is not None and np.abs(value.astype("float32")).max() >= SMALLEST_MASK for value in constants):
            return True
        waiting = [next(reversed(group.members))]
        while waiting:
            for user in filter(None, self._users[waiting.pop()]):
                if isinstance(user, nodes.Reduce) and user.kind == "max":
                    return True
                if isinstance(user, nodes.Reindexing):
                    waiting.append(user)
        return False

    def _load(self, source: Node, within: View, arguments: Arguments, literals: bool) -> Formula:
        if source.value is None:
            view = self.view(source).broadcast(within.shape)
        else:  # laid out in the order in which the kernel walks it
            spread = np.broadcast_to(source.value, [size if is_fixed(size) else 1 for size in within.shape])
            view = View.of_constant(spread, within.order).broadcast(within.shape)
        if not literals:
            return Load(arguments.access(view, within.order), source.dtype)
        return arguments.load(view, within.order, source.dtype)

    def _gather(self, node: nodes.Take, order: Sequence[int], arguments: Arguments) -> Formula:
        (table, indices), axis = (self.view(source) for source in node.inputs), node.axis
        before, after = table.strides[:axis], table.strides[axis + 1 :]
        rows = replace(table, shape=node.shape, strides=(*before, *(0,) * len(indices.shape), *after))
        spread = replace(indices, shape=node.shape, strides=(*(0,) * len(before), *indices.strides, *(0,) * len(after)))
        index = arguments.load(spread, order, node.inputs[1].dtype)
        access = arguments.access(rows, order)
        return Gather(access, node.dtype, index, table.shape[axis], table.strides[axis], node.wraps)


def _looked_up(node: nodes.Lookup, steps: Formula, within: View, arguments: Arguments) -> Formula:
    start = replace(View.of_constant(node.table), shape=within.shape, strides=(0,) * len(within.shape))
    index = Apply("astype", (Apply("astype", (steps,), "uint8"),), "int32")
    return Gather(arguments.access(start, within.order), node.dtype, index, node.table.size, 1, wraps=False)
