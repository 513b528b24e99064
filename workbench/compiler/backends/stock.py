"""TVM's own pipeline, on any target: the baseline `stock_tvm`, and the reference for a Relax module."""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from workbench.compiler.backends.base import WholeModuleBackend
from workbench.compiler.ir import generic_pipeline
from workbench.compiler.kernels.function import FunctionKernel
from workbench.compiler.kernels.texture.lowering import STOCK_TEXTURE_PIPELINE
from workbench.compiler.options import Options
from workbench.compiler.pass_manager import RelaxPass
from workbench.runtime.targets import is_gpu


@dataclass(frozen=True)
class _StockTextureKernel(FunctionKernel):
    pipeline = STOCK_TEXTURE_PIPELINE  # as TVM ships it, its lowering of textures gives wrong code


def _default_passes(options: Options) -> list[Any]:
    """Returns TVM's default passes. On a GPU they also schedule the kernels, and on a CPU nothing does."""
    target = options.target
    pipeline = relax.backend.adreno.pipeline if "adreno" in target.keys else generic_pipeline(target)
    dispatch, legalise = pipeline.library_dispatch_passes(target), pipeline.legalize_passes(target)
    if is_gpu(target):
        return [*dispatch, *legalise]
    # Some operators legalise to others, and a reshape is no kernel to be tuned.
    tidy = [relax.transform.DeadCodeElimination(), relax.transform.RewriteDataflowReshape()]
    return [*dispatch, relax.transform.LegalizeOps(), *legalise, *tidy]


class StockBackend(WholeModuleBackend):
    """It is not registered, so it runs only where it is asked for."""

    passes = (RelaxPass("stock", "Runs TVM's default pipeline for the target", _default_passes),)

    def kernel_of(self, name: str, function: tvm.tirx.PrimFunc, target: tvm.target.Target) -> FunctionKernel:
        return (_StockTextureKernel if "texture" in target.keys else FunctionKernel).of(name, function)
