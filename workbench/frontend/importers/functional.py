"""Tells whether an exported graph can be run as it is, with a new tensor in place of each write.

PyTorch's own rewriting traces the whole graph again, which takes three times as long as the export.
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch.fx import Node

from workbench.frontend.torch_internals import schema_of, tree_leaves

aten = torch.ops.aten
IDLE = (aten.detach_.default, aten.dropout_.default)  # in evaluation, these write nothing
TRAINING_FLAGS = ("train", "training", "use_input_stats")  # with one set, a normalisation updates its buffers


def is_functional(program: torch.export.ExportedProgram) -> bool:
    """Return whether its shapes are fixed, and no write in it can be seen except through that operator's result."""
    nodes = list(program.graph.nodes)
    values = [each for node in nodes if node.op != "output" for each in tree_leaves(node.meta.get("val"))]
    if not all(_is_plain(each) for each in values):
        return False
    calls = [node for node in nodes if node.op == "call_function" and node.target is not operator.getitem]
    if any(getattr(node.target, "namespace", "") != "aten" or _is_training(node) for node in calls):
        return False
    writes = [node for node in calls if schema_of(node.target).is_mutable and node.target not in IDLE]
    if not all(map(pure_form, (node.target for node in writes))):
        return False
    # Each tensor that is written must have one name before the write, and no view that an operator reads after it.
    owners = {_memory(each): node for node in reversed(nodes[:-1]) for each in tree_leaves(node.meta.get("val"))}
    last_writes = {_memory(node.meta["val"]): node for node in writes}
    written = set(writes)
    early = Counter(
        memory
        for node in nodes[:-1]
        for memory in map(_memory, tree_leaves(node.meta.get("val")))
        if memory in last_writes and node < last_writes[memory] and node not in written
    )
    are_last_readers = all(user <= node for node in writes for user in node.args[0].users)
    return are_last_readers and all(early[each] == 1 and owners[each].op != "placeholder" for each in last_writes)


def pure_form(target: Any) -> Any:
    """Return the operator that makes a new tensor where this one writes into its first argument, or None."""
    name, overload = target.__name__.split(".")
    pure = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    is_elementwise = target in (*IDLE, aten.hardswish_.default) or torch.Tag.pointwise in getattr(pure, "tags", ())
    return pure if pure is not target and is_elementwise else None


def _is_plain(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and all(type(size) is int for size in value.shape)
    return value is None


def _memory(value: Any) -> Any:
    return None if value is None else value.untyped_storage()


def _is_training(node: Node) -> bool:
    named = dict(zip((each.name for each in schema_of(node.target).arguments), node.args, strict=False)) | node.kwargs
    return any(named.get(flag) for flag in TRAINING_FLAGS)
