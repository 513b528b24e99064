"""Branches, loops, sequences and optional values. A sequence is a Python list, so its length must be known."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench.frontend.importers import control
from workbench.frontend.importers.onnx.rules import number, numbers, rule
from workbench.frontend.importers.tracer import Traced

MAX_UNROLLED = 2048

rule("If")(lambda condition, then_branch, else_branch: tuple(control.choose(condition, then_branch, else_branch)))
rule("SequenceEmpty")(lambda dtype=1: [])
rule("SequenceConstruct")(lambda *items: list(items))
rule("SequenceLength")(lambda items: torch.tensor(len(items)))
rule("SequenceAt")(lambda items, position: items[number(position)])
rule("ConcatFromSequence")(lambda items, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(items, axis))
rule("Optional")(lambda value=None, type=None: (value,))
rule("OptionalHasElement")(lambda value=None: torch.tensor(value is not None))
rule("OptionalGetElement")(lambda value: value)


@rule("SequenceInsert")
def _insert(items: list[Tensor], item: Tensor, position: Any = None) -> list[Tensor]:
    place = len(items) if position is None else number(position)
    return [*items[:place], item, *items[place:]]


@rule("SequenceErase")
def _erase(items: list[Tensor], position: Any = -1) -> list[Tensor]:
    return [item for place, item in enumerate(items) if place != number(position) % len(items)]


@rule("SplitToSequence")
def _split(x: Tensor, split: Any = None, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(numbers(split) if split.ndim else number(split), axis))


@rule("Loop")
def _loop(*inputs: Any, body: Callable[..., list[Any]], outputs: int) -> tuple[Any, ...]:
    """Unroll the loop for as long as its condition is known. The remaining steps become a loop in the program."""
    limit, going, *state = (*inputs, None, None)[: max(len(inputs), 2)]
    has_condition, gathers, gathered = going is not None, outputs > len(state), list[list[Tensor]]()
    going = going if has_condition else torch.tensor(True)
    if gathers:  # the outputs' shapes follow from how often it runs
        limit, going = (torch.tensor(number(x)) if getattr(x, "settings", None) else x for x in (limit, going))
    for step in itertools.count():
        if not isinstance(limit, Traced) and limit is not None and step >= number(limit):
            break
        if isinstance(going, Traced) or isinstance(limit, Traced) or (step >= MAX_UNROLLED and not gathers):
            if gathers:
                raise NotImplementedError("it gathers outputs over a number of steps that depends on data")
            return _run_time_loop(body, step, limit, going, has_condition, state)
        if not going:
            break
        again, *results = body(torch.tensor(step), going, *state)
        going, state = again if has_condition else going, results[: len(state)]
        gathered.append(results[len(state) :])
    if gathers and not gathered:
        raise NotImplementedError("it gathers outputs and never runs")
    return (*state, *(torch.stack(each) for each in zip(*gathered, strict=True)))


def _run_time_loop(body: Any, first: int, limit: Any, going: Tensor, has_condition: bool, state: list[Any]) -> Any:
    def step(count: Tensor, going: Tensor, *state: Tensor) -> list[Tensor]:
        again, *results = body(count, going, *state)
        return [count + 1, again.view(()) if has_condition else going, *results]

    def test(count: Tensor, going: Tensor, *_: Tensor) -> Tensor:
        return going if limit is None else going & (count < limit.view(()))

    return tuple(control.repeat_while(test, step, [torch.tensor(first), going.view(()), *state])[2:])


@rule("Scan")
def _scan(
    *inputs: Any,
    body: Callable[..., list[Any]],
    num_scan_inputs: int,
    scan_input_axes: Any = (),
    scan_input_directions: Any = (),
    scan_output_axes: Any = (),
    scan_output_directions: Any = (),
    opset: int,
) -> tuple[Any, ...]:
    if opset < 9:
        raise NotImplementedError("its form before operator set 9 is not supported")
    state, gathered = list(inputs[:-num_scan_inputs]), []
    scanned: Any = itertools.zip_longest(inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions, fillvalue=0)
    for items in zip(*(x.unbind(axis)[:: -1 if backward else 1] for x, axis, backward in scanned), strict=True):
        results = body(*state, *items)
        state = results[: len(state)]
        gathered.append(results[len(state) :])
    sequences = zip(*gathered, strict=True)
    columns: Any = itertools.zip_longest(sequences, scan_output_axes, scan_output_directions, fillvalue=0)
    return (*state, *(torch.stack(items[:: -1 if backward else 1], axis) for items, axis, backward in columns))
