"""TVM's own pipeline, on any target: the baseline `stock_tvm`, and the reference for a Relax module."""

from dataclasses import dataclass

import tvm

from workbench.compiler import pipelines
from workbench.compiler.backends.whole_module import WholeModuleBackend
from workbench.compiler.kernels.function import FunctionKernel
from workbench.compiler.kernels.texture.lowering import STOCK_TEXTURE_PIPELINE


@dataclass(frozen=True)
class _StockTextureKernel(FunctionKernel):
    pipeline = STOCK_TEXTURE_PIPELINE  # as TVM ships it, its lowering of textures gives wrong code


class StockBackend(WholeModuleBackend):
    """It is not registered, so it runs only where it is asked for."""

    passes = pipelines.STOCK

    def kernel_kind(self, target: tvm.target.Target) -> type[FunctionKernel]:
        return _StockTextureKernel if "texture" in target.keys else FunctionKernel
