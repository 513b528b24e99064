"""Counts the bytes that a lowered GPU kernel moves, and its barriers, over all its work-items."""

import functools
import math
import operator
from collections import Counter
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from workbench.compiler.ir import op_name
from workbench.compiler.kernels.gpu.opencl import Lowered

# OpenCL's `local` memory is TVM's `shared` scope. TVM's `local` scope is registers, and is not counted.
MEMORIES = {"global": "global", "shared": "local"}
COLUMNS = [f"{memory}_{way}" for memory in ("global", "texture", "local") for way in ("read", "written")] + ["barriers"]
OPERATIONS: dict[str, Any] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Min": np.minimum, "Max": np.maximum},
    **{"FloorDiv": operator.floordiv, "FloorMod": operator.mod, "Div": operator.floordiv, "Mod": operator.mod},
    **{"LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge, "EQ": np.equal, "NE": np.not_equal},
    **{"And": np.logical_and, "Or": np.logical_or},
}


def count_traffic(lowered: Lowered) -> dict[str, int]:
    """Counts the accesses as they are written. A cache or the driver's optimiser may save some of them."""
    totals: Counter[str] = Counter()
    for launch in lowered.launches:
        _Walk(totals).statement(launch.kernel.body)
    return {name: totals[name] for name in COLUMNS}


def _bytes(value: Any) -> int:
    return tvm.DataType(str(value.ty.dtype)).itemsize


class _Walk:
    def __init__(self, totals: Counter[str]) -> None:
        self._totals = totals
        self._ranges: dict[Any, range] = {}  # of the loops and threads around the current point
        self._bound: dict[Any, Any] = {}
        self._conditions: list[tuple[Any, bool]] = []

    def statement(self, node: Any) -> None:
        match node:
            case tirx.SeqStmt():
                for child in node.seq:
                    self.statement(child)
            case tirx.For():
                self._inside(node.loop_var, range(int(node.min), int(node.min) + int(node.extent)), node.body)
            case tirx.AttrStmt(attr_key="thread_extent") if node.node.var not in self._ranges:
                self._inside(node.node.var, range(int(node.value)), node.body)
            case tirx.AttrStmt():
                self.statement(node.body)
            case tirx.IfThenElse():
                self._branches(node.condition, self.statement, node.then_case, node.else_case)
            case tirx.Bind():
                self._bound[node.var] = node.value
                self._expression(node.value)
            case tirx.BufferStore():
                self._add(MEMORIES.get(node.buffer.scope()), "written", _bytes(node.value))
                self._expression(node.value)
            case tirx.Evaluate():
                self._expression(node.value)

    def _expression(self, node: Any) -> None:
        name = op_name(node).rpartition(".")[2]
        if name == "if_then_else":
            return self._branches(node.args[0], self._expression, node.args[1], node.args[2])
        if isinstance(node, tvm.ir.TensorLoad):
            self._add(MEMORIES.get(node.source.scope()), "read", _bytes(node))
        elif name == "texture2d_load":  # a whole texel, even where one lane is wanted
            self._add("texture", "read", 4 * tvm.DataType(str(node.ty.dtype)).bits // 8)
        elif name == "texture2d_store":
            self._add("texture", "written", _bytes(node.args[-1]))
        elif name == "tvm_storage_sync":
            self._totals["barriers"] += self._executions()
        for field in ("a", "b", "value", "true_value", "false_value", "body", "args", "vectors"):
            children = getattr(node, field, None)
            for child in children if field in ("args", "vectors") and children else [children]:
                if isinstance(child, tvm.ir.Expr):
                    self._expression(child)

    def _inside(self, variable: Any, values: range, body: Any) -> None:
        self._ranges[variable] = values
        self.statement(body)
        del self._ranges[variable]

    def _branches(self, condition: Any, visit: Any, then: Any, otherwise: Any) -> None:
        for branch, holds in ((then, True), (otherwise, False)):
            if branch is not None:
                self._conditions.append((condition, holds))
                visit(branch)
                self._conditions.pop()

    def _add(self, memory: str | None, direction: str, size: int) -> None:
        if memory:
            self._totals[f"{memory}_{direction}"] += size * self._executions()

    def _executions(self) -> int:
        """Each loop is an axis of a grid, but only the axes that a condition uses take any memory."""
        grid = dict(zip(self._ranges, np.ix_(*map(np.array, self._ranges.values())), strict=True))
        tests = [self._value(condition, grid) == holds for condition, holds in self._conditions]
        passed = np.asarray(functools.reduce(np.logical_and, tests, True))
        return math.prod(map(len, self._ranges.values())) // passed.size * int(passed.sum())

    def _value(self, node: Any, grid: dict[Any, np.ndarray]) -> Any:
        match node:
            case tirx.IntImm():
                return int(node.value)
            case tvm.ir.Var():
                return grid[node] if node in grid else self._value(self._bound[node], grid)
            case tirx.Cast():
                return self._value(node.value, grid)
            case tirx.Not():
                return np.logical_not(self._value(node.a, grid))
            case tvm.ir.Call(op=tvm.ir.Op(name=name)) if name.endswith("likely"):
                return self._value(node.args[0], grid)
        return OPERATIONS[type(node).__name__](self._value(node.a, grid), self._value(node.b, grid))
