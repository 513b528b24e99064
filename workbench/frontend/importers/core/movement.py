"""Operators that only move elements: views, concatenation, padding, gathers and scatters."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from tvm.relax import op

from workbench.frontend.importers.core.pointwise import aligned, as_tensor, common_types
from workbench.frontend.importers.operands import require
from workbench.frontend.importers.sizes import Size, at_least_zero, is_static, known
from workbench.frontend.importers.tracer import (
    Traced,
    assume_shape,
    aten,
    emit,
    follow_inputs,
    is_one,
    rule,
    tracer,
    window,
)
from workbench.frontend.torch_internals import assume

END = 2**62  # PyTorch and ONNX write "to the end" as a number at least this large

rule(aten.alias, aten.clone, aten.detach, aten.lift_fresh, aten.lift_fresh_copy, aten.resolve_conj)(lambda x: x)
rule(aten.index_select)(lambda x, axis, indices: take(x, axis, indices.view(-1)) if x.ndim else x)
rule(aten.embedding)(lambda table, ids, *_for_training: take(table, 0, ids))


def replaced(shape: Sequence[Size], axis: int, *sizes: Size) -> list[Size]:
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


@rule(aten.view.default, aten._unsafe_view, aten.view_copy.default)
def _view(x: Tensor, shape: Sequence[Size]) -> Tensor:
    given = [size for size in shape if not (isinstance(size, int) and size == -1)]
    if len(given) < len(shape):
        rest = tracer().sizes.quotient(x.numel(), math.prod(given))
        shape = [rest if isinstance(size, int) and size == -1 else size for size in shape]
    if str(list(x.shape)) == str(list(shape)):
        return x
    if not is_static(x.shape) and follow_inputs([*x.shape, *shape]) and not tracer().in_branch:
        counts = math.prod(x.shape), math.prod(shape)
        if not tracer().sizes.are_same(*counts):
            assume(counts[0] == counts[1])
            x = window(emit(op.reshape, x, tracer().dimensions(counts[:1])), 0, 0, counts[1])
    return emit(op.reshape, x, tracer().dimensions(shape))


@rule(aten.unsqueeze)
def _unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis %= x.ndim + 1
    return _view(x, [*x.shape[:axis], 1, *x.shape[axis:]])


@rule(aten.squeeze)
def _squeeze(x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    named = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    dropped = {axis % x.ndim for axis in named if x.ndim and is_one(x.shape[axis])}
    return _view(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@rule(aten.permute)
def _permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = [axis % x.ndim for axis in axes]
    return x if axes == sorted(axes) else emit(op.permute_dims, x, axes)


@rule(aten.expand)
def _expand(x: Tensor, shape: Sequence[Size], *, implicit: bool = False) -> Tensor:
    old = [*[1] * (len(shape) - x.ndim), *x.shape]
    shape = [was if isinstance(size, int) and size == -1 else size for was, size in zip(old, shape, strict=True)]
    x = aligned(_view(x, old), like=shape)[0]
    return x if str(list(x.shape)) == str(shape) else emit(op.broadcast_to, x, tracer().dimensions(shape))


@rule(aten.slice)
def _slice(x: Tensor, axis: int, start: Size | None, end: Size | None, step: int) -> Tensor:
    size, axis = x.shape[axis], axis % x.ndim
    if is_static([size, step, *(bound for bound in (start, end) if bound is not None)]):
        kept = range(size)[start:end:step]
        if len(kept) == size:
            return x
        if is_static(x.shape):
            return emit(op.strided_slice, x, [axis], [kept.start], [max(kept.stop, kept.start)], [step])
        if follow_inputs(x.shape) and kept:
            return window(x, axis, kept.start, len(kept), step)
        return take(x, axis, torch.tensor(kept, dtype=torch.int64))
    start, end = 0 if start is None else _bound(start, size), size if end is None else _bound(end, size)
    length = at_least_zero((end - start + step - 1) // step)
    if known(length == size):
        return x
    if isinstance(step, int) and follow_inputs([*x.shape, start, length]):
        return window(x, axis, start, length, step)
    return take(x, axis, torch.arange(length) * step + start)


def _bound(position: Size, size: Size) -> Size:
    """Resolve a bound as a Python slice does: it counts from the end if negative, and is clamped to the size."""
    if isinstance(position, int) and abs(position) >= END:
        return size if position > 0 else 0
    if not known(position >= 0):
        is_negative = 1 if known(position < 0) else torch.sym_min(torch.sym_max(-position, 0), 1)
        position = torch.sym_max(position + is_negative * size, 0)
    return position if known(position <= size) else torch.sym_min(position, size)


@rule(aten.select)
def _select(x: Tensor, axis: int, position: Size) -> Tensor:
    if not is_static([x.shape[axis], position]):
        if follow_inputs([*x.shape, position]) and not tracer().in_branch:
            size, axis = x.shape[axis], axis % x.ndim
            position = position if position >= 0 else position + size
            assume((position >= 0) & (position < size))
            return _view(window(x, axis, position, 1), replaced(x.shape, axis))
        return take(x, axis, wrapped(as_tensor(position, torch.int64), x.shape[axis]))
    position = range(x.shape[axis])[position]
    return _view(_slice(x, axis, position, position + 1, 1), replaced(x.shape, axis % x.ndim))


@rule(aten.split_with_sizes, aten.split_with_sizes_copy, aten.unsafe_split_with_sizes)
def _split(x: Tensor, sizes: Sequence[Size], axis: int) -> list[Tensor]:
    return [_slice(x, axis, *edges, 1) for edges in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@rule(aten.cat)
def _concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    dtype = common_types(tensors)[1]
    # PyTorch lets an empty vector, such as an unused attention cache, join any tensor.
    parts = [each for each in tensors if not (each.ndim == 1 and known(each.shape[0] == 0))]
    parts = [each.to(dtype) for each in parts if not known(each.shape[axis] == 0)] or [parts[0].to(dtype)]
    axis %= parts[0].ndim
    parts = [assume_shape(each, replaced(parts[0].shape, axis, each.shape[axis])) for each in parts]
    return parts[0] if len(parts) == 1 else emit(op.concat, parts, axis)


@rule(aten.constant_pad_nd)
def _pad(x: Tensor, widths: Sequence[Size], fill: float) -> Tensor:
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    if (
        is_static(widths)
        and follow_inputs(x.shape)
        and min(widths, default=0) >= 0
        and x.dtype == torch.float32
        and fill == 0
    ):
        return emit(op.nn.pad, x, [width for pair in pairs for width in pair]) if any(widths) else x
    for axis, pair in enumerate(pairs):
        shapes = (replaced(x.shape, axis, torch.sym_max(width, 0)) for width in pair)
        before, after = (as_tensor(fill, x.dtype).expand(shape) for shape in shapes)
        x = _concatenate([before, x, after], axis)
        x = _slice(x, axis, torch.sym_max(-pair[0], 0), x.shape[axis] + torch.sym_min(pair[1], 0), 1)
    return x


def wrapped(indices: Tensor, size: Size) -> Tensor:
    """Turn negative indices, which count from the end, into positive ones."""
    indices = indices.to(torch.int64)
    return (indices < 0) * size + indices  # as one chain, it is one kernel


def take(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Gather along `axis`, like `numpy.take`. The indices are clamped, so that none can read outside `x`."""
    axis %= x.ndim
    if not isinstance(x, Traced) and not isinstance(indices, Traced):
        picked = x.index_select(axis, indices.flatten().clamp(0, x.shape[axis] - 1))
        return picked.reshape(replaced(x.shape, axis, *indices.shape))
    if not isinstance(indices, Traced) and indices.numel() and isinstance(size := x.shape[axis], int):
        indices = indices.clamp(0, size - 1).to(torch.int32)
        first, count = int(indices.flatten()[0]), indices.numel()
        step = int(indices.flatten()[1]) - first if count > 1 else 1
        if step > 0 and follow_inputs(x.shape) and torch.equal(indices.flatten(), first + step * torch.arange(count)):
            evenly_spaced = _slice(x, axis, first, first + step * (count - 1) + 1, step)
            return _view(evenly_spaced, replaced(x.shape, axis, *indices.shape))
    if is_static(indices.shape) and indices.numel() and not known(x.shape[axis] > 0):
        # The read comes before the refusal, and must be safe.
        require(x.shape[axis] > 0, "it picks from an empty selection")
        x = _concatenate([x, as_tensor(0, x.dtype).expand(replaced(x.shape, axis, 1))], axis)
    return emit(op.take, x, indices, axis, mode="clip")


def scatter_rows(x: Tensor, rows: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """Combines updates[n] into x[rows[n]], in order. `reduction` is update, add, mul, min or max."""
    if known(rows.numel() == 0):
        return x
    if x.dtype == torch.bool:
        counts = scatter_rows(x.to(torch.int32), rows, updates.to(torch.int32), reduction)
        return counts != 0
    rows = rows.to(torch.int64).clamp(0, x.shape[0] - 1).view(rows.shape[0], 1)
    updates = assume_shape(updates.to(x.dtype), [rows.shape[0], *x.shape[1:]])
    return emit(op.scatter_nd, x, rows, updates, reduction)
