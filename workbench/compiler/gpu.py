"""The Relax passes for GPUs: TVM's own, up to the point where kernels are scheduled."""

import math
from typing import Any

import tvm
from tvm import relax, te, topi
from tvm.relax import transform

from workbench.compiler.half import to_half
from workbench.compiler.network import Network
from workbench.schedules.gpu import AdrenoKernel, GpuKernel
from workbench.schedules.texels import CONVOLUTION

TEXELS = {"relax.nn.conv2d": ["NCHW4c", "OIHW4o", "NCHW4c"]}
MAY_USE_TEXTURES = ["relax.nn.conv2d", "relax.nn.max_pool2d", "relax.nn.adaptive_avg_pool2d"]


def kernel_kind(target: tvm.target.Target) -> type[GpuKernel]:
    return AdrenoKernel if "adreno" in target.keys else GpuKernel


def passes(target: tvm.target.Target, storage: str, accumulator: str) -> list[Any]:
    steps = [transform.FoldConstant(), transform.CanonicalizeBindings(), transform.DeadCodeElimination()]
    if storage != "float32":
        steps += [to_half(accumulator), transform.FoldConstant()]
    steps += relax.backend.gpu_generic.pipeline.library_dispatch_passes(target)
    fuse = [transform.AnnotateTIROpPattern(), transform.FoldConstant(), transform.FuseOps(), transform.FuseTIR()]
    if "adreno" not in target.keys:
        return [*steps, transform.LegalizeOps(), *fuse, transform.DeadCodeElimination()]
    # Without textures the layout and schedules stay the same, so that only the memory differs.
    adreno, textures = relax.backend.adreno.transform, "texture" in target.keys
    steps += [transform.ConvertLayout(TEXELS), transform.Normalize(), transform.FoldConstant()]
    steps += [transform.LegalizeOps(skip_ops=MAY_USE_TEXTURES), transform.AnnotateTIROpPattern()]
    steps += [adreno.AnnotateCustomMemoryScope(target)] * textures
    steps += [transform.LegalizeOps(), transform.LegalizeOps({"relax.nn.conv2d": _texel_convolution}), *fuse]
    steps += [transform.DeadCodeElimination()]
    if textures:
        steps += [adreno.FoldVDeviceScopeChange(), transform.DeadCodeElimination()]
        steps += [transform.SpecializePrimFuncBasedOnCallSite()]
    return [*steps, transform.Normalize()]


def _texel_convolution(builder: relax.BlockBuilder, call: tvm.ir.Call) -> Any:
    """TVM's rule for this layout divides by zero on a depthwise convolution, and always sums in float32."""
    attrs = call.attrs
    shape, (top, left, bottom, right) = list(call.ty.shape.values), attrs.padding
    filters_per_group = int(shape[1]) * 4 // int(attrs.groups)

    def convolve(data: te.Tensor, filters: te.Tensor) -> te.Tensor:
        padded = topi.nn.pad(data, (0, 0, top, left, 0), (0, 0, bottom, right, 0), name="data_pad")
        taps = [te.reduce_axis((0, size), f"tap{number}") for number, size in enumerate(filters.shape[1:4])]

        def total(image: Any, chunk: Any, row: Any, column: Any, lane: Any) -> Any:
            y, x = (
                at * stride + tap * dilation
                for at, stride, tap, dilation in zip(
                    (row, column), attrs.strides, taps[1:], attrs.dilation, strict=True
                )
            )
            if filters_per_group == int(filters.shape[1]) == 1:
                pixel = padded[image, chunk, y, x, lane]
            else:
                group = (chunk * 4 + lane) // filters_per_group if attrs.groups > 1 else 0
                channel = group * filters.shape[1] + taps[0]
                pixel = padded[image, channel // 4, y, x, channel % 4]
            dtype = str(call.ty.dtype)
            return te.sum(pixel.astype(dtype) * filters[(chunk, *taps, lane)].astype(dtype), axis=taps)

        return te.compute(shape, total, name=CONVOLUTION)

    return builder.call_te(convolve, *call.args, ty_args=call.ty_args, primfunc_name_hint="conv2d")


def products(network: Network) -> list[tuple[int, str]]:
    """The FLOPs and layer of each convolution and matrix product, in order."""
    found, layer = [], ""
    for binding in reversed([binding for block in network.module["main"].body.blocks for binding in block.bindings]):
        layer = network.layers.get(binding.var.name, layer)  # importers name an operator's last binding
        name = getattr(getattr(binding.value, "op", None), "name", "")
        if name in ("relax.nn.conv2d", "relax.matmul"):
            weights, data = (_sizes(binding.value.args[number]) for number in (1, 0))
            depth = math.prod(weights[1:]) if name == "relax.nn.conv2d" else data[-1]
            found.append((2 * math.prod(_sizes(binding.var)) * depth, layer or binding.var.name))
    return found[::-1]


def _sizes(tensor: Any) -> list[int]:
    return [getattr(size, "value", 0) for size in getattr(tensor.ty.shape, "values", [0])]
