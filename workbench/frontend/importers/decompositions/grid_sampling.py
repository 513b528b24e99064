"""Sampling of images and volumes at a grid of positions.

PyTorch's own decomposition multiplies a pixel by zero for a position outside the image, which lets a NaN through.
"""

import functools
import itertools

import torch
from torch import Tensor

from workbench.frontend.importers.core.layers import widened
from workbench.frontend.importers.core.movement import take
from workbench.frontend.importers.tracer import aten, rule

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
CUBIC_SLOPE = -0.75  # PyTorch's choice for Keys' kernel


def _taps(exact: Tensor, mode: int) -> list[tuple[Tensor, Tensor]]:
    """Return the whole positions that one coordinate reads, each with its weight."""
    if mode == NEAREST:
        return [(exact.round(), torch.ones((), dtype=exact.dtype))]
    left = exact.floor()
    part, a = exact - left, CUBIC_SLOPE
    if mode == LINEAR:
        return [(left, 1 - part), (left + 1, part)]
    near = [((a + 2) * each - (a + 3)) * each * each + 1 for each in (part, 1 - part)]
    far = [(((each - 5) * each + 8) * each - 4) * a for each in (1 + part, 2 - part)]
    return [(left - 1, far[0]), (left, near[0]), (left + 1, near[1]), (left + 2, far[1])]


def _axis_taps(unit: Tensor, size: int, mode: int, outside: int, align_corners: bool) -> list[tuple[Tensor, ...]]:
    """Return, for each tap along one axis, whether it lies inside, its index, and its weight."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)

    def moved_inside(place: Tensor) -> Tensor:
        if outside == REFLECTION and span:
            place = span - ((place - low).abs() % (2 * span) - span).abs() + low
        return place if outside == ZEROS else place.clamp(0, size - 1)

    exact, taps = (unit + 1) / 2 * span + low, list[tuple[Tensor, ...]]()
    for place, weight in _taps(exact if mode == CUBIC else moved_inside(exact), mode):
        place = moved_inside(place) if mode == CUBIC else place
        inside = (place >= 0) & (place < size)
        taps.append((inside, torch.where(inside, place, 0).long(), weight))
    return taps


@rule(aten.grid_sampler_2d, aten.grid_sampler_3d)
def _sample(x: Tensor, grid: Tensor, mode: int, outside: int, align_corners: bool) -> Tensor:
    sizes, pixels, terms = x.shape[2:], widened(x).movedim(1, -1).flatten(0, -2), []
    units = zip(reversed(widened(grid).unbind(-1)), sizes, strict=True)
    for corner in itertools.product(*(_axis_taps(unit, size, mode, outside, align_corners) for unit, size in units)):
        inside, indices, weights = zip(*corner, strict=True)
        pixel = torch.arange(x.shape[0]).view(-1, *[1] * len(sizes))
        for index, size in zip(indices, sizes, strict=True):
            pixel = pixel * size + index
        values = torch.where(functools.reduce(torch.logical_and, inside)[..., None], take(pixels, 0, pixel), 0)
        terms.append(values * functools.reduce(torch.mul, weights)[..., None])
    return functools.reduce(torch.add, terms).movedim(-1, 1).to(x.dtype)
