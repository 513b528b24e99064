"""Makes up further inputs that are as valid as the given ones."""

from collections.abc import Callable, Collection, Iterator

import numpy as np

from workbench.common.errors import InputError
from workbench.runtime.checking import Arrays, Outputs, differ, is_blank, usual_size

MAX_SETTING = 64  # the elements of an input that may decide a shape
WIDTHS = (1, 2, 4, 8, 16, 32, 64, 1e3, 1e5, 1e8)  # of made-up values, as multiples of the example's


def may_be_setting(array: np.ndarray) -> bool:
    return array.ndim <= 1 and array.size <= MAX_SETTING


def other_inputs(inputs: Arrays, kept: Collection[int] | None = None) -> tuple[np.ndarray, ...]:
    """Shuffle each input's elements, and halve the floats. Token ids and masks thus stay valid.

    The inputs numbered in `kept` stay as they are. By default, those are all that could decide a shape.
    """
    random, changed = np.random.default_rng(1), list(inputs)
    for number, array in enumerate(inputs):
        if not (may_be_setting(array) if kept is None else number in kept):
            changed[number] = random.permutation(array.reshape(-1)).reshape(array.shape)
            if array.dtype.kind == "f":
                changed[number] *= 0.5
    return tuple(changed)


def varied_inputs(inputs: Arrays, kept: Collection[int], count: int = 8) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield `other_inputs`, then random inputs of ever wider range."""
    yield other_inputs(inputs, kept)
    random = np.random.default_rng(2)
    for width in WIDTHS[: count - 1]:
        yield drawn_inputs(inputs, kept, width, random)


def drawn_inputs(
    inputs: Arrays, kept: Collection[int], width: float = 1, random: np.random.Generator | None = None
) -> tuple[np.ndarray, ...]:
    """Return random inputs. Floats have `width` times the example's range, and whole numbers are drawn from its own."""
    random = random or np.random.default_rng(2)

    def drawn(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "f":
            size = usual_size(np.abs(array[np.isfinite(array)])) / 2 or 1
            with np.errstate(over="ignore"):
                return np.array(random.standard_normal(array.shape) * size * width, array.dtype)
        return np.array(random.choice(array.reshape(-1), array.shape) if array.size else array)

    return tuple(each if number in kept else drawn(each) for number, each in enumerate(inputs))


def informative_case(
    run: Callable[[Arrays], Outputs], inputs: Arrays, expected: Arrays, fixed: Collection[int]
) -> tuple[Outputs, Outputs] | None:
    """Find made-up inputs on which `run` gives neither zeros nor `expected`, and return them with their outputs.

    If there are none, the first valid ones are returned. Inputs that raise InputError or give NaN are not valid.
    """
    first, count = None, 1 + len(WIDTHS) if is_blank(expected) else 8  # the widest only to get past a threshold
    for others in varied_inputs(inputs, fixed, count) if len(fixed) < len(inputs) else ():
        try:
            outputs = run(others)
        except InputError:
            continue
        pairs = zip(outputs, expected, strict=False)
        if all(np.isfinite(new).all() or not np.isfinite(old).all() for new, old in pairs):
            if not is_blank(outputs) and differ(outputs, expected):
                return others, outputs
            first = first or (others, outputs)
    return first
