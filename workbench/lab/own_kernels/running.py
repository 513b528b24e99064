"""Runs a user's code where a crash or a hang cannot reach the notebook."""

import contextlib
import faulthandler
import io
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, TypeVar

from workbench.common.errors import Cause, CheckError, InputError, NoDeviceError, RunError
from workbench.common.workers.worker import WorkerError, describe_exit
from workbench.lab.devices.device import Counts
from workbench.lab.devices.device_worker import DeviceLost, DeviceWorker, on_device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.races.contenders import Contender
from workbench.lab.races.race import ContenderRunner
from workbench.runtime.checking import Arrays, Outputs

BUILD_SECONDS = 120
T = TypeVar("T")
Run = Callable[[Arrays], Outputs]
Files = dict[str, bytes]
Watcher = Callable[[Files, Counts | None], None]  # receives an emulator's files and counts


def run_in_worker(
    contender: Contender, spec: DeviceSpec, seconds: float, work: Callable[[Run], T], watcher: Watcher | None = None
) -> T:
    """Build a kernel in a new worker, and call `work` with a function that runs it there."""
    return on_device(spec, ContenderRunner, lambda worker: work(_opened(worker, contender, seconds, watcher)))


@contextlib.contextmanager
def opened_in_worker(contender: Contender, spec: DeviceSpec, seconds: float) -> Iterator[Run]:
    """Build a kernel in a new worker on this machine, and yield a function that runs it there."""
    with DeviceWorker(spec, ContenderRunner) as worker:
        yield _opened(worker, contender, seconds)


def _opened(
    worker: DeviceWorker[ContenderRunner], contender: Contender, seconds: float, watcher: Watcher | None = None
) -> Run:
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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of other threads; the copy needs none of them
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
