"""Measures how far rounding alone moves a model's outputs, so that an ill-conditioned model gets a wider limit."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from workbench.common.errors import InputError
from workbench.common.precisions import PRECISIONS
from workbench.frontend.torch_internals import TorchDispatchMode, schema_of, tree_map_only
from workbench.runtime.checking import Allowance, Arrays, allowance_for

aten = torch.ops.aten
LAST_BIT = 2.0**-23
CONVOLUTION_ERROR = 5e-6  # Winograd's, as a share of the usual size of its layer's sums
PRODUCTS = re.compile(r"convolution|(add|b|badd)?b?mm")
INEXACT = re.compile(r"sum|mean|var.*|cumsum|.*norm.*|.*softmax|.*avg_pool.*|_?upsample_[blt].*|grid_sampler.*")
EXACT = {aten.where, aten.maximum, aten.minimum, aten.clamp, aten.hardtanh, aten.relu, aten.abs, aten.neg, aten.clone}
# ONNX's operators that round, each under the PyTorch operator that rounds alike. Any other is taken for a sum.
ONNX_KINDS = {
    "convolution": "Conv|ConvTranspose",
    "mm": ".*MatMul.*|Gemm|Einsum|LSTM|GRU|RNN|Attention|DFT|STFT",
    "gelu": "Gelu",
    "add": "Add|Sub|Mul|Div|Pow|Mod|Sqrt|Reciprocal|Exp|Log|Erf|Sigmoid|A?([Ss]in|[Cc]os|[Tt]an)h?|(Leaky|P)Relu",
    "": "Constant.*|Cast.*|Identity|Dropout|Re(shape|verseSequence|lu)|Flatten|(S|Uns)queeze|Transpose|Expand|Tile|"
    "Concat.*|Split.*|Slice|Pad|Gather.*|Compress|Trilu|.*ToSpace|SpaceTo.*|Where|Clip|Abs|Neg|Sign|Floor|Ceil|Round|"
    "(Reduce|Arg)?(Max|Min)|.*MaxPool|TopK|Unique|Non(Zero|MaxSuppression)|Equal|Less.*|Greater.*|Is(NaN|Inf)|Hardmax|"
    "Shape|Size|OneHot|Sequence.*|Optional.*|DequantizeLinear",
}


class InFloat64(TorchDispatchMode):
    """Runs every PyTorch operator in float64."""

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return torch.float64 if value.is_floating_point else value
            return value.double() if value.is_floating_point() else value

        if not (schema_of(operator).is_mutable or operator.is_view):  # a view must go on sharing its tensor's memory
            args, kwargs = tree_map_only((torch.Tensor, torch.dtype), widen, (args, kwargs))
        return operator(*args, **kwargs or {})


class Nudged(TorchDispatchMode):
    """Adds noise to each rounded result, about as much as another order of summation would."""

    def __init__(self, sum_error: float, seed: int, sign: int) -> None:
        super().__init__()
        self._sum_error, self._sign, self._random = sum_error, sign, torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        packet = operator.overloadpacket
        if packet is aten.topk:  # which of equal values comes first is left open
            x, (count, axis, largest) = args[0], (*args[1:], *(-1, True)[len(args) - 2 :])[:3]
            return tuple(each.narrow(axis, 0, count) for each in x.sort(dim=axis, descending=largest, stable=True))
        result = operator(*args, **kwargs or {})
        name, rounds = packet.__name__, torch.Tag.pointwise in operator.tags and packet not in EXACT
        if not (rounds or PRODUCTS.fullmatch(name) or INEXACT.fullmatch(name)):
            return result
        return tree_map_only(torch.Tensor, lambda each: self._nudged(name, each, args[0]), result)

    def run_node(self, node: Any, given: dict[str, Any], run: Callable[..., dict[str, Any]]) -> dict[str, Any]:
        """Run a node of an ONNX graph with noise. Its inputs get noise too, which exposes cancellation and ties."""
        name = next((name for name, kinds in ONNX_KINDS.items() if re.fullmatch(kinds, node.op_type)), "sum")
        if not name:
            return run(given)

        def nudged(name: str, x: Any, operand: Any) -> Any:
            is_float = isinstance(x, np.ndarray) and x.dtype.kind == "f"
            return self._nudged(name, torch.tensor(x), torch.tensor(operand)).numpy() if is_float else x

        if node.op_type.startswith(("QLinear", "QGemm")):  # its only floats are scales
            given = {key: nudged("sum", each, 0) for key, each in given.items()}
        elif name not in ("add", "gelu") and (first := next(iter(node.input), "")):
            given = given | {first: nudged("add", given[first], 0)}
        operand = given[node.input[0]] if name == "gelu" else 0
        return {key: nudged(name, each, operand) for key, each in run(given).items()}

    def _nudged(self, name: str, x: torch.Tensor, operand: Any) -> torch.Tensor:
        if not x.is_floating_point() or not x.numel():
            return x
        size = x.abs().nan_to_num(0, 0).float()
        if PRODUCTS.fullmatch(name):
            error = max(self._sum_error, CONVOLUTION_ERROR if name == "convolution" else 0)
            step = error * (size + size.flatten()[:: x.numel() // 4096 | 1].median())
        else:
            step = size * max(LAST_BIT * (4 if INEXACT.fullmatch(name) else 1), torch.finfo(x.dtype).eps)
            step += LAST_BIT * operand.abs().nan_to_num(0, 0).clamp(max=6) if name == "gelu" else 0  # 1 + erf cancels
        noise = self._sign * step * torch.randn(x.shape, generator=self._random)
        return torch.where(x == x.round(), x, x + noise.to(x.dtype))  # a whole number is most likely exact


Rounding = InFloat64 | Nudged | None  # how a reference run rounds; None is as usual


def measure_allowances(
    run: Callable[[Arrays, Rounding], Arrays], inputs: Arrays, dtype: str
) -> tuple[tuple[Allowance, ...], list[int]]:
    """Measure how far rounding alone moves each output. `run` gives the reference's outputs, or none if it cannot.

    Returns an allowance for each output, and the numbers of the outputs that rounding could change entirely. Those
    get no allowance, since theirs would let any program pass.
    """
    precision = PRECISIONS[dtype]
    nudges = [Nudged(precision.sum_error, seed, sign) for seed in range(2) for sign in (1, -1)]
    runs = []
    for rounding in (None, InFloat64(), *nudges):
        try:
            runs.append(run(inputs, rounding))
        except InputError:  # PyTorch lacks some operators for some types, and a nudge can break a later shape
            if not runs:
                return (), []
    runs = [each for each in runs if len(each) == len(runs[0])]
    found = [allowance_for(plain, others, precision.tolerance) for plain, *others in zip(*runs, strict=True)]
    undecided = [number for number, each in enumerate(found) if each is None]
    return tuple(each or Allowance(0, 0) for each in found), undecided
