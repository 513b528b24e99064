"""Lays images out in texels of four channels, and keeps them in textures where the target has any."""

from typing import Any

import tvm
from tvm import relax, te, topi
from tvm.relax import transform

from workbench.compiler.kernels.texture.texels import CONVOLUTION
from workbench.compiler.options import Options

TEXELS = {"relax.nn.conv2d": ["NCHW4c", "OIHW4o", "NCHW4c"]}
MAY_USE_TEXTURES = ["relax.nn.conv2d", "relax.nn.max_pool2d", "relax.nn.adaptive_avg_pool2d"]


def convert(_: Options) -> list[Any]:
    layout = [transform.ConvertLayout(TEXELS), transform.Normalize(), transform.FoldConstant()]
    return [*layout, transform.LegalizeOps(skip_ops=MAY_USE_TEXTURES), transform.AnnotateTIROpPattern()]


def choose_scopes(options: Options) -> list[Any]:
    """Without textures the layout and schedules stay the same, so that only the memory differs."""
    has_textures = "texture" in options.target.keys
    return [relax.backend.adreno.transform.AnnotateCustomMemoryScope(options.target)] if has_textures else []


def legalise(_: Options) -> list[Any]:
    ours = transform.LegalizeOps({"relax.nn.conv2d": _texel_convolution})
    return [transform.LegalizeOps(), ours, transform.AnnotateTIROpPattern(), transform.FoldConstant()]


def apply_scopes(options: Options) -> list[Any]:
    fold = relax.backend.adreno.transform.FoldVDeviceScopeChange()
    steps = [fold, transform.DeadCodeElimination(), transform.SpecializePrimFuncBasedOnCallSite()]
    return [
        transform.DeadCodeElimination(),
        *(steps if "texture" in options.target.keys else []),
        transform.Normalize(),
    ]


def _texel_convolution(builder: relax.BlockBuilder, call: tvm.ir.Call) -> Any:
    """TVM's rule for this layout divides by zero on a depthwise convolution, and always sums in float32."""
    attrs = call.attrs
    shape, (top, left, bottom, right) = list(call.ty.shape.values), attrs.padding
    filters_per_group = int(shape[1]) * 4 // int(attrs.groups)

    def convolve(data: te.Tensor, filters: te.Tensor) -> te.Tensor:
        padded = topi.nn.pad(data, (0, 0, top, left, 0), (0, 0, bottom, right, 0), name="data_pad")
        taps = [te.reduce_axis((0, size), f"tap{number}") for number, size in enumerate(filters.shape[1:4])]

        def total(image: Any, chunk: Any, row: Any, column: Any, lane: Any) -> Any:
            y = row * attrs.strides[0] + taps[1] * attrs.dilation[0]
            x = column * attrs.strides[1] + taps[2] * attrs.dilation[1]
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
