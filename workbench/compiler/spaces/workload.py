"""All that a worker needs to check and time the schedules of one kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tvm

from workbench.compiler.ir import parameters_at
from workbench.runtime.example import Example


@dataclass(frozen=True)
class Workload:
    identity: int
    module: tvm.IRModule  # unscheduled. Built by stock TVM for this machine, it is the reference
    target: str
    pipeline: str
    weight_operands: tuple[int, ...] = ()
    model_weight_bytes: int = 0
    # A good schedule that is timed in turns with every candidate. A shared machine's speed drifts by more than
    # candidates differ, so a latency is the ratio to this one, times its latency when the search began.
    # Without one, an earlier candidate serves.
    baseline: tvm.IRModule | None = None
    example: Example | None = None  # in place of random inputs and that reference
    quantised_weights: Mapping[int, np.ndarray] | None = None  # the model's own, by operand
    # Where its sizes vary: those of each call that it is checked and timed on. A latency is their sum.
    calls: Sequence[Mapping[str, int]] = ({},)

    @property
    def operand_bytes(self) -> int:
        parameters = (each for numbers in self.calls for each in parameters_at(self.module["main"], numbers))
        buffers = (each for each in parameters if not isinstance(each, int))
        return sum(int(np.prod([int(size) for size in each.shape])) * each.dtype.itemsize for each in buffers)
