"""The entry point that PyTorch finds by the name "workbench"."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from workbench.common.errors import InputError
from workbench.frontend.api import compile
from workbench.frontend.torch_backend.decompositions import DECOMPOSITIONS
from workbench.frontend.torch_backend.graphs import split
from workbench.frontend.torch_backend.programs import Programs
from workbench.frontend.torch_internals import functional_backend, unchanging_inputs

# PyTorch decides which sizes vary, and `params` is for Relax modules.
OPTIONS = [
    name
    for name in inspect.signature(compile).parameters
    if name not in ("model", "example_inputs", "params", "dynamic_shapes")
]


def backend(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str = ""
) -> Callable[..., Any]:
    """Take one graph from `torch.compile`. It is compiled at its first call, which brings the real tensors."""
    if mode or (unknown := set(options or {}) - set(OPTIONS)):
        fault = "mode: this back end has none" if mode else f"options: there is no option {min(unknown)!r}"
        raise InputError(f"{fault}; its options are {', '.join(OPTIONS)}")
    for each in inputs:
        if isinstance(each, torch.Tensor) and not each.is_cpu:
            raise InputError(f"the back end takes tensors on the CPU, and got one on {each.device}")
    for_inference = functools.partial(_for_inference, {"threads": torch.get_num_threads(), **(options or {})})
    compilers = {"fw_compiler": _refuse_gradients, "inference_compiler": for_inference}
    return functional_backend(**compilers, decompositions=DECOMPOSITIONS)(graph, inputs)


def _refuse_gradients(*_: Any) -> None:
    raise InputError(
        "this graph needs gradients, and the workbench compiles only inference. "
        "Call it under `torch.no_grad()`, or call `requires_grad_(False)` on the model and its inputs"
    )


def _for_inference(options: dict[str, Any], graph: torch.fx.GraphModule, _inputs: Any) -> Callable[..., Any]:
    """PyTorch has made the graph free of side effects, and applies its writes into inputs by itself."""
    weights = unchanging_inputs()
    around = split(graph, lambda inner: Programs(inner, weights, options)).forward

    def run(arguments: list[Any]) -> Any:
        return around(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]  # it takes its arguments as one list
    return run
