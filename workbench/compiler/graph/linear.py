"""Weighted sums of tensors, so that a chain of scales, biases and zero points becomes one multiply-add for each."""

from dataclasses import dataclass

import numpy as np

from workbench.compiler.graph.nodes import Node, is_operator
from workbench.compiler.graph.primitives import apply, constant


@dataclass(frozen=True)
class Linear:
    terms: tuple[tuple[Node, np.ndarray], ...]  # each tensor with its weight
    shift: np.ndarray

    @classmethod
    def of(cls, node: Node) -> "Linear":
        """It looks into sums of quantised tensors. Any other tensor is a term."""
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
