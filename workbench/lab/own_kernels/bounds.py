"""Finds the reads that a user's function makes outside a buffer, even where their values are thrown away."""

import re
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from workbench.common.errors import CheckError, InputError, RunError
from workbench.compiler.kernels.function import nodes_of
from workbench.lab.own_kernels.references import of_unscheduled
from workbench.runtime.checking import Outputs

FIRST_STATUS, MAX_BUFFERS = 100, 100  # a stray read ends the worker, with a status that names the buffer


def require_reads_in_bounds(function: tirx.PrimFunc, inputs: Outputs, seconds: float) -> None:
    """Each read gets a test of its index. Only if TVM cannot prove them all is the function run, on this CPU."""
    names: list[str] = []
    addresses = [call.args[0] for call in _calls(function, "address_of")]  # as for a prefetch, which reads nothing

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

    module = tvm.IRModule(
        {"main": function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.TensorLoad, tested)))}
    )
    if len(_calls(left := s_tir.transform.StmtSimplify()(module)["main"], "call_extern")) <= len(
        _calls(function, "call_extern")
    ):
        return
    try:
        with of_unscheduled(left, inputs, seconds) as run:
            run(inputs)
    except (CheckError, InputError, RunError) as error:  # any other fault is for the check to find, on its own device
        if (found := re.search(r"status (1\d\d)", str(error))) and (number := int(found[1]) - FIRST_STATUS) < len(
            names
        ):
            raise CheckError(
                f"it reads outside {names[number]}. Put the read under `if_then_else`: "
                "`Select` and a product with zero still make it."
            ) from None


def _calls(function: tirx.PrimFunc, name: str) -> list[tvm.ir.Call]:
    return [each for each in nodes_of(tvm.ir.Call, function.body) if getattr(each.op, "name", "").endswith(name)]
