"""Finds the device for a target, and tries an RPC device with a tiny kernel before any long work begins."""

import json
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tvm
from tvm import te

from workbench.common.errors import InputError, NoDeviceError, RunError
from workbench.common.workers.worker import WorkerError
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.device import Device
from workbench.lab.devices.device_worker import DeviceService, on_device
from workbench.lab.devices.opencl.drivers import device_facts
from workbench.lab.devices.options import Devices
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.devices.tracker import Tracker
from workbench.lab.trials.runner import open_function
from workbench.runtime.checking import check
from workbench.runtime.runnable import require_runnable
from workbench.runtime.targets import describe, gpu_of, is_gpu, parse_target


def find_device_spec(
    target: tvm.target.Target, given: Devices, fixed_threads: bool, notify: Callable[[str], None] = print
) -> DeviceSpec:
    """Return the device that runs a target. Unless `fixed_threads`, it uses as many threads as a server grants.

    Without an `rpc_key`, a target that this machine cannot run raises NoDeviceError.
    """
    if not given.rpc_key:
        if target.kind.name != "opencl":
            require_runnable(target)
            target = _named(target, tvm.device(target.kind.name).device_name) if is_gpu(target) else target
        elif "mali" in target.keys and not given.opencl_device:
            raise NoDeviceError("a Mali GPU needs an rpc_key, or an opencl_device to stand in for it")
        else:
            target = _named(target, device_facts(given.opencl_device).name)
        return DeviceSpec(str(target), opencl_device=given.opencl_device, notify=notify)
    tracker = Tracker(given.rpc_host, given.rpc_port)
    tracker.require(given.rpc_key)
    spec = DeviceSpec(str(target), tracker, given.rpc_key, given.rpc_timeout, notify=notify)
    seconds = spec.timeout_for()
    try:
        gpu, granted = on_device(spec, _Trial, lambda worker: worker.call(_Trial.run, spec.target, timeout=seconds))
    except WorkerError as error:
        raise RunError(f"rpc_key: {given.rpc_key} cannot run {describe(target)}: {error}") from error
    if is_gpu(target):
        target = _named(target, gpu)
    elif granted != spec.threads:
        if fixed_threads:
            raise InputError(f"threads: the server grants only {granted}; start it with TVM_NUM_THREADS={spec.threads}")
        target = resolve_target(target, granted)
    return replace(spec, target=str(target), silent=set())


def name_of(spec: DeviceSpec) -> str:
    """Return the target's name, followed by the device's unless that is this machine's CPU."""
    target = parse_target(spec.target)
    return " on ".join(filter(None, [describe(target), gpu_of(target), "QEMU" if spec.emulated else spec.key]))


def _named(target: tvm.target.Target, gpu: str | None) -> tvm.target.Target:
    """Add the GPU's name to a target, so that records and reports say which one ran."""
    return tvm.target.Target(json.loads(str(target)) | {"model": str(gpu or "")})


def try_tiny_kernel(device: Device, target: str) -> None:
    """Serialise, build, run and check a kernel that doubles its input."""
    source, values = te.placeholder((64,)), np.arange(64, dtype="float32")
    doubled = te.compute((64,), lambda i: source[i] * 2, name="twice")
    sch = tvm.s_tir.Schedule(te.create_prim_func([source, doubled]))
    if is_gpu(parse_target(target)):
        sch.bind(sch.get_loops(sch.get_sblock("twice"))[0], "threadIdx.x")
    module = tvm.ir.load_json(tvm.ir.save_json(sch.mod))  # tuning needs this, which the wrong apache-tvm-ffi crashes on
    check(open_function(module, target, "default", [values], device).run(), [values * 2], 0)


class _Trial(DeviceService):
    takes_fewer_threads = True  # it is there to find out how many

    def run(self, target: str) -> tuple[str | None, int]:
        """Try the server, and return the name of its GPU, if the target is one, and the threads that it grants."""
        try_tiny_kernel(self.device, target)
        on_gpu = is_gpu(parse_target(target))
        return str(self.device.tensor(np.ones(1, "float32")).device.device_name or "") if on_gpu else None, self.granted
