"""Lowers a CPU's scheduled kernels: TVM's `s_tir` pipeline in three parts, and the small passes between them.

Without its GPU passes and those that LLVM repeats, that pipeline builds far faster.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Op
from tvm.ir.transform import Sequential
from tvm.s_tir import transform as blocks
from tvm.tirx import transform as loops

from workbench.compiler.ir import at_first_iteration, mapping, module_pass, path_to, with_body
from workbench.compiler.kernels.cpu.tiles import TILE
from workbench.compiler.kernels.kernel import ceil_div
from workbench.compiler.passes import bfloat16_lowering, varying_loops
from workbench.runtime.targets import threads_of, triple_of

MAX_STACK_ELEMENTS = 16_384
Op.get("tirx.nearbyint").set_attr("TVectorizable", True)  # or a whole loop with it in would go lane by lane


_SIMPLIFY = blocks.StmtSimplify()
_FLATTENING = [
    blocks.CanonicalizeLoop(),
    blocks.LowerInitBlock(),
    blocks.PlanAndUpdateBufferAllocationLocation(),
    blocks.ConvertBlocksToOpaque(),
    varying_loops.compact_stages,
    blocks.LowerMatchBuffer(),
    _SIMPLIFY,
    blocks.LowerOpaqueBlock(),
    loops.FlattenBuffer(),
    bfloat16_lowering.widen_arithmetic,
    # LLVM's back end warns of this pragma.
    mapping(tirx.AttrStmt, lambda each, _: each.body if each.attr_key == "pragma_scope" else each),
]
flatten = Sequential(_FLATTENING)
vectorise = Sequential([loops.NarrowDataType(32), loops.VectorizeLoop(True)])
finish = Sequential(
    [
        loops.UnrollLoop(),
        loops.AnnotateEntryFunc(),
        loops.SplitHostDevice(),
        loops.MakePackedAPI(),
        loops.SkipAssert(),  # a program checks its inputs once; these checks would be most of a small kernel's code
        loops.BF16StorageLegalize(),
    ]
)


@module_pass
def flatten_then_simplify(module: tvm.IRModule) -> tvm.IRModule:
    """Simplified first, the indices of loops that were fused and split again would not add up to one flat index."""
    try:
        return Sequential([*(each for each in _FLATTENING if each is not _SIMPLIFY), _SIMPLIFY])(module)
    except tvm.error.InternalError:  # on a few indices that were not simplified, TVM divides by zero
        return flatten(module)


def _guards(statement: Any, scope: str) -> bool:
    store = statement.then_case if isinstance(statement, tirx.IfThenElse) else None
    return isinstance(store, tirx.BufferStore) and store.buffer.scope() == scope


def _skip_empty_tiles(loop: tirx.For) -> tirx.For:
    """Tests once whether a register tile lies outside the output, in place of a test at every step of its sums."""
    body = tvm_ffi.structural_map(
        loop.body, (tirx.IfThenElse, lambda guard: guard.then_case if _guards(guard, "local") else guard)
    )
    if path := path_to(body, lambda statement: _guards(statement, "global")):
        body = tirx.IfThenElse(at_first_iteration(path[-1].condition, path), body, None)
    return with_body(loop, body)


edge_tiles = mapping(tirx.For, lambda loop, _: _skip_empty_tiles(loop) if TILE in loop.annotations else loop)


def _on_stack(buffer: Any) -> tirx.AllocBuffer:
    """Allocates a buffer on the stack. With TVM's allocator, LLVM could not keep it in registers."""
    return tirx.AllocBuffer(buffer, annotations={"disable_lower_builtin": tirx.IntImm("bool", 1)})


def _placed(allocation: tirx.AllocBuffer, _: tirx.PrimFunc) -> tirx.AllocBuffer:
    (size,) = allocation.buffer.shape
    is_small = isinstance(size, tirx.IntImm) and int(size) <= MAX_STACK_ELEMENTS
    return _on_stack(allocation.buffer) if is_small else allocation


stack_all_buffers = mapping(tirx.AllocBuffer, _placed)
stack_buffers = mapping(tirx.AllocBuffer, lambda each, _: _placed(each, _) if each.buffer.scope() == "local" else each)


def _serial(loop: tirx.For, function: tirx.PrimFunc) -> tirx.For:
    if loop.kind != tirx.ForKind.PARALLEL or threads_of(function.attrs["target"]) > 1:
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body, None, loop.annotations)


serial_on_one_thread = mapping(tirx.For, _serial)


def _widened(index: Any) -> Any:
    if isinstance(index, tirx.Ramp):
        return tirx.Ramp(_widened(index.base), _widened(index.stride), index.lanes)
    if str(index.ty.dtype) != "int32":  # a gather's vector of addresses, or wide already
        return index
    if isinstance(index, tirx.Add | tirx.Sub | tirx.Mul):
        return type(index)(_widened(index.a), _widened(index.b))
    return tirx.IntImm("int64", index.value) if isinstance(index, tirx.IntImm) else tirx.Cast("int64", index)


@tirx.transform.prim_func_pass(opt_level=0, name="widen")  # by the name of its step, it would be dumped twice
def wide_addresses(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    """With 32-bit addresses, LLVM gives each row of a tile a register, in place of a constant offset."""
    if "64" not in triple_of(function.attrs["target"]).partition("-")[0]:
        return function
    visits = [
        (tvm.ir.TensorLoad, lambda load: tirx.BufferLoad(load.source, [*map(_widened, load.indices)])),
        (tirx.BufferStore, lambda store: tirx.BufferStore(store.buffer, store.value, [*map(_widened, store.indices)])),
    ]
    return function.with_body(tvm_ffi.structural_map(function.body, visits))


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
    """Has each thread start on its own share of a parallel loop, which stays in its cache, and then help the others.

    With TVM's fixed shares, a kernel waits for its slowest core: a busy one, a hyperthread or an efficiency core.
    """
    threads, dtype = int(function.attrs["target"].attrs.get("num-cores", 1)), str(loop.loop_var.ty.dtype)
    is_short = isinstance(loop.extent, tirx.IntImm) and int(loop.extent) <= threads
    if loop.kind != tirx.ForKind.PARALLEL or threads == 1 or is_short:
        return loop
    extent = loop.extent.astype("int32")
    grain = tirx.max(ceil_div(extent, threads * CHUNKS_PER_THREAD), 1)
    chunks = (extent + grain - 1) // grain
    counters = tirx.decl_buffer((threads * COUNTER_STRIDE,), "int32", "counters")
    cursor = tirx.decl_buffer((1,), "int32", "cursor")
    thread, turn, step = (tirx.Var(name, "int32") for name in ("thread", "turn", "step"))
    owner = (thread + turn) % threads
    counter = tirx.address_of(counters[owner * COUNTER_STRIDE])
    take = tirx.BufferStore(cursor, tirx.call_extern("int32", _TAKE, counter), [0])
    # The clamps change nothing, but tell TVM the index's range, so that it divides without sign tests.
    index = tirx.min(tirx.max(cursor[0] * grain + step, 0), extent - 1)
    body = tirx.SeqStmt([tirx.Bind(loop.loop_var, index if dtype == "int32" else tirx.Cast(dtype, index)), loop.body])
    chunk = tirx.For(step, 0, tirx.min(grain, extent - cursor[0] * grain), tirx.ForKind.SERIAL, body)
    drain = tirx.While(cursor[0] < (owner + 1) * chunks // threads, tirx.SeqStmt([chunk, take]))
    turns = tirx.For(turn, 0, threads, tirx.ForKind.SERIAL, tirx.SeqStmt([take, drain]))
    starts = [tirx.BufferStore(counters, n * chunks // threads, [n * COUNTER_STRIDE]) for n in range(threads)]
    launch = tirx.For(thread, 0, threads, tirx.ForKind.PARALLEL, tirx.SeqStmt([_on_stack(cursor), turns]))
    whole = tirx.SeqStmt([_on_stack(counters), *starts, launch])
    return tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(_TAKE_SOURCE), whole)


work_stealing = mapping(tirx.For, _with_stealing)
