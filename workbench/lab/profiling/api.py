"""`workbench.profile`."""

import numbers
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from workbench.common.errors import InputError
from workbench.common.validation import validated
from workbench.compiler.kernels.cpu.dots import narrow_type
from workbench.frontend.loading import load
from workbench.lab.devices.finding import find_device_spec
from workbench.lab.devices.options import Devices, TimingOptions
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.own_kernels.checked import CheckedKernel
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import Timeline, record_timelines, timeline_here
from workbench.lab.races.race import example_of, is_decoder
from workbench.lab.timing.limits import measure_limits
from workbench.runtime.checking import Arrays
from workbench.runtime.manifest import read_manifest
from workbench.runtime.program import Program
from workbench.runtime.ranges import inputs_at
from workbench.runtime.signature import as_call


def profile(
    model: Any, inputs: Any = None, *, sizes: Iterable[Any] | None = None, rounds: int = 15, **options: Any
) -> Profile | dict[Any, Profile]:
    """Time each kernel of a program, an exported folder, a decoder, a kernel, or anything that `compile` takes.

    Args:
        inputs: What to time it on; by default, the example that it was compiled with. For a decoder, the token ids
            that come before the token that is timed.
        sizes: For a program whose shapes vary: the lengths to cut or repeat the inputs to. Each is a number, or a
            tuple with one for each axis that varies. For a decoder, the numbers of tokens in the pass that is timed.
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
    if is_decoder(model):
        if options or devices:
            raise InputError(f"{', '.join(options | devices)}: the decoder is already compiled, for this CPU")
        return _of_decoder(model, inputs, sizes, timing.rounds)
    if is_kernel := isinstance(model, CheckedKernel):
        own_spec, model = model.spec, model.program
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
    spec = own_spec if is_kernel and not devices else find_device_spec(program.target, timing, fixed_threads=True)
    spec.require_clock("the kernel")
    with tempfile.TemporaryDirectory() as scratch:
        is_as_stored = is_folder and program.manifest == read_manifest(Path(model))
        folder = Path(model) if is_as_stored else program.export(Path(scratch, "program"))
        timelines = [record_timelines([folder], timing.rounds, inputs=each, spec=spec)[0] for each in calls.values()]
    subjects = {size: (program, each) for size, each in calls.items()}
    return _profiles(dict(zip(calls, timelines, strict=True)), subjects, spec)


def _of_decoder(decoder: Any, token_ids: Any, sizes: Iterable[Any] | None, rounds: int) -> Profile | dict[Any, Profile]:
    counts: list[Any] = [None] if sizes is None else list(sizes) if isinstance(sizes, Iterable) else []
    if sizes is not None and not (
        counts and all(isinstance(each, numbers.Integral) and int(each) > 0 for each in counts)
    ):
        raise InputError(f"sizes: must be a list of numbers of tokens, got {sizes!r}")
    subjects, timelines = {}, {}
    for count in counts:
        subjects[count] = program, inputs = decoder.next_pass(token_ids, count or 1)
        timelines[count] = timeline_here(program, inputs, rounds)
    return _profiles(timelines, subjects, DeviceSpec(str(decoder.target)))


def _profiles(
    timelines: Mapping[Any, Timeline], subjects: Mapping[Any, tuple[Program, Arrays]], spec: DeviceSpec
) -> Profile | dict[Any, Profile]:
    families = (kernel.family for each in timelines.values() for kernel in each.manifest.kernels.values())
    limits = measure_limits(spec, narrow_type(families))
    profiles = {
        size: Profile(each, limits, subjects[size] if spec.is_own_cpu else None) for size, each in timelines.items()
    }
    return profiles.get(None, profiles)
