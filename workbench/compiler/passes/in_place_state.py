"""Writes a few rows of a buffer that is state where it lies. A scatter would otherwise copy all of it at each call.

In place of that state, `main` then returns a journal of the old rows, by which a call that is refused is undone.
"""

import math
from typing import Any

import tvm
from tvm import relax

from workbench.compiler.ir import bindings_in, module_pass, op_name, sizes_of
from workbench.compiler.options import Options
from workbench.compiler.passes.legalising import SCATTER, scatter_loops
from workbench.compiler.plan import sequences_in


def run(options: Options) -> list[Any]:
    count = len(options.network.state)
    return [module_pass(lambda module: _in_place(module, count))] if count else []


def _in_place(module: tvm.IRModule, state_count: int) -> tvm.IRModule:
    if any(isinstance(each, relax.MatchCast) for each in bindings_in(*sequences_in(module))):
        return module  # sizes that depend on data can stop a call midway, and then no journal comes back
    builder, main = relax.BlockBuilder(module), module["main"]
    bindings = bindings_in(main.body)
    values = {binding.var: binding.value for binding in bindings}
    returned = list(_origin(main.body.body, values).fields)
    results = [_origin(each, values) for each in returned]
    states = list(main.params)[: int(main.attrs["num_input"])][-state_count:]
    places = {}
    for place, state in enumerate(states, start=-len(states)):
        result = results[place]
        is_scatter = op_name(result) == "relax.call_tir" and SCATTER in module[result.args[0]].attrs
        if is_scatter and _is_fixed(result) and _is_last_use(state, result, values, results, len(states)):
            places[result] = place
    builder._begin_binding_block()
    for binding in bindings:
        if (value := binding.value) in places:
            both = builder.emit(_updating(builder, value, str(module[value.args[0]].attrs[SCATTER])))
            returned[places[value]], value = builder.emit(both[1]), builder.normalize(both[0])
        builder.emit_normalized(relax.VarBinding(binding.var, value))
    body = builder.normalize(relax.SeqExpr([builder._end_block()], relax.Tuple(returned)))
    builder.update_func(
        module.get_global_var("main"), relax.Function(main.params, body, None, main.is_pure, main.attrs)
    )
    return builder.get()


def _is_fixed(scatter: Any) -> bool:
    return all(None not in (sizes_of(each.ty) or ()) for each in scatter.args[1].fields)


def _origin(value: Any, values: dict[Any, Any]) -> Any:
    """Follows variables and reshapes back to the parameter or the call that owns the memory."""
    while value in values or op_name(value) == "relax.reshape":
        value = values[value] if value in values else value.args[0]
    return value


def _is_last_use(state: Any, scatter: Any, values: dict[Any, Any], results: list[Any], count: int) -> bool:
    """Whether the scatter updates this state alone, and only earlier kernels read its old value."""
    data, *others = (_origin(each, values) for each in scatter.args[1].fields)
    returned = sum(each.same_as(scatter) for each in results[-count:])
    if not data.same_as(state) or returned > 1 or any(each.same_as(state) for each in (*others, *results)):
        return False
    is_before = True
    for value in values.values():
        reads = any(_origin(each, values).same_as(state) for each in relax.analysis.free_vars(value))
        is_view = _origin(value, values).same_as(state)
        if value.same_as(scatter):
            is_before = False
        elif reads and not is_view and not (is_before and op_name(value) == "relax.call_tir"):
            return False
    return True


def _updating(builder: relax.BlockBuilder, call: Any, reduction: str) -> Any:
    data, indices, updates = (
        tvm.tirx.decl_buffer(list(each.ty.shape.values), str(each.ty.dtype)) for each in call.args[1].fields
    )
    shape = [int(indices.shape[0]), 1 + math.prod(map(int, data.shape[1:]))]
    journal = tvm.tirx.decl_buffer(shape, "int64")
    loops = scatter_loops(None, indices, updates, data, reduction, journal)
    function = tvm.tirx.PrimFunc([indices, updates, data, journal], loops)
    name = builder.add_func(function.with_attrs({"tirx.noalias": True, "s_tir": True}), "update")
    first, *others = call.args[1].fields
    return relax.op.call_tir_inplace(name, [*others, first], [2, -1], [call.ty, relax.TensorType(shape, "int64")])
