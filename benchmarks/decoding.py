"""Language models beside PyTorch and llama.cpp: their tokens, their speed, and their memory. It downloads them."""

import argparse
import tempfile
from collections.abc import Sequence

import pandas as pd
import psutil
import torch
import transformers

import workbench
from benchmarks.common import models, publish
from workbench.frontend.decoding import causal_model
from workbench.lab.races.generating import pytorch_generate
from workbench.studies.decoding import DecodingStudy

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, COUNT, LONG_RUN = "The history of the printing press begins", 64, 2000
# These get random weights and a made-up prompt, to show that nothing is written for one architecture.
OTHERS, MADE_UP = ("qwen3", "gpt_neox", "phi", "opt", "olmo2"), list(range(10, 17))
SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 1000}
COLUMNS = ["workload", "step", "context", "dtype", "variant", "median_ms", "ratio", "ratio_low", "ratio_high"]
TINY = {"dtype": "float32", "runtimes": "workbench,pytorch", "rounds": 3}
TINY_LENGTHS = {"sequence_length": 1, "contexts": 1, "tokens": 2, "text_tokens": 8}


def _agreeing(name: str, prompt: list[int], count: int) -> int:
    """Count the greedy tokens that agree with PyTorch's, up to the first that does not."""
    theirs = pytorch_generate(causal_model.load(name, attention=None), 2)(prompt, count)
    pairs = zip(list(workbench.decoder(name).generate(prompt, count)), theirs, strict=True)
    return next((number for number, (ours, other) in enumerate(pairs) if ours != other), count)


def _prompt(name: str) -> list[int]:
    if name == causal_model.MINIATURE:
        return MADE_UP[:1]  # which needs no second program
    return transformers.AutoTokenizer.from_pretrained(causal_model.location(name))(PROMPT).input_ids


def _tokens(names: list[str], others: Sequence[str], count: int) -> pd.DataFrame:
    rows = [(name, _agreeing(name, _prompt(name), count)) for name in names]
    for kind in others:
        torch.manual_seed(0)
        heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 512, "initializer_range": 0.1}
        with tempfile.TemporaryDirectory() as folder:
            transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(kind, **SIZES, **heads)
            ).save_pretrained(folder)
            rows.append((f"{kind}, random", _agreeing(folder, MADE_UP, count)))
    return pd.DataFrame(rows, columns=["model", f"same_of_{count}"])


def main(arguments: argparse.Namespace) -> None:
    names = list(models(arguments, [causal_model.MINIATURE] if arguments.tiny else [SMOL, "gpt2"]))
    sizes = TINY | TINY_LENGTHS if arguments.tiny else {"contexts": [1, 512], "tokens": COUNT}
    for number, name in enumerate(names):
        for threads in [arguments.threads] if arguments.threads or arguments.tiny else [1, 2]:
            given = {"model": name, "threads": threads} | sizes
            with tempfile.TemporaryDirectory() as folder:
                study = DecodingStudy(run := workbench.Run("decoding", given | {"out": folder}))
                publish(arguments, f"decoding_{number}_{threads}", study.results[COLUMNS].assign(threads=threads))
                print(study.bandwidth.to_string(), study.perplexity.to_string(), *study.findings(), sep="\n")
                run.finish([])
    publish(
        arguments, "decoding_tokens", _tokens(names, () if arguments.tiny else OTHERS, 4 if arguments.tiny else COUNT)
    )
    decoder = workbench.decoder(names[0])
    tokens = decoder.generate([1], 4 if arguments.tiny else min(LONG_RUN, decoder.context))
    memory = [psutil.Process().memory_info().rss / 1e6 for _ in tokens]
    print(f"Over {len(memory):,} tokens, MB held: first {memory[0]:.1f}, last {memory[-1]:.1f}, most {max(memory):.1f}")
