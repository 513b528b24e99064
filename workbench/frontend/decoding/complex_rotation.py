"""Writes out the complex numbers with which Llama 4 and DeepSeek-V2 rotate queries and keys. TVM has none."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class _Complex:
    real: torch.Tensor
    imaginary: torch.Tensor

    @property
    def device(self) -> torch.device:
        return self.real.device

    def __mul__(self, other: Any) -> "_Complex":
        if not isinstance(other, _Complex):
            return _Complex(self.real * other, self.imaginary * other)
        real = self.real * other.real - self.imaginary * other.imaginary
        return _Complex(real, self.real * other.imaginary + self.imaginary * other.real)

    def __getitem__(self, place: Any) -> "_Complex":
        return _Complex(self.real[place], self.imaginary[place])

    def unsqueeze(self, axis: int) -> "_Complex":
        return _Complex(self.real.unsqueeze(axis), self.imaginary.unsqueeze(axis))

    def to(self, _: torch.device) -> "_Complex":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), _kwargs: Any = None) -> Any:
        if function is not torch.view_as_real:
            raise NotImplementedError(f"its rotary embedding applies {function.__name__} to complex numbers")
        return torch.stack([args[0].real, args[0].imaginary], -1)


class InRealNumbers(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.polar:
            return _Complex(args[0] * args[1].cos(), args[0] * args[1].sin())
        if function is torch.view_as_complex:
            return _Complex(args[0][..., 0], args[0][..., 1])
        if args and isinstance(args[0], _Complex):
            return _Complex.__torch_function__(function, (), args)
        return function(*args, **kwargs or {})
