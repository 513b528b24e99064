"""The sizes of inputs that vary, in the three forms that tracing needs: PyTorch's, Relax's and the compiler's.

Whatever a rule assumes about them, or asks and is answered from the example, becomes a guard of the program.
"""

import functools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from tvm import relax, tirx

from workbench.compiler.symbolic import Varies, from_tir, is_fixed, larger, smaller, symbol
from workbench.frontend.torch_internals import SizeEnvironment, as_python, assume, formula_of
from workbench.runtime.ranges import AXIS, MAX_ELEMENTS, Ranges, Shapes, holds, value_of

MAX_DENOMINATOR = 1024  # of a float that scales a size. Floats hold such products exactly
SCANNED = 2**14  # the values of an axis on which its guards are tried, to find its true range
# By the names of the classes that SymPy and PyTorch use in formulas.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": larger,
    "Min": smaller,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Pow": lambda base, power: math.prod([base] * power) if power >= 0 else _varies("a negative power"),
}


def _varies(what: Any) -> Any:
    raise Varies(f"{what} does not follow from the inputs' shapes")


class InputSizes:
    def __init__(self, environment: SizeEnvironment, ranges: Ranges, example: Shapes) -> None:
        self._environment, self._ranges, self._example = environment, ranges, example
        self._in_torch, self._in_relax = dict[str, Any](), dict[str, Any]()
        self._axes: dict[str, Any] = {}  # Relax's variable for the length of each symbol's first axis
        self._names: dict[Any, str] = {}  # of PyTorch's symbols
        self._layers: dict[Any, str] = {}  # that made each assumption
        self._symbolic = self._variables(ranges)
        for name, (number, axis, size) in ranges.symbols.items():
            self._in_torch[name] = own = environment.symbol_with_example(size.number(example[number][axis]))
            self._in_relax[name], self._names[formula_of(own)] = tirx.Var(name, "int64"), name
            self._axes[name] = self._in_relax[name] if size.at(1) == size.step == 1 else tirx.Var(_axis(name), "int64")
            assume(own >= size.number(size.low))
            if size.high is not None:
                assume(own <= size.number(size.high))
        self._declared = set(environment.assertions())

    def _variables(self, ranges: Ranges) -> dict[str, Any]:
        """Return what each of Relax's variables stands for, by its name."""
        found = {}
        for name, (number, axis, size) in ranges.symbols.items():
            sizes = size.low, MAX_ELEMENTS if size.high is None else size.high, self._example[number][axis]
            found[name] = symbol(name, *map(size.number, sizes))
            found[_axis(name)] = size.at(found[name])
        return found

    def parameter_shapes(self) -> list[list[Any]]:
        """Return the shapes of `main`'s inputs. Relax can bind only a variable that is a whole axis."""
        first = {(number, axis): self._axes[name] for name, (number, axis, _) in self._ranges.symbols.items()}
        numbers = {name: size.number(self._axes[name]) for name, (*_, size) in self._ranges.symbols.items()}
        shapes = enumerate(self._ranges.shapes(numbers))
        return [[first.get((number, axis), size) for axis, size in enumerate(shape)] for number, shape in shapes]

    def bind(self, builder: relax.BlockBuilder) -> None:
        """Define the variables that are not a whole axis."""
        for name, (*_, size) in self._ranges.symbols.items():
            if self._axes[name] is not self._in_relax[name]:
                number = builder.emit(relax.ShapeExpr([size.number(self._axes[name])]))
                builder.match_cast(number, relax.ShapeType([self._in_relax[name]]))

    def of_relax(self, size: Any) -> Any:
        """Return a size in the compiler's form, or None if it depends on data."""
        try:
            return from_tir(size, self._symbolic)
        except Varies:
            return None

    def of_torch(self, formula: Any) -> Any:
        """Return a SymPy formula in the compiler's form, or None if it depends on data or is no whole number."""
        try:
            return self._whole(formula)
        except Varies:
            return None

    def in_torch(self, size: Any) -> Any:
        return value_of(repr(size), self._in_torch, torch.sym_min, torch.sym_max)

    def in_relax(self, size: Any) -> Any:
        """`size` may also be the text of its formula."""
        return value_of(size if isinstance(size, str) else repr(size), self._in_relax, tirx.min, tirx.max)

    def decides(self, formula: Any) -> bool:
        """Return whether the inputs' shapes alone give this formula its value."""
        return formula.free_symbols <= self._names.keys()

    def in_example(self, size: Any) -> int | None:
        size = size if isinstance(size, int) else self.of_torch(formula_of(size))
        return size if size is None or is_fixed(size) else size.at(lambda each: each.usual)

    def _whole(self, formula: Any) -> Any:
        if formula.is_Integer:
            return int(formula)
        if formula in self._names:
            return self._symbolic[self._names[formula]]
        if (name := type(formula).__name__) in ("FloorToInt", "TruncToInt", "CeilToInt"):
            top, bottom = self._ratio(formula.args[0])
            return (top + (bottom - 1) * (name == "CeilToInt")) // bottom
        return functools.reduce(_FUNCTIONS.get(name) or _varies(name), map(self._whole, formula.args))

    def _ratio(self, formula: Any) -> tuple[Any, int]:
        """Return a float, such as a size times a scale, as a whole number and its divisor."""
        if formula.is_Float and (exact := Fraction(float(formula))).denominator <= MAX_DENOMINATOR:
            return exact.numerator, exact.denominator
        if (name := type(formula).__name__) == "ToFloat":
            return self._whole(formula.args[0]), 1
        if name == "Mul":
            tops, bottoms = zip(*map(self._ratio, formula.args), strict=True)
            return math.prod(tops), math.prod(bottoms)
        if name in ("IntTrueDiv", "FloatTrueDiv"):
            (a, b), (c, d) = map(self._ratio, formula.args)
            return (a * d, b * c) if is_fixed(c) and c > 0 else _varies(formula)
        return self._whole(formula), 1

    def note_layer(self, layer: str) -> None:
        """Record this layer as the cause of each new assumption about sizes."""
        for each in self._environment.assertions():
            self._layers.setdefault(each, layer)

    def found(self) -> tuple[Ranges, dict[str, Any]]:
        """Return the ranges with the guards, which may narrow them, and what Relax's variables stand for."""
        axes = {str(own): self._as_axis(name) for own, name in self._names.items()}
        guards = {
            re.sub(r"\bu\d+\b", lambda found: axes[found[0]], as_python(each)): self._layers.get(each, "")
            for each in self._environment.assertions()
            if each not in self._declared and self.decides(each)
        }
        ranges = replace(self._ranges, guards=[*self._ranges.guards, *guards])
        for name, (number, axis, _) in ranges.symbols.items():
            if own := [each for each in guards if set(AXIS.findall(each)) == {(str(number), str(axis))}]:
                ranges = _narrowed(ranges, name, own, self._example)
                if name not in ranges.symbols:
                    ranges.fixed_by = ranges.fixed_by | {f"axis {axis} of input {number}": guards[own[-1]]}
        return ranges, self._variables(ranges)

    def _as_axis(self, name: str) -> str:
        number, axis, size = self._ranges.symbols[name]
        text = f"shapes[{number}][{axis}]"
        return text if size.at(1) == size.step == 1 else f"(({text} - {size.offset}) // {size.step})"


def _axis(name: str) -> str:
    return f"{name}_axis"


def _narrowed(ranges: Ranges, name: str, guards: list[str], example: Shapes) -> Ranges:
    """Cut a symbol's range down to where these guards, which concern it alone, first and last hold."""
    number, axis, size = ranges.symbols[name]
    shapes, given = [list(shape) for shape in example], example[number][axis]

    def is_taken(length: int) -> bool:
        shapes[number][axis] = length
        return all(holds(guard, shapes) for guard in guards)  # type: ignore[arg-type]

    end = min(given + SCANNED * size.step, MAX_ELEMENTS if size.high is None else size.high)
    low = next(filter(is_taken, range(size.low, given, size.step)), given)
    last = next(filter(is_taken, range(end, given, -size.step)), given)
    high = size.high if end != size.high and last > (given + end) // 2 else last  # they hold as far as was tried
    return ranges.within(name, size.number(low), None if high is None else size.number(high))
