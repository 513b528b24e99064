"""Small helpers for reading and rewriting Relax and TensorIR."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.ir import is_prim_expr

from workbench.compiler.symbolic import from_tir
from workbench.runtime.ranges import size_arguments
from workbench.runtime.targets import is_gpu


def op_name(expression: Any) -> str:
    """Returns the operator's name for a call, such as `relax.add`, and an empty string for anything else."""
    return getattr(getattr(expression, "op", None), "name", "")


def bindings_in(*sequences: relax.SeqExpr) -> list[Any]:
    return [binding for sequence in sequences for block in sequence.blocks for binding in block.bindings]


def expressions_in(function: relax.Function) -> list[Any]:
    found: list[Any] = []
    relax.analysis.post_order_visit(function.body, found.append)
    return found


def nodes_of(kind: Any, within: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(within, (kind, found.append))
    return found


def constant_size(size: Any) -> int | None:
    return int(size) if isinstance(size, tirx.IntImm) else None


def sizes_of(kind: Any) -> list[Any] | None:
    """Returns the sizes of a tensor type, with None for each that varies, or None if it has no known shape."""
    sizes = getattr(getattr(kind, "shape", None), "values", None)
    return None if sizes is None else [constant_size(size) for size in sizes]


def size_variables(within: Any, names: Container[str]) -> dict[str, Any]:
    """Returns the variables of sizes that have one of these names."""
    return {each.name: each for each in nodes_of(tvm.ir.Var, within) if each.name in names and is_prim_expr(each)}


def takes_sizes(function: tirx.PrimFunc) -> bool:
    """Whether a kernel gets sizes in each call: as numbers, or in the shapes of its buffers."""
    return any(is_prim_expr(each) or None in map(constant_size, each.shape) for each in function.params)


def parameters_at(function: tirx.PrimFunc, numbers: Mapping[str, int]) -> list[Any]:
    """Returns a kernel's parameters in a call with these sizes: buffers of fixed shapes, and numbers."""
    if not numbers:
        return list(function.params)
    known = {**numbers, **size_arguments(function, numbers)}
    return [
        known[each.name]
        if is_prim_expr(each)
        else tirx.decl_buffer([from_tir(size, known) for size in each.shape], each.dtype, each.name, scope=each.scope())
        for each in function.params
    ]


def substituted(node: Any, values: dict[Any, Any]) -> Any:
    return tvm_ffi.structural_map(node, (tvm.ir.Var, lambda variable: values.get(variable, variable)))


def with_opaque_shapes(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Keeps TVM from drawing conclusions from its operands' sizes. From `8 * n - 48` it takes n to be at least 48."""

    def opaque(buffer: Any) -> Any:
        shape = [tirx.max(size, 0) if isinstance(size, tirx.Add | tirx.Sub) else size for size in buffer.shape]
        return tirx.decl_buffer(shape, buffer.dtype, buffer.name, elem_offset=buffer.elem_offset, scope=buffer.scope())

    buffers = (each for each in function.params if not is_prim_expr(each))
    sums = [each for each in buffers if any(isinstance(size, tirx.Add | tirx.Sub) for size in each.shape)]
    return substituted(function, {each: opaque(each) for each in sums}) if sums else function


def path_to(statement: Any, wanted: Callable[[Any], bool]) -> list[Any] | None:
    """Returns the statements from `statement` down to the first wanted one."""
    if wanted(statement):
        return [statement]
    if isinstance(statement, tirx.SeqStmt):
        children = list(statement.seq)
    else:
        children = [getattr(statement, name) for name in ("body", "then_case") if hasattr(statement, name)]
    paths = (path_to(child, wanted) for child in children)
    return next(([statement, *path] for path in paths if path), None)


def at_first_iteration(expression: Any, path: list[Any]) -> Any:
    return substituted(expression, {loop.loop_var: loop.min for loop in path if isinstance(loop, tirx.For)})


def with_body(loop: tirx.For, body: Any) -> tirx.For:
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, loop.thread_binding, loop.annotations)


def mapping(kind: type | tuple[type, ...], visit: Callable[[Any, tirx.PrimFunc], Any]) -> Any:
    """Makes a TVM pass that replaces each node of a kind, innermost first, with `visit(node, function)`."""

    @tirx.transform.prim_func_pass(opt_level=0)
    def run(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
        return function.with_body(tvm_ffi.structural_map(function.body, (kind, lambda node: visit(node, function))))

    return run


def module_pass(rewrite: Callable[[tvm.IRModule], tvm.IRModule]) -> Any:
    return tvm.transform.module_pass(lambda module, _: rewrite(module), opt_level=0)


def before_packing(module: tvm.IRModule, target: tvm.target.Target, pipeline: str) -> tvm.IRModule:
    """Lowers a module without the wrapper that unpacks and checks arguments, which would bury the loops."""
    wrapping = ["tirx.MakePackedAPI", "tirx.FP8StorageLegalize", "tirx.BF16StorageLegalize"]
    with tvm.transform.PassContext(disabled_pass=wrapping):
        return tirx.get_tir_pipeline(pipeline)[0](tirx.transform.BindTarget(target)(module))


def generic_pipeline(target: tvm.target.Target) -> Any:
    """Returns the Python module with TVM's default passes for a CPU or a GPU. TVM's look-up of single stages fails."""
    return (relax.backend.gpu_generic if is_gpu(target) else relax.backend.cpu_generic).pipeline
