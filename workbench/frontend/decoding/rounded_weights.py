"""Rounds a language model's dense layers and experts to 4 or 8 bits."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers

from workbench.common.precisions import GROUP, GROUPED_BITS
from workbench.frontend.decoding import experts
from workbench.frontend.decoding.causal_model import longest
from workbench.frontend.models.grouping import Grouped, in_groups

IMPORTANCE_TOKENS = 256
ROUTERS = ("gate", "router")  # a small error there would send a token to other experts
Parts = dict[int, Callable[[], tuple[np.ndarray, np.ndarray]]]


def quantise(model: Any, dtype: str) -> Parts:
    """Round the model, which is the reference. Returns `Network.quantised`'s functions, by the weights' addresses.

    The layer that gives the logits always keeps 8 bits, as it does in llama.cpp: in 4 it loses too much.
    """
    head, found = model.get_output_embeddings(), Parts()
    importance = _importance(model)
    if isinstance(head, torch.nn.Linear) and head in importance:
        _smooth(head, importance[head])
    for layer, weights, is_transposed in _dense_weights(model):
        rows = weights.swapaxes(-1, -2) if is_transposed else weights
        if rows.shape[-1] % GROUP == 0 and weights.ctypes.data not in found and np.isfinite(rows).all():
            grouped = in_groups(rows, 8 if layer is head else GROUPED_BITS[dtype], importance.get(layer))
            rows[...], found[weights.ctypes.data] = grouped.weights(), _parts(grouped, is_transposed)
    return found


def _smooth(head: Any, importance: np.ndarray) -> None:
    """Move half of the outliers' size from the head's inputs into its weights (SmoothQuant, Xiao et al. 2023).

    Rounded with such a neighbour, the other inputs of a group would lose their digits. The head gets weights of its
    own, so embeddings that were tied to them stay exact.
    """
    with np.errstate(all="ignore"):
        sizes = torch.tensor(importance / np.median(importance)).nan_to_num(1, 1).clamp(min=1) ** 0.25
    head.weight = torch.nn.Parameter(head.weight.detach() * sizes)
    head.register_forward_pre_hook(lambda _, inputs: (inputs[0] * sizes.reciprocal(), *inputs[1:]))


def _parts(grouped: Grouped, is_transposed: bool) -> Callable[[], Any]:
    return lambda: tuple(each.swapaxes(-1, -2) if is_transposed else each for each in grouped.parts())


def _dense_layers(model: Any) -> Iterator[Any]:
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D) and name.rpartition(".")[2] not in ROUTERS:
            yield layer


def _dense_weights(model: Any) -> Iterator[tuple[Any, np.ndarray, bool]]:
    """Yield each layer with its weights, and whether those lie as [depth, column]."""
    for layer in _dense_layers(model):
        yield layer, layer.weight.detach().numpy(), isinstance(layer, transformers.Conv1D)
    for layer in filter(experts.is_experts, model.modules()):
        for name in experts.projections(layer):
            yield layer, getattr(layer, name).detach().numpy(), layer.is_transposed


@torch.no_grad()
def _importance(model: Any) -> dict[Any, np.ndarray]:
    """Return the mean square of each dense layer's inputs. Random tokens show which are large, so no text is needed."""
    found, vocabulary = {}, model.get_input_embeddings().num_embeddings
    tokens = np.random.default_rng(0).integers(0, vocabulary, (1, min(IMPORTANCE_TOKENS, longest(model))))

    def note(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        rows = inputs[0].reshape(-1, inputs[0].shape[-1])
        found[layer] = rows[len(rows) > 1 :].square().mean(0).numpy()  # the first token's values are outliers

    with contextlib.ExitStack() as hooks:
        for layer in _dense_layers(model):
            hooks.enter_context(layer.register_forward_pre_hook(note))
        model(torch.tensor(tokens), use_cache=False, logits_to_keep=1)
    return found
