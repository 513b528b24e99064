"""The operands on which PyTorch's operators raise: indices out of range, and integer division by zero.

The kernels clamp such values, so that they run safely. The program then refuses the call.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.frontend.importers.sizes import Size, is_static, known
from workbench.frontend.importers.tracer import Rules, Traced, aten, tracer
from workbench.frontend.torch_internals import assume, formula_of
from workbench.runtime.calling import IndexRange

# The checks of the operators in a model's own graph. Those that our rules call are not checked: they rely on clamping.
CHECKS = Rules()


def _is_guard(condition: torch.SymBool) -> bool:
    """A claim about the inputs' sizes, which every call must meet, is tested before the call starts."""
    return tracer().sizes.of_inputs.decides(formula_of(condition)) and not tracer().in_branch


def require(condition: Any, refusal: str) -> None:
    """Have the program refuse inputs on which this, a tensor or a claim about sizes, is false."""
    if not isinstance(condition, Tensor):
        if known(condition):
            return
        if isinstance(condition, torch.SymBool) and _is_guard(condition):
            return assume(condition)
        condition = torch.scalar_tensor(condition, dtype=torch.bool)
    if not isinstance(condition, Traced) and condition.all():
        return
    active = tracer()
    allowed = IndexRange(layer=active.layer, low=1, high=2, refusal=refusal)
    if active.in_branch:
        active.refusals.append(allowed)
        is_first = (active.fault == 0) & (condition.logical_not().sum() > 0)
        active.fault = torch.where(is_first, len(active.refusals), active.fault)
    elif isinstance(condition, Traced):
        active.watch(condition.bool().to(torch.int8), allowed)
    else:
        raise ValueError(refusal)


def require_indices(indices: Any, size: Size, from_end: bool = False) -> None:
    """Refuse a call whose indices are out of range. With `from_end`, a negative index counts from the end."""
    active, low = tracer(), -size if from_end else 0
    if isinstance(indices, Traced) and isinstance(size, int) and not active.in_branch:
        active.watch(indices, IndexRange(layer=active.layer, low=low, high=size))
    else:
        indices = indices.long() if isinstance(indices, Tensor) else indices
        entries = f" of {size} entries" if isinstance(size, int) else ""
        require((indices >= low) & (indices < size), f"an index is outside its table{entries}")


@CHECKS.add(aten.div, rounding_mode=None)
@CHECKS.add(aten.floor_divide, aten.remainder, aten.fmod, operator.floordiv, operator.mod)
def require_divisor(dividend: Any, divisor: Any, rounding_mode: str | None = "floor") -> None:
    floats = (x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float) for x in (dividend, divisor))
    if not rounding_mode or any(floats):
        return
    is_allowed = divisor != 0
    if isinstance(dividend, Tensor) and not (is_static(dividend.shape) and dividend.numel()):
        is_allowed = torch.zeros_like(dividend) + divisor != 0  # nothing is divided if the dividend is empty
    require(is_allowed, "it divides a whole number by zero")


@CHECKS.add(aten.index_select, aten.gather, aten.index_copy, aten.index_add, aten.index_reduce)
@CHECKS.add(aten.scatter, aten.scatter_add, aten.scatter_reduce)
@CHECKS.add(aten.select, aten.index_fill, from_end=True)
def _along_axis(x: Tensor, axis: int, indices: Any, *_: Any, from_end: bool = False, **_others: Any) -> None:
    require_indices(indices, x.shape[axis] if x.ndim else 1, from_end)


CHECKS.add(aten.select_scatter)(lambda x, _source, axis, position: _along_axis(x, axis, position, from_end=True))
CHECKS.add(aten.take, aten.put)(lambda x, indices, *_: require_indices(indices, x.numel(), from_end=True))
CHECKS.add(aten.embedding)(lambda table, ids, *_: require_indices(ids, table.shape[0]))
CHECKS.add(aten.max_unpool2d, aten.max_unpool3d)(lambda _x, at, shape, *_: require_indices(at, math.prod(shape)))


@CHECKS.add(aten.index, aten.index_put)
def _advanced(x: Tensor, indices: Sequence[Tensor | None], *_: Any) -> None:
    axis = 0
    for each in indices:
        is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
        if each is not None and not is_mask:
            require_indices(each, x.shape[axis], from_end=True)
        axis += each.ndim if each is not None and is_mask else 1


@CHECKS.add(aten._embedding_bag, aten._embedding_bag_forward_only)
def _bags(table: Tensor, ids: Tensor, offsets: Tensor, *_: Any) -> None:
    require_indices(ids, table.shape[0])
    ends = torch.cat([offsets[1:], offsets.new_full([1], ids.shape[0])])[: offsets.shape[0]]
    require((offsets <= ends) & (offsets[:1] == 0), "its offsets must rise from 0 to at most the number of ids")


@CHECKS.add(aten.masked_scatter)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> None:
    needed = torch.broadcast_tensors(x, mask)[1].sum()
    require(needed <= source.numel(), "its mask selects more elements than its source has")


@CHECKS.add(aten.repeat_interleave)
def _repeats(counts: Tensor, *_: Any, output_size: Size | None = None, **_others: Any) -> None:
    require(counts >= 0, "a number of repeats is negative")
    if output_size is not None:
        require(counts.sum() == output_size, "its repeats do not add up to `output_size`")


@CHECKS.add(aten.searchsorted)
def _sorter(rows: Tensor, _values: Any, *, sorter: Tensor | None = None, **_others: Any) -> None:
    if sorter is not None:
        require_indices(sorter, rows.shape[-1])
