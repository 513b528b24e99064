"""How kernels load vectors: from inputs at any address, and from elements that lie a few apart."""

from typing import Any

import tvm
from tvm import tirx

from workbench.compiler.ir import constant_size, mapping, substituted
from workbench.runtime.targets import is_hexagon

STRIDES = -1, 2, 3, 4


@tirx.transform.prim_func_pass(opt_level=0, name="unalign")
def any_alignment(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    """numpy's arrays are seldom aligned, and a copy of a large one takes as long as a simple kernel."""

    def unaligned(buffer: Any) -> Any:
        place = {"strides": buffer.strides, "elem_offset": buffer.elem_offset, "scope": buffer.scope()}
        return tirx.decl_buffer(buffer.shape, buffer.dtype, buffer.name, data_alignment=buffer.dtype.itemsize, **place)

    if is_hexagon(function.attrs["target"]):  # there, an unaligned load costs more
        return function
    inputs = list(filter(tirx.is_buffer_var, function.params))[:-1]
    return substituted(function, {each: unaligned(each) for each in inputs})


def _shuffled(load: tvm.ir.TensorLoad, function: tirx.PrimFunc) -> Any:
    """LLVM would load each lane by itself. This loads all that lies between the first lane and the last."""
    ramp, *others = load.indices
    if others or not isinstance(ramp, tirx.Ramp) or (stride := constant_size(ramp.stride)) not in STRIDES:
        return load
    if (lanes := int(ramp.lanes)) < 4 or str(load.source.dtype) != "float32" or is_hexagon(function.attrs["target"]):
        return load
    wanted = [lane * stride for lane in range(lanes)]
    starts = [min(start, max(wanted) + 1 - lanes) for start in range(min(wanted), max(wanted) + 1, lanes)]
    held = [start + lane for start in starts for lane in range(lanes)]
    one = tirx.const(1, ramp.base.ty.dtype)
    vectors = [tirx.BufferLoad(load.source, [tirx.Ramp(ramp.base + start, one, lanes)]) for start in starts]
    return tirx.Shuffle(vectors, list(map(held.index, wanted)))


short_strides = mapping(tvm.ir.TensorLoad, _shuffled)
