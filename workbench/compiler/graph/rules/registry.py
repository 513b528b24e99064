"""The table of rules, and what a rule is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tvm

from workbench.compiler.graph.nodes import Node, Shape


@dataclass(frozen=True)
class Seen:
    """What earlier rules made, for later ones to reuse."""

    means: dict[tuple[Node, tuple[int, ...]], Node] = field(default_factory=dict)  # by their input and axes
    softmaxes: dict[Node, tuple[Node, int]] = field(default_factory=dict)  # each one's input and axis


@dataclass(frozen=True)
class Call:
    """A Relax call, with nodes for its tensor arguments and numbers for its scalar ones."""

    args: list[Any]
    attrs: Any
    shape: Shape  # of the result, or of the first if there are several
    dtype: str
    seen: Seen
    target: tvm.target.Target


Rule = Callable[[Call], Node | list[Node] | None]
RULES: dict[str, Rule] = {}


def rule(*names: str, floats_only: bool = True) -> Callable[[Rule], Rule]:
    """Registers a rule for these Relax operators. It returns the result's nodes, or None to leave a call to TVM."""

    def register(function: Rule) -> Rule:
        def guarded(call: Call) -> Node | list[Node] | None:
            return None if floats_only and {call.dtype, call.args[0].dtype} != {"float32"} else function(call)

        RULES.update(dict.fromkeys(names, guarded))
        return function

    return register


def ints(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in values)
