"""Schedules a plan's kernels, from tuning records where there are any, and builds the program."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np
import tvm
from tvm import relax, s_tir

from workbench.common.errors import as_input_error
from workbench.compiler.backends.opencl_calls import launch_files
from workbench.compiler.ir import generic_pipeline, sizes_of
from workbench.compiler.kernels.kernel import Kernel
from workbench.compiler.options import CODE, RELAX
from workbench.compiler.pass_manager import loop_pass_context
from workbench.compiler.passes.allocation import noting_fresh_results, reusable_blocks
from workbench.compiler.plan import Plan
from workbench.compiler.symbolic import is_fixed, most, usual
from workbench.runtime.arrays import pack_weights
from workbench.runtime.calling import TensorSpec
from workbench.runtime.library import Library
from workbench.runtime.manifest import KernelInfo, Manifest
from workbench.runtime.program import Program
from workbench.runtime.ranges import MAX_ELEMENTS


def build(plan: Plan, tuned: Mapping[str, s_tir.Schedule] | None = None) -> Program:
    """Builds the plan's program. `tuned` gives the schedules that replace the default ones, by kernel name."""
    module, network, kernels, tuned = plan.module.clone(), plan.options.network, {}, tuned or {}
    for name, kernel in plan.kernels.items():
        function = (tuned[name] if name in tuned else kernel.default(plan.target)).mod["main"]
        module[name] = function.without_attr("global_symbol")
        sizes = [operand.bytes for operand in kernel.operands]
        # The bytes are unknown where a shape depends on data.
        work = {"flops": kernel.flops, "executed_flops": kernel.executed_flops, "bytes": sum(sizes) * all(sizes)}
        kernels[name] = KernelInfo(
            family=kernel.family,
            schedule="tuned" if name in tuned else _origin(kernel),
            **{key: usual(each) for key, each in work.items()},
            formulas={key: repr(each) for key, each in work.items() if not is_fixed(each)},
            function=tvm.ir.save_json(function),
        )
    if dump := plan.options.dump:
        dump.write("scheduled", RELAX, module.script())
    generic = generic_pipeline(plan.target)
    passes = generic.dataflow_lower_passes(plan.target) + generic.finalize_passes(plan.target)
    if not plan.in_order:  # TVM would reuse a block that only a branch not taken has allocated, and crash
        passes = [each for each in passes if each.info.name != "StaticPlanBlockMemory"]
    passes.insert([each.info.name for each in passes].index("LowerAllocTensor") + 1, reusable_blocks)
    passes.insert([each.info.name for each in passes].index("CallTIRRewrite") + 1, noting_fresh_results(fresh := []))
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
        ranges=network.ranges and replace(network.ranges, largest=_largest_sizes(plan)),
        fresh=fresh,
        disabled=list(plan.options.disabled),
    )
    library = Library(plan.target, built.mod, launch_files(plan.module["main"], plan.target, network.sizes))
    if dump:
        dump.write("generated", CODE, library.source())
    return Program(library, manifest, weights)


def _largest_sizes(plan: Plan) -> list[str]:
    """Returns the formulas for the tensors that some call could make too large for a kernel's addresses."""
    sizes = {
        each.size for kernel in plan.kernels.values() for each in kernel.operands if most(each.size) > MAX_ELEMENTS
    }
    return sorted(repr(size) for size in sizes if not any(other != size and other % size == 0 for other in sizes))


def _origin(kernel: Kernel) -> Literal["own", "fallback", "default"]:
    return "own" if kernel.is_own else "fallback" if kernel.is_fallback else "default"


def _spec(kind: relax.TensorType) -> TensorSpec | None:
    sizes = sizes_of(kind)
    return None if sizes is None else TensorSpec(shape=sizes, dtype=np.dtype(str(kind.dtype)).name)
