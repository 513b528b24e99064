"""Rounds a float tensor to 8 bits in the fewest steps, where that tensor is itself made of quantised ones."""

from dataclasses import dataclass, replace

import numpy as np

from workbench.compiler.graph import primitives
from workbench.compiler.graph.integers import SIGN, flipped
from workbench.compiler.graph.linear import Linear
from workbench.compiler.graph.nodes import Assemble, Node, Permute, Reshape, is_operator
from workbench.compiler.graph.primitives import apply, constant


@dataclass(frozen=True)
class Rounding:
    """clip(round(x * factor) + zero, low, high), as `dtype`."""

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
    """The tensor and the number, if the node is one of these operators on such a pair."""
    if not is_operator(node, *operators):
        return None
    for tensor, other in (node.inputs, node.inputs[::-1])[: 1 if is_operator(node, "divide", "subtract") else 2]:
        if (
            other.value is not None
            and other.size == 1
            and tensor.shape == node.shape
            and np.isfinite(other.value).all()
        ):
            return tensor, float(other.value.item())
    return None


def requantised(cast: Node, activations: str) -> Node | None:
    """For a cast to 8 bits that ends ONNX's QuantizeLinear. The result is stored as `activations`."""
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
    return apply(
        "quantise", steps, float(how.low - odd), float(how.high - odd), constant(odd, "float32"), dtype=how.dtype
    )


def _is_rounded_already(x: Node, how: Rounding) -> bool:
    if not is_operator(x, "dequantise") or x.inputs[0].dtype != how.dtype or how.high - how.low < 2 * SIGN - 1:
        return False
    return x.inputs[1].equals(how.zero) and np.allclose(np.asarray(x.inputs[2].value) * how.factor, 1, rtol=1e-5)
