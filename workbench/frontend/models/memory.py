"""Refuses a model that would not fit in memory, by running it on tensors that have shapes but no data."""

import contextlib
from collections.abc import Callable

import torch

from workbench.common.sizes import COPIES, require_room
from workbench.frontend.models.networks import Built
from workbench.frontend.torch_internals import tree_leaves


def require_fits(what: str, build: Callable[[], Built]) -> None:
    sizes, kept = [0], 0

    def tensors(values: object) -> list[torch.Tensor]:
        return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]

    def note(_layer: torch.nn.Module, _inputs: object, outputs: object) -> None:
        sizes.extend(each.numel() for each in tensors(outputs))

    # Code that needs data stops this early, and the layers before it still count. The real build reports faults.
    with torch.random.fork_rng(), torch.device("meta"), torch.no_grad(), contextlib.suppress(Exception):
        module, inputs = build()
        sizes += [each.numel() for each in tensors(inputs)]
        kept = sum(each.nbytes for each in (*tensors(inputs), *module.parameters()))
        for layer in module.modules():
            layer.register_forward_hook(note)
        kept += 2 * sum(each.nbytes for each in tensors(module.eval()(*inputs)))  # the check has two cases
    # A layer's input and its output are held together.
    require_room(what, max(sizes), max(COPIES * kept, kept + 2 * 4 * max(sizes)))
