"""Finds reads outside a buffer in a user's function, even where their values are thrown away."""

import re
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from workbench.common.errors import CheckError, InputError, RunError
from workbench.lab.own_kernels.definition import calls_of
from workbench.lab.own_kernels.references import of_unscheduled
from workbench.runtime.checking import Outputs

FIRST_STATUS, MAX_BUFFERS = 100, 100  # a stray read ends the worker, with a status that names the buffer


def require_reads_in_bounds(name: str, function: tirx.PrimFunc, inputs: Outputs, seconds: float) -> None:
    """Add a bounds test to each read, and run the function on this CPU unless TVM can prove them all."""
    names: list[str] = []
    addresses = [call.args[0] for call in calls_of(function, "address_of")]  # as for a prefetch, which reads nothing

    def tested(load: tvm.ir.TensorLoad) -> Any:
        if any(map(load.same_as, addresses)) or any(each.ty.dtype.lanes > 1 for each in (load, *load.indices)):
            return load
        offset, size = tirx.const(0, "int64"), tirx.const(1, "int64")
        for index, length in zip(load.indices, load.source.shape, strict=True):
            offset, size = offset * length.astype("int64") + index.astype("int64"), size * length.astype("int64")
        names.extend({load.source.name} - set(names))
        status = FIRST_STATUS + min(names.index(load.source.name), MAX_BUFFERS)
        stop = tirx.call_extern("int32", "_exit", status).astype(load.ty.dtype)
        return tirx.if_then_else(tirx.all(offset >= 0, offset < size), load, stop)

    guarded = function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.TensorLoad, tested)))
    guarded = s_tir.transform.StmtSimplify()(tvm.IRModule({"main": guarded}))["main"]
    if len(calls_of(guarded, "call_extern")) <= len(calls_of(function, "call_extern")):
        return
    try:
        with of_unscheduled(guarded, inputs, seconds) as run:
            run(inputs)
    except (CheckError, InputError, RunError) as error:  # any other fault is for the check to find, on its own device
        status = re.search(r"status (1\d\d)", str(error))
        if status and int(status[1]) - FIRST_STATUS < len(names):
            raise CheckError(
                f"{name}: it reads outside {names[int(status[1]) - FIRST_STATUS]}. Put the read under `if_then_else`: "
                "`Select` and a product with zero still make it."
            ) from None
