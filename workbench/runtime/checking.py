"""Compares outputs with a reference, within a tolerance and an allowance for rounding."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.common.errors import CheckError
from workbench.common.precisions import FLOAT32

HALF_TOLERANCE = 4e-3  # for an output that is itself float16
OUTLIER = 100  # times an output's usual values
SMALLEST_SIZE = 1e-30  # near the end of float32's range, values lose their digits or are flushed to zero
MIN_SLICE = 8  # the elements that a column needs to have a size of its own
FAR = 0.02  # an error that rounding causes only where it tips a decision, such as a near tie
PIECE = 2**16  # elements that are compared at once, so that a large output needs little more memory
WINDOW = 1024  # how far ahead a selected item's counterpart is sought
MAX_ERROR = 1e6  # what a NaN in place of a number counts as, where rounding can cause one
MARGIN = 3  # a few runs do not show the worst that rounding can do
ITEM_ERRORS = (0, 0.003, 0.03)  # for selected items: the smallest of these at which most items match is allowed

Arrays = Sequence[np.ndarray]
Outputs = tuple[np.ndarray, ...]


class Allowance(NamedTuple):
    """What rounding alone can do to one output, on top of the tolerance."""

    error: float
    elements: float  # how many may lie outside the tolerance
    far_elements: float = np.inf  # how many of those may be off by more than FAR
    # Where rounding changes how many items are selected, the axis that lists them. `elements` then counts items.
    axis: float = -1


def usual_size(magnitudes: np.ndarray) -> float:
    """Return the largest magnitude that is no outlier, so that a mask of -1e9 does not set the scale for the rest."""
    sample = magnitudes[:: max(magnitudes.size // 10_000, 1) | 1]
    if not (sample := sample[sample > 0]).size:
        return float(magnitudes.max(initial=0))
    # Where most of the values are masked, they lie above a wide gap.
    ordered = np.unique(sample).astype("float64")
    gaps = np.flatnonzero((ordered[1:] > OUTLIER * ordered[:-1]) & (ordered[1:] >= 1e3))
    ordered = ordered[: gaps[0] + 1] if gaps.size else ordered
    return float(magnitudes.max(initial=0, where=magnitudes <= OUTLIER * ordered[(len(ordered) - 1) // 4]))


def _local_sizes(magnitudes: np.ndarray) -> np.ndarray:
    """Return each element's scale: the usual size, or that of its column or channel if all of that is far smaller."""
    usual = max(usual_size(magnitudes.reshape(-1)), SMALLEST_SIZE)
    sizes = np.full((1,) * magnitudes.ndim, usual)
    for axis, length in enumerate(magnitudes.shape):
        if length > 1 and magnitudes.size >= MIN_SLICE * length:
            others = tuple(other for other in range(magnitudes.ndim) if other != axis)
            largest = magnitudes.max(others, keepdims=True)
            # With zeros in it, it is more likely a channel that an activation has all but shut off.
            apart = (largest * OUTLIER < usual) & (magnitudes.min(others, keepdims=True) > 0)
            if apart.any():
                sizes = np.minimum(sizes, np.where(apart, np.maximum(largest, SMALLEST_SIZE), usual))
    return np.broadcast_to(sizes, magnitudes.shape)


def _scales(expected: np.ndarray) -> np.ndarray:
    """Return what each element's error is relative to: its value, or its scale if that is larger."""
    magnitudes = np.abs(np.atleast_1d(expected), dtype=np.result_type(expected, np.float32)).reshape(expected.shape)
    magnitudes[~np.isfinite(magnitudes)] = 0
    return np.maximum(magnitudes, _local_sizes(magnitudes), out=magnitudes)


def safe_margins(expected: np.ndarray, tolerance: float) -> np.ndarray | None:
    """Return for each float32 a difference within which `check` surely passes, or None for another type."""
    return (0.99 * tolerance * _scales(expected)).astype("float32") if expected.dtype == np.float32 else None


def _element_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each element's relative error. NaN and infinity must match."""
    found, wanted, errors = actual.reshape(-1), expected.reshape(-1), _scales(expected).reshape(-1)
    for part in (slice(start, start + PIECE) for start in range(0, errors.size, PIECE)):
        values, reference = found[part].astype(errors.dtype), wanted[part].astype(errors.dtype)
        with np.errstate(all="ignore"):
            shares = np.abs(values - reference) / errors[part]
        same = (found[part] == wanted[part]) | (np.isnan(values) & np.isnan(reference))
        # Two large integers can differ and still be the same float.
        errors[part] = np.where(same, 0, np.where(np.isnan(shares), np.inf, np.maximum(shares, 1e-20)))
    return errors


def limit_for(expected: np.ndarray, tolerance: float) -> float:
    """Return the tolerance for an output of this type. Whole numbers must be exact."""
    if expected.dtype.kind != "f":
        return 0.0
    return max(tolerance, HALF_TOLERANCE) if expected.dtype == np.float16 and tolerance else tolerance


def relative_error(actual: Arrays, expected: Arrays) -> float:
    """Return the worst error over all outputs. Different shapes raise CheckError."""
    return check(actual, expected, np.inf, [Allowance(np.inf, each.size) for each in expected])


def check(actual: Arrays, expected: Arrays, tolerance: float, allowances: Sequence[Allowance] = ()) -> float:
    """Return the worst error, or raise CheckError."""
    shapes = [[array.shape for array in arrays] for arrays in (actual, expected)]
    other_shapes = CheckError(f"wrong output: shapes {shapes[0]} where the reference has {shapes[1]}")
    if len(actual) != len(expected):
        raise other_shapes
    worst = 0.0
    for number, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        allowed, limit = allowances[number] if allowances else Allowance(0, 0), limit_for(wanted, tolerance)
        which = f"output {number}" if len(expected) > 1 else "it"
        if allowed.axis >= 0 and _differing_axes(found, wanted) <= {axis := int(allowed.axis)}:
            count, error = _unmatched_items(found, wanted, axis, limit + allowed.error)
            if count > allowed.elements:
                raise CheckError(
                    f"wrong output: {which} selects {found.shape[axis]:,} items for {wanted.shape[axis]:,}, "
                    f"and {count:,} have no match, where rounding explains {allowed.elements:,.0f}"
                )
            worst = max(worst, error)
        elif found.shape != wanted.shape:
            if np.isfinite(allowed.elements):
                raise other_shapes
        elif not np.array_equal(found, wanted):
            errors = _element_errors(found, wanted)
            error, count = float(errors.max(initial=0)), int(np.count_nonzero(errors > limit))
            is_far = np.count_nonzero(errors > limit + FAR) > allowed.far_elements
            if min(error, MAX_ERROR) > limit + allowed.error or count > allowed.elements or is_far:
                at = np.unravel_index(errors.argmax(), wanted.shape)
                most = limit + allowed.error if error > limit + allowed.error else limit
                raise CheckError(
                    f"wrong output: {count:,} of {wanted.size:,} values are off, by up to {error:.2g} of the "
                    f"reference's size where the limit is {most:.2g}; at {list(map(int, at))} {which} is "
                    f"{found[at]:.7g} for {wanted[at]:.7g}"
                )
            worst = max(worst, error)
    return worst


def _differing_axes(first: np.ndarray, second: np.ndarray) -> set[int]:
    return {axis for axis, (a, b) in enumerate(itertools.zip_longest(first.shape, second.shape)) if a != b}


def _unmatched_items(actual: np.ndarray, expected: np.ndarray, axis: int, limit: float) -> tuple[int, float]:
    """Match the items along an axis, in order. Returns how many are left over, and the worst error of a match."""
    found, wanted = (np.moveaxis(each, axis, 0).astype("float64") for each in (actual, expected))
    magnitudes = np.abs(wanted[np.isfinite(wanted)])
    usual, others = max(usual_size(magnitudes), SMALLEST_SIZE), tuple(range(1, wanted.ndim))

    def errors(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            apart = np.abs(a - b) / np.maximum(np.abs(b), usual)
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, apart).max(others, initial=0)

    longer, paired, worst = max(len(found), len(wanted)), 0, 0.0
    while length := min(len(found), len(wanted), WINDOW):
        ahead = errors(found[:length], wanted[:length])
        if run := int(np.logical_and.accumulate(ahead <= limit).sum()):
            found, wanted, paired, worst = found[run:], wanted[run:], paired + run, max(worst, ahead[:run].max())
            continue
        # Skip as few items of the two as brings a pair together again.
        skip = (WINDOW, WINDOW)
        for i, item in enumerate(found[:WINDOW]):
            if i >= sum(skip):
                break
            if (near := np.flatnonzero(errors(item, wanted[:WINDOW]) <= limit)).size and i + near[0] < sum(skip):
                skip = (i, near[0])
        if skip[0] == WINDOW:
            break
        found, wanted = found[skip[0] :], wanted[skip[1] :]
    return longer - paired, float(worst)


def allowance_for(plain: np.ndarray, others: list[np.ndarray], tolerance: float) -> Allowance | None:
    """Derive an output's allowance from other roundings of it. None means that even a constant would then pass."""
    limit, axes = limit_for(plain, tolerance), {axis for other in others for axis in _differing_axes(other, plain)}
    if len(axes) > 1 or any(other.ndim != plain.ndim for other in others):
        return None
    if axes:
        (axis,) = axes
        for error in ITEM_ERRORS:
            moved = max(_unmatched_items(other, plain, axis, limit + error / MARGIN)[0] for other in others)
            if 2 * moved <= plain.shape[axis] or plain.dtype.kind != "f":
                break
        allowed = Allowance(error, _with_margin(moved, plain.shape[axis]), 0, axis)
    else:
        with np.errstate(over="ignore"):
            errors = [_element_errors(other.astype(plain.dtype), plain) for other in others]
        worst = max((float(each.max(initial=0)) for each in errors), default=0)
        # The elements that the margin could take past each limit.
        moved, far = (
            max((int(np.count_nonzero(each * MARGIN * 2 > past)) for each in errors), default=0)
            for past in (limit, limit + FAR)
        )
        if not moved:
            return Allowance(MARGIN * worst, 0, 0)
        if plain.dtype.kind == "f" or (plain.itemsize == 1 and plain.dtype.kind != "b"):
            allowed = Allowance(min(MARGIN * worst, MAX_ERROR), MARGIN * moved, _with_margin(far, plain.size))
        else:  # which of several near ties flips is chance, and so is how far its neighbour lies
            count = _with_margin(moved, plain.size)
            allowed = Allowance(MAX_ERROR if moved < plain.size else MARGIN * worst, count, count)
    try:
        check([np.full_like(plain, is_blank([plain]))], [plain], tolerance, [allowed])
    except CheckError:
        return allowed
    return None


def _with_margin(moved: int, total: int) -> int:
    """Widen the count of values that may differ. At least half of those that no run moved must still be right."""
    return min(MARGIN * moved, (moved + total) // 2)


def is_blank(outputs: Arrays) -> bool:
    return not any(np.any(array, where=np.isfinite(array)) for array in outputs)


def differ(first: Arrays, second: Arrays) -> bool:
    if [array.shape for array in first] != [array.shape for array in second]:
        return True
    return relative_error(first, second) >= 10 * FLOAT32.tolerance


def require_informative(expected: Arrays, *on_other_inputs: Arrays) -> None:
    """Refuse a reference that a wrong program could match."""
    if all(is_blank(outputs) for outputs in (expected, *on_other_inputs)):
        raise CheckError("the reference output is all zero or not finite, so matching it would prove nothing")
    if on_other_inputs and not any(differ(other, expected) for other in on_other_inputs):
        raise CheckError("the reference output ignores its input, so matching it would prove nothing")
