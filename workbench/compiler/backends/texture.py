"""Adreno GPUs: images in texels, kept in textures."""

from dataclasses import replace

import tvm

from workbench.compiler import pipelines
from workbench.compiler.backends.base import register
from workbench.compiler.backends.gpu import GpuBackend
from workbench.compiler.backends.whole_module import WholeModuleBackend
from workbench.compiler.kernels.function import FunctionKernel
from workbench.compiler.kernels.texture.texels import AdrenoKernel
from workbench.compiler.network import Network
from workbench.compiler.options import Options
from workbench.compiler.passes.texel_convolutions import has_convolution
from workbench.compiler.plan import Plan


@register
class TextureBackend(WholeModuleBackend):
    passes = pipelines.TEXTURE

    def accepts(self, target: tvm.target.Target) -> bool:
        return "adreno" in target.keys

    def kernel_kind(self, target: tvm.target.Target) -> type[FunctionKernel]:
        return AdrenoKernel

    def plan(self, network: Network, options: Options) -> Plan:
        if options.choices.takes_route("dlight"):
            options = replace(options, disabled=(*options.disabled, "weight_folding", "whole_texels"))
        elif not has_convolution(network.module):  # there are no images to keep in textures
            return GpuBackend().plan(network, options)
        return super().plan(network, options)
