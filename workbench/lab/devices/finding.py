"""Finds the device for a target, and tries an RPC device with a tiny kernel before any long work begins."""

import itertools
import json
from collections.abc import Callable
from typing import Any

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
from workbench.runtime.checking import check
from workbench.runtime.runnable import require_runnable
from workbench.runtime.targets import describe, gpu_of, is_gpu, parse_target, threads_of


def find_device_spec(
    target: tvm.target.Target, given: Devices, fixed_threads: bool, notify: Callable[[str], None] = print
) -> DeviceSpec:
    """Unless its threads are fixed, the result's target has as many as the server grants.

    Without an `rpc_key`, a target that this machine cannot run raises NoDeviceError.
    """
    if not given.rpc_key:
        if target.kind.name != "opencl":
            require_runnable(target)
            target = _named(target, _gpu_name(tvm.device(target.kind.name))) if is_gpu(target) else target
        elif "mali" in target.keys and not given.opencl_device:
            raise NoDeviceError("a Mali GPU needs an rpc_key, or an opencl_device to stand in for it")
        else:
            target = _named(target, device_facts(given.opencl_device).name)
        return DeviceSpec(str(target), opencl_device=given.opencl_device, notify=notify)
    (tracker := Tracker(given.rpc_host, given.rpc_port)).require(given.rpc_key)

    def on_tracker(target: tvm.target.Target) -> DeviceSpec:
        assert given.rpc_key
        return DeviceSpec(str(target), tracker, given.rpc_key, given.rpc_timeout, notify=notify)

    def job(worker: DeviceWorker[_TinyKernel]) -> tuple[str, int]:
        gpu = worker.call(_TinyKernel.try_kernel, str(target), timeout=worker.spec.timeout_for())
        return gpu, worker.granted_threads

    try:
        gpu, granted = on_device(on_tracker(target), _TinyKernel, job)
    except WorkerError as error:
        raise RunError(f"rpc_key: {given.rpc_key} cannot run {describe(target)}: {error}") from error
    if is_gpu(target):
        return on_tracker(_named(target, gpu))
    if granted == threads_of(target):
        return on_tracker(target)
    if fixed_threads:
        raise InputError(
            f"threads: the server grants only {granted}; start it with TVM_NUM_THREADS={threads_of(target)}"
        )
    return on_tracker(resolve_target(target, granted))


def name_of(spec: DeviceSpec) -> str:
    """The target, and the device where that is not this machine's own CPU."""
    target = parse_target(spec.target)
    return " on ".join(filter(None, [describe(target), gpu_of(target), spec.key, "QEMU" * spec.emulated]))


def _named(target: tvm.target.Target, gpu: str) -> tvm.target.Target:
    """A target says only what kind of GPU it is for. Records and reports should say which one ran."""
    return tvm.target.Target(json.loads(str(target)) | {"model": gpu})


def _gpu_name(device: Any) -> str:
    return str(device.device_name or "")


class _TinyKernel(DeviceService):
    takes_fewer_threads = True  # it is there to find out how many

    def try_kernel(self, target: str) -> str:
        """Returns the name of the GPU, if it is one."""
        source = te.placeholder((64,))
        sch = tvm.s_tir.Schedule(
            te.create_prim_func([source, te.compute((64,), lambda i: source[i] * 2, name="twice")])
        )
        if is_gpu(parsed := parse_target(target)):
            sch.bind(sch.get_loops(sch.get_sblock("twice"))[0], "threadIdx.x")
        device, values = self.device, np.arange(64, dtype="float32")
        kernel, tensors = device.load(device.build(sch.mod, parsed, "default")), [*map(device.tensor, (values, values))]
        device.timed(kernel, "main", itertools.repeat(tensors))()
        check([tensors[1].numpy()], [values * 2], 0)
        return _gpu_name(tensors[0].device) if is_gpu(parsed) else ""
