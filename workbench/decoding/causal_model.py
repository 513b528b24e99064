"""A Hugging Face causal model: loading it, rounding its weights, and calling it on a static cache."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from workbench.decoding.attention import NAME, Call
from workbench.errors import InputError, first_line
from workbench.models.networks import Tensors
from workbench.schedules.cpu.grouped_gemm import GROUP, in_groups

MINIATURE = "miniature"  # Llama's architecture with a few random weights, which needs no download
MINIATURE_SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 2, "vocab_size": 2048}
MINIATURE_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}


def load(name: str | Path, attention: str | None = "eager") -> Any:
    """Eager attention does all that a model defines. With None it has its fastest."""
    transformers.logging.disable_progress_bar()
    if name == MINIATURE:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            config = transformers.LlamaConfig(**MINIATURE_SIZES, initializer_range=0.08)
            return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    settings = {"use_safetensors": True, "trust_remote_code": False, "attn_implementation": attention}
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(location(name), dtype=torch.float32, **settings).eval()
    except Exception as error:  # the hub and transformers raise many kinds
        raise InputError(f"model: cannot load {str(name)!r} as a causal language model: {first_line(error)}") from error


def location(name: str | Path) -> str:
    folder = Path(name).expanduser()
    return str(folder) if folder.is_dir() else {"gpt2": "openai-community/gpt2"}.get(str(name), str(name))


@torch.no_grad()
def round_weights(model: Any) -> None:
    """Each dense layer's, to the groups of 8-bit steps in which the program will hold them."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            weights = (layer.weight.T if isinstance(layer, torch.nn.Linear) else layer.weight).detach().numpy()
            if len(weights) % GROUP == 0:
                steps, scales = in_groups(weights)
                weights[...] = (steps * scales.astype("float32")).reshape(weights.shape)


@torch.no_grad()
def next_logits(model: Any, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
    """The reference: the model as it is, with no cache."""
    return model(torch.tensor(np.array([tokens])), use_cache=False, logits_to_keep=1).logits[0, -1].numpy()


@contextlib.contextmanager
def _attending(model: Any, current: Call) -> Iterator[None]:
    model.config._attn_implementation = NAME
    for part in model.modules():
        part.workbench_call = current
    try:
        yield
    finally:
        model.config._attn_implementation = "eager"
        for part in model.modules():
            del part.workbench_call


@torch.no_grad()
def cache_sizes(model: Any) -> list[int]:
    """The elements that each layer caches for a position."""
    refusal = f"model: {type(model).__name__} cannot take the workbench's attention"
    try:
        with _attending(model, noted := Call()):
            model(torch.zeros(1, 1, dtype=torch.int64), use_cache=False)
    except Exception as error:
        raise InputError(f"{refusal}: {first_line(error)}") from error
    if not noted.sizes:
        raise InputError(f"{refusal}: it does not go through transformers' AttentionInterface")
    return noted.sizes


def with_cache(model: Any, threads: int) -> torch.nn.Module:
    """It takes tokens, their span and the caches, and returns the logits after the last real token."""

    def forward(model: Any, tokens: torch.Tensor, span: torch.Tensor, *caches: torch.Tensor) -> torch.Tensor:
        start, last = span.long()[:1], span.long()[1:] - 1
        positions = start + torch.minimum(torch.arange(tokens.shape[1]), last)
        kept = last if tokens.shape[1] > 1 else 1
        with _attending(model, Call(span, caches, threads)):
            return model(tokens, position_ids=positions[None], use_cache=False, logits_to_keep=kept).logits[0, -1]

    return Tensors(model, forward)
