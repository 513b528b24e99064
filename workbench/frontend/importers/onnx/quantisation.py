"""Quantised operators, written out in floats. The compiler finds the integer arithmetic in them."""

from typing import Any

import torch
from torch import Tensor
from tvm import relax

from workbench.frontend.importers.decompositions.indexing import along
from workbench.frontend.importers.onnx.rules import rule, torch_type
from workbench.frontend.importers.tracer import Traced, emit


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Shape a scale or zero point so that it broadcasts against `x`."""
    if values.numel() == 1:
        return values.view(())
    if block_size:
        return values.index_select(axis, torch.arange(x.shape[axis]) // block_size)
    return along(values, axis, x.ndim)


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Any = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """`saturate` applies only to 8-bit floats, which are refused."""
    dtype = torch_type(output_dtype) if output_dtype else torch.uint8 if zero is None else zero.dtype
    working = torch_type(precision) if precision else scale.dtype
    steps = (x.to(working) / _spread(scale, x, axis, block_size).to(working)).float().round()
    steps = steps if zero is None else steps + _spread(zero, x, axis, block_size).float()
    return steps.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantise(
    x: Tensor, scale: Tensor, zero: Any = None, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Any:
    is_weight = not any(isinstance(each, Traced) for each in (x, scale, zero)) and x.ndim > 1
    if is_weight and x.element_size() == 1 and scale.dtype == torch.float32 and not (block_size or output_dtype):
        zero = x.new_zeros(scale.shape) if zero is None else zero
        settings = (each.view(()) if scale.numel() == 1 else each for each in (scale, zero))
        return emit(relax.op.dequantize, x, *settings, axis=axis % x.ndim)  # so that the compiler sees the integers
    steps = x.float() if zero is None else x.float() - _spread(zero, x, axis, block_size).float()
    dtype = torch_type(output_dtype) if output_dtype else scale.dtype
    return (steps * _spread(scale, x, axis, block_size).float()).to(dtype)


@rule("MatMulInteger")
def integer_product(a: Tensor, b: Tensor, a_zero: Any = None, b_zero: Any = None) -> Tensor:
    a = a.int() if a_zero is None else a.int() - (a_zero[:, None] if a_zero.ndim == 1 else a_zero).int()
    return a @ (b.int() if b_zero is None else b.int() - b_zero.int())
