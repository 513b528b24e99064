"""Reads a Relax function into the graph. An operator without a rule becomes TVM's own TensorIR for it."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from workbench.common.errors import InputError, as_input_error
from workbench.compiler.graph import primitives
from workbench.compiler.graph.graph import label
from workbench.compiler.graph.nodes import Input, Item, KernelCall, Node, Shape
from workbench.compiler.graph.rules.registry import RULES, Call, Seen
from workbench.compiler.ir import bindings_in, op_name, size_variables, sizes_of, substituted, with_opaque_shapes
from workbench.compiler.kernels.cpu.fallback import Fallback
from workbench.compiler.passes import legalising
from workbench.compiler.symbolic import Varies, from_tir, is_fixed, least
from workbench.compiler.targets.resolving import resolve_target
from workbench.runtime.ranges import MAX_ELEMENTS, SIZES
from workbench.runtime.targets import is_gpu


class NotStatic(Exception):
    """An expression has control flow, an empty tensor, or a shape that depends on data."""


def bindings_of(sequence: relax.SeqExpr, layers: Mapping[str, str]) -> list[tuple[Any, str]]:
    """Pairs each binding with its layer. An unnamed binding belongs to the next one that has a name."""
    named, current = [], None
    for binding in reversed(bindings_in(sequence)):
        current = layers.get(binding.var.name, current)
        named.append((binding, current or binding.var.name))
    return named[::-1]


def nodes_in(value: Any) -> list[Node]:
    if isinstance(value, list):
        return [node for item in value for node in nodes_in(item)]
    if not isinstance(value, Node):
        raise NotStatic("it is something other than tensors")
    return [value]


class Reader:
    def __init__(
        self, module: tvm.IRModule, values: Mapping[Any, Any], target: tvm.target.Target, sizes: Mapping[str, Any]
    ) -> None:
        """`sizes` gives what the variables in shapes stand for, by their names."""
        self._target, self._sizes = target, sizes
        self._module, self._literals, self._seen = module, dict[Any, Node](), Seen()
        self.values = dict(values)  # of Relax's variables: nodes, or lists of them
        self.inputs: dict[Any, Node] = {}  # the variables that were read and never bound

    def bind(self, binding: Any, layer: str) -> bool:
        """Adds the binding to the graph if it is static, and returns whether it did."""
        if not isinstance(binding, relax.VarBinding):
            return False
        failure = f"model: TVM cannot generate code for layer {layer}"
        try:
            with as_input_error(failure, RuntimeError, ValueError, TypeError, AssertionError):
                nodes = nodes_in(value := self._evaluate(binding.value, layer))
        except (NotStatic, Varies):
            return False
        self.values[binding.var] = value
        for node in nodes:
            label(node, (layer,))
        return True

    def constants(self) -> dict[Any, Any]:
        pairs = self.values.items()
        return {name: value for name, value in pairs if all(node.value is not None for node in nodes_in(value))}

    def _tensor_type(self, kind: Any) -> tuple[Shape, str]:
        if not isinstance(kind, relax.TensorType) or sizes_of(kind) is None:
            raise NotStatic("a shape is only known at run time")
        shape = tuple(from_tir(size, self._sizes) for size in kind.shape.values)
        if least(math.prod(shape)) > MAX_ELEMENTS:
            raise InputError(f"a tensor of shape {shape} is past the limit of {MAX_ELEMENTS:,} elements")
        if not math.prod(shape):
            raise NotStatic("a tensor is empty")
        return shape, str(kind.dtype)

    def _result_types(self, kind: Any) -> list[tuple[Shape, str]]:
        return [self._tensor_type(each) for each in (kind.fields if isinstance(kind, tvm.ir.TupleType) else [kind])]

    def _evaluate(self, expression: Any, layer: str) -> Any:
        match expression:
            case tirx.FloatImm():
                return expression.value
            case _ if tvm.ir.is_prim_expr(expression):
                return from_tir(expression, self._sizes)
            case tvm.ir.Var():
                if expression not in self.values:
                    self.values[expression] = self.inputs[expression] = Input([], *self._tensor_type(expression.ty))
                return self.values[expression]
            case tvm.ir.GenericConst() if hasattr(expression.value, "numpy"):
                self._tensor_type(expression.ty)
                if expression not in self._literals:
                    self._literals[expression] = primitives.constant(expression.value.numpy())
                return self._literals[expression]
            case relax.ShapeExpr():
                return tuple(self._evaluate(size, layer) for size in expression.values)
            case tvm.ir.Tuple():
                return [self._evaluate(item, layer) for item in expression.fields]
            case tvm.ir.TupleGetItem():
                return self._evaluate(expression.tuple_value, layer)[expression.index]
            case tvm.ir.Call(op=tvm.ir.Op()):
                return self._call(expression, layer)
        raise NotStatic(f"it uses {type(expression).__name__}")

    def _call(self, call: tvm.ir.Call, layer: str) -> Any:
        name = call.op.name.removeprefix("relax.")
        if name == "call_tir" and len(call.args) == 2:
            return self._kernel(call, self._evaluate(call.args[1], layer))
        if name.startswith("call_"):
            raise NotStatic("it calls a function")
        results = self._result_types(call.ty)
        args = [self._evaluate(argument, layer) for argument in call.args]
        if name in RULES:
            with contextlib.suppress(Varies):  # the rule needs a fixed size
                if (value := RULES[name](Call(args, call.attrs, *results[0], self._seen, self._target))) is not None:
                    return value
        return self._legalised(call, layer)

    def _legalised(self, call: tvm.ir.Call, layer: str) -> Any:
        """Has TVM turn the call into TensorIR, in a function of its own, and reads that function."""
        variables = [each for each in relax.analysis.free_vars(tvm.ir.Tuple(call.args)) if each in self.values]
        symbols = size_variables([call.args, call.ty, *(each.ty for each in variables)], self._sizes)
        fresh = {variable: relax.Var(f"x{number}", variable.ty) for number, variable in enumerate(variables)}
        builder, arguments = relax.BlockBuilder(), [substituted(each, fresh) for each in call.args]
        with builder.function("main", [*symbols.values(), *fresh.values()]):
            builder.emit_func_output(tvm.ir.Call(call.op, arguments, call.attrs, call.ty_args))
        is_folded = all(node.value is not None for each in variables for node in nodes_in(self.values[each]))
        target = self._target if is_gpu(self._target) and (symbols or not is_folded) else resolve_target()
        with target:
            module = tvm.transform.Sequential(legalising.to_tensor_ir(target))(builder.get())
        function = module["main"]
        if any(op_name(binding.value) == call.op.name for binding in bindings_in(function.body)):
            raise NotStatic(f"TVM has no TensorIR for {call.op.name}")
        values = {new: self.values[old] for new, old in zip(function.params[len(symbols) :], variables, strict=True)}
        inner = Reader(module, values, target, self._sizes)
        if not all(inner.bind(binding, layer) for binding, _ in bindings_of(function.body, {})):
            raise NotStatic(f"TVM's form of {call.op.name} is not static")
        return inner._evaluate(function.body.body, layer)

    def _kernel(self, call: tvm.ir.Call, inputs: list[Any]) -> Any:
        name, results = call.args[0].name_hint, self._result_types(call.ty)
        function, arguments = with_opaque_shapes(self._module[name]), inputs
        if len(inputs := [each for each in arguments if isinstance(each, Node)]) < len(arguments):
            sizes = arguments[len(inputs) :]
            if any(isinstance(each, Node) or is_fixed(each) for each in sizes):
                raise NotStatic("a kernel takes a scalar argument")
            function = function.with_attr(SIZES, list(map(repr, sizes)))
        kernel = Fallback.of(name, function, [*((each.shape, each.dtype) for each in inputs), *results])
        if all(source.value is not None for source in inputs) and not kernel.varies and len(inputs) == len(arguments):
            nodes = [primitives.constant(array) for array in _run_now(kernel, inputs, results)]
        else:
            node = KernelCall(inputs, (), "", kernel, results)
            nodes = [Item([node], *result, index) for index, result in enumerate(results)]
        return nodes if isinstance(call.ty, tvm.ir.TupleType) else nodes[0]


def _run_now(kernel: Fallback, inputs: list[Node], results: list[tuple[Shape, str]]) -> list[np.ndarray]:
    outputs = [tvm.runtime.empty(*result) for result in results]
    arguments = [tvm.runtime.tensor(np.array(source.value, order="C")) for source in inputs]
    tirx.build(kernel.workload(), resolve_target(threads=1), kernel.pipeline)(*arguments, *outputs)
    return [output.numpy() for output in outputs]
