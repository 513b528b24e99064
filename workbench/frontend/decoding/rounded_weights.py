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
COMMON_SHARE = 8  # one token in so many counts as common
ROUTERS = ("gate", "router")  # a small error there would send a token to other experts
Parts = dict[int, Callable[[], tuple[np.ndarray, np.ndarray]]]


def quantise(model: Any, dtype: str) -> Parts:
    """Round the model, which is the reference. Returns `Network.quantised`'s functions, by the weights' addresses."""
    head, importance, found = model.get_output_embeddings(), _importance(model), Parts()
    layers = [each for each in _dense_weights(model) if each[0] is not head]
    bits = {layer: GROUPED_BITS[dtype] for layer, _, _ in layers}
    if type(head) is torch.nn.Linear and head in importance:
        for part, own_bits, squares in _head_in_parts(head, importance[head], GROUPED_BITS[dtype]):
            bits[part], importance[part] = own_bits, squares
            layers.append((part, part.weight.detach().numpy(), False))
    for layer, weights, is_transposed in layers:
        rows = weights.swapaxes(-1, -2) if is_transposed else weights
        if rows.shape[-1] % GROUP == 0 and weights.ctypes.data not in found and np.isfinite(rows).all():
            grouped = in_groups(rows, bits[layer], importance.get(layer))
            rows[...], found[weights.ctypes.data] = grouped.weights(), _parts(grouped, is_transposed)
    return found


def _head_in_parts(head: Any, importance: np.ndarray, bits: int) -> list[tuple[Any, int, np.ndarray]]:
    """Have new layers give the logits, so that tied embeddings stay exact. Returns each with its bits and importance.

    A tokenizer numbers its tokens from common to rare, and the common ones keep 8 bits. Half of the outliers' size
    moves from the inputs into the weights (SmoothQuant, Xiao et al. 2023), or their neighbours would lose their digits.
    The mean of the rows is large and stays in floats, so that the steps hold only what tells tokens apart.
    """
    with np.errstate(all="ignore"):
        sizes = torch.tensor(importance / np.median(importance)).nan_to_num(1, 1).clamp(min=1) ** 0.25
    common = -(-head.out_features // (COMMON_SHARE * GROUP)) * GROUP if bits < 8 else head.out_features
    head.parts, mean = torch.nn.ModuleList(), head.weight.detach().mean(0)
    for rows in filter(len, head.weight.detach().tensor_split([common])):
        head.parts.append(torch.nn.utils.skip_init(torch.nn.Linear, *rows.shape[::-1], bias=False))
        head.parts[-1].weight.data = (rows - mean).mul_(sizes)

    def logits(x: torch.Tensor) -> torch.Tensor:
        smooth = x * sizes.reciprocal()
        joined = torch.cat([part(smooth) for part in head.parts], -1) + (x * mean).sum(-1, keepdim=True)
        return joined if head.bias is None else joined + head.bias

    head.forward = logits
    return [(part, own, importance / sizes.numpy() ** 2) for part, own in zip(head.parts, (8, bits), strict=False)]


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
