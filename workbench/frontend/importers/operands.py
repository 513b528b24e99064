"""The operands on which PyTorch's operators raise: indices out of range, and integer division by zero.

The kernels clamp such values, so that they run safely. The program then refuses the call.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.frontend.importers.sizes import Size, is_static
from workbench.frontend.importers.tracer import aten, tracer


def require(condition: Any, refusal: str) -> None:
    tracer().require(condition, refusal)


def require_indices(indices: Any, size: Size, from_end: bool = False) -> None:
    """Refuse a call whose indices are out of range. With `from_end`, a negative index counts from the end."""
    tracer().watch(indices, -size if from_end else 0, size)


def require_divisor(dividend: Any, divisor: Any) -> None:
    if any(isinstance(each, float) or _is_float_tensor(each) for each in (dividend, divisor)):
        return
    is_allowed = divisor != 0
    if isinstance(dividend, Tensor) and not (is_static(dividend.shape) and dividend.numel()):
        is_allowed = torch.zeros_like(dividend) + divisor != 0  # nothing is divided if the dividend is empty
    require(is_allowed, "it divides a whole number by zero")


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _along_axis(x: Tensor, axis: int, indices: Any, *_: Any, from_end: bool = False) -> None:
    require_indices(indices, x.shape[axis] if x.ndim else 1, from_end)


def _advanced(x: Tensor, indices: Sequence[Tensor | None], *_: Any) -> None:
    axis = 0
    for each in indices:
        is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
        if each is not None and not is_mask:
            require_indices(each, x.shape[axis], from_end=True)
        axis += each.ndim if each is not None and is_mask else 1


def _bags(table: Tensor, ids: Tensor, offsets: Tensor, *_: Any) -> None:
    require_indices(ids, table.shape[0])
    ends = torch.cat([offsets[1:], offsets.new_full([1], ids.shape[0])])[: offsets.shape[0]]
    require((offsets <= ends) & (offsets[:1] == 0), "its offsets must rise from 0 to at most the number of ids")


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> None:
    needed = torch.broadcast_tensors(x, mask)[1].sum()
    require(needed <= source.numel(), "its mask selects more elements than its source has")


def _repeats(counts: Tensor, *_: Any, output_size: Size | None = None, **_others: Any) -> None:
    require(counts >= 0, "a number of repeats is negative")
    if output_size is not None:
        require(counts.sum() == output_size, "its repeats do not add up to `output_size`")


def _sorter(rows: Tensor, _values: Any, *, sorter: Tensor | None = None, **_others: Any) -> None:
    if sorter is not None:
        require_indices(sorter, rows.shape[-1])


def _division(dividend: Any, divisor: Any, *, rounding_mode: str | None = None) -> None:
    if rounding_mode:
        require_divisor(dividend, divisor)


def _unpool(_x: Tensor, positions: Tensor, shape: Sequence[int], *_: Any) -> None:
    require_indices(positions, torch.Size(shape).numel())


_ALONG_AXIS = (aten.index_select, aten.gather, aten.index_copy, aten.index_add, aten.index_reduce)
_SCATTERS = (aten.scatter, aten.scatter_add, aten.scatter_reduce)
# These take an operator's positional arguments.
_POSITIONAL: dict[Any, Callable[..., None]] = {
    **dict.fromkeys((*_ALONG_AXIS, *_SCATTERS), _along_axis),
    **dict.fromkeys((aten.index, aten.index_put), _advanced),
    **dict.fromkeys((aten.take, aten.put), lambda x, indices, *_: require_indices(indices, x.numel(), from_end=True)),
    **dict.fromkeys((aten._embedding_bag, aten._embedding_bag_forward_only), _bags),
    **dict.fromkeys((aten.max_unpool2d, aten.max_unpool3d), _unpool),
    **dict.fromkeys((aten.floor_divide, aten.remainder, aten.fmod, operator.floordiv, operator.mod), require_divisor),
    **dict.fromkeys((aten.select, aten.index_fill), functools.partial(_along_axis, from_end=True)),
    aten.embedding: lambda table, ids, *_: require_indices(ids, table.shape[0]),
    aten.select_scatter: lambda x, _source, axis, position: _along_axis(x, axis, position, from_end=True),
    aten.masked_scatter: _masked_scatter,
}
_WITH_KEYWORDS: dict[Any, Callable[..., None]] = {
    aten.div: _division,
    aten.repeat_interleave: _repeats,
    aten.searchsorted: _sorter,
}


def require_operands(function: Any, args: Any, kwargs: Any) -> None:
    """Check an operator of the model's own graph. Those that our rules call are not checked: they rely on clamping."""
    if function in _POSITIONAL:
        _POSITIONAL[function](*args)
    elif function in _WITH_KEYWORDS:
        _WITH_KEYWORDS[function](*args, **kwargs)
