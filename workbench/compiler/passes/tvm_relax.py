"""TVM's own Relax passes, in the groups that the pipelines name."""

from typing import Any

import tvm
from tvm import relax
from tvm.relax import transform

from workbench.compiler.options import Options
from workbench.runtime.targets import is_gpu


def tvm_pipeline(target: tvm.target.Target) -> Any:
    """The module with TVM's default passes for a target. TVM's own look-up of single stages fails."""
    if "adreno" in target.keys:
        return relax.backend.adreno.pipeline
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
    """On a GPU these schedule the kernels too. On a CPU nothing does."""
    target, pipeline = options.target, tvm_pipeline(options.target)
    dispatch, legalise = pipeline.library_dispatch_passes(target), pipeline.legalize_passes(target)
    if is_gpu(target):
        return [*dispatch, *legalise]
    # Some operators legalise to others, and a reshape is no kernel to be tuned.
    return [
        *dispatch,
        transform.LegalizeOps(),
        *legalise,
        transform.DeadCodeElimination(),
        transform.RewriteDataflowReshape(),
    ]
