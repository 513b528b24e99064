"""The input sizes at which an exported graph computes what its module does: their ranges, and guards on them."""

import contextlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind

from workbench.common.errors import InputError
from workbench.frontend.importers import pytorch
from workbench.frontend.models.arguments import call_flat
from workbench.frontend.models.snapshot import evaluating
from workbench.frontend.models.sources import Source, TorchSource
from workbench.frontend.torch_internals import guards_code
from workbench.runtime.arrays import as_array, resized
from workbench.runtime.checking import Arrays, Outputs, differ
from workbench.runtime.inputs import drawn_inputs
from workbench.runtime.ranges import AXIS, Ranges, Shapes, Size, holds

SIZE_IN_GUARD = re.compile(r"L((?:\[[^\]]*\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
PROBED_GROWTH = 3  # a size is tried at up to this many times the example's
MAX_UNIONS = 15  # all those of four axes
Sizes = Sequence[Sequence[int | Size]]


def input_sizes(program: torch.export.ExportedProgram) -> list[list[int | Size]] | None:
    """Return the sizes of each input's axes, or None if they are all fixed."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    shapes = [getattr(values.get(each.name), "shape", ()) for each in pytorch.flat_inputs(program)]
    sizes = [[_size(each, program.range_constraints) for each in shape] for shape in shapes]
    return sizes if any(isinstance(size, Size) for shape in sizes for size in shape) else None


def _size(size: Any, ranges: dict[Any, Any]) -> int | Size:
    if isinstance(size, int) or size.node.expr.is_Integer:
        return int(size)
    formula = size.node.expr
    (symbol, *others), name = formula.free_symbols, str(formula)
    step = formula.coeff(symbol)
    if others or not (step.is_Integer and (offset := formula - step * symbol).is_Integer):
        return Size(name=name, low=1, high=None)  # the graph's own assertions hold it to the others
    limits = ranges[symbol]
    # Export reasons as if every size were at least 2, and PyTorch then lets 1 through. So do we, unless guarded.
    low = int(step * (limits.lower if limits.lower != 2 else 1) + offset)
    low += -(min(low, 0) // step) * step
    high = int(step * limits.upper + offset) if isinstance(limits.upper, sympy.Integer) else None
    return Size(name=str(symbol), low=int(low), high=high, step=int(step), offset=int(offset))


def _recorded(program: torch.export.ExportedProgram) -> list[str]:
    """Return the guards that PyTorch recorded where the model branches on a size, in the form that `Ranges` takes."""
    names = [spec.arg.name for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    numbers = {_plain(each.name): number for number, each in enumerate(pytorch.flat_inputs(program))}
    numbers |= {f"flatargs{n}": numbers[_plain(name)] for n, name in enumerate(names) if _plain(name) in numbers}

    def as_axis(found: re.Match[str]) -> str:
        if (number := numbers.get(_plain(found[1]))) is None:
            raise InputError(f"model: its export holds only if {found.string}, and that input is unknown; rename it")
        return f"shapes[{number}][{found[2]}]"

    guards = (SIZE_IN_GUARD.sub(as_axis, each) for each in guards_code(program))
    return [each for each in guards if "L[" not in each]  # the rest concern strides or numbers


def _plain(path: str) -> str:
    """A guard calls an input `['pair'][0]`, and the graph calls it `pair_0`."""
    return re.sub(r"[\W_]", "", path).lower()


def guards_of(source: TorchSource, sizes: Sizes, has_module: bool) -> list[str]:
    """Collect the guards. PyTorch's are unreliable for sizes of 1, so those are tested, if there is a module."""
    guards = list(dict.fromkeys(_recorded(source.program) + _recorded(source.decomposed)))
    if not has_module:
        return guards
    guards = [each for each in guards if not _is_needless(each, source, sizes)]
    return guards + _guards_for_size_one(source, sizes, guards)


def _is_needless(guard: str, source: TorchSource, sizes: Sizes) -> bool:
    """Test a guard such as `size != 1`, which PyTorch often records only to work out strides."""
    if not guard.endswith(" != 1"):
        return False
    axes = [(sizes[int(n)][int(axis)], source.inputs[int(n)].shape[int(axis)]) for n, axis in AXIS.findall(guard)]
    names = {size.name for size, _ in axes if isinstance(size, Size)}
    for value in range(max((given for _, given in axes), default=0), 0, -1):
        if not holds(guard, shapes := _shapes(source, sizes, names, value)):
            return not _graph_differs(source, shapes)
    return False


def _guards_for_size_one(source: TorchSource, sizes: Sizes, guards: Sequence[str]) -> list[str]:
    """Find branches on a size of 1. PyTorch traces as if no size were 1, and records no guard for that."""
    is_one, by_example = dict[str, str](), defaultdict(set)
    for number, shape in enumerate(sizes):
        for axis, size in enumerate(shape):
            if isinstance(size, Size) and size.at(1) in size:
                is_one.setdefault(size.name, f"shapes[{number}][{axis}] == {size.at(1)}")
                by_example[source.inputs[number].shape[axis]].add(size.name)
    # Axes that are equal in the example, such as each input's batch, are the likeliest to be 1 together.
    singles = [frozenset([name]) for name in is_one]
    tried = dict.fromkeys([*singles, *_unions(singles), *_unions(list(by_example.values()))])
    wrong = [
        names for names in tried if any(_graph_differs(source, each) for each in _probes(source, sizes, names, guards))
    ]

    def all_one(names: Collection[str]) -> str:
        return "(" + " and ".join(is_one[name] for name in sorted(names)) + ")"

    return [
        " or ".join([f"not {all_one(names)}", *(all_one(more) for more in tried if more > names and more not in wrong)])
        for names in wrong
    ]


def _probes(source: TorchSource, sizes: Sizes, ones: Collection[str], guards: Sequence[str]) -> list[Shapes]:
    """List shapes at which the named symbols are 1. A branch may also test the others, so those shrink and grow."""

    def moved(size: int | Size, given: int, grows: bool) -> int:
        if not isinstance(size, Size) or size.name in ones:
            return given
        wanted = PROBED_GROWTH * (given - size.offset) if grows else 2 * size.step
        return int(min(max(wanted + size.offset, size.low), size.high or math.inf))

    first = _shapes(source, sizes, ones, 1)
    others = (
        tuple(tuple(moved(*axis, grows) for axis in zip(*pair, strict=True)) for pair in zip(sizes, first, strict=True))
        for grows in (False, True)
    )
    return list(dict.fromkeys([first, *(each for each in others if all(holds(guard, each) for guard in guards))]))


def _unions(groups: Sequence[Collection[str]]) -> Iterator[frozenset[str]]:
    choices = (each for count in range(len(groups)) for each in itertools.combinations(groups, count + 1))
    return (frozenset().union(*each) for each in itertools.islice(choices, MAX_UNIONS))


def _shapes(source: TorchSource, sizes: Sizes, names: Collection[str], value: int) -> Shapes:
    """Return the example's shapes, with this value for the named symbols."""

    def chosen(size: int | Size, given: int) -> int:
        return max(size.step * value + size.offset, 1) if isinstance(size, Size) and size.name in names else given

    return tuple(tuple(map(chosen, shape, each.shape)) for shape, each in zip(sizes, source.inputs, strict=True))


def with_empty_axes(source: Source, ranges: Ranges) -> Ranges:
    """Let an axis be empty only if the model then still gives something, as a decoder does with no past tokens.

    PyTorch's ranges start at 0 unless they are told otherwise, and an ONNX file has none.
    """
    example = {name: size.number(source.inputs[n].shape[axis]) for name, (n, axis, size) in ranges.symbols.items()}

    def gives_something(shapes: Shapes) -> bool:
        with contextlib.suppress(InputError):
            is_safe = all(source.may_be_empty(number) for number, shape in enumerate(shapes) if 0 in shape)
            if is_safe and any(each.size for each in source.run(tuple(map(resized, source.inputs, shapes)))):
                return not (isinstance(source, TorchSource) and _graph_differs(source, shapes))
        return False

    for name, (*_, size) in ranges.symbols.items():
        first = size.number(size.low)
        is_empty = example[name] != first and any(0 in shape for shape in ranges.shapes(example | {name: first}))
        if is_empty and not any(map(gives_something, ranges.moved(example, name, first))):
            ranges = ranges.within(name, first + 1, None if size.high is None else size.number(size.high))
    return ranges


def _graph_differs(source: TorchSource, shapes: Shapes) -> bool:
    """Whether the graph differs from the module at these shapes, in its outputs or its side effects."""
    graph = source.decomposed
    updated, stored = graph.graph_signature.buffers_to_mutate.values(), graph.state_dict | graph.constants

    def in_module(case: Arrays) -> Outputs:
        arguments = source.arguments(case)
        outputs = call_flat(source.module, source.signature, arguments)[0]
        written = [arguments[number] for number in pytorch.written_inputs(graph)]
        buffers = [source.module.get_buffer(name).flatten() for name in updated]
        return tuple(as_array(each).copy() for each in (*outputs, *written, *buffers))

    def in_graph(case: Arrays) -> Outputs:
        return source.run_by_node(case, params={name: stored[name].flatten() for name in updated})

    def results(run: Callable[[Arrays], Outputs], case: Arrays) -> Outputs:
        with evaluating(source.module), torch.no_grad(), contextlib.suppress(Exception):  # a model raises many kinds
            return run(case)
        return ()

    inputs = tuple(map(resized, source.inputs, shapes))
    drawn = drawn_inputs(inputs, pytorch.constant_inputs(graph))
    pairs = ((results(in_graph, case), results(in_module, case)) for case in (drawn, inputs))
    return next((differ(*pair) for pair in pairs if any(pair)), False)
