"""The decoding study: how fast a language model generates text, by precision, context and runtime."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import pandas as pd
import transformers

from workbench.common.errors import CheckError, InputError, RunError, as_input_error, first_line
from workbench.common.files import decoded
from workbench.common.tables import counted, number
from workbench.compiler.targets.cpu import Cpu
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.decoding import causal_model
from workbench.frontend.decoding.decoder import Decoder
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.timelines import timeline_here
from workbench.lab.races import generating, llama_cpp
from workbench.lab.timing.clock import in_turns
from workbench.lab.timing.limits import measure_bandwidth
from workbench.lab.timing.results import Measurement, ratios_to, results_table
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import Decoding
from workbench.runtime.targets import describe, threads_of
from workbench.studies.base import Study
from workbench.studies.results import problem_findings
from workbench.studies.wording import against, latency, listing, named

OURS, LLAMA_CPP, AVX2_LANES = "workbench", "llama_cpp", 8
PARTS = {"dense": "dense layers", "experts": "experts", "attention": "attention", "normalisation": "normalisation"}


class DecodingStudy(Study[Decoding]):
    @functools.cached_property
    def decoders(self) -> dict[str, Decoder]:
        given, found = self.parameters, dict[str, Decoder]()
        self.run.note(target=str(self._target), threads=threads_of(self._target))
        context = max(given.sequence_length, max(given.contexts) + given.tokens, len(self._text[1]))
        for dtype in given.dtype:
            self.run.progress(f"Compiling {given.model} in {dtype}")
            found[dtype] = Decoder(given.model, dtype, given.threads, context)
        return found

    @functools.cached_property
    def results(self) -> pd.DataFrame:
        """The times of the prompt, and of a token after each context. The variants of each step take turns."""
        given, tables = self.parameters, []
        steps = [("prompt", given.sequence_length, 0), *(("token", each, given.tokens) for each in given.contexts)]
        for done, (step, length, count) in enumerate(steps):
            self.run.step(f"Timing a {step}, with a context of {length:,}", done, len(steps))
            prompt = np.resize(self._text[1], length).tolist()
            turns = {key: timer(prompt, count) for key, timer in self._timers.items() if callable(timer)}
            for dtype in given.dtype:
                next(self.decoders[dtype].generate(prompt, 1))  # the first pass of a length allocates its memory
            samples = zip(turns, in_turns(list(turns.values()), given.rounds), strict=True)
            measured = self._timers | {key: Measurement(key[1], samples_ms=each) for key, each in samples}
            for dtype, keys in itertools.groupby(measured, lambda key: key[0]):
                rows = [measured[key] for key in keys]
                table = results_table(rows, given.model, describe(self._target), dtype, np.nan)
                comparisons = len(steps) * max(len(turns) - len(given.dtype), 1)
                table = table.join(ratios_to(measured.get((dtype, OURS)), rows, comparisons))
                rate = 1e3 * (1 if count else length) / table.median_ms
                tables.append(table.assign(step=step, context=length, tokens_per_s=rate))
        return pd.concat(tables, ignore_index=True)

    @functools.cached_property
    def bandwidth(self) -> pd.DataFrame:
        """The rate at which a token reads memory. It reads each weight once, and the filled part of the cache."""
        rows = self.results.query("step == 'token' and variant == @OURS")[["dtype", "context", "median_ms"]]
        filled = rows.context + self.parameters.tokens // 2
        read = [self.decoders[dtype].bytes_per_token(size) for dtype, size in zip(rows.dtype, filled, strict=True)]
        rate, most = np.array(read) / rows.median_ms / 1e6, measure_bandwidth(DeviceSpec(str(self._target)))
        return rows.assign(read_mb=np.array(read) / 1e6, gb_s=rate, memory_gb_s=most, bandwidth_share=rate / most)

    @functools.cached_property
    def breakdown(self) -> pd.DataFrame:
        """A token's time by kind of layer, at the longest context, with each kernel call timed."""
        tables = []
        for dtype, decoder in self.decoders.items():
            context = np.resize(self._text[1], max(self.parameters.contexts))
            timeline = timeline_here(*decoder.next_pass(context, 1), 3 * self.parameters.rounds)
            times, kernels = np.median(timeline.duration_ms, axis=0), timeline.manifest.kernels
            kinds = (kernels[name].family.rpartition("_")[2] for name in timeline.kernels)
            calls = pd.DataFrame({"part": [PARTS.get(each, "the rest") for each in kinds], "median_ms": times})
            table = calls.groupby("part").median_ms.agg(calls="size", median_ms="sum").reset_index()
            tables.append(table.assign(dtype=dtype, share=table.median_ms / times.sum(), evidence="measured"))
        return pd.concat(tables, ignore_index=True).sort_values("median_ms", ascending=False, ignore_index=True)

    @functools.cached_property
    def perplexity(self) -> pd.DataFrame:
        """That of the workbench in each precision, and of llama.cpp where it rounds the weights too."""
        (name, tokens), rows = self._text, []
        for dtype, decoder in self.decoders.items():
            self.run.progress(f"Measuring the perplexity in {dtype}")
            rows.append((dtype, OURS, decoder.perplexity(tokens)))
            if dtype != "float32" and callable(self._timers.get((dtype, LLAMA_CPP))):
                path = llama_cpp.write_model(self._model, dtype, self.scratch)
                with contextlib.suppress(RunError):  # it reports no probability for the end of a text
                    rows.append((dtype, LLAMA_CPP, llama_cpp.perplexity(path, tokens, decoder.threads)))
        table = pd.DataFrame(rows, columns=["dtype", "variant", "perplexity"]).assign(text=name, tokens=len(tokens))
        exact = table.perplexity[table.dtype == "float32"].mean()
        return table.assign(over_float32=table.perplexity / exact, evidence="measured")

    def findings(self) -> Iterator[str]:
        """The answer gives the rate at the shortest context, the fastest other runtime, and the limit on a token."""
        fact, timed = self.run.fact, self.results[self.results.status == "ok"]
        prompts = timed[timed.step == "prompt"]
        tokens = timed[(timed.step == "token") & (timed.context == min(self.parameters.contexts))]
        who = OURS if OURS in set(timed.variant) else timed.variant.iloc[0]

        def rivals(rows: pd.DataFrame, subject: str) -> list[str]:
            others = rows[rows.variant != OURS].dropna(subset="ratio").sort_values("ratio").itertuples()
            return [against(row, f"In {row.dtype}, {subject}", named(row.variant), fact) for row in others]

        ours = tokens[tokens.variant == who].itertuples()
        rates = listing(f"{number(row.tokens_per_s)} tokens a second in {row.dtype}" for row in ours)
        beside, limits = rivals(tokens, "the workbench"), list(self._bandwidth_findings())
        yield " ".join([f"After a short prompt, {named(who)} generates {rates}.", *beside[:1], *limits[:1]])
        yield from (*beside[1:], *limits[1:])
        times = listing(f"{latency(row)} in {row.dtype}" for row in prompts[prompts.variant == who].itertuples())
        length = counted(self.parameters.sequence_length, "token")
        yield " ".join([f"For a prompt of {length}, {named(who)} takes {times}.", *rivals(prompts, "that")])
        for dtype, rows in self.perplexity.query("dtype != 'float32'").dropna().groupby("dtype", sort=False):
            changes = []
            for row in rows.itertuples():
                suffix = "" if row.variant == OURS else f", {named(row.variant)}"
                change = fact(f"change of perplexity in {dtype}{suffix}", abs(row.over_float32 - 1))
                changes.append(
                    f"{change:.2%} {'worse' if row.over_float32 > 1 else 'better'} with {named(row.variant)}"
                )
            yield f"In {dtype}, the perplexity on {self._text[0]} is {listing(changes)}, compared with float32."
        yield from problem_findings(self.results)
        if LLAMA_CPP in set(timed.variant):
            flags = llama_cpp.built_with(self.scratch)
            is_weak = Cpu.of(self._target).lanes >= AVX2_LANES and "AVX2" not in flags
            said = f"llama.cpp was built with {', '.join(flags)}"
            advice = "but without this CPU's AVX2. A build from source is faster"
            yield Caveat(f"{said}, {advice}.") if is_weak else f"{said}."
        if self.parameters.model == causal_model.MINIATURE:
            yield Caveat("This model is tiny and random, so its speed and perplexity say nothing of a real one.")

    def _bandwidth_findings(self) -> Iterator[str]:
        for row in self.bandwidth.sort_values("context", kind="stable").drop_duplicates("dtype").itertuples():
            speed = f"which uses {row.bandwidth_share:.0%} of the memory's bandwidth"
            if row.bandwidth_share > 1:
                speed = "faster than memory could send them, so the weights must fit in the cache"
            yield f"In {row.dtype}, each token reads {number(row.read_mb)} MB, {speed}."

    @functools.cached_property
    def _target(self) -> Any:
        return resolve_target(threads=self.parameters.threads)

    @functools.cached_property
    def _model(self) -> Any:
        return causal_model.load(self.parameters.model, attention=None)

    @functools.cached_property
    def _text(self) -> tuple[str, list[int]]:
        """The name and the tokens of the text for prompts and perplexity."""
        given, config = self.parameters, self._model.config
        count = min(given.text_tokens, getattr(config, "max_position_embeddings", given.text_tokens))
        if given.model == causal_model.MINIATURE and not given.text:
            return "random tokens", np.random.default_rng(0).integers(0, config.vocab_size, count).tolist()
        text, location = topics["objects"] + topics["types"], causal_model.location(given.model)
        with as_input_error(f"text: {given.text} cannot be read", OSError):
            text = decoded(Path(given.text).expanduser().read_bytes()) if given.text else text
        with as_input_error(f"model: {given.model} has no tokenizer for the text", Exception):
            tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
        if len(tokens := tokenizer(" ".join(text.split()[:count]), truncation=True, max_length=count).input_ids) < 2:
            raise InputError("text: perplexity needs at least two tokens")
        return Path(given.text).name if given.text else "Python's language reference", tokens

    @functools.cached_property
    def _timers(self) -> dict[tuple[str, str], Any]:
        """Each precision's and runtime's timer, or else the row that says why it cannot take part."""
        pairs = itertools.product(self.parameters.dtype, self.parameters.runtimes)
        return {pair: self._timer(*pair) for pair in pairs if pair[0] == "float32" or pair[1] != "pytorch"}

    def _timer(self, dtype: str, name: str) -> generating.Timer | Measurement:
        threads = threads_of(self._target)
        if name == OURS:
            return generating.timer_of(self.decoders[dtype].generate)
        if name == "pytorch":
            return generating.timer_of(generating.pytorch_generate(self._model, threads))
        if reason := llama_cpp.reason_absent(self._model.config):
            return Measurement(name, "skipped", comment=reason)
        try:
            return generating.llama_cpp_timer(self._model, dtype, threads, self._text[1][:16], self.scratch)
        except (CheckError, RunError) as error:
            return Measurement(name, "failed", comment=first_line(error))
