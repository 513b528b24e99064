"""Constant propagation for small integer tensors, so that one computed from sizes can serve as a shape."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from workbench.frontend.importers.sizes import is_static, known
from workbench.frontend.torch_internals import tree_leaves, tree_map_only
from workbench.runtime.inputs import MAX_SETTING

aten = torch.ops.aten

MOVES = {aten.view, aten.expand, aten.permute, aten.slice, aten.select, aten.squeeze, aten.unsqueeze, aten.cat}
MOVES |= {aten.stack, aten.alias, aten.clone, aten.flip, aten._unsafe_view}
ARITHMETIC: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.minimum.default: torch.sym_min,
    aten.maximum.default: torch.sym_max,
    aten.eq.Tensor: lambda a, b: True if known(a == b) else False if known(a != b) else a == b,
    aten.where.self: lambda choice, a, b: torch.sym_ite(choice, a, b) if isinstance(choice, bool) else None,
}


def _elements(value: Any) -> np.ndarray | None:
    if hasattr(value, "elements"):
        return value.elements
    if isinstance(value, torch.Tensor):
        small = not value.is_floating_point() and value.numel() <= MAX_SETTING
        return np.array(value.tolist(), object).reshape(value.shape) if small else None
    return _objects([value], ()) if isinstance(value, int | torch.SymInt) else None


def _objects(values: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(values, object, len(values)).reshape(shape)


def propagate(function: Any, args: Any, kwargs: Any, varying: list[Any], result: Any) -> torch.Tensor:
    """Passes what is known of the arguments on to `result`. If all of it is known, it becomes a constant."""
    if not is_static(result.shape) or result.numel() > MAX_SETTING:
        return result
    packet, settings = function.overloadpacket, [getattr(each, "settings", None) for each in varying]
    moves = packet in MOVES or packet in (aten.index_select, aten._to_copy)
    # Arithmetic on floats is more likely the model's own work than the making of a shape.
    whole = not any(each.dtype.is_floating_point for each in (*varying, result) if hasattr(each, "dtype"))
    plain = moves or (whole and torch.Tag.pointwise in function.tags and result.dtype != torch.bool)
    result.settings = frozenset().union(*filter(None, settings)) if plain and None not in settings else None
    if not whole or any(_elements(each) is None for each in varying):
        return result
    if (found := _evaluated(function, args, kwargs, result)) is None or any(each is None for each in found.flat):
        return result
    if is_static(found.flat):
        return torch.tensor(found.tolist(), dtype=result.dtype).reshape(found.shape)
    result.elements = found
    return result


def _evaluated(function: Any, args: Any, kwargs: Any, result: torch.Tensor) -> np.ndarray | None:
    packet = function.overloadpacket
    if packet is aten._to_copy:
        return _elements(args[0]) if result.dtype in (torch.int32, torch.int64) else None
    if packet in (aten.scalar_tensor, aten.full):
        return np.broadcast_to(_objects([args[-1]], ()), result.shape)
    if function in ARITHMETIC and not kwargs:
        parts: list[Any] = [_elements(each) for each in args]
        if any(part is None for part in parts):
            return None
        return _objects([ARITHMETIC[function](*each) for each in np.broadcast(*parts)], result.shape)
    is_gather = packet is aten.index_select and not hasattr(args[2], "elements")
    if not (packet in MOVES or is_gather) or any(isinstance(leaf, torch.SymInt) for leaf in tree_leaves(args)):
        return None
    pool: list[Any] = []

    def positions(tensor: torch.Tensor) -> torch.Tensor:
        found = _elements(tensor)
        pool.extend([None] * tensor.numel() if found is None else found.flat)
        return torch.arange(len(pool) - tensor.numel(), len(pool)).view(tensor.shape)

    moved = function(tree_map_only(torch.Tensor, positions, args[0]), *args[1:], **kwargs)
    return _objects([pool[position] for position in moved.flatten().tolist()], moved.shape)
