"""Runs a program once on this machine's OpenCL device, in a worker."""

import tempfile
from pathlib import Path

from workbench.lab.devices.device_worker import DeviceService, on_device
from workbench.lab.devices.spec import DeviceSpec
from workbench.runtime.checking import Arrays
from workbench.runtime.program import Program


class _Once(DeviceService):
    def run(self, folder: Path, inputs: Arrays) -> Arrays:
        return self.device.open(folder).run(*inputs)


def on_opencl(program: Program, inputs: Arrays) -> Arrays:
    with tempfile.TemporaryDirectory() as scratch:
        folder, spec = program.export(scratch), DeviceSpec(str(program.target))
        return on_device(spec, _Once, lambda worker: worker.call(_Once.run, folder, inputs, timeout=3600))
