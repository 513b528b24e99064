"""Groups fusible nodes with the kernel that feeds them, as far as its layout allows."""

import heapq
from collections.abc import Mapping, Set

from workbench.compiler.graph.nodes import Elementwise, Node, Permute, Reshape
from workbench.compiler.layout.views import View

# A value that is used twice is written out twice, so a formula's size must be capped.
MAX_TERMS = 120


def fuse(
    seed: Node, result: View, users: Mapping[Node, list[Node | None]], position: Mapping[Node, int], taken: Set[Node]
) -> dict[Node, View]:
    """Returns the longest run of nodes from `seed` in which only the last value is needed elsewhere.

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
        if not node.fusible or size > MAX_TERMS or (view := _view_within(node, members)) is None:
            break  # one of the members is needed elsewhere, so no longer run can close
        members[node], terms[node] = view, size
        enqueue(node)
        if isinstance(node, Elementwise) and all(
            user in members for each in list(members)[:-1] for user in users[each]
        ):
            best = len(members)
    return dict(list(members.items())[:best])


def _view_within(node: Node, members: Mapping[Node, View]) -> View | None:
    first, *others = (members[source] for source in node.inputs if source in members)
    if isinstance(node, Reshape):
        return first.reshape(node.shape)
    if isinstance(node, Permute):
        return first.permute(node.axes)
    aligned = all(view.shape == node.shape and view.dims() == first.dims() for view in (first, *others))
    return first if aligned else None
