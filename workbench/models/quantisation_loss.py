"""What quantising costs: how far the outputs move from float32's, and which layers move them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import pandas as pd
import torch

from workbench.importers.tracing import Notes
from workbench.models.onnx_source import OnnxSource
from workbench.models.quantising import PRODUCTS
from workbench.runtime.checking import Arrays


def loss(actual: Arrays, exact: Arrays) -> float:
    """The root mean square of the difference, over that of the exact values; the worst of the float outputs."""
    pairs = [(a.astype(float), b.astype(float)) for a, b in zip(actual, exact, strict=True) if b.dtype.kind == "f"]
    return max((float(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)) for a, b in pairs), default=np.nan)


def layer_losses(quantised: OnnxSource, original: OnnxSource) -> pd.DataFrame:
    """On the example. A layer's `own_loss` is from float32's inputs; its `loss` has all before it too."""
    layers = _compared(quantised.model, original.model)
    values = original.intermediates(original.inputs, list({tensor for _, tensor in layers.values()}))
    exact = {name: values[tensor] for name, (_, tensor) in layers.items()}
    own, whole = _Compared(exact, restores=True), _Compared(exact, restores=False)
    for notes in (own, whole):
        quantised.run_in_pytorch(quantised.inputs, notes)
    rows = [(layer, own.losses[name], whole.losses[name]) for name, (layer, _) in layers.items()]
    return pd.DataFrame(rows, columns=["layer", "own_loss", "loss"]).groupby("layer", sort=False, as_index=False).max()


def _compared(quantised: onnx.ModelProto, original: onnx.ModelProto) -> dict[str, tuple[str, str]]:
    """For each tensor that is dequantised, or is a product left in floats: its layer, and its float32 counterpart."""
    makers = {name: node for node in quantised.graph.node for name in node.output}
    known = {name for node in original.graph.node for name in node.output}
    rounded = {node.input[0] for node in quantised.graph.node if node.op_type == "QuantizeLinear"}
    found = {}
    for name, node in makers.items():
        if node.op_type == "DequantizeLinear" and node.input[0] in makers:
            source = makers[node.input[0]].input[0]
            if source in makers and (tensor := name if name in known else source) in known:
                found[name] = makers[source].name, tensor
        elif node.op_type in PRODUCTS and name in known - rounded:
            found[name] = node.name, name
    return found


class _Compared(Notes):
    def __init__(self, exact: Mapping[str, np.ndarray], restores: bool) -> None:
        super().__init__()
        self._exact, self._restores, self.losses = exact, restores, dict[str, float]()

    def replaced(self, name: str, value: Any) -> Any:
        if name not in self._exact:
            return value
        self.losses[name] = loss([value.numpy()], [self._exact[name]])
        return torch.tensor(self._exact[name]) if self._restores else value
