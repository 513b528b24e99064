"""`workbench.race` and `workbench.race_sizes`."""

import contextlib
import functools
import math
import numbers
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import pandas as pd

from workbench.common.errors import Cause, CheckError, InputError, RunError, first_line
from workbench.common.precisions import FLOAT32, MAX_LOSS, UNRELATED
from workbench.common.progress import progress
from workbench.common.validation import validated
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.device import Device, OwnCpu
from workbench.lab.devices.device_worker import DeviceLost, DeviceWorker, on_device
from workbench.lab.devices.finding import find_device_spec, name_of
from workbench.lab.devices.options import Devices, TimingOptions
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.own_kernels.checked import CheckedKernel
from workbench.lab.own_kernels.inputs import offset_inputs
from workbench.lab.races import race as engine
from workbench.lab.races.functions import function_runner, limited_threads
from workbench.lab.races.race import Contender, ContenderRunner, example_of, exported, is_decoder
from workbench.lab.timing.clock import Runner
from workbench.lab.timing.results import RATIO_COLUMNS, Measurement, ratios_to, results_table
from workbench.runtime.arrays import as_arrays_of_numbers, shapes_of
from workbench.runtime.checking import Arrays, Outputs, differ, require_informative
from workbench.runtime.example import Example
from workbench.runtime.inputs import informative_case
from workbench.runtime.program import Program
from workbench.runtime.ranges import inputs_at
from workbench.runtime.signature import Signature, as_call
from workbench.runtime.structure import NUMBERS

Compiled = Program | CheckedKernel
Variant = Compiled | Callable[..., Any]
_Reference = tuple[Outputs, tuple[Outputs, Outputs] | None]  # the outputs, and a second input with its outputs
COLUMNS = ["variant", "median_ms", *RATIO_COLUMNS]


def race(
    variants: Mapping[str, Variant],
    inputs: Any = None,
    *,
    sizes: Iterable[Any] | None = None,
    rounds: int = 15,
    tolerance: float | None = None,
    check: Literal["raise", "warn"] = "raise",
    **devices: Any,
) -> pd.DataFrame:
    """Check programs, kernels and functions against the first of them, then time them in turns.

    Args:
        variants: By name. A program or kernel runs in a process of its own. Anything else that can be called runs in
            this one, with PyTorch and BLAS held to the same threads. An int8 program is checked against its own
            quantised model, and the others against the first that is not int8. Decoders race each other and
            transformers' causal models, on the token ids in `inputs`; the column `step` is prompt or token.
        inputs: What each takes, in a tuple or by name in a dict; by default, the first program's example.
        sizes: For programs whose shapes vary: the lengths to cut or repeat the inputs to, for one race each. Each is a
            number, or a tuple with one for each axis that varies.
        rounds: How many turns each gets.
        tolerance: The error allowed, as a share of the output's size; by default, that of the programs' precision.
        check: With "warn", a variant that is wrong or fails is a warning, and a row without a time.
        devices: `rpc_key` and the other options that choose the programs' device.

    Returns:
        A row for each variant: `median_ms`, its `ratio` to the first's time with a 95% interval (`ratio_low`,
        `ratio_high`), a `verdict`, and the other columns of a run's results. With `sizes`, also the column `size`.

    Raises:
        InputError: An argument is bad, or the first variant cannot run on the inputs.
        CheckError: A variant differs from the first or from its own source, remembers answers to inputs that cannot
            be varied, or the first's output proves nothing.
        RunError: A variant failed, or its device was lost.
    """
    _validate(variants, tolerance, check)
    options = validated(TimingOptions, devices | {"rounds": rounds})
    if any(map(is_decoder, variants.values())):
        from workbench.lab.races.decoders import race_decoders  # it imports transformers, which is slow

        if devices or sizes is not None or check != "raise":
            raise InputError("variants: a race of decoders takes only token ids, rounds and tolerance")
        table = race_decoders(variants, inputs, options.rounds, tolerance)
        return table[list(dict.fromkeys(["step", *COLUMNS, *table]))]
    programs = {name: each for name, each in variants.items() if isinstance(each, Compiled)}
    examples = {
        name: example_of(each) if isinstance(each, Program) else each.example for name, each in programs.items()
    }
    if inputs is None and not programs:
        raise InputError("inputs: must be given where no variant is a program or a kernel")
    signature, given = _call_of(inputs, programs, examples)
    try:
        arrays = as_arrays_of_numbers(given)
    except InputError as error:
        raise InputError(f"inputs: {error}") from None
    orders = {name: _order(each, signature, given) for name, each in programs.items()}
    if sizes is not None:
        varying = (name for name, each in programs.items() if isinstance(each, Program) and each.manifest.ranges)
        leader = next(varying, None)
        ranges, order = (cast(Program, programs[leader]).manifest.ranges, orders[leader]) if leader else (None, [])
        settings, tables = {"rounds": rounds, "tolerance": tolerance, "check": check, **devices}, []
        for size, resized in inputs_at(ranges, [arrays[at] for at in order], sizes).items():
            args, kwargs = signature.call(map(_like, _placed(resized, order, arrays), given))
            tables.append((size, race(variants, _named(signature, args, kwargs), **settings)))
        return _by_size(tables)
    for name, program in programs.items():
        arrays = _placed(program.checked([given[at] for at in orders[name]]), orders[name], arrays)
        examples[name] = replace(examples[name], inputs=_placed(examples[name].inputs, orders[name], arrays))
    specs = _specs(programs, options, len(variants))
    spec = next(iter(specs.values()), DeviceSpec(str(resolve_target())))
    # Functions get as many threads as the programs have, if those agree.
    same_threads = len({each.threads for each in specs.values()}) == 1
    limits_functions = same_threads and spec.is_own_cpu and len(programs) < len(variants)

    # The positions of the inputs that must keep their values.
    fixed = {
        orders[name][n] for name, each in programs.items() if isinstance(each, Program) for n in each.manifest.fixed
    }
    fixed |= {number for number, each in enumerate(given) if isinstance(each, bool | int | float)}
    if any(isinstance(each, CheckedKernel) for each in programs.values()):
        fixed |= set(offset_inputs(arrays))

    def contender(name: str, each: Variant, folder: Path) -> Contender:
        if isinstance(each, Compiled):
            opened = exported(name, each.export(folder)) if isinstance(each, Program) else each.contender(name)
            in_order = functools.partial(_open_in_order, opened.open, orders[name])
            return replace(opened, open=in_order, spec=specs[name], example=None)  # each must also match the first
        return Contender(name, lambda _: function_runner(each, signature, given, fixed), in_process=True)

    with (
        progress("Checking and timing"),
        tempfile.TemporaryDirectory() as scratch,
        limited_threads(spec.threads) if limits_functions else contextlib.nullcontext(),
    ):
        contenders = [contender(*item, Path(scratch, str(number))) for number, item in enumerate(variants.items())]
        # A quantised program computes another function than its float source, so it is no reference for the others.
        quantised = {name for name, each in examples.items() if each.is_quantised}
        first = next((each for each in contenders if each.name not in quantised), contenders[0])
        expected, second = _reference(first, arrays, fixed)
        for number, each in enumerate(contenders):
            if each.name in quantised and each is not first and tolerance is None:
                # A function has no source of its own, so this comparison is all that checks it.
                limit = UNRELATED if first.name in programs else MAX_LOSS
                contenders[number] = replace(each, own_source=examples[each.name], tolerance=limit)
                continue
            own = [examples[name] for name in (each.name, first.name) if name in programs]
            limit = max([FLOAT32.tolerance, *(one.tolerance for one in own)]) if tolerance is None else tolerance
            slack = next((one.allowances for one in own if len(one.allowances) == len(expected)), ())
            more = [examples[each.name]] if each.name in programs else []
            more += [Example(*second, limit, slack)] if second else []
            contenders[number] = replace(each, tolerance=limit, allowances=slack, more_examples=tuple(more))
        rows = engine.race(contenders, arrays, expected, spec, options.rounds)
    for number, row in enumerate(rows.values()):
        if row.status != "ok":
            if check == "raise" or not number:
                raise (CheckError if row.cause == Cause.WRONG else RunError)(f"{row.variant}: {row.comment}")
            warnings.warn(f"{row.variant} is not timed: {row.comment}", stacklevel=2)
    return _table(rows, programs, specs, [arrays[at] for at in next(iter(orders.values()), ())])


def race_sizes(
    variants_for: Callable[[Any], Mapping[str, Variant]], sizes: Iterable[Any], **options: Any
) -> pd.DataFrame:
    """Run one race for each size, and return them in one table with the column `size`.

    `variants_for` takes a size and returns the variants, among them a kernel or a program, whose example is the
    input. `options` are those of `race`, as are the errors.
    """
    sizes = list(sizes) if isinstance(sizes, Iterable) and not isinstance(sizes, str) else []
    if not (callable(variants_for) and sizes):
        raise InputError("race_sizes takes a function from a size to the variants, and a list of sizes")
    return _by_size([(size, race(variants_for(size), **options)) for size in sizes])


def _call_of(
    inputs: Any, programs: Mapping[str, Compiled], examples: Mapping[str, Example]
) -> tuple[Signature, list[Any]]:
    """Return how the variants are called, and the flat inputs. Without `inputs`, the first program's example serves."""
    if inputs is None:
        name, first = next(iter(programs.items()))
        if isinstance(first, Program):
            by_position = 0 if first.signature.needs_names else first.signature.by_position
            return replace(first.signature, by_position=by_position), list(examples[name].inputs)
        inputs = examples[name].inputs
    try:
        return Signature.of_call(as_call(inputs))
    except InputError as error:
        raise InputError(f"inputs: {error}") from None


def _order(program: Compiled, signature: Signature, given: Sequence[Any]) -> list[int]:
    """Return the place of each of the program's flat inputs among the race's. Names may come in any order."""
    marked = [each if isinstance(each, NUMBERS) else np.empty(0) for each in given]  # a tensor may be given twice
    args, kwargs = signature.call(marked)
    own = program.signature.flat_inputs(args, kwargs) if isinstance(program, Program) else [*args, *kwargs.values()]
    order: list[int] = []
    for leaf in own:
        places = [at for at, each in enumerate(marked) if each is leaf and at not in order]
        if not places:
            raise InputError("inputs: must hold a tensor or a number for each of the program's inputs")
        order.append(places[0])
    return order


def _placed(own: Arrays, order: Sequence[int], inputs: Arrays) -> Outputs:
    """Return the race's inputs, with a program's own in their places."""
    placed = dict(zip(order, own, strict=True))
    return tuple(placed.get(at, each) for at, each in enumerate(inputs))


def _named(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return dict(zip(signature.positional, args, strict=False)) | kwargs if kwargs else args


def _open_in_order(open_runner: Callable[[Device], Runner], order: list[int], device: Device) -> Runner:
    """A runner's own timer takes the inputs of its last run, so only `run` needs the order."""
    runner = open_runner(device)
    return replace(runner, run=lambda *inputs: runner.run(*[inputs[at] for at in order]))


def _by_size(tables: Sequence[tuple[Any, pd.DataFrame]]) -> pd.DataFrame:
    for size, table in tables:
        table.insert(0, "size", size if isinstance(size, numbers.Real) else str(size))
    return pd.concat([table for _, table in tables], ignore_index=True)


def _like(array: np.ndarray, given: Any) -> Any:
    """A function gets the kind of input that the user gave: a tensor, an array or a number."""
    return given.new_tensor(array) if hasattr(given, "new_tensor") else array if np.ndim(given) else given


def _validate(variants: Any, tolerance: Any, check: Any) -> None:
    if not (isinstance(variants, Mapping) and variants and all(isinstance(name, str) for name in variants)):
        raise InputError("variants: must be a dict from names to programs or functions")
    if others := [name for name, each in variants.items() if not (callable(each) or is_decoder(each))]:
        raise InputError(f"variants: {others[0]!r} is neither a program nor a function")
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < 1):
        raise InputError(f"tolerance: must be a number from 0 to below 1, got {tolerance!r}")
    if check not in ("raise", "warn"):
        raise InputError(f"check: must be raise or warn, since nothing is timed unchecked; got {check!r}")


def _specs(programs: Mapping[str, Compiled], devices: Devices, count: int) -> dict[str, DeviceSpec]:
    """Return each program's device. A kernel stays on its own, unless the race names one."""
    specs = {
        name: each.spec
        if isinstance(each, CheckedKernel) and not devices.model_fields_set & set(Devices.model_fields)
        else find_device_spec(each.target, devices, fixed_threads=True)
        for name, each in programs.items()
    }
    if (devices.rpc_key or any(each.tracker for each in specs.values())) and len(set(specs.values())) != 1:
        raise InputError("rpc_key: the programs share one device, so there must be some, all for one target")
    for name, spec in specs.items():
        spec.require_clock(name)
    if 0 < sum(each.emulated for each in specs.values()) < count:
        raise InputError("variants: an emulated kernel's time is modelled, so it races only other emulated kernels")
    return specs


def _reference(first: Contender, inputs: Arrays, fixed: set[int]) -> _Reference:
    """Run the variant that the others are checked against, in this process or on its own device."""

    def cases(call: Callable[[Arrays], Arrays]) -> _Reference:
        def run(values: Arrays) -> Outputs:
            try:
                return tuple(call(values))
            except DeviceLost:
                raise
            except Exception as error:
                raise InputError(f"{first.name} cannot run on these inputs: {first_line(error)}") from error

        if not (expected := run(inputs)):
            raise InputError(f"{first.name} returns nothing, and nothing is timed unchecked")
        second = informative_case(run, inputs, expected, fixed)
        try:
            require_informative(expected, *([second[1]] if second and differ(second[0], inputs) else []))
        except CheckError as error:
            raise CheckError(f"{first.name}: {error}") from None
        return expected, second

    if first.spec is None:
        runner = first.open(OwnCpu())
        return cases(lambda values: runner.run(*values))
    timeout = first.spec.timeout_for(*first.bytes_and_flops)

    def job(worker: DeviceWorker[ContenderRunner]) -> _Reference:
        return cases(lambda values: worker.call(ContenderRunner.run, first, values, timeout=timeout))

    return on_device(first.spec, ContenderRunner, job)


def _table(
    rows: Mapping[str, Measurement], programs: Mapping[str, Compiled], specs: Mapping[str, DeviceSpec], inputs: Arrays
) -> pd.DataFrame:
    flops = next(
        (
            each.manifest.at(shapes_of(inputs)).flops if isinstance(each, Program) else each.flops
            for each in programs.values()
        ),
        math.nan,
    )
    table = results_table(rows.values(), "", "", "", flops).drop(columns=["workload", "dtype"])
    table["target"] = [name_of(specs[name]) if name in specs else "this process" for name in rows]
    if any(each.emulated for each in specs.values()):
        table["evidence"] = table.evidence.replace("measured", "modelled")
    table = table.join(ratios_to(next(iter(rows.values())), rows.values()))
    return table[list(dict.fromkeys([*COLUMNS, *table]))]
