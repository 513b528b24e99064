"""Chooses the target, the device and the lowering passes for a user's kernel."""

import re

import tvm
from tvm import tirx

from workbench.common.errors import InputError, NoDeviceError
from workbench.compiler.kernels import hvx
from workbench.compiler.kernels.cpu.kernel import PIPELINE
from workbench.compiler.kernels.texture.lowering import TEXTURE_PIPELINE
from workbench.compiler.targets.resolving import TargetLike, resolve_target
from workbench.lab.devices.emulators import arm
from workbench.lab.devices.finding import find_device_spec
from workbench.lab.devices.options import Devices
from workbench.lab.devices.spec import DeviceSpec
from workbench.runtime.targets import is_gpu, is_hexagon


def kernel_target(target: TargetLike, threads: int | None) -> tvm.target.Target:
    """Resolve a program's target, or `hexagon` or `hexagon-v73`, which use one thread by default."""
    found = isinstance(target, str) and re.fullmatch(r"(?:qcom/)?hexagon(?:[- ]?(v\d+))?", target.strip().lower())
    if found:
        if (version := found[1] or "v68") not in hvx.ARCHITECTURES:
            raise InputError(f"target: Hexagon's version must be one of {', '.join(hvx.ARCHITECTURES)}, got {version}")
        return resolve_target(hvx.hexagon_target(version, True), 1 if threads is None else threads)
    return resolve_target(target, threads)


def find_place(target: tvm.target.Target, devices: Devices, fixed_threads: bool) -> DeviceSpec | str:
    """Return the device, or else an emulator, or else the reason why the kernel can only be compiled."""
    try:
        return find_device_spec(target, devices, fixed_threads)
    except NoDeviceError as error:
        if is_hexagon(target) or not arm.reason_not_emulated(target):
            return DeviceSpec(str(target), emulated=True)
        return error.reason


def pipeline_for(function: tirx.PrimFunc, target: tvm.target.Target) -> str:
    if not is_gpu(target):
        return PIPELINE
    return TEXTURE_PIPELINE if any("texture" in buffer.scope() for buffer in function.params) else "default"
