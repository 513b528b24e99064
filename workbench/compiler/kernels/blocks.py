"""Builds unscheduled TensorIR from stages. Unlike `te.compute`, a stage may store to any address."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx

from workbench.common.precisions import BFLOAT16
from workbench.compiler.ir import nodes_of, substituted, with_opaque_shapes
from workbench.compiler.kernels.access import Index
from workbench.compiler.symbolic import SIZE_OF_VARIABLE, as_tir, is_fixed, least
from workbench.runtime.ranges import SIZES

# On a function that loads and stores bfloat16, but does no arithmetic in it.
STORES_BFLOAT16 = "workbench.stores_bfloat16"


@dataclass(frozen=True)
class Operand:
    size: int
    dtype: str

    @property
    def bytes(self) -> int:
        return self.size * tvm.DataType(self.dtype).itemsize


@dataclass(frozen=True)
class Vectors:
    """An axis cut into whole vectors. The last overlaps its neighbour, so no kernel needs a scalar tail.

    An axis that varies may turn out shorter than one vector. Its lanes then each have a test, which the pass
    `short_vectors` takes out of the calls where they all pass.
    """

    size: int
    width: int

    @property
    def lanes(self) -> int:
        return min(self.size, self.width) if is_fixed(self.size) else self.width

    @property
    def count(self) -> int:
        return (self.size + self.lanes - 1) // self.lanes

    @property
    def axes(self) -> dict[str, int]:
        return {"vector": self.count, "lane": self.lanes}

    def element(self, vector: Index, lane: Index) -> Index:
        if not is_fixed(self.size) and self.size % self.lanes == 0:
            return vector * self.lanes + lane
        first = tirx.min(vector * self.lanes, as_tir(self.size - self.lanes))
        return (tirx.max(first, 0) if self.may_be_short else first) + lane

    @property
    def may_be_short(self) -> bool:
        return least(self.size) < self.lanes and self.size % self.lanes != 0

    def if_present(self, lane: Index, statement: Any) -> Any:
        return tirx.IfThenElse(lane < as_tir(self.size), statement, None) if self.may_be_short else statement

    def value_or(self, lane: Index, value: Any, absent: float) -> Any:
        if not self.may_be_short:
            return value
        return tirx.if_then_else(lane < as_tir(self.size), value, tirx.const(absent, str(value.ty.dtype)))


class Stages:
    """Collects the blocks of one workload. Each takes its axes as a mapping of names to extents."""

    def __init__(self, operands: Sequence[Any]) -> None:
        """Each operand is a flat `Operand`, or a buffer that is already declared."""
        names = [*(f"input{number}" for number in range(len(operands) - 1)), "output"]
        self.buffers = [
            tirx.decl_buffer((as_tir(operand.size),), operand.dtype, name) if isinstance(operand, Operand) else operand
            for operand, name in zip(operands, names, strict=True)
        ]
        self._temporaries: list[Any] = []
        self._nests: list[Any] = []

    def compute(self, name: str, axes: dict[str, int], value: Callable[..., Any], dtype: str = "float32") -> Any:
        buffer = self._temporary(name, axes, dtype)
        self._nests.append(block_in_loops(name, axes, {}, lambda *at: tirx.BufferStore(buffer, value(*at), list(at))))
        return buffer

    def reduce(
        self,
        name: str,
        axes: dict[str, int],
        over: dict[str, int],
        term: Callable[..., Any],
        combine: Callable[[Any, Any], Any] = tirx.Add,
        identity: float | Callable[..., Any] = 0.0,
        dtype: str = "float32",
    ) -> Any:
        buffer, rank = self._temporary(name, axes, dtype), len(axes)

        def update(*at: Index) -> Any:
            return tirx.BufferStore(buffer, combine(buffer[at[:rank]], term(*at)), list(at[:rank]))

        def initialise(*at: Index) -> Any:
            start = identity(*at[:rank]) if callable(identity) else tirx.const(identity, dtype)
            return tirx.BufferStore(buffer, start, list(at[:rank]))

        self._nests.append(block_in_loops(name, axes, over, update, initialise))
        return buffer

    def store(self, name: str, axes: dict[str, int], statement: Callable[..., Any]) -> None:
        self._nests.append(block_in_loops(name, axes, {}, statement))

    def function(self) -> tirx.PrimFunc:
        """Returns the workload. It takes the sizes that vary as numbers, between its inputs and its output."""
        body, (*inputs, output) = tirx.stmt_seq(*self._nests), self.buffers
        shapes = [each.shape for each in (*self.buffers, *self._temporaries)]
        sizes = [each for each in dict.fromkeys(nodes_of(tvm.ir.Var, [shapes, body])) if each in SIZE_OF_VARIABLE]
        function = _completed(tirx.PrimFunc([*inputs, *sizes, output], body), self._temporaries)
        if sizes:
            function = substituted(function, {each: tirx.Var(f"size{n}", "int32") for n, each in enumerate(sizes)})
            function = with_opaque_shapes(function).with_attr(SIZES, [repr(SIZE_OF_VARIABLE[each]) for each in sizes])
        if any(str(each.dtype) == BFLOAT16 for each in self.buffers):
            function = function.with_attr(STORES_BFLOAT16, 1)
        return function.with_attrs({"global_symbol": "main", "tirx.noalias": True})

    def _temporary(self, name: str, axes: dict[str, int], dtype: str) -> Any:
        self._temporaries.append(tirx.decl_buffer(tuple(map(as_tir, axes.values())), dtype, name))
        return self._temporaries[-1]


def block_in_loops(
    name: str,
    axes: dict[str, int],
    over: dict[str, int],
    body: Callable[..., Any],
    init: Callable[..., Any] | None = None,
) -> Any:
    """Returns a block under one loop for each axis. It sums over the axes in `over`, and TVM infers what it reads."""
    extents = axes | over
    loops = [tirx.Var(axis, "int32") for axis in extents]
    iterators = [
        tirx.IterVar((0, size), f"v_{axis}", tirx.IterVar.CommReduce if axis in over else tirx.IterVar.DataPar)
        for axis, size in extents.items()
    ]
    at = [iterator.var for iterator in iterators]
    infer_access = {"tirx.script_parsing_detect_access": tirx.IntImm("int32", 3)}
    block = s_tir.SBlock(iterators, [], [], name, body(*at), init(*at) if init else None, annotations=infer_access)
    nest = s_tir.SBlockRealize(loops, True, block)
    for loop, size in reversed(list(zip(loops, extents.values(), strict=True))):
        nest = tirx.For(loop, 0, size, tirx.ForKind.SERIAL, nest)
    return nest


def register_intrinsic(name: str, *forms: tuple[Sequence[Any], Callable[..., Any]]) -> None:
    """Registers a tensor intrinsic from its two forms: the loops that it stands for, and the code that replaces them.

    Each form is its buffers, and a function from those to a statement. The last buffer is written. If there are three,
    it is summed into, and so is also read.
    """
    functions = []
    for buffers, body in forms:
        *reads, written = (each[tuple(slice(0, size) for size in each.shape)] for each in buffers)
        root = s_tir.SBlock([], [written, *reads] if len(reads) == 2 else reads, [written], "root", body(*buffers))
        functions.append(_completed(tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root)), []))
    s_tir.TensorIntrin.register(name, *functions, override=True)


def _completed(function: tirx.PrimFunc, temporaries: Sequence[Any]) -> tirx.PrimFunc:
    return tvm.get_global_func("script.Complete")(function, temporaries, True).with_attr("s_tir", True)
