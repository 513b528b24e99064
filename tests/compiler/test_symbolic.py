"""A size that varies behaves as each of the numbers that it stands for."""

import operator
import random

import pytest

from workbench.compiler.symbolic import Symbolic, Varies, larger, least, most, smaller, symbol

BOUNDS = {"a": (1, 40), "b": (3, 9)}


def formula(draw, depth):
    """Returns a function of a dict of sizes."""
    if not depth:
        name, number = draw.choice([*BOUNDS, None]), draw.randint(1, 9)
        return lambda sizes: sizes.get(name, number)
    step = draw.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, smaller, larger])
    left, right, divisor = formula(draw, depth - 1), formula(draw, depth - 1), draw.randint(1, 8)
    return lambda sizes: step(left(sizes), divisor if step in (operator.floordiv, operator.mod) else right(sizes))


def test_a_formula_has_the_value_and_the_bounds_of_its_numbers():
    draw, symbols = random.Random(0), {name: symbol(name, low, high, low) for name, (low, high) in BOUNDS.items()}
    for _ in range(500):
        size = (build := formula(draw, 3))(symbols)
        for _ in range(5):
            numbers = {name: draw.choice([*ends, draw.randint(*ends)]) for name, ends in BOUNDS.items()}
            found = size.at(lambda each, numbers=numbers: numbers[each.name]) if isinstance(size, Symbolic) else size
            assert least(size) <= found == build(numbers) <= most(size)


def test_a_comparison_is_answered_only_if_it_holds_at_every_size():
    rows = symbol("rows", 2, 40, 8)
    assert (rows > 1, rows > 40, 4 * rows // 2 == rows + rows) == (True, False, True)
    with pytest.raises(Varies):
        bool(rows > 8)
