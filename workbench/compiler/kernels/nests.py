"""Builds loop nests that are scheduled as they are written, for structures that TVM's primitives cannot reach."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.kernel import ceil_div

Body = Callable[..., Any]  # from indices to a statement, or a list of them


@dataclass(frozen=True)
class Computed:
    """Stands in for a buffer whose elements come from a function of their address."""

    element: Callable[[Index], Any]

    def __getitem__(self, address: Index) -> Any:
        return self.element(address)


def sequence(statements: Any) -> Any:
    return tirx.stmt_seq(*statements) if isinstance(statements, list) else statements


def loop(
    name: str, extent: Index, body: Body, kind: tirx.ForKind = tirx.ForKind.SERIAL, notes: dict[str, int] | None = None
) -> Any:
    if isinstance(extent, int) and extent == 1:
        return sequence(body(0))
    index = tirx.Var(name, "int32")
    return tirx.For(index, 0, extent, kind, sequence(body(index)), annotations=notes)


def loops(extents: dict[str, int], body: Body, *outer: Index) -> Any:
    """Plain loops over these axes, outermost first."""
    if not extents:
        return sequence(body(*outer))
    (name, extent), *inner = extents.items()
    return loop(name, extent, lambda index: loops(dict(inner), body, *outer, index))


def tiles(name: str, extent: int, size: int, body: Body) -> Any:
    """Loops over tiles, and gives `body` each one's start. The last overlaps its neighbour, so it needs no test."""
    if extent % size == 0:
        return loop(name, extent // size, lambda tile: body(tile * size))
    return loop(name, ceil_div(extent, size), lambda tile: body(tirx.min(tile * size, extent - size)))


def register_tile(extents: dict[str, int], body: Body, *outer: Index) -> Any:
    """Unrolls these axes, and vectorises the last."""
    (name, extent), *inner = extents.items()
    if not inner:
        return loop(name, extent, lambda index: body(*outer, index), tirx.ForKind.VECTORIZED)
    return loop(name, extent, lambda index: register_tile(dict(inner), body, *outer, index), tirx.ForKind.UNROLLED)


def with_buffer(name: str, shape: tuple[int, ...], scope: str, body: Body, dtype: str = "float32") -> Any:
    buffer = tirx.decl_buffer(shape, dtype, name, scope=scope)
    return tirx.SeqStmt([tirx.AllocBuffer(buffer), sequence(body(buffer))])


def when(condition: Any, then: Any, otherwise: Any = None) -> Any:
    return tirx.IfThenElse(condition, sequence(then), None if otherwise is None else sequence(otherwise))
