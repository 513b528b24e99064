"""Operators that turn a tensor into a size that depends on data, or make a tensor of such a size."""

from collections.abc import Sequence
from typing import Any

import torch
from tvm import relax

from workbench.frontend.importers.core.pointwise import as_tensor
from workbench.frontend.importers.sizes import Size, at_least_zero
from workbench.frontend.importers.tracer import SYMBOLS, Traced, assume_shape, aten, emit, rule, tracer
from workbench.frontend.torch_internals import assume, formula_of

op = relax.op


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
    usual = torch.int64 if isinstance(value, SYMBOLS) else torch.tensor(value).dtype
    return as_tensor(value, dtype or usual).expand(shape)


def _filled(value: float) -> Any:
    return lambda shape, *_strides, dtype=None: torch.full(shape, value, dtype=dtype or torch.float32)


def _filled_like(x: torch.Tensor, value: Any, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    return as_tensor(value, dtype or x.dtype).expand(x.shape)


rule(aten.zeros, aten.empty, aten.empty_strided, aten.empty_permuted)(_filled(0))
rule(aten.ones)(_filled(1))
rule(aten.full_like, aten.fill)(_filled_like)
rule(aten.zeros_like, aten.empty_like, aten.zero)(lambda x, **options: _filled_like(x, 0, **options))
rule(aten.ones_like)(lambda x, **options: _filled_like(x, 1, **options))


@rule(aten.arange)
def _arange(*bounds: Size, dtype: torch.dtype | None = None) -> torch.Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not isinstance(step, int):
        raise NotImplementedError("a range of unknown length needs a fixed, whole step")
    length = at_least_zero((end - start + step - (1 if step > 0 else -1)) // step)
    positions = assume_shape(emit(op.arange, 0, *tracer().dimensions([length]), 1, "int64"), [length])
    return (positions if len(bounds) == 1 else positions * step + start).to(dtype or torch.int64)
