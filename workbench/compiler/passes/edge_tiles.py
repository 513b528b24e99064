"""Tests once whether a register tile lies outside the output, in place of a test at every step of its sums."""

from typing import Any

import tvm_ffi
from tvm import tirx

from workbench.compiler.kernels.cpu.tiles import TILE
from workbench.compiler.passes.loops import at_first_iteration, mapping, path_to, with_body


def _guards(statement: Any, scope: str) -> bool:
    store = statement.then_case if isinstance(statement, tirx.IfThenElse) else None
    return isinstance(store, tirx.BufferStore) and store.buffer.scope() == scope


def _skip_empty_tiles(loop: tirx.For) -> tirx.For:
    body = tvm_ffi.structural_map(
        loop.body, (tirx.IfThenElse, lambda guard: guard.then_case if _guards(guard, "local") else guard)
    )
    if path := path_to(body, lambda statement: _guards(statement, "global")):
        body = tirx.IfThenElse(at_first_iteration(path[-1].condition, path), body, None)
    return with_body(loop, body)


run = mapping(tirx.For, lambda loop, _: _skip_empty_tiles(loop) if TILE in loop.annotations else loop)
