"""An exported program whose inputs' sizes are symbols. It is kept as a file, and imported again for each size."""

import contextlib
import copy
import functools
import io
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind

from workbench.common.errors import InputError, first_line
from workbench.frontend.importers import pytorch
from workbench.frontend.models.files import read_pt2
from workbench.frontend.models.sources import TorchSource
from workbench.frontend.torch_internals import set_call_signature, tree_structure
from workbench.runtime.arrays import as_array
from workbench.runtime.checking import Arrays, Outputs
from workbench.runtime.ranges import Size

ORIGINS = ("stack_trace", "from_node", "source_fn_stack", "custom")


def input_sizes(program: torch.export.ExportedProgram) -> list[list[int | Size]] | None:
    """Return the sizes of each input's axes, or None if they are all fixed."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    shapes = [getattr(values.get(name), "shape", ()) for name in program.graph_signature.user_inputs]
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
    low = max(int(step * (limits.lower if limits.lower > 2 else 1) + offset), 1)
    high = int(step * limits.upper + offset) if isinstance(limits.upper, sympy.Integer) else None
    return Size(name=str(symbol), low=low, high=high, step=int(step), offset=int(offset))


def save_graph(source: TorchSource, path: Path) -> None:
    """Save the graph with plain tuples as inputs and outputs, so that reading it needs none of the model's classes."""
    program = copy.copy(source.decomposed)
    whole, *_ = program.module_call_graph
    count = len(program.graph_signature.user_outputs)
    takes, gives = tree_structure((tuple(range(len(source.inputs))), {})), tree_structure(tuple(range(count)))
    set_call_signature(program, replace(whole.signature, in_spec=takes, out_spec=gives, forward_arg_names=None))
    try:
        save_without_paths(program, path)
    except Exception as error:  # its serialiser raises many kinds
        raise InputError(
            f"model: PyTorch cannot save its graph, as varying shapes need: {first_line(error)}"
        ) from error


def save_without_paths(program: torch.export.ExportedProgram, path: Path) -> None:
    """Save the program without the source file and line that PyTorch stores with each node."""
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    notes = {node: node.meta for graph in graphs for node in graph.nodes}
    try:
        for node, meta in notes.items():
            node.meta = {key: value for key, value in meta.items() if key not in ORIGINS}
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            torch.export.save(program, path)
    finally:
        for node, meta in notes.items():
            node.meta = meta


class GraphSource(TorchSource):
    """A graph that `save_graph` wrote. Its reference is that graph, run by PyTorch."""

    def __init__(self, path: Path, inputs: Arrays) -> None:
        super().__init__(torch.nn.Module(), inputs, read_pt2(path))
        specs = [each for each in self.program.graph_signature.input_specs if each.kind == InputKind.USER_INPUT]
        for number in self._numbers:
            if (value := specs[number].arg.value) != inputs[number]:
                raise InputError(f"input {number} is fixed at its example's value, {value}; got {inputs[number]}")

    @functools.cached_property
    def decomposed(self) -> torch.export.ExportedProgram:
        return self.program

    def run(self, inputs: Arrays) -> Outputs:
        return self.run_with_rounding(inputs, None)

    def inputs_after(self, inputs: Arrays) -> Outputs:
        written = pytorch.written_inputs(self.program)
        with torch.no_grad():
            results = pytorch.run_graph(self.program, self.arguments(inputs), {})
        after = dict(zip(written, results[len(results) - len(written) :], strict=True))
        return tuple(as_array(after.get(number, each)) for number, each in enumerate(inputs))

    def second_call(self, inputs: Arrays) -> None:
        return None
