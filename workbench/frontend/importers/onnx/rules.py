"""The table of ONNX operators, and what their rules share.

A rule takes a node's inputs by position and its attributes by name, so an attribute that it lacks is refused. A rule
with `**attributes` passes them on to a function that refuses the unknown ones. Where a later version of ONNX turned
an attribute into an input, one parameter serves both. A rule that declares `opset` or `outputs` is given the
operator set's version or the number of outputs.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch

from workbench.frontend.importers.sizes import Size
from workbench.frontend.importers.tracer import DecidesShape, Rules, Traced, dtype_name

RULES = Rules()
rule = RULES.add
MICROSOFT = "com.microsoft."


@dataclass(frozen=True)
class FourBits:
    """A weight of 4-bit integers, held in bytes. Only an operator that reads it as a number may have it."""

    steps: torch.Tensor


def is_four_bits(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.name in ("int4", "uint4")


def numbers(value: Any) -> list[Any]:
    """Return the elements of an attribute or input that must be known when compiling."""
    if isinstance(value, Traced):
        if value.settings:
            raise DecidesShape(value.settings)
        raise NotImplementedError("one of its settings is computed from the model's data")
    return value.flatten().tolist() if isinstance(value, torch.Tensor) else np.ravel(value).tolist()


def number(value: Any) -> Any:
    return numbers(value)[0]


def sizes(value: Any) -> list[Size]:
    """Like `numbers`, for sizes, which may also depend on data."""
    if not isinstance(value, Traced) or value.settings:
        return numbers(value)
    return [each.item() if isinstance(each, Traced) else int(each) for each in value.view(-1).unbind()]


def torch_type(code: int) -> torch.dtype:
    return getattr(torch, dtype_name(onnx.helper.tensor_dtype_to_np_dtype(code).name))


def chosen(name: str, value: Any, options: dict[Any, Any]) -> Any:
    """Look up an attribute's value among those that are supported."""
    if value not in options:
        raise NotImplementedError(f"{name}={value!r} is not supported")
    return options[value]
