"""Timers for the runtimes that generate text."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from workbench.common.errors import CheckError
from workbench.common.precisions import INT4
from workbench.frontend.decoding import causal_model
from workbench.lab.races import llama_cpp
from workbench.lab.timing.clock import Timed, wait_until_idle

Generate = Callable[[Sequence[int], int], Iterator[int]]
# Takes a prompt and a count. It times one of `count` tokens after the first, or the prompt itself if the count is 0.
Timer = Callable[[Sequence[int], int], Timed]
CHECKED_TOKENS = 8
# How far below the best logit that of llama.cpp's token may be, as a share of their range.
NEAR_BEST, NEAR_BEST_IN_INT4 = 0.05, 0.25


def timer_of(generate: Generate) -> Timer:
    def timed(prompt: Sequence[int], count: int) -> float:
        wait_until_idle()
        list(generate(prompt[:1], 2))  # as llama.cpp's benchmark warms itself up
        stamps = [time.perf_counter(), *(time.perf_counter() for _ in generate(prompt, count + 1))]
        return 1e3 * ((stamps[-1] - stamps[1]) / count if count else stamps[1] - stamps[0])

    return lambda prompt, count: functools.partial(timed, prompt, count)


def pytorch_generate(model: Any, threads: int) -> Generate:
    """Return a greedy loop over the model's own code and cache."""

    def generate(prompt: Sequence[int], count: int) -> Iterator[int]:
        torch.set_num_threads(threads)
        tokens, cache = torch.tensor([list(prompt)]), transformers.DynamicCache(config=model.config)
        for _ in range(count):
            with torch.inference_mode():
                tokens = causal_model.cached_logits(model, tokens, cache).argmax().view(1, 1)
            yield int(tokens)

    return generate


def llama_cpp_timer(model: Any, dtype: str, threads: int, prompt: Sequence[int], folder: Path) -> Timer:
    """Check llama.cpp's tokens, and return its timer. That uses flash attention only where it is faster."""
    path, tokens = llama_cpp.write_model(model, dtype, folder), list(prompt)
    limit = NEAR_BEST_IN_INT4 if dtype == INT4 else NEAR_BEST
    for token in llama_cpp.greedy_tokens(path, prompt, CHECKED_TOKENS, threads):
        logits = causal_model.next_logits(model, tokens)
        if logits.max() - logits[token] > limit * (logits.max() - logits.min()):
            raise CheckError(f"llama.cpp gives the token {token} where the model gives {logits.argmax()}")
        tokens.append(token)

    def timed(flash: bool, length: int, count: int) -> float:
        wait_until_idle()
        return llama_cpp.milliseconds(path, threads, length, count, flash)

    def timer(prompt: Sequence[int], count: int) -> Timed:
        options = [functools.partial(timed, flash, len(prompt), count) for flash in (False, True)]
        return min(options, key=lambda option: min(option(), option()))

    return timer
