"""What stands in for a model's mixture of experts, through the hook that Hugging Face's models have for that.

The tokens are sorted into blocks that each go to one expert, so that no size depends on the routing.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from workbench.frontend.decoding.transformers_internals import ExpertsInterface, gated, set_experts

NAME = "workbench"  # by which transformers knows the stand-in
BLOCK = 6  # tokens that share an expert's weights, which is the height of a register tile


def is_experts(layer: Any) -> bool:
    return all(hasattr(layer, name) for name in ("has_gate", "is_transposed", "down_proj"))


def projections(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


@contextlib.contextmanager
def standing_in(model: Any) -> Iterator[None]:
    layers = list(filter(is_experts, model.modules()))
    for layer in layers:
        set_experts(layer, NAME)
    try:
        yield
    finally:
        for layer in layers:
            set_experts(layer, "eager")


def _through(layer: Any, blocks: Tensor, experts: Tensor) -> Tensor:
    """Send each block of tokens, as [block, token, channel], through its expert."""

    def projected(x: Tensor, name: str) -> Tensor:
        weights = getattr(layer, name)
        product = torch.bmm(x, (weights if layer.is_transposed else weights.mT).index_select(0, experts))
        return product + getattr(layer, f"{name}_bias").index_select(0, experts)[:, None] if layer.has_bias else product

    if getattr(layer, "has_post_expert_norm", False):
        raise NotImplementedError("its experts have a normalisation of their own")
    up, down = projections(layer)
    wide = projected(blocks, up)
    return projected(gated(layer, wide) if layer.has_gate else layer.act_fn(wide), down)


def _mixture(layer: Any, tokens: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    (count, each), chosen, channels = top_k_index.shape, top_k_index.reshape(-1), tokens.shape[-1]
    if isinstance(count, int) and count == 1:
        results = _through(layer, tokens.expand(each, 1, channels), chosen)
    else:
        slots, experts = _slots(chosen, len(layer.down_proj))
        sources = torch.arange(count)[:, None].expand(count, each).reshape(-1)
        rows = torch.zeros(experts.shape[0] * BLOCK, dtype=torch.int64).scatter(0, slots, sources)
        results = _through(layer, tokens.index_select(0, rows).view(-1, BLOCK, channels), experts)
        results = results.reshape(-1, channels).index_select(0, slots)
    return (results.reshape(count, each, channels) * top_k_weights[..., None]).sum(1)


def _slots(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return the row among all blocks for each choice of an expert, and each block's expert."""
    is_chosen = (chosen[:, None] == torch.arange(experts)).long()
    ranks = is_chosen.cumsum(0)
    blocks = (ranks[-1] + BLOCK - 1) // BLOCK
    ends = blocks.cumsum(0)
    slots = (((ends - blocks) * BLOCK + ranks - 1) * is_chosen).sum(1)
    most = (chosen.shape[0] + experts * (BLOCK - 1)) // BLOCK
    return slots, (ends <= torch.arange(most)[:, None]).sum(1).clamp(max=experts - 1)


ExpertsInterface.register(NAME, _mixture)
