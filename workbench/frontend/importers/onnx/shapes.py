"""Operators that make, move or pick elements."""

import functools
import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.frontend.importers.core.movement import END, replaced, wrapped
from workbench.frontend.importers.decompositions.indexing import along, pad_from_inside
from workbench.frontend.importers.decompositions.selection import distinct
from workbench.frontend.importers.onnx.rules import chosen, number, numbers, rule, sizes, torch_type
from workbench.frontend.importers.operands import require, require_indices
from workbench.frontend.importers.sizes import Size, at_least_zero, is_static, known
from workbench.frontend.importers.tracer import Traced, aten, follow_inputs
from workbench.frontend.torch_internals import assume

REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}

rule("Identity")(lambda x: x)
rule("Concat")(lambda *inputs, axis: torch.cat(inputs, axis))
rule("Transpose")(lambda x, perm=None: x.permute(list(reversed(range(x.ndim))) if perm is None else perm))
rule("Flatten")(lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
rule("Tile")(lambda x, repeats: x.repeat(sizes(repeats)))
rule("Size")(lambda x: _vector([x.numel()]).view(()))
rule("Shape")(lambda x, start=0, end=None: _vector(x.shape[start:end]))
rule("Squeeze")(lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(numbers(axes)))
rule("NonZero")(lambda x: x.nonzero().T)
rule("GatherElements")(lambda x, indices, axis=0: x.gather(axis, _indices(indices, x.shape[axis])))


def _vector(values: Any) -> Tensor:
    if is_static(values):
        return torch.tensor(list(values), dtype=torch.int64)
    return torch.stack([torch.scalar_tensor(each, dtype=torch.int64) for each in values])


def _indices(indices: Tensor, size: Size) -> Tensor:
    require_indices(indices, size, from_end=True)
    return wrapped(indices, size)


@rule("Constant")
def _constant(
    value: Any = None, value_float: Any = None, value_floats: Any = None, value_int: Any = None, value_ints: Any = None
) -> Tensor:
    if value is not None:
        return value
    given = next(each for each in (value_float, value_floats, value_int, value_ints) if each is not None)
    return torch.tensor(given, dtype=torch.int64 if value_float is None and value_floats is None else torch.float32)


@rule("ConstantOfShape")
def _filled(shape: Tensor, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.view(())).expand(_non_negative(sizes(shape)))


def _non_negative(shape: list[Size]) -> list[Size]:
    for size in shape:
        assume(size >= 0)
    return shape


@rule("EyeLike")
def _eye(x: Tensor, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return (torch.arange(columns) - torch.arange(rows)[:, None] == k).to(torch_type(dtype) if dtype else x.dtype)


@rule("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    bounds = [each.view(()) for each in (start, limit, delta)]
    if any(isinstance(each, Traced) and not each.settings for each in bounds):
        if not start.is_floating_point():
            return torch.arange(*sizes(start), *sizes(limit), number(delta), dtype=start.dtype)
        count = ((bounds[1] - bounds[0]) / bounds[2]).ceil().clamp(min=0).long().item()
    else:
        count = max(math.ceil((number(limit) - number(start)) / number(delta)), 0)
    working = torch_type(stash_type) if start.dtype == torch.float16 else start.dtype
    return (torch.arange(count).to(working) * bounds[2].to(working) + bounds[0].to(working)).to(start.dtype)


@rule("Reshape")
def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    wanted = [x.shape[axis] if known(size == 0) and not allowzero else size for axis, size in enumerate(sizes(shape))]
    return aten.view(x, wanted) if isinstance(x, Traced) else x.reshape(wanted)


def _larger(old: Size, new: Size) -> Size:
    """Return the size that two sizes broadcast to. The example decides whether they are equal or one is 1."""
    if not follow_inputs([old, new]):
        return old
    return old if old == new or new == 1 else new


@rule("Expand")
def _expand(x: Tensor, shape: Tensor) -> Tensor:
    pairs = itertools.zip_longest(reversed(x.shape), reversed(_non_negative(sizes(shape))), fillvalue=1)
    wanted = [new if known(old == 1) else old if known(new == 1) else _larger(old, new) for old, new in pairs]
    return x.expand(wanted[::-1])


@rule("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank = x.ndim + len(numbers(axes))
    return functools.reduce(torch.unsqueeze, sorted(axis % rank for axis in numbers(axes)), x)


@rule("Slice")
def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, ends = sizes(starts), sizes(ends)
    axes = range(len(starts)) if axes is None else numbers(axes)
    steps = [1] * len(starts) if steps is None else numbers(steps)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0:  # the same elements, counted from the other end
            size = x.shape[axis]
            start = max(start, -size) if is_static([start, size]) else start
            start, end = (-1 - max(min(each, END + 1), -END - 1) for each in (start, end))
            x, step = x.flip(axis), -step
        x = aten.slice(x, axis, start, end, min(step, END))
    return x


@rule("Split")
def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int | None = None, *, outputs: int) -> Any:
    each = (x.shape[axis] + (num_outputs or outputs) - 1) // (num_outputs or outputs)
    edges = itertools.accumulate([each] * outputs if split is None else sizes(split), initial=0)
    return tuple(aten.slice(x, axis, start, end) for start, end in itertools.pairwise(edges))


@rule("Gather")
def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    picked = x.index_select(axis, _indices(indices, x.shape[axis]).reshape(indices.numel()))
    return picked.reshape(replaced(x.shape, axis % x.ndim, *indices.shape))


@rule("GatherND")
def _gather_points(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batches = [along(torch.arange(size), axis, indices.ndim - 1) for axis, size in enumerate(x.shape[:batch_dims])]
    return aten.index(x, [*batches, *map(_indices, indices.unbind(-1), x.shape[batch_dims:])])


@rule("Scatter", "ScatterElements")
def _scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none") -> Tensor:
    kind, indices = chosen("reduction", reduction, REDUCTIONS), _indices(indices, x.shape[axis])
    return x.scatter_reduce(axis, indices, updates, kind) if kind else x.scatter(axis, indices, updates)


@rule("ScatterND")
def _scatter_points(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    kind, columns = chosen("reduction", reduction, REDUCTIONS), list(map(_indices, indices.unbind(-1), x.shape))
    if not columns:
        raise NotImplementedError("its indices name no axis")
    if kind in (None, "sum"):
        return x.index_put(columns, updates, accumulate=bool(kind))
    positions = aten.index(torch.arange(x.numel()).view(x.shape), columns)
    return x.flatten().scatter_reduce(0, positions.flatten(), updates.flatten(), kind).view(x.shape)


@rule("TensorScatter")
def _update_cache(cache: Tensor, update: Tensor, starts: Any = None, axis: int = -2, mode: str = "linear") -> Tensor:
    positions = along(torch.arange(update.shape[axis]), axis, cache.ndim)
    positions = positions if starts is None else positions + along(starts, 0, cache.ndim)
    positions = positions % cache.shape[axis] if chosen("mode", mode, {"linear": 0, "circular": 1}) else positions
    require_indices(positions, cache.shape[axis])
    return cache.scatter(axis, positions.expand(update.shape), update)


@rule("Compress")
def _compress(x: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    x, axis = x.flatten() if axis is None else x, axis or 0
    return x.index_select(axis, aten.slice(condition, 0, 0, x.shape[axis]).nonzero()[:, 0])


@rule("Unique")
def _unique(x: Tensor, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    values, first, inverse, counts = distinct(x, axis)
    if sorted:
        return values, first, inverse, counts
    order = first.argsort()
    return values.index_select(axis or 0, order), first[order], order.argsort()[inverse], counts[order]


@rule("Pad")
def _pad(x: Tensor, pads: Any, fill: Any = None, axes: Any = None, mode: str = "constant", value: float = 0) -> Tensor:
    pads, widths = sizes(pads), [0] * (2 * x.ndim)
    for place, axis in enumerate(range(x.ndim) if axes is None else numbers(axes)):
        back = 2 * (x.ndim - 1 - axis % x.ndim)
        widths[back : back + 2] = pads[place :: len(pads) // 2]
    grown, cropped = [at_least_zero(width) for width in widths], [width - at_least_zero(width) for width in widths]
    crops = not all(known(width == 0) for width in cropped)
    if chosen("mode", mode, {"constant": False, "reflect": True, "edge": True, "wrap": True}):
        return pad_from_inside(F.pad(x, cropped) if crops else x, grown, mode)
    if isinstance(fill, Traced):
        x = torch.where(F.pad(torch.ones(x.shape, dtype=torch.bool), grown), F.pad(x, grown), fill.view(()))
    else:
        x = F.pad(x, grown, value=value if fill is None or not fill.numel() else number(fill))
    return F.pad(x, cropped) if crops else x


@rule("Trilu")
def _triangle(x: Tensor, k: Any = 0, upper: int = 1) -> Tensor:
    distance = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]
    return torch.where(distance >= k if upper else distance <= k, x, torch.zeros((), dtype=x.dtype))


@rule("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    count = int(number(depth))
    is_hot = wrapped(indices, count).unsqueeze(axis) == along(torch.arange(count), axis, indices.ndim + 1)
    return torch.where(is_hot, values[1], values[0])


def require_lengths(lengths: Tensor, steps: Size) -> None:
    require((lengths >= 0) & (lengths <= steps), "a sequence's length is negative, or more than its number of steps")


@rule("ReverseSequence")
def reverse_sequences(x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    require_lengths(lengths, x.shape[time_axis])
    steps, ends = along(torch.arange(x.shape[time_axis]), time_axis, x.ndim), along(lengths.long(), batch_axis, x.ndim)
    return x.gather(time_axis, torch.where(steps < ends, ends - 1 - steps, steps).expand(x.shape))


@rule("DepthToSpace")
def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if chosen("mode", mode, {"DCR": True, "CRD": False}):
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@rule("SpaceToDepth")
def _space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    is_depth_first = chosen("mode", mode, {"DCR": True, "CRD": False})
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if is_depth_first else x
