"""Fills gaps in TVM's PyTorch importer: operators that it lacks, and forms that it fails on."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tvm import relax

aten = torch.ops.aten


def _group_norm(x: torch.Tensor, weight: Any, bias: Any, *sizes: Any) -> Any:
    if weight is not None and bias is not None:
        return NotImplemented
    weight = x.new_ones(x.shape[1]) if weight is None else weight
    return aten.native_group_norm(x, weight, x.new_zeros(x.shape[1]) if bias is None else bias, *sizes)


def _cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    """PyTorch lets an empty vector, such as an unused attention cache, join any tensor."""
    filled = [tensor for tensor in tensors if tensor.numel()]
    return torch.cat(filled, dim) if 0 < len(filled) < len(tensors) else NotImplemented


def _divide(x: torch.Tensor, y: Any, *, rounding_mode: str | None = None) -> Any:
    """TVM's importer takes a Python integer for an int32 tensor, whatever it divides."""
    if not x.is_floating_point():
        return NotImplemented
    return {"floor": torch.floor, "trunc": torch.trunc, None: torch.clone}[rounding_mode](x / y)


def decompositions() -> Any:
    table = torch.export.default_decompositions()
    table[aten.native_group_norm.default], table[aten.cat.default] = _group_norm, _cat
    table[aten.div.Tensor_mode] = _divide
    return table


def converters(importer: Any) -> dict[str, Callable[[torch.fx.Node], Any]]:
    def extreme(operator: Callable[..., Any], node: torch.fx.Node) -> Any:
        given = dict(enumerate(node.args))
        x, axes, keep = given[0], given.get(1, []), given.get(2, False)
        return importer.block_builder.emit(operator(importer.env[x], list(axes) or None, keep))

    return {
        "amax.default": functools.partial(extreme, relax.op.max),
        "amin.default": functools.partial(extreme, relax.op.min),
    }
