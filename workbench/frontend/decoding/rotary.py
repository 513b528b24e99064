"""Rotary embeddings whose frequencies depend on the sequence's length: LongRoPE and dynamic NTK scaling."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def _varying(model: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each such module with its settings. A module may have one set of settings for each type of layer."""
    for part in model.modules():
        if kinds := getattr(part, "rope_type", None):
            every = part.config.rope_parameters
            for settings in [every[name] for name in kinds] if isinstance(kinds, dict) else [every]:
                if settings["rope_type"] == "longrope" or "dynamic" in settings["rope_type"]:
                    yield part, settings


def lengths_of_change(model: Any) -> set[int]:
    """Return the lengths at which LongRoPE's frequencies change. Dynamic scaling starts past the model's limit."""
    return {each["original_max_position_embeddings"] for _, each in _varying(model) if each["rope_type"] == "longrope"}


@contextlib.contextmanager
def fixed_for(model: Any, length: int) -> Iterator[None]:
    """Hold the frequencies at those of a sequence of this length."""
    if kinds := {part: part.rope_type for part, _ in _varying(model)}:
        with torch.no_grad():  # the model sets the frequencies itself
            model(torch.zeros(1, 1, dtype=torch.int64), position_ids=torch.tensor([[length - 1]]), use_cache=False)
    for part, kind in kinds.items():
        part.rope_type = dict.fromkeys(kind, "default") if isinstance(kind, dict) else "default"
    try:
        yield
    finally:
        for part, kind in kinds.items():
            part.rope_type = kind
