"""Keeps a dense layer's weights in 4 or 8 bits where they were quantised in groups along its sum."""

import numpy as np

from workbench.common.precisions import GROUP, GROUPED_BITS, INT4
from workbench.compiler.graph.graph import node_pass
from workbench.compiler.graph.nodes import GroupedMatMul, Groups, MatMul, Node, QuantisedConstant
from workbench.compiler.graph.primitives import pad
from workbench.compiler.options import Options


@node_pass
def run(node: Node, options: Options) -> Node | None:
    if type(node) is not MatMul or not (groups := groups_of(node.inputs[1], bool(options.precision_of(node).factors))):
        return None
    missing = groups.steps.shape[-2] - node.inputs[1].shape[-2]
    inputs = [_lengthened(each, axis, missing) for each, axis in zip(node.inputs, (-1, -2), strict=True)]
    return GroupedMatMul(inputs, node.shape, node.dtype, groups)


def groups_of(weights: Node, is_asked_for: bool) -> Groups | None:
    """Returns the weights in groups, with zeros to fill the last one up, if that holds them exactly."""
    if not isinstance(weights, QuantisedConstant):
        return None
    steps, spread = weights.parts()
    if missing := -steps.shape[-2] % GROUP:
        after = [(0, 0)] * (steps.ndim - 2) + [(0, missing), (0, 0)]
        steps, spread = np.pad(steps, after), np.pad(spread, after, "edge")
    groups, spread = (each.reshape(*steps.shape[:-2], -1, GROUP, steps.shape[-1]) for each in (steps, spread))
    scales, low, high = spread[..., 0, :], groups.min(-2).astype("int16"), groups.max(-2).astype("int16")
    stored_as = next((name for name, bits in GROUPED_BITS.items() if (high - low).max() < 2**bits), None)
    # With one scale for each column, 8-bit weights belong to a model that is quantised as a whole.
    has_groups = is_asked_for or stored_as == INT4 or (scales != scales[..., :1, :]).any()
    if not (stored_as and has_groups and (spread == spread[..., :1, :]).all()):
        return None
    middle = 2 ** (GROUPED_BITS[stored_as] - 1)
    zeros = np.clip(0, -middle - low, middle - 1 - high).astype("int16")
    steps = (groups + zeros[..., None, :] if zeros.any() else groups).astype("int8").reshape(steps.shape)
    with np.errstate(over="ignore"):
        scales = short if np.array_equal(short := scales.astype("float16"), scales) else scales.astype("float32")
    return Groups(stored_as, steps, scales, zeros if zeros.any() else None)


def _lengthened(node: Node, axis: int, count: int) -> Node:
    after = [0] * len(node.shape)
    after[axis] = count
    return pad(node, [0] * len(after), after)
