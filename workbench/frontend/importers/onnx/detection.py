"""The operators of detection heads."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from workbench.frontend.importers.decompositions.resampling import average_of_samples, region_samples
from workbench.frontend.importers.decompositions.selection import survivors
from workbench.frontend.importers.onnx.rules import chosen, rule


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
def _align_regions(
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
    shape = output_height, output_width
    terms, counted = region_samples(x, batch, boxes * spatial_scale, shape, sampling_ratio, aligned)
    if chosen("mode", mode, {"avg": True, "max": False}):
        return average_of_samples(terms, counted)
    largest = torch.where(counted, functools.reduce(torch.maximum, terms), -math.inf).amax((3, 4))
    return torch.where(counted.any((3, 4)), largest, 0).movedim(-1, 1)
