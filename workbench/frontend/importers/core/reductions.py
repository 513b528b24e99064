"""Operators along an axis: sums, extremes, running totals and sorting."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from tvm.relax import op

from workbench.frontend.importers.tracer import aten, emit, follow_inputs, rule

Axes = int | Sequence[int] | None


def _axes(x: Tensor, axes: Axes) -> list[int]:
    """Return the axes to reduce, sorted. None, or an empty list, stands for all of them."""
    named = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    return sorted({axis % x.ndim for axis in named}) if x.ndim else []


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.float16 else x


def _as_total(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


@rule(aten.sum, operator=op.sum)
@rule(aten.prod, operator=op.prod)
def _total(x: Tensor, axes: Axes = None, keep: bool = False, *, operator: Any, dtype: Any = None) -> Tensor:
    x = _as_total(x, dtype)
    if not x.ndim:
        return x
    working = x.to(torch.int64) if x.dtype == torch.bool else widened(x)
    return emit(operator, working, _axes(x, axes), keep).to(x.dtype)


@rule(aten.mean)
def _mean(x: Tensor, axes: Axes = None, keep: bool = False, *, dtype: Any = None) -> Tensor:
    if follow_inputs(x.shape):
        return _total(x, axes, keep, operator=op.mean, dtype=dtype)
    return _total(x, axes, keep, operator=op.sum, dtype=dtype) / math.prod(x.shape[axis] for axis in _axes(x, axes))


@rule(aten.amax, aten.max.default, operator=op.max)
@rule(aten.amin, aten.min.default, operator=op.min)
def _extreme(x: Tensor, axes: Axes = None, keep: bool = False, *, operator: Any) -> Tensor:
    if not x.ndim:
        return x
    working = x.to(torch.int8) if x.dtype == torch.bool else widened(x)
    extreme = emit(operator, working, _axes(x, axes), keep)
    return extreme > 0 if x.dtype == torch.bool else extreme.to(x.dtype)  # the largest of none is -128


@rule(aten.any)
def _any(x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
    found = x.to(torch.bool)
    found = found if axes == [] else _extreme(found, axes, keep, operator=op.max)
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


@rule(aten.cumsum, operator=op.cumsum)
@rule(aten.cumprod, operator=op.cumprod)
def _running(x: Tensor, axis: int, *, operator: Any, dtype: Any = None) -> Tensor:
    x = _as_total(x, dtype)
    return emit(operator, widened(x), axis % x.ndim).to(x.dtype) if x.ndim else x


def sorting_order(x: Tensor, axis: int, descending: bool) -> Tensor:
    """Return a stable argsort, with NaN as the largest. TVM's sort is undefined on NaN, so it sorts integer keys."""
    if x.is_floating_point():
        x = widened(x)
        whole = torch.int32 if x.dtype == torch.float32 else torch.int64
        magnitude = torch.where(x.isnan(), torch.iinfo(whole).max, x.abs().view(whole))
        keys = torch.where(x < 0, -magnitude, magnitude)
    else:
        keys = x.to(torch.int64) ^ torch.iinfo(torch.int64).min if x.dtype == torch.uint64 else x.to(torch.int64)
    return emit(op.argsort, ~keys if descending else keys, axis % x.ndim, dtype="int32").to(torch.int64)
