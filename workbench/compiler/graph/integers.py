"""Exact products of 8-bit tensors. The kernels multiply them as they are stored; zero points are taken off after."""

from dataclasses import dataclass

import numpy as np

from workbench.compiler.graph.nodes import Conv, IntegerConv, IntegerMatMul, Node, Pool, Reduce, Shape, is_operator
from workbench.compiler.graph.primitives import apply, constant, resized
from workbench.compiler.kernels.cpu.dots import WORD

MAX_DEPTH = 2**15  # sums of products of up to 255 by 255 then fit 32 bits
SIGN = 128  # between a uint8 and the int8 that stands for the same
Terms = list[tuple[Node, Node]]  # tensors of whole numbers, each with its int32 factor


@dataclass(frozen=True)
class Bytes:
    """Whole numbers, as 8-bit values less a zero point. That is an int32 tensor, which broadcasts."""

    values: Node
    zero: Node

    def as_type(self, dtype: str) -> "Bytes":
        if self.values.dtype == dtype:
            return self
        return Bytes(flipped(self.values), apply("add", self.zero, SIGN if dtype == "uint8" else -SIGN))

    @classmethod
    def of_weights(cls, steps: np.ndarray, depth_axes: tuple[int, ...]) -> "Bytes | None":
        """Stores weights as signed bytes, with a zero point only for columns that need one. None if they don't fit."""
        low, high = (each(depth_axes, keepdims=True).astype("int32") for each in (steps.min, steps.max))
        if (high - low).max() >= 2 * SIGN or max(-low.min(), high.max()) >= 2 * SIGN:
            return None
        zero = np.clip(0, -SIGN - low, SIGN - 1 - high).astype("int32")
        return cls(constant((steps + zero).astype("int8")), constant(zero))


def flipped(values: Node) -> Node:
    """Converts uint8 to int8 or back, by shifting every value by 128."""
    if is_operator(values, "flip_sign"):
        return values.inputs[0]
    return apply("flip_sign", values, dtype="int8" if values.dtype == "uint8" else "uint8")


def matmul_terms(left: Bytes, right: Bytes, shape: Shape, activations: str) -> Terms | None:
    """Returns terms that add up to the product, or None if no kernel can compute it."""
    depth = left.values.shape[-1]
    by_row_and_column = left.zero.shape[-1:] in ((), (1,)) and right.zero.shape[-2:-1] in ((), (1,))
    if depth > MAX_DEPTH or not by_row_and_column or (right.values.value is None and depth % WORD):
        return None
    left, right = left.as_type(activations), right.as_type("int8")
    terms: Terms = [(IntegerMatMul([left.values, right.values], shape, "int32"), constant(1, "int32"))]
    terms.append((_total(right.values, -2), apply("negative", left.zero)))
    if not right.zero.equals(0):
        terms.append((_total(left.values, -1), apply("negative", right.zero)))
        terms.append((apply("multiply", left.zero, depth), right.zero))
    return terms


def conv_terms(image: Bytes, steps: np.ndarray, like: Conv, activations: str) -> Terms | None:
    """Returns terms that add up to the convolution `like` with these weights, or None if no kernel can compute it."""
    image, weights = image.as_type(activations), Bytes.of_weights(steps, (1, 2, 3))
    if weights is None or steps[0].size > MAX_DEPTH or image.zero.value is None or image.zero.size > 1:
        return None
    zero, by_filter = int(image.zero.value.item()), (1, -1, 1, 1)
    sums = IntegerConv([image.values, weights.values], like.shape, "int32", like.window, like.groups, zero=zero)
    totals = np.asarray(weights.values.value).sum((1, 2, 3), "int32").reshape(by_filter)
    terms = [(sums, constant(1, "int32")), (constant(totals), constant(-zero, "int32"))]
    if weights.zero.equals(0):
        return terms
    if like.groups > 1:
        return None
    pixels = apply("subtract", _total(image.values, 1), float(zero * steps.shape[1]))
    windows = Pool([pixels], resized(like.shape, 1, 1), "float32", like.window, "sum_pool")
    return [*terms, (windows, constant(-np.asarray(weights.zero.value).reshape(by_filter)))]


def _total(values: Node, axis: int) -> Node:
    """Sums bytes along an axis. At run time the sum is in float32, which holds it exactly."""
    if values.value is not None:
        return constant(values.value.sum(axis, "int32", keepdims=True))
    axis %= len(values.shape)
    return Reduce([values], resized(values.shape, axis, 1), "float32", "sum", [axis])
