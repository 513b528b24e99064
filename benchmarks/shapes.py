"""Other shapes of work: short and long sequences, batches, and a small network."""

import argparse
from dataclasses import replace

from benchmarks.networks import RIVALS, run
from workbench.frontend.models.catalog import load_model
from workbench.frontend.models.model import Model
from workbench.frontend.models.networks import Options

SHAPES = {
    "bert_8_tokens": ("bert", Options(sequence_length=8)),
    "bert_512_tokens": ("bert", Options(sequence_length=512)),
    "resnet50_batch_8": ("resnet50", Options(batch=8)),
    "mobilenetv2_batch_32": ("mobilenetv2", Options(batch=32)),
    "multilayer_perceptron": ("multilayer_perceptron", Options()),
}


def load(name: str) -> Model:
    return replace(load_model(*SHAPES[name]), name=name)


def main(arguments: argparse.Namespace) -> None:
    run(arguments, "shapes", list(SHAPES), (1, 2), RIVALS, 0, load)
