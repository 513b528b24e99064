"""Networks drawn at random, which no schedule was written for: untuned, on two threads."""

import argparse
import random

import timm
import torchvision

from benchmarks import networks

SEED = 2026
LANGUAGE_MODELS = (
    "distilbert/distilbert-base-uncased",
    "distilbert/distilgpt2",
    "FacebookAI/roberta-base",
    "intfloat/e5-small-v2",
    "google/flan-t5-small",
)
SMALL = ("tiny", "small", "nano", "pico", "_b0", "_s0", "18", "26", "_050")  # these keep the run short


def main(arguments: argparse.Namespace) -> None:
    draw = random.Random(SEED)
    light = [
        name
        for name in torchvision.models.list_models(torchvision.models)
        if torchvision.models.get_model_weights(name).DEFAULT.meta["_ops"] < 5
    ]
    small = [name for name in timm.list_models() if any(mark in name for mark in SMALL)]
    names = [*draw.sample(light, 3), *(f"timm/{name}" for name in draw.sample(small, 3)), draw.choice(LANGUAGE_MODELS)]
    networks.run(
        arguments, "unseen", [networks.TINY_MODEL] if arguments.tiny else names, (2,), networks.RIVALS, minutes=0
    )
