"""Makes nodes. Constants fold as they are made."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from workbench.compiler.graph import nodes
from workbench.compiler.graph.nodes import Node, Shape
from workbench.compiler.kernels.expressions import OPERATORS
from workbench.compiler.symbolic import broadcast_shapes, is_fixed, most

# A float32 sum of n like terms can be off by n / 2^25 of itself, so longer ones go in stages.
LONGEST_SUM, STAGE = 4096, 256


def constant(value: Any, dtype: str | None = None) -> Node:
    array = np.asarray(value, dtype)
    return nodes.Constant([], array.shape, str(array.dtype), array)


def quantised(data: np.ndarray, parts: Callable[[], Any]) -> Node:
    return nodes.QuantisedConstant([], data.shape, str(data.dtype), data, parts)


def counted(start: int, count: int, step: int, dtype: str) -> Node:
    """The `count` whole numbers from `start` on."""
    if is_fixed(start, count, step):
        return constant(start + step * np.arange(count), dtype)
    return nodes.Count([], (count,), dtype, start, step)


def scalar(size: int, dtype: str) -> Node:
    return reshape(counted(size, 1, 1, dtype), ())


def _moved(source: Node, move: Callable[[np.ndarray], np.ndarray]) -> Node:
    """Rearranges a constant, together with its steps and scales if it is quantised."""
    data = np.asarray(move(np.asarray(source.value)))
    if isinstance(source, nodes.QuantisedConstant):
        parts = source.parts
        return quantised(data, lambda: tuple(map(move, parts())))
    return constant(data)


def apply(op: str, *arguments: Node | float, dtype: str | None = None) -> Node:
    """An element-wise operator with numpy's broadcasting. Plain numbers take the type of the last tensor."""
    like = [argument for argument in arguments if isinstance(argument, Node)][-1].dtype
    inputs = [item if isinstance(item, Node) else constant(item, like) for item in arguments]
    dtype = dtype or like
    if all(source.value is not None for source in inputs):
        with np.errstate(all="ignore"):
            return constant(np.asarray(OPERATORS[op].numpy(*(source.value for source in inputs)), dtype))
    shape = broadcast_shapes(*(source.shape for source in inputs))
    if op == "astype" and dtype == like:
        return inputs[0]
    return nodes.Elementwise(inputs, shape, dtype, op)


def reshape(source: Node, shape: Iterable[int]) -> Node:
    shape = tuple(shape)
    if source.value is not None and is_fixed(*shape):
        return _moved(source, lambda array: array.reshape(shape))
    source = source.inputs[0] if isinstance(source, nodes.Reshape) else source
    return source if shape == source.shape else nodes.Reshape([source], shape, source.dtype)


def permute(source: Node, axes: Sequence[int]) -> Node:
    if source.value is not None:
        return _moved(source, lambda array: array.transpose(axes))
    return nodes.Permute([source], tuple(source.shape[axis] for axis in axes), source.dtype, tuple(axes))


def broadcast(source: Node, shape: Iterable[int]) -> Node:
    shape = tuple(shape)
    if source.value is not None and is_fixed(*shape):
        return _moved(source, lambda array: np.broadcast_to(array, shape))
    return reshape(source, shape) if math.prod(shape) == source.size else nodes.Broadcast([source], shape, source.dtype)


def sliced(source: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    """The `count` elements from `start` on, along an axis."""
    axis %= len(source.shape)
    if source.value is not None and is_fixed(start, count):
        return _moved(source, lambda array: array.swapaxes(0, axis)[start::step][:count].swapaxes(0, axis))
    if (start, count, step) == (0, source.shape[axis], 1):
        return source
    return nodes.Slice([source], resized(source.shape, axis, count), source.dtype, axis, start, step)


def concat(sources: Sequence[Node], axis: int) -> Node:
    axis %= len(sources[0].shape)
    values = [source.value for source in sources if source.value is not None]
    if len(values) == len(sources):
        return constant(np.concatenate(values, axis))
    shape = resized(sources[0].shape, axis, sum(source.shape[axis] for source in sources))
    corners, position = [], 0
    for source in sources:
        corners.append(resized((0,) * len(shape), axis, position))
        position += source.shape[axis]
    return nodes.Assemble(list(sources), shape, sources[0].dtype, corners)


def pad(source: Node, before: Sequence[int], after: Sequence[int], fill: float = 0.0) -> Node:
    """Pads a tensor by assembling it with a slab of `fill` on each padded side."""
    if not any([*before, *after]):
        return source
    if source.value is not None:
        return constant(np.pad(source.value, list(zip(before, after, strict=True)), constant_values=fill))
    shape = tuple(map(sum, zip(before, source.shape, after, strict=True)))
    parts, corners = [source], [tuple(before)]
    for axis in range(len(shape)):
        for start, width in ((0, before[axis]), (shape[axis] - after[axis], after[axis])):
            if width:
                slab = (*source.shape[:axis], width, *shape[axis + 1 :])
                parts.append(broadcast(constant(fill, source.dtype), slab))
                corners.append((*before[:axis], start, *(0,) * (len(shape) - axis - 1)))
    return nodes.Assemble(parts, shape, source.dtype, corners)


def take(source: Node, indices: Node, axis: int, wraps: bool = True) -> Node:
    """Indices are clamped to the axis. With `wraps`, negative ones first count from its end."""
    axis %= len(source.shape)
    is_known = indices.value is not None and is_fixed(source.shape[axis])
    if is_known:
        size, exact = source.shape[axis], np.asarray(indices.value, "int64")
        indices, wraps = constant((exact + size * (wraps & (exact < 0))).clip(0, size - 1), "int32"), True
    if source.value is not None and indices.value is not None:
        return constant(np.take(source.value, indices.value, axis))
    if is_known and len(indices.shape) == 1 and indices.size > 1 and (np.diff(np.asarray(indices.value)) == -1).all():
        return sliced(source, axis, int(np.max(np.asarray(indices.value))), indices.size, -1)
    if is_known and indices.shape == ():
        row = sliced(source, axis, int(np.asarray(indices.value)), 1)
        return reshape(row, source.shape[:axis] + source.shape[axis + 1 :])
    shape = source.shape[:axis] + indices.shape + source.shape[axis + 1 :]
    return nodes.Take([source, indices], shape, source.dtype, axis, wraps)


def reduce(kind: Literal["sum", "max", "prod"], source: Node, axes: Iterable[int], centre: Node | None = None) -> Node:
    """A sum, maximum or product that keeps its axes. With `centre`, of the squared distances from it."""
    axes = sorted(axis % len(source.shape) for axis in axes)
    if source.value is not None and (centre is None or centre.value is not None):
        terms = source.value if centre is None else np.square(source.value - centre.value)
        with np.errstate(all="ignore"):
            return constant(getattr(np, kind)(terms.astype("float64"), tuple(axes), keepdims=True), source.dtype)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
    return nodes.Reduce([source, *([centre] if centre else [])], shape, source.dtype, kind, axes)


def total(source: Node, axes: Iterable[int], centre: Node | None = None, longest: int = LONGEST_SUM) -> Node:
    """Sums in stages, so that no stage has more than `longest` terms."""
    axes = sorted(axis % len(source.shape) for axis in axes)
    if most(math.prod(source.shape[axis] for axis in axes)) <= longest:
        return reduce("sum", source, axes, centre)
    *others, axis = (axis for axis in axes if source.shape[axis] != 1)
    if others:
        return total(total(source, [axis], centre, longest), others, None, longest)
    size, before, after = source.shape[axis], source.shape[:axis], source.shape[axis + 1 :]
    # An axis without a bound would call for many levels of stages, all of them empty in most calls. It gets two.
    stage, most_stages = (STAGE, longest) if is_fixed(size) else (longest, most(size))
    count, rest = divmod(size, stage)
    stages = reshape(sliced(source, axis, 0, count * stage), (*before, count, stage, *after))
    spread = centre and reshape(centre, (*centre.shape[:axis], 1, *centre.shape[axis:]))
    result = reshape(total(reduce("sum", stages, [axis + 1], spread), [axis], None, most_stages), (*before, 1, *after))
    if not rest:
        return result
    return apply("add", result, reduce("sum", sliced(source, axis, count * stage, rest), [axis], centre))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
