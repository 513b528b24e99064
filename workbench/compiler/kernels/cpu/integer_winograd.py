"""Winograd convolution of bytes in whole numbers, for CPUs whose exact products are of 16-bit pairs.

The transforms are scaled to whole numbers, so the result is a known multiple of the convolution. Sums wrap around in
32 bits, and the multiple's odd part has an inverse there. So only its twos use up bits.
"""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np
from tvm import tirx

from workbench.compiler.kernels.cpu.transforms import Matrices, Transform
from workbench.compiler.kernels.cpu.winograd import Pair, Winograd

LARGEST_BYTE, LARGEST_SHORT = 255, 2**15 - 1


class WholeTransform(Transform):
    """A transform that is scaled to whole numbers. Its output is a multiple of the plain transform's."""

    @functools.cached_property
    def matrices(self) -> Matrices:
        return _whole(self.outputs, self.taps)[0]


@functools.cache
def _whole(outputs: int, taps: int) -> tuple[Matrices, int]:
    """Returns the matrices and their multiple. The input's and weights' rows are reduced to lowest terms."""
    exact = np.vectorize(lambda each: Fraction(each).limit_denominator(), "O")

    def unit(row: np.ndarray) -> Fraction:
        return Fraction(math.gcd(*(each.numerator for each in row)), math.lcm(*(each.denominator for each in row)))

    data, weights, output = map(exact, Transform(outputs, taps).matrices)
    data_units, weight_units = (np.array([[unit(row)] for row in each]) for each in (data, weights))
    output = output * (data_units * weight_units).T
    multiple = math.lcm(*(each.denominator for each in output.flat))
    scaled = data / data_units, weights / weight_units, output * multiple
    return Matrices(*(each.astype(int) for each in scaled)), multiple


def _multiple(transforms: Pair) -> tuple[int, int]:
    """Returns the factor by which these transforms scale the result, as its odd part and its power of two."""
    multiple = math.prod(_whole(each.outputs, each.taps)[1] for each in transforms)
    twos = multiple & -multiple
    return multiple // twos, twos


def exact_transforms(transforms: Pair, weights: np.ndarray) -> Pair | None:
    """Returns the transforms in whole numbers, or None if an image could overflow them with these weights."""
    down, across = (WholeTransform(each.outputs, each.taps) for each in transforms)
    # The code of a transform pairs opposite points, whose scales are equal only if every point has its opposite.
    if any(each.size % 2 and each.size > 1 for each in transforms):
        return None
    if LARGEST_BYTE * np.abs(np.kron(down.matrices.input, across.matrices.input)).sum(1).max() > LARGEST_SHORT:
        return None
    taps = weights.reshape(-1, down.taps * across.taps).astype("float32")
    if np.abs(taps @ np.kron(down.matrices.weight, across.matrices.weight).T.astype("float32")).max() > LARGEST_SHORT:
        return None
    signs = weights.clip(0).astype(int), weights.clip(max=0).astype(int)
    largest = max(np.abs(part).sum((1, 2, 3)).max() for part in signs)
    return (down, across) if LARGEST_BYTE * int(largest) * _multiple(transforms)[1] < 2**31 else None


@dataclass(frozen=True)
class IntegerWinograd(Winograd):
    """Winograd convolution of a uint8 image. A lane of weights holds two channels."""

    transform_type: ClassVar[str] = "int16"

    def convolution(self, transformed: Any) -> Any:
        odd, twos = _multiple(self.transforms)
        without_odd = tirx.reinterpret("int32", transformed * tirx.const(pow(odd, -1, 2**32), "uint32"))
        return without_odd >> twos.bit_length() - 1
