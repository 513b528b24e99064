"""The runtimes that generate text, each as something that times a prompt or a run of tokens."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from workbench.common.errors import CheckError
from workbench.frontend.decoding import causal_model
from workbench.lab.races import llama_cpp
from workbench.lab.timing.clock import Timed

Generate = Callable[[Sequence[int], int], Iterator[int]]
# From a prompt and a number of tokens: the time of each token after the first or, with none, that of the prompt.
Timer = Callable[[Sequence[int], int], Timed]
CHECKED_TOKENS, NEAR_BEST = 8, 0.05  # of the logits' range
IDLE_SECONDS = 0.25  # until the last runtime's threads have stopped spinning


def timer_of(generate: Generate) -> Timer:
    def timed(prompt: Sequence[int], count: int) -> float:
        time.sleep(IDLE_SECONDS)
        list(generate(prompt[:1], 2))  # as llama.cpp's benchmark warms itself up
        stamps = [time.perf_counter(), *(time.perf_counter() for _ in generate(prompt, count + 1))]
        return 1e3 * ((stamps[-1] - stamps[1]) / count if count else stamps[1] - stamps[0])

    return lambda prompt, count: functools.partial(timed, prompt, count)


def pytorch_generate(model: Any, threads: int) -> Generate:
    """The model's own code and cache, in a plain greedy loop."""

    def generate(prompt: Sequence[int], count: int) -> Iterator[int]:
        torch.set_num_threads(threads)
        tokens, cache = torch.tensor([list(prompt)]), transformers.DynamicCache(config=model.config)
        for _ in range(count):
            with torch.inference_mode():
                tokens = causal_model.cached_logits(model, tokens, cache).argmax().view(1, 1)
            yield int(tokens)

    return generate


def llama_cpp_timer(model: Any, dtype: str, threads: int, prompt: Sequence[int], folder: Path) -> Timer:
    """Its tokens are checked first. Flash attention does not always help it, so each timing takes the better."""
    path, tokens = llama_cpp.write_model(model, dtype, folder), list(prompt)
    for token in llama_cpp.greedy_tokens(path, prompt, CHECKED_TOKENS, threads):
        logits = causal_model.next_logits(model, tokens)
        if logits.max() - logits[token] > NEAR_BEST * (logits.max() - logits.min()):
            raise CheckError(f"llama.cpp gives the token {token} where the model gives {logits.argmax()}")
        tokens.append(token)

    def timed(flash: bool, length: int, count: int) -> float:
        time.sleep(IDLE_SECONDS)
        sizes = {"tokens": count, "context": length} if count else {"prompt": length}
        return llama_cpp.milliseconds(path, threads, flash=flash, **sizes)

    def timer(prompt: Sequence[int], count: int) -> Timed:
        options = [functools.partial(timed, flash, len(prompt), count) for flash in (False, True)]
        return min(options, key=lambda option: min(option(), option()))

    return timer
