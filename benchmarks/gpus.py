"""What can be shown of the GPU schedules without a GPU. Nothing here is a time."""

import argparse
from collections.abc import Iterator
from typing import Any

import pandas as pd
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from benchmarks.common import models, publish
from benchmarks.cuda_on_cpu import emulate
from benchmarks.on_opencl import on_opencl
from workbench.compiler.build import build
from workbench.compiler.choices import DLIGHT_ROUTE
from workbench.compiler.ir import nodes_of
from workbench.compiler.kernels.gpu.opencl import lower
from workbench.compiler.kernels.gpu.traffic import count_traffic
from workbench.compiler.plan import Plan
from workbench.compiler.targets.names import PRESETS
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings, plan_of
from workbench.frontend.models.catalog import load_model
from workbench.frontend.models.sources import Source
from workbench.lab.devices.cuda import program_resources
from workbench.runtime.targets import is_gpu

MODELS = ("resnet18", "resnet50", "mobilenetv1", "vgg16", "inceptionv3", "bert")
BUILDS = [("sm_61", "float32"), *((arch, dtype) for arch in ("sm_80", "sm_90") for dtype in ("float32", "float16"))]


def is_tiled(function: tirx.PrimFunc) -> bool:
    """Whether its multiply-adds keep their sums in registers, and take an operand from a tile that was staged."""
    blocks = nodes_of(s_tir.SBlock, function.body)
    sums = [block for block in blocks if any(axis.iter_type == tirx.IterVar.CommReduce for axis in block.iter_vars)]
    staged = [[not region.source.scope().startswith("global") for region in block.reads] for block in sums]
    return any(len(reads) >= 3 and sum(reads) >= 2 for reads in staged)


def tiled_share(plan: Plan) -> float:
    tiled = [
        name
        for name, kernel in plan.kernels.items()
        if kernel.flops and is_tiled(kernel.default(plan.target).mod["main"])
    ]
    return sum(plan.kernels[site.kernel].flops for site in plan.sites if site.kernel in tiled) / plan.flops


def convolution_bytes(plan: Plan, as_fallback: bool = False) -> int:
    """Read from and written to global memory, before any cache. TVM's fallback gives each output a thread."""
    total = 0
    for name, kernel in plan.kernels.items():
        if kernel.flops and ("conv" in kernel.family or kernel.family == "depthwise"):
            fallback = dlight.gpu.Fallback().apply(kernel.workload(), plan.target, False) if as_fallback else None
            traffic = count_traffic(
                lower((fallback or kernel.default(plan.target)).mod["main"], plan.target, kernel.pipeline)
            )
            total += (traffic["global_read"] + traffic["global_written"]) * sum(
                site.kernel == name for site in plan.sites
            )
    return total


def _rows(model: Source, tiny: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each table's name with a row. A tiny run takes only the first target of each table."""
    count = 1 if tiny else None

    def plan_for(target: Any, dtype: str = "float32", **options: Any) -> Plan:
        return plan_of(model, Settings(resolve_target(target), dtype, **options))

    presets = [name for name in PRESETS if is_gpu(resolve_target(name))][:count]
    yield "tiled", {name: tiled_share(plan_for(name)) for name in presets}
    for arch, dtype in BUILDS[:count]:
        table = program_resources(build(plan_for({"kind": "cuda", "arch": arch}, dtype)))
        most = {name: table[name].max() for name in ("registers", "shared_bytes", "spill_bytes", "local_bytes")}
        on_tensor_cores = table.flops_share[table.tensor_cores].sum()
        yield (
            "nvrtc",
            {"arch": arch, "dtype": dtype, "launches": table.calls.sum(), **most, "tensor_cores": on_tensor_cores},
        )
    for target in ("opencl", "1080ti", "nvidia/nvidia-h100")[:count]:
        if ours := convolution_bytes(plan_for(target)):
            theirs = plan_for(target, algorithms=DLIGHT_ROUTE)
            fallback, dlights = convolution_bytes(theirs, as_fallback=True), convolution_bytes(theirs)
            yield (
                "traffic",
                {"target": target, "mb": ours / 1e6, "of_fallback": ours / fallback, "of_dlight": ours / dlights},
            )
    for target in ("opencl", "mali-t860")[:count]:
        error = model.example().check(on_opencl(build(plan_for(target)), model.inputs))
        yield "checked", {"target": target, "dtype": "float32", "on": "OpenCL", "error": error}
    for dtype in ("float32", "float16_acc32")[:count]:
        error = model.example(dtype).check(emulate(plan_for("nvidia/nvidia-h100", dtype), model.inputs, strict=False))
        yield "checked", {"target": "nvidia/nvidia-h100", "dtype": dtype, "on": "CUDA on the CPU", "error": error}


def main(arguments: argparse.Namespace) -> None:
    tables: dict[str, list[dict[str, Any]]] = {}
    for name in models(arguments, ["conv2d:4x6x6x4x1"] if arguments.tiny else MODELS):
        for table, row in _rows(load_model(name), arguments.tiny):
            print(name, table, row, flush=True)
            tables.setdefault(table, []).append({"model": name} | row)
    for table, rows in tables.items():
        publish(arguments, f"gpus_{table}", pd.DataFrame(rows))
