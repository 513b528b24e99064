"""Causal attention, in which a later key must not reach an earlier query."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench.frontend.importers.tracer import aten


def scaled_dot_product_attention(
    usual: Callable[..., Tensor],
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Replace the masked scores, as PyTorch's kernel does. Its `usual` decomposition adds -inf, which keeps a NaN."""
    if not is_causal or dropout_p or attn_mask is not None:
        return usual(queries, keys, values, attn_mask, dropout_p, is_causal, **options)
    if options.get("enable_gqa"):
        keys, values = (each.repeat_interleave(queries.shape[-3] // each.shape[-3], -3) for each in (keys, values))
    scale = queries.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
    wide = torch.promote_types(queries.dtype, torch.float32)
    scores = queries.to(wide) @ keys.to(wide).mT * scale
    is_seen = torch.arange(keys.shape[-2]) <= torch.arange(queries.shape[-2])[:, None]
    weights = aten._safe_softmax(torch.where(is_seen, scores, -math.inf), -1)
    return (weights @ values.to(wide)).to(queries.dtype)
