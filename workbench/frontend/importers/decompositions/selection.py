"""Operators whose result's size depends on data. Each works at full size, and cuts to length last."""

from typing import Any

import torch
import torchvision
from torch import Tensor
from tvm import te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as script

from workbench.frontend.importers.core.movement import scatter_rows, take
from workbench.frontend.importers.core.symbols import size_from
from workbench.frontend.importers.sizes import Size
from workbench.frontend.importers.tracer import Traced, assume_shape, aten, emit_kernel, rule


def _first_true(flags: Tensor, count: Size) -> Tensor:
    """Return the positions of the first `count` true elements of a vector, then -1."""
    places = torch.where(flags, flags.cumsum(0) - 1, count)
    found = scatter_rows(torch.full([count + 1], -1), places, torch.arange(flags.shape[0]), "update")
    return take(found, 0, torch.arange(count))


def _coordinates(positions: Tensor, shape: Any) -> Tensor:
    columns: list[Tensor] = []
    for size in reversed(shape[1:]):
        columns, positions = [positions % size, *columns], positions // size
    return torch.stack([positions, *columns], 1)[:, : len(shape)]


@rule(aten.nonzero)
def _nonzero(x: Tensor) -> Tensor:
    flags = x.bool().reshape(x.numel())
    return _coordinates(_first_true(flags, size_from(flags.sum())), x.shape)


@rule(aten.nonzero_static)
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    positions = _first_true(x.bool().reshape(-1), size)
    return torch.where(positions[:, None] < 0, fill_value, _coordinates(positions, x.shape))


@rule(aten.masked_select)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@rule(aten.repeat_interleave.Tensor)
def _repeat_interleave(counts: Tensor, *, output_size: Size | None = None) -> Tensor:
    total = size_from(counts.sum()) if output_size is None else output_size
    return torch.searchsorted(counts.cumsum(0), torch.arange(total), right=True).to(counts.dtype)


def distinct(x: Tensor, axis: int | None, consecutive: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return what `numpy.unique` does: the distinct slices, their first positions, the inverse, and the counts."""
    whole = x.reshape(-1) if axis is None else x
    rows = whole.movedim(axis or 0, 0).unsqueeze(-1).flatten(1)
    order = torch.arange(length := rows.shape[0])
    for column in () if consecutive else reversed(range(rows.shape[1])):
        order = order[rows[order, column].sort(stable=True).indices]
    ordered, places = rows[order], torch.arange(length)
    is_first = (places == 0) | (ordered != ordered[(places - 1).clamp(min=0)]).any(1)
    group, first = is_first.cumsum(0) - 1, order[is_first]
    inverse = torch.zeros_like(order).scatter(0, order, group)
    counts = torch.zeros_like(first).scatter_add(0, group, torch.ones_like(group))
    return whole.index_select(axis or 0, first), first, inverse, counts


def _unique(x: Tensor, axis: int | None, consecutive: bool) -> tuple[Tensor, Tensor, Tensor]:
    values, _, inverse, counts = distinct(x, axis, consecutive)
    return values, inverse.view(x.shape) if axis is None else inverse, counts


# Their other arguments only say which results are wanted, and whether they may be left unsorted.
rule(aten._unique2)(lambda x, *_: _unique(x, None, False))
rule(aten.unique_dim)(lambda x, axis, *_: _unique(x, axis, False))
rule(aten.unique_consecutive)(lambda x, _inverse, _counts, axis: _unique(x, axis, True))


def _suppression_kernel(boxes: te.Tensor, limits: te.Tensor, threshold: te.Tensor) -> te.Tensor:
    groups, count = boxes.shape[:2]

    def body(inputs: Any, outputs: Any) -> Any:
        (corners, most, overlap), (kept,) = inputs, outputs

        def extent(group: Any, a: Any, b: Any) -> Any:
            sides = (
                tirx.min(corners[group, a, axis + 2], corners[group, b, axis + 2])
                - tirx.max(corners[group, a, axis], corners[group, b, axis])
                for axis in range(2)
            )
            return tirx.max(next(sides), 0.0) * tirx.max(next(sides), 0.0)

        with IRBuilder() as builder:
            with script.serial(0, groups) as group, script.seq_scope():
                taken = script.buffer_proxy(script.decl_buffer([1], "int64", scope="local"))
                taken[0] = tirx.const(0, "int64")
                with script.serial(0, count) as box:
                    script.buffer_store(kept, tirx.Cast("int8", box < most[group, 0]), [group, box])
                with script.serial(0, count) as box, script.If(kept[group, box] != 0), script.Then():  # noqa: SIM117
                    with script.If(taken[0] >= most[group, 1]):
                        with script.Then():
                            script.buffer_store(kept, tirx.const(0, "int8"), [group, box])
                        with script.Else(), script.seq_scope():
                            taken[0] = taken[0] + 1
                            with script.serial(box + 1, tirx.min(most[group, 0], count)) as other:
                                shared = extent(group, box, other)
                                union = extent(group, box, box) + extent(group, other, other) - shared
                                with script.If(shared / union > overlap[0]), script.Then():
                                    script.buffer_store(kept, tirx.const(0, "int8"), [group, other])
            return builder.get()

    return te.extern([(groups, count)], [boxes, limits, threshold], body, "suppression", dtype="int8")


def survivors(boxes: Tensor, candidates: Tensor, most: Tensor, threshold: Tensor) -> Tensor:
    """Flag the boxes that greedy non-maximum suppression keeps within each group.

    `boxes` is [group, box, 4], best first, with the low corner before the high one. Only the first `candidates` of
    each group take part, and at most `most` survive.
    """
    limits = torch.stack([candidates, most.view(()).expand(candidates.shape)], 1)
    if any(isinstance(each, Traced) for each in (boxes, limits, threshold)):
        flags = emit_kernel(_suppression_kernel, boxes.float(), limits, threshold.float().view(1), name="suppression")
        return assume_shape(flags, boxes.shape[:2]) != 0
    rows = []
    for group, (count, limit) in zip(boxes, limits.tolist(), strict=True):
        kept = torchvision.ops.nms(group[:count], -torch.arange(count, dtype=boxes.dtype), float(threshold))
        rows.append(torch.isin(torch.arange(len(group)), kept[: max(limit, 0)]))
    return torch.stack(rows)


@rule(torch.ops.torchvision.nms)
def _suppress(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    order, everything = scores.sort(descending=True, stable=True).indices, torch.full([1], scores.shape[0])
    return order[survivors(boxes[order][None], everything, everything, torch.tensor(threshold))[0]]
