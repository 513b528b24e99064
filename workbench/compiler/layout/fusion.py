"""Finds the element-wise operators that run inside one kernel."""

import functools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from workbench.compiler.graph import nodes
from workbench.compiler.graph.nodes import Node
from workbench.compiler.layout.views import View
from workbench.compiler.symbolic import is_fixed

# A value that is used twice is written out twice, so a formula's size must be capped.
MAX_TERMS = 120
Members = dict[Node, View]  # each with its view of the result: a reshape or transpose changes the view, not the work


@dataclass(frozen=True)
class Fusion:
    users: Mapping[Node, Sequence[Node | None]]
    position: Mapping[Node, int]
    taken: Container[Node]  # by other kernels
    planned: Container[Node]
    moves_into_place: bool  # whether a reshaped or transposed result may be written straight into a concatenation

    def members(self, seed: Node, result: View) -> Members:
        """Returns the seed and the nodes that are fused after it, in order. Only the last is needed elsewhere."""
        return self._with_side_branches(self._longest_run(seed, result))

    def _longest_run(self, seed: Node, result: View) -> Members:
        members, terms, best = {seed: result}, {seed: 1}, 1
        waiting = {user for user in self.users[seed] if user and user not in self.taken}
        while waiting:
            waiting.remove(node := min(waiting, key=self.position.__getitem__))
            size = 1 + sum(terms.get(source, 1) for source in node.inputs)
            if not node.fusible or size > MAX_TERMS or (view := _view_within(node, members)) is None:
                break  # one of the members is needed elsewhere, so no longer run can close
            members[node], terms[node] = view, size
            waiting.update(user for user in self.users[node] if user and user not in self.taken)
            is_closed = all(user in members for each in list(members)[:-1] for user in self.users[each])
            if is_closed and (isinstance(node, nodes.Elementwise) or self._goes_into_place(node)):
                best = len(members)
        return dict(list(members.items())[:best])

    def _goes_into_place(self, node: Node) -> bool:
        user, *others = self.users[node]
        is_part = isinstance(user, nodes.Assemble) and user.in_place and not others
        return is_part and self.moves_into_place and node.dtype == "float32" and is_fixed(*node.shape)

    def _with_side_branches(self, members: Members) -> Members:
        """Adds the element-wise nodes that only these read, such as the other branch of a leaky ReLU."""

        def is_free(node: Node) -> bool:
            return isinstance(node, nodes.Elementwise) and node.fusible and node not in self.taken

        @functools.cache
        def is_ready(node: Node) -> bool:
            """One that follows a kernel which is still to come belongs in that kernel's epilogue."""
            if node in self.planned or node in members or not node.is_computed:
                return True
            return is_free(node) and all(map(is_ready, node.inputs))

        (seed, *others), wider, terms = members, dict(members), dict[Node, int]()
        waiting = {source for node in others for source in node.inputs}
        while waiting:
            waiting.remove(node := max(waiting, key=self.position.__getitem__))
            view, *alike = (wider.get(user) if user else None for user in self.users[node])
            fits = view and view.shape == node.shape and all(each == view for each in alike)
            if view and fits and node not in wider and is_free(node) and is_ready(node):
                wider[node] = view
                waiting.update(node.inputs)
        for node in (ordered := sorted(wider, key=self.position.__getitem__)):
            terms[node] = 1 if node is seed else 1 + sum(terms.get(source, 1) for source in node.inputs)
        return {node: wider[node] for node in ordered} if terms[ordered[-1]] <= 2 * MAX_TERMS else members


def _view_within(node: Node, members: Members) -> View | None:
    first, *others = (members[source] for source in node.inputs if source in members)
    if isinstance(node, nodes.Reshape | nodes.Permute):
        return first.moved(node)
    aligned = all(view.shape == node.shape and view.dims() == first.dims() for view in (first, *others))
    return first if aligned else None
