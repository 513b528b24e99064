"""Checks CUDA source with NVIDIA's compiler, and reports each kernel's resources. No GPU is needed."""

import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import tvm

from workbench.common.host import find_tool, run_tool
from workbench.compiler.ir import before_packing, nodes_of, op_name
from workbench.compiler.kernels.kernel import ceil_div
from workbench.runtime import nvrtc
from workbench.runtime.program import Program

RESOURCES = [
    *("function", "threads", "registers", "shared_bytes", "spill_bytes", "local_bytes", "tensor_cores"),
    *("modelled_occupancy", "limited_by"),
]
DYNAMIC_SHARED = "tirx.use_dyn_shared_memory"
WARP, REGISTERS, REGISTER_UNIT = 32, 65536, 256


class Multiprocessor(NamedTuple):
    threads: int
    blocks: int
    shared_kib: int
    partitions: int = 4  # each has its own share of the registers
    block_registers: int = REGISTERS


# The limits in `arch_traits.h` of NVIDIA's libcu++, which starts at sm_60; sm_52 is taken to be like sm_61.
MULTIPROCESSORS = {
    52: Multiprocessor(2048, 32, 96),
    60: Multiprocessor(2048, 32, 64, partitions=2),
    61: Multiprocessor(2048, 32, 96),
    62: Multiprocessor(2048, 32, 64, block_registers=32768),
    70: Multiprocessor(2048, 32, 96),
    75: Multiprocessor(1024, 16, 64),
    80: Multiprocessor(2048, 32, 164),
    86: Multiprocessor(1536, 16, 100),
    87: Multiprocessor(1536, 16, 164),
    89: Multiprocessor(1536, 24, 100),
    90: Multiprocessor(2048, 32, 228),
    100: Multiprocessor(2048, 32, 228),
    103: Multiprocessor(2048, 32, 228),
    120: Multiprocessor(1536, 24, 100),
    121: Multiprocessor(1536, 24, 100),
}


def check_cuda(source: str, architecture: str) -> str:
    """Compile CUDA source, which TVM writes but never checks. Return a sentence that says what was checked."""
    if nvrtc.knows(architecture):
        nvrtc.compile_source(source, architecture)
        return f"{nvrtc.name()} accepts the source for {architecture}"
    if not find_tool("nvcc"):
        reason = nvrtc.reason_missing() or f"{nvrtc.name()} does not know {architecture}"
        return f"its CUDA source is unchecked, since there is no nvcc, and {reason}"
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kernels.cu").write_text(source)
        known = run_tool("nvcc", "--list-gpu-code", folder=Path(scratch)).split()
        is_known = architecture.rstrip("af") in known  # sm_90a is sm_90 with more instructions
        flags = [f"-arch={architecture}"] if is_known else []
        run_tool("nvcc", "--ptx", *flags, "kernels.cu", folder=Path(scratch))
    if is_known:
        return f"nvcc accepts the source for {architecture}"
    return f"this nvcc does not know {architecture}, and accepts the source for its default architecture"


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


def occupancy(architecture: str, threads: int, registers: int, shared_bytes: int) -> tuple[float, str] | None:
    """Return the share of a multiprocessor's warps that fit and what limits it, or None for an unknown architecture.

    A share of 0 means that one block is too large to be launched. Sizes are rounded as in CUDA's `cuda_occupancy.h`.
    """
    number = int(architecture.removeprefix("sm_").rstrip("af"))
    if not (limits := MULTIPROCESSORS.get(number)):
        return None
    warps, per_warp = ceil_div(threads, WARP), _round_up(max(registers, 1) * WARP, REGISTER_UNIT)
    # From sm_80 on, the driver keeps a KiB of each block's.
    shared = _round_up(shared_bytes + 1024, 128) if number >= 80 else _round_up(shared_bytes, 256)
    registers_fit = per_warp * _round_up(warps, 4) <= limits.block_registers
    shared_fits = number >= 70 or shared <= 48 * 1024
    blocks = {
        "threads": limits.threads // WARP // warps,
        "blocks": limits.blocks,
        "registers": REGISTERS // limits.partitions // per_warp * limits.partitions // warps * registers_fit,
        "shared memory": limits.shared_kib * 1024 // max(shared, 1) * shared_fits,
    }
    limit = min(blocks, key=blocks.__getitem__)
    return blocks[limit] * warps * WARP / limits.threads, limit


def _round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def _sections(heading: str, text: str) -> dict[str, str]:
    parts = re.split(heading, text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def _launches(program: Program) -> dict[str, tuple[str, int]]:
    """Return, for each device function, the kernel that launches it and its bytes of dynamic shared memory."""
    manifest, found = program.manifest, {}
    lowered = before_packing(manifest.kernel_module(), program.target, manifest.pipeline)
    for kernel in manifest.kernels:
        for call in nodes_of(tvm.ir.Call, lowered[kernel].body):
            if op_name(call) == "tirx.call_ffi_kernel":
                is_dynamic = DYNAMIC_SHARED in call.attrs.launch_params
                found[call.args[0].value] = kernel, getattr(call.args[-1], "value", 0) if is_dynamic else 0
    return found
