"""The sizes at which a program of varying shapes is checked: the smallest, the largest, and around each tile's edge."""

import bisect
import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tvm import tirx

from workbench.compiler.ir import nodes_of
from workbench.compiler.symbolic import Symbolic, Varies, from_tir, larger, smaller, symbol
from workbench.runtime.manifest import Manifest
from workbench.runtime.ranges import MAX_ELEMENTS, Ranges, Shapes, size_arguments

Work = Callable[[Mapping[str, int]], float]
TALLEST_TILE = 8  # rows. Register tiles have shorter ones for their last rows, so each remainder is tried
# Work is FLOPs, with each byte counted as a few. One call may take so many times the example's, and so may all the
# calls around edges together. A small model gets the floor, which is a fraction of a second.
BYTE_FLOPS, LARGEST_SHARE, EDGES_SHARE, FLOOR = 16, 5, 6, 4e9
AXIS_FLOPS = 1e5  # for each element of an axis, which stands for the work of kernels that count none
MOST_EDGES = 24  # for each axis
NEARBY = 256  # how far to look for a size that the guards allow


def checked_shapes(manifest: Manifest, example: Shapes) -> list[Shapes]:
    """The axes first grow together from their smallest sizes. Then each moves on alone, while the others are short."""
    if not ((ranges := manifest.ranges) and ranges.symbols):
        return []
    given, work = ranges.numbers(example), _work_formula(manifest)
    budget, values = max(work(given), FLOOR), {name: _values(ranges, name) for name in given}
    smallest, short = (_shortest(ranges, given, above) for above in (0, 1))
    symbols = {name: symbol(name, own[0], own[-1], given[name]) for name, own in values.items()}
    counts = set(_loop_counts(manifest, symbols))
    # The axes take their turns out of step, so that no two are always equal.
    together = [
        {
            name: min(low + (turn + lag) % (TALLEST_TILE + 1), values[name][-1])
            for lag, (name, low) in enumerate(smallest.items())
        }
        for turn in range(TALLEST_TILE + 1)
    ]
    found = [smallest, *_affordable(together, work, EDGES_SHARE * budget)]
    for name, own in values.items():

        def moved(value: int, name: str = name) -> dict[str, int]:
            shapes = next(ranges.moved(short, name, value), None)
            return ranges.numbers(shapes) if shapes else short | {name: value}

        own = own[: max(bisect.bisect(own, LARGEST_SHARE * budget, key=lambda value: work(moved(value))), 1)]
        edges = {side for count in counts for side in _around_first_step(count, short, name, own)}
        edges -= {each[name] for each in found if ranges.takes(ranges.shapes(each))}
        found += _affordable([*map(moved, sorted(edges))], work, EDGES_SHARE * budget / len(given))
        found += itertools.islice(
            (each for each in map(moved, own[:-NEARBY:-1]) if ranges.takes(ranges.shapes(each))), 1
        )
    return [shapes for shapes in dict.fromkeys(map(ranges.shapes, found)) if shapes != example and ranges.takes(shapes)]


def _affordable(cases: list[dict[str, int]], work: Work, budget: float) -> list[dict[str, int]]:
    cases = sorted(cases, key=work)[:MOST_EDGES]
    return cases[: bisect.bisect(list(itertools.accumulate(map(work, cases))), budget)]


def _values(ranges: Ranges, name: str) -> range:
    size = ranges.symbols[name][2]
    return range(size.number(size.low), size.number(MAX_ELEMENTS if size.high is None else size.high) + 1)


def _work_formula(manifest: Manifest) -> Work:
    calls = Counter(kernel for kernel, _, _ in manifest.sites)

    def work(numbers: Mapping[str, int]) -> float:
        kernels = ((manifest.kernels[name].at(numbers), count) for name, count in calls.items())
        return (
            sum(count * (each.flops + BYTE_FLOPS * each.bytes) for each, count in kernels)
            + sum(numbers.values()) * AXIS_FLOPS
        )

    return work


def _shortest(ranges: Ranges, given: Mapping[str, int], above: int) -> dict[str, int]:
    """Return the smallest numbers that the guards allow, but at least this far above the start of each range."""
    numbers = dict(given)
    for name in given:
        values = _values(ranges, name)[above:NEARBY]
        tried = (
            shapes
            for value in values
            if value < numbers[name] or above
            for shapes in ranges.moved(numbers, name, value)
        )
        numbers = ranges.numbers(next(tried, ranges.shapes(numbers)))
    return numbers


def _loop_counts(manifest: Manifest, symbols: Mapping[str, Any]) -> Iterator[Symbolic]:
    """Yield the number of turns of each loop in the kernels, where that follows from the inputs' shapes."""
    for function in manifest.kernel_module().functions.values():
        sizes = size_arguments(function, symbols, smaller, larger)
        for loop in nodes_of(tirx.For, function.body):
            with contextlib.suppress(Varies):
                if isinstance(count := from_tir(loop.extent, {**symbols, **sizes}), Symbolic):
                    yield count


def _around_first_step(count: Symbolic, numbers: Mapping[str, int], name: str, values: range) -> range:
    """Return the last value of an axis at which a loop has its first number of turns, and the next."""

    def turns(value: int) -> int:
        return count.at(lambda each: value if each.name == name else numbers[each.name])

    step = bisect.bisect(values, max(turns(values[0]), 1), key=turns)
    return values[max(step - 1, 0) : step + 1] if step < len(values) else range(0)
