"""A kernel as a MetaSchedule task: its workload, its design spaces, and a context for a strategy."""

import functools
import importlib.util
import logging
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from workbench.compiler.kernels.kernel import Kernel
from workbench.compiler.plan import Plan
from workbench.compiler.spaces.decisions import DecisionSpace, other_decisions, sampled
from workbench.compiler.spaces.workload import Workload
from workbench.compiler.targets.cpu import Cpu
from workbench.runtime.library import quiet_stderr
from workbench.runtime.ranges import value_of
from workbench.runtime.targets import for_llvm, is_gpu, triple_of

LOGGER = logging.getLogger("workbench.meta_schedule")
LOGGER.propagate = False
LOGGER.addHandler(logging.NullHandler())
LOGGER.setLevel(logging.INFO)


@derived_object
class MutateChoice(ms.mutator.PyMutator):
    """Changes one decision. TVM's mutators know only perfect tiles, and the workbench's tiles need not divide."""

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self._random = random.Random(int(context.rand_state))

    def apply(self, trace: s_tir.schedule.Trace, _: Any) -> s_tir.schedule.Trace | None:
        choices = [(each, others) for each in sampled(trace) if (others := other_decisions(trace, each))]
        if not choices:
            return None
        instruction, others = self._random.choice(choices)
        return trace.with_decision(instruction, self._random.choice(others), remove_postproc=True)

    def clone(self) -> ms.Mutator:
        return MutateChoice()


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    kernel: Kernel
    target: tvm.target.Target
    # The constant operands, and the size of all the model's weights: these decide how warm the caches are.
    weight_operands: tuple[int, ...] = ()
    model_weight_bytes: int = 0
    quantised_weights: Mapping[int, np.ndarray] | None = None
    calls: Sequence[Mapping[str, int]] = ({},)  # the sizes that it is tuned for, where they vary

    @functools.cached_property
    def module(self) -> tvm.IRModule:
        return tvm.IRModule({"main": self.kernel.workload()})

    @functools.cached_property
    def identity(self) -> int:
        return tvm_ffi.structural_hash(self.module)

    @functools.cached_property
    def design_spaces(self) -> list[s_tir.Schedule]:
        if self.kernel.stock_space:
            with quiet_stderr():  # TVM's pooling names a rule that TVM does not have
                return list(self.context(None, seed=1).generate_design_space())
        return self.kernel.design_spaces(self.target)

    @functools.cached_property
    def space_size(self) -> int:
        return DecisionSpace(self.design_spaces).size

    @functools.cached_property
    def workload(self) -> Workload:
        baseline = self.default().mod if self.kernel.has_rule else None
        weights = self.weight_operands, self.model_weight_bytes
        basics = (
            self.identity,
            self.module,
            str(for_llvm(self.target, self.kernel.needs_little_optimising)),
            self.kernel.pipeline,
        )
        return Workload(*basics, *weights, baseline, self.kernel.example(), self.quantised_weights, self.calls)

    def total(self, size: int) -> int:
        """Add up a measure of the kernel, such as its FLOPs, over the calls that it is tuned for."""
        return sum(value_of(repr(size), numbers) for numbers in self.calls)

    def default(self) -> s_tir.Schedule:
        return self.kernel.default(self.target)

    def context(self, strategy: ms.SearchStrategy | None, seed: int, threads: int = 1) -> ms.TuneContext:
        """Make a context without `TuneContext.__init__`, which spends a minute on importing intrinsics."""
        if self.kernel.stock_space:
            _import_intrinsics(self.target)
            space = ms.space_generator.PostOrderApply()
        else:
            space = ms.space_generator.ScheduleFn(
                lambda _: self.design_spaces, [], self.kernel.postprocs(self.target), {MutateChoice(): 1.0}
            )
        log = ms.logging.get_logging_func(LOGGER)
        context = ms._ffi_api.TuneContext(self.module, self.target, space, strategy, self.name, threads, seed, log)
        ms._ffi_api.TuneContextInitialize(context)
        return context


def _import_intrinsics(target: tvm.target.Target) -> None:
    """Import only this target's tensor intrinsics, which the stock rules for CUDA, AVX-512 and ARM need."""
    if target.kind.name != "cuda" and (is_gpu(target) or Cpu.of(target).registers <= 16):
        return
    kind = "cuda" if is_gpu(target) else "x86" if triple_of(target).startswith("x86") else "arm_cpu"
    if (package := "tvm.s_tir.tensor_intrin") not in sys.modules and (spec := importlib.util.find_spec(package)):
        sys.modules[package] = importlib.util.module_from_spec(spec)  # without running its `__init__`
        try:
            importlib.import_module(f"{package}.{kind}")
        finally:
            del sys.modules[package]


def extract_tasks(plan: Plan, calls: Sequence[Mapping[str, int]] = ({},)) -> dict[str, Task]:
    weight_bytes = sum(array.nbytes for array in plan.weights)
    sites = {site.kernel: site for site in plan.sites}
    return {
        name: Task(
            name, kernel, plan.target, sites[name].weight_operands, weight_bytes, sites[name].quantised_weights, calls
        )
        for name, kernel in plan.kernels.items()
    }
