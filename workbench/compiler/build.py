"""Schedules a plan's kernels, from tuning records where there are any, and builds the program."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import tvm
from tvm import relax, s_tir

from workbench.common.errors import as_input_error
from workbench.compiler.backends.opencl_calls import launch_files
from workbench.compiler.choices import DIRECT, WINOGRAD, layer_key
from workbench.compiler.ir import generic_pipeline, sizes_of
from workbench.compiler.kernels.kernel import Kernel
from workbench.compiler.options import CODE, RELAX
from workbench.compiler.pass_manager import loop_pass_context
from workbench.compiler.plan import Plan
from workbench.runtime.arrays import pack_weights
from workbench.runtime.library import Library
from workbench.runtime.manifest import KernelInfo, Manifest, TensorSpec
from workbench.runtime.program import Program


def build(plan: Plan, tuned: Mapping[str, s_tir.Schedule] | None = None) -> Program:
    """Builds the plan's program. `tuned` gives the schedules that replace the default ones, by kernel name."""
    module, network, kernels, tuned = plan.module.clone(), plan.options.network, {}, tuned or {}
    for name, kernel in plan.kernels.items():
        function = (tuned[name] if name in tuned else kernel.default(plan.target)).mod["main"]
        module[name] = function.without_attr("global_symbol")
        sizes = [operand.bytes for operand in kernel.operands]
        kernels[name] = KernelInfo(
            family=kernel.family,
            schedule="tuned" if name in tuned else _origin(kernel),
            flops=kernel.flops,
            executed_flops=kernel.executed_flops,
            bytes=sum(sizes) if all(sizes) else 0,  # unknown where a shape depends on data
            function=tvm.ir.save_json(function),
        )
    if dump := plan.options.dump:
        dump.write("scheduled", RELAX, module.script())
    generic = generic_pipeline(plan.target)
    passes = generic.dataflow_lower_passes(plan.target) + generic.finalize_passes(plan.target)
    if not plan.in_order:  # TVM would reuse a block that only a branch not taken has allocated, and crash
        passes = [each for each in passes if each.info.name != "StaticPlanBlockMemory"]
    pipeline = next((kernel.pipeline for kernel in plan.kernels.values()), "default")
    with (
        as_input_error("model: TVM cannot generate code for it", RuntimeError, ValueError, TypeError),
        loop_pass_context(plan.passes, plan.options),
        plan.target,  # or CUDA is compiled for this machine's GPU
    ):
        built = tvm.compile(module, plan.target, relax_pipeline=tvm.transform.Sequential(passes), tir_pipeline=pipeline)
    parameters = list(plan.module["main"].params)
    weights, layout = pack_weights([*network.state.values(), *plan.weights])
    manifest = Manifest(
        target=str(plan.target),
        pipeline=pipeline,
        inputs=[_spec(variable.ty) for variable in parameters[: len(parameters) - len(layout)]],
        weights=layout,
        kernels=kernels,
        sites=[(site.kernel, site.layers, site.shapes) for site in plan.sites],
        in_order=plan.in_order,
        fixed={number: array.tolist() for number, array in network.fixed.items()},
        state=list(network.state),
        watched=list(network.watched),
        packings={
            layer_key(each.kind, layer): each.taken
            for each in plan.choices.values()
            for layer in sorted(each.layers)
            if each.kind == WINOGRAD and each.taken != DIRECT
        },
        disabled=list(plan.options.disabled),
    )
    library = Library(plan.target, built.mod, launch_files(plan.module["main"], plan.target))
    if dump:
        dump.write("generated", CODE, library.source())
    return Program(library, manifest, weights)


def _origin(kernel: Kernel) -> Literal["own", "fallback", "default"]:
    return "own" if kernel.is_own else "fallback" if kernel.is_fallback else "default"


def _spec(kind: relax.TensorType) -> TensorSpec | None:
    sizes = sizes_of(kind)
    return None if sizes is None else TensorSpec(shape=sizes, dtype=np.dtype(str(kind.dtype)).name)
