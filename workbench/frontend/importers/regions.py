"""The parts of an exported PyTorch graph that a user's kernels replace."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import Node

from workbench.frontend.importers.own_kernels import OwnKernels
from workbench.frontend.torch_internals import schema_of, tree_leaves


@dataclass(frozen=True)
class Region:
    """One call of a module, or one operator."""

    name: str  # of its kernel
    layer: str
    nodes: list[Node]

    def operands(self, weights: set[str]) -> tuple[list[Node], int]:
        """Return the tensors that the region reads, and how many of them a kernel must take.

        For an operator they are in the order of its arguments. For a module, its inputs come before its weights.
        """
        inside = set(self.nodes)
        read = [each for node in self.nodes for each in node.all_input_nodes if each not in inside]
        tensors = [each for each in dict.fromkeys(read) if isinstance(each.meta.get("val"), torch.Tensor)]
        if self.name != self.layer:
            leaves = tree_leaves((self.nodes[0].args, self.nodes[0].kwargs))
            arguments = [each for each in leaves if isinstance(each, Node) and each in tensors]
            return arguments, len(arguments)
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
        names = [*calls, layer_of(node)]
        if schema := schema_of(node.target):
            namespace, _, short = schema.name.partition("::")
            names += [schema.name, f"{namespace}.{short}", *([] if namespace == "aten" else [short])]
        if (name := kernels.first_of(names)) is not None:
            members[(name, name, calls[name]) if name in calls else (name, layer_of(node), node)].append(node)
    regions = [Region(name, layer, nodes) for (name, layer, _), nodes in members.items()]
    return {node: region for region in regions for node in region.nodes}
