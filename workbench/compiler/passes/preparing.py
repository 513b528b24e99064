"""The small graph passes, which prepare a graph's nodes for their kernels."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from workbench.common.precisions import FLOAT32
from workbench.compiler.graph import nodes
from workbench.compiler.graph.graph import Graph, label, node_pass
from workbench.compiler.graph.nodes import Node, describe_shapes, is_operator
from workbench.compiler.graph.primitives import apply, constant, pad, permute, reshape, resized, sliced
from workbench.compiler.options import Options
from workbench.compiler.symbolic import broadcast_shapes, is_fixed, usual

# The operators whose results jump, so that the last bit of their input can matter.
STEPS = ("floor", "ceil", "trunc", "round", "equal", "not_equal", "less_equal", "greater_equal")
SHORTEST_ROW = 64  # below this, adding up the lanes of each row costs more than vectors save


def fold_weights(graph: Graph, _: Options) -> None:
    """Moves a per-channel scale, such as batch normalisation's, into the weights of the convolution before it."""
    users = graph.users()
    for node in graph.nodes():
        if not is_operator(node, "multiply", "divide") or not _per_channel(node.inputs[1], node):
            continue
        scale = node.inputs[1] if is_operator(node, "multiply") else apply("divide", 1.0, node.inputs[1])
        chain = [node.inputs[0]]
        if is_operator(chain[0], "add") and _per_channel(chain[0].inputs[1], node):
            chain.append(chain[0].inputs[0])
        conv = chain[-1]
        is_private = all(len(users[step]) <= 1 for step in chain)
        if not isinstance(conv, nodes.Conv) or conv.inputs[1].value is None or not is_private:
            continue
        # A bias may have broadcast the convolution's output, and then the scale is not along its filters.
        if conv.shape != node.shape or not np.isfinite(np.asarray(scale.value)).all():
            continue
        conv.inputs[1] = apply("multiply", conv.inputs[1], reshape(scale, resized((1,) * len(conv.shape), 0, -1)))
        if len(chain) == 2:
            chain[0].inputs[1] = apply("multiply", chain[0].inputs[1], scale)
        conv.layers += node.layers
        for user in users[node]:
            readers = user.inputs if user else graph.outputs
            readers[:] = [chain[0] if source is node else source for source in readers]
        users[chain[0]] = users[node]


def _per_channel(factor: Node, image: Node) -> bool:
    if factor.value is None or len(image.shape) < 4 or image.shape != image.inputs[0].shape:
        return False
    along_channels = resized((1,) * len(image.shape), 1, image.shape[1])
    return broadcast_shapes(factor.shape, along_channels) == along_channels


def _is_pointwise(node: Node) -> bool:
    return isinstance(node, nodes.Conv) and node.groups == 1 and node.window == nodes.WindowShape((1, 1), (1, 1))


def _is_sum(node: Node) -> bool:
    return isinstance(node, nodes.Pool) and node.kind == "sum_pool"


def order_pools(graph: Graph, options: Options) -> None:
    """An average pool and a pointwise convolution are both linear, so either may come first. Picks the cheaper one."""
    users = graph.users()

    def only_input(node: Node) -> Node | None:
        """Returns the node's input if nothing else reads it. A node that was just made is never returned."""
        return node.inputs[0] if node.inputs and len(users[node.inputs[0]]) == 1 else None

    def pool_last(conv: Node) -> Node | None:
        """Moves the pool after the convolution, if the pool keeps the pixels and the convolution drops channels."""
        if not (isinstance(mean := only_input(conv), nodes.Mean) and (pool := only_input(mean)) and _is_sum(pool)):
            return None
        image, filters = pool.inputs[0], conv.shape[1]
        if image.shape != pool.shape or filters >= image.shape[1]:
            return None
        first = replace(conv, inputs=[image, conv.inputs[1]])
        total = replace(pool, inputs=[first], shape=conv.shape)
        return chosen(replace(mean, inputs=[total, mean.inputs[1]], shape=conv.shape), image, [pool, conv])

    def pool_first(pool: Node) -> Node | None:
        """Moves the pool before the convolution, if the pool drops pixels."""
        if not ((conv := only_input(pool)) and _is_pointwise(conv)) or usual(2 * pool.size) > usual(conv.size):
            return None
        image = conv.inputs[0]
        first = replace(pool, inputs=[image], shape=resized(pool.shape, 1, image.shape[1]))
        return chosen(replace(conv, inputs=[first, conv.inputs[1]], shape=pool.shape), image, [conv, pool])

    def chosen(swapped: Node, image: Node, pair: list[Node]) -> Node | None:
        shapes, layers = describe_shapes([image.shape], swapped.shape), [name for n in pair for name in n.layers[:1]]
        return options.choices.choose("pool_order", shapes, {"swapped": swapped, "as written": None}, layers)

    def reordered(node: Node) -> Node | None:
        return pool_last(node) if _is_pointwise(node) else pool_first(node) if _is_sum(node) else None

    if not options.precision.is_half:  # a sum before its division could overflow float16
        graph.rewrite(reordered)


@node_pass
def find_depthwise(node: Node, _: Options) -> Node | None:
    """Finds the convolutions that have one filter for each channel. Their vectors run along the channels."""
    if (
        isinstance(node, nodes.Conv)
        and node.groups == node.shape[1] == node.inputs[0].shape[1] > 1
        and len(node.shape) == 4
    ):
        return nodes.DepthwiseConv(node.inputs, node.shape, node.dtype, node.window)
    return None


@node_pass
def as_sums(node: Node, options: Options) -> Node | None:
    """A product's vectors run along its columns, and its weights are packed first. Neither suits these products."""
    if type(node) is not nodes.MatMul or options.precision_of(node) != FLOAT32:
        return None
    (left, right), rank = node.inputs, len(node.inputs[1].shape)
    if not is_fixed(*left.shape, *right.shape) or left.shape[-1] < SHORTEST_ROW:
        return None
    if node.shape[-1] == 1:
        terms, axis = apply("multiply", left, permute(right, [*range(rank - 2), rank - 1, rank - 2])), -1
    elif node.shape[-2] == 1 and isinstance(right, nodes.Input):
        terms, axis = apply("multiply", reshape(left, (*left.shape[:-2], left.shape[-1], 1)), right), -2
    else:
        return None
    return nodes.Reduce([terms], node.shape, node.dtype, "sum", [axis % len(node.shape)], is_product=True)


def pad_images(graph: Graph, _: Options) -> None:
    """Gives each direct convolution a padded image, so that its inner loop needs no bounds test.

    Those that read one image share the copy.
    """
    readers = defaultdict(list)
    for node in graph.nodes():
        if isinstance(node, nodes.Conv | nodes.IntegerConv) and any(node.window.before + node.window.after):
            readers[node.inputs[0], node.zero].append(node)
    for (image, zero), convs in readers.items():
        before, after = np.max([(each.window.before, each.window.after) for each in convs], axis=0).tolist()
        padded = pad(image, (0, 0, *before), (0, 0, *after), zero)
        for node in convs:
            part, none = padded, (0,) * len(before)
            for axis, (early, late) in enumerate(zip(node.window.before, node.window.after, strict=True)):
                part = sliced(part, 2 + axis, before[axis] - early, early + image.shape[2 + axis] + late)
            label(part, node.layers[:1])
            node.inputs[0], node.window = part, replace(node.window, before=none, after=none)


def fusible(graph: Graph, _: Options) -> None:
    """Marks the nodes that may run inside the kernel that feeds them."""
    for node in graph.nodes():
        node.fusible = isinstance(node, nodes.Elementwise | nodes.Reshape | nodes.Permute)


def in_place(graph: Graph, _: Options) -> None:
    """Lets kernels write straight into the concatenation or padded image that their result is part of."""
    for node in graph.nodes():
        if isinstance(node, nodes.Assemble):
            node.in_place = True


def exact_means(graph: Graph, _: Options) -> None:
    """A mean multiplies by a reciprocal. Where its result is then rounded or compared, this makes it divide."""
    stepped: set[Node] = set()
    for node in reversed(graph.nodes()):
        is_step = is_operator(node, *STEPS) or (is_operator(node, "astype") and not node.dtype.startswith("float"))
        if is_step or (node in stepped and isinstance(node, nodes.Elementwise | nodes.Reindexing)):
            stepped.update(node.inputs)
        if node in stepped and isinstance(node, nodes.Mean):
            node.operator, node.inputs[1] = "divide", constant(node.count, node.dtype)
