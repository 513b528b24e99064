"""An average pool and a pointwise convolution are both linear, so either may come first. Picks the cheaper order."""

from dataclasses import replace

from workbench.common.precisions import FLOAT32
from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.nodes import Conv, Mean, Node, Pool, WindowShape
from workbench.compiler.options import Options
from workbench.compiler.sites import describe_shapes


def _is_pointwise(node: Node) -> bool:
    return isinstance(node, Conv) and node.groups == 1 and node.window == WindowShape((1, 1), (1, 1))


def _is_sum(node: Node) -> bool:
    return isinstance(node, Pool) and node.kind == "sum_pool"


def _with_channels(node: Node, count: int) -> tuple[int, ...]:
    return (node.shape[0], count, *node.shape[2:])


def run(graph: Graph, options: Options) -> None:
    users = graph.users()

    def only_input(node: Node) -> Node | None:
        """A node that was just made has no count of its users, and stays."""
        return node.inputs[0] if node.inputs and len(users[node.inputs[0]]) == 1 else None

    def pool_last(conv: Node) -> Node | None:
        """Where the pool keeps the pixels and the convolution drops channels."""
        if not (isinstance(mean := only_input(conv), Mean) and (pool := only_input(mean)) and _is_sum(pool)):
            return None
        image, filters = pool.inputs[0], conv.shape[1]
        if image.shape != pool.shape or filters >= image.shape[1]:
            return None
        first = replace(conv, inputs=[image, conv.inputs[1]])
        total = replace(pool, inputs=[first], shape=conv.shape)
        return chosen(replace(mean, inputs=[total, mean.inputs[1]], shape=conv.shape), image, [pool, conv])

    def pool_first(pool: Node) -> Node | None:
        """Where the pool drops pixels."""
        if not ((conv := only_input(pool)) and _is_pointwise(conv)) or 2 * pool.size > conv.size:
            return None
        image = conv.inputs[0]
        first = replace(pool, inputs=[image], shape=_with_channels(pool, image.shape[1]))
        return chosen(replace(conv, inputs=[first, conv.inputs[1]], shape=pool.shape), image, [conv, pool])

    def chosen(swapped: Node, image: Node, pair: list[Node]) -> Node | None:
        shapes, layers = describe_shapes([image.shape], swapped.shape), [name for n in pair for name in n.layers[:1]]
        return options.choices.choose("pool_order", shapes, {"swapped": swapped, "as written": None}, layers)

    def reordered(node: Node) -> Node | None:
        return pool_last(node) if _is_pointwise(node) else pool_first(node) if _is_sum(node) else None

    if options.precision == FLOAT32:  # a sum before its division could overflow float16
        graph.rewrite(reordered)
