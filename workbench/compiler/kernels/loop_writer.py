"""Writes loops that are scheduled as they stand, for structures that TVM's primitives cannot reach."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from tvm import s_tir, tirx

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.blocks import Stages, Vectors
from workbench.compiler.kernels.kernel import ceil_div
from workbench.compiler.symbolic import as_tir, is_fixed, least

Combine = Callable[[Any, Any], Any]
Notes = Mapping[str, int | str] | None  # a loop's annotations, for later passes
INTO_L1, INTO_L2 = 3, 2


def prefetch(buffer: Any, address: Index, level: int) -> Any:
    """Returns a statement that fetches a line into a cache. It never faults, so any address is safe."""
    where, read, data = tirx.address_of(buffer[address]), 0, 1
    return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", where, read, level, data))


class LoopWriter(Stages):
    """Collects statements in the order of the calls. A `with` block is the body of a loop or a branch."""

    def __init__(self, operands: Sequence[Any]) -> None:
        super().__init__(operands)
        self._bodies: list[list[Any]] = [[]]  # of the open blocks, outermost first

    def function(self) -> tirx.PrimFunc:
        block = s_tir.SBlock([], [], [], "nest", tirx.stmt_seq(*self._bodies[0]))
        self._nests = [s_tir.SBlockRealize([], True, block)]
        return super().function()

    def emit(self, statement: Any) -> None:
        self._bodies[-1].append(statement)

    def allocate(self, name: str, shape: tuple[int, ...], dtype: str = "float32", scope: str = "local") -> Any:
        """Returns a buffer that lasts until the end of the current block."""
        buffer = tirx.decl_buffer(tuple(map(as_tir, shape)), dtype, name, scope=scope)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def assign(self, buffer: Any, at: Sequence[Index], value: Any) -> None:
        value = tirx.const(value, str(buffer.dtype)) if isinstance(value, int | float) else value
        self.emit(tirx.BufferStore(buffer, value, list(at)))

    def accumulate(self, buffer: Any, at: Sequence[Index], term: Any, combine: Combine = operator.add) -> None:
        self.assign(buffer, at, combine(buffer[tuple(at)], term))

    def fill(self, buffer: Any, axes: dict[str, int], value: float = 0) -> None:
        with self.register_tile(axes) as at:
            self.assign(buffer, at, value)

    def combine_lanes(self, buffer: Any, lanes: int, combine: Combine) -> None:
        """Reduces a buffer's first vector into its first element, by halving it again and again."""
        while lanes := lanes // 2:
            with self.lanes(lanes) as lane:
                self.accumulate(buffer, [lane], buffer[lanes + lane], combine)

    @contextmanager
    def loop(
        self, name: str, extent: Index, kind: tirx.ForKind = tirx.ForKind.SERIAL, notes: Notes = None
    ) -> Iterator[Index]:
        if isinstance(extent, int) and extent == 1:
            yield 0
            return
        index = tirx.Var(name, "int32")
        with self._block(lambda body: tirx.For(index, 0, as_tir(extent), kind, body, annotations=notes)):
            yield index

    @contextmanager
    def loops(self, extents: dict[str, int], kind: tirx.ForKind = tirx.ForKind.SERIAL) -> Iterator[tuple[Index, ...]]:
        """Loops over these axes, outermost first."""
        with ExitStack() as stack:
            yield tuple(stack.enter_context(self.loop(name, extent, kind)) for name, extent in extents.items())

    def jobs(self, name: str, extent: int, parallel: bool) -> AbstractContextManager[Index]:
        return self.loop(name, extent, tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL)

    def lanes(self, extent: int, notes: Notes = None) -> AbstractContextManager[Index]:
        return self.loop("lane", extent, tirx.ForKind.VECTORIZED, notes)

    @contextmanager
    def register_tile(self, extents: dict[str, int], notes: Notes = None) -> Iterator[tuple[Index, ...]]:
        """Unrolls these axes, and vectorises the last, which gets the notes."""
        *outer, (_, lanes) = extents.items()
        with self.loops(dict(outer), tirx.ForKind.UNROLLED) as at, self.lanes(lanes, notes) as lane:
            yield *at, lane

    @contextmanager
    def tiles(self, name: str, extent: int, size: int) -> Iterator[Index]:
        """Loops over the starts of tiles. Where the last tile has a neighbour, it overlaps that and needs no test."""
        with self.loop(name, ceil_div(extent, size)) as tile:
            overlaps = extent % size and (is_fixed(extent) or least(extent) >= size)
            yield tirx.min(tile * size, as_tir(extent - size)) if overlaps else tile * size

    @contextmanager
    def vectors(self, columns: Vectors) -> Iterator[Index]:
        """Loops over the elements of an axis, a vector at a time."""
        if is_fixed(columns.size):
            with self.tiles("vector", columns.size, columns.lanes) as left, self.lanes(columns.lanes) as lane:
                yield left + lane
            return
        with (
            self.loop("vector", columns.count) as vector,
            self.lanes(columns.lanes) as lane,
            self.if_present(columns, lane),
        ):
            yield columns.element(vector, lane)

    def if_present(self, columns: Vectors, lane: Index) -> AbstractContextManager[None]:
        return self._block(functools.partial(columns.if_present, lane)) if columns.may_be_short else nullcontext()

    def when(self, condition: Any) -> AbstractContextManager[None]:
        return self._block(lambda body: tirx.IfThenElse(condition, body, None))

    def otherwise(self) -> AbstractContextManager[None]:
        """Continues the `when` block just before it."""
        branch = self._bodies[-1].pop()
        return self._block(lambda body: tirx.IfThenElse(branch.condition, branch.then_case, body))

    @contextmanager
    def _block(self, around: Callable[[Any], Any]) -> Iterator[None]:
        self._bodies.append([])
        yield
        self.emit(around(tirx.stmt_seq(*self._bodies.pop())))
