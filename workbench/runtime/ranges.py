"""The sizes that a program of varying shapes takes."""

import math
import re
from types import SimpleNamespace

import pydantic

from workbench.common.errors import InputError

Shapes = tuple[tuple[int, ...], ...]
AXIS = re.compile(r"shapes\[(\d+)\]\[(\d+)\]")
# What PyTorch's guards call, since a program runs without it.
_TORCH = SimpleNamespace(sym_float=float, sym_int=int, sym_max=max, sym_min=min, _sym_sqrt=math.sqrt)


class Size(pydantic.BaseModel):
    """`step` times a number, plus `offset`. Sizes with the same name share that number."""

    name: str
    low: int
    high: int | None
    step: int = 1
    offset: int = 0

    def __contains__(self, size: int) -> bool:
        return self.low <= size <= (self.high or size) and (size - self.offset) % self.step == 0

    def __str__(self) -> str:
        span = f"{self.low} or more" if self.high is None else f"{self.low} to {self.high}"
        return f"{span}, in steps of {self.step}" if self.step > 1 else span


class Ranges(pydantic.BaseModel):
    inputs: list[list[int | Size]]
    guards: list[str] = []  # Python expressions over `shapes`, which must hold
    # How the example was compiled, and so how other sizes are.
    dtype: str
    check: str
    pretuned: bool

    def require(self, shapes: Shapes) -> None:
        if len(shapes) != len(self.inputs):
            raise InputError(f"the program takes {len(self.inputs)} input(s), got {len(shapes)}")
        numbers: dict[str, tuple[int, str]] = {}
        for number, (shape, wanted) in enumerate(zip(shapes, self.inputs, strict=True)):
            if len(shape) != len(wanted):
                raise InputError(f"input {number} must have {len(wanted)} axes, got the shape {list(shape)}")
            for axis, (size, allowed) in enumerate(zip(shape, wanted, strict=True)):
                where = f"axis {axis} of input {number}"
                if size not in (allowed if isinstance(allowed, Size) else [allowed]):
                    raise InputError(f"{where} must be {allowed}, got {size}")
                if isinstance(allowed, Size):
                    first, place = numbers.setdefault(allowed.name, ((size - allowed.offset) // allowed.step, where))
                    if size != (due := first * allowed.step + allowed.offset):
                        raise InputError(f"{where} must be {due}, to go with {place}; got {size}")
        for guard in self.guards:
            if not holds(guard, shapes):
                axes = dict.fromkeys(AXIS.findall(guard))
                found = ", ".join(f"axis {axis} of input {n} is {shapes[int(n)][int(axis)]}" for n, axis in axes)
                condition = AXIS.sub(r"input\1.shape[\2]", guard)
                raise InputError(
                    f"{found}, and the model was traced only for sizes with {condition}. "
                    "Compile another program, with an example of this size and that axis fixed"
                )


def holds(guard: str, shapes: Shapes) -> bool:
    """Evaluate a guard. It is Python code, and is trusted like the native code in the same export."""
    return bool(eval(guard, {"shapes": shapes, "math": math, "torch": _TORCH}))
