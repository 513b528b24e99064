"""Finds the variables that a cell reads and changes, so that a change can be followed to the results it outdates."""

import ast
import dis
import re
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

State = dict[str, Any]


def state_of(namespace: Mapping[str, Any]) -> State:
    """Return a value for each variable, which compares equal for as long as the variable is unchanged."""

    def state(value: Any, depth: int) -> Any:
        if isinstance(value, str | int | float | None):
            return value
        if depth and isinstance(value, dict):
            return [(state(key, 0), state(each, depth - 1)) for key, each in value.items()]
        if depth and isinstance(value, list | tuple | set):
            return [state(each, depth - 1) for each in value]
        return id(value), value  # holding it keeps its id from being used again

    own = (name for name in list(namespace) if not re.fullmatch(r"In|Out|_+|_i+|_i?\d+|_[iod]h", name))  # not IPython's
    return {name: state(namespace[name], 2) for name in own}


def differences(before: State, after: State) -> set[str]:
    return {name for name in before.keys() | after.keys() if (before.get(name, ...),) != (after.get(name, ...),)}


class Usage:
    """What a cell's code does with the notebook's variables. Code that does not parse does nothing."""

    def __init__(self, source: str = "", namespace: Mapping[str, Any] | None = None) -> None:
        self.reads: set[str] = set()  # before the cell assigns them itself
        self.assigns: set[str] = set()
        try:
            tree = ast.parse(source)
            self._follow(compile(tree, "cell", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace or {})
        except (SyntaxError, ValueError):
            tree = ast.parse("")
        if "get_ipython" in self.reads:  # a magic such as %time passes its code on as text
            self.reads |= set(re.findall(r"\w+", source))
        imports = (node for node in ast.walk(tree) if isinstance(node, ast.alias))
        self.imports = {(each.asname or each.name).partition(".")[0] for each in imports}
        parts = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute | ast.Subscript)]
        self.stores_into = {name for node in parts if not isinstance(node.ctx, ast.Load) for name in _root(node)}
        calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
        self.calls_methods_of = {name for each in calls if isinstance(each, ast.Attribute) for name in _root(each)}

    def _follow(self, code: CodeType, namespace: Mapping[str, Any]) -> None:
        """Go through the code in the order that it runs, and through the notebook's functions that it names."""
        for step in dis.get_instructions(code):
            if step.opname in ("STORE_NAME", "STORE_GLOBAL"):
                self.assigns.add(step.argval)
            elif step.opname in ("LOAD_NAME", "LOAD_GLOBAL") and step.argval not in self.assigns | self.reads:
                self.reads.add(step.argval)
                if isinstance(value := namespace.get(step.argval), FunctionType) and value.__globals__ is namespace:
                    self._follow(value.__code__, namespace)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._follow(inner, namespace)


def _root(node: ast.expr) -> Iterator[str]:
    """Yield `a` for an expression such as `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id
