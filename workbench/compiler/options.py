"""What a pass or a back end is told about the compilation."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import tvm

from workbench.common.precisions import Precision
from workbench.compiler.choices import Choices
from workbench.compiler.dump import Dump


@dataclass(frozen=True)
class Options:
    target: tvm.target.Target
    precision: Precision
    disabled: tuple[str, ...] = ()  # the names of optional passes
    dump: Dump | None = None
    state_count: int = 0  # of the buffers that each call updates
    choices: Choices = field(default_factory=Choices)
    grouped_weights: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # the network's
