"""A network cut into kernels: Relax that calls unscheduled TensorIR. Its kernels are the tuning tasks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tvm

from workbench.compiler.choices import Choice
from workbench.compiler.kernels.kernel import Kernel
from workbench.compiler.network import Network
from workbench.compiler.options import Options
from workbench.compiler.pass_manager import Pass
from workbench.compiler.sites import Site, sequences_in


@dataclass(frozen=True)
class Plan:
    module: tvm.IRModule  # `main` takes the inputs, then the weights
    options: Options
    passes: Sequence[Pass]  # its back end's
    kernels: dict[str, Kernel]
    sites: list[Site]
    weights: list[np.ndarray]
    network: Network

    @property
    def target(self) -> tvm.target.Target:
        return self.options.target

    @property
    def in_order(self) -> bool:
        """Whether each site runs once, in the order listed."""
        return len(sequences_in(self.module)) == 1

    @property
    def choices(self) -> dict[str, Choice]:
        return self.options.choices.made

    @property
    def algorithms(self) -> dict[str, str]:
        return {key: choice.taken for key, choice in self.choices.items()}

    @property
    def calls(self) -> Counter[str]:
        return Counter(site.kernel for site in self.sites)

    @property
    def flops(self) -> int:
        return sum(self.kernels[site.kernel].flops for site in self.sites)
