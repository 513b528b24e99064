"""ONNX's QOperator form, with ONNX Runtime's additions to it. Each is a float operator between its quantisers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench.frontend.importers.onnx import layers, maths  # noqa: F401  # for their rules
from workbench.frontend.importers.onnx.quantisation import dequantise, integer_product, quantise
from workbench.frontend.importers.onnx.rules import RULES, rule

MICROSOFT = "com.microsoft."


def _like(name: str, *more: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function passes its keywords on to this operator, so it takes that one's attributes, and these."""

    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        names = [*inspect.signature(RULES[name]).parameters, *more]
        parameters = [inspect.Parameter(each, inspect.Parameter.KEYWORD_ONLY) for each in dict.fromkeys(names)]
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return function

    return declare


def _result(x: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return quantise(x, scale, like.new_zeros(()) if zero is None else zero)


@rule("QLinearConv")
@_like("Conv")
def _convolution(*inputs: Any, **attributes: Any) -> Tensor:
    image, weights, result, bias = inputs[:3], inputs[3:6], inputs[6:8], inputs[8:]
    biases = [each.float() * image[1] * weights[1] for each in bias]
    return quantise(RULES["Conv"](dequantise(*image), dequantise(*weights, axis=0), *biases, **attributes), *result)


@rule("ConvInteger")
@_like("Conv")
def _integer_convolution(x: Tensor, weights: Tensor, x_zero: Any = None, zero: Any = None, **attributes: Any) -> Tensor:
    """In float64, which holds the sums exactly."""
    x = x.double() if x_zero is None else x.double() - x_zero.double()
    weights = weights.double() if zero is None else weights.double() - zero.view(-1, *[1] * (weights.ndim - 1))
    return RULES["Conv"](x, weights, **attributes).int()


@rule("QLinearMatMul")
def _product(*inputs: Tensor) -> Tensor:
    (a, a_scale, a_zero), (b, b_scale, b_zero), (scale, zero) = inputs[:3], inputs[3:6], inputs[6:]
    product = dequantise(a, a_scale.float(), a_zero, axis=-2) @ dequantise(b, b_scale.float(), b_zero, axis=-1)
    return quantise(product, scale.float(), zero)


@rule(MICROSOFT + "QGemm")
def _gemm(*inputs: Any, alpha: float = 1, transA: int = 0, transB: int = 0) -> Tensor:
    a, b, (bias, scale, zero) = inputs[:3], inputs[3:6], (*inputs[6:], None, None, None)[:3]
    bias = None if bias is None else bias.float() * a[1] * b[1]
    result = RULES["Gemm"](dequantise(*a), dequantise(*b, axis=1 - transB), bias, alpha, alpha, transA, transB)
    return result if scale is None else _result(result, scale, zero, a[0])


@rule(MICROSOFT + "MatMulIntegerToFloat")
def _product_to_float(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *others: Any) -> Tensor:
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
    return _product_to_float(a, b, scale, b_scale, zero, b_zero, bias)


@rule(MICROSOFT + "QLinearConcat")
def _concatenation(scale: Tensor, zero: Tensor, *parts: Tensor, axis: int) -> Tensor:
    return quantise(torch.cat([dequantise(*parts[at : at + 3]) for at in range(0, len(parts), 3)], axis), scale, zero)


def _average_pool(x: Tensor, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    """Unlike ONNX's float operator, ONNX Runtime's counts as padding the overhang that `ceil_mode` adds."""
    if count_include_pad and attributes.get("ceil_mode"):
        size, auto_pad, given = attributes["kernel_shape"], attributes.get("auto_pad", "NOTSET"), attributes.get
        window = layers.Window(x, size, auto_pad, given("pads"), given("strides"), given("dilations"), ceil_mode=1)
        return RULES["AveragePool"](window.filled(x, 0), window.size, strides=window.stride)
    return RULES["AveragePool"](x, count_include_pad=count_include_pad, **attributes)


def _between_quantisers(name: str, count: int, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Tensor:
    floats = [dequantise(*inputs[at : at + 3]) for at in range(0, 3 * count, 3)]
    scale, zero = (*inputs[3 * count :], None)[:2]
    run: Callable[..., Tensor] = _average_pool if name == "AveragePool" else RULES[name]
    if not channels_last:
        return _result(run(*floats, **attributes), scale, zero, inputs[0])
    return _result(run(floats[0].movedim(-1, 1), **attributes).movedim(1, -1), scale, zero, inputs[0])


@rule(MICROSOFT + "QLinearWhere")
def _where(condition: Tensor, *inputs: Tensor) -> Tensor:
    return quantise(torch.where(condition, dequantise(*inputs[:3]), dequantise(*inputs[3:6])), *inputs[6:])


for _name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"):
    _function = functools.partial(_between_quantisers, _name, 2 if _name in ("Add", "Mul") else 1)
    rule(f"{MICROSOFT}QLinear{_name}")(_like(_name, *["channels_last"] * _name.endswith("Pool"))(_function))
