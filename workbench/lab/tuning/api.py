"""`workbench.tune`."""

import hashlib
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import tvm

from workbench.common.errors import InputError
from workbench.common.files import whole_lines, write_atomically
from workbench.common.folders import Folder
from workbench.common.mixes import DtypeLike
from workbench.common.precisions import MAX_LOSS
from workbench.common.progress import progress
from workbench.common.validation import validated
from workbench.compiler.records.file_names import ALL_TRIALS
from workbench.compiler.records.record_files import choose_records
from workbench.compiler.targets.resolving import TargetLike
from workbench.frontend.api import own_kernels_for
from workbench.frontend.compiling import Settings
from workbench.frontend.dynamic_shapes import with_ranges
from workbench.frontend.opening import open_source, require_quantising_options, with_dtype
from workbench.lab.devices.finding import find_device_spec, name_of
from workbench.lab.devices.options import Devices
from workbench.lab.tuning import models
from workbench.lab.tuning.journal import TRIALS, search_folder
from workbench.lab.tuning.loop import TuningArguments
from workbench.runtime.program import Program
from workbench.runtime.ranges import inputs_at
from workbench.runtime.signature import as_call
from workbench.runtime.targets import parse_target

SUBJECT = "search.txt"  # says what the folder's trials were measured for


class _Arguments(TuningArguments, Devices):
    any_target: bool = False
    pretuned: bool = True


def tune(
    model: Any,
    inputs: Any = None,
    trials: int = 96,
    strategy: Any = "bayesian",
    *,
    out: str | Path | None = None,
    sizes: Iterable[Any] | None = None,
    dynamic_shapes: Any = None,
    seed: int = 0,
    minutes: float | None = None,
    history: Sequence[str | Path] | str | Path = (),
    target: TargetLike = None,
    threads: int | None = None,
    dtype: DtypeLike = "float32",
    records: str | Path | None = None,
    calibration: Iterable[Any] | str | Path | None = None,
    max_loss: float = MAX_LOSS,
    **options: Any,
) -> Program:
    """Search for the fastest algorithms and schedules for a model, and compile it with them.

        program = workbench.tune(model, image, trials=512, out="tuned")
        program.trials.groupby("task").gflops.max()
        same = workbench.compile(model, image, records="tuned")  # later, without searching

    Args:
        model, inputs: As for `compile`. Without `sizes` or `dynamic_shapes`, the program takes only these shapes.
        trials: How many schedules to check and time, over all kernels. The search ends sooner if they run out.
        strategy: `bayesian`, `evolutionary` or `random`; a `workbench.Strategy`; or a MetaSchedule strategy.
        out: A new or empty folder for the trials and the records. A later call with that folder resumes the search.
        sizes: The lengths at whose total time the search aims, as for `race`. The program still takes every size.
        minutes: Also stop the search after this long. The steps before and after it are not counted.
        history: The `out` folders of other models or targets, or notebooks' runs, for `bayesian` to learn from.
        records: Earlier trials of this model. The search starts from them, and does not measure them again.
        target, threads, dtype, calibration, max_loss, dynamic_shapes: As for `compile`.
        options: The strategy's options, such as `kappa`; `rpc_key` and the others that choose a device; and the
            other keywords of `compile`, except `dump`.

    Returns:
        A checked program. Its attribute `trials` is a table with a row for each trial.

    Raises:
        InputError: An argument is bad, `out` holds other files or another model's search, or compiling fails.
        CheckError: The program differs from the model, or the model's outputs are all zero or ignore its inputs.
        RunError: No trial was valid, or the device was lost.
    """
    params, kernels = options.pop("params", None), options.pop("kernels", None)
    keywords = {name: options.pop(name) for name in ("host", "disable", "passes", "check", "cache") if name in options}
    values = {"trials": trials, "seed": seed, "minutes": minutes, "history": history, "out": out}
    given = validated(_Arguments, values | options)
    search = given.search_settings(strategy)
    settings = Settings.from_keywords(target, threads, dtype=dtype, pretuned=False, **keywords)
    known = choose_records(records, given.any_target, settings.target if given.pretuned else None, ALL_TRIALS)
    own_kernels = own_kernels_for(kernels or {}, settings.target)
    require_quantising_options(dtype, calibration, max_loss)
    if not any(as_call(inputs)) and isinstance(model, torch.nn.Module | tvm.IRModule):
        raise InputError("inputs: a module needs example inputs, on which it is checked and timed")
    if given.out and any(given.out.glob("[!.]*")) and not Folder(given.out, "search").owns(SUBJECT):
        raise InputError(f"out: {given.out} holds files that workbench.tune did not write; use a new or empty folder")
    spec = find_device_spec(settings.target, given, fixed_threads=bool(threads))
    settings = replace(settings, target=parse_target(spec.target), records=known)
    with (
        search_folder(given.out) as folder,
        tempfile.TemporaryDirectory() as scratch,
        progress("Importing the model", in_scripts=True) as step,
    ):
        source = open_source(model, inputs, params=params, kernels=own_kernels)
        source = source if sizes is None and dynamic_shapes is None else with_ranges(source, dynamic_shapes)
        source = with_dtype(source, dtype, calibration, max_loss).informative()
        calls = {} if sizes is None else inputs_at(source.network.ranges, source.inputs, sizes)
        graph = hashlib.sha256(source.network.module.script().encode()).hexdigest()  # the text has no weights
        _claim(
            folder,
            {"model": graph, "target": name_of(spec), "dtype": str(dtype)}
            | ({"sizes": str([*calls])} if calls else {}),
        )
        result = models.tune(
            source, settings, search, spec, folder, Path(scratch), step, lambda _, *at: step(*at), [*calls.values()]
        )
    result.program.trials = result.trials
    return result.program


def _claim(folder: Path, subject: dict[str, str]) -> None:
    """Note what the folder's search is for. Raises InputError if it already has trials of something else."""
    lines = {name: f"{name}: {value}" for name, value in subject.items()}
    changed = [name for name, line in lines.items() if line not in whole_lines(folder / SUBJECT)[0]]
    if changed and (folder / TRIALS).exists():
        raise InputError(f"out: {folder} holds a search with another {' and '.join(changed)}; use a new folder")
    write_atomically(folder / SUBJECT, "".join(f"{line}\n" for line in lines.values()))
