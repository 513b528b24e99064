"""Finds the element-wise operators that can run inside the kernel that feeds them."""

import heapq
from collections.abc import Mapping, Set

from workbench.compiler.graph import Node
from workbench.compiler.views import View
from workbench.schedules.expressions import OPERATORS

# A value that is used twice is written out twice, so a formula's size must be capped.
MOST_TERMS = 120


def fuse(
    seed: Node, result: View, users: Mapping[Node, list[Node | None]], position: Mapping[Node, int], taken: Set[Node]
) -> dict[Node, View]:
    """The longest run from `seed` of which only the last value is needed elsewhere.

    Each member maps to its view of `result`: a reshape or transpose on the way changes the view, not the work.
    """
    members, terms, best = {seed: result}, {seed: 1}, 1
    queue: list[tuple[int, Node]] = []
    queued: set[Node] = set()

    def enqueue(node: Node) -> None:
        for user in users[node]:
            if user is not None and user not in queued and user not in taken:
                queued.add(user)
                heapq.heappush(queue, (position[user], user))

    enqueue(seed)
    while queue:
        _, node = heapq.heappop(queue)
        size = 1 + sum(terms.get(source, 1) for source in node.inputs)
        if size > MOST_TERMS or (view := _view_within(node, members)) is None:
            break  # one of the members is needed elsewhere, so no longer run can close
        members[node], terms[node] = view, size
        enqueue(node)
        if node.op in OPERATORS and all(user in members for each in list(members)[:-1] for user in users[each]):
            best = len(members)
    return dict(list(members.items())[:best])


def _view_within(node: Node, members: Mapping[Node, View]) -> View | None:
    first, *others = (members[source] for source in node.inputs if source in members)
    if node.op == "reshape":
        return first.reshape(node.shape)
    if node.op == "permute":
        return first.permute(node.attrs["axes"])
    aligned = all(view.shape == node.shape and view.dims() == first.dims() for view in (first, *others))
    return first if node.op in OPERATORS and aligned else None
