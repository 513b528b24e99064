"""Sizes that are refused before anything is allocated."""

import pytest
import torch

from workbench.common import operator_names, sizes
from workbench.common.errors import InputError
from workbench.frontend.models.catalog import Options, load_model, named_module


@pytest.mark.parametrize(
    "name", ["matmul:3x50x7", "dense:3x50x70", "conv2d:3x9x8x40x3", "conv2d:30x9x8x4x3x2x0", "depthwise:3x9x8x5x2x7"]
)
def test_an_operators_limit_is_on_its_largest_tensor(name, monkeypatch):
    module, inputs = named_module(name, Options(batch=2))
    largest = max(map(torch.numel, (*inputs, *module.parameters(), module(*inputs))))
    monkeypatch.setattr(operator_names, "MAX_ELEMENTS", largest)
    operator_names.require_operator_fits(name, 2)
    monkeypatch.setattr(operator_names, "MAX_ELEMENTS", largest - 1)
    with pytest.raises(InputError, match="a tensor of more than"):
        operator_names.require_operator_fits(name, 2)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("matmul:100000x100000x100000", {}, "268,435,456 elements"),
        ("matmul:16000x16000x16000", {}, "GB of memory, and this machine has 1.0"),
        ("conv2d:3x4x4x8x9x1x0", {}, "larger than its padded image"),
        ("resnet18", {"batch": 1024, "input_size": 4096}, "2,147,483,647 elements"),
        ("resnet18", {"batch": 256}, "GB of memory"),
    ],
)
def test_what_cannot_fit_is_refused(name, options, message, monkeypatch):
    monkeypatch.setattr(sizes, "memory_bytes", lambda: 10**9)
    with pytest.raises(InputError, match=message):
        load_model(name, Options(**options))
