"""Runs a user's kernel, schedule and references. TVM's part runs where a crash or a hang cannot reach the notebook."""

import contextlib
import faulthandler
import functools
import io
import multiprocessing
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from workbench.common.errors import Cause, CheckError, InputError, NoDeviceError, RunError, first_line
from workbench.common.workers.worker import WorkerError, describe_exit
from workbench.compiler.kernels.function import signature
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.device import Counts
from workbench.lab.devices.device_worker import DeviceLost, DeviceWorker, on_device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.own_kernels.definition import calls_of, serial
from workbench.lab.races.functions import function_runner
from workbench.lab.races.race import Contender, ContenderRunner
from workbench.lab.trials.runner import open_function
from workbench.runtime.checking import Arrays, Outputs
from workbench.runtime.signature import Signature

BUILD_SECONDS = 120
FIRST_STATUS, MAX_BUFFERS = 100, 100  # a stray read ends the worker, with a status that names the buffer
T = TypeVar("T")
Run = Callable[[Arrays], Outputs]
Reference = Callable[[], contextlib.AbstractContextManager[Run]]  # opens a reference, which can then run many times
Files = dict[str, bytes]
Watcher = Callable[[Files, Counts | None], None]  # receives an emulator's files and counts


def run_in_worker(
    contender: Contender, spec: DeviceSpec, seconds: float, work: Callable[[Run], T], watcher: Watcher | None = None
) -> T:
    """Build a kernel in a new worker, and call `work` with a function that runs it there."""
    return on_device(spec, ContenderRunner, lambda worker: work(_opened(worker, contender, seconds, watcher)))


def _opened(
    worker: DeviceWorker[ContenderRunner], contender: Contender, seconds: float, watcher: Watcher | None = None
) -> Run:
    """Build a kernel in this worker, and return a function that runs it there."""
    spec = worker.spec

    def ask(method: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        try:
            worker.attach()
            return worker.call(method, contender, *arguments, timeout=timeout)
        except DeviceLost:
            raise
        except WorkerError as error:
            raise _explained(error, building=not arguments, emulated=spec.emulated) from None
        finally:
            if watcher and spec.emulated and worker.pid:
                watcher(*worker.call(attrgetter("device.files", "device.counts"), timeout=BUILD_SECONDS))

    upload_seconds = spec.timeout_for(*contender.bytes_and_flops) if spec.tracker else 0
    ask(ContenderRunner.open, timeout=BUILD_SECONDS + upload_seconds)
    return lambda inputs: tuple(ask(ContenderRunner.run, inputs, timeout=seconds))


def _explained(error: WorkerError, building: bool, emulated: bool) -> Exception:
    if error.cause == Cause.WRONG:
        return CheckError(f"it gives a {error}")
    if error.cause == Cause.INPUT and emulated:
        return NoDeviceError(str(error).removeprefix(str(NoDeviceError(""))))
    if error.cause == Cause.LIMIT:
        return InputError(f"it asks for more than the device has: {error}")
    if building:
        return (InputError if error.cause == Cause.ERROR else RunError)(f"TVM cannot build it: {error}")
    if error.cause == Cause.TIMEOUT:
        return RunError(f"it hung, with {error}; if it is only slow, raise `timeout`")
    return RunError(f"it crashed: {error}")


def python_reference(reference: Callable[..., Any], outputs: Sequence[Any]) -> contextlib.AbstractContextManager[Run]:
    """Open a numpy or torch function as a reference. Its results must fit the buffers `outputs`."""

    @np.errstate(all="ignore")
    def run(inputs: Arrays) -> Outputs:
        try:
            results = function_runner(reference, Signature.of_call((tuple(inputs), {}))[0], inputs).run(*inputs)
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
        return tuple(each.astype(dtype) for each, (_, dtype) in zip(results, wanted, strict=True))

    return contextlib.nullcontext(run)


@contextlib.contextmanager
def unscheduled(function: tirx.PrimFunc, like: Outputs, seconds: float) -> Iterator[Run]:
    """Build the function with stock TVM for one thread of this CPU. Inputs are converted to the types of `like`."""
    target, module = str(resolve_target(threads=1)), tvm.IRModule({"main": serial(function)})
    contender = Contender("unscheduled", functools.partial(open_function, module, target, "default", like))
    with DeviceWorker(DeviceSpec(target), ContenderRunner) as worker:
        run = _opened(worker, contender, seconds)
        yield lambda inputs: run([each.astype(own.dtype, copy=False) for each, own in zip(inputs, like, strict=True)])


def require_reads_in_bounds(name: str, function: tirx.PrimFunc, inputs: Outputs, seconds: float) -> None:
    """Add a bounds test to each read, and run the function on this CPU unless TVM can prove them all."""
    names: list[str] = []
    addresses = [call.args[0] for call in calls_of(function, "address_of")]  # as for a prefetch, which reads nothing

    def tested(load: tvm.ir.TensorLoad) -> Any:
        if any(map(load.same_as, addresses)) or any(each.ty.dtype.lanes > 1 for each in (load, *load.indices)):
            return load
        offset, size = tirx.const(0, "int64"), tirx.const(1, "int64")
        for index, length in zip(load.indices, load.source.shape, strict=True):
            offset, size = offset * length.astype("int64") + index.astype("int64"), size * length.astype("int64")
        names.extend({load.source.name} - set(names))
        status = FIRST_STATUS + min(names.index(load.source.name), MAX_BUFFERS)
        stop = tirx.call_extern("int32", "_exit", status).astype(load.ty.dtype)
        return tirx.if_then_else(tirx.all(offset >= 0, offset < size), load, stop)

    guarded = function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.TensorLoad, tested)))
    guarded = s_tir.transform.StmtSimplify()(tvm.IRModule({"main": guarded}))["main"]
    if len(calls_of(guarded, "call_extern")) <= len(calls_of(function, "call_extern")):
        return
    try:
        with unscheduled(guarded, inputs, seconds) as run:
            run(inputs)
    except (CheckError, InputError, RunError) as error:  # any other fault is for the check to find, on its own device
        status = re.search(r"status (1\d\d)", str(error))
        if status and int(status[1]) - FIRST_STATUS < len(names):
            raise CheckError(
                f"{name}: it reads outside {names[int(status[1]) - FIRST_STATUS]}. Put the read under `if_then_else`: "
                "`Select` and a product with zero still make it."
            ) from None


def tried_in_fork(work: Callable[[], T], seconds: float) -> T:
    """Call a user's schedule in a fork first and then here, since some steps, such as a split by zero, kill TVM."""

    def quietly() -> None:
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        with contextlib.suppress(BaseException), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            work()  # an exception will come again, below
        os._exit(0)

    copy = multiprocessing.get_context("fork").Process(target=quietly)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the copy needs no other thread
        copy.start()
    try:
        copy.join(seconds)
        code = copy.exitcode
    finally:
        copy.kill()
        copy.join()
    if code is None:
        raise RunError(f"schedule: the function hung, with no answer within {seconds:g} s")
    if code:
        raise RunError(f"schedule: the function crashed TVM with {describe_exit(code)}, as a split by zero does")
    return work()
