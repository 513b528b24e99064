"""Pretrained ResNet-50 on a photograph: scikit-image's Chelsea the cat, by Stefan van der Walt (CC0)."""

import argparse

import numpy as np
import pandas as pd
import skimage.data
import timm
import torch
from PIL import Image

import workbench
from benchmarks.common import publish
from workbench.frontend.models.networks import Options, builder_of
from workbench.runtime.checking import relative_error


def main(arguments: argparse.Namespace) -> None:
    if arguments.tiny:  # this needs no download, and its labels mean nothing
        layers = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 1000)
        network: torch.nn.Module = torch.nn.Sequential(*layers)
    else:
        network = builder_of("resnet50")(Options(pretrained=True))[0].eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    image = prepare(Image.fromarray(skimage.data.chelsea()))[None]
    with torch.no_grad():
        expected = network(image).numpy()
    actual = workbench.compile(network, [image], cache=False)(image.numpy())
    describe = timm.data.ImageNetInfo().index_to_description
    top = {
        name: [describe(int(index)) for index in np.argsort(-scores[0])[:5]]
        for name, scores in (("workbench", actual), ("torch", expected))
    }
    publish(arguments, "pretrained", pd.DataFrame(top).assign(error=relative_error([actual], [expected])))
