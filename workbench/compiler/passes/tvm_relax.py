"""TVM's own Relax passes, in the groups that the pipelines name."""

from typing import Any

import tvm
from tvm import relax
from tvm.relax import transform

from workbench.compiler.options import Options
from workbench.runtime.targets import is_gpu


def generic_pipeline(target: tvm.target.Target) -> Any:
    """Returns the Python module with TVM's default passes for a CPU or a GPU. TVM's look-up of single stages fails."""
    return (relax.backend.gpu_generic if is_gpu(target) else relax.backend.cpu_generic).pipeline


def fold_constants(_: Options) -> list[Any]:
    return [transform.FoldConstant(), transform.CanonicalizeBindings(), transform.DeadCodeElimination()]


def dispatch_libraries(options: Options) -> list[Any]:
    return relax.backend.gpu_generic.pipeline.library_dispatch_passes(options.target)


def legalise(_: Options) -> list[Any]:
    return [transform.LegalizeOps(), transform.AnnotateTIROpPattern(), transform.FoldConstant()]


def fuse(_: Options) -> list[Any]:
    return [transform.FuseOps(), transform.FuseTIR()]


def stock(options: Options) -> list[Any]:
    """Returns TVM's default passes. On a GPU they also schedule the kernels, and on a CPU nothing does."""
    target = options.target
    pipeline = relax.backend.adreno.pipeline if "adreno" in target.keys else generic_pipeline(target)
    dispatch, legalise = pipeline.library_dispatch_passes(target), pipeline.legalize_passes(target)
    if is_gpu(target):
        return [*dispatch, *legalise]
    # Some operators legalise to others, and a reshape is no kernel to be tuned.
    tidy = [transform.DeadCodeElimination(), transform.RewriteDataflowReshape()]
    return [*dispatch, transform.LegalizeOps(), *legalise, *tidy]
