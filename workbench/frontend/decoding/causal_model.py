"""A Hugging Face causal model: loading it, and calling it as a reference."""

import contextlib
import hashlib
import inspect
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from workbench.common.errors import InputError, first_line

MINIATURE = "miniature"  # Llama's architecture with a few random weights, which needs no download
MINIATURE_SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 2, "vocab_size": 2048}
MINIATURE_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
LIMITS = ("max_position_embeddings", "max_target_positions")  # in a model's configuration
MAX_CONTEXT = 2**20


def load(name: str | Path, attention: str | None = "eager") -> Any:
    """Load a model in float32. Eager attention does all that the model defines; None picks its fastest."""
    transformers.logging.disable_progress_bar()
    if name == MINIATURE:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            config = transformers.LlamaConfig(**MINIATURE_SIZES, initializer_range=0.08)
            return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    refusal, settings = f"model: cannot load {str(name)!r} as a causal language model", {"trust_remote_code": False}
    try:
        if transformers.AutoConfig.from_pretrained(location(name), **settings).is_encoder_decoder:
            raise NotImplementedError("it is an encoder-decoder, whose decoder needs its encoder's output")
        settings |= {"use_safetensors": True, "ignore_mismatched_sizes": True, "output_loading_info": True}
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            location(name), dtype=torch.float32, attn_implementation=attention, **settings
        )
    except Exception as error:  # the hub and transformers raise many kinds
        raise InputError(f"{refusal}: {first_line(error)}") from error
    for fault, names in _faults(model, report).items():
        if names:
            listed = ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")
            raise InputError(
                f"{refusal}: {len(names)} weight(s) of {type(model).__name__} {fault}: {listed}. "
                "Give the whole checkpoint of a decoder-only model, with its own config.json"
            )
    return model.eval()


def _faults(model: Any, report: dict[str, Any]) -> dict[str, list[str]]:
    """List the weights that do not fit. transformers only warns of them, and fills any gaps with random values."""

    def kind_of_layer(weight: str) -> str:
        return re.sub(r"\d+", "", weight.removeprefix(f"{model.base_model_prefix}.").rpartition(".")[0])

    own = {kind_of_layer(name) for name, _ in model.named_parameters()}  # another head or tower may be unused
    return {
        "are missing from the checkpoint": list(report["missing_keys"]),
        "have another shape in the checkpoint": [name for name, *_ in report["mismatched_keys"]],
        "are in the checkpoint, and unused": [name for name in report["unexpected_keys"] if kind_of_layer(name) in own],
    }


def location(name: str | Path) -> str:
    folder = Path(name).expanduser()
    return str(folder) if folder.is_dir() else {"gpt2": "openai-community/gpt2"}.get(str(name), str(name))


def longest(model: Any) -> int:
    """Return the most tokens that the model takes."""
    return next(filter(None, (getattr(model.config.get_text_config(), name, None) for name in LIMITS)), MAX_CONTEXT)


def digest(model: Any) -> str:
    found = hashlib.sha256(model.config.to_json_string().encode())
    for tensor in model.state_dict().values():
        found.update(tensor.contiguous().numpy().data)
    return found.hexdigest()


@torch.no_grad()
def next_logits(model: Any, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the logits after these tokens, from the unchanged model with no cache."""
    return model(torch.tensor(np.array([tokens])), use_cache=False, logits_to_keep=1).logits[0, -1].float().numpy()


@torch.no_grad()
def cached_logits(model: Any, tokens: torch.Tensor, cache: transformers.Cache) -> torch.Tensor:
    """Return the logits after these tokens, which the model adds to one of transformers' caches."""
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return model(tokens, **{keyword: cache}, use_cache=True, logits_to_keep=1).logits[0, -1]


def _varying_rotaries(model: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the rotary embeddings whose frequencies depend on the length, once for each set of their settings."""
    for part in model.modules():
        if kinds := getattr(part, "rope_type", None):
            every = part.config.rope_parameters
            for settings in [every[name] for name in kinds] if isinstance(kinds, dict) else [every]:
                if settings["rope_type"] == "longrope" or "dynamic" in settings["rope_type"]:
                    yield part, settings


def rotary_changes(model: Any) -> set[int]:
    """Return the lengths at which LongRoPE's frequencies change. Dynamic scaling starts past the model's limit."""
    settings = [each for _, each in _varying_rotaries(model) if each["rope_type"] == "longrope"]
    return {each["original_max_position_embeddings"] for each in settings}


@contextlib.contextmanager
def rotaries_fixed_for(model: Any, length: int) -> Iterator[None]:
    """Hold the rotary frequencies at those of a sequence of this length."""
    if kinds := {part: part.rope_type for part, _ in _varying_rotaries(model)}:
        with torch.no_grad():  # the model sets the frequencies itself
            model(torch.zeros(1, 1, dtype=torch.int64), position_ids=torch.tensor([[length - 1]]), use_cache=False)
    for part, kind in kinds.items():
        part.rope_type = dict.fromkeys(kind, "default") if isinstance(kind, dict) else "default"
    try:
        yield
    finally:
        for part, kind in kinds.items():
            part.rope_type = kind
