"""What each attention layer of a model caches, and which positions its mask lets a token see."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers

from workbench.frontend.decoding.transformers_internals import sdpa_mask

NAME = "workbench_layers"
# The options of transformers' attention that the kernel has no counterpart for.
UNKNOWN = {"position_bias": "a bias by position"} | dict.fromkeys(("s_aux", "sinks"), "sinks")
UNKNOWN |= dict.fromkeys(("indices", "block_indices"), "a sparse choice of positions")


@dataclass(frozen=True)
class Layer:
    heads: int  # of keys
    channels: int
    window: int  # the positions that a token sees, its own too; 0 for all
    reach: int  # the longest sequence for which the mask is that window

    @property
    def bytes_per_position(self) -> int:
        return 2 * self.heads * self.channels * 4  # a key and a value in float32

    def stretch(self, cache: np.ndarray, sources: np.ndarray, lanes: int) -> None:
        """Fill the cache's first positions with copies of those at `sources`, as `CachedAttention` lays them out."""
        positions = np.arange(len(sources))
        for keys, values in cache.reshape(self.heads, 2, -1, self.channels):
            keys = keys.reshape(-1, self.channels, lanes)
            keys[positions // lanes, :, positions % lanes] = keys[sources // lanes, :, sources % lanes]
            values[positions] = values[sources]


@dataclass
class Notes:
    """The layers that one call of the model has met so far."""

    context: int
    layers: list[Layer] = field(default_factory=list)


def _mask(mask_function: Callable[..., Any], use_vmap: bool = False, **_: Any) -> torch.Tensor:
    """Return a one-token mask. Its attribute `rule` lets a layer compute the mask for any other tokens."""
    mask = torch.zeros(1, 1, 1, 1)
    settings = {"mask_function": mask_function, "use_vmap": use_vmap, "allow_is_causal_skip": False}
    vars(mask)["rule"] = functools.partial(sdpa_mask, 1, **settings)
    return mask


def _window_and_reach(rule: Callable[..., torch.Tensor], context: int) -> tuple[int, int]:
    if rule(1, 2).all():
        raise NotImplementedError("a token sees the later ones, as in an encoder, so it is no causal language model")
    if (window := int(rule(context, 1).sum())) == context:  # so many tokens see the first
        return 0, context
    for token in (window, context - 1):
        if rule(1, context, token).flatten().nonzero().flatten().tolist() != list(range(token + 1 - window, token + 1)):
            return 0, window
    return window, context


def _note(module: Any, queries: Any, keys: Any, values: Any, attention_mask: Any, **options: Any) -> tuple[Any, None]:
    """Stand in for attention, and record the layer. A mask without a rule is left to the check of the logits."""
    notes: Notes = module.workbench_call
    if values.shape != keys.shape:
        raise NotImplementedError("its keys and values differ in size")
    if unknown := [what for name, what in UNKNOWN.items() if options.get(name) is not None]:
        raise NotImplementedError(f"its own has {unknown[0]}")
    if rule := getattr(attention_mask, "rule", None):
        window, reach = _window_and_reach(rule, notes.context)
    else:
        window, reach = options.get("sliding_window") or 0, notes.context
    notes.layers.append(Layer(keys.shape[1], keys.shape[3], window, reach))
    return queries.transpose(1, 2), None


transformers.AttentionInterface.register(NAME, _note)
transformers.AttentionMaskInterface.register(NAME, _mask)
