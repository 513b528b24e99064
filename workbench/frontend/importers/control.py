"""Branches and loops whose conditions are known only at run time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import tvm
from tvm import relax

from workbench.common.errors import InputError
from workbench.frontend.importers.operands import require
from workbench.frontend.importers.sizes import is_static
from workbench.frontend.importers.tracer import DecidesShape, Traced, dtype_name, is_tracing, tracer

Tensors = Sequence[torch.Tensor]


def _take_fault(fault: torch.Tensor) -> None:
    """Take over the fault code with which a branch or a loop has ended."""
    active = tracer()
    if active.in_branch:
        active.fault = fault
        return
    for number, allowed in enumerate(active.refusals, start=1):
        active.watch((fault != number).to(torch.int8), allowed)
    active.refusals = []


def choose(condition: torch.Tensor, if_true: Callable[[], Tensors], if_false: Callable[[], Tensors]) -> Tensors:
    """Emit a branch. If only one side can be compiled, as for these shapes, a call that takes the other is refused."""
    if not isinstance(condition, Traced):
        return if_true() if condition else if_false()
    active, test = tracer(), condition.reshape(()).to(torch.bool)
    bodies, results, earlier, layer = [], [], len(active.refusals), active.layer
    for function in (if_true, if_false):
        try:
            with active.branch() as blocks:
                results.append(outputs := list(function()))
                bodies.append((blocks, [active.builder.emit(active.value(each)) for each in (*outputs, active.fault)]))
        except InputError as error:
            active.layer, active.refusals = layer, active.refusals[:earlier]
            cause = str(error).removeprefix("model: ")
            require(test if function is if_false else ~test, f"they take a branch that was left out, since {cause}")
            return if_true() if function is if_false else if_false()
    can_fail = len(active.refusals) > earlier
    branches = (relax.SeqExpr(blocks, relax.Tuple(values if can_fail else values[:-1])) for blocks, values in bodies)
    chosen = active.builder.emit(relax.If(active.value(test), *branches))
    if can_fail:
        _take_fault(active.emit(chosen[len(outputs)]))
    merged = []
    for number, (first, second) in enumerate(zip(*results, strict=True)):
        if (first.ndim, first.dtype) != (second.ndim, second.dtype):
            if condition.settings:
                raise DecidesShape(condition.settings)
            raise NotImplementedError("its branches give tensors of different ranks or types")
        sizes = [a if is_static([a, b]) and a == b else None for a, b in zip(first.shape, second.shape, strict=True)]
        merged.append(active.named(active.builder.emit(chosen[number]), sizes, dtype_name(first.dtype)))
    return merged


def repeat_while(test: Callable[..., torch.Tensor], step: Callable[..., Tensors], start: Tensors) -> Tensors:
    """Emit a loop as a function that calls itself. The carried tensors must keep their shapes."""
    if not is_tracing():
        while test(*start):
            start = step(*start)
        return start
    if not all(is_static(each.shape) for each in start):
        raise NotImplementedError("it carries a tensor whose shape depends on data")
    active, builder = tracer(), tracer().builder
    start = [*start, active.fault]  # a fault ends the loop, which might otherwise never end
    kinds = [relax.TensorType(list(each.shape), dtype_name(each.dtype)) for each in start]
    carried, result = [relax.Var("carried", kind) for kind in kinds], tvm.ir.TupleType(kinds)
    *state, fault = (Traced(variable, each.shape) for variable, each in zip(carried, start, strict=True))
    with active.branch() as head:
        active.fault = fault
        wants_more = test(*state).reshape(()).to(torch.bool)
        going = builder.emit(active.value(wants_more & (active.fault == 0)))
        ended = relax.Tuple([*carried[:-1], active.value(active.fault)])
        with active.branch() as body:
            after = [*step(*state), active.fault]
            values = [builder.emit(active.value(each)) for each in after]
    for old, new in zip(start, after, strict=True):
        if not is_static(new.shape) or (old.dtype, old.shape) != (new.dtype, new.shape):
            raise NotImplementedError("a tensor that it carries changes its shape or type")

    def function(parameters: list[Any], last: Any) -> relax.Function:
        again, answer = relax.Var("again", result), relax.Var("answer", result)
        onward = relax.SeqExpr([*body, relax.BindingBlock([relax.VarBinding(again, last)])], again)
        choice = relax.BindingBlock([relax.VarBinding(answer, relax.If(going, onward, ended))])
        return relax.Function(parameters, relax.SeqExpr([*head, choice], answer), result)

    outer = list(relax.analysis.free_vars(function(carried, relax.Tuple(values))))
    name = builder.add_func(relax.Function.create_empty([*carried, *outer], result), "loop")
    whole = builder.normalize(function([*carried, *outer], name(*values, *outer)))
    builder.update_func(name, relax.utils.copy_with_new_vars(whole))
    final = builder.emit(name(*(active.value(each) for each in start), *outer))
    _take_fault(active.emit(final[len(state)]))
    return [active.emit(final[number]) for number in range(len(state))]
