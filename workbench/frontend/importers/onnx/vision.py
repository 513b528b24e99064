"""Operators on images and boxes: resizing, sampling at a grid or in regions, and non-maximum suppression."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.frontend.importers.core.pointwise import as_tensor
from workbench.frontend.importers.decompositions.indexing import along
from workbench.frontend.importers.decompositions.resampling import align_regions, resample
from workbench.frontend.importers.decompositions.selection import survivors
from workbench.frontend.importers.onnx.rules import chosen, numbers, rule, sizes
from workbench.frontend.importers.sizes import Size, is_static, known

NEAREST = {
    "round_prefer_floor": lambda exact: (exact - 0.5).ceil(),
    "round_prefer_ceil": lambda exact: (exact + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}
ASPECT_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}


def _source_positions(mode: str, size: Size, outputs: Size, scale: Any, region: list[Any]) -> Tensor:
    """Return where each output lies in the input. Like ONNX Runtime it uses float32, as rounding decides near ties."""
    steps, (start, end) = torch.arange(outputs, dtype=torch.float32), region
    centred, between = (steps + 0.5) / scale - 0.5, torch.sym_max(outputs - 1, 1)
    several = as_tensor(outputs, torch.int64) > 1
    cropped = start * (size - 1) + steps * (end - start) * (size - 1) / between
    options = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + size / 2 * (1 - outputs / (size * scale)),
        "pytorch_half_pixel": torch.where(several, centred, steps),
        "align_corners": steps * (size - 1) / between,
        "asymmetric": steps / scale,
        "tf_half_pixel_for_nn": (steps + 0.5) / scale,
        "tf_crop_and_resize": torch.where(several, cropped, steps + (start + end) * (size - 1) / 2),
    }
    return chosen("coordinate_transformation_mode", mode, options)


def _cubic(distance: Tensor, a: float) -> Tensor:
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, (((distance - 5) * distance + 8) * distance - 4) * a
    return torch.where(distance <= 1, near, torch.where(distance < 2, far, 0))


def _scaled(size: Size, scale: float) -> Size:
    return size if scale == 1 else int(torch.tensor(scale) * size) if is_static([size]) else math.floor(scale * size)


@rule("Resize")
def _resize(
    x: Tensor,
    *inputs: Any,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:
        return _upsample(x, inputs[0], mode)
    region, scales, shape = (None if each is None or not each.numel() else each for each in (*inputs, None, None)[:3])
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    bounds = numbers(region) if crops else [0] * len(axes) + [1] * len(axes)
    lengths = [x.shape[axis] for axis in axes]
    if shape is None:
        scales = numbers(scales)
        shape = list(map(_scaled, lengths, scales))
    else:
        shape = sizes(shape)
        scales = [1 if known(new == old) else new / old for new, old in zip(shape, lengths, strict=True)]
        if pick := chosen("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ASPECT_POLICIES):
            scales = [pick(scales)] * len(axes)
            shape = [math.floor(scale * size + 0.5) for scale, size in zip(scales, lengths, strict=True)]
    reach = chosen("mode", mode, {"nearest": 0, "linear": 1, "cubic": 2})
    result, outside = x if x.is_floating_point() or not reach else x.float(), torch.tensor(False)
    for place, axis in reversed(list(enumerate(axes))):
        size, scale = lengths[place], scales[place]
        if known(scale == 1) and not crops:
            continue
        exact = _source_positions(coordinate_transformation_mode, size, shape[place], scale, bounds[place :: len(axes)])
        outside = outside | along((exact < 0) | (exact > size - 1), axis, x.ndim)
        if reach:
            squeeze = min(scale, 1) if antialias else 1
            radius = math.ceil(reach / squeeze)
            positions = exact.floor()[:, None] + torch.arange(1 - radius, 1 + radius)
            distance = (positions - exact[:, None]).abs() * squeeze
            weights = (1 - distance).clamp(min=0) if reach == 1 else _cubic(distance, cubic_coeff_a)
            weights = torch.where((positions < 0) | (positions >= size), 0, weights) if exclude_outside else weights
            weights = (weights / weights.sum(1, True)).nan_to_num()
        else:
            positions = chosen("nearest_mode", nearest_mode, NEAREST)(exact)[:, None]
            weights = torch.ones(exact.shape[0], 1)
        result = resample(result, axis, positions.long().clamp(0, size - 1), weights)
    return (torch.where(outside, extrapolation_value, result) if crops else result).to(x.dtype)


@rule("Upsample")
def _upsample(x: Tensor, scales: Any, mode: str = "nearest") -> Tensor:
    scales = torch.tensor(numbers(scales))
    old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil" if scales.min() < 1 else "floor"}
    return _resize(x, None, scales, mode=mode, opset=11, **old)


@rule("GridSample")
def _grid_sample(
    x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Any:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x.to(grid.dtype), grid, mode, padding_mode, bool(align_corners)).to(x.dtype)


@rule("NonMaxSuppression")
def _suppress(
    boxes: Tensor, scores: Tensor, most: Any = None, overlap: Any = None, least: Any = None, center_point_box: int = 0
) -> Tensor:
    first, second = boxes[..., :2], boxes[..., 2:]
    first, second = (first - second / 2, first + second / 2) if center_point_box else (first, second)
    corners = torch.cat([torch.minimum(first, second), torch.maximum(first, second)], -1)
    (batches, classes, _), (ranked, order) = scores.shape, scores.sort(dim=-1, descending=True, stable=True)
    candidates = (torch.ones_like(ranked, dtype=torch.bool) if least is None else ranked > least.view(())).sum(-1)
    groups = corners[torch.arange(batches)[:, None, None], order].flatten(0, 1)
    most, overlap = torch.tensor(0) if most is None else most, torch.tensor(0.0) if overlap is None else overlap
    group, rank = survivors(groups, candidates.flatten(), most, overlap).nonzero().unbind(1)
    return torch.stack([group // classes, group % classes, order.flatten(0, 1)[group, rank]], 1)


@rule("RoiAlign")
def _roi_align(
    x: Tensor,
    boxes: Tensor,
    batch: Tensor,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    *,
    opset: int,
) -> Tensor:
    options = {None: opset >= 16, "half_pixel": True, "output_half_pixel": False}
    aligned = chosen("coordinate_transformation_mode", coordinate_transformation_mode, options)
    mean = chosen("mode", mode, {"avg": True, "max": False})
    return align_regions(x, batch, boxes * spatial_scale, (output_height, output_width), sampling_ratio, aligned, mean)
