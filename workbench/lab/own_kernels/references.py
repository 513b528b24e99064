"""The references that a user's kernel is compared with: a Python function, or its own unscheduled loops."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from workbench.common.errors import CheckError, InputError, first_line
from workbench.compiler.kernels.function import signature
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.own_kernels.definition import serial
from workbench.lab.own_kernels.running import Run, opened_in_worker
from workbench.lab.races.contenders import Contender
from workbench.lab.races.functions import function_runner
from workbench.lab.trials.calling import open_function
from workbench.runtime.checking import Arrays, Outputs, is_blank
from workbench.runtime.example import Example

Reference = Callable[[], contextlib.AbstractContextManager[Run]]  # opens a reference, which can then run many times


def of_python(reference: Callable[..., Any], outputs: Sequence[Any]) -> contextlib.AbstractContextManager[Run]:
    """Open a numpy or torch function as a reference. Its results must fit the buffers `outputs`."""

    def run(inputs: Arrays) -> Outputs:
        try:
            with np.errstate(all="ignore"):
                results = function_runner(reference, inputs).run(*inputs)
        except Exception as error:  # a user's function may raise anything
            raise InputError(
                f"reference: it fails on the kernel's inputs: {type(error).__name__}: {first_line(error)}"
            ) from error
        wanted = signature(outputs)
        if (shapes := [each.shape for each in results]) != [shape for shape, _ in wanted]:
            raise CheckError(
                f"The reference returns the shapes {shapes}, and the kernel {[shape for shape, _ in wanted]}."
            )
        for result, (_, dtype) in zip(results, wanted, strict=True):
            if np.dtype(dtype).kind != "f" and result.dtype.kind == "f" and (result != np.trunc(result)).any():
                raise CheckError(f"The reference returns fractions, and the kernel {dtype}.")
        with np.errstate(all="ignore"):
            return tuple(each.astype(dtype) for each, (_, dtype) in zip(results, wanted, strict=True))

    return contextlib.nullcontext(run)


@contextlib.contextmanager
def of_unscheduled(function: tirx.PrimFunc, like: Outputs, seconds: float) -> Iterator[Run]:
    """Build the function with stock TVM for one thread of this CPU. Inputs are converted to the types of `like`."""
    target, module = str(resolve_target(threads=1)), tvm.IRModule({"main": serial(function)})
    contender = Contender("unscheduled", functools.partial(open_function, module, target, "default", like))
    with opened_in_worker(contender, DeviceSpec(target), seconds) as run:
        yield lambda inputs: run([each.astype(own.dtype, copy=False) for each, own in zip(inputs, like, strict=True)])


def usable(made: list[Example], keep_first: bool) -> list[Example]:
    """Drop the examples that lie outside the function's domain, and refuse a reference that proves nothing."""
    finite = [all(np.isfinite(output).all() for output in each.expected) for each in made]
    kept = [each for number, each in enumerate(made) if finite[number] or (keep_first and not number)] or made
    if all(is_blank(each.expected) for each in kept):
        raise CheckError(
            "The reference's output is all zero or not finite, so matching it would prove nothing. "
            "An output starts as junk, so a sum needs `T.init()`; other values to check on go in `inputs`."
        )
    return kept
