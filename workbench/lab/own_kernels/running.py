"""Runs a user's code where a crash or a hang cannot reach the notebook."""

import contextlib
import faulthandler
import io
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from workbench.common.errors import Cause, CheckError, InputError, NoDeviceError, RunError
from workbench.common.workers.worker import WorkerError
from workbench.lab.devices.device import Counts
from workbench.lab.devices.device_worker import DeviceLost, DeviceWorker, on_device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.races.contenders import Contender
from workbench.lab.races.race import ContenderRunner
from workbench.runtime.checking import Arrays, Outputs

BUILD_SECONDS = 120
T = TypeVar("T")
Run = Callable[[Arrays], Outputs]
Watcher = Callable[[dict[str, bytes], Counts | None], None]  # takes what an emulator leaves


class _Runner(ContenderRunner):
    def leavings(self) -> tuple[dict[str, bytes], Counts | None]:
        return self.device.files, self.device.counts


def run_apart(
    contender: Contender, spec: DeviceSpec, seconds: float, work: Callable[[Run], T], watcher: Watcher | None = None
) -> T:
    """Builds it in a worker of its own, and gives `work` a function that runs it there."""
    return on_device(spec, _Runner, lambda worker: work(_opened(worker, contender, seconds, watcher)))


@contextlib.contextmanager
def opened_apart(contender: Contender, spec: DeviceSpec, seconds: float) -> Iterator[Run]:
    """The same for a device of this machine, which cannot be lost."""
    with contextlib.closing(DeviceWorker(spec, _Runner)) as worker:
        yield _opened(worker, contender, seconds)


def _opened(worker: DeviceWorker[_Runner], contender: Contender, seconds: float, watcher: Watcher | None = None) -> Run:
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
                watcher(*worker.call(_Runner.leavings, timeout=BUILD_SECONDS))

    ask(_Runner.open, timeout=BUILD_SECONDS + spec.timeout_for(*contender.bytes_and_flops) * bool(spec.tracker))
    return lambda inputs: tuple(ask(_Runner.run, inputs, timeout=seconds))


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


def rehearsed(work: Callable[[], T], seconds: float) -> T:
    """Tries a user's schedule in a copy of this process first. Some steps, such as a split by zero, kill TVM."""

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
        how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        raise RunError(f"schedule: the function crashed TVM with {how}, as a split by zero does")
    return work()
