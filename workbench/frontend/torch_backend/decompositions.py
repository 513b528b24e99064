"""The operators that only `torch.compile` meets, in terms of others. torch.export never takes these fast paths."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
PADDING_MASK = 1  # the `mask_type` of a mask with a flag for each key


def _multi_head_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    _width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    parts = zip((queries, keys, values), weight.chunk(3), bias.chunk(3), strict=True)
    queries, keys, values = (F.linear(*each).unflatten(2, (heads, -1)).transpose(1, 2) for each in parts)
    scores = queries @ keys.mT * queries.shape[-1] ** -0.5
    if mask is not None:  # any value but zero hides a key
        scores = scores.masked_fill((mask[:, None, None] if mask_type == PADDING_MASK else mask).bool(), -math.inf)
    shares = scores.softmax(-1)
    result = F.linear((shares @ values).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (shares.mean(1) if average_attn_weights else shares) if need_weights else result.new_empty(0)


def _encoder_layer(x: Tensor, width: int, heads: int, *others: Any) -> Tensor:
    projections, (use_gelu, norm_first, epsilon) = others[:4], others[4:7]
    norms, dense, (mask, mask_type) = (others[7:9], others[9:11]), others[11:15], (*others[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *dense[:2])), *dense[2:])

    for block, (scale, shift) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = F.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x


DECOMPOSITIONS = {
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
