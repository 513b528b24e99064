"""Operators that turn a tensor into a size that depends on data, or make a tensor of such a size."""

from collections.abc import Sequence
from typing import Any

import torch
from tvm.relax import op

from workbench.frontend.importers.core.pointwise import as_tensor, common_types
from workbench.frontend.importers.sizes import Size, at_least_zero
from workbench.frontend.importers.tracer import SYMBOLS, Traced, assume_shape, aten, emit, rule, tracer
from workbench.frontend.torch_internals import assume, formula_of


@rule(aten._local_scalar_dense, aten.item)
def _item(x: Traced) -> Size:
    if x.elements is not None:
        return x.elements.flat[0]
    if x.is_floating_point():
        raise NotImplementedError("a float that is computed at run time is used as a Python number")
    return size_from(x, signed=True) != 0 if x.dtype == torch.bool else size_from(x, signed=True)


def size_from(x: torch.Tensor, signed: bool = False) -> Size:
    """Return a tensor's one element as a symbolic size."""
    if not isinstance(x, Traced):
        return int(x)
    active = tracer()
    symbol = active.sizes.of_scalar(x.view(()).to(torch.int64))
    if not signed:
        assume(symbol >= 0)
    active.symbol_settings[formula_of(symbol)] = x.settings or frozenset()
    return symbol


@rule(aten.scalar_tensor)
def _scalar_tensor(value: Size, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    return tracer().sizes.tensor(formula_of(value)).to(dtype or torch.float32)


@rule(aten.full)
def _full(shape: Sequence[Size], value: Any, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    usual = common_types([value])[1] if isinstance(value, SYMBOLS) else torch.tensor(value).dtype
    return as_tensor(value, dtype or usual).expand(shape)


@rule(aten.zeros, aten.empty, aten.empty_strided, aten.empty_permuted, value=0)
@rule(aten.ones, value=1)
def _filled(shape: Sequence[Size], *_strides: Any, value: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.full(shape, value, dtype=dtype or torch.float32)


@rule(aten.full_like, aten.fill)
@rule(aten.zeros_like, aten.empty_like, aten.zero, value=0)
@rule(aten.ones_like, value=1)
def _filled_like(x: torch.Tensor, value: Any, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    return as_tensor(value, dtype or x.dtype).expand(x.shape)


@rule(aten.arange)
def _arange(*bounds: Size, dtype: torch.dtype | None = None) -> torch.Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not isinstance(step, int):
        raise NotImplementedError("a range of unknown length needs a fixed, whole step")
    length = at_least_zero((end - start + step - (1 if step > 0 else -1)) // step)
    positions = assume_shape(emit(op.arange, 0, *tracer().dimensions([length]), 1, "int64"), [length])
    return (positions if len(bounds) == 1 else positions * step + start).to(dtype or torch.int64)
