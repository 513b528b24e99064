"""A Relax module as a source. Its reference is the same module, compiled by stock TVM."""

import functools
from dataclasses import replace

import numpy as np
import tvm

from workbench.compiler.backends.stock import StockBackend
from workbench.compiler.network import Network
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings, build_unchecked
from workbench.frontend.models.sources import Source
from workbench.runtime.checking import Arrays, Outputs
from workbench.runtime.program import Program


class RelaxSource(Source):
    has_intermediates = False

    def __init__(self, network: Network, inputs: Arrays) -> None:
        super().__init__("main", inputs)
        self._network = network

    def identity(self) -> list[str | np.ndarray]:
        weights = (item for pair in sorted(self._network.params.items(), key=lambda pair: pair[0]) for item in pair)
        return [tvm.ir.save_json(self._network.module), *weights]

    def import_network(self) -> Network:
        return replace(self._network, module=self.kernels.in_module(self._network.module))

    def run(self, inputs: Arrays) -> Outputs:
        return self._stock.run(*inputs)

    @functools.cached_property
    def _stock(self) -> Program:
        return build_unchecked(self, Settings(resolve_target(), backend=StockBackend()), self._network)
