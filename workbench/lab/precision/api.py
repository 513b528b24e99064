"""`workbench.choose_precision`."""

import numbers
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.common.errors import InputError
from workbench.common.precisions import MIXABLE
from workbench.common.progress import progress
from workbench.frontend.api import quick_collections
from workbench.frontend.compiling import Settings
from workbench.frontend.dynamic_shapes import with_ranges
from workbench.frontend.models.quantising import calibration_cases
from workbench.frontend.models.sources import Source
from workbench.frontend.opening import open_source
from workbench.lab.precision.search import Metric, PrecisionSearch
from workbench.runtime.program import Program
from workbench.runtime.runnable import reason_not_runnable
from workbench.runtime.structure import rebuild
from workbench.runtime.targets import is_gpu

OPTIONS = ("target", "threads", "records", "any_target", "pretuned", "cache", "disable")


def choose_precision(
    model: Any,
    calibration: Iterable[Any] | str | Path,
    max_loss: float = 0.01,
    metric: Metric | None = None,
    *,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    dtypes: Iterable[str] = MIXABLE,
    trials: int = 8,
    seed: int = 0,
    **options: Any,
) -> Program:
    """Return the fastest mix of precisions that is found within a budget for the loss, as a compiled program.

        program = workbench.choose_precision(model, typical_inputs, max_loss=0.02)
        program.dtype  # such as {"*": "int8_grouped", "head": "bfloat16"}

    Args:
        model: As for `compile`.
        calibration: The inputs of typical calls, as for `compile`. Every other one is held out to judge the loss.
        max_loss: The budget for the mean loss on new inputs.
        metric: Takes a program's result and float32's, and returns a number, such as their top-1 agreement. The loss
            is how far that is from its value for two equal results. By default it is the relative error.
        example_inputs: The call to check and time; by default, the first of the calibration.
        dynamic_shapes: As for `compile`. By default, the axes vary whose lengths differ within the calibration.
        dtypes: The precisions that layers may take, besides float32.
        trials: How many mixes to compile and measure, after each whole precision.
        options: `target`, `threads`, `records`, `any_target`, `pretuned`, `cache` and `disable`, as for `compile`.

    Returns:
        A checked program. It has the mix as `dtype`, a row for each program that was tried in `trials`, and each
        layer's modelled loss and measured time by precision in `layers`.

    Raises:
        InputError: An argument is bad, or the model cannot be compiled in float32.
        CheckError: The float32 program differs from the model.
    """
    dtypes = [dtypes] if isinstance(dtypes, str) else list(dtypes)
    _validate(max_loss, metric, dtypes, trials, options)
    settings = Settings.from_keywords(cache=options.pop("cache", True), **options)
    if reason := "it is a GPU" if is_gpu(settings.target) else reason_not_runnable(settings.target):
        raise InputError(f"target: precisions are measured on this machine's CPU, and {reason}")
    is_list = (
        isinstance(calibration, Iterable)
        and not isinstance(calibration, str | Mapping)
        and not hasattr(calibration, "shape")
    )
    calls: Any = list(calibration) if is_list else calibration  # type: ignore[arg-type]
    if example_inputs is None and isinstance(model, torch.nn.Module) and not (is_list and calls):
        raise InputError(
            "calibration: must be a list with the inputs of one call in each item; a file needs example_inputs"
        )
    with progress("Choosing precisions", in_scripts=True) as say, quick_collections():
        source = open_source(model, calls[0] if example_inputs is None and is_list and calls else example_inputs)
        if source.is_quantised:
            raise InputError("model: it is quantised already; give its float32 form")
        marks = _varying_axes(source, calls) if is_list and isinstance(model, torch.nn.Module) else None
        if dynamic_shapes is not None or marks is None or marks:
            source = with_ranges(source, marks if dynamic_shapes is None else dynamic_shapes)
        search = PrecisionSearch(source, settings, calibration_cases(calls, source), max_loss, metric, say)
        chosen = search.run(dtypes, trials, seed)
    program = chosen.program
    assert program
    program.dtype, program.trials, program.layers = chosen.dtype, search.table(chosen), search.layers
    return program


def _validate(max_loss: Any, metric: Any, dtypes: list[str], trials: Any, options: Mapping[str, Any]) -> None:
    if isinstance(max_loss, bool) or not (isinstance(max_loss, numbers.Real) and 0 < float(max_loss) < np.inf):
        raise InputError(f"max_loss: must be a number above 0, such as 0.01; got {max_loss!r}")
    if metric is not None and not callable(metric):
        raise InputError(f"metric: must be a function of two results, got {metric!r:.60}")
    if others := [each for each in dtypes if each not in MIXABLE]:
        raise InputError(f"dtypes: must be among {', '.join(MIXABLE)}; got {others[0]!r}")
    if not isinstance(trials, numbers.Integral) or trials < 0:
        raise InputError(f"trials: must be a whole number of at least 0, got {trials!r}")
    if unknown := sorted(options.keys() - set(OPTIONS)):
        raise InputError(f"{unknown[0]}: there is no such option; there are {', '.join(OPTIONS)}")


def _varying_axes(source: Source, calls: list[Any]) -> list[Any]:
    """Return `dynamic_shapes` for the axes whose lengths differ among the calls. It is empty if none do."""
    cases = [source.signature.arrays(each, f"calibration: in item {number}") for number, each in enumerate(calls)]
    marks = []
    for example, *others in zip(source.inputs, *cases, strict=True):
        shapes = np.array([each.shape for each in (example, *others) if each.ndim == example.ndim])
        marks.append({int(axis): torch.export.Dim.DYNAMIC for axis in np.flatnonzero((shapes != shapes[0]).any(0))})
    leaves = (each or None for each in marks)
    return [rebuild(tree, leaves, keeps_numbers=True) for tree in source.signature.arguments.values() if any(marks)]
