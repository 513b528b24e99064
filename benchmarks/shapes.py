"""Other shapes of work: short and long sequences, batches, and a small network."""

import argparse

from benchmarks.networks import RIVALS, run
from workbench.frontend.models.catalog import load_model
from workbench.frontend.models.networks import Options
from workbench.frontend.models.sources import Source

SHAPES = {
    "bert_8_tokens": ("bert", Options(sequence_length=8)),
    "bert_512_tokens": ("bert", Options(sequence_length=512)),
    "resnet50_batch_8": ("resnet50", Options(batch=8)),
    "mobilenetv2_batch_32": ("mobilenetv2", Options(batch=32)),
    "multilayer_perceptron": ("multilayer_perceptron", Options()),
}


def load(name: str) -> Source:
    source = load_model(*SHAPES[name])
    source.name = name
    return source


def main(arguments: argparse.Namespace) -> None:
    names = ["multilayer_perceptron"] if arguments.tiny else list(SHAPES)
    run(arguments, "shapes", names, (1, 2), RIVALS, 0, load)
