"""Tasks for the tests of search."""

import functools

import numpy as np
import torch

from workbench.compiler.backends.stock import StockSpaceBackend
from workbench.compiler.planning import make_plan
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.models.sources import TorchSource


@functools.cache
def stock_tasks(rows, columns):
    """A dense layer whose space comes from TVM's own rules."""
    network = TorchSource(torch.nn.Linear(16, columns), [np.ones((rows, 16), "float32")]).network
    tasks = extract_tasks(make_plan(network, resolve_target(threads=1), backend=StockSpaceBackend()))
    return {name: task for name, task in tasks.items() if task.kernel.flops}
