"""The parts of an exported PyTorch graph that a user's kernels replace."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import Node

from workbench.frontend.importers.own_kernels import OwnKernels


@dataclass(frozen=True)
class Region:
    """One call of a module, or one operator."""

    name: str  # of its kernel
    layer: str
    nodes: list[Node]

    def operands(self, weights: set[str]) -> tuple[list[Node], int]:
        """The tensors that it reads, and how many of them a kernel must take.

        An operator's are in the order of its arguments. A module's are its inputs, and then its weights.
        """
        inside = set(self.nodes)
        read = [each for node in self.nodes for each in node.all_input_nodes if each not in inside]
        tensors = [each for each in dict.fromkeys(read) if isinstance(each.meta.get("val"), torch.Tensor)]
        if self.name != self.layer:
            leaves = torch.utils._pytree.tree_leaves((self.nodes[0].args, self.nodes[0].kwargs))
            return (arguments := [each for each in leaves if isinstance(each, Node) and each in tensors]), len(
                arguments
            )
        ordered = sorted(tensors, key=lambda each: (each.name in weights, each))
        return ordered, sum(each.name not in weights for each in tensors)

    def results(self) -> list[Node]:
        inside = set(self.nodes)
        return [node for node in self.nodes if not inside.issuperset(node.users)]


def find_regions(graph: torch.fx.Graph, kernels: OwnKernels, layer_of: Callable[[Node], str]) -> dict[Node, Region]:
    members: dict[tuple[str, str, object], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op != "call_function" or not kernels.kernels:
            continue
        calls = {path: call for call, (path, _) in node.meta.get("nn_module_stack", {}).items()}
        schema = getattr(getattr(node.target, "_schema", None), "name", "")
        operator = [schema, schema.replace("::", "."), *[schema.partition("::")[2]] * (not schema.startswith("aten"))]
        if (name := kernels.first_of([*calls, layer_of(node), *(operator if schema else [])])) is not None:
            members[(name, name, calls[name]) if name in calls else (name, layer_of(node), node)].append(node)
    regions = [Region(name, layer, nodes) for (name, layer, _), nodes in members.items()]
    return {node: region for region in regions for node in region.nodes}
