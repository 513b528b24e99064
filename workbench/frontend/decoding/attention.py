"""What stands in for a model's attention, through the hook that Hugging Face's models have for that.

A first call of the model describes each layer: what it caches, and which positions its mask lets a token see. In the
call that is compiled, our own operator then does the layers' work.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from tvm import relax

from workbench.common.errors import InputError, first_line
from workbench.compiler.kernels.cpu.cached_attention import CachedAttention
from workbench.compiler.targets.cpu import Cpu
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.decoding import experts
from workbench.frontend.decoding.complex_rotation import InRealNumbers
from workbench.frontend.decoding.transformers_internals import sdpa_mask, set_attention
from workbench.frontend.importers.own_kernels import OwnKernel
from workbench.frontend.importers.tracer import rule, tracer
from workbench.frontend.models.networks import Tensors
from workbench.runtime.ranges import SIZES

DESCRIBING, COMPILING = "workbench_layers", "workbench"  # the names by which transformers knows the two stand-ins
# The options of transformers' attention that the kernel has no counterpart for.
UNKNOWN = {"position_bias": "a bias by position"} | dict.fromkeys(("s_aux", "sinks"), "sinks")
UNKNOWN |= dict.fromkeys(("indices", "block_indices"), "a sparse choice of positions")

torch.library.define(
    "workbench::attend",
    "(Tensor queries, Tensor keys, Tensor values, Tensor start, Tensor cache, float scale, int window, float cap, "
    "int threads) -> Tensor",
)
torch.library.register_fake("workbench::attend", lambda queries, *_: queries.new_empty(queries.shape))


@rule(torch.ops.workbench.attend)
def _attend(*arguments: Any) -> torch.Tensor:
    """The kernel writes to the cache, which is an input of the program, and so stays where it is between calls."""
    (queries, keys, *_, cache), (scale, window, cap, threads) = arguments[:5], arguments[5:]
    context, cpu = cache.numel() // (2 * keys.shape[1] * keys.shape[2]), Cpu.of(resolve_target(threads=threads))
    active = tracer()
    sizes = active.sizes.symbolic(queries.shape[0]), queries.shape[1], keys.shape[1], keys.shape[2], context
    own = OwnKernel(CachedAttention(*sizes, scale, window, cap, cpu).function(), 5, 0, lambda _: ())
    function = active.builder.add_func(own.in_network(), "attention")
    numbers = [active.sizes.of_inputs.in_relax(str(each)).astype("int32") for each in own.function.attrs.get(SIZES, ())]
    result = relax.TensorType(active.dimensions(queries.shape), "float32")
    return active.emit(relax.call_tir(function, [*map(active.value, arguments[:5]), *numbers], result))


@dataclass(frozen=True)
class Layer:
    heads: int  # of keys
    channels: int  # where keys and values differ in these, as in latent attention, zeros lengthen the shorter
    window: int  # the positions that a token sees, its own too; 0 for all
    reach: int  # the longest sequence for which the mask is that window

    def stretch(self, cache: np.ndarray, sources: np.ndarray, lanes: int) -> None:
        """Fill the cache's first positions with copies of those at `sources`, as `CachedAttention` lays them out."""
        positions = np.arange(len(sources))
        for keys, values in cache.reshape(self.heads, 2, -1, self.channels):
            keys = keys.reshape(-1, self.channels, lanes)
            keys[positions // lanes, :, positions % lanes] = keys[sources // lanes, :, sources % lanes]
            values[positions] = values[sources]


def _mask(mask_function: Callable[..., Any], use_vmap: bool = False, **_: Any) -> torch.Tensor:
    """Return a one-token mask. Its attribute `mask_for` lets a layer compute the mask for any other tokens."""
    mask = torch.zeros(1, 1, 1, 1)
    settings = {"mask_function": mask_function, "use_vmap": use_vmap, "allow_is_causal_skip": False}
    vars(mask)["mask_for"] = functools.partial(sdpa_mask, 1, **settings)
    return mask


def _window_and_reach(mask_for: Callable[..., torch.Tensor], context: int) -> tuple[int, int]:
    if mask_for(1, 2).all():
        raise NotImplementedError("a token sees the later ones, as in an encoder, so it is no causal language model")
    if (window := int(mask_for(context, 1).sum())) == context:  # so many tokens see the first
        return 0, context
    for token in (window, context - 1):
        seen = mask_for(1, context, token).flatten().nonzero().flatten().tolist()
        if seen != list(range(token + 1 - window, token + 1)):
            return 0, window
    return window, context


@contextlib.contextmanager
def _standing_in(model: Any, implementation: str, attend: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Have the model's layers call `attend`, with queries, keys and values that are [1, head, token, channel]."""
    set_attention(model, implementation)
    for part in model.modules():
        part.workbench_attend = attend
    try:
        yield
    finally:
        set_attention(model, "eager")
        for part in model.modules():
            del part.workbench_attend


def _hook(module: Any, *tensors: Any, **options: Any) -> tuple[torch.Tensor, None]:
    return module.workbench_attend(*tensors, **options), None


transformers.AttentionInterface.register(DESCRIBING, _hook)
transformers.AttentionInterface.register(COMPILING, _hook)
transformers.AttentionMaskInterface.register(DESCRIBING, _mask)


@torch.no_grad()
def layers_of(model: Any, context: int) -> list[Layer]:
    """Describe the model's attention layers, as they act on up to `context` tokens."""
    layers, refusal = list[Layer](), f"model: {type(model).__name__} cannot take the workbench's attention"

    def describe(queries: Any, keys: Any, values: Any, attention_mask: Any, **options: Any) -> torch.Tensor:
        if unknown := [what for name, what in UNKNOWN.items() if options.get(name) is not None]:
            raise NotImplementedError(f"its own has {unknown[0]}")
        if mask_for := getattr(attention_mask, "mask_for", None):
            window, reach = _window_and_reach(mask_for, context)
        else:  # the model made this mask itself, so it is left to the check of the logits
            window, reach = options.get("sliding_window") or 0, context
        layers.append(Layer(keys.shape[1], max(keys.shape[3], values.shape[3]), window, reach))
        return queries.new_zeros(1, queries.shape[2], queries.shape[1], values.shape[3])

    if getattr(model.config, "alibi", False):
        raise InputError(f"{refusal}: its own has ALiBi's bias by position")
    try:
        with _standing_in(model, DESCRIBING, describe):
            model(torch.zeros(1, 1, dtype=torch.int64), use_cache=False)
    except Exception as error:
        raise InputError(f"{refusal}: {first_line(error)}") from error
    if not layers:
        raise InputError(
            f"{refusal}: it does not go through transformers' AttentionInterface, "
            "as most models with ALiBi or recurrence do not"
        )
    return layers


def _lengthened(x: torch.Tensor, channels: int) -> torch.Tensor:
    return x if x.shape[-1] == channels else torch.nn.functional.pad(x, (0, channels - x.shape[-1]))


def with_cache(model: Any, layers: Sequence[Layer], threads: int) -> torch.nn.Module:
    """Wrap the model so that it takes tokens, their start and the caches, and returns the next token's logits."""

    def forward(model: Any, tokens: torch.Tensor, start: torch.Tensor, *caches: torch.Tensor) -> torch.Tensor:
        waiting = zip(layers, caches, strict=True)

        def attend(queries: Any, keys: Any, values: Any, *_: Any, **options: Any) -> torch.Tensor:
            layer, cache = next(waiting)
            scale = queries.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
            settings = float(scale), layer.window, float(options.get("softcap") or 0), threads
            tensors = (_lengthened(each[0].transpose(0, 1), layer.channels) for each in (queries, keys, values))
            return torch.ops.workbench.attend(*tensors, start, cache, *settings)[None, ..., : values.shape[-1]]

        positions = start.long() + torch.arange(tokens.shape[1])
        with _standing_in(model, COMPILING, attend), experts.standing_in(model), InRealNumbers():
            return model(tokens, position_ids=positions[None], use_cache=False, logits_to_keep=1).logits[0, -1]

    return Tensors(model, forward)
