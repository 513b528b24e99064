"""A causal model's programs, one for each length of pass, over one copy of the weights and one cache."""

import hashlib
import itertools
import numbers
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from workbench.common.precisions import INT8
from workbench.compiler.build import build
from workbench.compiler.cache import cached
from workbench.compiler.planning import make_plan
from workbench.decoding import causal_model
from workbench.decoding.backend import BACKENDS
from workbench.errors import CheckError, InputError
from workbench.models.importing import export
from workbench.models.sources import TorchSource
from workbench.runtime.arrays import aligned_copy
from workbench.runtime.checking import check
from workbench.runtime.program import Program
from workbench.runtime.threads import use_threads
from workbench.schedules.cpu.cached_attention import BLOCK
from workbench.targets import resolve_target, threads_of

LENGTHS = (1, 16, 32, 64, 128, 192, 256, 384, 512)  # a pass is filled up to the next of these
USUAL_CONTEXT, MAX_CONTEXT = 4096, 2**20
TOLERANCE = 1e-3  # logits sum the rounding of all the layers
CHECKED_STEPS = 3


class Decoder:
    """Holds one context at a time."""

    def __init__(self, name: str | Path, dtype: str, threads: int | None, context: int | None) -> None:
        if dtype not in BACKENDS:
            raise InputError(f"dtype: a decoder takes {' or '.join(BACKENDS)}, got {dtype!r}")
        self.name, self.dtype, self.target = name, dtype, resolve_target(threads=threads)
        self.threads, model = threads_of(self.target), causal_model.load(name)
        self.vocabulary = int(model.get_input_embeddings().num_embeddings)
        most = getattr(model.config, "max_position_embeddings", None) or MAX_CONTEXT
        self.context = min(most, USUAL_CONTEXT) if context is None else context
        if not isinstance(self.context, int) or not 1 <= self.context <= most:
            raise InputError(f"context: must be a whole number from 1 to {most:,} for this model, got {context!r}")
        # Filled now, so that memory stays flat while tokens arrive.
        self._held = held = -(-self.context // BLOCK) * BLOCK
        self._caches = [aligned_copy(np.zeros(size * held, "float32")) for size in causal_model.cache_sizes(model)]
        self._identity = [_digest(model), dtype, str(self.target), str(held)]
        self._passes: dict[int, Pass] = {}
        self._owner, self._lock = object(), threading.Lock()
        self._open(1, lambda: model)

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
            logits = self._fed(tokens[position : position + 1], position, owner).astype("float64")
            surprise += np.log(np.exp(logits - logits.max()).sum()) + logits.max() - logits[token]
        return float(np.exp(surprise / (len(tokens) - 1)))

    def pass_for(self, count: int) -> "Pass":
        """It is compiled, or read from the cache, when it is first needed."""
        length = next(each for each in LENGTHS if each >= count)
        return self._passes.get(length) or self._open(length, lambda: causal_model.load(self.name))

    def step_inputs(self, position: int) -> tuple[np.ndarray, ...]:
        """For the program of one token, at this position."""
        return np.zeros((1, 1), "int64"), np.array([position, 1], "int32"), *self._caches

    def bytes_per_token(self, position: int) -> int:
        """The dense layers' operands, and the filled part of the cache."""
        manifest = self.pass_for(1).program.manifest
        dense = sum(manifest.kernels[name].bytes for name, _, _ in manifest.sites if manifest.kernels[name].flops)
        return dense + sum(each.nbytes for each in self._caches) // self._held * position

    def _generated(self, tokens: np.ndarray, count: int) -> Iterator[int]:
        owner, position = self._claim(), 0
        for _ in range(count):
            token = int(self._fed(tokens, position, owner).argmax())
            position, tokens = position + len(tokens), np.array([token])
            yield token

    def _claim(self) -> object:
        self._owner = owner = object()
        return owner

    def _fed(self, tokens: np.ndarray, position: int, owner: object) -> np.ndarray:
        """The logits after the last of them."""
        with self._lock:
            if owner is not self._owner:
                raise InputError("a later call has taken this decoder's context; make a decoder for each at once")
            for start in range(0, len(tokens), LENGTHS[-1]):
                part = tokens[start : start + LENGTHS[-1]]
                logits = self.pass_for(len(part))(part, position + start)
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
                f"context: this needs {len(tokens) + more:,} tokens, and the decoder holds {self.context:,}"
            )
        return tokens

    def _open(self, length: int, load: Callable[[], Any]) -> "Pass":
        step = self._passes[1].program if length > 1 else None
        program = cached([*self._identity, str(length)], lambda: self._compiled(load(), length, step), ())
        program.lender = step
        self._passes[length] = Pass(program, self._caches)
        return self._passes[length]

    def _compiled(self, model: Any, length: int, lender: Program | None) -> Program:
        if _digest(model) != self._identity[0]:
            raise InputError(f"model: {self.name} has changed since this decoder was made")
        if self.dtype == INT8:
            causal_model.round_weights(model)
        caches = [aligned_copy(np.zeros_like(each)) for each in self._caches]  # a context may be in progress
        inputs = (np.zeros((1, length), "int64"), np.array([0, 1], "int32"), *caches)
        module = causal_model.with_cache(model, self.threads)
        network = TorchSource(module, inputs, export(module, inputs)).network
        program = build(make_plan(network, self.target, backend=BACKENDS[self.dtype]))
        self._check(Pass(program, caches), model)
        return program.borrowing(lender.digests) if lender else program

    def _check(self, run: "Pass", model: Any) -> None:
        """A few passes, the first of them not full, against the model's own attention over all their tokens."""
        counts = [max(run.length - 3, 1), *[min(run.length, 5)] * (CHECKED_STEPS - 1)]
        ends = np.unique(np.cumsum([0, *counts]).clip(0, self.context))
        tokens = np.random.default_rng(0).integers(0, self.vocabulary, ends[-1])
        for start, end in itertools.pairwise(ends):
            logits = run(tokens[start:end], start)
        try:
            check([logits], [causal_model.next_logits(model, tokens)], TOLERANCE)
        except CheckError as error:
            raise CheckError(
                f"With its cache, {self.name} gives a {error}. Its attention may do more than ours."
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
