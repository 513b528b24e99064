"""What the GPU kernels share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir

from workbench.compiler.kernels.access import Access
from workbench.compiler.kernels.expressions import Apply, Formula, Load, Result, Scalar, Store, accesses
from workbench.compiler.kernels.kernel import SketchedKernel, choose
from workbench.compiler.symbolic import most, usual
from workbench.compiler.targets.gpu import Gpu

PIPELINE = "workbench-gpu"  # exports store this name. `compiler/pipelines.py` registers its passes
LANES = 4
FLOATS = ("float32", "float16")
# TVM's code generators all have vector forms of these. Those of comparisons and integers are not dependable.
VECTOR_OPERATORS = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum"),
    *("sqrt", "exp", "tanh", "erf", "sigmoid", "astype"),
)


@dataclass(frozen=True)
class GpuKernel(SketchedKernel):
    """Its schedules number blocks along `blockIdx.x` alone, since the other axes of a grid end at 65,535."""

    pipeline = PIPELINE

    def hardware(self, target: tvm.target.Target) -> Gpu:
        return Gpu.of(target)

    def postprocs(self, target: tvm.target.Target) -> list[Any]:
        from tvm.s_tir import meta_schedule  # slow to import, and only a search needs it

        return [meta_schedule.postproc.VerifyGPUCode()]

    def lanes(self, store: Store, columns: int) -> int:
        """The widest vectors in which a store can be made along the last axis, of this many columns."""

        def fits(lanes: int) -> bool:
            reads = [each for each in accesses(store.formula) if each.dims]
            walks = [each for each in reads if each.dims[-1][1] or each.dims[-1][0] % lanes]  # others repeat a value
            return columns % lanes == 0 and all(is_aligned(each, lanes) for each in (store.target, *walks))

        is_plain = self.operands[-1].dtype in FLOATS and _has_vector_form(store.formula)
        return next((lanes for lanes in (LANES, 2) if is_plain and fits(lanes)), 1)


def power_of_two(size: int) -> int:
    """Returns the smallest power of two that is at least `size`, in any call."""
    return 1 << (most(size) - 1).bit_length()


def powers_of_two(least: int, most: int) -> list[int]:
    return [1 << bits for bits in range(most.bit_length()) if 1 << bits >= min(least, most)]


def is_aligned(access: Access, lanes: int) -> bool:
    """Whether each run of this many steps is one aligned vector. A GPU faults on any other."""
    *outer, (size, stride) = access.dims or [(1, 1)]
    return stride == 1 and not any(each % lanes for each in (size, access.start, *(step for _, step in outer)))


def _has_vector_form(formula: Formula) -> bool:
    match formula:
        case Result():
            return True
        case Scalar(_, dtype) | Load(_, dtype):
            return dtype in FLOATS
        case Apply(operator, arguments, "float32"):
            return operator in VECTOR_OPERATORS and all(map(_has_vector_form, arguments))
    return False


def thread_each(sch: s_tir.Schedule, loops: Sequence[Any], count: int, gpu: Gpu) -> Any:
    """Gives each of these loops' `count` steps a thread, and returns the loop over a block's threads."""
    sizes = powers_of_two(32, min(gpu.threads, 256, power_of_two(count)))
    default = max((size for size in sizes if size * 2 * gpu.processors <= usual(count)), default=min(64, sizes[-1]))
    block, thread = sch.split(sch.fuse(*loops), [None, choose(sch, sizes, default)])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    return thread
