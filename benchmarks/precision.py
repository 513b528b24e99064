"""`choose_precision` on a pretrained sentence encoder, judged on new sentences. It downloads the model."""

import argparse
import re
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers

import workbench
from benchmarks.common import models, publish
from workbench.frontend.models.quantisation_loss import loss
from workbench.runtime.structure import flatten

MINILM, BUDGET, GIVEN, NEW = "sentence-transformers/all-MiniLM-L6-v2", 0.02, 32, 200


def _model_and_calls(name: str) -> tuple[torch.nn.Module, list[dict[str, torch.Tensor]]]:
    """The sentences are drawn from Python's language reference, and are not padded."""
    sentences = re.split(r"(?<=\.) ", " ".join(" ".join(topics.values()).split()))
    drawn = np.random.default_rng(0).choice(
        sorted({each for each in sentences if 60 < len(each) < 400}), GIVEN + NEW, False
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    calls = [dict(tokenizer(str(each), return_tensors="pt")) for each in drawn]
    return transformers.AutoModel.from_pretrained(name).eval(), calls


def _rows(name: str, counts: list[int], is_tiny: bool) -> Iterator[dict[str, Any]]:
    made_up = torch.nn.Linear(32, 32), [{"input": each} for each in torch.randn(GIVEN + 2, 4, 32)]
    model, calls = made_up if is_tiny else _model_and_calls(name)
    for threads in counts:
        options: Any = {"dtypes": (), "trials": 0} if is_tiny else {}
        chosen = workbench.choose_precision(model, calls[:GIVEN], BUDGET, threads=threads, **options)
        exact = workbench.choose_precision(model, calls[:GIVEN], BUDGET, threads=threads, dtypes=(), trials=0)
        print(chosen.dtype, chosen.trials.drop(columns="dtype").to_string(), sep="\n")
        with torch.no_grad():
            losses = [
                loss(flatten(chosen(**each))[0], [x.numpy() for x in flatten(model(**each))[0]])
                for each in calls[GIVEN:]
            ]
        (_, row) = workbench.race(
            {"float32": exact, "chosen": chosen}, calls[-1], rounds=3 if is_tiny else 15
        ).itertuples()
        times = {"ratio": row.ratio, "low": row.ratio_low, "high": row.ratio_high}
        yield {"model": name, "threads": threads, **times, "new_loss": np.mean(losses), "worst": np.max(losses)}


def main(arguments: argparse.Namespace) -> None:
    counts = [arguments.threads] if arguments.threads else [1] if arguments.tiny else [1, 2]
    rows = [row for name in models(arguments, [MINILM]) for row in _rows(name, counts, arguments.tiny)]
    publish(arguments, "precision", pd.DataFrame(rows))
