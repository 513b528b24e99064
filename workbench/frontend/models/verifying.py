"""The check of a compiled program against its source."""

import bisect
import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from tvm import relax

from workbench.common.errors import CheckError, InputError
from workbench.common.precisions import FLOAT32, PRECISIONS
from workbench.compiler.graph.nodes import BYTES
from workbench.compiler.network import Intermediate, Network
from workbench.frontend.models.checked_sizes import checked_shapes
from workbench.frontend.models.rounding import measure_allowances
from workbench.frontend.models.sources import Source
from workbench.runtime.arrays import resized, shapes_of
from workbench.runtime.checking import Allowance, Arrays, Outputs, is_blank, relative_error
from workbench.runtime.example import Example
from workbench.runtime.inputs import drawn_inputs, informative_case
from workbench.runtime.program import Program
from workbench.runtime.ranges import Shapes

if TYPE_CHECKING:  # it imports onnx, which is slow
    from workbench.frontend.models.onnx_source import OnnxSource

CompilePart = Callable[..., Program]  # builds the part of the network that gives the intermediates that it is passed
NEAR_TIE = 0.1  # of a quantisation step: how far from halfway a value may be, and still round the other way
INNER_TOLERANCE = 1e-3  # for the values inside a model, which get no allowance for rounding


class _Undecided(CheckError):
    """The program differs from the reference only in outputs that rounding alone could change entirely."""


def verify(program: Program, source: Source, dtype: str, make: Callable[[Network], Program]) -> None:
    """Check the program on its example, a second input and other sizes. CheckError names the first wrong layer."""

    dtype = source.checked_as(dtype)

    @functools.cache
    def compile_part(outputs: tuple[Intermediate, ...], and_outputs: bool = False) -> Program:
        return make(_prefix(source.network, outputs, and_outputs))

    def reference(inputs: Arrays) -> Outputs:
        """Run the program first, since it refuses bad indices, on which some references read outside memory."""
        if program.manifest.watched:
            program.run_afresh(*inputs)
        return source.run(inputs)

    first, passed, doubt = source.strict_example(dtype), [], None
    # The reference goes first. A program keeps its working memory after a call, and both may not fit at once.
    with source.running_often(keeps_state := bool(program.manifest.state)):
        second = informative_case(reference, first.inputs, first.expected, program.manifest.fixed)
    try:
        passed.append(_check_case(program, source, first, dtype, compile_part, "On the example inputs"))
    except _Undecided as error:
        doubt = error
    if second:
        with contextlib.suppress(_Undecided):
            other = replace(first, inputs=second[0], expected=second[1])
            passed.append(_check_case(program, source, other, dtype, compile_part, "On a second input"))
    is_zero = all(is_blank(each.expected) for each in passed)
    if doubt and is_zero:
        raise CheckError(str(doubt))
    program.example = example = passed[0]
    if program.manifest.state or program.manifest.written:
        _check_side_effects(program, source, example)
    if program.manifest.sites and is_zero and any(each.size for each in example.expected):
        _check_inside(source, passed[-1], compile_part)
    if sizes := checked_shapes(program.manifest, shapes_of(first.inputs)):
        with source.running_often(keeps_state):
            for shapes in sizes:
                _check_shapes(program, source, first, shapes, dtype, compile_part)


def _check_shapes(
    program: Program, source: Source, example: Example, shapes: Shapes, dtype: str, compile_part: CompilePart
) -> None:
    """Check on made-up inputs of these shapes. They only repeat the example if the model refuses random ones."""
    on = f"On inputs of the shapes {', '.join(str(list(each)) for each in shapes)}"
    repeated = tuple(map(resized, example.inputs, shapes))
    for inputs in (drawn_inputs(repeated, program.manifest.fixed), repeated):
        try:  # the program goes first, since it refuses bad indices, on which some references read outside memory
            actual = program.run_afresh(*inputs)
            case = replace(example, inputs=inputs, expected=source.run(inputs))
        except InputError:
            continue
        with contextlib.suppress(_Undecided):
            if case.fault(actual):
                _check_case(program, source, case, dtype, compile_part, on)
        return


def _check_side_effects(program: Program, source: Source, example: Example) -> None:
    """Check the state that a call leaves for the next, and what it writes into its inputs."""
    written, given = program.manifest.written, list(map(np.copy, example.inputs))
    after, wanted = source.side_effects(example.inputs)
    program.run(*given)
    second = program.run(*map(np.copy, example.inputs))
    program.reset()
    if program.manifest.state and wanted and (fault := replace(example, expected=wanted).fault(second)):
        raise CheckError(f"On a second call the program gives a {fault}.")
    inputs = Example(example.inputs, tuple(after[n] for n in written), max(example.tolerance, INNER_TOLERANCE))
    if fault := inputs.fault([given[n] for n in written]):
        raise CheckError(f"In the inputs that the model writes into, the program gives a {fault}.")


def _check_case(
    program: Program, source: Source, example: Example, dtype: str, compile_part: CompilePart, on: str
) -> Example:
    """Check the program on one case, and return that with the allowances that it needed. `on` starts a message."""
    actual = program.run_afresh(*example.inputs)
    if (types := [each.dtype.name for each in actual]) != (wanted := [each.dtype.name for each in example.expected]):
        raise CheckError(f"{on} the program gives a wrong output: types {types} where the reference has {wanted}.")
    if not example.fault(actual):
        return example
    stepped = _check_quantised_tensors(source, example, dtype, compile_part, on)
    allowed, undecided = measure_allowances(source.run_by_node, example.inputs, dtype)
    example = replace(example, allowances=allowed)
    if not (fault := example.fault(actual)):
        return example
    if stepped and not stepped.fault(actual):
        wide = replace(stepped, allowances=allowed)  # a race holds other runtimes to these too
        return stepped if wide.fault(actual) else wide
    if (other := source.second_opinion(example.inputs)) and not replace(example, expected=other).fault(actual):
        return replace(example, expected=other)
    lenient = tuple(Allowance(np.inf, np.inf) if n in undecided else each for n, each in enumerate(allowed))
    if undecided and not replace(example, allowances=lenient).fault(actual):
        raise _Undecided(
            f"{on} the program gives a {fault}. Rounding alone can change all of output {undecided[0]} there, so a "
            'right program cannot be told from a wrong one. Give an example without near ties, or pass check="off".'
        )
    raise CheckError(f"{on} the program gives a {fault}.{_first_difference(source, example, actual, compile_part)}")


def _check_quantised_tensors(
    source: Source, example: Example, dtype: str, compile_part: CompilePart, on: str
) -> Example | None:
    """Compare each quantised tensor with the reference, which continues from the program's earlier tensors.

    One value that rounds the other way changes all later layers, so the outputs alone would need a far looser limit.
    Returns the example with the outputs of that run, or None if the model is not quantised.
    """
    quantised = tuple(each for each in source.network.intermediates if each.dtype in BYTES)
    if not (quantised and source.is_quantised):
        return None
    found = compile_part(quantised, and_outputs=True).run_afresh(*example.inputs)
    layers = {each.name: each.layer for each in quantised}
    steps, outputs = dict(zip(layers, found, strict=False)), found[len(quantised) :]
    margin = NEAR_TIE if example.tolerance == FLOAT32.tolerance else 0.5
    farthest = 1 + int(255 * example.tolerance) * bool(PRECISIONS[dtype].factors)  # after a layer that rounds its data

    def compare(node: Any, values: dict[str, Any]) -> None:
        for name in filter(steps.__contains__, node.output):
            wrong = f"{on} the program gives a wrong output: layer {layers[name]}"
            if steps[name].shape != values[name].shape:
                raise CheckError(f"{wrong} has the shape {steps[name].shape} for {values[name].shape}.")
            apart = np.abs(steps[name].astype(int) - values[name])
            if (most := apart.max(initial=0)) > farthest:
                raise CheckError(f"{wrong} is {most} rounding steps off.")
            if most and name == node.output[0] and np.any(apart * _from_tie(node, values) > margin):
                raise CheckError(f"{wrong} rounds the wrong way, in values that are near no tie.")

    run = functools.partial(cast("OnnxSource", source).run_by_node, replaced=steps)
    stepped = replace(example, expected=run(example.inputs, visit=compare))
    if stepped.fault(outputs):
        stepped = replace(stepped, allowances=measure_allowances(run, example.inputs, dtype)[0])
    if fault := stepped.fault(outputs):
        raise CheckError(f"{on} the program gives a {fault}. Its quantised tensors are right, so the floats are not.")
    return stepped


def _from_tie(node: Any, values: dict[str, np.ndarray]) -> np.ndarray | float:
    """Return how far each value that a node quantises is from a tie, in steps. Zero where that is unknown."""
    if node.op_type not in ("QuantizeLinear", "DynamicQuantizeLinear"):
        return 0
    is_dynamic = node.op_type.startswith("Dynamic")
    x, scale = values[node.input[0]], values[node.output[1] if is_dynamic else node.input[1]]
    if scale.size > 1 or x.dtype != np.float32:
        return 0
    with np.errstate(invalid="ignore"):
        distances = np.abs(x / scale.item() % 1 - 0.5)
    return 0 if is_dynamic and distances.flat[x.argmin()] < 1e-3 else distances  # the zero point itself is a tie


def _check_inside(source: Source, example: Example, compile_part: CompilePart) -> None:
    """Compare the inner layers, because an output that is zero on every input tried would hide a fault."""
    if not source.has_intermediates:
        raise CheckError(
            "The module's output is all zero on every input tried, so matching it would prove nothing. "
            'Give an example on which it is not, or pass check="off".'
        )
    floats = [each for each in source.network.intermediates if each.dtype.startswith("float")]
    reference = source.intermediates(example.inputs, [each.name for each in floats]) if floats else {}
    if values := tuple(each for each in floats if not is_blank([reference[each.name]])):
        found = compile_part(values).run_afresh(*example.inputs)
        tolerance = max(example.tolerance, 0.1 if source.is_quantised else INNER_TOLERANCE)
        for value, actual in zip(values, found, strict=True):
            if fault := Example(example.inputs, (reference[value.name],), tolerance).fault([actual]):
                raise CheckError(f"The model's output is all zero, but before it layer {value.layer} gives a {fault}.")


def _first_difference(source: Source, example: Example, actual: Arrays, compile_part: CompilePart) -> str:
    """Name the first wrong layer, by bisection over prefixes of the network that are compiled as the whole was."""
    if layer := source.first_untraced_layer(example.inputs):
        return f" The first layer that differs is {layer}: it computes something other than what torch.export traced."
    values = source.network.intermediates
    reference = source.intermediates(example.inputs, [each.name for each in values]) if values else {}

    def differs(last: int, tolerance: float) -> bool:
        live = [each for number, each in enumerate(values[: last + 1]) if number == last or each.last_use > last]
        actual = compile_part(tuple(live)).run_afresh(*example.inputs)
        return bool(Example(example.inputs, tuple(reference[each.name] for each in live), tolerance).fault(actual))

    # A clear difference is sought first, so that an ill-conditioned layer is not blamed for a later fault.
    same_shapes = [each.shape for each in actual] == [each.shape for each in example.expected]
    clear = min(relative_error(actual, example.expected) if same_shapes else 1, 1) / 30
    for tolerance in dict.fromkeys([max(clear, example.tolerance), example.tolerance]):
        if values and differs(len(values) - 1, tolerance):
            first = bisect.bisect_left(range(len(values) - 1), True, key=lambda last: differs(last, tolerance))
            return f" The first layer that differs is {values[first].layer}."
    return ""


def _prefix(network: Network, outputs: tuple[Intermediate, ...], and_outputs: bool) -> Network:
    """Cut the network down to what these values need. With `and_outputs`, its own outputs follow them."""
    module = relax.transform.ToNonDataflow()(network.module)
    main = module["main"]
    bound = [*main.params, *(binding.var for block in main.body.blocks for binding in block.bindings)]
    state = list(main.params)[len(main.params) - len(network.state) :]
    variables = {each.name: each for each in bound}
    rest = main.body.body.fields if and_outputs else state
    body = relax.SeqExpr(main.body.blocks, relax.Tuple([*(variables[each.variable] for each in outputs), *rest]))
    whole = relax.Function(main.params, relax.BlockBuilder().normalize(body))
    module["main"] = whole.with_attr("global_symbol", "main")
    return replace(
        network, module=relax.transform.DeadCodeElimination()(module), watched=network.watched if and_outputs else ()
    )
