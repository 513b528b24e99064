"""Traces a whole model into a network."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from tvm import relax

from workbench.common.errors import InputError, first_line
from workbench.compiler.network import Intermediate, Network
from workbench.frontend.importers import core, decompositions  # noqa: F401  # they register their rules
from workbench.frontend.importers.sizes import is_static
from workbench.frontend.importers.tracer import DecidesShape, Traced, Tracer, dtype_name, is_tracing, tracer
from workbench.runtime.arrays import shapes_of
from workbench.runtime.calling import WrittenInput
from workbench.runtime.inputs import may_be_setting
from workbench.runtime.ranges import Ranges

# Takes the inputs and the parameters, and returns the outputs.
Model = Callable[[list[torch.Tensor], dict[str, torch.Tensor], "Notes"], Sequence[torch.Tensor]]


class Notes:
    """The source's intermediate values in order, so that a wrong program can be compared with it layer by layer."""

    def __init__(self) -> None:
        self.values: dict[str, Intermediate] = {}

    def made(self, name: str, layer: str, value: Any) -> None:
        if isinstance(value, Traced) and not tracer().in_branch:
            self.values[name] = Intermediate(name, layer, value.value.name, len(self.values), dtype_name(value.dtype))

    def used(self, name: str) -> None:
        if name in self.values:
            self.values[name] = replace(self.values[name], last_use=len(self.values))

    def within(self, function: relax.Function) -> list[Intermediate]:
        """Return the values that the function still computes."""
        names = {binding.var.name for block in function.body.blocks for binding in block.bindings}
        is_kept = [each.variable in names for each in self.values.values()]
        counts = np.cumsum([0, *is_kept])
        kept = itertools.compress(self.values.values(), is_kept)
        return [replace(each, last_use=int(counts[each.last_use])) for each in kept]


@contextlib.contextmanager
def in_layer(layer: str, operator: str) -> Iterator[None]:
    """Names what is emitted meanwhile, and turns any failure into a refusal that names the layer."""
    if is_tracing():
        tracer().layer = layer
    try:
        yield
        if is_tracing():
            tracer().sizes.of_inputs.note_layer(layer)
    except (InputError, DecidesShape):
        raise
    except Exception as error:  # PyTorch and TVM raise many kinds
        cause = first_line(error)
        if isinstance(error, GuardOnDataDependentSymNode):
            if inputs := frozenset().union(*tracer().symbol_settings.values()):
                raise DecidesShape(inputs) from error
            cause = "it needs a size that depends on data"
        raise InputError(f"model: layer {layer} uses {operator}, which cannot be compiled: {cause}") from error


def trace(
    model: Model,
    inputs: Sequence[np.ndarray],
    params: Mapping[str, np.ndarray],
    fixed: frozenset[int] = frozenset(),
    state: Mapping[str, np.ndarray] | None = None,
    written: Sequence[int] = (),
    ranges: Ranges | None = None,
) -> Network:
    """Trace a model. The inputs numbered in `fixed`, and any that decide a shape, keep their example's values.

    The model finds `state` among its parameters. After the outputs it returns the new values of the inputs numbered
    in `written`, and then those of the state. `ranges` says which axes vary. The network's are narrower where a layer
    takes only some sizes.
    """
    state, example = state or {}, shapes_of(inputs)
    named = {f"input{number}": array for number, array in enumerate(inputs)} | {**params, **state}
    active, notes = Tracer(ranges or Ranges(inputs=list(map(list, example))), example), Notes()
    shapes = [*active.sizes.of_inputs.parameter_shapes(), *(list(x.shape) for x in (*params.values(), *state.values()))]
    with in_layer("(inputs)", "a type"):
        kinds = list(map(relax.TensorType, shapes, (dtype_name(x.dtype.name) for x in named.values())))
    variables = list(map(relax.Var, [name.replace(".", "_") for name in named], kinds))

    def tensor(number: int, array: np.ndarray) -> torch.Tensor:
        if not is_static(shapes[number]):
            return active.named(variables[number], shapes[number])
        if number in fixed or not array.size:
            return torch.tensor(array)
        traced = Traced(variables[number], array.shape)
        traced.settings = frozenset([number]) if number < len(inputs) and may_be_setting(array) else None
        return traced

    try:
        with active.branch(conditional=False) as blocks:
            active.sizes.of_inputs.bind(active.builder)
            tensors = list(itertools.starmap(tensor, enumerate(named.values())))
            weights = dict(zip([*params, *state], tensors[len(inputs) :], strict=True))
            with torch.no_grad(), active:
                outputs = model(tensors[: len(inputs)], weights, notes)
                with in_layer("(outputs)", "a type"):
                    count = len(outputs) - len(state)
                    returned = (*outputs[:count], *(indices for indices, _ in active.watched), *outputs[count:])
                    values = [active.builder.emit(active.value(each)) for each in returned]
    except DecidesShape as found:
        return trace(model, inputs, params, fixed | found.inputs, state, written, ranges)
    narrowed, sizes = active.sizes.of_inputs.found()
    if ranges and narrowed.symbols.keys() != ranges.symbols.keys():  # with those axes fixed, the rules do better
        network = trace(model, inputs, params, fixed, state, written, narrowed if narrowed.symbols else None)
        return replace(network, ranges=network.ranges or narrowed)
    main = relax.Function(variables, active.builder.normalize(relax.SeqExpr(blocks, relax.Tuple(values))))
    active.builder.add_func(main.with_attr("global_symbol", "main"), "main")
    module = relax.transform.DeadCodeElimination()(active.builder.get())
    kept = {number: np.array(inputs[number]) for number in sorted(fixed)}
    watched = [WrittenInput(input=number) for number in written] + [allowed for _, allowed in active.watched]
    network = Network(module, params, active.layers, kept, watched, dict(state), notes.within(module["main"]))
    return replace(network, ranges=narrowed, sizes=sizes) if ranges else network
