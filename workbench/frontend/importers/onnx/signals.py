"""Fourier transforms, as products with their basis. The last axis holds a real part, and perhaps an imaginary one."""

import math
from typing import Any

import torch
from torch import Tensor

from workbench.frontend.importers.decompositions.windows import padded
from workbench.frontend.importers.onnx.rules import number, rule

MAX_LENGTH = 8192  # the basis grows with its square


def _transformed(x: Tensor, length: int, inverse: int, onesided: int) -> Tensor:
    """Transform `x` along its second-to-last axis."""
    if length > MAX_LENGTH:
        raise NotImplementedError(f"its length of {length:,} is past the limit of {MAX_LENGTH:,}")
    half = length // 2 + 1
    inputs, outputs = (half if onesided and inverse else length), (half if onesided and not inverse else length)
    steps = torch.arange(inputs)[:, None]
    angles = (steps * torch.arange(outputs) % length).double() * (2 * math.pi / length) * (1 if inverse else -1)
    # In a one-sided spectrum, most frequencies also stand for their mirror images.
    mirrored = (steps > 0) & (2 * steps < length) & bool(onesided and inverse)
    divisor = length if inverse else 1
    cosine, sine = ((each * (1 + mirrored) / divisor).to(x.dtype) for each in (angles.cos(), angles.sin()))
    real, *imaginary = (padded(part, [0], [inputs - x.shape[-2]]) for part in x.unbind(-1))
    parts = [real @ cosine, real @ sine]
    if imaginary:
        parts = [parts[0] - imaginary[0] @ sine, parts[1] + imaginary[0] @ cosine]
    return torch.stack(parts[:1] if onesided and inverse else parts, -1)


@rule("DFT")
def _dft(x: Tensor, length: Any = None, axis: Any = None, inverse: int = 0, onesided: int = 0, *, opset: int) -> Any:
    axis = (1 if opset < 20 else -2) if axis is None else number(axis)
    usual = 2 * (x.shape[axis] - 1) if onesided and inverse else x.shape[axis]
    length = usual if length is None else number(length)
    return _transformed(x.movedim(axis, -2), length, inverse, onesided).movedim(-2, axis)


@rule("STFT")
def _short_time(signal: Tensor, step: Tensor, window: Any = None, length: Any = None, onesided: int = 1) -> Tensor:
    size = len(window) if length is None else number(length)
    frames = (signal if signal.ndim == 3 else signal[..., None]).unfold(1, size, number(step)).mT
    return _transformed(frames if window is None else frames * window[:, None], size, 0, onesided)
