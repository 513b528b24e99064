"""The memory that a program allocates as it runs: which results own theirs, and how it is kept from growing."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from workbench.compiler.ir import bindings_in, module_pass, op_name

ALLOCATING = "relax.builtin.alloc_tensor"
VIEWS = ("relax.reshape", "relax.memory.view", "relax.memory.ensure_zero_offset")


def _rounded_up(call: tvm.ir.Call) -> Any:
    if op_name(call) != "relax.memory.alloc_storage" or isinstance(size := call.args[0].values[0], tirx.IntImm):
        return call
    if len(call.args[0].values) > 1:  # a texture
        return call
    bits = 64 - tirx.clz(tirx.max(size, 2) - 1)
    return relax.op.memory.alloc_storage(relax.ShapeExpr([tirx.const(1, "int64") << bits]), *call.args[1:])


@module_pass
def reusable_blocks(module: tvm.IRModule) -> tvm.IRModule:
    """Rounds each block of varying size up to a power of two.

    The VM keeps every block that it has ever needed, and reuses one only for exactly the same size.
    """
    module = module.clone()
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            module[name] = tvm_ffi.structural_map(function, (tvm.ir.Call, _rounded_up))
    return relax.transform.Normalize()(module)


@module_pass
def shared_views(module: tvm.IRModule) -> tvm.IRModule:
    """Makes each view of a block once. The VM would make and free one for every call, which small kernels feel."""
    main, module = module["main"], module.clone()
    views, first = dict[Any, Any](), dict[Any, Any]()

    def shared(binding: Any) -> Any:
        if isinstance(call := binding.value, tvm.ir.Var):
            first[binding.var] = first.get(call, call)
        if op_name(call) not in ("relax.memory.alloc_tensor", "relax.reshape"):
            return binding
        key = tvm_ffi.StructuralKey([call.op, first.get(call.args[0], call.args[0]), *call.args[1:]])
        first[binding.var] = earlier = views.setdefault(key, binding.var)
        return binding if earlier.same_as(binding.var) else relax.VarBinding(binding.var, earlier)

    body = relax.SeqExpr([relax.BindingBlock(list(map(shared, bindings_in(main.body))))], main.body.body)
    module["main"] = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    return module


def noting_fresh_results(found: list[int]) -> Any:
    """Returns a pass that lists the results which are no input, weight or constant, nor a view of another result."""

    def note(module: tvm.IRModule) -> tvm.IRModule:
        body = module["main"].body
        values = {binding.var: binding.value for binding in bindings_in(body)}

        def origin(value: Any) -> Any:
            if isinstance(value, tvm.ir.Var):
                return origin(values[value]) if value in values else value
            if isinstance(value, relax.TupleGetItem) and isinstance(whole := origin(value.tuple_value), relax.Tuple):
                return origin(whole.fields[value.index])
            return origin(value.args[0]) if op_name(value) in VIEWS else value

        origins = list(map(origin, result.fields if isinstance(result := origin(body.body), relax.Tuple) else []))
        # Any other result, such as a branch's, could be a view of these.
        if all(op_name(each) == ALLOCATING or isinstance(each, tvm.ir.Var | tvm.ir.Constant) for each in origins):
            allocated = [(number, each) for number, each in enumerate(origins) if op_name(each) == ALLOCATING]
            found.extend(number for number, each in allocated if sum(map(each.same_as, origins)) == 1)
        return module

    return module_pass(note)
