"""Element-wise operators, with PyTorch's type promotion."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tvm import te, tirx
from tvm.relax import op

from workbench.frontend.importers.sizes import Size, is_static, known
from workbench.frontend.importers.tracer import (
    SYMBOLS,
    Traced,
    assume_shape,
    aten,
    dtype_name,
    emit,
    emit_kernel,
    rule,
    tracer,
)
from workbench.frontend.torch_internals import PROMOTION, elementwise_dtypes


def as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(dtype)
    if isinstance(value, SYMBOLS):
        return torch.scalar_tensor(value, dtype=torch.float64 if isinstance(value, torch.SymFloat) else torch.int64).to(
            dtype
        )
    with np.errstate(all="ignore"):  # a number that does not fit wraps or overflows, as in PyTorch's kernels
        return torch.from_numpy(np.array(value).astype(dtype_name(dtype)))


def common_types(values: Sequence[Any], kind: PROMOTION = PROMOTION.DEFAULT) -> tuple[torch.dtype, torch.dtype]:
    """Return the type to compute in, and that of the result."""
    plain = (1.0 if isinstance(each, torch.SymFloat) else 1 if isinstance(each, SYMBOLS) else each for each in values)
    return elementwise_dtypes(*plain, type_promotion_kind=kind)


def aligned(*tensors: Tensor, like: Sequence[Size] = ()) -> Sequence[Tensor]:
    """Prepare tensors to broadcast with each other and to `like`. Sizes that vary must be equal at run time."""
    shapes = [*(each.shape for each in tensors), like]
    if all(map(is_static, shapes)):
        return tensors
    in_example, wanted = tracer().sizes.of_inputs.in_example, dict[int, Any]()
    for shape in (like, *shapes[:-1]):
        for axis, size in enumerate(shape, -len(shape)):
            # A fixed size is preferred, and then one that is not 1 in the example.
            is_better = not like and (isinstance(size, int) or in_example(wanted.get(axis, 0)) == 1 != in_example(size))
            if (shape is like or not known(size == 1)) and (axis not in wanted or is_better):
                wanted[axis] = size

    def fitted(size: Size, axis: int) -> Size:
        is_spread = known(size == 1) or (in_example(size) == 1 and in_example(wanted[axis]) not in (1, None))
        return 1 if is_spread else wanted[axis]

    return [
        assume_shape(each, [fitted(size, at) for at, size in enumerate(each.shape, -each.ndim)]) for each in tensors
    ]


def promoted(function: Any, *values: Any, kind: PROMOTION = PROMOTION.DEFAULT, **keywords: Any) -> Tensor:
    """Call a function on these values, as tensors of the type that PyTorch computes in."""
    working, result = common_types(values, kind)
    if kind is PROMOTION.ALWAYS_BOOL:  # a number is compared as its tensor would store it
        values = tuple(as_tensor(each, common_types(values)[1]) for each in values)
    return function(*aligned(*(as_tensor(each, working) for each in values)), **keywords).to(result)


def pointwise(*operators: Any, **settings: Any) -> Callable[..., Any]:
    """Like `rule`, for a function that is called through `promoted`."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        rule(*operators, **settings)(functools.partial(promoted, function))
        return function

    return register


comparison = functools.partial(pointwise, kind=PROMOTION.ALWAYS_BOOL)
in_floats = functools.partial(pointwise, kind=PROMOTION.INT_TO_FLOAT)


def direct(operator: Callable[..., Any], for_bools: Callable[..., Any] | None = None) -> Callable[..., Any]:
    return lambda *values: emit(for_bools if for_bools and values[0].dtype == torch.bool else operator, *values)


for _name in ("exp", "log", "sin", "cos", "sqrt", "rsqrt", "tanh", "sigmoid", "atan2"):
    in_floats(getattr(aten, _name))(direct(getattr(op, _name)))
for _name in ("floor", "ceil", "trunc", "round"):
    _rounding = pointwise(getattr(aten, _name).default, operator=getattr(op, _name))
    _rounding(lambda x, operator: emit(operator, x) if x.is_floating_point() else x)
pointwise(aten.mul)(direct(op.multiply, op.logical_and))
pointwise(aten.maximum)(direct(op.maximum, op.logical_or))
pointwise(aten.minimum)(direct(op.minimum, op.logical_and))
pointwise(aten.bitwise_and)(direct(op.bitwise_and, op.logical_and))
pointwise(aten.bitwise_or)(direct(op.bitwise_or, op.logical_or))
pointwise(aten.bitwise_xor)(lambda a, b: a != b if a.dtype == torch.bool else emit(op.bitwise_xor, a, b))
pointwise(aten.neg)(direct(op.negative))
pointwise(aten.abs)(lambda x: emit(op.abs, x) if x.dtype.is_signed else x)
pointwise(aten.relu)(direct(op.nn.relu))
pointwise(aten.silu)(lambda x: x * x.sigmoid())
pointwise(aten.gelu)(lambda x, approximate="none": emit({"none": op.nn.gelu, "tanh": op.nn.gelu_tanh}[approximate], x))
pointwise(aten.fmod)(lambda a, b: emit(op.mod, a, b if a.is_floating_point() else _safe_divisor(b)))
rule(aten.bitwise_not)(direct(op.bitwise_not, op.logical_not))
comparison(aten.isnan)(lambda x: emit(op.isnan, x) if x.is_floating_point() else x != x)


@comparison(aten.eq, operator=op.equal)
@comparison(aten.ne, operator=op.not_equal)
@comparison(aten.lt, operator=op.less)
@comparison(aten.le, operator=op.less_equal)
@comparison(aten.gt, operator=op.greater)
@comparison(aten.ge, operator=op.greater_equal)
def _compare(a: Tensor, b: Tensor, operator: Callable[..., Any]) -> Tensor:
    if a.dtype == torch.bool:  # LLVM would take true for -1
        a, b = a.to(torch.int8), b.to(torch.int8)
    if a.is_floating_point() and isinstance(a, Traced) and isinstance(b, Traced) and a.value.same_as(b.value):
        b = b.neg().neg()  # TVM would take x == x for true
    return emit(operator, a, b)


@rule(aten.add, combine=direct(op.add, op.logical_or))
@rule(aten.sub, combine=direct(op.subtract))
def _add_or_subtract(a: Any, b: Any, alpha: Any = 1, *, combine: Callable[..., Any]) -> Tensor:
    return promoted(lambda a, b: combine(a, b if known(alpha == 1) else b * as_tensor(alpha, b.dtype)), a, b)


def _safe_divisor(b: Tensor) -> Tensor:
    """An integer division by zero, or of the smallest integer by -1, would kill the process."""
    return torch.where((b == 0) | (b == -1) if b.dtype.is_signed else b == 0, torch.ones((), dtype=b.dtype), b)


@rule(aten.div)
def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return promoted(direct(op.divide), a, b, kind=PROMOTION.INT_TO_FLOAT)
    if rounding_mode == "floor":
        return promoted(_floor_divide, a, b)
    return promoted(lambda a, b: (a / b).trunc() if a.is_floating_point() else (a - torch.fmod(a, b)) // b, a, b)


@pointwise(aten.floor_divide)
def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        quotient = emit(op.floor_divide, a, _safe_divisor(b))
        return torch.where(b == -1, -a, quotient) if b.dtype.is_signed else quotient
    # The rounded quotient can be whole where the true one falls just short, as in 1 // 0.1.
    rest = torch.fmod(a, b)
    quotient = ((a - rest) / b).round() - ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    return torch.where(b == 0, a / b, quotient)


@pointwise(aten.remainder)
def _remainder(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return emit(op.floor_mod, a, _safe_divisor(b))
    rest = torch.fmod(a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@pointwise(aten.bitwise_left_shift, aten.__lshift__, operator=op.left_shift)
@pointwise(aten.bitwise_right_shift, aten.__rshift__, operator=op.right_shift)
def _shift(x: Tensor, count: Tensor, operator: Callable[..., Any]) -> Tensor:
    """LLVM leaves a shift past the width undefined."""
    last = torch.full((), x.dtype.itemsize * 8 - 1, dtype=x.dtype)
    inside = (count >= 0) & (count <= last)
    shifted = emit(operator, x, torch.where(inside, count, last))
    keeps_sign = operator is op.right_shift and x.dtype.is_signed
    return shifted if keeps_sign else torch.where(inside, shifted, torch.zeros_like(last))


@pointwise(aten.pow, kind=PROMOTION.BOOL_TO_LONG)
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


@in_floats(aten.erf)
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


rule(torch.ops.prims.convert_element_type)(lambda x, dtype: _convert(x, dtype=dtype))


def _each(name: str, formula: Callable[..., Any], *tensors: Tensor) -> Tensor:
    def kernel(*inputs: Any) -> Any:
        return te.compute(inputs[0].shape, lambda *at: formula(*(each[at] for each in inputs)), name)

    return emit_kernel(kernel, *torch.broadcast_tensors(*tensors), name=name)


@rule(aten.view.dtype)
def _reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize != x.dtype.itemsize or torch.bool in (dtype, x.dtype):
        raise NotImplementedError(f"{x.dtype} cannot be viewed as {dtype}")
    return x if dtype == x.dtype else _each("reinterpret", functools.partial(tirx.reinterpret, dtype_name(dtype)), x)


@in_floats(aten.erfc, name="erfc")
@in_floats(aten.lgamma, name="lgamma")
@in_floats(aten.nextafter, name="nextafter")
def _from_c_library(*tensors: Tensor, name: str) -> Tensor:
    symbol = f"{name}f" if tensors[0].dtype == torch.float32 else name
    return _each(name, functools.partial(tirx.call_pure_extern, dtype_name(tensors[0].dtype), symbol), *tensors)
