"""Schedules a plan's kernels, from tuning records where there are any, and builds the program."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

import numpy as np
import tvm
from tvm import relax, s_tir, tirx

from workbench.common.errors import as_input_error
from workbench.common.host import core_count
from workbench.compiler.backends.opencl_calls import launch_files
from workbench.compiler.ir import generic_pipeline, module_pass, sizes_of
from workbench.compiler.kernels.cpu.kernel import PIPELINE
from workbench.compiler.kernels.kernel import Kernel
from workbench.compiler.machine_code import Parts, suits_parts
from workbench.compiler.options import CODE, RELAX
from workbench.compiler.pass_manager import loop_pass_context
from workbench.compiler.passes.allocation import noting_fresh_results, reusable_blocks, shared_views
from workbench.compiler.plan import Plan
from workbench.compiler.symbolic import is_fixed, most, usual
from workbench.runtime.arrays import pack_weights
from workbench.runtime.calling import TensorSpec
from workbench.runtime.library import Library
from workbench.runtime.manifest import KernelInfo, Manifest
from workbench.runtime.program import Program
from workbench.runtime.ranges import MAX_ELEMENTS
from workbench.runtime.targets import for_llvm


def build(plan: Plan, tuned: Mapping[str, s_tir.Schedule] | None = None) -> Program:
    """Builds the plan's program. `tuned` gives the schedules that replace the default ones, by kernel name."""
    network, kernels = plan.options.network, dict[str, KernelInfo]()
    pipeline = next((kernel.pipeline for kernel in plan.kernels.values()), "default")
    needs_little = all(kernel.needs_little_optimising for kernel in plan.kernels.values())

    def scheduled(name: str, kernel: Kernel) -> tirx.PrimFunc:
        own = (tuned or {}).get(name)
        function = (own or kernel.default(plan.target)).mod["main"]
        kernels[name] = _info(kernel, function, is_tuned=own is not None)
        return function.without_attr("global_symbol")

    with ThreadPoolExecutor(core_count()) as pool:  # for LLVM and for copying, neither of which holds Python's lock
        packing = pool.submit(pack_weights, [*network.state.values(), *plan.weights])
        library, fresh = _library(plan, scheduled, for_llvm(plan.target, needs_little), pipeline, pool)
    weights, layout = packing.result()
    parameters = list(plan.module["main"].params)
    manifest = Manifest(
        target=str(plan.target),
        pipeline=pipeline,
        needs_little_optimising=needs_little,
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
        any_alignment=pipeline == PIPELINE,
        disabled=list(plan.options.disabled),
    )
    if dump := plan.options.dump:
        dump.write("generated", CODE, library.source())
    return Program(library, manifest, weights)


def _library(
    plan: Plan,
    scheduled: Callable[[str, Kernel], tirx.PrimFunc],
    target: tvm.target.Target,
    pipeline: str,
    pool: Executor,
) -> tuple[Library, list[int]]:
    """Returns the program's code, and the numbers of the results that own their memory."""
    module, dump, fresh = plan.module.clone(), plan.options.dump, list[int]()
    generic = generic_pipeline(target)
    passes = generic.dataflow_lower_passes(target) + generic.finalize_passes(target)
    if not plan.in_order:  # TVM would reuse a block that only a branch not taken has allocated, and crash
        passes = [each for each in passes if each.info.name != "StaticPlanBlockMemory"]
    added = {"CallTIRRewrite": [noting_fresh_results(fresh)], "LowerAllocTensor": [reusable_blocks, shared_views]}
    passes = [step for each in passes for step in (each, *added.get(each.info.name, ()))]
    # A dump shows all the kernels after each pass.
    parts = (
        Parts(target, pipeline, len(plan.kernels), pool)
        if suits_parts(target, len(plan.kernels)) and not dump
        else None
    )

    @contextlib.contextmanager
    def lowering() -> Iterator[None]:
        with (
            as_input_error("model: TVM cannot generate code for it", RuntimeError, ValueError, TypeError),
            loop_pass_context(plan.passes, plan.options),
            target,  # or CUDA is compiled for this machine's GPU
        ):
            yield

    for name, kernel in plan.kernels.items():
        module[name] = function = scheduled(name, kernel)
        if parts:
            with lowering():
                parts.add(name, function)
    if dump:
        dump.write("scheduled", RELAX, module.script())
    with lowering():
        steps = tvm.transform.Sequential([*passes, module_pass(parts.take_kernels)] if parts else passes)
        built = tvm.compile(module, target, relax_pipeline=steps, tir_pipeline=pipeline)
        code = parts.finished() if parts else []
    files = launch_files(plan.module["main"], plan.target, plan.options.network.sizes)
    return Library(plan.target, built.mod, files, code), fresh


def _info(kernel: Kernel, function: tirx.PrimFunc, is_tuned: bool) -> KernelInfo:
    sizes = kernel.operand_bytes
    # The bytes are unknown where a shape depends on data.
    work = {"flops": kernel.flops, "executed_flops": kernel.executed_flops, "bytes": sum(sizes) * all(sizes)}
    return KernelInfo(
        family=kernel.family,
        schedule="tuned" if is_tuned else _origin(kernel),
        **{key: usual(each) for key, each in work.items()},
        formulas={key: repr(each) for key, each in work.items() if not is_fixed(each)},
        function=tvm.ir.save_json(function),
    )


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
