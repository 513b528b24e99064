"""The Relax passes for Adreno. They lay images out in texels of four channels, and keep those in textures."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, topi
from tvm.relax import transform

from workbench.compiler.ir import expressions_in, module_pass, op_name
from workbench.compiler.kernels.texture.texels import CONVOLUTION, LANES
from workbench.compiler.options import Options

SETTINGS = ("strides", "padding", "dilation", "groups")
# What each does to a scale and a shift.
AFFINE: dict[str, Callable[[Any, Any, Any], tuple[Any, Any]]] = {
    "relax.add": lambda scale, shift, term: (scale, shift + term),
    "relax.subtract": lambda scale, shift, term: (scale, shift - term),
    "relax.multiply": lambda scale, shift, term: (scale * term, shift * term),
    "relax.divide": lambda scale, shift, term: (scale / term, shift / term),
}
TEXELS = {"relax.nn.conv2d": ["NCHW4c", "OIHW4o", "NCHW4c"]}
MAY_USE_TEXTURES = ["relax.nn.conv2d", "relax.nn.max_pool2d", "relax.nn.adaptive_avg_pool2d"]


def _rewriting(mutator: Any) -> Any:
    def rewrite(module: tvm.IRModule) -> tvm.IRModule:
        module = module.clone()
        module["main"] = mutator(module).visit_expr(module["main"])
        return module

    return module_pass(rewrite)


def _is_plain_convolution(call: Any) -> bool:
    if op_name(call) != "relax.nn.conv2d" or not isinstance(call.args[1], tvm.ir.GenericConst):
        return False
    return (call.attrs.data_layout, call.attrs.kernel_layout, call.attrs.out_layout) == ("NCHW", "OIHW", "NCHW")


def _convolution(like: tvm.ir.Call, image: Any, filters: np.ndarray) -> Any:
    return relax.op.nn.conv2d(image, relax.const(filters), **{name: getattr(like.attrs, name) for name in SETTINGS})


@relax.expr_functor.mutator
class _Folding(relax.PyExprMutator):
    """Arithmetic with a constant for each filter, as in batch normalisation, becomes the weights and one bias."""

    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module)
        holders = (getattr(each, "args", getattr(each, "fields", ())) for each in expressions_in(module["main"]))
        self._uses = Counter(each for parts in holders for each in parts if isinstance(each, tvm.ir.Var))
        self._values = relax.analysis.get_var2val(module["main"])

    def visit_call_(self, call: tvm.ir.Call) -> Any:
        if op_name(call) not in AFFINE or not (found := self._affine(call)):
            return self.visit_expr_post_order(call)
        convolution, scale, shift = found
        filters = convolution.args[1].value.numpy()
        scaled = (filters * scale.reshape(-1, 1, 1, 1)).astype(filters.dtype)
        result = self.builder_.emit(_convolution(convolution, self.visit_expr(convolution.args[0]), scaled))
        return result + relax.const(shift.astype(filters.dtype))

    def _affine(self, call: Any) -> tuple[tvm.ir.Call, np.ndarray, np.ndarray] | None:
        """A convolution, with the scale and shift that make this value of it."""
        if _is_plain_convolution(call):
            shape = (1, int(call.ty.shape[1]), 1, 1)
            return call, np.ones(shape), np.zeros(shape)
        if op_name(call) not in AFFINE or not isinstance(call.args[1], tvm.ir.GenericConst):
            return None
        if self._uses[call.args[0]] != 1 or not (found := self._affine(self._values.get(call.args[0]))):
            return None
        (convolution, scale, shift), term = found, call.args[1].value.numpy()
        if np.broadcast_shapes(term.shape, scale.shape) != scale.shape:
            return None
        with np.errstate(all="ignore"):
            scale, shift = AFFINE[op_name(call)](scale, shift, term)
        return (convolution, scale, shift) if np.isfinite([scale, shift]).all() else None


@relax.expr_functor.mutator
class _Filling(relax.PyExprMutator):
    """Channels are filled up to whole texels. A clip, which has no rule for layouts, becomes two operators."""

    def visit_call_(self, call: tvm.ir.Call) -> Any:
        call, emit = self.visit_expr_post_order(call), self.builder_.emit
        if op_name(call) == "relax.clip" and all(hasattr(limit, "value") for limit in call.args[1:]):
            low, high = (relax.const(limit.value, str(call.args[0].ty.dtype)) for limit in call.args[1:])
            return relax.op.minimum(emit(relax.op.maximum(call.args[0], low)), high)
        if not _is_plain_convolution(call) or call.attrs.groups > 1:
            return call
        image, filters = call.args[0], call.args[1].value.numpy()
        more_filters, more_channels = (-size % LANES for size in filters.shape[:2])
        if more_channels:
            image = emit(relax.op.nn.pad(image, [0, 0, 0, more_channels, 0, 0, 0, 0]))
        result = _convolution(call, image, np.pad(filters, [(0, more_filters), (0, more_channels), (0, 0), (0, 0)]))
        return relax.op.strided_slice(emit(result), [1], [0], [len(filters)]) if more_filters else result


def choose_scopes(options: Options) -> list[Any]:
    """Without textures the layout and schedules stay the same, so that only the memory differs."""
    has_textures = "texture" in options.target.keys
    return [relax.backend.adreno.transform.AnnotateCustomMemoryScope(options.target)] if has_textures else []


def apply_scopes(options: Options) -> list[Any]:
    fold = relax.backend.adreno.transform.FoldVDeviceScopeChange()
    steps = [fold, transform.DeadCodeElimination(), transform.SpecializePrimFuncBasedOnCallSite()]
    steps = steps if "texture" in options.target.keys else []
    return [transform.DeadCodeElimination(), *steps, transform.Normalize()]


def _texel_convolution(builder: relax.BlockBuilder, call: tvm.ir.Call) -> Any:
    """Legalises a convolution. TVM's rule divides by zero on a depthwise one, and always sums in float32."""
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


fold_weights = [_rewriting(_Folding), transform.DeadCodeElimination()]
fill_texels = [_rewriting(_Filling), transform.FoldConstant()]
_layout = [transform.ConvertLayout(TEXELS), transform.Normalize(), transform.FoldConstant()]
convert = [*_layout, transform.LegalizeOps(skip_ops=MAY_USE_TEXTURES), transform.AnnotateTIROpPattern()]
_legalise_ours = transform.LegalizeOps({"relax.nn.conv2d": _texel_convolution})
legalise = [transform.LegalizeOps(), _legalise_ours, transform.AnnotateTIROpPattern(), transform.FoldConstant()]
