"""Single operators as torch modules."""

import torch

from workbench.common.operator_names import parse_operator, require_operator_fits


class MatrixProduct(torch.nn.Module):
    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return left @ right


def build_operator(name: str, batch: int) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    """Build an operator such as "dense:8x16x32", and its example inputs."""
    require_operator_fits(name, batch)
    kind, sizes = parse_operator(name)
    if kind == "matmul":
        rows, columns, depth = sizes
        leading = (batch,) if batch > 1 else ()
        return MatrixProduct(), [torch.randn(*leading, rows, depth), torch.randn(*leading, depth, columns)]
    if kind == "dense":
        rows, columns, depth = sizes
        return torch.nn.Linear(depth, columns), [torch.randn(batch * rows, depth)]
    channels, height, width, *window = sizes
    filters, groups = (window.pop(0), 1) if kind == "conv2d" else (channels, channels)
    return _convolution(channels, filters, groups, *window), [torch.randn(batch, channels, height, width)]


def _convolution(
    channels: int, filters: int, groups: int, size: int, stride: int = 1, padding: int | None = None
) -> torch.nn.Module:
    return torch.nn.Conv2d(channels, filters, size, stride, size // 2 if padding is None else padding, groups=groups)
