"""Exact products of 8-bit tensors, and the rounding of their results to 8 bits again.

The kernels multiply the bytes as they are stored, and zero points are taken off afterwards. A chain of scales, biases
and zero points then becomes one weighted sum, with one multiply-add for each tensor.
"""

from dataclasses import dataclass, replace

import numpy as np

from workbench.compiler.graph import primitives
from workbench.compiler.graph.nodes import (
    Assemble,
    Conv,
    IntegerConv,
    IntegerMatMul,
    Node,
    Permute,
    Pool,
    Reduce,
    Reshape,
    Shape,
    is_operator,
)
from workbench.compiler.graph.primitives import apply, constant, resized
from workbench.compiler.kernels.cpu.instructions import WORD
from workbench.compiler.symbolic import is_fixed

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
    if (
        not is_fixed(depth)
        or depth > MAX_DEPTH
        or not by_row_and_column
        or (right.values.value is None and depth % WORD)
    ):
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
    if weights is None or steps[0].size > MAX_DEPTH or image.zero.value is None or image.zero.size != 1:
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


@dataclass(frozen=True)
class Linear:
    """A weighted sum of tensors, plus a constant."""

    terms: tuple[tuple[Node, np.ndarray], ...]  # each tensor with its weight
    shift: np.ndarray

    @classmethod
    def of(cls, node: Node) -> "Linear":
        """Expands a sum of quantised tensors into its terms. Any other tensor is a single term."""
        if node.value is not None:
            return cls((), node.value.astype("float64"))
        if is_operator(node, "weighted_sum"):
            shift, *others = node.inputs
            return cls(tuple(zip(others[::2], map(_wide, others[1::2]), strict=True)), _wide(shift))
        if is_operator(node, "dequantise"):
            values, zero, scale = node.inputs
            return cls(((values, _wide(scale)),), -_wide(zero) * _wide(scale))
        has_terms = any(is_operator(each, "weighted_sum", "dequantise") for each in node.inputs)
        if is_operator(node, "add", "subtract") and has_terms:
            first, second = map(cls.of, node.inputs)
            whole = first + second * (1 if is_operator(node, "add") else -1)
            if np.isfinite(whole.shift).all():
                return whole
        return cls(((node, np.ones(())),), np.zeros(()))

    def __add__(self, other: "Linear") -> "Linear":
        return Linear(self.terms + other.terms, self.shift + other.shift)

    def __mul__(self, factor: np.ndarray | float) -> "Linear":
        return Linear(tuple((node, weight * factor) for node, weight in self.terms), self.shift * factor)

    def shifted(self, amount: np.ndarray | float) -> "Linear":
        return Linear(self.terms, self.shift + amount)

    def node(self) -> Node:
        pairs = (each for node, weight in self.terms for each in (node, constant(weight, "float32")))
        return apply("weighted_sum", constant(self.shift, "float32"), *pairs, dtype="float32")


def _wide(node: Node) -> np.ndarray:
    return np.asarray(node.value, "float64")


@dataclass(frozen=True)
class Rounding:
    """The formula clip(round(x * factor) + zero, low, high), stored as `dtype`."""

    factor: float
    zero: int
    low: int
    high: int
    dtype: str

    def as_type(self, dtype: str) -> "Rounding":
        shift = 0 if dtype == self.dtype else SIGN if dtype == "uint8" else -SIGN
        return Rounding(self.factor, self.zero + shift, self.low + shift, self.high + shift, dtype)

    def bounded(self, operator: str, limit: float) -> "Rounding":
        """Rounding keeps the order of values, so a maximum or minimum before it can be taken after it."""
        step = int(np.clip(np.rint(limit * self.factor) + self.zero, self.low, self.high))
        return replace(self, low=step) if operator == "maximum" else replace(self, high=step)


def with_scalar(node: Node, *operators: str) -> tuple[Node, float] | None:
    """Returns the tensor and the number if the node applies one of these operators to such a pair."""
    if not is_operator(node, *operators):
        return None
    orders = [node.inputs] if is_operator(node, "divide", "subtract") else [node.inputs, node.inputs[::-1]]
    for tensor, other in orders:
        number = other.value if other.size == 1 else None
        if number is not None and tensor.shape == node.shape and np.isfinite(number).all():
            return tensor, float(number.item())
    return None


def requantised(cast: Node, activations: str) -> Node | None:
    """Rewrites the cast to 8 bits that ends ONNX's QuantizeLinear. The result is stored as `activations`."""
    x, limits = cast.inputs[0], np.iinfo(cast.dtype)
    x = x.inputs[0] if is_operator(x, "astype") and x.dtype == "int32" else x
    if x.dtype != "float32":
        return None
    rounding = Rounding(1.0, 0, int(limits.min), int(limits.max), cast.dtype)
    if not (_is_rounded_already(x, rounding.as_type(activations))):  # as after the maximum of a window of bytes
        for operator, limit in (("minimum", rounding.high), ("maximum", rounding.low)):
            if not (found := with_scalar(x, operator)) or found[1] != limit:
                return None
            x = found[0]
        if (found := with_scalar(x, "add")) and found[1].is_integer():
            x, rounding = found[0], replace(rounding, zero=int(found[1]))
        if not is_operator(x, "round"):
            return None
        x = x.inputs[0]
    stored = _rounded(x, rounding.as_type(activations))
    return stored if activations == cast.dtype else flipped(stored)


def _rounded(x: Node, how: Rounding) -> Node:
    if (found := with_scalar(x, "multiply", "divide")) and found[1] > 0:
        return _rounded(found[0], replace(how, factor=how.factor * found[1] ** (-1 if is_operator(x, "divide") else 1)))
    if found := with_scalar(x, "maximum", "minimum"):
        return _rounded(found[0], how.bounded("maximum" if is_operator(x, "maximum") else "minimum", found[1]))
    match x:
        case Reshape():
            return primitives.reshape(_rounded(x.inputs[0], how), x.shape)
        case Permute():
            return primitives.permute(_rounded(x.inputs[0], how), x.axes)
        case Assemble():
            return replace(x, inputs=[_rounded(each, how) for each in x.inputs], dtype=how.dtype, layers=())
    if _is_rounded_already(x, how):
        return x.inputs[0]
    # Ties go to the even side, so only an even zero point may be added before rounding.
    odd = how.zero % 2
    steps = (Linear.of(x) * how.factor).shifted(how.zero - odd).node()
    steps = primitives.broadcast(steps, x.shape)
    low, high = float(how.low - odd), float(how.high - odd)
    return apply("quantise", steps, low, high, constant(odd, "float32"), dtype=how.dtype)


def _is_rounded_already(x: Node, how: Rounding) -> bool:
    if not is_operator(x, "dequantise") or x.inputs[0].dtype != how.dtype or how.high - how.low < 2 * SIGN - 1:
        return False
    return x.inputs[1].equals(how.zero) and np.allclose(np.asarray(x.inputs[2].value) * how.factor, 1, rtol=1e-5)
