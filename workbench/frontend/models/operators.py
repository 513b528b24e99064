"""Single operators as torch modules."""

from collections.abc import Callable

import torch

from workbench.common.operator_names import parse_operator, require_operator_fits

Built = tuple[torch.nn.Module, list[tuple[int, ...]]]


class MatrixProduct(torch.nn.Module):
    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return left @ right


def _matmul(batch: int, rows: int, columns: int, depth: int) -> Built:
    leading = (batch,) if batch > 1 else ()
    return MatrixProduct(), [(*leading, rows, depth), (*leading, depth, columns)]


def _dense(batch: int, rows: int, columns: int, depth: int) -> Built:
    return torch.nn.Linear(depth, columns), [(batch * rows, depth)]


def _conv2d(
    batch: int,
    channels: int,
    height: int,
    width: int,
    filters: int,
    size: int,
    stride: int = 1,
    padding: int | None = None,
) -> Built:
    return torch.nn.Conv2d(channels, filters, size, stride, size // 2 if padding is None else padding), [
        (batch, channels, height, width)
    ]


def _depthwise(
    batch: int, channels: int, height: int, width: int, size: int, stride: int = 1, padding: int | None = None
) -> Built:
    return torch.nn.Conv2d(
        channels, channels, size, stride, size // 2 if padding is None else padding, groups=channels
    ), [(batch, channels, height, width)]


OPERATORS: dict[str, Callable[..., Built]] = {
    "matmul": _matmul,
    "dense": _dense,
    "conv2d": _conv2d,
    "depthwise": _depthwise,
}


def build_operator(name: str, batch: int) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    require_operator_fits(name, batch)
    kind, sizes = parse_operator(name)
    module, shapes = OPERATORS[kind](batch, *sizes)
    return module, [torch.randn(shape) for shape in shapes]
