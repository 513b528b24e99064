"""Runs a user's Python function in a race, and times it so that it gains nothing by caching its answers."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from workbench.common.errors import CheckError, InputError
from workbench.lab.timing.clock import Runner, Timed, clocked
from workbench.runtime.arrays import aligned_copy, as_array
from workbench.runtime.checking import Arrays
from workbench.runtime.signature import Signature
from workbench.runtime.structure import flatten

LEAST_SCALE = 0.9
MIN_HALVES = 1024  # a shorter float16 array has too few scaled forms
# A function caches its answers if all but MAX_MISSES of PROBES new inputs take GAIN times as long as repeated ones.
PROBES, MAX_MISSES, GAIN = 9, 1, 1.5


def function_runner(
    function: Callable[..., Any], signature: Signature, like: Sequence[Any], fixed: Collection[int] = ()
) -> Runner:
    """Wrap a function, which gets its own copy of the inputs: in the types of `like`, or as tensors if that fails.

    Only the call is timed. Each timed call gets new values, except in the inputs whose positions are in `fixed`.
    """
    torch = sys.modules.get("torch")
    is_module = torch is not None and isinstance(function, torch.nn.Module)
    call = torch.no_grad()(functools.partial(function)) if torch and is_module else function
    takes_tensors = is_module
    # Every call gets new objects over the same memory. They are kept, so that no `id` comes twice. A function that
    # knows its inputs by identity then does the work each time, and one that knows them by address fails its check.
    memory, handed = dict[int, Any](), list[Any]()

    def bound(inputs: Arrays) -> Callable[[], Any]:
        def one(number: int, given: Any) -> Any:
            if isinstance(given, bool | int | float):
                return inputs[number].item()
            if number not in memory:
                memory[number] = aligned_copy(inputs[number])
            view = memory[number].view()
            view[...] = inputs[number]
            if torch and (takes_tensors or isinstance(given, torch.Tensor)):
                view = torch.from_numpy(view)
                if isinstance(given, torch.Tensor) and (not given.is_cpu or given.dtype == torch.bfloat16):
                    return view.to(given)
            handed.append(view)
            return view

        args, kwargs = signature.call(itertools.starmap(one, enumerate(like)))
        return functools.partial(call, *args, **kwargs)

    def run(*inputs: np.ndarray) -> Arrays:
        nonlocal takes_tensors
        try:
            return _arrays_in(bound(inputs)())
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
        return _without_repeats(lambda values: clocked(bound(values))(), inputs, fixed)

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


def _arrays_in(result: Any) -> Arrays:
    arrays = tuple(np.array(as_array(each)) for each in flatten(result)[0])
    if isinstance(result, str) or any(each.dtype.kind not in "biuf" for each in arrays):
        raise InputError(f"it returns {type(result).__name__}, where arrays of numbers are needed")
    return arrays


def _without_repeats(time: Callable[[Arrays], float], inputs: Arrays, fixed: Collection[int]) -> Timed:
    """Return a timer that scales the float inputs by a new factor in each call, which leaves the work the same.

    If they cannot be scaled, they stay as they are, and a function that is seen to cache its answers is refused.
    """
    random, scalable = np.random.default_rng(), [n not in fixed and _is_scalable(each) for n, each in enumerate(inputs)]

    def scaled() -> float:
        factor = np.float64(random.uniform(LEAST_SCALE, 1))
        return time([each * factor if scales else each for each, scales in zip(inputs, scalable, strict=True)])

    if any(scalable):
        with contextlib.suppress(Exception):  # it may need probabilities that add up to 1
            scaled()
            return scaled
    if _remembers(time, inputs):
        raise CheckError(
            "it remembers its answers: new inputs take it far longer than repeated ones. Race it without its cache"
        )
    return lambda: time(inputs)


def _is_scalable(array: np.ndarray) -> bool:
    is_fine = array.dtype.kind == "f" and (array.itemsize > 2 or array.size >= MIN_HALVES)
    return is_fine and bool(array[np.isfinite(array)].any())


def _remembers(time: Callable[[Arrays], float], inputs: Arrays) -> bool:
    hits = misses = 0
    for others in itertools.islice(_neighbours(inputs), PROBES):
        try:
            _, repeated, first = time(inputs), time(inputs), time(others)
        except Exception:  # a user's function may refuse made-up inputs
            continue
        hits, misses = hits + (first > GAIN * repeated), misses + (first <= GAIN * repeated)
        if misses > MAX_MISSES:
            return False
    return hits > 2 * MAX_MISSES


def _neighbours(inputs: Arrays) -> Iterator[Arrays]:
    """Yield new inputs that are so like these that caches and branch predictors are as warm for them.

    Each array has two values swapped, or else two made equal. If no array has two values, numbers get smaller.
    """
    random, varied = np.random.default_rng(0), [bool(each.size and (each != each.flat[0]).any()) for each in inputs]
    seen = {b"".join(each.tobytes() for each in inputs)}

    def changed(array: np.ndarray, is_varied: bool, step: int) -> np.ndarray:
        array = array.copy()
        if is_varied:
            a = random.integers(array.size)
            b = random.choice(np.flatnonzero(array != array.flat[a]))
            array.flat[[a, b]] = array.flat[[b, a if step <= PROBES else b]]
        elif not any(varied) and array.size and array.dtype != bool:
            first = array.flat[0].item()
            if isinstance(first, float):
                array.flat[0] = first * (1 - step / 100) if first else step
            else:
                array.flat[0] = abs(first - step)
        return array

    for step in range(1, 4 * PROBES):
        others = [changed(*pair, step) for pair in zip(inputs, varied, strict=True)]
        if (key := b"".join(each.tobytes() for each in others)) not in seen:
            seen.add(key)
            yield others
