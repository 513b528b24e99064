"""The fused operators that ONNX Runtime's optimisers write, taken apart. The compiler then fuses in its own way."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.frontend.importers.onnx import layers, maths
from workbench.frontend.importers.onnx.quantisation import dequantise
from workbench.frontend.importers.onnx.rules import MICROSOFT, RULES, chosen, rule, torch_type
from workbench.frontend.importers.operands import require_indices

EPSILON = 1e-12  # the default of ONNX Runtime's own normalisations


def plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


rule(MICROSOFT + "Gelu", MICROSOFT + "BiasGelu")(lambda x, bias=None: F.gelu(plus(x, bias)))
rule(MICROSOFT + "FastGelu")(lambda x, bias=None: F.gelu(plus(x, bias), approximate="tanh"))
rule(MICROSOFT + "QuickGelu")(lambda x, alpha=1.702: x * (x * alpha).sigmoid())


@rule("SimplifiedLayerNormalization")
def _rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    working = x.to(torch.promote_types(x.dtype, torch_type(stash_type)))
    spread = (working.square().mean(list(range(axis % x.ndim, x.ndim)), True) + epsilon).rsqrt()
    return (working * spread).to(scale.dtype) * scale, spread.to(torch_type(stash_type))


@rule(MICROSOFT + "SkipLayerNormalization")
def _skip_norm(
    x: Tensor, skip: Tensor, scale: Tensor, shift: Any = None, bias: Any = None, epsilon: float = EPSILON
) -> Any:
    total = plus(x, bias) + skip
    return *RULES["LayerNormalization"](total, scale, shift, epsilon=epsilon), total


@rule(MICROSOFT + "SkipSimplifiedLayerNormalization")
def _skip_rms_norm(x: Tensor, skip: Tensor, scale: Tensor, bias: Any = None, epsilon: float = EPSILON) -> Any:
    result, spread = _rms_norm(total := plus(x, bias) + skip, scale, epsilon=epsilon)
    return result, torch.zeros_like(spread), spread, total


def looked_up(table: Tensor, ids: Tensor) -> Tensor:
    require_indices(ids, table.shape[0])
    return F.embedding(ids, table)


@rule(MICROSOFT + "EmbedLayerNormalization")
def _embedding(*inputs: Any, epsilon: float = EPSILON, mask_index_type: int = 1) -> tuple[Tensor, ...]:
    """The second output counts each row's tokens, whatever `mask_index_type` says."""
    (ids, segment_ids, words, positions, segments, scale, shift), (mask, position_ids) = (
        inputs[:7],
        (*inputs[7:], None, None)[:2],
    )
    total = looked_up(words, ids)
    if position_ids is None:
        require_indices(ids.shape[1] - 1, positions.shape[0])
    total = total + (positions[: ids.shape[1]] if position_ids is None else looked_up(positions, position_ids))
    total = total if segment_ids is None else total + looked_up(segments, segment_ids)
    lengths = ids.new_zeros(ids.shape[0]) if mask is None else (mask == 1).sum(1)
    return F.layer_norm(total, scale.shape, scale, shift, epsilon), lengths.int(), total


@rule(MICROSOFT + "QEmbedLayerNormalization")
def _quantised_embedding(*inputs: Any, epsilon: float = EPSILON) -> tuple[Tensor, ...]:
    tables = zip(inputs[2:7], inputs[8:13], inputs[13:], strict=True)
    floats = [None if steps is None else dequantise(steps.int(), scale, zero) for steps, scale, zero in tables]
    return _embedding(*inputs[:2], *floats, inputs[7], epsilon=epsilon)[:2]


@rule(MICROSOFT + "FusedMatMul", MICROSOFT + "TransposeMatMul")
def _product(
    a: Tensor, b: Tensor, alpha: float = 1, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0
) -> Tensor:
    def turned(x: Tensor, batch_is_second: int, is_transposed: int) -> Tensor:
        x = x.movedim(0, -2) if batch_is_second else x
        return x.mT if is_transposed and x.ndim > 1 else x

    product = turned(a, transBatchA, transA) @ turned(b, transBatchB, transB)
    return product if alpha == 1 else product * alpha


def _activated(x: Tensor, activation: str, settings: Sequence[float]) -> Tensor:
    if activation == "Clip":
        return x.clamp(*settings)
    return chosen("activation", activation, RULES)(x, *settings) if activation else x


@rule(MICROSOFT + "FusedGemm")
def _gemm(*inputs: Tensor, activation: str = "", **attributes: Any) -> Tensor:
    names = (f"activation_{name}" for name in ("alpha", "beta", "gamma"))
    settings = [attributes.pop(name) for name in names if name in attributes]
    return _activated(maths.gemm(*inputs, **attributes), activation, settings)


@rule(MICROSOFT + "FusedConv")
def _convolution(
    *inputs: Any, activation: str = "", activation_params: Sequence[float] = (), **attributes: Any
) -> Tensor:
    total = plus(layers.convolution(*inputs[:3], **attributes), (*inputs, None, None)[3])
    return _activated(total, activation, activation_params)
