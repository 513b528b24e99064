"""The old names of `Source` and its helpers, until their users have moved."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from workbench.frontend.models.sources import Source, TorchSource
from workbench.runtime.arrays import as_array

Model = Source


def torch_outputs(module: Callable[..., Any], inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    with torch.no_grad():
        result = module(*(torch.tensor(array) for array in inputs))
    return tuple(as_array(leaf) for leaf in torch.utils._pytree.tree_leaves(result) if leaf is not None)


def from_module(name: str, module: torch.nn.Module, inputs: Sequence[Any]) -> Source:
    return TorchSource(module, inputs, name=name).informative()
