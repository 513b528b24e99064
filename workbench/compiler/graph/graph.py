"""A dataflow graph: walking it, rewriting it, and printing it."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.compiler.graph.nodes import Elementwise, Node
from workbench.compiler.kernels.function import FunctionKernel


@dataclass
class Graph:
    inputs: list[Node]
    outputs: list[Node]

    def nodes(self) -> list[Node]:
        """Returns the nodes that the outputs need, each after its inputs. A cycle raises ValueError."""
        done: dict[Node, None] = {}
        stack, opened = list(reversed(self.outputs)), set[Node]()
        while stack:
            if not (waiting := [source for source in stack[-1].inputs if source not in done]):
                done[stack.pop()] = None
            elif stack[-1] in opened:
                raise ValueError("the graph has a cycle")
            else:
                opened.add(stack[-1])
                stack.extend(reversed(waiting))
        return list(done)

    def users(self) -> dict[Node, list[Node | None]]:
        """Returns the readers of each node. None stands for the caller, who reads the outputs."""
        users: dict[Node, list[Node | None]] = defaultdict(list)
        for node in self.nodes():
            for source in dict.fromkeys(node.inputs):
                users[source].append(node)
        for output in self.outputs:
            users[output].append(None)
        return users

    def rewrite(self, replacement: Callable[[Node], Node | None]) -> None:
        """Visits each node after its inputs. A node that `replacement` returns takes its place, and its layers."""
        new: dict[Node, Node] = {}
        for node in self.nodes():
            node.inputs = [new.get(source, source) for source in node.inputs]
            if found := replacement(node):
                label(found, node.layers)
                new[node] = found
        self.outputs = [new.get(node, node) for node in self.outputs]

    def __str__(self) -> str:
        names = {node: f"input{number}" for number, node in enumerate(self.inputs)}
        lines = [f"graph({', '.join(f'{name}: {_type(node)}' for node, name in names.items())}):"]
        for node in self.nodes():
            if node.value is not None:
                names[node] = str(node.value.flat[0]) if node.size == 1 else f"constant {_type(node)}"
            elif node not in names:
                names[node] = f"%{len(lines)}"
                arguments = ", ".join([*(names[source] for source in node.inputs), *_settings(node)])
                name = node.operator if isinstance(node, Elementwise) else type(node).__name__
                lines.append(f"    {names[node]}: {_type(node)} = {name}({arguments})  # {', '.join(node.layers)}")
        return "\n".join([*lines, f"    return {', '.join(names[node] for node in self.outputs)}\n"])


def node_pass(rule: Callable[[Node, Any], Node | None]) -> Callable[[Graph, Any], None]:
    """Makes a graph pass of a function that takes a node and the options, and may return a node to replace it."""
    return lambda graph, options: graph.rewrite(lambda node: rule(node, options))


def label(node: Node, layers: tuple[str, ...]) -> None:
    """Gives `layers` to a node that was just made, and to those made with it."""
    stack = [node]
    while stack and layers:
        if (node := stack.pop()).is_computed and not node.layers:
            node.layers = layers
            stack.extend(node.inputs)


def _type(node: Node) -> str:
    return f"{node.dtype}{list(node.shape)}"


def _settings(node: Node) -> Iterator[str]:
    for name in (each.name for each in dataclasses.fields(node)):
        value = getattr(node, name)
        is_shown = name not in ("inputs", "shape", "dtype", "layers", "operator") and not isinstance(value, np.ndarray)
        if is_shown and value is not False and (name, value) != ("zero", 0):
            yield name if value is True else f"{name}={value.name if isinstance(value, FunctionKernel) else value}"
