"""A causal model's programs, one for each length of pass, over one copy of the weights and one cache."""

import hashlib
import itertools
import numbers
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import tvm

from workbench.common.errors import CheckError, InputError, first_line
from workbench.common.precisions import INT8
from workbench.compiler.build import build
from workbench.compiler.cache import cached
from workbench.compiler.kernels.cpu.cached_attention import BLOCK
from workbench.compiler.planning import make_plan
from workbench.compiler.targets.cpu import Cpu
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.decoding import causal_model, rotary
from workbench.frontend.decoding.backend import BACKENDS
from workbench.frontend.models.importing import export
from workbench.frontend.models.sources import TorchSource
from workbench.runtime.arrays import aligned_copy
from workbench.runtime.checking import check
from workbench.runtime.program import Program
from workbench.runtime.targets import threads_of
from workbench.runtime.threads import fork_safe_lock, use_threads

LENGTHS = (1, 16, 32, 64, 128, 192, 256, 384, 512)  # a pass is filled up to the next of these
USUAL_CONTEXT, MAX_CONTEXT = 4096, 2**20
TOLERANCE = 1e-3  # logits sum the rounding of all the layers
CHECKED_STEPS, STRETCHED_TOKENS = 3, 8
LIMITS = ("max_position_embeddings", "max_target_positions")  # in a model's configuration


class Decoder:
    """Holds one context at a time."""

    def __init__(self, name: str | Path, dtype: str, threads: int | None, context: int | None) -> None:
        if dtype not in BACKENDS:
            raise InputError(f"dtype: a decoder takes {' or '.join(BACKENDS)}, got {dtype!r}")
        self.name, self.dtype, self.target = name, dtype, resolve_target(threads=threads)
        self.threads, model = threads_of(self.target), causal_model.load(name)
        self.vocabulary = int(model.get_input_embeddings().num_embeddings)
        limits = (getattr(model.config.get_text_config(), name, None) for name in LIMITS)
        most = next(filter(None, limits), MAX_CONTEXT)
        asked = min(most, USUAL_CONTEXT) if context is None else context
        if not isinstance(asked, int) or not 1 <= asked <= most:
            raise InputError(f"context: must be a whole number from 1 to {most:,} for this model, got {context!r}")
        self._layers = causal_model.layers_of(model, asked)
        self.context = min(layer.reach for layer in self._layers)
        self._why = ". Past that, the model's mask is chunked, or otherwise no sliding window" * (self.context < asked)
        if context and self._why:
            raise InputError(f"context: must be at most {self.context:,}{self._why}")
        # The context's stretches, by their ends. Within one, the model computes alike whatever the sequence's length.
        self._ends = sorted({self.context, *(min(each, self.context) for each in rotary.lengths_of_change(model))})
        # Filled now, so that memory stays flat while tokens arrive.
        self._held = held = -(-self.context // BLOCK) * BLOCK
        sizes = (2 * layer.heads * held * layer.channels for layer in self._layers)
        self._caches = [aligned_copy(np.zeros(size, "float32")) for size in sizes]
        self._identity = [_digest(model), dtype, str(self.target), str(self.context)]
        self._passes: dict[tuple[int, int], Pass] = {}
        self._owner, self._lock = object(), fork_safe_lock()
        self._open(1, self._ends[0], lambda: model)

    def __repr__(self) -> str:
        return (
            f"<Decoder for {self.name} in {self.dtype}: {self.threads} thread(s), {self.context:,} tokens of context>"
        )

    def generate(self, token_ids: Any, count: int) -> Iterator[int]:
        """Yields `count` greedy tokens after these, from a fresh context. It does not stop at an end-of-text token."""
        if not isinstance(count, numbers.Integral) or count < 0:
            raise InputError(f"count: must be a whole number of at least 0, got {count!r}")
        return self._generated(self._checked(token_ids, count - 1), count)

    def perplexity(self, token_ids: Any) -> float:
        """Of each token but the first, given those before it."""
        if len(tokens := self._checked(token_ids, -1)) < 2:
            raise InputError("token_ids: perplexity needs at least two")
        owner, surprise = self._claim(), 0.0
        for position, token in enumerate(tokens[1:]):
            logits = self._fed(tokens[position : position + 1], position, len(tokens), owner).astype("float64")
            surprise += np.log(np.exp(logits - logits.max()).sum()) + logits.max() - logits[token]
        return float(np.exp(surprise / (len(tokens) - 1)))

    def pass_for(self, count: int, total: int = 1) -> "Pass":
        """For `count` tokens of a sequence of `total`. It is compiled, or read from the cache, when first needed."""
        key = next(each for each in LENGTHS if each >= count), next(each for each in self._ends if each >= total)
        return self._passes.get(key) or self._open(*key, lambda: causal_model.load(self.name))

    def step_inputs(self, position: int) -> tuple[np.ndarray, ...]:
        """For the program of one token, at this position."""
        return np.zeros((1, 1), "int64"), np.array([position, 1], "int32"), *self._caches

    def bytes_per_token(self, position: int) -> int:
        """The dense layers' operands, and the filled part of the cache."""
        manifest = self.pass_for(1).program.manifest
        dense = sum(manifest.kernels[name].bytes for name, _, _ in manifest.sites if manifest.kernels[name].flops)
        return dense + sum(each.nbytes for each in self._caches) // self._held * position

    def _generated(self, tokens: np.ndarray, count: int) -> Iterator[int]:
        owner, position, sequence = self._claim(), 0, tokens.tolist()
        for _ in range(count):
            position = 0 if position in self._ends else position  # the cached keys were turned for a shorter sequence
            token = int(self._fed(np.array(sequence[position:]), position, len(sequence), owner).argmax())
            position = len(sequence)
            sequence.append(token)
            yield token

    def _claim(self) -> object:
        self._owner = owner = object()
        return owner

    def _fed(self, tokens: np.ndarray, position: int, total: int, owner: object) -> np.ndarray:
        """The logits after the last of them."""
        with self._lock:
            if owner is not self._owner:
                raise InputError("a later call has taken this decoder's context; make a decoder for each at once")
            for start in range(0, len(tokens), LENGTHS[-1]):
                part = tokens[start : start + LENGTHS[-1]]
                logits = self.pass_for(len(part), total)(part, position + start)
        return logits

    def _checked(self, token_ids: Any, more: int) -> np.ndarray:
        try:
            tokens = np.asarray(token_ids)
        except ValueError:  # a ragged list
            tokens = np.empty(0)
        tokens = tokens[0] if tokens.ndim == 2 and len(tokens) == 1 else tokens
        if tokens.ndim != 1 or not tokens.size or tokens.dtype.kind not in "iu":
            raise InputError(f"token_ids: must be one list of whole numbers, with at least one; got {token_ids!r:.60}")
        if len(outside := tokens[(tokens < 0) | (tokens >= self.vocabulary)]):
            raise InputError(f"token_ids: {outside[0]} is outside the vocabulary of {self.vocabulary:,}")
        if len(tokens) + more > self.context:
            raise InputError(
                f"context: this needs {len(tokens) + more:,} tokens, and the decoder holds {self.context:,}{self._why}"
            )
        return tokens

    def _open(self, length: int, end: int, load: Callable[[], Any]) -> "Pass":
        first = next((each.program for each in self._passes.values()), None)
        program = cached([*self._identity, f"{length} {end}"], lambda: self._compiled(load(), length, end, first), ())
        program.lender = first
        self._passes[length, end] = Pass(program, self._caches)
        return self._passes[length, end]

    def _compiled(self, model: Any, length: int, end: int, lender: Program | None) -> Program:
        if _digest(model) != self._identity[0]:
            raise InputError(f"model: {self.name} has changed since this decoder was made")
        if self.dtype == INT8:
            causal_model.round_weights(model)
        caches = [aligned_copy(np.zeros_like(each)) for each in self._caches]  # a context may be in progress
        inputs = (np.zeros((1, length), "int64"), np.array([0, 1], "int32"), *caches)
        module = causal_model.with_cache(model, self._layers, self.threads)
        with rotary.fixed_for(model, end):
            network = TorchSource(module, inputs, export(module, inputs)).network
        program = build(make_plan(network, self.target, backend=BACKENDS[self.dtype]))
        self._check(Pass(program, caches), caches, model, end)
        return program.borrowing(lender.digests) if lender else program

    def _check(self, run: "Pass", caches: list[np.ndarray], model: Any, end: int) -> None:
        """Compare a few passes from the start, the first of them not full, and then one that ends at `end`.

        To get that far cheaply, both sides stretch their caches, by repeating each token's keys and values.
        """
        few, draw = min(run.length, 5), np.random.default_rng(0).integers
        stops = np.unique(np.cumsum([0, max(run.length - 3, 1), *[few] * (CHECKED_STEPS - 1)]).clip(0, end))
        tokens = draw(0, self.vocabulary, stops[-1])
        for start, stop in itertools.pairwise(stops):
            logits = run(tokens[start:stop], start)
        with rotary.fixed_for(model, end):
            self._compare(logits, causal_model.next_logits(model, tokens), stop)
        if not len(last := draw(0, self.vocabulary, min(few, end - stop))):
            return
        first, own = tokens[:STRETCHED_TOKENS], transformers.DynamicCache()
        sources = np.ceil(np.linspace(0, len(first) - 1, end - len(last))).astype("int64")
        try:
            with rotary.fixed_for(model, end):
                causal_model.cached_logits(model, torch.tensor(first)[None], own)
            for each in own.layers:
                each.keys, each.values = each.keys[:, :, sources], each.values[:, :, sources]
            wanted = causal_model.cached_logits(model, torch.tensor(last)[None], own).numpy()
        except Exception as error:  # a model's code raises many kinds
            raise InputError(
                f"context: {self.name} itself fails on {end:,} tokens with a plain cache: {first_line(error)}. "
                "If that is past its last position, give a smaller context"
            ) from error
        for layer, cache in zip(self._layers, caches, strict=True):
            layer.stretch(cache, sources, Cpu.of(self.target).lanes)
        self._compare(run(last, len(sources)), wanted, end)

    def _compare(self, logits: np.ndarray, wanted: np.ndarray, count: int) -> None:
        try:
            check([logits], [wanted], TOLERANCE)
        except CheckError as error:
            raise CheckError(
                f"After {count:,} tokens, {self.name} gives a {error}. Its attention, mask or positions do more than "
                "ours, as with ALiBi, recurrence or a scale by length. If that starts late, give a smaller context."
            ) from None


class Pass:
    """A program with its arguments in place, so that a token costs one call of the VM."""

    def __init__(self, program: Program, caches: list[np.ndarray]) -> None:
        assert program.manifest.inputs[0]
        self.program, self.length = program, int(program.manifest.inputs[0].shape[1] or 1)
        self._tokens, self._span = aligned_copy(np.zeros((1, self.length), "int64")), aligned_copy(np.zeros(2, "int32"))
        self.arguments = [
            tvm.runtime.from_dlpack(each) for each in (self._tokens, self._span, *caches, *program.weights)
        ]
        self._vm = program.new_vm()
        self._vm.set_input("main", *self.arguments)
        self._run, self._output = self._vm.module["invoke_stateful"], self._vm.module["get_output"]

    def __call__(self, tokens: np.ndarray, position: int) -> np.ndarray:
        self._tokens[0, : len(tokens)], self._span[:] = tokens, (position, len(tokens))
        use_threads(self.program.threads)
        self._run("main")
        return np.from_dlpack(self._output("main", 0))


def _digest(model: Any) -> str:
    digest = hashlib.sha256(model.config.to_json_string().encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()
