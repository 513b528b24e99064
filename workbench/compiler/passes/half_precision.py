"""Stores a GPU network's tensors in float16. TVM's ToMixedPrecision fails on `clip`, and so on ReLU6."""

from typing import Any

import numpy as np
import tvm
from tvm import relax

from workbench.compiler.ir import bindings_in, module_pass, op_name
from workbench.compiler.options import Options

# These sum so many values that float16 would lose them.
IN_FLOAT32 = ("mean", "sum", "variance", "softmax", "log_softmax", "layer_norm", "group_norm", "adaptive_avg_pool2d")
MASKING = ("add", "subtract", "multiply", "divide", "where", "reshape", "broadcast_to", "astype", "strided_slice")


def run(options: Options) -> list[Any]:
    """Inputs and outputs keep their types. Convolutions and matrix products sum in the precision's accumulator."""
    to_half = module_pass(lambda module: _ToHalf(module, options.precision.accumulator).run())
    return [to_half, relax.transform.FoldConstant()] if options.precision.is_half else []


def _scores(bindings: list[Any]) -> set[Any]:
    """Finds each softmax and the steps that mask its input. A masked score would overflow float16, and give NaN."""
    found, wanted = set(), set()
    for binding in reversed(bindings):
        name = op_name(binding.value).rpartition(".")[2]
        if name == "softmax" or (binding.var in wanted and name in MASKING):
            found.add(binding.var)
            wanted.update(binding.value.args)
    return found


class _ToHalf:
    def __init__(self, module: tvm.IRModule, accumulator: str) -> None:
        self._main, self._accumulator = module["main"], accumulator
        self._builder, self._values = relax.BlockBuilder(module), dict[Any, Any]()

    def run(self) -> tvm.IRModule:
        main, builder = self._main, self._builder
        with builder.function("main_in_half", list(main.params)):
            with builder.dataflow():
                self._values = {each: self._cast(each, "float32", "float16") for each in main.params}
                bindings = bindings_in(main.body)
                scores, self._wide = _scores(bindings), {each: each for each in main.params}
                for binding in bindings:
                    if binding.var in scores:
                        self._wide[binding.var] = builder.emit(self._in_float32(binding.value))
                        self._values[binding.var] = self._cast(self._wide[binding.var], "float32", "float16")
                    else:
                        self._values[binding.var] = self._rewritten(binding.value)
                result = builder.emit_output(self._cast(self._rewritten(main.body.body), "float16", "float32"))
            builder.emit_func_output(result)
        module = builder.get()
        module["main"] = module["main_in_half"].with_attr("global_symbol", "main")
        del module["main_in_half"]
        return module

    def _rewritten(self, value: Any) -> Any:
        match value:
            case tvm.ir.Var() if value in self._values:
                return self._values[value]
            case tvm.ir.GenericConst() if str(getattr(value.ty, "dtype", "")) == "float32":
                most = np.finfo("float16").max  # attention masks hold float32's extremes
                return relax.const(value.value.numpy().clip(-most, most).astype("float16"))
            case tvm.ir.Tuple():
                return relax.Tuple([self._rewritten(item) for item in value.fields])
            case tvm.ir.TupleGetItem():
                whole = self._rewritten(value.tuple_value)
                is_literal = isinstance(whole, tvm.ir.Tuple)
                return whole.fields[value.index] if is_literal else self._builder.emit(whole[value.index])
            case tvm.ir.Call():
                return self._cast(self._builder.emit(self._call(value)), "float32", "float16")
        return value

    def _in_float32(self, call: tvm.ir.Call) -> Any:
        def widened(value: Any) -> Any:
            if not isinstance(value, tvm.ir.Var):
                return value
            return self._wide[value] if value in self._wide else self._cast(self._values[value], "float16", "float32")

        return tvm.ir.Call(call.op, [widened(each) for each in call.args], call.attrs, call.ty_args)

    def _call(self, call: tvm.ir.Call) -> Any:
        name, arguments = call.op.name.rpartition(".")[2], [self._rewritten(each) for each in call.args]
        if name == "matmul" and str(call.ty.dtype) == "float32":
            return relax.op.matmul(*arguments, out_dtype=self._accumulator)
        if name == "conv2d":
            fields = ("strides", "padding", "dilation", "groups", "data_layout", "kernel_layout", "out_layout")
            settings = {field: getattr(call.attrs, field) for field in fields}
            return relax.op.nn.conv2d(*arguments, **settings, out_dtype=self._accumulator)
        if name in IN_FLOAT32 or name.startswith("call_"):
            arguments = [self._cast(each, "float16", "float32") for each in arguments]
        return tvm.ir.Call(call.op, arguments, call.attrs, call.ty_args)

    def _cast(self, value: Any, source: str, destination: str) -> Any:
        if isinstance(value, tvm.ir.Tuple):
            return relax.Tuple([self._cast(item, source, destination) for item in value.fields])
        is_source = isinstance(value.ty, relax.TensorType) and str(value.ty.dtype) == source
        return self._builder.emit(relax.op.astype(value, destination)) if is_source else value
