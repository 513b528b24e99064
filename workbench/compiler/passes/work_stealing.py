"""Work stealing for parallel loops.

TVM gives each thread an equal share, so a kernel takes as long as its slowest core: one that is shared with
another process, a sibling hyperthread, or an efficiency core. Here each thread starts on its own share, which
keeps its data in its own cache from layer to layer, and then helps with the others'.
"""

from typing import Any

import tvm
from tvm import tirx

from workbench.compiler.ir import mapping
from workbench.compiler.passes.cpu_lowering import on_stack

CHUNKS_PER_THREAD = 16
COUNTER_STRIDE = 32  # int32s: the counters must not share a cache line, nor a pair of them

# TensorIR has no atomics on CPUs.
_TAKE = "workbench_take"
_TAKE_SOURCE = f"""
define i32 @{_TAKE}(ptr %counter) {{
  %taken = atomicrmw add ptr %counter, i32 1 monotonic
  ret i32 %taken
}}
"""


def _with_stealing(loop: tirx.For, function: tirx.PrimFunc) -> Any:
    if loop.kind != tirx.ForKind.PARALLEL or not isinstance(loop.extent, tirx.IntImm):
        return loop
    if not 1 < (threads := int(function.attrs["target"].attrs.get("num-cores", 1))) < int(loop.extent):
        return loop
    extent, dtype = int(loop.extent), str(loop.loop_var.ty.dtype)
    grain = -(-extent // (threads * CHUNKS_PER_THREAD))
    chunks = -(-extent // grain)
    counters = tirx.decl_buffer((threads * COUNTER_STRIDE,), "int32", "counters")
    cursor = tirx.decl_buffer((1,), "int32", "cursor")
    thread, turn, step = (tirx.Var(name, "int32") for name in ("thread", "turn", "step"))
    owner = (thread + turn) % threads
    take = tirx.BufferStore(
        cursor, tirx.call_extern("int32", _TAKE, tirx.address_of(counters[owner * COUNTER_STRIDE])), [0]
    )
    # The clamps change nothing, but tell TVM the index's range, so that it divides without sign tests.
    index = tirx.min(tirx.max(cursor[0] * grain + step, 0), extent - 1)
    body = tirx.SeqStmt([tirx.Bind(loop.loop_var, index if dtype == "int32" else tirx.Cast(dtype, index)), loop.body])
    chunk = tirx.For(step, 0, tirx.min(grain, extent - cursor[0] * grain), tirx.ForKind.SERIAL, body)
    drain = tirx.While(cursor[0] < (owner + 1) * chunks // threads, tirx.SeqStmt([chunk, take]))
    work = tirx.SeqStmt(
        [on_stack(cursor), tirx.For(turn, 0, threads, tirx.ForKind.SERIAL, tirx.SeqStmt([take, drain]))]
    )
    starts = [
        tirx.BufferStore(counters, tirx.const(n * chunks // threads, "int32"), [n * COUNTER_STRIDE])
        for n in range(threads)
    ]
    launch = tirx.For(thread, 0, threads, tirx.ForKind.PARALLEL, work)
    return tirx.AttrStmt(
        0, "pragma_import_llvm", tvm.ir.StringImm(_TAKE_SOURCE), tirx.SeqStmt([on_stack(counters), *starts, launch])
    )


run = mapping(tirx.For, _with_stealing)
