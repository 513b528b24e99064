"""The kinds of node. Images are (batch, channel, height, width); how they lie in memory is decided later."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from workbench.compiler.kernels.cpu.transforms import Transform
from workbench.compiler.kernels.function import FunctionKernel

Shape = tuple[int, ...]
BYTES = ("uint8", "int8")


@dataclass(eq=False)
class Node:
    """A tensor, and how it is computed. Its sizes are numbers, or `Symbolic` where they follow from the inputs'."""

    inputs: list["Node"]
    shape: Shape
    dtype: str
    layers: tuple[str, ...] = field(default=(), kw_only=True)  # of the source model
    fusible: bool = field(default=False, kw_only=True)  # whether it may run inside the kernel that feeds it
    in_bfloat16: bool = field(default=False, kw_only=True)  # whether it is rounded to that when it is stored

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value(self) -> np.ndarray | None:
        """The data of a constant, and None for any other node."""
        return None

    @property
    def is_computed(self) -> bool:
        return not isinstance(self, Input | Constant)

    def equals(self, scalar: float) -> bool:
        return self.value is not None and bool(np.all(self.value == scalar))


class Input(Node):
    """A value that comes from outside the graph."""


@dataclass(eq=False)
class Constant(Node):
    data: np.ndarray

    @property
    def value(self) -> np.ndarray:
        return self.data


@dataclass(eq=False)
class QuantisedConstant(Constant):
    """Its data is whole steps, which are counted from the zero point, times a scale."""

    parts: Callable[[], tuple[np.ndarray, np.ndarray]]  # gives those two in its shape, which takes much memory


@dataclass(eq=False)
class Count(Node):
    """The whole numbers from `start` on. The start or the count varies between calls."""

    start: int
    step: int


@dataclass(eq=False)
class Elementwise(Node):
    """An element-wise operator. Its inputs broadcast as in numpy."""

    operator: str  # a key of `OPERATORS`


@dataclass(eq=False)
class Mean(Elementwise):
    """A sum, times the reciprocal of `count`."""

    count: np.ndarray


@dataclass(eq=False)
class Lookup(Elementwise):
    """The entry of `table` at each byte of its input, read as unsigned."""

    table: np.ndarray


class Reindexing(Node):
    """A node that only moves its input's elements. It needs no kernel where strides can express it."""


class Reshape(Reindexing):
    pass


class Broadcast(Reindexing):
    def equals(self, scalar: float) -> bool:
        return self.inputs[0].equals(scalar)


@dataclass(eq=False)
class Permute(Reindexing):
    axes: tuple[int, ...]


@dataclass(eq=False)
class Slice(Reindexing):
    axis: int
    start: int
    step: int


@dataclass(eq=False)
class Assemble(Node):
    """A concatenation or a padded tensor: each input fills the box that starts at its corner."""

    corners: list[Shape]
    in_place: bool = False  # whether the inputs' kernels may write straight into it


@dataclass(eq=False)
class Take(Node):
    """A gather from a table along `axis`. Its second input holds the indices, which are clamped to that axis."""

    axis: int
    wraps: bool  # whether a negative index first counts from the end


@dataclass(eq=False)
class Reduce(Node):
    """A sum, maximum or product that keeps its axes. With a second input, of the squared distances from that."""

    kind: Literal["sum", "max", "prod"]
    axes: list[int]
    is_product: bool = False  # whether its terms are those of a matrix product, which count as FLOPs


class MatMul(Node):
    """A matrix product over the last two axes. The other axes broadcast."""


class IntegerMatMul(Node):
    """A `MatMul` of 8-bit tensors, the second of them signed, with exact 32-bit sums."""


class Groups(NamedTuple):
    """Weights in 4 or 8 bits, with a scale for each group of their rows."""

    stored_as: str  # a key of `GROUPED_BITS`
    steps: np.ndarray  # signed, as [..., depth, column]
    scales: np.ndarray  # as [..., group, column]
    zeros: np.ndarray | None  # likewise, the step that stands for zero, where that is not 0

    def __str__(self) -> str:
        return self.stored_as


@dataclass(eq=False)
class GroupedMatMul(MatMul):
    """A product whose constant weights are stored as `groups`."""

    groups: Groups


@dataclass(eq=False)
class ExpertMatMul(Node):
    """A batch of products. Its inputs are the data, a constant stack of matrices, and each product's place in that."""

    groups: Groups | None


class StrassenMatMul(MatMul):
    """A product with a constant matrix, computed by Strassen's algorithm."""


@dataclass(frozen=True)
class WindowShape:
    """Each field is (down, across), or (deep, down, across) for a volume. `before` and `after` are the padding."""

    size: Shape
    stride: Shape
    dilation: Shape = (1, 1)
    before: Shape = (0, 0)
    after: Shape = (0, 0)


@dataclass(eq=False)
class Sliding(Node):
    window: WindowShape
    zero: int = field(default=0, kw_only=True)  # what stands for zero in an 8-bit image


@dataclass(eq=False)
class Conv(Sliding):
    """A convolution of an image with weights of (filter, channel, height, width). A volume also has a depth."""

    groups: int


@dataclass(eq=False)
class IntegerConv(Sliding):
    """A `Conv` of an 8-bit image and signed constant weights, with exact 32-bit sums. It pads with `zero`."""

    groups: int


class StrassenConv(Conv):
    """A 1x1 convolution with constant weights, computed by Strassen's algorithm."""


class DepthwiseConv(Sliding):
    """A convolution with one filter for each channel. It takes `zero` off an 8-bit image, as a sum pool does."""


@dataclass(eq=False)
class WinogradConv(Sliding):
    transforms: tuple[Transform, Transform]
    in_pairs: bool = False  # whether it rounds the transformed tiles to bfloat16, and multiplies pairs of them


class IntegerWinogradConv(WinogradConv):
    """An `IntegerConv` that is computed by Winograd's algorithm, with exactly the same result."""


@dataclass(eq=False)
class Pool(Sliding):
    kind: Literal["max_pool", "sum_pool"]


@dataclass(eq=False)
class KernelCall(Node):
    """A TensorIR function, for an operator without a rule. Only `Item` reads it."""

    kernel: FunctionKernel
    results: list[tuple[Shape, str]]


@dataclass(eq=False)
class Item(Node):
    index: int


def is_operator(node: Node, *operators: str) -> bool:
    return isinstance(node, Elementwise) and node.operator in operators


def describe_shapes(inputs: Sequence[Shape], output: Shape) -> str:
    *sources, result = (
        "x".join(str(getattr(size, "value", size)) for size in shape) or "scalar" for shape in (*inputs, output)
    )
    return f"{', '.join(sources)} -> {result}"
