"""Tensors as strided views of flat storage, as in numpy. This is how one layout spreads through a graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from workbench.compiler.graph.nodes import Permute, Reshape, Shape
from workbench.compiler.graph.primitives import resized
from workbench.compiler.kernels.access import Dims, coalesce, regroup
from workbench.compiler.symbolic import is_fixed, magnitude


@dataclass(eq=False)
class Storage:
    size: int
    dtype: str
    data: np.ndarray | None = None  # the contents of a constant


@dataclass(frozen=True)
class View:
    storage: Storage
    shape: Shape
    strides: tuple[int, ...]
    start: int = 0

    @classmethod
    def allocate(cls, shape: Shape, dtype: str, order: Iterable[int] | None = None) -> "View":
        """Returns a view of new storage, with its axes laid out in `order`, outermost first."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(list(range(len(shape)) if order is None else order)):
            strides[axis], step = step, step * shape[axis]
        return cls(Storage(step, dtype), shape, tuple(strides))

    @classmethod
    def of_constant(cls, value: np.ndarray, order: Iterable[int] | None = None) -> "View":
        """Returns a view of an array. Without an `order`, a transposed array keeps its layout in memory."""
        order = sorted(range(value.ndim), key=lambda axis: -value.strides[axis]) if order is None else list(order)
        compact = without_repeats(value)
        view = cls.allocate(compact.shape, str(value.dtype), order)
        view.storage.data = compact.transpose(order)
        return view.broadcast(value.shape)

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost in memory. Axes without extent come first."""
        steps = [stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return sorted(range(len(steps)), key=lambda axis: (not steps[axis], magnitude(steps[axis])), reverse=True)

    @property
    def is_constant(self) -> bool:
        """Whether its contents are known when compiling. A part of a constant must also have a fixed size and place."""
        return self.storage.data is not None and is_fixed(*self.shape, self.start)

    @property
    def is_whole(self) -> bool:
        """Whether this is all of its storage, in row-major order."""
        return self.start == 0 and self.dims() == coalesce([(self.storage.size, 1)])

    def array(self) -> np.ndarray:
        """The contents of a view of a constant."""
        flat = self.storage.data = np.ascontiguousarray(self.storage.data).reshape(-1)
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat[self.start :], self.shape, strides)

    def dims(self, axes: Iterable[int] | None = None) -> Dims:
        axes = range(len(self.shape)) if axes is None else axes
        return coalesce((self.shape[axis], self.strides[axis]) for axis in axes)

    def permute(self, axes: Sequence[int]) -> "View":
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> "View":
        strides = [stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(*(0,) * (len(shape) - len(strides)), *strides))

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        stride = self.strides[axis]
        shape, strides = resized(self.shape, axis, count), resized(self.strides, axis, stride * step)
        return View(self.storage, shape, strides, self.start + start * stride)

    def region(self, corner: Shape, shape: Shape) -> "View":
        start = self.start + sum(at * stride for at, stride in zip(corner, self.strides, strict=True))
        return View(self.storage, shape, self.strides, start)

    def reshape(self, shape: Shape) -> "View | None":
        """Returns the same elements in a new shape, or None if that needs a copy."""
        groups = regroup(self.dims(), shape)
        if groups is None or any(len(group) > 1 for group in groups):
            return None
        return replace(self, shape=shape, strides=tuple(group[0][1] if group else 0 for group in groups))

    def moved(self, *moves: Permute | Reshape) -> "View | None":
        """Returns the view after these nodes, or None if one of them needs a copy."""
        view: View | None = self
        for node in moves:
            view = view and (view.permute(node.axes) if isinstance(node, Permute) else view.reshape(node.shape))
        return view


def channels_last_after(shape: Shape, moves: Sequence[Permute | Reshape]) -> View | None:
    """Returns a layout for a tensor of this shape, such that these nodes give an image whose channels are last."""
    if len(image := moves[-1].shape if moves else shape) < 3:
        return None
    view: View | None = View.allocate(image, "", last_channels(len(image)))
    for node in reversed(moves):
        if isinstance(node, Permute):
            view = view and view.permute(np.argsort(node.axes).tolist())
        else:
            view = view and view.reshape(node.inputs[0].shape)
    return view


def last_channels(rank: int) -> tuple[int, ...]:
    """Returns the order of an image's axes, or a volume's, in which the channels are innermost."""
    return 0, *range(2, rank), 1


def without_repeats(value: np.ndarray) -> np.ndarray:
    """The smallest array that broadcasts to `value`, as far as its strides or a single value show."""
    compact = np.asarray(value[tuple(slice(None) if stride else slice(1) for stride in value.strides)])
    first = compact.flat[0]
    ends_alike = compact.flat[-1] == first  # a quick test, which spares most arrays the full one
    uniform = ends_alike and np.all((compact == first) & (np.signbit(compact) == np.signbit(first)))
    return np.full((1,) * value.ndim, first) if uniform else compact
