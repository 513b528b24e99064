"""The check of a compiled program against its source."""

import bisect
import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tvm import relax

from workbench.common.precisions import PRECISIONS
from workbench.compiler.graph.nodes import BYTES
from workbench.compiler.network import Intermediate, Network
from workbench.errors import CheckError
from workbench.models.rounding import allowances
from workbench.models.sources import Source
from workbench.runtime.checking import Arrays, Outputs, is_blank, relative_error
from workbench.runtime.example import Example
from workbench.runtime.inputs import informative_case
from workbench.runtime.program import Program

Compile = Callable[[Network], Program]


def verify(program: Program, source: Source, dtype: str, make: Compile) -> None:
    """Checks the program on its example and a second input. CheckError names the first layer that differs."""
    assert program.example
    programs: dict[tuple[str, ...], Program] = {}

    def compile_part(network: Network) -> Program:
        if (outputs := output_names(network)) not in programs:
            programs[outputs] = make(network)
        return programs[outputs]

    program.example = _passed(program, source, program.example, dtype, compile_part, "On the example inputs")
    expected = program.example.expected
    if second := informative_case(source.run, source.inputs, expected, program.manifest.fixed):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of indices that the user never gave
            _passed(
                program, source, Example(*second, PRECISIONS[dtype].tolerance), dtype, compile_part, "On a second input"
            )
    if program.manifest.state and (wanted := source.second_call(source.inputs)):
        program.run(*source.inputs)
        actual = program.run(*source.inputs)
        program.reset()
        if fault := _fault(replace(program.example, expected=wanted), actual):
            raise CheckError(f"On a second call the program gives a {fault}.")
    if program.manifest.sites and is_blank(expected) and (second is None or is_blank(second[1])):
        warnings.warn("The model's output was all zero on every input tried, so the check proves little.", stacklevel=3)


def _passed(program: Program, source: Source, example: Example, dtype: str, compile_part: Compile, on: str) -> Example:
    """The example, with the allowances that the program needs on it."""
    actual = program.run_afresh(*example.inputs)
    if (types := [each.dtype.name for each in actual]) != (wanted := [each.dtype.name for each in example.expected]):
        raise CheckError(f"{on} the program gives a wrong output: types {types} where the reference has {wanted}.")
    if _fault(example, actual):
        stepped = _from_own_steps(source, example, compile_part, on)
        example = replace(example, allowances=allowances(source, example.inputs, dtype))
    if not (fault := _fault(example, actual)):
        return example
    for other in (stepped, source.second_opinion(example.inputs)):
        if other and not _fault(replace(example, expected=other), actual):
            return replace(example, expected=other)
    raise CheckError(f"{on} the program gives a {fault}.{_first_difference(source, example, actual, compile_part)}")


def _from_own_steps(source: Source, example: Example, compile_part: Compile, on: str) -> Outputs | None:
    """Holds each quantised tensor to one rounding step, with the reference going on from the program's earlier ones.

    A step that differs changes later ones, so the outputs alone need a far looser limit. Returns that reference's.
    """
    quantised = [each for each in source.network.intermediates if each.dtype in BYTES]
    if not quantised or source.kernels.kernels:
        return None
    found = compile_part(_beginning(source.network, quantised)).run_afresh(*example.inputs)
    if not (run := source.run_on_steps(example.inputs, {each.name: found[n] for n, each in enumerate(quantised)})):
        return None
    for value, steps in zip(quantised, found, strict=True):
        if (apart := np.abs(steps.astype(int) - run[1][value.name]).max()) > 1:
            raise CheckError(
                f"{on} the program gives a wrong output: layer {value.layer} is {apart} rounding steps off."
            )
    return run[0]


def _fault(example: Example, actual: Arrays) -> str:
    try:
        example.check(actual)
    except CheckError as error:
        return str(error)
    return ""


def _first_difference(source: Source, example: Example, actual: Arrays, compile_part: Compile) -> str:
    """Bisects over ever longer beginnings of the network. Each is compiled as the whole was, and so fused alike."""
    if layer := source.first_untraced_layer(example.inputs):
        return f" The first layer that differs is {layer}: it computes something else than what torch.export traced."
    values = source.network.intermediates
    reference = source.intermediates(example.inputs, [each.name for each in values]) if values else {}

    def differs(last: int, tolerance: float) -> bool:
        live = [each for number, each in enumerate(values[: last + 1]) if number == last or each.last_use > last]
        actual = compile_part(_beginning(source.network, live)).run_afresh(*example.inputs)
        return bool(_fault(Example(example.inputs, tuple(reference[each.name] for each in live), tolerance), actual))

    # A clear difference is sought first, so that an ill-conditioned layer is not blamed for a later fault.
    same_shapes = [each.shape for each in actual] == [each.shape for each in example.expected]
    clear = min(relative_error(actual, example.expected) if same_shapes else 1, 1) / 30
    for tolerance in dict.fromkeys([max(clear, example.tolerance), example.tolerance]):
        if values and differs(len(values) - 1, tolerance):
            first = bisect.bisect_left(range(len(values) - 1), True, key=lambda last: differs(last, tolerance))
            return f" The first layer that differs is {values[first].layer}."
    return ""


def output_names(network: Network) -> tuple[str, ...]:
    """They tell the beginnings of one network apart."""
    return tuple(each.name for each in relax.analysis.free_vars(network.module["main"].body.body))


def _beginning(network: Network, outputs: list[Intermediate]) -> Network:
    """The network, cut down to what these values need."""
    module = relax.transform.ToNonDataflow()(network.module)
    main = module["main"]
    bound = [*main.params, *(binding.var for block in main.body.blocks for binding in block.bindings)]
    state = list(main.params)[len(main.params) - len(network.state) :]
    variables = {each.name: each for each in bound}
    body = relax.SeqExpr(main.body.blocks, relax.Tuple([*(variables[each.variable] for each in outputs), *state]))
    whole = relax.Function(main.params, relax.BlockBuilder().normalize(body))
    module["main"] = whole.with_attr("global_symbol", "main")
    return replace(network, module=relax.transform.DeadCodeElimination()(module), watched=())
