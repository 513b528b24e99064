"""The operator that stands in for a model's attention, through the hook that Hugging Face's models have for that."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from tvm import relax

from workbench.compiler.kernels.cpu.cached_attention import CachedAttention
from workbench.compiler.targets.cpu import Cpu
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.decoding.layers import Layer
from workbench.frontend.importers.own_kernels import OwnKernel
from workbench.frontend.importers.tracer import rule, tracer

NAME = "workbench"

torch.library.define(
    "workbench::attend",
    "(Tensor queries, Tensor keys, Tensor values, Tensor span, Tensor cache, float scale, int window, float cap, "
    "int threads) -> Tensor",
)
torch.library.register_fake("workbench::attend", lambda queries, *_: queries.new_empty(queries.shape))


@rule(torch.ops.workbench.attend)
def _attend(*arguments: Any) -> torch.Tensor:
    """The kernel writes to the cache, which is an input of the program, and so stays where it is between calls."""
    (queries, keys, *_, cache), (scale, window, cap, threads) = arguments[:5], arguments[5:]
    context, cpu = cache.numel() // (2 * keys[0].numel()), Cpu.of(resolve_target(threads=threads))
    sizes = len(queries), queries.shape[1], keys.shape[1], keys.shape[2], context
    kernel = CachedAttention(*sizes, scale, window, cap, cpu)
    active, own = tracer(), OwnKernel(kernel.function(), 5, 0, lambda _: ())
    function = active.builder.add_func(own.in_network(), "attention")
    operands, result = list(map(active.value, arguments[:5])), relax.TensorType(list(queries.shape), "float32")
    return active.emit(relax.call_tir(function, operands, result))


@dataclass
class Call:
    """What the layers' attention needs during one call of the model."""

    span: torch.Tensor
    waiting: Iterator[tuple[Layer, torch.Tensor]]  # the layers that are still to come, with their caches
    threads: int


def attention(module: Any, queries: Any, keys: Any, values: Any, *_: Any, **options: Any) -> tuple[Any, None]:
    """Stand in for a layer's attention. The tensors are [1, head, token, channel]."""
    current: Call = module.workbench_call
    layer, cache = next(current.waiting)
    scale = queries.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    settings = float(scale), layer.window, float(options.get("softcap") or 0), current.threads
    tensors = (each[0].transpose(0, 1) for each in (queries, keys, values))
    return torch.ops.workbench.attend(*tensors, current.span, cache, *settings)[None], None


transformers.AttentionInterface.register(NAME, attention)
