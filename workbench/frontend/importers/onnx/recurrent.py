"""RNN, GRU and LSTM, unrolled. One matrix product applies the input weights to all the steps."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.frontend.importers.onnx import maths  # noqa: F401  # it registers the activations
from workbench.frontend.importers.onnx.rules import RULES, chosen, rule
from workbench.frontend.importers.onnx.shapes import require_lengths, reverse_sequences

ACTIVATIONS: dict[str, Any] = {
    **{name.lower(): RULES[name] for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "LeakyRelu", "HardSigmoid")},
    "softsign": lambda x: F.softsign(x),
    "affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "thresholdedrelu": lambda x, alpha=1.0: torch.where(x > alpha, x, 0),
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: (x * beta).tanh() * alpha,
    "elu": lambda x, alpha=1.0: F.elu(x, alpha),
}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Callable[..., Tensor]]:
    """Return the activation functions. Each takes the next alpha and beta from the lists, if it uses them."""
    waiting, bound = {"alpha": list(alphas), "beta": list(betas)}, list[Any]()
    for name in names:
        function = chosen("activations", name.lower(), ACTIVATIONS)
        used = [key for key in inspect.signature(function).parameters if waiting.get(key)]
        bound.append(functools.partial(function, **{key: waiting[key].pop(0) for key in used}))
    return bound


def _plain_cell(weights: Tensor, bias: Tensor, limited: Any, functions: Any, *_: Any) -> Any:
    return lambda given, hidden: [functions[0](limited(hidden @ weights + bias + given))]


def _gated_cell(weights: Tensor, bias: Tensor, limited: Any, functions: Any, _: Any, linear_before_reset: int) -> Any:
    size, (gate, squash) = len(weights), functions[:2]
    (for_gates, for_new), (gate_bias, new_bias) = (each.split(2 * size, -1) for each in (weights, bias))

    def step(given: Tensor, hidden: Tensor) -> list[Tensor]:
        update, reset = gate(limited(hidden @ for_gates + gate_bias + given[:, : 2 * size])).chunk(2, 1)
        past = (hidden @ for_new + new_bias) * reset if linear_before_reset else (reset * hidden) @ for_new + new_bias
        new = squash(limited(past + given[:, 2 * size :]))
        return [new + update * (hidden - new)]

    return step


def _memory_cell(weights: Tensor, bias: Tensor, limited: Any, functions: Any, peepholes: Any, coupled: int) -> Any:
    gate, squash, finish = functions[:3]

    def peeping(terms: Tensor, which: int, memory: Tensor) -> Tensor:
        return gate(limited(terms if peepholes is None else terms + peepholes.chunk(3)[which] * memory))

    def step(given: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        into, out, forget, new = (hidden @ weights + bias + given).chunk(4, 1)
        into = peeping(into, 0, memory)
        memory = (1 - into if coupled else peeping(forget, 2, memory)) * memory + into * squash(limited(new))
        return [peeping(out, 1, memory) * finish(memory), memory]

    return step


@rule("RNN", cell=_plain_cell, usual=["Tanh"])
@rule("GRU", cell=_gated_cell, usual=["Sigmoid", "Tanh"])
@rule("LSTM", cell=_memory_cell, usual=["Sigmoid", "Tanh", "Tanh"])
def _recurrent(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    *optional: Any,
    cell: Callable[..., Any],
    usual: Sequence[str],
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    """`cell` makes the function for one step, and `usual` names its default activations."""
    states = 2 if cell is _memory_cell else 1
    biases, lengths, *starts, peepholes = (*optional, *[None] * 5)[: 3 + states]
    backwards = chosen("direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    x, *starts = (each.transpose(0, 1) if layout and each is not None else each for each in (x, *starts))
    if lengths is not None:
        require_lengths(lengths, x.shape[0])
    functions = _activations(activations or [*usual] * len(backwards), activation_alpha, activation_beta)
    zeros, sequences, finals = torch.zeros(x.shape[1], hidden_size or recurrent.shape[-1], dtype=x.dtype), [], []

    def limited(values: Tensor) -> Tensor:
        return values if clip is None else values.clamp(-clip, clip)

    def turned(values: Tensor) -> Tensor:
        return values.flip(0) if lengths is None else reverse_sequences(values, lengths)

    for side, backward in enumerate(backwards):
        bias = torch.zeros(2 * weights.shape[1], dtype=x.dtype) if biases is None else biases[side]
        input_bias, hidden_bias = bias.chunk(2)
        given = (turned(x) if backward else x) @ weights[side].T + input_bias
        peephole, variant = None if peepholes is None else peepholes[side], input_forget or linear_before_reset
        step = cell(recurrent[side].T, hidden_bias, limited, functions[side * len(usual) :], peephole, variant)
        state, outputs = [zeros if each is None else each[side] for each in starts], []
        for time, terms in enumerate(given.unbind()):
            new = step(terms, *state)
            active = None if lengths is None else (lengths > time)[:, None]
            state = new if active is None else [torch.where(active, *pair) for pair in zip(new, state, strict=True)]
            outputs.append(state[0] if active is None else torch.where(active, state[0], 0))
        sequences.append(turned(torch.stack(outputs)) if backward else torch.stack(outputs))
        finals.append(state)
    whole, last = torch.stack(sequences, 1), [torch.stack(each) for each in zip(*finals, strict=True)]
    return (whole.permute(2, 0, 1, 3), *(each.transpose(0, 1) for each in last)) if layout else (whole, *last)
