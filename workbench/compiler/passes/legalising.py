"""TensorIR for the operators that have no rule: TVM's own, but for those where that is slow or inexact."""

import functools
import math
from typing import Any

import tvm
from tvm import relax, te, tirx, topi
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as script

from workbench.compiler.kernels.forms import REDUCERS
from workbench.compiler.options import Options
from workbench.runtime.targets import is_gpu

SCATTER = "workbench.scatter"  # on its function: how it combines the old and the new
SCANS = 4  # run side by side, which hides the latency of each step
COMBINE = {"update": lambda _, new: new, "add": tirx.Add, "mul": tirx.Mul, "min": tirx.Min, "max": tirx.Max}


def run(options: Options) -> list[Any]:
    return [relax.transform.DecomposeOpsForInference(), relax.backend.DispatchSampling(), *to_tensor_ir(options.target)]


def to_tensor_ir(target: tvm.target.Target) -> list[Any]:
    ours: dict[str, Any] = {f"relax.{name}": functools.partial(_running, name=name) for name in ("cumsum", "cumprod")}
    ours["relax.scatter_nd"] = _scatter
    legalise = relax.transform.LegalizeOps(ours, skip_ops=["relax.reshape"])  # the VM reshapes without a copy
    passes = [relax.backend.DispatchSortScan(), legalise]
    return passes if is_gpu(target) else [legalise, *passes]  # a GPU keeps TVM's scans


def _scatter(builder: relax.BlockBuilder, call: tvm.ir.Call) -> Any:
    """Legalises a scatter to plain loops, because TVM's own starts its threads once for each index."""
    reduction = str(call.attrs.reduction)

    def body(inputs: Any, outputs: Any) -> Any:
        return scatter_loops(*inputs, *outputs, reduction)  # type: ignore[call-arg]

    def scatter(data: te.Tensor, *others: te.Tensor) -> te.Tensor:
        return te.extern([data.shape], [data, *others], body, "scatter", dtype=str(data.dtype))

    return builder.call_te(scatter, *call.args, primfunc_attrs={SCATTER: reduction})


def scatter_loops(source: Any, rows: Any, new: Any, target: Any, reduction: str, journal: Any = None) -> Any:
    """Returns a scatter's loops, in place if there is no source. A journal gets each row's number and old bits."""
    depth, sizes, count = int(rows.shape[-1]), target.shape, math.prod(rows.shape[:-1])
    width = math.prod(sizes[depth:])
    count *= tirx.min(math.prod(sizes), 1)  # a size that depends on data may be zero
    with IRBuilder() as ir:
        indices, updates, result = map(script.buffer_proxy, (rows, new, target))
        with script.seq_scope():
            if source is not None:
                with script.serial(0, math.prod(sizes)) as at:
                    result[at] = script.buffer_proxy(source)[at]
            with script.serial(0, count) as number, script.serial(0, width) as column:
                row = 0
                for axis in range(depth):
                    index = tirx.Cast("int64", indices[number * depth + axis])
                    index = tirx.Select(index < 0, index + sizes[axis], index)
                    row = row * sizes[axis] + tirx.max(tirx.min(index, sizes[axis] - 1), 0)
                place = row * width + column
                if journal is not None:
                    bits = tirx.reinterpret(f"uint{tvm.DataType(target.dtype).bits}", result[place])
                    script.buffer_store(journal, row, [number, 0])
                    script.buffer_store(journal, tirx.Cast("int64", bits), [number, column + 1])
                result[place] = COMBINE[reduction](result[place], updates[number * width + column])
        return ir.get()


def _running(builder: relax.BlockBuilder, call: tvm.ir.Call, name: str) -> Any:
    """Legalises a cumulative sum or product, in float64 for floats as in PyTorch. TVM's writes past an empty tensor."""
    dtype, axis, (combine, identity) = str(call.ty.dtype), call.attrs.axis, REDUCERS[name.removeprefix("cum")]
    wide = "float64" if dtype.startswith("float") else dtype
    if axis is None or call.attrs.exclusive:
        return builder.call_te(getattr(topi, name), call.args[0], axis, dtype, call.attrs.exclusive)

    def body(inputs: Any, outputs: Any) -> Any:
        sizes = list(inputs[0].shape)
        length, inner = sizes[int(axis)], math.prod(sizes[int(axis) % len(sizes) + 1 :])
        lines = math.prod(sizes[: int(axis)]) * inner
        with IRBuilder() as ir:
            data, result = map(script.buffer_proxy, (*inputs, *outputs))
            with script.serial(0, (lines + SCANS - 1) // SCANS) as group:
                totals = script.buffer_proxy(script.decl_buffer([SCANS], wide, scope="local"))
                for way in range(SCANS):
                    totals[way] = tirx.const(identity if wide == "float64" else int(identity), wide)
                with script.serial(0, length) as step:
                    for way in range(SCANS):
                        line = tirx.min(group * SCANS + way, lines - 1)
                        at = (line // inner * length + step) * inner + line % inner
                        totals[way] = combine(totals[way], tirx.Cast(wide, data[at]))
                        result[at] = tirx.Cast(dtype, totals[way])
            return ir.get()

    def scan(data: te.Tensor) -> te.Tensor:
        return te.extern([data.shape], [data], body, name, dtype=dtype)

    return builder.call_te(scan, call.args[0], primfunc_name_hint=name)
