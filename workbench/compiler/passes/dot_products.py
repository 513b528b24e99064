"""Gives an integer product's innermost loop the instruction that its weights were packed for."""

from typing import Any

import tvm
from tvm import tirx

from workbench.compiler.ir import at_first_iteration, mapping, nodes_of
from workbench.compiler.kernels.cpu.dots import DOT, EMITTERS, SDOT, WORD


def _as_instruction(loop: tirx.For, function: tirx.PrimFunc) -> Any:
    emit, store = EMITTERS.get(str(function.attrs.get(DOT, ""))), loop.body
    if not emit or loop.kind != tirx.ForKind.VECTORIZED or not isinstance(store, tirx.BufferStore):
        return loop
    loads = nodes_of(tvm.ir.TensorLoad, store.value)
    weights = [each for each in loads if each.source.name == function.params[1].name]
    data = [each for each in loads if each.source.name not in (function.params[1].name, store.buffer.name)]
    is_word = sum(each.source.dtype.itemsize for each in data) == WORD
    if store.buffer.scope() != "local" or not is_word or not 1 < len(data) == len(weights):
        return loop

    def vector(load: Any, count: int, skipped: int = 0) -> Any:
        start = at_first_iteration(load.indices[0], [loop]) + skipped
        return tirx.BufferLoad(load.source, [tirx.Ramp(start, 1, count)])

    lanes, size = int(loop.extent), weights[0].source.dtype.itemsize
    sums = vector(tirx.BufferLoad(store.buffer, store.indices), lanes)
    words = tirx.Broadcast(tirx.reinterpret("int32", vector(first := _lowest(data), len(data))), lanes)
    if function.attrs[DOT] == SDOT.name and (step := _step_over_words(first, lanes, function)):
        # It multiplies by a lane of a register, so one load serves as many steps as there are lanes.
        start = tirx.BufferLoad(first.source, [at_first_iteration(first.indices[0], [step])])
        words = tirx.Shuffle([tirx.reinterpret(f"int32x{lanes}", vector(start, WORD * lanes))], [step.loop_var] * lanes)
    count = WORD * lanes // size
    vectors = [vector(_lowest(weights), count, part * count) for part in range(len(weights) * lanes // count)]
    return tirx.BufferStore(store.buffer, emit(sums, words, vectors), sums.indices)


def _step_over_words(load: Any, count: int, function: tirx.PrimFunc) -> tirx.For | None:
    """The unrolled loop, if there is one, that takes a load through this many adjacent words."""
    for loop in nodes_of(tirx.For, function.body):
        if loop.kind == tirx.ForKind.UNROLLED and int(loop.extent) == count:
            moved = load.indices[0] - at_first_iteration(load.indices[0], [loop])
            if tvm.sym.Analyzer().can_prove_equal(moved, loop.loop_var * WORD):
                return loop
    return None


def _lowest(loads: list[Any]) -> Any:
    """Returns the load with the lowest address, among loads whose addresses differ by constants."""
    simplify = tvm.sym.Analyzer().simplify
    return min(loads, key=lambda each: int(simplify(each.indices[0] - loads[0].indices[0])))


run = mapping(tirx.For, _as_instruction)
