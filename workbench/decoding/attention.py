"""The operator that stands in for a model's attention, through the hook that Hugging Face's models have for that."""

from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from tvm import relax

from workbench.importers.own_kernels import OwnKernel
from workbench.importers.tracer import rule, tracer
from workbench.schedules.cpu.cached_attention import CachedAttention
from workbench.targets import Cpu, resolve_target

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
    kernel = CachedAttention(
        len(queries), queries.shape[1], keys.shape[1], keys.shape[2], context, scale, window, cap, cpu
    )
    active, own = tracer(), OwnKernel(kernel.function(), 5, 0, lambda _: ())
    function = active.builder.add_func(own.in_network(), "attention")
    operands, result = list(map(active.value, arguments[:5])), relax.TensorType(list(queries.shape), "float32")
    return active.emit(relax.call_tir(function, operands, result))


@dataclass
class Call:
    """What the layers' attention needs during one call of the model. Without caches, it only notes their sizes."""

    span: torch.Tensor | None = None
    caches: tuple[torch.Tensor, ...] = ()
    threads: int = 1
    sizes: list[int] = field(default_factory=list)  # the elements that each layer so far caches for a position


def attention(
    module: Any, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, _mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Its tensors are [1, head, token, channel]."""
    current: Call = module.workbench_call
    if values.shape != keys.shape:
        raise NotImplementedError("its keys and values differ in size")
    current.sizes.append(2 * keys.shape[1] * keys.shape[3])
    if not current.caches:
        return queries.transpose(1, 2), None
    scale = queries.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    settings = float(scale), options.get("sliding_window") or 0, float(options.get("softcap") or 0), current.threads
    tensors = (each[0].transpose(0, 1) for each in (queries, keys, values))
    return torch.ops.workbench.attend(*tensors, current.span, current.caches[len(current.sizes) - 1], *settings)[
        None
    ], None


transformers.AttentionInterface.register(NAME, attention)
