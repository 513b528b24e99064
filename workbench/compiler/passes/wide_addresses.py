"""Adds up addresses in 64 bits. In 32, LLVM gives each row of a tile a register, in place of a constant offset."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from workbench.runtime.targets import triple_of


def _widened(index: Any) -> Any:
    if isinstance(index, tirx.Ramp):
        return tirx.Ramp(_widened(index.base), _widened(index.stride), index.lanes)
    if str(index.ty.dtype) != "int32":  # a gather's vector of addresses, or wide already
        return index
    if isinstance(index, tirx.Add | tirx.Sub | tirx.Mul):
        return type(index)(_widened(index.a), _widened(index.b))
    return tirx.IntImm("int64", index.value) if isinstance(index, tirx.IntImm) else tirx.Cast("int64", index)


def _load(load: tvm.ir.TensorLoad) -> Any:
    return tirx.BufferLoad(load.source, [*map(_widened, load.indices)])


def _store(store: tirx.BufferStore) -> tirx.BufferStore:
    return tirx.BufferStore(store.buffer, store.value, [*map(_widened, store.indices)])


@tirx.transform.prim_func_pass(opt_level=0)
def run(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    if "64" not in triple_of(function.attrs["target"]).partition("-")[0]:
        return function
    visits = [(tvm.ir.TensorLoad, _load), (tirx.BufferStore, _store)]
    return function.with_body(tvm_ffi.structural_map(function.body, visits))
