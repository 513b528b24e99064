"""Turns a model that is stored in bfloat16 into one in float32, with the same weights. `dtype` sets the precision."""

import copy
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from workbench.frontend.torch_internals import tree_map_only


def is_narrow(values: Iterable[Any]) -> bool:
    return any(getattr(each, "dtype", None) is torch.bfloat16 for each in values)


def widened(module: torch.nn.Module) -> torch.nn.Module:
    """Return a copy in float32, which shares all the tensors of other types."""
    attributes = (each for part in module.modules() for each in vars(part).values() if isinstance(each, torch.Tensor))
    result = copy.deepcopy(
        module, {id(each): _wide(each) for each in (*module.parameters(), *module.buffers(), *attributes)}
    )
    for part in result.modules():
        vars(part).update({name: torch.float32 for name, each in vars(part).items() if each is torch.bfloat16})
    _widen_graphs(result)
    return result


def widened_export(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    tensors = (*program.state_dict.values(), *program.constants.values())
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of PyTorch's own deprecated classes
        result = copy.deepcopy(program, {id(each): _wide(each) for each in tensors})
    _widen_graphs(result.graph_module)
    return result


def _wide(value: Any) -> Any:
    if not is_narrow([value]):
        return torch.float32 if value is torch.bfloat16 else value
    return torch.nn.Parameter(value.float(), False) if isinstance(value, torch.nn.Parameter) else value.detach().float()


def _widen_graphs(module: torch.nn.Module) -> None:
    """A traced graph names the type in its casts, its new tensors and its notes on each value."""
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                node.args, node.kwargs = torch.fx.node.map_aggregate(
                    (node.args, node.kwargs), lambda each: torch.float32 if each is torch.bfloat16 else each
                )
                if "val" in node.meta:
                    node.meta["val"] = tree_map_only(torch.Tensor, _wide, node.meta["val"])
            part.recompile()
