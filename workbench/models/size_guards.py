"""The conditions on its inputs' sizes under which an export computes what its model does."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves

from workbench.errors import InputError
from workbench.importers import pytorch
from workbench.models.importing import evaluating
from workbench.models.sources import TorchSource
from workbench.runtime.arrays import as_array, resized
from workbench.runtime.checking import Arrays, Outputs, differ
from workbench.runtime.inputs import varied_inputs
from workbench.runtime.ranges import Size

SIZE_IN_GUARD = re.compile(r"L((?:\[[^\]]*\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
MAX_AXES_AT_ONE = 3


def recorded_guards(program: torch.export.ExportedProgram) -> list[str]:
    """Those that PyTorch noted wherever tracing took one of two ways, in the form that `Ranges` takes."""
    names = [spec.arg.name for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    numbers = {_plain(name): n for n, name in enumerate(names)} | {f"flatargs{n}": n for n in range(len(names))}

    def in_our_words(found: re.Match[str]) -> str:
        if (number := numbers.get(_plain(found[1]))) is None:
            raise InputError(f"model: its export holds only if {found.string}, and that input is unknown; rename it")
        return f"shapes[{number}][{found[2]}]"

    guards = (SIZE_IN_GUARD.sub(in_our_words, each) for each in program._guards_code)
    return list(dict.fromkeys(each for each in guards if "L[" not in each))  # the rest concern strides or numbers


def _plain(path: str) -> str:
    """A guard calls an input `['pair'][0]`, and the graph calls it `pair_0`."""
    return re.sub(r"[\W_]", "", path).lower()


def guards_against_one(source: TorchSource, sizes: Sequence[Sequence[int | Size]]) -> list[str]:
    """PyTorch traces as if no size were 1, and notes no guard for that. So the graph is tried against the module."""
    axes = defaultdict(list)
    for number, shape in enumerate(sizes):
        for axis, size in enumerate(shape):
            if isinstance(size, Size) and size.low == size.step + size.offset:
                axes[size.name].append((number, axis, size.low))
    wrong: list[set[str]] = []
    for names in _subsets(list(axes)):
        shapes = [list(each.shape) for each in source.inputs]
        for number, axis, low in (each for name in names for each in axes[name]):
            shapes[number][axis] = low
        if not any(each <= names for each in wrong) and _parts_ways(source, tuple(map(resized, source.inputs, shapes))):
            wrong.append(names)
    return [" or ".join("shapes[{}][{}] != {}".format(*axes[name][0]) for name in sorted(each)) for each in wrong]


def _subsets(names: Sequence[str]) -> Iterator[set[str]]:
    for count in range(1, MAX_AXES_AT_ONE + 1):
        yield from map(set, itertools.combinations(names, count))


def _parts_ways(source: TorchSource, inputs: Arrays) -> bool:
    """In its outputs, the inputs that it writes into, or its state."""
    graph = source.decomposed
    updated, stored = graph.graph_signature.buffers_to_mutate.values(), graph.state_dict | graph.constants

    def in_module(arguments: list[Any]) -> list[Any]:
        outputs = [each for each in tree_leaves(source.module(*arguments)) if each is not None]
        written = [arguments[number] for number in pytorch.written_inputs(graph)]
        return [*outputs, *written, *(source.module.get_buffer(name).flatten() for name in updated)]

    def in_graph(arguments: list[Any]) -> list[Any]:
        return pytorch.run_graph(graph, arguments, {name: stored[name].flatten() for name in updated})

    def results(run: Callable[[list[Any]], list[Any]], case: Arrays) -> Outputs:
        with evaluating(source.module), torch.no_grad():
            try:
                return tuple(as_array(each).copy() for each in run(source.arguments(case)))
            except Exception:  # a model raises many kinds
                return ()

    _, drawn = itertools.islice(varied_inputs(inputs, pytorch.constant_inputs(graph)), 2)
    pairs = ((results(in_graph, case), results(in_module, case)) for case in (inputs, drawn))
    return any(differ(*pair) for pair in pairs if any(pair))
