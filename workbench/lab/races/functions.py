"""A user's Python function as a contender."""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from workbench.common.errors import InputError
from workbench.lab.races.repeats import without_repeats
from workbench.lab.timing.clock import Runner, Timed, clocked
from workbench.runtime.arrays import aligned_copy, as_array
from workbench.runtime.checking import Arrays


def function_runner(function: Callable[..., Any], like: Sequence[Any], fixed: Collection[int] = ()) -> Runner:
    """Wrap a function, which gets its own copy of the inputs: in the types of `like`, or as tensors if that fails.

    Only the call is timed. Each timed call gets new values, except in the inputs whose positions are in `fixed`.
    """
    torch = sys.modules.get("torch")
    is_module = torch is not None and isinstance(function, torch.nn.Module)
    call = torch.no_grad()(lambda *inputs: function(*inputs)) if torch and is_module else function
    takes_tensors = is_module
    # Every call gets new objects over the same memory. They are kept, so that no `id` comes twice. A function that
    # knows its inputs by identity then does the work each time, and one that knows them by address fails its check.
    memory, handed = dict[int, Any](), list[Any]()

    def converted(inputs: Arrays) -> list[Any]:
        def one(number: int, given: Any) -> Any:
            if isinstance(given, bool | int | float):
                return inputs[number].item()
            if number not in memory:
                memory[number] = aligned_copy(inputs[number])
            view = memory[number].view()
            view[...] = inputs[number]
            if torch and (takes_tensors or isinstance(given, torch.Tensor)):
                view = torch.from_numpy(view)
                if isinstance(given, torch.Tensor) and not given.is_cpu:
                    return view.to(given.device)
            handed.append(view)
            return view

        return [one(*pair) for pair in enumerate(like)]

    def run(*inputs: np.ndarray) -> Arrays:
        nonlocal takes_tensors
        try:
            return tuple(_arrays_in(call(*converted(inputs))))
        except Exception as error:
            if takes_tensors or not torch:
                raise
            takes_tensors = True  # it may be written for PyTorch
            try:
                return run(*inputs)
            except Exception:
                takes_tensors = False
                raise error from None

    def timed(inputs: Arrays) -> Timed:
        return without_repeats(lambda values: clocked(functools.partial(call, *converted(values)))(), inputs, fixed)

    return Runner(run, timed)


@contextlib.contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Limit the threads of PyTorch and BLAS in this process."""
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        stack.enter_context(threadpool_limits(threads))
        yield


def _arrays_in(result: Any) -> Iterator[np.ndarray]:
    if isinstance(result, Mapping | list | tuple):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from _arrays_in(item)
    elif result is not None:
        if (array := np.array(as_array(result))).dtype.kind not in "biuf":
            raise InputError(f"it returns {type(result).__name__}, where arrays of numbers are needed")
        yield array
