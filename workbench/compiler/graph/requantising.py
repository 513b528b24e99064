"""Rounds a float tensor to 8 bits in the fewest steps, where that tensor is itself made of quantised ones.

A chain of scales, biases and zero points becomes one weighted sum, with one multiply-add for each tensor.
"""

from dataclasses import dataclass, replace

import numpy as np

from workbench.compiler.graph import primitives
from workbench.compiler.graph.integers import SIGN, flipped
from workbench.compiler.graph.nodes import Assemble, Node, Permute, Reshape, is_operator
from workbench.compiler.graph.primitives import apply, constant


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
        if is_operator(node, "add", "subtract") and any(map(is_linear, node.inputs)):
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


def is_linear(node: Node) -> bool:
    return is_operator(node, "weighted_sum", "dequantise")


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
