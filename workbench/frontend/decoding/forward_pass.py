"""One forward pass of a decoder, for one token or a prompt of any length: how it is compiled, checked and called."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
import tvm

from workbench.common.errors import CheckError, InputError, first_line
from workbench.common.precisions import PRECISIONS
from workbench.compiler import pipelines
from workbench.compiler.backends.cpu.backend import CpuBackend
from workbench.compiler.choices import STRASSEN
from workbench.compiler.kernels.cpu.cached_attention import BLOCK
from workbench.compiler.network import Network
from workbench.compiler.pass_manager import GraphPass, StepPass
from workbench.compiler.passes.decoding import chosen_weights, rotations, streaming
from workbench.compiler.targets.cpu import Cpu
from workbench.frontend.decoding import attention, causal_model, experts
from workbench.frontend.models.importing import export
from workbench.frontend.models.rounding import Nudged
from workbench.frontend.models.size_guards import guards_of, input_sizes
from workbench.frontend.models.sources import Source, TorchSource
from workbench.runtime.arrays import aligned_copy
from workbench.runtime.checking import MARGIN, Arrays, Outputs, check, relative_error
from workbench.runtime.program import Program
from workbench.runtime.ranges import Ranges
from workbench.runtime.targets import threads_of
from workbench.runtime.threads import use_threads

TOLERANCE = 1e-3  # the logits add up the rounding of all the layers
DRAWS = 3  # of tokens, for a mixture of experts: rounding can tip a token's choice of them
USUAL_PROMPT, LONGEST_PASS, REPEATED_TOKENS = 128, 512, 8
# The tokens in each of the passes that check a program: a single one, or numbers around the edges of its tiles.
CHECKED_LENGTHS = {False: (1, 1, 1), True: (67, 2, 3, 9, 16, 5)}


class DecoderBackend(CpuBackend):
    """The CPU's back end for a model whose weights are read from memory for every token."""

    passes: ClassVar = [
        GraphPass("chosen_weights", "Reads the weights of the chosen experts where they lie", chosen_weights),
        GraphPass("rotations", "Computes a rotary embedding in one kernel", rotations),
        *(each for each in pipelines.CPU if each.name != STRASSEN),  # a single token could not share its weights
        StepPass("streaming", "Reads a single row's weights in long streams", streaming),
    ]


@dataclass(frozen=True)
class Setup:
    """What all the passes of one decoder share."""

    name: str | Path
    digest: str  # of the model's configuration and weights
    dtype: str  # as `compile` names it
    target: tvm.target.Target
    layers: list[attention.Layer]
    context: int

    def new_caches(self) -> list[np.ndarray]:
        """Return each layer's cache. They are written to now, so that memory does not grow as tokens arrive."""
        positions = -(-self.context // BLOCK) * BLOCK
        return [aligned_copy(np.zeros(2 * each.heads * positions * each.channels, "float32")) for each in self.layers]


class Pass:
    """A program with its arguments in place, so that a token costs one call of the VM."""

    def __init__(self, program: Program, caches: list[np.ndarray]) -> None:
        self.program, self._vm = program, program.new_vm()
        self._tokens, self._start = (
            aligned_copy(np.zeros((1, LONGEST_PASS), "int64")),
            aligned_copy(np.zeros(1, "int32")),
        )
        self._others = list(map(tvm.runtime.from_dlpack, (self._start, *caches, *program.weights)))
        self._run, self._output = self._vm.module["invoke_stateful"], self._vm.module["get_output"]
        self._length = 0  # of the tokens that the VM holds

    def takes(self, length: int) -> bool:
        """A model may branch on its number of tokens, and then only some numbers were traced."""
        ranges = self.program.manifest.ranges
        return ranges.takes(ranges.shapes(dict.fromkeys(ranges.symbols, length))) if ranges else length == 1

    def __call__(self, tokens: np.ndarray, position: int) -> np.ndarray:
        """Add these tokens to the caches from `position` on, and return the logits after the last."""
        self._tokens[0, : len(tokens)], self._start[0] = tokens, position
        if len(tokens) != self._length:
            self._vm.set_input("main", tvm.runtime.from_dlpack(self._tokens[:, : len(tokens)]), *self._others)
            self._length = len(tokens)
        use_threads(self.program.threads)
        self._run("main")
        return np.from_dlpack(self._output("main", 0))


class PassSource(Source):
    """The model on one token, or on several, of a sequence of up to `end`. Its program borrows `lender`'s weights.

    It has no example, since it checks itself over several passes. `grouped` rounds the model's weights, once, and
    returns their steps and scales.
    """

    def __init__(self, setup: Setup, several: bool, end: int, lender: Program | None, model: Any, grouped: Any) -> None:
        super().__init__(str(setup.name), ())
        self._setup, self._several, self._end, self._lender = setup, several, end, lender
        self._model, self._grouped = model, grouped

    def identity(self) -> list[str | np.ndarray]:
        return [repr((self._setup.digest, self._setup.dtype, self._setup.context, self._several, self._end))]

    def import_network(self) -> Network:
        setup, model, grouped = self._setup, self._model, self._grouped()
        module = attention.with_cache(model, setup.layers, threads_of(setup.target))
        tokens, caches = np.zeros((1, USUAL_PROMPT if self._several else 1), "int64"), setup.new_caches()
        inputs, program = (tokens, np.zeros(1, "int32"), *caches), None
        with causal_model.rotaries_fixed_for(model, self._end):
            if self._several:
                program = export(module, inputs, [{1: torch.export.Dim.DYNAMIC}, None, *[None] * len(caches)])
            source = TorchSource(module, inputs, program)
            if program and (sizes := input_sizes(program)):
                ranges = Ranges(inputs=sizes, guards=guards_of(source, sizes, has_module=False)).renamed()
                source.ranges = ranges.within("s0", 2, LONGEST_PASS)
            addresses = {name: each.ctypes.data for name, each in source.network.params.items()}
            return replace(
                source.network, quantised={name: grouped[at] for name, at in addresses.items() if at in grouped}
            )

    def run(self, inputs: Arrays) -> Outputs:
        """Return the logits after a whole sequence of tokens, by the model's own attention."""
        with causal_model.rotaries_fixed_for(self._model, self._end):
            return (causal_model.next_logits(self._model, inputs[0]),)

    def after_build(self, program: Program) -> Program:
        seeds = range(DRAWS if any(map(experts.is_experts, self._model.modules())) else 1)
        for seed in seeds:
            with contextlib.suppress(*[CheckError] * (seed != seeds[-1])):
                self._check(program, seed)
                break
        return program.borrowing(self._lender.digests) if self._lender else program

    def _check(self, program: Program, seed: int) -> None:
        """Check a few passes from the start, and then one that ends at `end`."""
        run, draw = Pass(program, caches := self._setup.new_caches()), np.random.default_rng(seed).integers
        lengths, stops = [each for each in CHECKED_LENGTHS[self._several] if run.takes(each)], [0]
        for length in lengths:
            stops += [stops[-1] + length] if stops[-1] + length <= self._end else []
        vocabulary = self._model.get_input_embeddings().num_embeddings
        tokens = draw(0, vocabulary, stop := stops[-1])
        if logits := [run(tokens[start:end], start).copy() for start, end in itertools.pairwise(stops)]:
            self._compare(logits[-1], lambda: self.run([tokens])[0], stop)
        if stop and run.takes(len(last := draw(0, vocabulary, min(lengths[-1], self._end - stop)))):
            # To get that far quickly, both sides fill their caches by repeating the first tokens' keys and values.
            first = tokens[:REPEATED_TOKENS]
            sources = np.ceil(np.linspace(0, len(first) - 1, self._end - len(last))).astype("int64")
            for layer, cache in zip(self._setup.layers, caches, strict=True):
                layer.stretch(cache, sources, Cpu.of(self._setup.target).lanes)
            self._compare(run(last, len(sources)), lambda: self._logits_at_end(first, sources, last), self._end)

    def _logits_at_end(self, first: np.ndarray, sources: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Run the model on `last`, with a cache of its own in which position n holds `first[sources[n]]`."""
        cache = transformers.DynamicCache()
        try:
            with causal_model.rotaries_fixed_for(self._model, self._end):
                causal_model.cached_logits(self._model, torch.tensor(first)[None], cache)
            for each in cache.layers:
                each.keys, each.values = each.keys[:, :, sources], each.values[:, :, sources]
            return causal_model.cached_logits(self._model, torch.tensor(last)[None], cache).numpy()
        except Exception as error:  # a model's code raises many kinds
            raise InputError(
                f"context: {self.name} itself fails on {self._end:,} tokens with a plain cache: {first_line(error)}. "
                "If that is past its last position, give a smaller context"
            ) from error

    def _compare(self, logits: np.ndarray, reference: Callable[[], np.ndarray], count: int) -> None:
        """A program that rounds its data may be off by a few times as much as such noise moves the model."""
        wanted, tolerance, precision = reference(), TOLERANCE, PRECISIONS[self._setup.dtype]
        if precision.factors:
            with Nudged(precision.sum_error, seed=0, sign=1):
                noisy = reference()
            tolerance += MARGIN * relative_error([noisy], [wanted])
        try:
            check([logits], [wanted], tolerance)
        except CheckError as error:
            raise CheckError(
                f"After {count:,} tokens, {self.name} gives a {error}. Its attention, mask or positions do more than "
                "ours, as with ALiBi, recurrence or a scale by length. If that starts late, give a smaller context."
            ) from None
