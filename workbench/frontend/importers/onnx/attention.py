"""ONNX Runtime's operators for attention and rotary positions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.frontend.importers.onnx.fused import looked_up, plus
from workbench.frontend.importers.onnx.quantisation import product_to_float
from workbench.frontend.importers.onnx.rules import MICROSOFT, chosen, rule
from workbench.frontend.importers.operands import require

MASKED = -10000.0  # what a mask adds to a score by default


def _in_heads(x: Tensor, heads: int) -> Tensor:
    """Return [batch, heads, tokens, channels], from that or from [batch, tokens, all channels]."""
    return x if x.ndim == 4 else x.unflatten(2, (heads, -1)).transpose(1, 2)


def _after(past: Tensor | None, x: Tensor) -> Tensor:
    return x if past is None else torch.cat([past, x], 2)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, bias: Any, seen: Any = None, softcap: float = 0
) -> Tensor:
    scores = queries @ keys.mT * (scale or queries.shape[-1] ** -0.5)
    scores = plus((scores / softcap).tanh() * softcap if softcap else scores, bias)
    scores = scores if seen is None else torch.where(seen, scores, torch.finfo(scores.dtype).min)
    return (scores.softmax(-1) @ values).transpose(1, 2).flatten(2)


def _distances(queries: Tensor, keys: Tensor) -> Tensor:
    """Return how many tokens each key lies before each query. The queries are the last tokens."""
    count, total = queries.shape[2], keys.shape[2]
    return (torch.arange(count) + (total - count))[:, None] - torch.arange(total)


def _masked(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float = 0,
    mask_filter_value: float = MASKED,
    unidirectional: int = 0,
) -> Tensor:
    """A mask has a flag for each key, or for each query and key. A vector has each row's end, and then its start."""
    if mask is not None:
        batch, places = queries.shape[0], torch.arange(keys.shape[2])
        if mask.ndim == 1:
            is_kept = places < mask[:batch, None]
            mask = is_kept if mask.shape[0] == batch else is_kept & (places >= mask[batch:].view(batch, 1))
        flags = chosen("the mask's rank", mask.ndim, {2: lambda: mask[:, None, None], 3: lambda: mask[:, None]})()
        bias = plus(torch.where(flags > 0, 0, mask_filter_value).to(queries.dtype), bias)
    return _attend(queries, keys, values, scale, bias, _distances(queries, keys) >= 0 if unidirectional else None)


def _self_attention(
    projected: Tensor,
    mask: Any,
    past: Any,
    bias: Any,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    chosen("past_present_share_buffer", past_present_share_buffer, {0: None})
    chosen("do_rotary", do_rotary, {0: None})
    parts = projected.split(list(qkv_hidden_sizes) or projected.shape[-1] // 3, -1)
    queries, keys, values = (_in_heads(each, num_heads) for each in parts)
    keys, values = (keys, values) if past is None else (_after(past[0], keys), _after(past[1], values))
    present = [torch.stack([keys, values])] if keys.shape[-1] == values.shape[-1] else []
    return _masked(queries, keys, values, mask, bias, **attributes), *present


@rule(MICROSOFT + "Attention")
def _attention(
    x: Tensor,
    weights: Tensor,
    shift: Any = None,
    mask: Any = None,
    past: Any = None,
    bias: Any = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    return _self_attention(plus(x @ weights, shift), mask, past, bias, **attributes)


@rule(MICROSOFT + "QAttention")
def _quantised_attention(*inputs: Any, **attributes: Any) -> tuple[Tensor, ...]:
    x, weights, shift, x_scale, scale, mask, x_zero, zero, past = (*inputs, *[None] * 4)[:9]
    return _self_attention(
        product_to_float(x, weights, x_scale, scale, x_zero, zero, shift), mask, past, None, **attributes
    )


@rule(MICROSOFT + "MultiHeadAttention")
def _multi_head(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    shift: Any = None,
    mask: Any = None,
    bias: Any = None,
    past_keys: Any = None,
    past_values: Any = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Keys and values that come in heads are a cache, and have had their `shift` already."""
    width, parts = queries.shape[-1], (queries, keys, values)
    shifts = [None] * 3 if shift is None else (shift[:width], shift[width : 2 * width], shift[2 * width :])
    queries, keys, values = (
        _in_heads(plus(x, None if x.ndim == 4 else each), num_heads) for x, each in zip(parts, shifts, strict=True)
    )
    keys, values = _after(past_keys, keys), _after(past_values, values)
    return _masked(queries, keys, values, mask, bias, **attributes), keys, values


def _rotated(x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, interleaved: int, width: int = 0) -> Tensor:
    """Rotate the first `width` channels of each head, in pairs. `positions` is [batch or 1, tokens]."""
    width = width or 2 * cosines.shape[1]
    cos, sin = (looked_up(table[:, : width // 2], positions)[:, None] for table in (cosines, sines))
    first, second = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(-1 if interleaved else -2)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], -1 if interleaved else -2).flatten(
        -2
    )
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


@rule(MICROSOFT + "RotaryEmbedding")
def _rotary(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Tensor:
    chosen("is_packed_batching", is_packed_batching, {0: None})
    chosen("scale", scale, {1: None})
    heads = _in_heads(x, num_heads or x.shape[-1] // (2 * cosines.shape[1]))
    positions = positions if positions.ndim == 2 else positions.view(1, 1) + torch.arange(heads.shape[2])
    result = _rotated(heads, positions, cosines, sines, interleaved, rotary_embedding_dim)
    return result if x.ndim == 4 else result.transpose(1, 2).flatten(2)


@rule(MICROSOFT + "GroupQueryAttention")
def _grouped(
    queries: Tensor,
    keys: Any,
    values: Any,
    past_keys: Any,
    past_values: Any,
    last_places: Tensor,
    length: Tensor,
    cosines: Any = None,
    sines: Any = None,
    positions: Any = None,
    bias: Any = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
) -> tuple[Tensor, ...]:
    chosen("smooth_softmax", smooth_softmax, {-1: None, 0: None})
    if keys is None:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        queries, keys, values = _in_heads(queries, sum(heads)).split(heads, 1)
    queries, keys, values = _in_heads(queries, num_heads), *(_in_heads(each, kv_num_heads) for each in (keys, values))
    count, past = queries.shape[2], 0 if past_keys is None else past_keys.shape[2]
    refusal = (
        "its lengths must count all the past and new tokens; padding and spare room in the cache are not supported"
    )
    require((last_places.flatten() + 1 - count == past) & (length.flatten() - count == past), refusal)
    if do_rotary:
        positions = (torch.arange(count) + past)[None] if positions is None else positions
        queries, keys = (_rotated(each, positions, cosines, sines, rotary_interleaved) for each in (queries, keys))
    keys, values = _after(past_keys, keys), _after(past_values, values)
    apart = _distances(queries, keys)
    seen = apart >= 0 if local_window_size < 0 else (apart >= 0) & (apart < local_window_size)
    shared = (
        each[:, :, None].expand(-1, -1, num_heads // kv_num_heads, -1, -1).flatten(1, 2) for each in (keys, values)
    )
    return _attend(queries, next(shared), next(shared), scale, bias, seen, softcap), keys, values
