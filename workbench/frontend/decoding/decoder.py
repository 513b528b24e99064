"""Generates text with a causal model. Its programs for a token and for a prompt share the weights and a cache."""

import functools
import itertools
import numbers
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from workbench.common.errors import InputError
from workbench.common.precisions import INT8
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings, compile
from workbench.frontend.decoding import attention, causal_model
from workbench.frontend.decoding.forward_pass import LONGEST_PASS, DecoderBackend, Pass, PassSource, Setup
from workbench.runtime.targets import threads_of
from workbench.runtime.threads import fork_safe_lock

DTYPES = ("float32", "int8")
USUAL_CONTEXT, MAX_CONTEXT = 4096, 2**20
LIMITS = ("max_position_embeddings", "max_target_positions")  # in a model's configuration


class Decoder:
    """A compiled language model. It holds the context of one sequence at a time."""

    def __init__(self, name: str | Path, dtype: str, threads: int | None, context: int | None) -> None:
        if dtype not in DTYPES:
            raise InputError(f"dtype: a decoder takes {' or '.join(DTYPES)}, got {dtype!r}")
        self.name, self.dtype, self.target = name, dtype, resolve_target(threads=threads)
        self.threads, model = threads_of(self.target), causal_model.load(name)
        self.vocabulary = int(model.get_input_embeddings().num_embeddings)
        limits = (getattr(model.config.get_text_config(), name, None) for name in LIMITS)
        most = next(filter(None, limits), MAX_CONTEXT)
        asked = min(most, USUAL_CONTEXT) if context is None else context
        if not isinstance(asked, int) or not 1 <= asked <= most:
            raise InputError(f"context: must be a whole number from 1 to {most:,} for this model, got {context!r}")
        layers = attention.layers_of(model, asked)
        self.context = min(layer.reach for layer in layers)
        self._why = ". Past that, the model's mask is chunked, or no sliding window" if self.context < asked else ""
        if context and self._why:
            raise InputError(f"context: must be at most {self.context:,}{self._why}")
        # The lengths past which the model computes differently, and so needs other programs.
        self._ends = sorted({min(each, self.context) for each in (self.context, *causal_model.rotary_changes(model))})
        self._setup = Setup(name, causal_model.digest(model), dtype, self.target, layers, self.context)
        self._caches = self._setup.new_caches()
        self._passes: dict[tuple[bool, int], Pass] = {}
        self._owner, self._lock = object(), fork_safe_lock()
        grouped = functools.cache(lambda: causal_model.quantise(model) if dtype == INT8 else {})
        for several, end in itertools.product((False, True), self._ends):
            lender = next((each.program for each in self._passes.values()), None)
            source = PassSource(self._setup, several, end, lender, model, grouped)
            program = compile(source, Settings(self.target, backend=DecoderBackend(), cache=True))
            program.lender = lender
            self._passes[several, end] = Pass(program, self._caches)

    def __repr__(self) -> str:
        return (
            f"<Decoder for {self.name} in {self.dtype}: {self.threads} thread(s), {self.context:,} tokens of context>"
        )

    def generate(self, token_ids: Any, count: int) -> Iterator[int]:
        """Yield `count` greedy tokens after these, from a fresh context. It does not stop at an end-of-text token."""
        if not isinstance(count, numbers.Integral) or count < 0:
            raise InputError(f"count: must be a whole number of at least 0, got {count!r}")
        return self._generated(self._checked(token_ids, count - 1), count)

    def perplexity(self, token_ids: Any) -> float:
        """Return the perplexity of the model on these tokens. The first only serves as context."""
        if len(tokens := self._checked(token_ids, -1)) < 2:
            raise InputError("token_ids: perplexity needs at least two")
        owner, surprise = self._claim(), 0.0
        for position, token in enumerate(tokens[1:]):
            logits = self._feed(tokens[position : position + 1], position, len(tokens), owner).astype("float64")
            surprise += np.log(np.exp(logits - logits.max()).sum()) + logits.max() - logits[token]
        return float(np.exp(surprise / (len(tokens) - 1)))

    def pass_for(self, count: int, total: int = 1) -> Pass:
        """Return the pass for `count` tokens of a sequence of `total`."""
        return self._passes[count > 1, next(each for each in self._ends if each >= total)]

    def step_inputs(self, position: int) -> tuple[np.ndarray, ...]:
        """Return the inputs on which the one-token program computes this position."""
        return np.zeros((1, 1), "int64"), np.array([position], "int32"), *self._caches

    def bytes_per_token(self, position: int) -> int:
        """Count the bytes that a token reads: the dense layers' operands, and the filled part of the cache."""
        manifest = self.pass_for(1).program.manifest
        dense = sum(manifest.kernels[name].bytes for name, _, _ in manifest.sites if manifest.kernels[name].flops)
        channels = sum(each.heads * each.channels for each in self._setup.layers)
        return dense + position * channels * 2 * 4  # a key and a value in float32

    def _generated(self, tokens: np.ndarray, count: int) -> Iterator[int]:
        owner, position, sequence = self._claim(), 0, tokens.tolist()
        for _ in range(count):
            position = 0 if position in self._ends else position  # the cached keys were rotated for a shorter sequence
            token = int(self._feed(np.array(sequence[position:]), position, len(sequence), owner).argmax())
            position = len(sequence)
            sequence.append(token)
            yield token

    def _claim(self) -> object:
        self._owner = owner = object()
        return owner

    def _feed(self, tokens: np.ndarray, position: int, total: int, owner: object) -> np.ndarray:
        """Add these tokens to the context, and return the logits after the last."""
        with self._lock:
            if owner is not self._owner:
                raise InputError("a later call has taken this decoder's context; make a decoder for each at once")
            while len(tokens):
                lengths = range(min(len(tokens), LONGEST_PASS), 0, -1)
                count = next(each for each in lengths if self.pass_for(each, total).takes(each))
                logits = self.pass_for(count, total)(tokens[:count], position)
                tokens, position = tokens[count:], position + count
        return logits

    def _checked(self, token_ids: Any, more: int) -> np.ndarray:
        """Return the tokens as a vector, if they are valid and the context has room for `more` after them."""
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
