"""Rules for the operators that only move or fill in elements."""

import functools
import itertools
import math

from workbench.compiler.graph import primitives
from workbench.compiler.graph.nodes import Node
from workbench.compiler.graph.primitives import apply, broadcast, constant, reshape
from workbench.compiler.graph.rules.registry import Call, ints, rule
from workbench.compiler.symbolic import is_fixed

on_any_type = functools.partial(rule, floats_only=False)

on_any_type("reshape", "expand_dims", "squeeze", "flatten")(lambda call: reshape(call.args[0], call.shape))
on_any_type("broadcast_to")(lambda call: broadcast(call.args[0], call.shape))
on_any_type("full", "full_like")(lambda call: broadcast(apply("astype", call.args[1], dtype=call.dtype), call.shape))
on_any_type("zeros", "zeros_like")(lambda call: broadcast(constant(0, call.dtype), call.shape))
on_any_type("ones", "ones_like")(lambda call: broadcast(constant(1, call.dtype), call.shape))
on_any_type("arange")(lambda call: primitives.counted(call.args[0], call.shape[0], call.args[2], call.dtype))
on_any_type("concat")(lambda call: primitives.concat(call.args[0], int(call.attrs.axis or 0)))


@on_any_type("permute_dims")
def _permute(call: Call) -> Node:
    rank = len(call.shape)
    axes = reversed(range(rank)) if call.attrs.axes is None else ints(call.attrs.axes)
    return primitives.permute(call.args[0], [axis % rank for axis in axes])


@on_any_type("stack")
def _stack(call: Call) -> Node:
    axis = int(call.attrs.axis or 0) % len(call.shape)
    return primitives.concat([reshape(part, primitives.resized(call.shape, axis, 1)) for part in call.args[0]], axis)


def _part(x: Node, axis: int, part: slice) -> Node:
    kept = range(x.shape[axis])[part]
    return primitives.sliced(x, axis, kept.start, len(kept), kept.step)


@on_any_type("strided_slice")
def _strided_slice(call: Call) -> Node | None:
    result, axes, begins, ends, *steps = call.args
    for axis, start, end, step in zip(axes, begins, ends, steps[0] if steps else [1] * len(axes), strict=True):
        if call.attrs.assume_inbound and not is_fixed(start, end, result.shape[axis]):
            result = primitives.sliced(result, axis, start, call.shape[axis], int(step))
        else:
            result = _part(result, axis, slice(start, end, step))
    return result if result.shape == call.shape else None


@on_any_type("split")
def _split(call: Call) -> list[Node]:
    (x,), axis, cuts = call.args, int(call.attrs.axis), call.attrs.indices_or_sections
    edges = ints(cuts) if hasattr(cuts, "__len__") else [call.shape[axis] * n for n in range(1, int(cuts))]
    return [_part(x, axis, slice(*pair)) for pair in itertools.pairwise([0, *edges, None])]


@on_any_type("take")
def _take(call: Call) -> Node | None:
    source, indices = call.args
    if call.attrs.axis is None or call.attrs.mode not in ("fast", "clip"):
        return None
    indices = indices if isinstance(indices, Node) else constant(indices)
    return primitives.take(source, indices, int(call.attrs.axis), wraps=call.attrs.mode == "fast")


@on_any_type("index_tensor")
def _index(call: Call) -> Node | None:
    """Indices into the leading axes are one gather from those axes flattened."""
    source, indices = call.args
    if any(index.dtype not in ("int32", "int64") for index in indices):
        return None
    flat = constant(0, "int64")
    for index, size in zip(indices, source.shape, strict=False):
        index, length = apply("astype", index, dtype="int64"), primitives.scalar(size, "int64")
        index = apply("where", apply("less", index, 0, dtype="bool"), apply("add", index, length), index)
        flat = apply("add", apply("multiply", flat, length), index)
    rows = reshape(source, (math.prod(source.shape[: len(indices)]), *source.shape[len(indices) :]))
    return reshape(primitives.take(rows, flat, 0), call.shape)


@on_any_type("nn.pad")
def _pad(call: Call) -> Node | None:
    widths = ints(call.attrs.pad_width)
    if call.attrs.pad_mode != "constant" or min(widths) < 0:
        return None
    return primitives.pad(call.args[0], widths[::2], widths[1::2], call.attrs.pad_value)
