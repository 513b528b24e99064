"""Checks a user's kernel on large, tiny and negative inputs, as far as its reference stays finite."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tvm import tirx

from workbench.common.errors import CheckError, InputError, RunError
from workbench.lab.own_kernels.inputs import index_limit
from workbench.lab.own_kernels.running import Run
from workbench.runtime.checking import Outputs, limit_for
from workbench.runtime.example import Example

# Two elements of a large input stand out, where a whole tensor of that size would overflow any sum of squares.
HALF_PEAK, WHOLE_PEAK = 100, 30_000
LEAST_NUDGE, MARGIN = 1e-4, 3


class Range(NamedTuple):
    """The least and greatest magnitude for each kind of number. None keeps the ordinary values."""

    name: str
    signs: tuple[int, int]  # of the first input, and of the others; 0 is both
    single: tuple[float, float]
    half: tuple[float, float] | None = None
    whole: tuple[float, float] | None = None


RANGES = [
    Range("large", (0, 0), (1, 64), (1, 16), (1, 1000)),  # `exp` is still finite
    Range("very large", (0, 0), (100, 1e6)),
    Range("negative", (-1, 1), (0.25, 1), (0.25, 1), (1, 127)),  # so that products are negative too
    Range("large negative", (-1, -1), (1e5, 1e6), (4, 16), (100, 1000)),
    Range("tiny", (0, 0), (1e-5, 1e-3), (1e-3, 1e-2)),
    Range("very tiny", (0, 0), (1e-16, 1e-14)),  # squares are still above zero
]


def check_extremes(run: Run, reference: Run, function: tirx.PrimFunc, examples: list[Example]) -> None:
    """Raise a `CheckError` if the scheduled `function`, which passed `examples`, is wrong on a range of inputs."""
    for name, inputs in _drawn(function, examples):
        try:
            expected = reference(inputs)
        except (CheckError, InputError, RunError):  # they lie outside its domain
            continue
        if not any(np.isfinite(each).any() for each in expected):
            continue
        try:
            _compare(run(inputs), expected, inputs, reference, examples[0])
        except (CheckError, RunError) as error:
            raise type(error)(
                f"on {name} inputs, {error}. If it is meant for a narrower range, give such values as `inputs`."
            ) from None


def _drawn(function: tirx.PrimFunc, examples: list[Example]) -> Iterator[tuple[str, Outputs]]:
    """Yield inputs for each range, one set at a time to save memory. Indices and masks keep their ordinary values."""
    random, ordinary = np.random.default_rng(3), examples[0].inputs
    is_half = bool(re.search(r"\bfloat16", function.script()))
    # Where only the positive example was finite, as under a root, other signs would prove nothing.
    is_positive = len(examples) == 1 and all((each > 0).all() for each in ordinary if each.dtype.kind == "f")
    free = [
        n for n, each in enumerate(ordinary) if each.dtype != bool and not index_limit(function, function.params[n])
    ]

    def drawn(number: int, wanted: Range) -> np.ndarray:
        like, is_float = ordinary[number], ordinary[number].dtype.kind == "f"
        ends = wanted.whole if not is_float else wanted.half if is_half else wanted.single
        if number not in free or ends is None:
            return like
        values = np.exp(random.uniform(np.log(ends[0]), np.log(ends[1]), like.size))
        sign = 1 if is_positive or like.dtype.kind == "u" else wanted.signs[number != free[0]]
        values *= sign or random.permutation(np.resize([1, -1], like.size))
        if wanted.name == "large" and (is_half or not is_float):
            peak = HALF_PEAK if is_float else WHOLE_PEAK
            values[[values.argmin(), values.argmax()]] = peak * np.sign([values.min(), values.max()])
        if not is_float:
            values = values.clip(np.iinfo(like.dtype).min, np.iinfo(like.dtype).max)
        return values.astype(like.dtype).reshape(like.shape)

    for wanted in RANGES:
        inputs = tuple(drawn(number, wanted) for number in range(len(ordinary)))
        if any(new is not old for new, old in zip(inputs, ordinary, strict=True)):
            yield wanted.name, inputs


def _compare(actual: Outputs, expected: Outputs, inputs: Outputs, reference: Run, ordinary: Example) -> None:
    """Extreme inputs are ill-conditioned, so a kernel may be off by a few times the reference's own sensitivity."""
    spreads: list[np.ndarray] = []
    for number, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        if np.array_equal(found, wanted):
            continue
        counted, limit = np.full(wanted.shape, True), 0.0
        if wanted.dtype.kind == "f":
            facts = np.finfo(wanted.dtype)
            counted = np.abs(wanted) < facts.max / 2
            # `exp(x) - 1` and `1 + erf(x)` round at the size of their terms, however small the result is.
            terms = 8 * _largest(ordinary.expected[number]) + max(map(_largest, inputs))
            limit = limit_for(wanted, ordinary.tolerance) * _largest(wanted[counted]) + float(facts.eps) * terms
        if (errors := np.where(counted, _distance(found, wanted), 0)).max() <= limit:
            continue
        spreads = spreads or _spreads(expected, inputs, reference, max(LEAST_NUDGE, ordinary.tolerance / 5))
        counted = counted & np.isfinite(spreads[number])
        errors, spread = np.where(counted, errors, 0), np.where(counted, spreads[number], 0)
        count, sensitive = np.count_nonzero(errors > limit), np.count_nonzero(spread > limit)
        if errors.max() > limit + MARGIN * spread.max() or count > MARGIN * sensitive:
            at = np.unravel_index(errors.argmax(), wanted.shape)
            which = f"output {number}" if len(expected) > 1 else "it"
            raise CheckError(
                f"it gives a wrong output: {count:,} of {wanted.size:,} values are off; "
                f"at {list(map(int, at))} {which} is {found[at]:.7g} for {wanted[at]:.7g}"
            )


def _spreads(expected: Outputs, inputs: Outputs, reference: Run, share: float) -> list[np.ndarray]:
    """Return how far each expected value moves when computed in 64 bits, or when the inputs change by this share."""
    random, spreads = np.random.default_rng(4), [np.zeros(each.shape) for each in expected]

    def others() -> Iterator[Outputs]:
        yield tuple(each if each.dtype == bool else each.astype(f"{each.dtype.kind}8") for each in inputs)
        for _ in range(2):
            steps = [random.choice([-share, share], each.shape) for each in inputs]
            for sign in (1, -1):
                yield tuple(
                    np.array(each * (1 + sign * step), each.dtype) if each.dtype.kind == "f" else each
                    for each, step in zip(inputs, steps, strict=True)
                )

    for other in others():
        with contextlib.suppress(CheckError, InputError, RunError):
            spreads = list(map(np.maximum, spreads, map(_distance, reference(other), expected)))
    return spreads


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return absolute differences: infinite where only one is a number, and at least 1 for unequal integers."""
    with np.errstate(all="ignore"):
        distance = np.maximum(np.abs(first.astype(float) - second), second.dtype.kind != "f")
    return np.where(first == second, 0, np.where(np.isnan(distance), np.inf, distance))


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
