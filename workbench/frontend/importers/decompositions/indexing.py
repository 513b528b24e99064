"""Every kind of indexing, as a gather or a scatter along one flattened axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.frontend.importers.core.movement import replaced, scatter_rows, take, wrapped
from workbench.frontend.importers.core.pointwise import as_tensor
from workbench.frontend.importers.sizes import Size, is_static
from workbench.frontend.importers.tracer import aten, rule

Indices = Sequence[Tensor | None]
REDUCTIONS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Reshape a vector so that it broadcasts along one axis of a tensor of this rank."""
    return vector.view(replaced([1] * rank, axis % rank, vector.shape[0]))


def _flat_positions(indices: Sequence[Tensor], sizes: Sequence[Size]) -> Tensor:
    """Combine one index for each axis into a flat position. Each index is clamped to its own axis."""
    flat, *others = [index.clamp(0, size - 1) for index, size in zip(indices, sizes, strict=True)]
    for index, size in zip(others, sizes[1:], strict=True):
        flat = flat * size + index
    return flat


def _element_positions(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Return where, in `x` flattened, each element of `index` points."""
    ranges = [along(torch.arange(size), number, index.ndim) for number, size in enumerate(index.shape)]
    return _flat_positions(replaced(ranges, axis % x.ndim, index.to(torch.int64)), x.shape)


@rule(aten.gather)
def _gather(x: Tensor, axis: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    positions = _element_positions(torch.atleast_1d(x), axis, torch.atleast_1d(index))
    return take(x.reshape(-1), 0, positions).view(index.shape)


@rule(aten.scatter)
@rule(aten.scatter_add, reduce="add")
def _scatter(x: Tensor, axis: int, index: Tensor, source: Any, reduce: str | None = None) -> Tensor:
    index, reduction = torch.atleast_1d(index), REDUCTIONS[reduce] if reduce else "update"
    source = torch.atleast_1d(source) if isinstance(source, Tensor) else as_tensor(source, x.dtype).expand(index.shape)
    for number, size in enumerate(index.shape):
        source = aten.slice(source, number, 0, size)
    positions = _element_positions(torch.atleast_1d(x), axis, index)
    return scatter_rows(x.reshape(-1), positions.reshape(-1), source.reshape(-1), reduction).view(x.shape)


@rule(aten.scatter_reduce)
def _scatter_reduce(x: Tensor, axis: int, index: Tensor, source: Tensor, kind: str, include_self: bool = True) -> Any:
    if not include_self:  # a maximum or minimum can start from any of its updates
        x = _scatter(x, axis, index, source if kind in ("amax", "amin") else int(kind == "prod"))
    result = _scatter(x, axis, index, source, kind)
    if kind != "mean":
        return result
    counts = _scatter(torch.full_like(x, int(include_self)), axis, index, 1, "add").clamp(min=1)
    return result / counts if x.is_floating_point() else result // counts


@rule(aten.index_reduce)
def _index_reduce(x: Tensor, axis: int, index: Tensor, source: Tensor, kind: str, **options: bool) -> Tensor:
    spread = along(index.view(-1), axis, x.ndim).expand(source.shape) if x.ndim else index.view(())
    return _scatter_reduce(x, axis, spread, source, kind, **options)


def _as_rows(x: Tensor, indices: Indices) -> tuple[list[int], Tensor, int]:
    """Return the indexed axes, the positions in them when flattened, and where numpy puts the result's axes."""
    whole: list[Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        whole += index.nonzero().unbind(1) if index is not None and is_mask else [index]
    named = {axis: wrapped(index, x.shape[axis]) for axis, index in enumerate(whole) if index is not None}
    axes, sizes = list(named), [x.shape[axis] for axis in named]
    positions = _flat_positions(list(named.values()), sizes)
    return axes, positions, axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


@rule(aten.index.Tensor, aten._unsafe_index)
def _index(x: Tensor, indices: Indices) -> Tensor:
    axes, positions, place = _as_rows(x, indices)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    moved = x.permute(*others[:place], *axes, *others[place:])
    return take(moved.flatten(place, place + len(axes) - 1), place, positions)


@rule(aten.index_put, aten._unsafe_index_put)
def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool and is_static(values.shape) and values.numel() == 1:
        (axis, mask), value = given[0], values.view(()).to(x.dtype)
        mask = mask.view(*mask.shape, *[1] * (x.ndim - axis - mask.ndim))
        return torch.where(mask, x + value if accumulate else value, x)
    axes, positions, place = _as_rows(x, indices)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    sizes, moved = [x.shape[axis] for axis in others], x.permute(*axes, *others)
    shape = [*sizes[:place], *positions.shape, *sizes[place:]]
    values = values.view(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)
    values = values.movedim(list(range(place, place + positions.ndim)), list(range(positions.ndim)))
    rows, updates = moved.flatten(0, len(axes) - 1), values.reshape(positions.numel(), *sizes)
    result = scatter_rows(rows, positions.reshape(positions.numel()), updates, "add" if accumulate else "update")
    return result.view(moved.shape).movedim(list(range(x.ndim)), [*axes, *others])


# PyTorch would decompose these three into one another and index_put, and not all of them take negative indices.
@rule(aten.index_copy, aten.index_fill)
@rule(aten.index_add, accumulate=True)
def _put_slices(x: Tensor, axis: int, index: Tensor, source: Any, accumulate: bool = False, alpha: Any = 1) -> Tensor:
    source = as_tensor(source, x.dtype) if alpha == 1 else source * as_tensor(alpha, x.dtype)
    whole = torch.atleast_1d(x)
    return _index_put(whole, [*[None] * (axis % whole.ndim), index.view(-1)], source, accumulate).view(x.shape)


rule(aten.take)(lambda x, index: take(x.reshape(-1), 0, wrapped(index, x.numel())))


@rule(aten.put)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return _index_put(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate).view(x.shape)


@rule(aten.masked_scatter)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return torch.where(mask, take(source.reshape(-1), 0, mask.reshape(-1).cumsum(0) - 1).view(x.shape), x)


@rule(aten.slice_scatter)
def _slice_scatter(x: Tensor, source: Tensor, axis: int, start: Size, end: Size, step: int) -> Tensor:
    axis, source = axis % x.ndim, source.to(x.dtype)
    if step != 1 or not is_static([x.shape[axis], start or 0, end or 0]):
        positions = aten.slice(torch.arange(x.shape[axis]), 0, start, end, step)
        return _index_put(x, [*[None] * axis, positions], source, False)
    kept = range(x.shape[axis])[start:end]
    return torch.cat([aten.slice(x, axis, 0, kept.start), source, aten.slice(x, axis, kept.start + len(kept))], axis)


@rule(aten.select_scatter)
def _select_scatter(x: Tensor, source: Tensor, axis: int, position: Size) -> Tensor:
    if not isinstance(position, int):
        return _put_slices(x, axis, as_tensor(position, torch.int64), source.unsqueeze(axis))
    position = position % x.shape[axis]
    return _slice_scatter(x, source.unsqueeze(axis), axis, position, position + 1, 1)


def _numbered(x: Tensor) -> Tensor:
    if not is_static(x.shape):
        raise NotImplementedError("it needs a fixed shape")
    return torch.arange(x.numel(), dtype=torch.int32).view(x.shape)


@rule(aten.as_strided, aten.as_strided_copy, operator=aten.as_strided)
def _by_example(x: Tensor, *arguments: Any, operator: Callable[..., Tensor]) -> Tensor:
    """Run PyTorch's own operator on the elements' numbers to find where each goes, and gather them so."""
    return take(x.reshape(-1), 0, operator(_numbered(x), *arguments))


@rule(aten.diagonal, aten.diagonal_copy)
def _diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    x = x.movedim((first, second), (-2, -1))
    (rows, columns), row, column = x.shape[-2:], max(-offset, 0), max(offset, 0)
    steps = torch.arange(torch.sym_max(torch.sym_min(rows - row, columns - column), 0))
    return take(x.flatten(-2), x.ndim - 2, (steps + row) * columns + steps + column)


@rule(aten.as_strided_scatter, operator=aten.as_strided_scatter)
@rule(aten.diagonal_scatter, operator=aten.diagonal_scatter)
def _scatter_by_example(x: Tensor, source: Tensor, *arguments: Any, operator: Callable[..., Tensor]) -> Tensor:
    pool = torch.cat([x.reshape(-1), source.reshape(-1).to(x.dtype)])
    return take(pool, 0, operator(_numbered(x), _numbered(source) + x.numel(), *arguments))


@rule(aten.unfold, aten.unfold_copy)
def _unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.view(1)[:size]
    starts = torch.arange((x.shape[axis] - size) // step + 1) * step
    return take(x, axis, starts[:, None] + torch.arange(size)).movedim(axis % x.ndim + 1, -1)


@rule(aten.flip)
def _flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes if x.ndim else ():
        x = take(x, axis, (x.shape[axis] - 1) - torch.arange(x.shape[axis]))
    return x


@rule(aten.repeat)
def _repeat(x: Tensor, counts: Sequence[Size]) -> Tensor:
    pairs = list(zip(counts, [*[1] * (len(counts) - x.ndim), *x.shape], strict=True))
    spaced = x.view([each for _, size in pairs for each in (1, size)])
    return spaced.expand([each for pair in pairs for each in pair]).reshape([math.prod(pair) for pair in pairs])


@rule(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d, mode="reflect")
@rule(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d, mode="edge")
def pad_from_inside(x: Tensor, widths: Sequence[int], mode: str) -> Tensor:
    """`widths` are in pairs from the last axis backwards. `mode` is reflect, edge or wrap."""
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), start=1):
        if before or after:
            positions, size = torch.arange(-before, x.shape[-back] + after), x.shape[-back]
            if mode == "reflect":
                positions = (size - 1) - (positions % torch.sym_max(2 * size - 2, 1) - (size - 1)).abs()
            x = take(x, -back, positions % size if mode == "wrap" else positions)
    return x


@rule(aten._embedding_bag, aten._embedding_bag_forward_only)
def _embedding_bag(table: Tensor, ids: Tensor, offsets: Tensor, _scale_grad: bool, mode: int, *rest: Any) -> Any:
    _sparse, weights, has_last_offset, padding = rest
    count = len(offsets) - has_last_offset
    bags = torch.searchsorted(offsets.long(), torch.arange(len(ids)), right=True) - 1
    rows = take(table, 0, ids) if weights is None else take(table, 0, ids) * weights[:, None]
    spread = torch.where(ids == padding, count, bags)[:, None].expand(rows.shape)  # a spare bag takes the padding
    start, kind = torch.zeros(count + 1, table.shape[1], dtype=table.dtype), ("sum", "mean", "amax")[mode]
    result = torch.scatter_reduce(start, 0, spread, rows, kind, include_self=mode == 0)
    return result[:count], None, None, None  # the others serve training alone
