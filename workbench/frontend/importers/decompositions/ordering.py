"""Sorting, ranks, and the positions of extremes. NaN counts as the largest, and the first of equals wins."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench.frontend.importers.core.movement import take
from workbench.frontend.importers.core.reductions import sorting_order
from workbench.frontend.importers.decompositions.indexing import along
from workbench.frontend.importers.sizes import Size, is_static
from workbench.frontend.importers.tracer import aten, rule

Pair = tuple[Tensor, Tensor]
EXACT_IN_FLOAT32 = 2**24


@rule(aten.max.dim, extreme=torch.amax)
@rule(aten.min.dim, extreme=torch.amin)
def _extreme_with_position(x: Tensor, axis: int, keep: bool, extreme: Callable[..., Tensor]) -> Pair:
    if not x.ndim:
        return x, torch.zeros((), dtype=torch.int64)
    best, size = extreme(x, axis, True), x.shape[axis]
    # The fast reductions are those of float32.
    dtype = torch.float32 if is_static([size]) and size < EXACT_IN_FLOAT32 else torch.int64
    countdown = along((size - torch.arange(size)).to(dtype), axis, x.ndim)
    position = (size - torch.where((x == best) | x.isnan(), countdown, 0).amax(axis, keep)).long()
    return best if keep else best.squeeze(axis), position


@rule(aten.argmax, extreme=torch.amax)
@rule(aten.argmin, extreme=torch.amin)
def _position(x: Tensor, axis: int | None, keep: bool, extreme: Callable[..., Tensor]) -> Tensor:
    if axis is None:
        return _extreme_with_position(x.reshape(-1), 0, False, extreme)[1].view([1] * x.ndim if keep else [])
    return _extreme_with_position(x, axis, keep, extreme)[1]


@rule(aten.topk)
def _top(x: Tensor, count: Size, axis: int, largest: bool, _sorted: bool = True) -> Pair:
    if not x.ndim:
        return x, torch.zeros((), dtype=torch.int64)
    order = aten.slice(sorting_order(x, axis, largest), axis, 0, count)
    return x.gather(axis, order), order


@rule(aten.sort.default, aten.sort.stable)
def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Pair:
    return _top(x, None, dim, descending)  # stable whether or not that is asked for


def _ranked(x: Tensor, axis: int, keep: bool, rank: Callable[[Tensor], Tensor]) -> Any:
    """Return the value and position at the place in sorted order that `rank` picks from the sorted values."""
    values, order = _sort(torch.atleast_1d(x), axis, False)
    picked = (each.gather(axis, rank(values)) for each in (values, order))
    return tuple(each if keep and x.ndim else each.squeeze(axis) for each in picked)


@rule(aten.kthvalue)
def _kth_value(x: Tensor, k: int, axis: int, keep: bool) -> Any:
    return _ranked(x, axis, keep, lambda values: torch.full_like(values.narrow(axis, 0, 1), k - 1, dtype=torch.int64))


@rule(aten.median, skips_nan=False)
@rule(aten.nanmedian, skips_nan=True)
def _median(x: Tensor, axis: int | None = None, keep: bool = False, *, skips_nan: bool) -> Any:
    if axis is None:
        return _median(x.reshape(-1), 0, skips_nan=skips_nan)[0]

    def middle(values: Tensor) -> Tensor:
        numbers = (~values.isnan()).sum(axis, True)
        rank = (numbers - 1).clamp(min=0) // 2
        return rank if skips_nan else torch.where(numbers < values.shape[axis], numbers, rank)

    return _ranked(x, axis, keep, middle)


@rule(aten.mode)
def _mode(x: Tensor, axis: int, keep: bool) -> Any:
    def end_of_longest_run(values: Tensor) -> Tensor:
        rows = values.movedim(axis, -1).contiguous()
        lengths = torch.arange(rows.shape[-1]) - torch.searchsorted(rows, rows)
        return lengths.argmax(-1, True).movedim(-1, axis)

    return _ranked(x, axis, keep, end_of_longest_run)


def _doubling(combine: Callable[..., Any], parts: list[Tensor], axis: int) -> list[Tensor]:
    """Compute a prefix scan under any associative `combine`, in a logarithmic number of steps."""
    size, distance = parts[0].shape[axis] if parts[0].ndim else 1, 1
    while distance < size:
        earlier, later = ([each.narrow(axis, start, size - distance) for each in parts] for start in (0, distance))
        pairs = zip(parts, combine(earlier, later), strict=True)
        parts, distance = [torch.cat([old.narrow(axis, 0, distance), new], axis) for old, new in pairs], distance * 2
    return parts


@rule(aten.cummax, wins=torch.ge)
@rule(aten.cummin, wins=torch.le)
def _running_extreme(x: Tensor, axis: int, wins: Callable[..., Tensor]) -> Any:
    def combine(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        newer = wins(later[0], earlier[0]) | later[0].isnan()
        return [torch.where(newer, new, old) for old, new in zip(earlier, later, strict=True)]

    positions = along(torch.arange(x.shape[axis]), axis, x.ndim).expand(x.shape) if x.ndim else torch.tensor(0)
    return tuple(_doubling(combine, [x, positions], axis))


@rule(aten.searchsorted)
def _search(
    rows: Tensor, values: Any, *, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Tensor:
    values = values if isinstance(values, Tensor) else torch.tensor(values)
    rows, size = rows if sorter is None else rows.gather(-1, sorter), rows.shape[-1]
    start, end = torch.zeros_like(values, dtype=torch.int64), torch.full_like(values, size, dtype=torch.int64)
    for _ in range(size.bit_length()):
        middle = (start + end) // 2
        probe = take(rows, 0, middle) if rows.ndim == 1 else rows.gather(-1, middle.clamp(max=size - 1))
        is_before = (start == end) | (probe > values if right or side == "right" else probe >= values)
        start, end = torch.where(is_before, start, middle + 1), torch.where(is_before, middle, end)
    return start.to(torch.int32 if out_int32 else torch.int64)


rule(aten.logcumsumexp)(lambda x, axis: _doubling(lambda a, b: [torch.logaddexp(*a, *b)], [x], axis)[0])
rule(aten.bucketize)(lambda values, boundaries, **options: _search(boundaries, values, **options))
