"""Finds this machine's OpenCL devices. Drivers start threads and bring their own LLVM, so only workers load them."""

import functools
from typing import Any, NamedTuple

from workbench.common.errors import InputError, NoDeviceError
from workbench.common.workers.worker import WorkerError, call_in_worker

CPU_TYPE = 2  # OpenCL's CL_DEVICE_TYPE_CPU
REMEDY = "`make env` installs PoCL with conda; otherwise install a driver and `pip install pyopencl`"


class DeviceFacts(NamedTuple):
    name: str
    is_cpu: bool


def _name(device: Any) -> str:
    return f"{device.platform.name.strip()}: {device.name.strip()}"


def find_device(wanted: str) -> Any:
    """Return the first device whose name contains `wanted`, trying GPUs first."""
    try:
        import pyopencl as cl

        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except Exception as error:
        raise NoDeviceError(f"there is no OpenCL device ({type(error).__name__}); {REMEDY}") from error
    if not devices:
        raise NoDeviceError(f"the OpenCL drivers offer no device; {REMEDY}")
    devices.sort(key=lambda device: not device.type & cl.device_type.GPU)
    wanted = "portable computing" if wanted.lower() == "pocl" else wanted.lower()
    if found := [device for device in devices if wanted in _name(device).lower()]:
        return found[0]
    raise InputError(f"opencl_device: none is called {wanted!r}; there are: {'; '.join(map(_name, devices))}")


def _facts(wanted: str) -> DeviceFacts:
    device = find_device(wanted)
    return DeviceFacts(_name(device), bool(device.type & CPU_TYPE))


@functools.cache
def device_facts(wanted: str) -> DeviceFacts:
    try:
        return call_in_worker(_facts, wanted, timeout=60)
    except WorkerError as error:
        kind = InputError if wanted and not reason_no_device() else NoDeviceError  # a wrong name, or no device at all
        raise kind(str(error).removeprefix("target: ")) from None


def reason_no_device() -> str | None:
    try:
        device_facts("")
    except NoDeviceError as error:
        return error.reason
    return None
