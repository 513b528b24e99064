"""Runs a program once on this machine's OpenCL device, in a worker."""

import functools
import tempfile
from pathlib import Path

from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.device_worker import DeviceService, DeviceWorker
from workbench.lab.devices.spec import DeviceSpec
from workbench.runtime.checking import Arrays
from workbench.runtime.program import Program


class _Once(DeviceService):
    def run(self, folder: Path, inputs: Arrays) -> Arrays:
        return self.device.open(folder).run(*inputs)


@functools.cache
def _worker() -> DeviceWorker[_Once]:
    """Return the one worker for all programs: PoCL takes a second longer over a process's first kernel."""
    return DeviceWorker(DeviceSpec(str(resolve_target("opencl"))), _Once)


def on_opencl(program: Program, inputs: Arrays) -> Arrays:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _worker().attach()
            return _worker().call(_Once.run, program.export(scratch), inputs, timeout=3600)
        except BaseException:
            _worker().close()  # the driver may be in a bad state
            raise
