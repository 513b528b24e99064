"""Resizing and sampling of images. Resizing goes one axis at a time, as weighted gathers."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torchvision  # noqa: F401  # it declares its operators
from torch import Tensor

from workbench.frontend.importers.core.layers import Ints
from workbench.frontend.importers.core.movement import take
from workbench.frontend.importers.core.pointwise import as_tensor
from workbench.frontend.importers.core.reductions import widened
from workbench.frontend.importers.decompositions.indexing import along
from workbench.frontend.importers.operands import require, require_indices
from workbench.frontend.importers.sizes import Size, is_static
from workbench.frontend.importers.tracer import aten, rule

MAX_UNROLLED_TAPS = 8
SMALL_IMAGE = 128  # height plus width, up to which PyTorch resizes with another kernel
LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
CUBIC_SLOPE = -0.75  # PyTorch's choice for Keys' kernel


def resample(x: Tensor, axis: int, positions: Tensor, weights: Tensor) -> Tensor:
    """Each output along `axis` is a weighted sum. Both tables are [output, tap], and the weights sum to one."""
    count, axis = positions.shape[1], axis % x.ndim
    if count == 1:
        return take(x, axis, positions[:, 0])
    weights = weights.to(x.dtype)
    if count > MAX_UNROLLED_TAPS:
        return (take(x, axis, positions) * weights.view(*weights.shape, *[1] * (x.ndim - axis - 1))).sum(axis + 1)
    terms = [take(x, axis, column) for column in positions.T]
    shares = [along(column.contiguous(), axis, x.ndim) for column in weights.T]
    if count == 2:
        return (terms[1] - terms[0]) * shares[1] + terms[0]
    return functools.reduce(torch.add, map(torch.mul, terms, shares))


def _measured_taps(resize: Callable[[Tensor], Tensor], size: int, outputs: int) -> tuple[Tensor, Tensor]:
    """Find the positions and weights that PyTorch uses, by resizing impulses too far apart to interfere."""
    period = min(size, 12 * math.ceil(max(size / outputs, 1)) + 8)
    teeth = torch.arange(period)
    weights = resize((torch.arange(size) % period == teeth[:, None]).float()).T
    centres = (torch.arange(outputs) + 0.5) * size / outputs
    lowest = (centres.long() - period // 2).clamp(0, size - period)[:, None]
    positions = lowest + (teeth - lowest) % period
    order = torch.where(weights != 0, positions, size).argsort(dim=1)[:, : int((weights != 0).sum(1).max())]
    positions, weights = positions.gather(1, order), weights.gather(1, order)
    return torch.where(weights != 0, positions, positions[:, :1]), weights


def _computed_taps(name: str, size: Size, shape: Ints, axis: int, scale: Any, corners: bool) -> tuple[Tensor, Tensor]:
    """Compute the positions and weights in each call, in float32 as PyTorch does."""
    if name.endswith("_aa"):
        raise NotImplementedError("antialiasing needs an image of a fixed size")
    old, new = as_tensor(size, torch.float32), as_tensor(shape[axis], torch.float32)
    steps, ratio = torch.arange(shape[axis]).float(), as_tensor(1 / scale, torch.float32) if scale else old / new
    # At some sizes PyTorch's kernels ignore the scale.
    if "linear" in name:
        ratio = torch.where(new == old, 1, ratio)
    elif name == "upsample_nearest2d":
        is_small = as_tensor(sum(shape), torch.int64) <= SMALL_IMAGE
        ratio = torch.where(is_small & ((new == old) | (new == 2 * old)), old / new, ratio)
    if "nearest" in name:
        taps = [(((steps + 0.5 * ("exact" in name)) * ratio).floor(), torch.ones_like(steps))]
    else:
        exact = steps * ((old - 1) / (new - 1).clamp(min=1)) if corners else (steps + 0.5) * ratio - 0.5
        taps = _grid_taps(exact, CUBIC) if "cubic" in name else _grid_taps(exact.clamp(min=0), LINEAR)
    positions, weights = (torch.stack(each, 1) for each in zip(*taps, strict=True))
    return positions.long(), weights  # `take` clamps them


def _resize(x: Tensor, shape: Ints | None, *arguments: Any, operator: Any) -> Tensor:
    rank, corners = x.ndim - 2, [each for each in arguments if isinstance(each, bool)]
    scales = list(arguments[len(corners) :])
    scales = scales if len(scales) == rank and not isinstance(scales[0], list) else scales[0] or [None] * rank
    shape = shape or [math.floor(size * scale) for size, scale in zip(x.shape[2:], scales, strict=True)]
    result = x if x.is_floating_point() or not corners else x.float()
    for axis in reversed(range(rank)):
        if not is_static([*x.shape[2:], *shape]):
            taps = _computed_taps(operator.__name__, x.shape[2 + axis], shape, axis, scales[axis], any(corners))
            result = resample(result, 2 + axis, *taps)
            continue

        def resize(combs: Tensor, axis: int = axis) -> Tensor:
            # The other axes are resized too, since PyTorch copies an image whose size stays as it is.
            grows = [1 + (other != axis and x.shape[2 + other] != shape[other]) for other in range(rank)]
            sizes = [shape[axis] if other == axis else grows[other] for other in range(rank)]
            image = combs.view(1, len(combs), *(-1 if other == axis else 1 for other in range(rank)))
            factors = [scales[axis] if other == axis else None for other in range(rank)]
            response = operator.default(image, sizes, *corners, *factors)[0].movedim(1 + axis, 1)
            return response.reshape(len(combs), shape[axis], -1)[..., 0]

        result = resample(result, 2 + axis, *_measured_taps(resize, x.shape[2 + axis], shape[axis]))
    return result if result.dtype == x.dtype else result.round().clamp(0, 255).to(x.dtype)


for _name in (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic", "lanczos")),
):
    rule(getattr(aten, _name), operator=getattr(aten, _name))(_resize)


def _grid_taps(exact: Tensor, mode: int) -> list[tuple[Tensor, Tensor]]:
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
    for place, weight in _grid_taps(exact if mode == CUBIC else moved_inside(exact), mode):
        place = moved_inside(place) if mode == CUBIC else place
        inside = (place >= 0) & (place < size)
        taps.append((inside, torch.where(inside, place, 0).long(), weight))
    return taps


@rule(aten.grid_sampler_2d, aten.grid_sampler_3d)
def _sample(x: Tensor, grid: Tensor, mode: int, outside: int, align_corners: bool) -> Tensor:
    """PyTorch's decomposition multiplies a pixel by zero where a position is outside, which lets a NaN through."""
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


def _interpolate_at(x: Tensor, batch: Tensor, coordinates: Sequence[Tensor]) -> list[Tensor]:
    """Return the weighted corners of a linear interpolation in `x`, channels last. A corner outside is zero."""
    pixels, terms = x.movedim(1, -1), []
    for corner in itertools.product((0, 1), repeat=len(coordinates)):
        weight, inside, places = torch.ones((), dtype=x.dtype), torch.tensor(True), []
        for exact, side, size in zip(coordinates, corner, x.shape[2:], strict=True):
            place = exact.floor() + side
            weight = weight * (1 - (exact - place).abs())
            inside = inside & (place >= 0) & (place < size)
            places.append(torch.where(inside, place, 0).long())
        terms.append(torch.where(inside[..., None], pixels[(batch, *places)] * weight[..., None], 0))
    return terms


def align_regions(x: Tensor, batch: Tensor, boxes: Tensor, shape: Ints, ratio: int, aligned: bool, mean: bool) -> Any:
    """RoI align takes the mean of its samples, or else their maximum. They are [box, y, x, row, column, channel]."""
    coordinates, counted, inside = [], torch.tensor(True), torch.tensor(True)
    for axis, (outputs, size) in enumerate(zip(shape, x.shape[2:], strict=True)):
        start, end = (boxes[:, column].view(-1, 1, 1, 1, 1) - 0.5 * aligned for column in (1 - axis, 3 - axis))
        step = (end - start if aligned else (end - start).clamp(min=1)) / outputs
        # Without a ratio, the number of samples grows with the box, which may be up to twice the image's size.
        count = torch.full_like(step, ratio) if ratio > 0 else step.ceil()
        samples = along(torch.arange(ratio if ratio > 0 else -(-2 * size // outputs)), 3 + axis, 5)
        exact = start + along(torch.arange(outputs), 1 + axis, 5) * step + (samples + 0.5) * step / count
        counted, inside = counted & (samples < count), inside & (exact >= -1) & (exact <= size)
        require(~(count > samples.numel()), "a box is over twice the image's size; set the sampling ratio")
        coordinates.append(exact.clamp(0, size - 1))
    require_indices(images := batch.long(), x.shape[0])
    terms = _interpolate_at(x, images.view(-1, 1, 1, 1, 1), coordinates)
    has_nan = (coordinates[0] + coordinates[1]).isnan()[..., None] & counted[..., None]
    terms = [torch.where(has_nan, math.nan, torch.where(inside[..., None], term, 0)) for term in terms]
    counted = counted[..., None]
    if mean:
        total = torch.where(counted, functools.reduce(torch.add, terms), 0).sum((3, 4))
        return (total / counted.sum((3, 4)).clamp(min=1)).movedim(-1, 1)
    largest = torch.where(counted, functools.reduce(torch.maximum, terms), -math.inf).amax((3, 4))
    return torch.where(counted.any((3, 4)), largest, 0).movedim(-1, 1)


@rule(torch.ops.torchvision.roi_align)
def _roi_align(x: Tensor, regions: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Any:
    return align_regions(x, regions[:, 0], regions[:, 1:] * scale, (height, width), ratio, aligned, mean=True)
