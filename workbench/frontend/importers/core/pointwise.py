"""Element-wise operators, with PyTorch's type promotion."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tvm import relax, te, tirx

from workbench.frontend.importers.sizes import is_static, known
from workbench.frontend.importers.tracer import SYMBOLS, Traced, assume_shape, aten, dtype_name, emit, emit_kernel, rule
from workbench.frontend.torch_internals import PROMOTION, elementwise_dtypes

op = relax.op


def as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(dtype)
    if isinstance(value, SYMBOLS):
        return torch.scalar_tensor(value, dtype=torch.int64).to(dtype)
    with np.errstate(all="ignore"):  # a number that does not fit wraps or overflows, as in PyTorch's kernels
        return torch.from_numpy(np.array(value).astype(dtype_name(dtype)))


def common_types(values: Sequence[Any], kind: PROMOTION = PROMOTION.DEFAULT) -> tuple[torch.dtype, torch.dtype]:
    """Return the type to compute in, and that of the result."""
    return elementwise_dtypes(*(1 if isinstance(each, SYMBOLS) else each for each in values), type_promotion_kind=kind)


def aligned(*tensors: Tensor) -> Sequence[Tensor]:
    """Prepare tensors for broadcasting. Sizes that depend on data are assumed equal, and checked at run time."""
    if all(is_static(each.shape) for each in tensors):
        return tensors
    wanted: dict[int, Any] = {}
    for each in tensors:
        for axis, size in enumerate(each.shape, -each.ndim):
            if not known(size == 1) and (axis not in wanted or isinstance(size, int)):
                wanted[axis] = size
    return [
        assume_shape(each, [1 if known(size == 1) else wanted[at] for at, size in enumerate(each.shape, -each.ndim)])
        for each in tensors
    ]


def promoting(kind: PROMOTION = PROMOTION.DEFAULT) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function so that its positional arguments become tensors of the type that PyTorch computes in."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def promoted(*values: Any, **keywords: Any) -> Any:
            working, result = common_types(values, kind)
            if kind is PROMOTION.ALWAYS_BOOL:  # a number is compared as its tensor would store it
                values = tuple(as_tensor(each, common_types(values)[1]) for each in values)
            return function(*aligned(*(as_tensor(each, working) for each in values)), **keywords).to(result)

        return promoted

    return decorate


def direct(operator: Callable[..., Any], for_bools: Callable[..., Any] | None = None) -> Callable[..., Any]:
    return lambda *values: emit(for_bools if for_bools and values[0].dtype == torch.bool else operator, *values)


def _compare(operator: Callable[..., Any], a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.bool:  # LLVM would take true for -1
        a, b = a.to(torch.int8), b.to(torch.int8)
    if a.is_floating_point() and isinstance(a, Traced) and isinstance(b, Traced) and a.value.same_as(b.value):
        b = b.neg().neg()  # TVM would take x == x for true
    return emit(operator, a, b)


for _name, _operator in {
    "eq": op.equal,
    "ne": op.not_equal,
    "lt": op.less,
    "le": op.less_equal,
    "gt": op.greater,
    "ge": op.greater_equal,
}.items():
    rule(getattr(aten, _name))(promoting(PROMOTION.ALWAYS_BOOL)(functools.partial(_compare, _operator)))
for _name in ("exp", "log", "sin", "cos", "sqrt", "rsqrt", "tanh", "sigmoid", "atan2"):
    rule(getattr(aten, _name))(promoting(PROMOTION.INT_TO_FLOAT)(direct(getattr(op, _name))))
for _name in ("floor", "ceil", "trunc", "round"):
    rule(getattr(aten, _name).default)(
        promoting()(lambda x, name=_name: emit(getattr(op, name), x) if x.is_floating_point() else x)
    )
rule(aten.mul)(promoting()(direct(op.multiply, op.logical_and)))
rule(aten.maximum)(promoting()(direct(op.maximum, op.logical_or)))
rule(aten.minimum)(promoting()(direct(op.minimum, op.logical_and)))
rule(aten.bitwise_and)(promoting()(direct(op.bitwise_and, op.logical_and)))
rule(aten.bitwise_or)(promoting()(direct(op.bitwise_or, op.logical_or)))
rule(aten.bitwise_xor)(promoting()(lambda a, b: a != b if a.dtype == torch.bool else emit(op.bitwise_xor, a, b)))
rule(aten.bitwise_not)(direct(op.bitwise_not, op.logical_not))
rule(aten.neg)(promoting()(direct(op.negative)))
rule(aten.abs)(promoting()(lambda x: emit(op.abs, x) if x.dtype.is_signed else x))
rule(aten.relu)(promoting()(direct(op.nn.relu)))
rule(aten.isnan)(lambda x: promoting(PROMOTION.ALWAYS_BOOL)(direct(op.isnan))(x) if x.is_floating_point() else x != x)
rule(aten.silu)(promoting()(lambda x: x * x.sigmoid()))


@rule(aten.add)
def _add(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return promoting()(lambda a, b: direct(op.add, op.logical_or)(a, _scaled(b, alpha)))(a, b)


@rule(aten.sub)
def _subtract(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return promoting()(lambda a, b: emit(op.subtract, a, _scaled(b, alpha)))(a, b)


def _scaled(x: Tensor, alpha: Any) -> Tensor:
    return x if known(alpha == 1) else x * as_tensor(alpha, x.dtype)


def _safe_divisor(b: Tensor) -> Tensor:
    """An integer division by zero, or of the smallest integer by -1, would kill the process."""
    return torch.where((b == 0) | (b == -1) if b.dtype.is_signed else b == 0, torch.ones((), dtype=b.dtype), b)


@rule(aten.div)
def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return promoting(PROMOTION.INT_TO_FLOAT)(direct(op.divide))(a, b)
    return promoting()({"floor": _floor_divide, "trunc": _truncating_divide}[rounding_mode])(a, b)


@rule(aten.floor_divide)
@promoting()
def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        quotient = emit(op.floor_divide, a, _safe_divisor(b))
        return torch.where(b == -1, -a, quotient) if b.dtype.is_signed else quotient
    # The rounded quotient can be whole where the true one falls just short, as in 1 // 0.1.
    rest = torch.fmod(a, b)
    quotient = ((a - rest) / b).round() - ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    return torch.where(b == 0, a / b, quotient)


def _truncating_divide(a: Tensor, b: Tensor) -> Tensor:
    return (a / b).trunc() if a.is_floating_point() else (a - torch.fmod(a, b)) // b


@rule(aten.fmod)
@promoting()
def _fmod(a: Tensor, b: Tensor) -> Tensor:
    return emit(op.mod, a, b if a.is_floating_point() else _safe_divisor(b))


@rule(aten.remainder)
@promoting()
def _remainder(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return emit(op.floor_mod, a, _safe_divisor(b))
    rest = torch.fmod(a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _shift(operator: Callable[..., Any], x: Tensor, count: Tensor) -> Tensor:
    """LLVM leaves a shift past the width undefined."""
    last = torch.full((), x.dtype.itemsize * 8 - 1, dtype=x.dtype)
    inside = (count >= 0) & (count <= last)
    shifted = emit(operator, x, torch.where(inside, count, last))
    keeps_sign = operator is op.right_shift and x.dtype.is_signed
    return shifted if keeps_sign else torch.where(inside, shifted, torch.zeros_like(last))


rule(aten.bitwise_left_shift, aten.__lshift__)(promoting()(functools.partial(_shift, op.left_shift)))
rule(aten.bitwise_right_shift, aten.__rshift__)(promoting()(functools.partial(_shift, op.right_shift)))


@rule(aten.pow)
@promoting(PROMOTION.BOOL_TO_LONG)
def _power(x: Tensor, exponent: Tensor) -> Tensor:
    fixed = None if isinstance(exponent, Traced) or exponent.ndim else exponent.item()
    if not x.is_floating_point():
        result, square = torch.ones_like(x * exponent), x
        for bit in range(6 if fixed is None else abs(fixed).bit_length()):  # any higher power of 2 overflows
            result, square = torch.where(((exponent.abs() >> bit) & 1) != 0, result * square, result), square * square
        return torch.where((exponent < 0) & (x.abs() != 1), torch.zeros_like(result), result)
    if fixed in (0.5, -0.5):
        return x.sqrt() if fixed > 0 else x.rsqrt()
    if fixed in (1, 2, 3, 4, -1, -2):
        product = functools.reduce(torch.mul, [x] * int(abs(fixed)))
        return product if fixed > 0 else torch.div(1, product)
    return emit(op.power, x, exponent)


@rule(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def _where(condition: Tensor, a: Any, b: Any) -> Tensor:
    dtype = common_types([a, b])[1]
    a, b = as_tensor(a, dtype), as_tensor(b, dtype)
    if not isinstance(condition, Traced) and not condition.ndim and str(a.shape) == str(b.shape):
        return a if condition else b
    return emit(op.where, *aligned(condition.to(torch.bool), a, b))


@rule(aten.clamp, aten.hardtanh)
def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    bounds = [bound for bound in (low, high) if bound is not None]
    x = x.to(common_types([x, *bounds])[1])
    if x.dtype == torch.float32 and all(isinstance(bound, int | float) and abs(bound) < 3e38 for bound in bounds):
        return emit(op.clip, x, -math.inf if low is None else float(low), math.inf if high is None else float(high))
    x = x if low is None else torch.maximum(x, as_tensor(low, x.dtype))
    return x if high is None else torch.minimum(x, as_tensor(high, x.dtype))


@rule(aten.leaky_relu)
def _leaky_relu(x: Tensor, slope: float) -> Tensor:
    return emit(op.nn.leakyrelu, x, float(slope)) if x.dtype == torch.float32 else torch.where(x > 0, x, x * slope)


@rule(aten.gelu)
@promoting()
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return emit({"none": op.nn.gelu, "tanh": op.nn.gelu_tanh}[approximate], x)


@rule(aten.erf)
@promoting(PROMOTION.INT_TO_FLOAT)
def _erf(x: Tensor) -> Tensor:
    """The fast formula's error is small beside 1, but not beside a result near zero."""
    if x.dtype != torch.float32:
        return emit(op.erf, x)
    square, slope = x * x, 2 / math.sqrt(math.pi)
    return torch.where(square < 0.01, x * ((square * (slope / 10) - slope / 3) * square + slope), emit(op.erf, x))


@rule(aten._to_copy)
def _convert(x: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    if dtype in (None, x.dtype):
        return x
    if dtype == torch.bool:
        return x != 0
    if x.is_floating_point() and not dtype.is_floating_point and dtype.itemsize < 4:
        x = x.to(torch.int32)  # then it wraps, where LLVM's direct conversion is undefined
    return emit(op.astype, x, dtype_name(dtype))


def _each(name: str, formula: Callable[..., Any], *tensors: Tensor) -> Tensor:
    def kernel(*inputs: Any) -> Any:
        return te.compute(inputs[0].shape, lambda *at: formula(*(each[at] for each in inputs)), name)

    return emit_kernel(kernel, *torch.broadcast_tensors(*tensors), name=name)


@rule(aten.view.dtype)
def _reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize != x.dtype.itemsize or torch.bool in (dtype, x.dtype):
        raise NotImplementedError(f"{x.dtype} cannot be viewed as {dtype}")
    return x if dtype == x.dtype else _each("reinterpret", functools.partial(tirx.reinterpret, dtype_name(dtype)), x)


def _from_c_library(name: str, *tensors: Tensor) -> Tensor:
    dtype, symbol = dtype_name(tensors[0].dtype), name + "f" * (tensors[0].dtype == torch.float32)
    return _each(name, functools.partial(tirx.call_pure_extern, dtype, symbol), *tensors)


for _name in ("erfc", "lgamma", "nextafter"):
    rule(getattr(aten, _name))(promoting(PROMOTION.INT_TO_FLOAT)(functools.partial(_from_c_library, _name)))
