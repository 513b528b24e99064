"""Every private name of transformers that the package uses. Check this file when you raise its upper bound."""

from typing import Any

from transformers.masking_utils import sdpa_mask as sdpa_mask


def set_attention(model: Any, implementation: str) -> None:
    """Choose a model's attention. The public method guesses from its source code whether it can, and may decline."""
    model.config._attn_implementation = implementation
