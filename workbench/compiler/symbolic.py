"""Sizes that follow from the shapes of a call's inputs.

A `Symbolic` stands wherever the compiler has an int. It is kept as a polynomial in one canonical form, so `==` means
"equal at every size", and a remainder is zero only if it always is. A question whose answer depends on the call, such
as most uses of `<` or `range`, raises `Varies`. Code that only wants a good guess asks for the `usual` value.
"""

import dataclasses
import functools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import tvm
import tvm_ffi
from tvm import tirx

T = TypeVar("T")
MAX_GROWTH = 1024


class Varies(Exception):
    """Something needs a number that is known only when the program is called."""


@dataclass(frozen=True)
class Symbol:
    """A named number with bounds, from which the length of an input's axis follows."""

    name: str
    low: int
    high: int
    usual: int  # in the example

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class _Applied:
    """A quotient, minimum or maximum, which no polynomial can express."""

    function: Callable[[int, int], int]
    a: Any
    b: Any

    def __str__(self) -> str:
        if self.function is not operator.floordiv:
            return f"{self.function.__name__}({self.a!r}, {self.b!r})"
        a, b = (text if text.isalnum() else f"({text})" for text in map(repr, (self.a, self.b)))
        return f"({a}//{b})"


Monomial = tuple[Symbol | _Applied, ...]


def _arithmetic(on_sizes: Callable[[Any, Any], Any], on_tir: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """Makes an operator's method and its reflection. With an index of TensorIR, they give TensorIR."""

    def apply(a: Any, b: Any) -> Any:
        if any(isinstance(each, float) for each in (a, b)):
            raise Varies(f"{a!r} and {b!r} do not give a whole number")
        if tvm.ir.is_prim_expr(a) or tvm.ir.is_prim_expr(b):
            return on_tir(as_tir(a), as_tir(b))
        return on_sizes(a, b)

    return apply, lambda a, b: apply(b, a)


def _sum(a: Any, b: Any) -> Any:
    return _polynomial([*_terms(a), *_terms(b)])


def _product(a: Any, b: Any) -> Any:
    return _polynomial((tuple(sorted(x + y, key=str)), i * j) for x, i in _terms(a) for y, j in _terms(b))


def _quotient(a: Any, b: Any) -> Any:
    if (exact := _exact_quotient(a, b)) is not None:
        return exact
    if isinstance(b, Symbolic):
        return _atom(_Applied(operator.floordiv, a, b))
    if b < 0:
        return _quotient(-a, -b)
    whole, rest = (_polynomial((x, part(i, b)) for x, i in _terms(a)) for part in (operator.floordiv, operator.mod))
    if least(rest) // b == most(rest) // b:
        return whole + least(rest) // b
    varying, constant = _without_constant(rest)
    if (common := math.gcd(b, *(i for _, i in varying.terms))) > 1:
        return whole + (varying // common + constant // common) // (b // common)
    match varying.terms:
        case (((_Applied(operator.floordiv, top, int(bottom)),), 1),):  # as after two strided convolutions
            return whole + (top + constant * bottom) // (bottom * b)
    return whole + _atom(_Applied(operator.floordiv, rest, b))


def _is_less(a: Any, b: Any) -> bool:
    if most(a - b) < 0 or least(a - b) >= 0:
        return most(a - b) < 0
    raise Varies(f"whether {a!r} is less than {b!r} depends on the call")


class Symbolic(tvm_ffi.ObjectConvertible):
    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms, self._hash = terms, hash(terms)

    __array_ufunc__ = None  # numpy's scalars then leave the arithmetic to this class
    __add__, __radd__ = _arithmetic(_sum, operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: _sum(a, _product(b, -1)), operator.sub)
    __mul__, __rmul__ = _arithmetic(_product, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_quotient, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - a // b * b, operator.mod)
    __lt__, __gt__ = _arithmetic(_is_less, operator.lt)
    __ge__, __le__ = _arithmetic(lambda a, b: not _is_less(a, b), operator.ge)

    def __neg__(self) -> Any:
        return self * -1

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __index__(self) -> int:
        raise Varies(f"{self!r} is known only at run time")

    def __repr__(self) -> str:
        """Returns it as Python, which `runtime.ranges.value_of` evaluates."""
        products = ("*".join(map(str, [i] * (i != 1 or not x) + [*x])) for x, i in self.terms)  # type: ignore[operator]
        return "+".join(products).replace("+-", "-")

    def __str__(self) -> str:
        """In a description, the braces mark what `Manifest.at` replaces by a number."""
        return f"{{{self!r}}}"

    def asobject(self) -> Any:
        """Returns it in TensorIR, where it has one variable. TVM reasons well only about linear formulas."""
        size, factor, constant = self.linear
        return _variable(size) * factor + constant

    @property
    def linear(self) -> tuple["Symbolic", int, int]:
        """The same as a size, times a factor, plus a constant."""
        varying, constant = _without_constant(self)
        factor = math.gcd(*(i for _, i in varying.terms))
        return varying // factor, factor, constant

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        spans = [functools.reduce(_span_of_product, map(_span, x), (i, i)) for x, i in self.terms]
        return sum(low for low, _ in spans), sum(high for _, high in spans)

    def at(self, value_of: Callable[[Symbol], int]) -> int:
        def value(atom: Symbol | _Applied) -> int:
            if isinstance(atom, Symbol):
                return value_of(atom)
            a, b = (each.at(value_of) if isinstance(each, Symbolic) else each for each in (atom.a, atom.b))
            return atom.function(a, b) if b or atom.function is not operator.floordiv else 0

        return sum(i * math.prod(map(value, x)) for x, i in self.terms)


def _terms(size: Any) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Symbolic) else (((), int(size)),)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Any:
    """Adds terms up, and puts the highest degree first. A constant becomes an int."""
    sums: dict[Monomial, int] = defaultdict(int)
    for monomial, factor in terms:
        sums[monomial] += factor
    kept = sorted((term for term in sums.items() if term[1]), key=lambda term: (-len(term[0]), [*map(str, term[0])]))
    return Symbolic(tuple(kept)) if kept and kept[0][0] else sums[()]


def _atom(atom: Symbol | _Applied) -> Any:
    low, high = _span(atom)
    return low if low == high else Symbolic((((atom,), 1),))


def _without_constant(size: Symbolic) -> tuple[Symbolic, int]:
    constant = dict(size.terms).get((), 0)
    return size - constant, constant


def _exact_quotient(a: Any, b: Any) -> Any:
    """Divides polynomials by long division. Returns None if something is left over."""
    (leading, factor), quotient = _terms(b)[0], 0
    while a != 0:
        monomial, count = _terms(a)[0]
        if count % factor or Counter(leading) - Counter(monomial):
            return None
        step = _polynomial([(tuple((Counter(monomial) - Counter(leading)).elements()), count // factor)])
        quotient, a = quotient + step, a - step * b
    return quotient


def _span(atom: Symbol | _Applied) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    ends = least(atom.b), most(atom.b)
    if atom.function is operator.floordiv:
        ends = max(ends[0], 1), max(ends[1], 1)  # what divides a size is positive
    corners = [atom.function(a, b) for a in (least(atom.a), most(atom.a)) for b in ends]
    return min(corners), max(corners)


def _span_of_product(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
    corners = [a * b for a in first for b in second]
    return min(corners), max(corners)


def symbol(name: str, low: int, high: int, usual: int) -> Any:
    return _atom(Symbol(name, low, high, usual))


def is_fixed(*sizes: Any) -> bool:
    return not any(isinstance(each, Symbolic) for each in sizes)


def least(size: Any) -> int:
    return size.bounds[0] if isinstance(size, Symbolic) else size


def most(size: Any) -> int:
    return size.bounds[1] if isinstance(size, Symbolic) else size


def usual(size: Any, growth: int = 1) -> int:
    """Returns a size's value in the example, or in one whose varying axes are `growth` times as long."""
    return size.at(lambda each: min(max(each.usual, 1) * growth, each.high)) if isinstance(size, Symbolic) else size


def smallest(size: Any) -> int:
    """Returns a size's value in the smallest call that is not empty."""
    return size.at(lambda each: max(each.low, 1)) if isinstance(size, Symbolic) else size


def smaller(a: Any, b: Any) -> Any:
    return a if most(a - b) <= 0 else b if least(a - b) >= 0 else _atom(_Applied(min, *sorted((a, b), key=repr)))


def larger(a: Any, b: Any) -> Any:
    return b if most(a - b) <= 0 else a if least(a - b) >= 0 else _atom(_Applied(max, *sorted((a, b), key=repr)))


def magnitude(size: Any) -> tuple[int, int]:
    """A key that sorts sizes. Any multiple of a size comes after it, even where both may be equal in a call."""
    monomial, factor = _terms(size)[0]
    return len(monomial) * (1 if factor > 0 else -1), factor


def typical(kernel: T, size: Any = 0, wanted: int = 0) -> T:
    """Returns a kernel with numbers for its sizes, by which to choose its blocks and tiles.

    Blocks for a large size also suit a small one, but not the reverse. So the example grows until `size` is `wanted`.
    """
    growth = 1
    while usual(size, growth) < min(wanted, usual(size, MAX_GROWTH)):
        growth *= 2

    def fixed(value: Any) -> Any:
        if type(value) is tuple:
            parts = tuple(map(fixed, value))
            return value if parts == value else parts
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            return max(usual(value, growth), 1) if isinstance(value, Symbolic) else value
        old = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        changed = {name: new for name, each in old.items() if (new := fixed(each)) is not each}
        return dataclasses.replace(value, **changed) if changed else value

    return fixed(kernel)


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    axes = [set(sizes) - {1} for sizes in zip(*((*[1] * (rank - len(each)), *each) for each in shapes), strict=True)]
    if unequal := [sizes for sizes in axes if len(sizes) > 1]:
        raise (ValueError if is_fixed(*unequal[0]) else Varies)(f"the shapes {shapes} do not broadcast")
    return tuple(sizes.pop() if sizes else 1 for sizes in axes)


SIZE_OF_VARIABLE: dict[Any, Symbolic] = {}  # for each variable that `asobject` has made


@functools.cache
def _variable(size: Symbolic) -> Any:
    SIZE_OF_VARIABLE[variable := tirx.Var("size", "int32")] = size
    return variable


def as_tir(size: Any) -> Any:
    return size.asobject() if isinstance(size, Symbolic) else size


_FUNCTIONS: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: smaller,
    tirx.Max: larger,
}


def from_tir(expression: Any, variables: Mapping[str, Any]) -> Any:
    """Reads a size of Relax or TensorIR, given its variables by name. It raises Varies if it has any others."""
    if isinstance(expression, tirx.IntImm | int):
        return int(expression)
    if isinstance(expression, tvm.ir.Var) and expression.name in variables:
        return variables[expression.name]
    if isinstance(expression, tirx.Cast):
        return from_tir(expression.value, variables)
    if function := _FUNCTIONS.get(type(expression)):
        return function(from_tir(expression.a, variables), from_tir(expression.b, variables))
    raise Varies(f"{expression} does not follow from the inputs' shapes")
