"""Rewrites a Relax module so that each stretch of operators whose shapes are known calls the planner's kernels.

Branches, loops and operators on shapes that depend on data stay as they are, between those stretches.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from workbench.compiler.graph import primitives
from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.nodes import BYTES, Node
from workbench.compiler.graph.reader import Reader, bindings_of, nodes_in
from workbench.compiler.ir import size_variables, substituted
from workbench.compiler.kernels.cpu.dots import GroupDot
from workbench.compiler.kernels.expressions import cast
from workbench.compiler.kernels.kernel import Kernel
from workbench.compiler.layout.steps import Step, Steps
from workbench.compiler.layout.views import Storage, View
from workbench.compiler.network import Network
from workbench.compiler.plan import Site
from workbench.compiler.symbolic import is_fixed
from workbench.runtime.ranges import SIZES, value_of


def _rebound(binding: Any, value: Any) -> Any:
    is_cast = isinstance(binding, relax.MatchCast)
    return relax.MatchCast(binding.var, value, binding.ty) if is_cast else relax.VarBinding(binding.var, value)


class Segments:
    def __init__(self, network: Network, plan: Callable[[Graph], Steps], target: tvm.target.Target) -> None:
        self._network, self._plan, self._target = network, plan, target
        self._module = relax.transform.ToNonDataflow()(network.module)
        self._builder = relax.BlockBuilder(self._module)
        self._functions: dict[Kernel, Any] = {}  # their names in the module
        self._callees: dict[Kernel, tirx.PrimFunc] = {}
        self._name_counts: Counter[str] = Counter()
        self._weight_variables: list[Any] = []
        self._in_main = False
        self._sizes: dict[str, Any] = {}  # the function's variables for the sizes that vary
        self.kernels: dict[str, Kernel] = {}
        self.weights: list[np.ndarray] = []
        self.sites: dict[str, Site] = {}  # by the name of the variable that takes the call's result

    def rewrite(self) -> tvm.IRModule:
        """Returns the new module, whose `main` takes the inputs and then the weights."""
        for name, function in self._module.functions_items():
            if isinstance(function, relax.Function):
                self._in_main = name.name_hint == "main"
                self._builder.update_func(name, self._function(function))
        return self._builder.get()

    def _function(self, function: relax.Function) -> relax.Function:
        values = self._network.params if self._in_main else {}
        constants = {each: self._parameter(each.name) for each in function.params if each.name in values}
        inputs = [each for each in function.params if each not in constants]
        self._sizes = size_variables(function, self._network.sizes)
        self._builder.begin_scope(inputs)
        body = self._sequence(function.body, constants, {})
        self._builder.end_scope()
        if not self._in_main:
            return relax.Function(inputs, body, function.ret_ty, function.is_pure, function.attrs)
        main = relax.Function([*inputs, *self._weight_variables], body, is_pure=function.is_pure)
        return main.with_attrs({"global_symbol": "main", "num_input": len(inputs)})

    def _parameter(self, name: str) -> Node:
        data, parts = self._network.params[name], self._network.quantised.get(name)
        return primitives.quantised(data, parts) if parts else primitives.constant(data)

    def _sequence(self, sequence: relax.SeqExpr, constants: dict[Any, Any], renamed: dict[Any, Any]) -> relax.SeqExpr:
        builder, bindings = self._builder, bindings_of(sequence, self._network.layers)
        reader, renamed = Reader(self._module, constants, self._target, self._network.sizes), dict(renamed)
        uses = [relax.analysis.free_vars(each) for each in (*(pair[0].value for pair in bindings), sequence.body)]
        last_use = {variable: number for number, variables in enumerate(uses) for variable in variables}

        def kept(expression: Any, number: int) -> Any:
            """Emits the kernels for what an expression reads, and returns the expression, which stays Relax."""
            if any(variable in reader.values and variable not in reader.inputs for variable in uses[number]):
                wanted = {each: value for each, value in reader.values.items() if last_use.get(each, -1) >= number}
                self._compute(reader, wanted, renamed)
            if isinstance(expression, relax.If):
                known = reader.constants()
                branches = (
                    self._sequence(each, known, renamed) for each in (expression.true_branch, expression.false_branch)
                )
                return relax.If(kept(expression.cond, number), *branches)
            for variable in relax.analysis.free_vars(expression):
                if variable not in renamed and variable in reader.constants():
                    renamed[variable] = self._nested(reader.values[variable], self._constant)
            return substituted(expression, renamed)

        builder._begin_binding_block()
        try:
            for number, (binding, layer) in enumerate(bindings):
                if not reader.bind(binding, layer):
                    builder.emit_normalized(_rebound(binding, builder.normalize(kept(binding.value, number))))
            result = builder.normalize(kept(sequence.body, len(bindings)))
        finally:
            block = builder._end_block()
        return builder.normalize(relax.SeqExpr([block], result))

    def _compute(self, reader: Reader, wanted: dict[Any, Any], renamed: dict[Any, Any]) -> None:
        """Emits the kernels for the values that are still needed, and starts the reader on a new stretch."""
        constants = reader.constants()
        wanted = {each: value for each, value in wanted.items() if each not in constants and each not in reader.inputs}
        outputs = [node for value in wanted.values() for node in nodes_in(value)]
        if outputs:
            steps = self._plan(Graph(list(reader.inputs.values()), outputs))
            results = iter(self._emit(steps, [renamed.get(each, each) for each in reader.inputs]))
            renamed |= {each: self._nested(value, lambda _: next(results)) for each, value in wanted.items()}
        reader.values, reader.inputs = constants, {}

    def _nested(self, value: Any, leaf: Callable[[Node], Any]) -> Any:
        if isinstance(value, list):
            return self._builder.emit(relax.Tuple([self._nested(item, leaf) for item in value]))
        return leaf(value)

    def _constant(self, node: Node) -> Any:
        return self._builder.emit(relax.op.reshape(self._weight(np.asarray(node.value)), node.shape))

    def _weight(self, data: np.ndarray) -> Any:
        if not self._in_main:
            return relax.const(np.ascontiguousarray(data).reshape(-1), data.dtype.name)
        self.weights.append(data)
        flat = relax.TensorType([data.size], data.dtype.name)
        self._weight_variables.append(relax.Var(f"weight{len(self.weights)}", flat))
        return self._weight_variables[-1]

    def _emit(self, steps: Steps, inputs: Sequence[Any]) -> list[Any]:
        builder = self._builder
        values: dict[Storage, Any] = {view.storage: value for view, value in zip(steps.inputs, inputs, strict=True)}

        def shaped(view: View) -> Any:
            if view.storage not in values:
                values[view.storage] = self._weight(np.asarray(view.storage.data))
            value, shape = values[view.storage], self._shape(view)
            same = tvm_ffi.structural_equal(value.ty.shape, shape)
            return value if same else builder.emit(relax.op.reshape(value, shape))

        @functools.cache
        def size(formula: str, dtype: str) -> Any:
            return builder.emit(cast(self._in_relax(formula), dtype))

        for step in steps.calls:
            function, arguments = self._function_of(step.kernel), [shaped(view) for view in step.inputs]
            callee = self._callees[step.kernel]
            sizes = zip(callee.attrs.get(SIZES, ()), callee.params[len(arguments) :], strict=False)
            arguments += [size(str(formula), str(each.ty.dtype)) for formula, each in sizes]
            types = [relax.TensorType(self._shape(view), view.storage.dtype) for view in step.outputs]
            if step.outputs[0].storage in values:  # another kernel has filled a part of it
                filled = shaped(step.outputs[0])
                call = relax.op.call_tir_inplace(function, [*arguments, filled], len(arguments), types[0])
            else:
                call = relax.call_tir(function, arguments, types if len(types) > 1 else types[0])
            result = builder.emit(call, f"step{len(self.sites)}")
            for number, view in enumerate(step.outputs):
                values[view.storage] = builder.emit(result[number]) if len(types) > 1 else result
            self.sites[result.name] = _site(function.name_hint, step)
        return [shaped(view) for view in steps.outputs]

    def _in_relax(self, formula: str) -> Any:
        return value_of(formula, self._sizes, tirx.min, tirx.max)

    def _shape(self, view: View) -> relax.ShapeExpr:
        return relax.ShapeExpr([size if is_fixed(size) else self._in_relax(repr(size)) for size in view.shape])

    def _function_of(self, kernel: Kernel) -> Any:
        if kernel not in self._functions:
            name = re.sub(r"{.*?}", "N", f"{kernel.family}_{kernel.signature}")
            self._name_counts[name] += 1
            name += f"_{self._name_counts[name]}" if self._name_counts[name] > 1 else ""
            self._callees[kernel] = function = kernel.workload().without_attr("global_symbol")
            self._functions[kernel] = self._builder.add_func(function, name)
            self.kernels[self._functions[kernel].name_hint] = kernel
        return self._functions[kernel]


def _site(kernel: str, step: Step) -> Site:
    weights = {at: view.storage.data for at, view in enumerate(step.inputs) if view.storage.data is not None}
    is_quantised = any(view.storage.dtype in BYTES for view in (*step.inputs, *step.outputs))
    is_quantised |= isinstance(getattr(step.kernel, "dot", None), GroupDot)
    return Site(kernel, step.layers, step.shapes, tuple(weights), weights if is_quantised else None)
