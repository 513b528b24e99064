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
from workbench.lab.devices.device_worker import DeviceService, DeviceWorker, on_device
from workbench.lab.devices.opencl.drivers import device_facts
from workbench.lab.devices.options import Devices
from workbench.lab.devices.rpc.tracker import Tracker
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.trials.calling import open_function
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

    def job(worker: DeviceWorker[_TinyKernel]) -> tuple[str | None, int]:
        return worker.call(_TinyKernel.try_kernel, spec.target, timeout=spec.timeout_for()), worker.granted_threads

    try:
        gpu, granted = on_device(spec, _TinyKernel, job)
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


class _TinyKernel(DeviceService):
    takes_fewer_threads = True  # it is there to find out how many

    def try_kernel(self, target: str) -> str | None:
        """Run and check a kernel that doubles its input. Return the device's name if it is a GPU."""
        source, values = te.placeholder((64,)), np.arange(64, dtype="float32")
        doubled = te.compute((64,), lambda i: source[i] * 2, name="twice")
        sch = tvm.s_tir.Schedule(te.create_prim_func([source, doubled]))
        if on_gpu := is_gpu(parse_target(target)):
            sch.bind(sch.get_loops(sch.get_sblock("twice"))[0], "threadIdx.x")
        check(open_function(sch.mod, target, "default", [values], self.device).run(), [values * 2], 0)
        return str(self.device.tensor(values).device.device_name or "") if on_gpu else None
