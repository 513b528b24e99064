"""Single operators, written as `kind:AxBxC`."""

import re
from collections.abc import Callable

import torch

from workbench.errors import InputError

MOST_ELEMENTS = 2**28
Built = tuple[torch.nn.Module, list[tuple[int, ...]]]


class MatrixProduct(torch.nn.Module):
    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return left @ right


def _matmul(batch: int, rows: int, columns: int, depth: int) -> Built:
    leading = (batch,) if batch > 1 else ()
    return MatrixProduct(), [(*leading, rows, depth), (*leading, depth, columns)]


def _dense(batch: int, rows: int, columns: int, depth: int) -> Built:
    return torch.nn.Linear(depth, columns), [(batch * rows, depth)]


def _conv2d(batch: int, channels: int, height: int, width: int, filters: int, size: int, stride: int = 1) -> Built:
    return torch.nn.Conv2d(channels, filters, size, stride, size // 2), [(batch, channels, height, width)]


def _depthwise(batch: int, channels: int, height: int, width: int, size: int, stride: int = 1) -> Built:
    return torch.nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels), [
        (batch, channels, height, width)
    ]


OPERATORS: dict[str, tuple[Callable[..., Built], str]] = {
    "matmul": (_matmul, "ROWSxCOLUMNSxDEPTH"),
    "dense": (_dense, "ROWSxCOLUMNSxDEPTH"),
    "conv2d": (_conv2d, "CHANNELSxHEIGHTxWIDTHxFILTERSxSIZE[xSTRIDE]"),
    "depthwise": (_depthwise, "CHANNELSxHEIGHTxWIDTHxSIZE[xSTRIDE]"),
}


def build_operator(name: str, batch: int) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    kind, _, text = name.partition(":")
    builder, form = OPERATORS[kind]
    most = form.count("x") + 1
    sizes = [int(size) for size in text.split("x")] if re.fullmatch(r"[1-9]\d{0,8}(x[1-9]\d{0,8})*", text) else []
    if not most - form.count("[") <= len(sizes) <= most:
        raise InputError(f"model: write {kind}:{form} with positive whole numbers, got {name!r}")
    try:
        with torch.device("meta"):
            module, shapes = builder(batch, *sizes)
            inputs = [torch.empty(shape) for shape in shapes]
            largest = max(tensor.numel() for tensor in (*inputs, *module.parameters(), module(*inputs)))
    except RuntimeError:  # the size overflows
        largest = MOST_ELEMENTS + 1
    if largest > MOST_ELEMENTS:
        raise InputError(f"model: {name} needs a tensor of more than {MOST_ELEMENTS:,} elements")
    return builder(batch, *sizes)[0], [torch.randn(shape) for shape in shapes]
