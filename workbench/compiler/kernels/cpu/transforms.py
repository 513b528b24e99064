"""Winograd's minimal filtering along one axis (Lavin and Gray, 2016), built by Toom-Cook interpolation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import polynomial
from tvm import tirx

from workbench.compiler.kernels.access import Index

# With infinity these allow eight products a tile. More would lose too much float32 precision.
POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5)
MAX_PRODUCTS = len(POINTS) + 1


class Matrices(NamedTuple):
    """The convolution of data d with weights g is output @ ((weight @ g) * (input @ d))."""

    input: np.ndarray
    weight: np.ndarray
    output: np.ndarray


@dataclass(frozen=True)
class Transform:
    """The algorithm F(outputs, taps), which computes that many outputs of a filter with `size` products."""

    outputs: int
    taps: int

    @property
    def size(self) -> int:
        return self.outputs + self.taps - 1

    @functools.cached_property
    def matrices(self) -> Matrices:
        points = POINTS[: self.size - 1]
        others = {point: [other for other in points if other != point] for point in points}
        rows = [np.append(polynomial.polyfromroots(others[point]), 0) for point in points]
        scales = [np.prod([point - other for other in others[point]]) for point in points]

        def powers(count: int) -> np.ndarray:
            return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

        weight = powers(self.taps) / np.array([*scales, 1])[:, None]
        return Matrices(np.array([*rows, polynomial.polyfromroots(points)]), weight, powers(self.outputs).T)


def transformed_input(transform: Transform, row: Index, values: Sequence[Any]) -> Any:
    """Returns one row of the input matrix times `values`."""

    def line(weights: np.ndarray, names: Sequence[Any]) -> Any:
        # Rows for opposite points have the same even and odd halves up to sign, so LLVM computes them once.
        halves = [list(zip(weights[parity::2], names[parity::2], strict=True)) for parity in (0, 1)]
        signs = [np.sign(next((weight for weight, _ in reversed(half) if weight), 0)) for half in halves]
        signed = [(sign, half) for sign, half in zip(signs, halves, strict=True) if sign]
        return _weighted_sum([(sign, _weighted_sum([(w * sign, name) for w, name in half])) for sign, half in signed])

    return _select_row(transform.matrices.input, row, values, line)


def transformed_output(transform: Transform, row: Index, values: Sequence[Any]) -> Any:
    """Returns one row of the output matrix times `values`."""

    def line(weights: np.ndarray, names: Sequence[Any]) -> Any:
        # Columns for opposite points enter every row as their sum or their difference.
        paired = range(1, transform.size - 2, 2)
        terms = [
            (weights[i], names[i] + names[i + 1] if weights[i] == weights[i + 1] else names[i] - names[i + 1])
            for i in paired
        ]
        single = [i for i in range(transform.size) if i not in paired and i - 1 not in paired]
        return _weighted_sum([*terms, *((weights[i], names[i]) for i in single)])

    return _select_row(transform.matrices.output, row, values, line)


def combination(matrix: np.ndarray, row: Index, values: Sequence[Any]) -> Any:
    """Returns one row of `matrix` times `values`."""
    return _select_row(matrix, row, values, lambda weights, names: _weighted_sum([*zip(weights, names, strict=True)]))


def _select_row(matrix: np.ndarray, row: Index, values: Sequence[Any], line: Any) -> Any:
    """A choice among all rows, which folds away once the loop over `row` is unrolled."""
    names = [tirx.Var(f"x{number}", value.ty.dtype) for number, value in enumerate(values)]
    result = line(matrix[-1], names)
    for number, weights in enumerate(matrix[:-1]):
        result = tirx.Select(row == number, line(weights, names), result)
    for name, value in zip(names, values, strict=True):
        result = tirx.Let(name, value, result)
    return result


def _weighted_sum(terms: Sequence[tuple[float, Any]]) -> Any:
    # Starting from a term of weight one lets every other become a single add, subtract or FMA.
    ordered = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    (weight, first), *others = ordered
    total = first if weight == 1 else _times(weight, first)
    for weight, value in others:
        total = total - value if weight == -1 else total + (value if weight == 1 else _times(weight, value))
    return total


def _times(weight: float, value: Any) -> Any:
    dtype = str(value.ty.dtype)
    return value * tirx.const(int(weight) % 2**32 if dtype == "uint32" else np.dtype(dtype).type(weight).item(), dtype)
