"""Rules for sums, extremes, means and variances, and for softmax and the normalisations that are made of them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.compiler.graph import primitives
from workbench.compiler.graph.nodes import Item, KernelCall, Mean, Node, Reduce, is_operator
from workbench.compiler.graph.primitives import apply, constant, reshape
from workbench.compiler.graph.rules.elementwise import clip, directly, rsqrt
from workbench.compiler.graph.rules.registry import Call, Seen, ints, rule
from workbench.compiler.symbolic import is_fixed, most
from workbench.runtime.targets import is_gpu


def divided(total: Node, count: Any) -> Node:
    """Multiplies by the reciprocal. The pass `exact_division` divides instead wherever the last bit could matter."""
    if not is_fixed(count):
        return apply("divide", total, primitives.scalar(count, total.dtype))
    product = apply("multiply", total, constant(1 / np.asarray(count), total.dtype))
    if product.value is not None:
        return product
    return Mean(product.inputs, product.shape, product.dtype, "multiply", np.asarray(count))


def mean_over(
    x: Node, axes: tuple[int, ...], centre: Node | None = None, longest: int = primitives.LONGEST_SUM
) -> Node:
    total = primitives.total(x, axes, centre, longest)
    return divided(total, math.prod(x.shape[axis] for axis in axes))


def _variance(x: Node, axes: tuple[int, ...], seen: Seen) -> Node:
    """Sums the mean in short stages, because the rounding error of a large mean would swamp a small variance."""
    return mean_over(x, axes, seen.means.setdefault((x, axes), mean_over(x, axes, longest=primitives.STAGE)))


def _reduction(name: str, reducer: Callable[[Node, tuple[int, ...], Seen], Node]) -> None:
    @rule(name)
    def reduced(call: Call) -> Node:
        axes = range(len(call.args[0].shape)) if call.attrs.axis is None else call.attrs.axis
        return reshape(reducer(call.args[0], ints(axes), call.seen), call.shape)


_reduction("sum", lambda x, axes, _: primitives.total(x, axes))
_reduction("min", lambda x, axes, _: apply("negative", primitives.reduce("max", apply("negative", x), axes)))
_reduction("max", lambda x, axes, _: primitives.reduce("max", x, axes))
_reduction("mean", lambda x, axes, seen: seen.means.get((x, axes)) or mean_over(x, axes))
_reduction("variance", _variance)


@rule("prod")
def _product(call: Call) -> Node | None:
    axes = range(len(call.args[0].shape)) if call.attrs.axis is None else ints(call.attrs.axis)
    return None if is_gpu(call.target) else reshape(primitives.reduce("prod", call.args[0], axes), call.shape)


def _softmax(x: Node, axis: int, seen: Seen, masked_rows_are_zero: bool = False) -> Node:
    largest = primitives.reduce("max", x, [axis])
    if masked_rows_are_zero:
        largest = clip(largest, float(np.finfo("float32").min), math.inf)
    powers = apply("exp", apply("subtract", x, largest))
    # Stages would keep attention from running row by row, and each lane of a vector sums its own share anyway.
    is_row = not is_fixed(x.shape[axis]) and axis in (-1, len(x.shape) - 1)
    total = primitives.total(powers, [axis], longest=most(x.shape[axis]) if is_row else primitives.LONGEST_SUM)
    # Any row with a finite entry sums to at least one.
    total = clip(total, 0.5, math.inf) if masked_rows_are_zero else total
    result = apply("multiply", powers, apply("divide", 1.0, total))
    seen.softmaxes[result] = x, axis
    return result


rule("nn.softmax")(lambda call: _softmax(call.args[0], int(call.attrs.axis), call.seen))


@rule("where", floats_only=False)
def _where(call: Call) -> Node | None:
    """PyTorch's attention zeroes the rows that are all -inf with five more passes. Softmax can do it in none."""
    condition, fill, result = call.args
    if result in call.seen.softmaxes and fill.equals(0):
        scores, axis = call.seen.softmaxes[result]
        by_row = condition.shape == primitives.resized(scores.shape, axis % len(scores.shape), 1)
        if by_row and _finds_masked_rows(condition, scores):
            return _softmax(scores, axis, call.seen, masked_rows_are_zero=True)
    return directly("where", call)


def _finds_masked_rows(condition: Node, scores: Node) -> bool:
    steps = []  # TVM's own importer asks whether any score is not -inf, and ours whether the largest is
    while len(condition.inputs) == 1 and (
        isinstance(condition, Item | KernelCall) or is_operator(condition, "logical_not", "astype")
    ):
        if isinstance(condition, KernelCall):
            steps.append(condition.kernel.name)
        elif is_operator(condition, "logical_not"):
            steps.append("not")
        condition = condition.inputs[0]
    if not (is_operator(condition, "equal") and condition.inputs[1].equals(-math.inf)):
        return False
    compared = condition.inputs[0]
    if steps:
        return steps == ["not", "max", "not"] and compared is scores
    return isinstance(compared, Reduce) and compared.kind == "max" and compared.inputs[0] is scores


def _normalised(x: Node, axes: tuple[int, ...], epsilon: float) -> Node:
    mean = mean_over(x, axes)
    return apply("multiply", apply("subtract", x, mean), rsqrt(apply("add", mean_over(x, axes, mean), epsilon)))


def along(vector: Node, axis: int, rank: int) -> Node:
    return reshape(vector, primitives.resized((1,) * rank, axis % rank, vector.size))


@rule("nn.layer_norm")
def _layer_norm(call: Call) -> Node | None:
    (x, scale, shift), axes = call.args, ints(call.attrs.axes)
    if [axis % len(x.shape) for axis in axes] != list(range(len(x.shape)))[-len(axes) :]:
        return None
    return apply("add", apply("multiply", _normalised(x, axes, call.attrs.epsilon), scale), shift)


@rule("nn.group_norm")
def _group_norm(call: Call) -> Node | None:
    (x, scale, shift), groups, rank = call.args, int(call.attrs.num_groups), len(call.shape)
    if int(call.attrs.channel_axis) != 1 or ints(call.attrs.axes) != tuple(range(2, rank)):
        return None
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    x = reshape(_normalised(grouped, tuple(range(2, rank + 1)), call.attrs.epsilon), x.shape)
    return apply("add", apply("multiply", x, along(scale, 1, rank)), along(shift, 1, rank))


@rule("nn.batch_norm")
def _batch_norm(call: Call) -> list[Node] | None:
    x, gamma, beta, mean, variance = call.args
    if call.attrs.training:
        return None
    scale = apply("multiply", gamma if call.attrs.scale else 1.0, rsqrt(apply("add", variance, call.attrs.epsilon)))
    shift = apply("subtract", beta if call.attrs.center else 0.0, apply("multiply", mean, scale))
    scale, shift = (along(vector, int(call.attrs.axis), len(x.shape)) for vector in (scale, shift))
    return [apply("add", apply("multiply", x, scale), shift), mean, variance]
