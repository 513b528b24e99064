"""Every private name of transformers that the package uses. Check this file when you raise its upper bound."""

from typing import Any

from transformers.integrations.moe import ExpertsInterface as ExpertsInterface
from transformers.masking_utils import sdpa_mask as sdpa_mask


def set_attention(model: Any, implementation: str) -> None:
    """Choose a model's attention. The public method guesses from its source code whether it can, and may decline."""
    model.config._attn_implementation = implementation


def set_experts(layer: Any, implementation: str) -> None:
    layer.config._experts_implementation = implementation


def gated(layer: Any, wide: Any) -> Any:
    """Apply a layer of experts' own gate to the result of its first product."""
    return layer._apply_gate(wide)
