"""Quantised operators of ONNX and ONNX Runtime, written out in floats. The compiler finds the integer arithmetic."""

from typing import Any

import torch
from torch import Tensor
from tvm import relax

from workbench.frontend.importers.decompositions.indexing import along
from workbench.frontend.importers.onnx import layers, maths
from workbench.frontend.importers.onnx.rules import MICROSOFT, RULES, chosen, rule, torch_type
from workbench.frontend.importers.tracer import Traced, emit


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Shape a scale or zero point so that it broadcasts against `x`."""
    if values.numel() == 1:
        return values.view(())
    if block_size:
        return values.index_select(axis, torch.arange(x.shape[axis]) // block_size)
    return along(values, axis, x.ndim)


@rule("QuantizeLinear", MICROSOFT + "QuantizeLinear")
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


@rule("DequantizeLinear", MICROSOFT + "DequantizeLinear")
def dequantise(
    x: Tensor, scale: Tensor, zero: Any = None, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Any:
    is_weight = not any(isinstance(each, Traced) for each in (x, scale, zero)) and x.ndim > 1 and x.numel() > 0
    is_weight = is_weight and x.element_size() == 1 and scale.dtype == torch.float32 and not output_dtype
    if is_weight and block_size and scale.numel() > 1 and int(x.max()) - int(x.min()) < 2**4:
        zero = None if zero is None else zero.expand(scale.shape).to(x.dtype).movedim(axis, -1)
        return _in_blocks(x.movedim(axis, -1), scale.movedim(axis, -1), zero, block_size).movedim(-1, axis)
    if is_weight and not block_size:
        zero = x.new_zeros(scale.shape) if zero is None else zero
        settings = (each.view(()) if scale.numel() == 1 else each for each in (scale, zero))
        return emit(relax.op.dequantize, x, *settings, axis=axis % x.ndim)  # so that the compiler sees the integers
    steps = x.float() if zero is None else x.float() - _spread(zero, x, axis, block_size).float()
    dtype = torch_type(output_dtype) if output_dtype else scale.dtype
    return (steps * _spread(scale, x, axis, block_size).float()).to(dtype)


def _in_blocks(steps: Tensor, scales: Tensor, zeros: Tensor | None, size: int) -> Tensor:
    """Dequantise weights that have blocks along their last axis. Each block becomes a row with one scale."""
    rows = torch.nn.functional.pad(steps, (0, -steps.shape[-1] % size)).reshape(-1, size)
    floats = dequantise(rows, scales.reshape(-1), None if zeros is None else zeros.reshape(-1), axis=0)
    return floats.view(*steps.shape[:-1], -1)[..., : steps.shape[-1]]


@rule("MatMulInteger")
def integer_product(a: Tensor, b: Tensor, a_zero: Any = None, b_zero: Any = None) -> Tensor:
    a = a.int() if a_zero is None else a.int() - (a_zero[:, None] if a_zero.ndim == 1 else a_zero).int()
    return a @ (b.int() if b_zero is None else b.int() - b_zero.int())


def _result(x: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return quantise(x, scale, like.new_zeros(()) if zero is None else zero)


@rule("QLinearConv")
def _convolution(*inputs: Any, **attributes: Any) -> Tensor:
    image, weights, result, bias = inputs[:3], inputs[3:6], inputs[6:8], inputs[8:]
    biases = [each.float() * image[1] * weights[1] for each in bias]
    floats = layers.convolution(dequantise(*image), dequantise(*weights, axis=0), *biases, **attributes)
    return quantise(floats, *result)


@rule("ConvInteger")
def _integer_convolution(x: Tensor, weights: Tensor, x_zero: Any = None, zero: Any = None, **attributes: Any) -> Tensor:
    """Convolve in float64, which holds the sums exactly."""
    x = x.double() if x_zero is None else x.double() - x_zero.double()
    weights = weights.double() if zero is None else weights.double() - zero.view(-1, *[1] * (weights.ndim - 1))
    return layers.convolution(x, weights, **attributes).int()


@rule("QLinearMatMul")
def _product(*inputs: Tensor) -> Tensor:
    (a, a_scale, a_zero), (b, b_scale, b_zero), (scale, zero) = inputs[:3], inputs[3:6], inputs[6:]
    product = dequantise(a, a_scale.float(), a_zero, axis=-2) @ dequantise(b, b_scale.float(), b_zero, axis=-1)
    return quantise(product, scale.float(), zero)


@rule(MICROSOFT + "QGemm")
def _gemm(*inputs: Any, alpha: float = 1, transA: int = 0, transB: int = 0) -> Tensor:
    a, b, (bias, scale, zero) = inputs[:3], inputs[3:6], (*inputs[6:], None, None, None)[:3]
    bias = None if bias is None else bias.float() * a[1] * b[1]
    result = maths.gemm(dequantise(*a), dequantise(*b, axis=1 - transB), bias, alpha, alpha, transA, transB)
    return result if scale is None else _result(result, scale, zero, a[0])


@rule(MICROSOFT + "MatMulIntegerToFloat")
def product_to_float(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *others: Any) -> Tensor:
    a_zero, b_zero, bias = (*others, None, None, None)[:3]
    result = integer_product(a, b, a_zero, b_zero).float() * (a_scale * b_scale)
    return result if bias is None else result + bias


@rule("DynamicQuantizeLinear")
def _quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1)
    zero = (-low / scale).clamp(0, 255).round().to(torch.uint8)
    return quantise(x, scale, zero), scale, zero


@rule(MICROSOFT + "DynamicQuantizeMatMul")
def _dynamic_product(x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Any = None, bias: Any = None) -> Tensor:
    a, scale, zero = _quantise_dynamically(x)
    return product_to_float(a, b, scale, b_scale, zero, b_zero, bias)


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Split each byte along the last axis into its numbers, the lowest bits first."""
    return torch.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(-2)


@rule(MICROSOFT + "MatMulNBits")
def _product_of_few_bits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Any = None,
    groups: Any = None,
    bias: Any = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` is the least that will do. `OnnxSource` passes it on to the compiler."""
    chosen("bits", bits, dict.fromkeys((2, 4, 8)))
    steps, scales = _unpacked(packed.reshape(N, -1), bits)[:, :K], scales.reshape(N, -1)
    if zeros is None:
        zeros = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
    else:
        zeros = zeros.reshape(N, -1) if zeros.is_floating_point() else _unpacked(zeros.reshape(N, -1), bits)
    if groups is None and not zeros.is_floating_point():
        weights = _in_blocks(steps, scales, zeros[:, : scales.shape[1]], block_size)
    else:
        groups = torch.arange(K) // block_size if groups is None else groups[:K].long()
        weights = (steps.float() - zeros[:, groups]) * scales[:, groups]
    product = x @ weights.to(x.dtype).T
    return product if bias is None else product + bias


@rule(MICROSOFT + "GatherBlockQuantized")
def _gather_of_few_bits(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Any = None,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    if table.dtype == torch.uint8:  # packed, where ONNX's own 4-bit types arrive unpacked
        table, middle = _unpacked(table, bits), torch.tensor(2 ** (bits - 1))
        zeros = middle if zeros is None else _unpacked(zeros, bits)[..., : scales.shape[-1]]
    return RULES["Gather"](dequantise(table, scales, zeros, quantize_axis, block_size), indices, axis=gather_axis)


@rule(MICROSOFT + "DynamicQuantizeLSTM")
def _recurrent(x: Tensor, *inputs: Any, **attributes: Any) -> tuple[Tensor, ...]:
    """Its weights are dequantised, and its state stays in floats."""

    def floats(steps: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        return (steps.mT.float() - zero.view(len(steps), -1, 1)) * scale.view(len(steps), -1, 1)

    return RULES["LSTM"](x, floats(inputs[0], *inputs[7:9]), floats(inputs[1], *inputs[9:]), *inputs[2:7], **attributes)


@rule(MICROSOFT + "QLinearConcat")
def _concatenation(scale: Tensor, zero: Tensor, *parts: Tensor, axis: int) -> Tensor:
    return quantise(torch.cat([dequantise(*parts[at : at + 3]) for at in range(0, len(parts), 3)], axis), scale, zero)


def _average_pool(x: Tensor, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    """Unlike ONNX's float operator, ONNX Runtime's counts as padding the overhang that `ceil_mode` adds."""
    if count_include_pad and attributes.get("ceil_mode"):
        window = layers.Window(x, **attributes)
        return layers.average_pool(window.filled(x, 0), kernel_shape=window.size, strides=window.stride)
    return layers.average_pool(x, count_include_pad=count_include_pad, **attributes)


def _between_quantisers(*inputs: Any, name: str, channels_last: int = 0, **attributes: Any) -> Tensor:
    count = 2 if name in ("Add", "Mul") else 1
    floats = [dequantise(*inputs[at : at + 3]) for at in range(0, 3 * count, 3)]
    scale, zero = (*inputs[3 * count :], None)[:2]
    run: Any = _average_pool if name == "AveragePool" else RULES[name]
    result = run(floats[0].movedim(-1, 1), **attributes).movedim(1, -1) if channels_last else run(*floats, **attributes)
    return _result(result, scale, zero, inputs[0])


@rule(MICROSOFT + "QLinearWhere")
def _where(condition: Tensor, *inputs: Tensor) -> Tensor:
    return quantise(torch.where(condition, dequantise(*inputs[:3]), dequantise(*inputs[3:6])), *inputs[6:])


for _name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"):
    rule(f"{MICROSOFT}QLinear{_name}", name=_name)(_between_quantisers)
