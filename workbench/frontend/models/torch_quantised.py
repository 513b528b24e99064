"""Opens a module that `torch.ao.quantization` has converted. torch.export cannot trace one, so it goes through ONNX."""

import contextlib
import copy
import io
import warnings
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch.ao.nn import quantized
from torch.ao.nn.intrinsic.quantized.dynamic import LinearReLU
from torch.ao.nn.quantized import dynamic

from workbench.common.errors import CheckError, InputError, as_input_error
from workbench.common.files import PrivateFolder
from workbench.common.precisions import MAX_LOSS
from workbench.frontend.importers.onnx.graph import fed_inputs
from workbench.frontend.models.arguments import as_tensor, call_flat, taking_flat_inputs
from workbench.frontend.models.hidden_state import require_no_hidden_state
from workbench.frontend.models.onnx_files import read_onnx
from workbench.frontend.models.onnx_source import OnnxSource
from workbench.frontend.models.quantisation_loss import loss
from workbench.frontend.models.snapshot import evaluating
from workbench.frontend.torch_internals import traced_value
from workbench.runtime.arrays import as_array, shapes_of
from workbench.runtime.checking import Arrays, Outputs, differ
from workbench.runtime.inputs import drawn_inputs
from workbench.runtime.signature import Signature

OPSET = 17
STEPS = 127  # PyTorch rounds a dynamic layer's input to 7 bits
TO_PYTHON = ("__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy")
RECURRENT = {dynamic.LSTM: torch.nn.LSTM, dynamic.GRU: torch.nn.GRU}


class _IntegerProduct(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, x: Any, weights: Any, zero: Any, weights_zero: Any) -> torch.Tensor:
        return ((x.double() - zero) @ (weights.double() - weights_zero)).int()

    @staticmethod
    def symbolic(graph: Any, *operands: Any) -> Any:
        return graph.op("MatMulInteger", *operands)


class _DynamicLinear(torch.nn.Module):
    """PyTorch's dynamic layer in operators that ONNX has."""

    def __init__(self, layer: dynamic.Linear) -> None:
        super().__init__()
        weights, self.bias, self._has_relu = layer.weight(), layer.bias(), isinstance(layer, LinearReLU)
        self.steps = weights.int_repr().T.contiguous()
        if weights.qscheme() == torch.per_tensor_affine:
            self.scale, self.zero = torch.tensor(weights.q_scale()), torch.tensor(weights.q_zero_point()).char()
        else:
            self.scale, self.zero = weights.q_per_channel_scales().float(), weights.q_per_channel_zero_points().char()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        low, high = x.min().clamp(max=0), x.max().clamp(min=0)
        scale = torch.where(high > low, (high - low) / STEPS, 1.0)
        zero = (-low / scale).round()
        steps = ((x / scale).round() + zero).clamp(0, 255).byte()
        result = _IntegerProduct.apply(steps, self.steps, zero.byte(), self.zero).float() * (scale * self.scale)
        result = result if self.bias is None else result + self.bias
        return result.relu() if self._has_relu else result


def _plain_form(layer: Any) -> torch.nn.Module | None:
    """Return what stands for a layer that PyTorch's exporter lacks. Only a dense layer rounds its input."""
    if isinstance(layer, dynamic.Linear) and layer.weight().is_quantized:
        return _DynamicLinear(layer)
    if isinstance(layer, dynamic.Linear):  # in float16
        plain = torch.nn.Linear(layer.in_features, layer.out_features, layer.bias() is not None)
        plain.load_state_dict({"weight": layer.weight(), "bias": layer.bias()}, strict=False)
        return torch.nn.Sequential(plain, torch.nn.ReLU()) if isinstance(layer, LinearReLU) else plain
    if type(layer) is quantized.Embedding:
        return torch.nn.Embedding.from_pretrained(layer.weight().dequantize())
    if kind := RECURRENT.get(type(layer)):
        sizes = layer.input_size, layer.hidden_size, layer.num_layers
        plain = kind(*sizes, batch_first=layer.batch_first, bidirectional=layer.bidirectional)
        plain.load_state_dict(
            {name: each.dequantize() for name, each in (layer.get_weight() | layer.get_bias()).items()}
        )
        return plain
    return None


class QuantisedSource(OnnxSource):
    """The module's ONNX file is the reference, once it is seen to agree with the module."""

    def __init__(self, module: torch.nn.Module, inputs: Arrays, name: str, signature: Signature) -> None:
        def call(values: Arrays) -> Outputs:
            tensors = list(map(as_tensor, values))
            with as_input_error("model: PyTorch, the reference, cannot run it", Exception), torch.no_grad():
                leaves, tree = call_flat(module, signature, tensors)
            if differ(list(map(as_array, tensors)), values):
                _refuse_side_effects()
            self._note_outputs(tree)
            return tuple(np.array(as_array(each)) for each in leaves)

        _write_onnx(module, inputs, signature, path := (folder := PrivateFolder()).path / "quantised.onnx")
        super().__init__(path, read_onnx(path), inputs, signature, folder)
        if len(fed_inputs(self.model)) != len(inputs):
            raise InputError("example_inputs: a quantised module must use each of its inputs; leave the others out")
        self.name, others = name, drawn_inputs(inputs, ())
        with evaluating(module):
            cases = [(self.inputs, require_no_hidden_state(module, call, inputs, others, _refuse_side_effects))]
            with contextlib.suppress(InputError):  # made-up inputs may be invalid
                cases.append((others, call(others)))
        for values, wanted in cases:
            found = self.run(values)
            if shapes_of(found) != shapes_of(wanted) or loss(found, wanted) > MAX_LOSS:
                raise CheckError(f"The ONNX file that PyTorch writes for {name} differs from the module itself.")


def _refuse_side_effects() -> NoReturn:
    raise InputError("model: a quantised module may not write into its inputs or its buffers")


def _write_onnx(module: torch.nn.Module, inputs: Arrays, signature: Signature, path: Path) -> None:
    with (
        as_input_error("model: PyTorch cannot export this quantised module to ONNX", Exception),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        plain = {id(each): form for each in module.modules() if (form := _plain_form(each))}
        module = copy.deepcopy(module, plain)
        with (
            evaluating(module),
            taking_flat_inputs(module, signature),
            torch.no_grad(),
            _RefusingBranches(len(inputs)),
        ):
            torch.onnx.export(module, tuple(map(as_tensor, inputs)), path, dynamo=False, opset_version=OPSET)


class _RefusingBranches(torch.overrides.TorchFunctionMode):
    """This exporter would keep the example's side of a branch on data. A branch on a size is harmless."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self._inputs = inputs

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in TO_PYTHON and torch.jit.is_tracing() and _is_data(traced_value(args[0]), self._inputs):
            raise InputError("model: it uses a tensor's value in Python, as in a branch, which cannot be traced")
        return function(*args, **kwargs or {})


def _is_data(value: Any, count: int) -> bool:
    """Return whether a value in the trace depends on more of the first `count` inputs than their sizes."""
    waiting, seen = [value], set()
    for each in waiting:
        if (node := each.node()).kind() == "prim::Param":
            if each.offset() < count:
                return True
        elif node.kind() not in ("aten::size", "aten::numel") and each.unique() not in seen:
            seen.add(each.unique())
            waiting += node.inputs()
    return False
