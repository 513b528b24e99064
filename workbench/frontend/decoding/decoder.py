"""Generates text with a causal model. Its programs for a token and for a prompt share the weights and a cache."""

import functools
import itertools
import numbers
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from workbench.common.errors import InputError
from workbench.common.precisions import BFLOAT16, GROUPED_BITS, INT4, INT8, INT8_GROUPED
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings, compile
from workbench.frontend.decoding import attention, causal_model
from workbench.frontend.decoding.forward_pass import LONGEST_PASS, DecoderBackend, Pass, PassSource, Setup
from workbench.frontend.decoding.rounded_weights import quantise
from workbench.runtime.program import Program
from workbench.runtime.targets import threads_of
from workbench.runtime.threads import fork_safe_lock

DTYPES = {"float32": "float32", BFLOAT16: BFLOAT16, INT8: INT8_GROUPED, INT4: INT4}  # with the names that `compile` has
USUAL_CONTEXT = 4096


class Decoder:
    """A compiled language model. It holds the context of one sequence at a time."""

    def __init__(self, name: str | Path, dtype: str, threads: int | None, context: int | None) -> None:
        if not isinstance(dtype, str) or dtype not in {*DTYPES, INT8_GROUPED}:
            raise InputError(f"dtype: a decoder takes one of {', '.join(DTYPES)}, got {dtype!r}")
        self.name, self.dtype, self.target = name, dtype, resolve_target(threads=threads)
        self.threads, model = threads_of(self.target), causal_model.load(name)
        self.vocabulary = int(model.get_input_embeddings().num_embeddings)
        most = causal_model.longest(model)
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
        kind = DTYPES.get(dtype, dtype)
        self._setup = Setup(name, causal_model.digest(model), kind, self.target, layers, self.context)
        self._caches = self._setup.new_caches()
        self._passes: dict[tuple[bool, int], Pass] = {}
        self._owner, self._lock = object(), fork_safe_lock()
        self._held, self._held_end = (
            np.zeros(0, "int64"),
            0,
        )  # the cache's tokens, and the end that they were rotated for
        grouped = functools.cache(lambda: quantise(model, kind) if kind in GROUPED_BITS else {})
        for several, end in itertools.product((False, True), self._ends):
            lender = next((each.program for each in self._passes.values()), None)
            source = PassSource(self._setup, several, end, lender, model, grouped)
            program = compile(source, Settings(self.target, kind, backend=DecoderBackend(), cache=True))
            program.lender = lender
            self._passes[several, end] = Pass(program, self._caches)

    def __repr__(self) -> str:
        return (
            f"<Decoder for {self.name} in {self.dtype}: {self.threads} thread(s), {self.context:,} tokens of context>"
        )

    @property
    def tokens(self) -> list[int]:
        """The tokens whose keys and values are in the cache."""
        return self._held.tolist()

    def generate(
        self,
        token_ids: Any,
        count: int,
        *,
        processors: Iterable[Any] = (),
        sample: bool = False,
        stopping: Iterable[Any] = (),
        reuse: bool = False,
    ) -> Iterator[int]:
        """Yield up to `count` tokens after these. By default they are greedy, and no token ends them.

        Args:
            processors: transformers' logits processors, such as `TopPLogitsWarper(0.9)`.
            sample: Whether to draw each token, with PyTorch's global generator, as transformers does.
            stopping: transformers' stopping criteria, such as `EosTokenCriteria(2)`.
            reuse: Whether to continue from the start of `token_ids` that the cache holds, as in a chat's next turn.
        """
        if not isinstance(count, numbers.Integral) or count < 0:
            raise InputError(f"count: must be a whole number of at least 0, got {count!r}")
        for name, given in {"processors": processors, "stopping": stopping}.items():
            if not isinstance(given, list | tuple) or not all(map(callable, given)):
                raise InputError(f"{name}: must be a list of transformers' objects or of functions, got {given!r:.60}")
        return self._generated(self.checked(token_ids, count - 1), count, processors, sample, stopping, reuse)

    def logits(self, token_ids: Any, *, every: bool = False, reuse: bool = True) -> np.ndarray:
        """Return the logits after this whole sequence. The start of it that the cache holds is not computed again.

        With `every`, there is a row of logits after each token.
        """
        tokens, owner = self.checked(token_ids, 0), self._claim(reuse)
        if not every:
            return self._after(tokens, len(tokens), owner).copy()
        return np.array([self._after(tokens[: end + 1], len(tokens), owner).copy() for end in range(len(tokens))])

    def perplexity(self, token_ids: Any) -> float:
        """Return the perplexity of the model on these tokens. The first only serves as context."""
        if len(tokens := self.checked(token_ids, -1)) < 2:
            raise InputError("token_ids: perplexity needs at least two")
        owner, surprise = self._claim(reuse=False), 0.0
        for position, token in enumerate(tokens[1:], start=1):
            logits = self._after(tokens[:position], min(len(tokens), self.context), owner).astype("float64")
            surprise += np.log(np.exp(logits - logits.max()).sum()) + logits.max() - logits[token]
        return float(np.exp(surprise / (len(tokens) - 1)))

    def pass_for(self, count: int, total: int = 1) -> Pass:
        """Return the pass for `count` tokens of a sequence of `total`."""
        return self._passes[count > 1, self._end_of(total)]

    def next_pass(self, token_ids: Any, count: int) -> tuple[Program, tuple[np.ndarray, ...]]:
        """Put these tokens in the cache. Return the program for `count` more, and inputs on which to time it."""
        tokens = self.checked(token_ids, count) if token_ids is not None else np.zeros(0, "int64")
        total, owner = len(tokens) + count, self._claim(reuse=token_ids is not None)
        if total > self.context or not self.pass_for(count, total).takes(count):
            most = min(LONGEST_PASS, self.context - len(tokens))
            raise InputError(f"sizes: one pass of this decoder takes 1 to {most} tokens, got {count}")
        if len(tokens):
            self._after(tokens, total, owner)
        more = np.random.default_rng(0).integers(0, self.vocabulary, (1, count))
        return self.pass_for(count, total).program, (more, np.array([len(tokens)], "int32"), *self._caches)

    def bytes_per_token(self, position: int) -> int:
        """Count the bytes that a token reads: the dense layers' operands, and the filled part of the cache."""
        manifest = self.pass_for(1).program.manifest
        dense = sum(manifest.kernels[name].bytes for name, _, _ in manifest.sites if manifest.kernels[name].flops)
        channels = sum(each.heads * each.channels for each in self._setup.layers)
        return dense + position * channels * 2 * 4  # a key and a value in float32

    def _generated(
        self, sequence: np.ndarray, count: int, processors: Any, sample: bool, stopping: Any, reuse: bool
    ) -> Iterator[int]:
        owner = self._claim(reuse)
        for _ in range(count):
            scores: Any = self._after(sequence, len(sequence), owner)
            if processors or sample or stopping:
                scores = transformers.LogitsProcessorList(processors)(
                    torch.tensor(sequence)[None], torch.tensor(scores)[None]
                )
            token = int(torch.multinomial(scores.softmax(-1), 1) if sample else scores.argmax())
            sequence = np.append(sequence, token)
            yield token
            if any(each(torch.tensor(sequence)[None], scores) for each in stopping):
                return

    def _claim(self, reuse: bool) -> object:
        with self._lock:
            self._owner, self._held = object(), self._held if reuse else self._held[:0]
            return self._owner

    def _after(self, tokens: np.ndarray, total: int, owner: object) -> np.ndarray:
        """Put these tokens of a sequence of `total` in the cache, and return the logits after the last."""
        with self._lock:
            if owner is not self._owner:
                raise InputError("a later call has taken this decoder's context; make a decoder for each at once")
            end = self._end_of(total)
            held = self._held[: len(tokens) - 1 if end == self._held_end else 0]
            position = int(np.append(held != tokens[: len(held)], True).argmax())
            while position < len(tokens):
                self._held, self._held_end = tokens[:position], end  # first, in case the pass is interrupted
                lengths = range(min(len(tokens) - position, LONGEST_PASS), 0, -1)
                count = next(each for each in lengths if self.pass_for(each, total).takes(each))
                logits = self.pass_for(count, total)(tokens[position : position + count], position)
                position += count
            self._held = tokens
        return logits

    def _end_of(self, total: int) -> int:
        return next(each for each in self._ends if each >= total)

    def checked(self, token_ids: Any, more: int) -> np.ndarray:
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
        return tokens.astype("int64")
