"""Element-wise formulas, as hashable data: the body of a map, or the epilogue of a larger kernel."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from workbench.compiler.kernels.access import Access, Index, coalesce
from workbench.compiler.symbolic import as_tir


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf  # slow to import, and workers never need it

    return erf(x)


def is_zero(value: Any) -> bool:
    return isinstance(value, tirx.FloatImm) and value.value == 0


def _multiply(a: Any, b: Any) -> Any:
    return tirx.Mul(a, b) if is_zero(a) or is_zero(b) else a * b  # TVM's operator would lose NaN times zero


def _weighted_sum(widen: Callable[[Any], Any], total: Any, *terms: Any) -> Any:
    for value, weight in reversed(list(zip(terms[::2], terms[1::2], strict=True))):
        total = widen(value) * weight + total
    return total


def _as_float(value: Any) -> Any:
    """Converts bytes to int32 first, since x86 has a single instruction only for signed 32-bit integers."""
    return cast(cast(value, "int32") if "int8" in str(value.ty.dtype) else value, "float32")


def _quantise(x: Any, low: Any, high: Any, zero: Any) -> Any:
    return tirx.call_llvm_pure_intrin("int32", "llvm.lrint", tirx.min(high, tirx.max(low, x))) + cast(zero, "int32")


class Operator(NamedTuple):
    tir: Callable[..., Any]
    numpy: Callable[..., Any]


# Relax, TensorIR and numpy all use these names.
_SAME_NAMES = ("abs", "sqrt", "exp", "log", "tanh", "isnan", "floor", "ceil", "trunc")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
RELAX_OPERATORS = {
    **{name: Operator(getattr(tirx, name), getattr(np, name)) for name in (*_SAME_NAMES, *_BITWISE)},
    "add": Operator(operator.add, np.add),
    "subtract": Operator(operator.sub, np.subtract),
    "multiply": Operator(_multiply, np.multiply),
    "divide": Operator(tirx.Div, np.divide),
    "maximum": Operator(tirx.max, np.maximum),
    "minimum": Operator(tirx.min, np.minimum),
    "negative": Operator(operator.neg, np.negative),
    "erf": Operator(tirx.erf, _erf),
    "sigmoid": Operator(tirx.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "where": Operator(tirx.Select, np.where),
    "equal": Operator(tirx.EQ, np.equal),
    "less": Operator(tirx.LT, np.less),
    "less_equal": Operator(tirx.LE, np.less_equal),
    "greater": Operator(tirx.GT, np.greater),
    "greater_equal": Operator(tirx.GE, np.greater_equal),
    "not_equal": Operator(tirx.NE, np.not_equal),
    "round": Operator(tirx.nearbyint, np.rint),
    "floor_divide": Operator(tirx.FloorDiv, np.floor_divide),
    "floor_mod": Operator(tirx.FloorMod, np.mod),
    "logical_and": Operator(tirx.And, np.logical_and),
    "logical_or": Operator(tirx.Or, np.logical_or),
    "logical_not": Operator(tirx.Not, np.logical_not),
    "astype": Operator(lambda x: x, lambda x: x),  # every result is cast to its own dtype
}
# For quantised tensors. Each takes them in their own types, so that none is ever stored as floats.
INTEGER_OPERATORS = {
    "quantise": Operator(_quantise, lambda x, low, high, zero: np.rint(np.clip(x, low, high)) + zero),
    "dequantise": Operator(
        lambda x, zero, scale: (_as_float(x) - zero) * scale, lambda x, zero, scale: (x - zero) * scale
    ),
    # A constant, then pairs of a tensor and its weight.
    "weighted_sum": Operator(functools.partial(_weighted_sum, _as_float), functools.partial(_weighted_sum, np.float32)),
    "flip_sign": Operator(lambda x: cast(x, "int32") ^ 0x80, lambda x: x.astype("int32") ^ 0x80),  # uint8 <-> int8
}
OPERATORS = RELAX_OPERATORS | INTEGER_OPERATORS


@dataclass(frozen=True)
class Result:
    """The value that the kernel's main computation produced at this position."""


@dataclass(frozen=True)
class Scalar:
    value: float | int | bool
    dtype: str


@dataclass(frozen=True)
class Load:
    access: Access
    dtype: str


@dataclass(frozen=True)
class Position:
    """The address that an access has reached, as a number. Nothing is read."""

    access: Access
    dtype: str


@dataclass(frozen=True)
class Gather:
    """A load that is also offset by `index` along an axis of `size` elements, `stride` apart."""

    access: Access
    dtype: str
    index: "Formula"
    size: int
    stride: int
    wraps: bool = True  # whether a negative index counts from the end


@dataclass(frozen=True)
class Apply:
    operator: str
    arguments: tuple["Formula", ...]
    dtype: str


Formula = Result | Scalar | Load | Position | Gather | Apply


def accesses(formula: Formula) -> list[Access]:
    match formula:
        case Load(access):
            return [access]
        case Gather(access, _, index):
            return [access, *accesses(index)]
        case Apply(_, arguments):
            return [access for argument in arguments for access in accesses(argument)]
    return []


def gathers(formula: Formula) -> bool:
    return isinstance(formula, Gather) or (isinstance(formula, Apply) and any(map(gathers, formula.arguments)))


def cast(value: Any, dtype: str) -> Any:
    return value if str(value.ty.dtype) == dtype else tirx.Cast(dtype, value)


def add_all(terms: Iterable[Any]) -> Any:
    """Adds terms from left to right. Unlike `sum`, it starts from no integer zero."""
    return functools.reduce(operator.add, terms)


def widened(sums: Any) -> Any:
    """Epilogues work in float32, or on integers as they are."""
    return cast(sums, "float32") if str(sums.ty.dtype) == "float16" else sums


@dataclass(frozen=True)
class Computed:
    """Stands in for a buffer whose elements come from a function of their address."""

    element: Callable[[Index], Any]

    def __getitem__(self, address: Index) -> Any:
        return self.element(address)


def evaluate(
    formula: Formula, buffers: Sequence[Any], indices: Sequence[Index], extents: Sequence[int], result: Any = None
) -> Any:
    """The TIR expression for `formula` at one point of an iteration space."""

    def visit(node: Formula) -> Any:
        match node:
            case Result():
                return result
            case Scalar(value, dtype):
                return tirx.const(value, dtype)
            case Load(access, dtype):
                return cast(buffers[access.operand][access.address(indices, extents)], dtype)
            case Position(access, dtype):
                return cast(tirx.const(0, "int32") + access.address(indices, extents), dtype)
            case Gather(access, dtype, index, size, stride, wraps):
                # Clamped, so that a bad token id cannot read outside the table, and only then narrowed.
                row = visit(index)
                row = row if str(row.ty.dtype) == "int32" else cast(row, "int64")
                row = tirx.Select(row < 0, row + size, row) if wraps else row
                row = cast(tirx.max(tirx.min(row, as_tir(size - 1)), 0), "int32")
                return cast(buffers[access.operand][access.address(indices, extents) + row * stride], dtype)
            case Apply(name, arguments, dtype):
                return cast(OPERATORS[name].tir(*map(visit, arguments)), dtype)

    return visit(formula)


@dataclass(frozen=True)
class Store:
    """Writes `formula` to `target` at every point of an iteration space."""

    formula: Formula
    target: Access

    def statement(
        self, buffers: Sequence[Any], indices: Sequence[Index], extents: Sequence[int], result: Any = None
    ) -> Any:
        buffer = buffers[self.target.operand]
        value = cast(evaluate(self.formula, buffers, indices, extents, result), str(buffer.dtype))
        return tirx.BufferStore(buffer, value, [self.target.address(indices, extents)])

    def with_let(self, buffers: Sequence[Any], indices: Sequence[Index], extents: Sequence[int], result: Any) -> Any:
        """As `statement`, but it names a long `result`, so that the formula does not repeat it."""
        name = tirx.Var("result", result.ty.dtype)
        store = self.statement(buffers, indices, extents, name)
        return tirx.BufferStore(store.buffer, tirx.Let(name, result, store.value), store.indices)

    def fills(self, size: int) -> bool:
        """Returns whether it writes all of an output of this size, in order."""
        return self.target == Access(-1, coalesce([(size, 1)]))
