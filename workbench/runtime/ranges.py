"""The sizes that a program of varying shapes takes."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np

from workbench.common.errors import InputError
from workbench.runtime.arrays import resized

Shapes = tuple[tuple[int, ...], ...]
MAX_ELEMENTS = 2**31 - 1  # of a tensor, since kernels index with 32 bits
SIZES = "workbench.sizes"  # on a kernel: a formula for each of the numbers that it takes
AXIS = re.compile(r"shapes\[(\d+)\]\[(\d+)\]")
# What PyTorch's guards call, since a program runs without it.
_TORCH = SimpleNamespace(sym_float=float, sym_int=int, sym_max=max, sym_min=min, _sym_sqrt=math.sqrt)


@dataclass(frozen=True)
class Size:
    """`step` times a number, plus `offset`. Sizes with the same name share that number."""

    name: str
    low: int
    high: int | None
    step: int = 1
    offset: int = 0

    def __contains__(self, size: int) -> bool:
        return self.low <= size <= (size if self.high is None else self.high) and (size - self.offset) % self.step == 0

    def at(self, number: Any) -> Any:
        return number * self.step + self.offset

    def number(self, size: Any) -> Any:
        return (size - self.offset) // self.step

    def __str__(self) -> str:
        span = f"{self.low} or more" if self.high is None else f"{self.low} to {self.high}"
        return f"{span}, in steps of {self.step}" if self.step > 1 else span


@dataclass
class Ranges:
    inputs: list[list[int | Size]]
    guards: list[str] = field(default_factory=list)  # Python expressions over `shapes`, which must hold
    # For an axis that was to vary and cannot, the layer that needs it fixed.
    fixed_by: dict[str, str] = field(default_factory=dict)
    largest: list[str] = field(default_factory=list)  # the elements of the tensors that could pass MAX_ELEMENTS

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Ranges":
        inputs = [[Size(**size) if isinstance(size, dict) else size for size in shape] for shape in stored["inputs"]]
        return cls(inputs, **{key: stored[key] for key in ("guards", "fixed_by", "largest") if key in stored})

    @property
    def symbols(self) -> dict[str, tuple[int, int, Size]]:
        """For each name, the first axis that has it: the number of its input, its own number, and its size."""
        axes = [(n, axis, size) for n, shape in enumerate(self.inputs) for axis, size in enumerate(shape)]
        found: dict[str, tuple[int, int, Size]] = {}
        for number, axis, size in axes:
            if isinstance(size, Size):
                found.setdefault(size.name, (number, axis, size))
        return found

    def shapes(self, numbers: Mapping[str, Any]) -> Shapes:
        return tuple(
            tuple(size.at(numbers[size.name]) if isinstance(size, Size) else size for size in shape)
            for shape in self.inputs
        )

    def renamed(self) -> "Ranges":
        """Return the ranges with plain names, numbered in order, so that like models get the same kernels."""
        names = {old: f"s{number}" for number, old in enumerate(self.symbols)}
        return self._with_each(lambda size: replace(size, name=names[size.name]))

    def _with_each(self, change: Callable[[Size], int | Size]) -> "Ranges":
        inputs = [[change(size) if isinstance(size, Size) else size for size in shape] for shape in self.inputs]
        return replace(self, inputs=inputs)

    def within(self, name: str, low: int, high: int | None) -> "Ranges":
        """Return the ranges with these bounds on a name's number. If they are equal, its axes are fixed."""

        def bounded(size: Size) -> int | Size:
            bounds = {"low": size.at(low), "high": None if high is None else size.at(high)}
            return size if size.name != name else size.at(low) if low == high else replace(size, **bounds)

        return self._with_each(bounded)

    def for_sizes(self, sizes: Any) -> dict[Any, Shapes]:
        """Read the keyword `sizes`. Each item is the length of the axis that varies, or a tuple if several do."""
        axes, found = list(self.symbols.values()), {}
        if not isinstance(sizes, Iterable) or isinstance(sizes, str) or not (sizes := list(sizes)):
            raise InputError(f"sizes: must be a list with at least one size, got {sizes!r}")
        for item in sizes:
            lengths = tuple(item) if isinstance(item, list | tuple) else (item,)
            if len(lengths) != len(axes) or not all(isinstance(each, Integral) for each in lengths):
                named = " and ".join(f"axis {axis} of input {number}" for number, axis, _ in axes)
                raise InputError(f"sizes: each must be a whole number for {named}, in a tuple if several; got {item!r}")
            numbers = {size.name: size.number(int(length)) for (*_, size), length in zip(axes, lengths, strict=True)}
            shapes = list(map(list, self.shapes(numbers)))
            for (number, axis, _), length in zip(axes, lengths, strict=True):
                shapes[number][axis] = int(length)
            found[lengths if len(axes) > 1 else int(lengths[0])] = taken = tuple(map(tuple, shapes))
            try:
                self.numbers(taken)
            except InputError as error:
                raise InputError(f"sizes: {error}") from None
        return found

    def moved(self, numbers: Mapping[str, int], name: str, value: int) -> Iterator[Shapes]:
        """Yield valid shapes in which `name` has this value. Other axes change with it where a guard needs that."""
        others = [each for each in numbers if each != name]
        for some in [(), *zip(others), others]:
            shifted = {each: numbers[each] + value - numbers[name] for each in (name, *some)}
            if self.takes(shapes := self.shapes({**numbers, **shifted})):
                yield shapes

    def numbers(self, shapes: Shapes) -> dict[str, int]:
        """Return the number that each name stands for. Shapes that the program does not take raise InputError."""
        if len(shapes) != len(self.inputs):
            raise InputError(f"the program takes {len(self.inputs)} input(s), got {len(shapes)}")
        numbers: dict[str, int] = {}
        for number, (shape, wanted) in enumerate(zip(shapes, self.inputs, strict=True)):
            if len(shape) != len(wanted):
                raise InputError(f"input {number} must have {len(wanted)} axes, got the shape {list(shape)}")
            for axis, (size, allowed) in enumerate(zip(shape, wanted, strict=True)):
                if size not in (allowed if isinstance(allowed, Size) else [allowed]):
                    where = f"axis {axis} of input {number}"
                    why = f", since layer {self.fixed_by[where]} takes no other size" if where in self.fixed_by else ""
                    raise InputError(f"{where} must be {allowed}{why}, got {size}")
                if not isinstance(allowed, Size):
                    continue
                if size != (due := allowed.at(numbers.setdefault(allowed.name, allowed.number(size)))):
                    first = "axis {1} of input {0}".format(*self.symbols[allowed.name])
                    raise InputError(f"axis {axis} of input {number} must be {due}, to go with {first}; got {size}")
        for guard in self.guards:
            if not holds(guard, shapes):
                condition = AXIS.sub(r"input\1.shape[\2]", guard)
                raise InputError(
                    f"{_axes(AXIS.findall(guard), shapes)}, and the model was traced only for sizes with {condition}. "
                    "Compile another program, with an example of this size and that axis fixed"
                )
        if any(value_of(each, numbers) > MAX_ELEMENTS for each in self.largest):
            found = _axes([each[:2] for each in self.symbols.values()], shapes)
            raise InputError(f"{found}, which takes a tensor past the limit of {MAX_ELEMENTS:,} elements")
        return numbers

    def takes(self, shapes: Shapes) -> bool:
        try:
            self.numbers(shapes)
        except InputError:
            return False
        return True


def inputs_at(ranges: Ranges | None, inputs: Sequence[np.ndarray], sizes: Any) -> dict[Any, tuple[np.ndarray, ...]]:
    """Return the inputs cut short or repeated to each of these sizes."""
    if not (ranges and ranges.symbols):
        raise InputError("sizes: the shapes are fixed; they vary by `dynamic_shapes`, or as the model's file says")
    return {size: tuple(map(resized, inputs, shapes)) for size, shapes in ranges.for_sizes(sizes).items()}


def _axes(places: list[Any], shapes: Shapes) -> str:
    return ", ".join(f"axis {axis} of input {n} is {shapes[int(n)][int(axis)]}" for n, axis in dict.fromkeys(places))


@functools.cache
def _compiled(formula: str) -> CodeType:
    """A formula is Python code, and is trusted like the native code in the same export."""
    return compile(formula, "formula", "eval")


def value_of(formula: str, numbers: Mapping[str, Any], smaller: Any = min, larger: Any = max) -> Any:
    """Evaluate a formula of sizes. The numbers may also be symbols, with their own functions for `min` and `max`."""
    return eval(_compiled(formula), {"min": smaller, "max": larger}, numbers)


def size_arguments(kernel: Any, numbers: Mapping[str, Any], *extremes: Any) -> dict[str, Any]:
    """Return the numbers that a kernel's TensorIR takes after its inputs, by the names of its parameters."""
    parameters = [each for each in kernel.params if not hasattr(each.ty, "shape")]
    formulas = zip(parameters, kernel.attrs.get(SIZES, ()), strict=False)
    return {each.name: value_of(str(formula), numbers, *extremes) for each, formula in formulas}


def holds(guard: str, shapes: Shapes) -> bool:
    try:
        return bool(eval(_compiled(guard), {"shapes": shapes, "math": math, "torch": _TORCH}))
    except ZeroDivisionError:
        return False
