"""What NVIDIA's compiler says of each CUDA kernel. No GPU is needed."""

import math
import re
from collections.abc import Mapping

import pandas as pd
import tvm
import tvm_ffi

from workbench.compiler.ir import before_packing
from workbench.lab.devices.cuda_occupancy import occupancy
from workbench.runtime import nvrtc
from workbench.runtime.program import Program

RESOURCES = [
    *("function", "threads", "registers", "shared_bytes", "spill_bytes", "local_bytes", "tensor_cores"),
    *("modelled_occupancy", "limited_by"),
]
DYNAMIC_SHARED = "tirx.use_dyn_shared_memory"


def kernel_resources(source: str, architecture: str, dynamic_shared: Mapping[str, int] | None = None) -> pd.DataFrame:
    """Return a row for each `__global__` function. Raise RunError if NVRTC is missing or refuses the source.

    Registers, spills (the bytes stored) and local memory are a thread's; shared memory is a block's. The source does
    not tell the size of `extern __shared__` arrays, so `dynamic_shared` gives it, by function.
    """
    compiled = nvrtc.compile_source(source, architecture)
    reports = _sections(r"Compiling entry function '(\w+)'", compiled.log)
    rows = []
    for name, ptx in _sections(r"\.entry (\w+)", compiled.ptx).items():
        registers, shared, spills, local = (
            int(found[1]) if (found := re.search(rf"(\d+) {what}", reports[name])) else 0
            for what in ("registers", "bytes smem", "bytes spill stores", "bytes stack frame")
        )
        shared += (dynamic_shared or {}).get(name, 0)
        bounds = re.search(r"\.maxntid ([\d, ]+)", ptx)  # TVM leaves them out for a single thread
        threads = math.prod(map(int, bounds[1].split(","))) if bounds else 1
        tensor_cores = bool(re.search(r"\b(wg)?mma\.(sync|mma_async)", ptx))
        modelled = occupancy(architecture, threads, registers, shared) or (math.nan, None)
        rows.append((name, threads, registers, shared, spills, local, tensor_cores, *modelled))
    return pd.DataFrame(rows, columns=RESOURCES)


def program_resources(program: Program, architecture: str | None = None) -> pd.DataFrame:
    """Return `kernel_resources` with each function's `kernel`, `layers`, `calls` and `flops_share`, largest first.

    Where a kernel launches several functions, its FLOPs go to the one on tensor cores, or with the most registers.
    """
    manifest, launches = program.manifest, _launches(program)
    shared = {function: size for function, (_, size) in launches.items()}
    table = kernel_resources(program.source(), architecture or program.target.attrs["arch"], shared)
    kernels = [launches[function][0] for function in table.function]
    sites = [[layers for kernel, layers, _ in manifest.sites if kernel == name] for name in kernels]
    table = table.assign(
        kernel=kernels,
        layers=[", ".join(dict.fromkeys(layer for layers in each for layer in layers)) for each in sites],
        calls=list(map(len, sites)),
    )
    is_main = ~table.sort_values(["tensor_cores", "registers"], ascending=False).kernel.duplicated()
    flops = table.calls * [manifest.kernels[name].flops for name in kernels] * is_main
    table = table.assign(flops_share=flops / max(manifest.flops, 1))
    return table.sort_values("flops_share", ascending=False, kind="stable", ignore_index=True)


def _sections(heading: str, text: str) -> dict[str, str]:
    parts = re.split(heading, text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def _launches(program: Program) -> dict[str, tuple[str, int]]:
    """Return, for each device function, the kernel that launches it and its bytes of dynamic shared memory."""
    manifest, found = program.manifest, {}
    lowered = before_packing(manifest.kernel_module(), program.target, manifest.pipeline)
    for kernel in manifest.kernels:
        calls: list[tvm.ir.Call] = []
        tvm_ffi.structural_walk(lowered[kernel].body, (tvm.ir.Call, calls.append))
        for call in calls:
            if getattr(getattr(call, "op", None), "name", "") == "tirx.call_ffi_kernel":
                is_dynamic = DYNAMIC_SHARED in call.attrs.launch_params
                found[call.args[0].value] = kernel, getattr(call.args[-1], "value", 0) if is_dynamic else 0
    return found
