"""Language models beside PyTorch and llama.cpp: their tokens, their speed, and their memory. It downloads them."""

import argparse
import tempfile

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
# With random weights, to show that nothing is written for an architecture.
OTHERS, SIZES = (
    ("qwen3", "gpt_neox", "phi", "opt", "olmo2"),
    {"hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 1000},
)


def _agreeing(name: str, prompt: list[int]) -> int:
    """How many greedy tokens are PyTorch's before one is not."""
    theirs = pytorch_generate(causal_model.load(name, attention=None), 2)(prompt, COUNT)
    pairs = zip(list(workbench.decoder(name).generate(prompt, COUNT)), theirs, strict=True)
    return next((number for number, (ours, other) in enumerate(pairs) if ours != other), COUNT)


def _tokens(names: list[str]) -> pd.DataFrame:
    prompts = {
        name: transformers.AutoTokenizer.from_pretrained(causal_model.location(name))(PROMPT).input_ids
        for name in names
    }
    rows = [(name, _agreeing(name, prompt)) for name, prompt in prompts.items()]
    for kind in OTHERS:
        torch.manual_seed(0)
        heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 512, "initializer_range": 0.1}
        with tempfile.TemporaryDirectory() as folder:
            transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(kind, **SIZES, **heads)
            ).save_pretrained(folder)
            rows.append((f"{kind}, random", _agreeing(folder, list(range(10, 17)))))
    return pd.DataFrame(rows, columns=["model", f"same_of_{COUNT}"])


def main(arguments: argparse.Namespace) -> None:
    names = list(models(arguments, [SMOL, "gpt2"]))
    for number, name in enumerate(names):
        for threads in [arguments.threads] if arguments.threads else [1, 2]:
            given = {"model": name, "threads": threads, "contexts": [1, 512], "tokens": COUNT}
            with tempfile.TemporaryDirectory() as folder:
                study = DecodingStudy(run := workbench.Run("decoding", given | {"out": folder}))
                columns = [
                    "workload",
                    "step",
                    "context",
                    "dtype",
                    "variant",
                    "median_ms",
                    "ratio",
                    "ratio_low",
                    "ratio_high",
                ]
                publish(arguments, f"decoding_{number}_{threads}", study.results[columns].assign(threads=threads))
                print(study.bandwidth.to_string(), study.perplexity.to_string(), *study.findings(), sep="\n")
                run.finish([])
    publish(arguments, "decoding_tokens", _tokens(names))
    decoder = workbench.decoder(names[0])
    tokens = decoder.generate([1], min(LONG_RUN, decoder.context))
    memory = [psutil.Process().memory_info().rss / 1e6 for _ in tokens]
    print(f"Over {len(memory):,} tokens, MB held: first {memory[0]:.1f}, last {memory[-1]:.1f}, most {max(memory):.1f}")
