"""`workbench.compile`, `workbench.load` and `workbench.profile`."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tvm

from workbench.checking import TOLERANCES, Example, check
from workbench.compiler.build import build
from workbench.compiler.cache import cached
from workbench.compiler.network import Network, as_array
from workbench.compiler.plan import make_plan, make_stock_plan
from workbench.compiler.program import Program
from workbench.devices.finding import find_place
from workbench.devices.limits import measure_limits
from workbench.devices.timelines import record_timelines
from workbench.errors import CheckError, InputError
from workbench.models.catalog import load_model
from workbench.models.files import FlatCall, load_file
from workbench.models.importing import export, import_program
from workbench.models.model import torch_outputs
from workbench.parameters import Devices
from workbench.profiles import Profile
from workbench.search.record_files import choose_records
from workbench.targets import TargetLike, require_runnable, resolve_target
from workbench.validation import validated


@dataclass(frozen=True)
class _Source:
    identity: list[str | np.ndarray]  # its graph and weights
    network: Callable[[], Network]
    inputs: tuple[np.ndarray, ...]
    expected: Callable[[], Sequence[np.ndarray]] | None


def compile(
    model: Any,
    example_inputs: Any = None,
    target: TargetLike = None,
    threads: int | None = None,
    records: str | Path | None = None,
    *,
    host: TargetLike = None,
    params: Mapping[str, Any] | None = None,
    dtype: str = "float32",
    any_target: bool = False,
    pretuned: bool = True,
    cache: bool = True,
) -> Program:
    """Compile a torch module, an exported program, a Relax module, a model's name, or a .pt2 or .onnx file.

    The result takes numpy arrays shaped like `example_inputs`, on which it is checked against the source.
    """
    resolved = resolve_target(target, threads, host)
    chosen = choose_records(records, any_target, resolved if pretuned else None)
    source = _source(model, _as_inputs(example_inputs), params or {})

    def make() -> Program:
        plan = make_plan(source.network(), resolved, dtype)
        return build(plan, chosen.schedules(plan))

    settings = [str(resolved), dtype, repr(chosen)]
    program = cached([*source.identity, *settings], make) if cache else make()
    if source.expected:
        program.example = Example(source.inputs, tuple(source.expected()), TOLERANCES[dtype])
        with contextlib.suppress(InputError):  # a cross build is checked where it is profiled
            require_runnable(resolved)
            _warn_if_wrong(program, program.example)
    return program


def load(folder: str | Path) -> Program:
    """Open what `program.export(folder)` wrote."""
    return Program.load(folder)


def profile(model: Any, inputs: Any = None, *, rounds: int = 15, **options: Any) -> Profile:
    """Time each kernel of a compiled program, an exported folder, or anything that `compile` takes.

    `options` go to `compile`, but for `rpc_key` and the others that choose a device.
    Without `inputs`, the example inputs that it was compiled with are used.
    """
    is_folder = isinstance(model, str | os.PathLike) and Path(model).is_dir()
    if not isinstance(rounds, int) or rounds < 3:
        raise InputError(f"rounds: must be a whole number of at least 3, got {rounds!r}")
    devices = validated(Devices, {name: options.pop(name) for name in Devices.model_fields if name in options})
    if (is_folder or isinstance(model, Program)) and options:
        raise InputError(f"{', '.join(options)}: the program is already compiled")
    program = load(model) if is_folder else model if isinstance(model, Program) else compile(model, inputs, **options)
    if (example := program.example) is None:
        raise InputError("inputs: a program is checked before it is timed; compile it with example inputs")
    timed = _as_inputs(inputs) or example.inputs
    program.checked(timed)  # refuses a wrong shape here, with its own message
    place = find_place(program.target, devices, fixed_threads=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(model) if is_folder else program.export(Path(scratch, "program"))
        (timeline,) = record_timelines([folder], rounds, inputs=timed, place=place)
    return Profile(timeline, measure_limits(place))


def _warn_if_wrong(program: Program, example: Example) -> None:
    """Only a warning: an ill-conditioned model differs this much between any two runtimes."""
    try:
        check(program.run(*example.inputs), example.expected, example.tolerance)
    except CheckError as error:
        warnings.warn(f"On the example inputs the program gives a {error}.", stacklevel=3)


def _as_inputs(inputs: Any) -> tuple[np.ndarray, ...]:
    arrays = tuple(map(as_array, () if inputs is None else inputs if isinstance(inputs, list | tuple) else [inputs]))
    if any(array.dtype.kind not in "biuf" for array in arrays):
        raise InputError("example_inputs: must be a tensor or array of numbers, or a tuple of them")
    return arrays


def _source(model: Any, inputs: tuple[np.ndarray, ...], params: Mapping[str, Any]) -> _Source:
    if isinstance(model, tvm.IRModule):
        if "main" not in [name.name_hint for name in model.get_global_vars()]:
            raise InputError("model: the Relax module has no function `main`")
        network = Network(model).bind(params)
        runnable = inputs or not network.inputs
        stock = lambda: build(make_stock_plan(network, resolve_target())).run(*inputs)  # noqa: E731
        return _Source(_identity(network), lambda: network, inputs, stock if runnable else None)
    if params:
        raise InputError("params: binds the parameters of a Relax module; this model brings its own weights")
    if isinstance(model, str | os.PathLike):
        loaded = load_file(Path(model), inputs=inputs) if inputs else load_model(os.fspath(model))
        return _Source(_identity(loaded.network), lambda: loaded.network, loaded.inputs, lambda: loaded.expected)
    if isinstance(model, torch.export.ExportedProgram):
        inputs = inputs or _as_inputs(torch.utils._pytree.tree_leaves(model.example_inputs))
        model = FlatCall(model)
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"model: expected a torch module, a Relax module, a name or a path, got {type(model).__name__}"
        )
    if not inputs:
        raise InputError("example_inputs: a torch module needs them, to be traced")
    program = export(model, inputs)
    graph = program.graph_module.print_readable(print_output=False)
    layers = [repr(node.meta.get("nn_module_stack")) for node in program.graph.nodes]
    tensors = (program.state_dict | program.constants).items()
    identity = [
        graph,
        *layers,
        repr(program.graph_signature),
        *(item for name, value in tensors for item in (name, as_array(value))),
    ]
    return _Source(identity, lambda: import_program(program), inputs, lambda: torch_outputs(program.module(), inputs))


def _identity(network: Network) -> list[str | np.ndarray]:
    weights = (item for pair in sorted(network.params.items(), key=lambda pair: pair[0]) for item in pair)
    return [tvm.ir.save_json(network.module), repr(network.layers), *weights]
