"""The inputs that set a quantised model's ranges."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from workbench.common.errors import InputError, first_line
from workbench.runtime.arrays import as_inputs, describe_arrays
from workbench.runtime.checking import Arrays, Outputs


def calibration_cases(given: Any, example: Arrays) -> list[Outputs]:
    """Read and validate the keyword `calibration`. Each case holds the inputs of one call, shaped like `example`."""
    if given is None:
        raise InputError(
            "calibration: int8 takes its ranges from typical inputs. Give a list with the inputs of one call in each "
            f"item, or a .npy or .npz file of them; a call here takes {describe_arrays(example)}"
        )
    if isinstance(given, str | Path):
        return calibration_cases(_read_cases(Path(given).expanduser(), example), example)
    if not isinstance(given, Iterable) or hasattr(given, "shape"):
        raise InputError(
            f"calibration: must be a list with the inputs of one call in each item, got {type(given).__name__}"
        )
    cases, wanted = [as_inputs(each) for each in given], describe_arrays(example)
    for number, case in enumerate(cases):
        if describe_arrays(case) != wanted:
            raise InputError(
                f"calibration: item {number} must be {wanted}, as the example is; got {describe_arrays(case)}"
            )
        if any(np.isnan(each).any() for each in case):  # an infinity may be a mask
            raise InputError(f"calibration: item {number} holds NaN")
    if not cases:
        raise InputError("calibration: it holds no inputs")
    return cases


def shuffled(inputs: Arrays, seed: int) -> Outputs:
    """Shuffle each input's elements. If they were drawn at random, the result is just as typical."""
    random = np.random.default_rng(seed)
    return tuple(random.permutation(each.reshape(-1)).reshape(each.shape) for each in inputs)


def _read_cases(path: Path, example: Arrays) -> list[Outputs]:
    """Read one array for each input, with the cases stacked along a new first axis or joined along the batch."""
    try:
        stored = np.load(path)
        arrays = [stored] if isinstance(stored, np.ndarray) else list(stored.values())
    except Exception as error:  # numpy, zipfile and zlib each have their own
        raise InputError(f"calibration: {path} cannot be read as a .npy or .npz file: {first_line(error)}") from error
    pairs = list(zip(arrays, example, strict=False))
    fit = all(
        array.dtype.kind == like.dtype.kind
        and like.shape[1:] in (array.shape[1:], array.shape[2:])
        and not array.size % like.size
        for array, like in pairs
    )
    if len(arrays) != len(example) or not fit or len({array.size // like.size for array, like in pairs}) > 1:
        found, wanted = describe_arrays(arrays), describe_arrays(example)
        raise InputError(f"calibration: {path} holds {found}; it must hold equal stacks of {wanted}")
    return list(zip(*(array.astype(like.dtype).reshape(-1, *like.shape) for array, like in pairs), strict=True))
