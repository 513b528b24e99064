"""`workbench.profile`."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.common.errors import InputError
from workbench.common.validation import validated
from workbench.compiler.kernels.cpu.dots import narrow_type
from workbench.frontend.loading import load
from workbench.lab.devices.finding import find_device_spec
from workbench.lab.devices.options import Devices, TimingOptions
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import record_timelines
from workbench.lab.races.race import example_of
from workbench.lab.timing.limits import measure_limits
from workbench.runtime.manifest import read_manifest
from workbench.runtime.program import Program
from workbench.runtime.ranges import inputs_at
from workbench.runtime.signature import as_call


def profile(
    model: Any, inputs: Any = None, *, sizes: Iterable[Any] | None = None, rounds: int = 15, **options: Any
) -> Profile | dict[Any, Profile]:
    """Time each kernel of a compiled program, an exported folder, or anything that `compile` takes.

    Args:
        inputs: What to time it on; by default, the example that it was compiled with.
        sizes: For a program whose shapes vary: the lengths to cut or repeat the inputs to. Each is a number, or a
            tuple with one for each axis that varies.
        rounds: The fewest runs to time.
        options: The options of `compile`, and `rpc_key` with the others that choose a device.

    Returns:
        The profile, with tables by kernel and by call. With `sizes`, a dict with the profile for each.

    Raises:
        InputError: An argument is bad, or the program has no example to be checked on.
        CheckError: The program is wrong on its example.
        RunError: It crashed, or its device was lost.
    """
    is_folder = isinstance(model, str | os.PathLike) and Path(model).is_dir()
    devices = {name: options.pop(name) for name in Devices.model_fields if name in options}
    timing = validated(TimingOptions, devices | {"rounds": rounds})
    if is_folder or isinstance(model, Program):
        if options:
            raise InputError(f"{', '.join(options)}: the program is already compiled")
        program = load(model) if is_folder else model
    else:
        from workbench.frontend.api import compile  # imported late, because it needs PyTorch

        program = compile(model, inputs, **options)
    given = program.signature.arrays(inputs, "inputs") if any(as_call(inputs)) else ()
    example = example_of(program)
    timed = tuple(program.checked(given or example.inputs))  # refuses a wrong shape here, with its own message
    calls = {None: timed} if sizes is None else inputs_at(program.manifest.ranges, timed, sizes)
    spec = find_device_spec(program.target, timing, fixed_threads=True)
    with tempfile.TemporaryDirectory() as scratch:
        is_as_stored = is_folder and program.manifest == read_manifest(Path(model))
        folder = Path(model) if is_as_stored else program.export(Path(scratch, "program"))
        timelines = [record_timelines([folder], timing.rounds, inputs=each, spec=spec)[0] for each in calls.values()]
    limits = measure_limits(spec, narrow_type(kernel.family for kernel in program.manifest.kernels.values()))
    profiles = {size: Profile(each, limits) for size, each in zip(calls, timelines, strict=True)}
    return profiles[None] if sizes is None else profiles
