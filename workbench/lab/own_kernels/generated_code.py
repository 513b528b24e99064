"""Generates a scheduled function's assembly or device code, in a worker because LLVM can abort."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.tirx import compilation_pipeline

from workbench.common.errors import InputError
from workbench.common.workers.worker import WorkerError, call_in_worker
from workbench.compiler.kernels.assembly import readable
from workbench.compiler.kernels.gpu.opencl import lower
from workbench.lab.own_kernels.definition import count_operations, serial
from workbench.lab.own_kernels.running import BUILD_SECONDS
from workbench.runtime.library import generated_code
from workbench.runtime.targets import is_gpu, parse_target

if TYPE_CHECKING:  # the worker would wait for MetaSchedule's import
    from workbench.compiler.spaces.tasks import Task

MARK = "workbench-marked"


def generate(make: Callable[..., str], task: "Task", sch: s_tir.Schedule) -> str:
    """Call `source` or `marked_assembly` in a worker."""
    try:
        return call_in_worker(make, sch.mod, str(task.target), task.kernel.pipeline, timeout=BUILD_SECONDS)
    except WorkerError as error:
        raise InputError(f"TVM cannot build it: {error}") from None


def source(module: tvm.IRModule, target: str, pipeline: str) -> str:
    if (parsed := parse_target(target)).kind.name == "opencl":
        return lower(module["main"], parsed, pipeline).source
    code = generated_code([tvm.tirx.build(module, parsed, pipeline=pipeline)], parsed)
    return code if is_gpu(parsed) else readable(code)


def marked_assembly(module: tvm.IRModule, target: str, pipeline: str) -> str:
    """Return assembly for one thread, with a label `work_N:` in each loop that does N operations in a whole call.

    Each lowered store gets its loop's number as its source line, which LLVM carries into the assembly.
    """
    work = [0]  # the operations of each loop, by its number

    def numbered(loop: tirx.For, repeats: int) -> tirx.For:
        # The last tile of a loop may be shorter, and a loop that depends on data has no bound.
        most = tvm.sym.Analyzer().const_int_bound(loop.extent).max_value
        repeats *= most if 0 < most < 2**31 - 1 else 1
        work.append(0)
        line = len(work) - 1

        def visit(statement: Any) -> Any:
            if statement.span is not None and statement.span.source_name.name == MARK:
                return statement
            span = tvm.ir.Span(tvm.ir.SourceName(MARK), line, line, 0, 0)
            if isinstance(statement, tirx.For):
                return numbered(statement, repeats)
            work[line] += repeats * statement.value.ty.dtype.lanes * (1 + count_operations(statement))
            return tirx.BufferStore(statement.buffer, statement.value, statement.indices, span)

        body = tvm_ffi.structural_map(loop.body, ((tirx.For, tirx.BufferStore), visit), order="pre")
        span = tvm.ir.Span(tvm.ir.SourceName(MARK), 0, 0, 0, 0)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, None, loop.annotations, span=span)

    @tirx.transform.prim_func_pass(opt_level=0)
    def marking(function: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
        once = tirx.For(tirx.Var("once", "int32"), 0, 1, tirx.ForKind.SERIAL, function.body)
        return function.with_body(numbered(once, 1).body)

    passes, *finish = tirx.get_tir_pipeline(pipeline)
    compilation_pipeline.register_tir_pipeline(MARK, lambda: (tvm.transform.Sequential([passes, marking]), *finish))
    # A parallel loop's body becomes a function without line numbers.
    function = serial(module["main"], [tirx.ForKind.PARALLEL])
    assembly = tvm.tirx.build(function, parse_target(target), pipeline=MARK).inspect_source("asm")
    return readable(re.sub(r"\t\.loc\t\d+ (\d+).*", lambda at: f"work_{work[int(at[1])]}:", assembly))
