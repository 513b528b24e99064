"""What quantising costs: how far the outputs move from float32's, and which layers move them."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
import pandas as pd

from workbench.common.errors import InputError
from workbench.frontend.importers.onnx.graph import fed_inputs
from workbench.frontend.models.onnx_source import OnnxSource
from workbench.frontend.models.sources import Source
from workbench.runtime.checking import OUTLIER, Arrays, usual_size

MEASURED_CASES = 8
PRODUCTS = ["Conv", "MatMul", "Gemm"]
MASK_SIZE = 50  # a constant this large can switch a value off


def loss(actual: Arrays, exact: Arrays) -> float:
    """Return the relative root-mean-square error of the worst float output."""
    return _worst_ratio(*_squares(actual, exact))


def _squares(actual: Arrays, exact: Arrays) -> np.ndarray:
    """Sum the squares of the differences, and those of the exact values, for each output.

    Masked values get sums of their own, since they would hide the loss in the other values.
    """
    sums = np.zeros((2, len(exact), 2))
    for number, (a, b) in enumerate(zip(actual, exact, strict=True)):
        if b.dtype.kind == "f" and a.shape == b.shape:
            a, b = (each.astype(float).reshape(-1) for each in (a, b))
            with np.errstate(all="ignore"):
                apart = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(a - b, nan=np.inf))
                sizes = np.nan_to_num(np.abs(b), posinf=0)
                is_mask = sizes > max(10 * MASK_SIZE, OUTLIER * usual_size(sizes))
                sums[:, number] = [np.bincount(is_mask, each**2, 2) for each in (apart, sizes)]
    return sums


def _worst_ratio(apart: np.ndarray, sizes: np.ndarray) -> float:
    """Return NaN if there was nothing to compare."""
    if not (apart.any() or sizes.any()):
        return np.nan
    return float(np.sqrt(apart / np.where(sizes, sizes, 1)).max())


def require_small_loss(
    quantised: OnnxSource, original: OnnxSource, source: Source, cases: Sequence[Arrays], limit: float, dtype: str
) -> None:
    """Refuse a model that loses more than `limit`, on its calibration inputs or on the last case, which is held out."""
    tried = [*cases[: -1 : math.ceil((len(cases) - 1) / MEASURED_CASES)], cases[-1]]
    last = "the example" if cases[-1] is source.inputs else "the last calibration input, which is held out"
    sums = np.array([_squares(quantised.run(each), source.run(each)) for each in tried])
    each_case = np.array([_worst_ratio(*each) for each in sums[:-1]])
    middle = int(np.argsort(each_case)[(len(each_case) - 1) // 2])
    apart, sizes = sums[:-1].mean(0)
    # One large case can hide the loss of all others in a mean. An example of zeros has no size of its own.
    losses = [
        (_worst_ratio(apart, sizes), tried[int(sums[:-1, 0].sum((1, 2)).argmax())], "its calibration inputs"),
        (each_case[middle], tried[middle], "half of its calibration inputs"),
        (_worst_ratio(sums[-1, 0], np.maximum(sums[-1, 1], sizes)), tried[-1], last),
    ]
    if np.isnan(losses[0][0]):  # its outputs are labels or selections, so the layer that they come from stands in
        layers = layer_losses(quantised, original, tried[0]).loss.dropna()
        losses = [(each, tried[0], "its calibration inputs") for each in layers.tail(1)]
    for lost, inputs, where in losses:
        if lost > limit:
            worst = layer_losses(quantised, original, inputs).dropna().nlargest(1, "own_loss").itertuples()
            blame = "".join(f" The layer that loses most is {row.layer}, with {row.own_loss:.0%}." for row in worst)
            raise InputError(
                f"max_loss: in {dtype} the model loses {lost:.1%} on {where}, and the limit is {limit:.1%}.{blame} "
                "Give a calibration and an example that are typical of real inputs, use float32, or raise max_loss."
            )


def layer_losses(quantised: OnnxSource, original: OnnxSource, inputs: Arrays) -> pd.DataFrame:
    """Measure each layer. `own_loss` is its error on exact inputs, and `loss` includes the earlier layers' errors."""
    layers = _compared(quantised.model, original.model)
    values = dict(zip([each.name for each in fed_inputs(original.model)], inputs, strict=True))
    values |= original.intermediates(inputs, [tensor for _, tensor in layers.values()])
    exact = {name: values[tensor] for name, (_, tensor) in layers.items()}
    own, whole = (quantised.intermediates(inputs, list(layers), replaced) for replaced in (exact, None))
    rows = [(layers[name][0], loss([own[name]], [each]), loss([whole[name]], [each])) for name, each in exact.items()]
    return pd.DataFrame(rows, columns=["layer", "own_loss", "loss"]).groupby("layer", sort=False, as_index=False).max()


def _compared(quantised: onnx.ModelProto, original: onnx.ModelProto) -> dict[str, tuple[str, str]]:
    """Map each dequantised tensor, and each product left in floats, to its layer and its float32 counterpart."""
    makers = {name: node for node in quantised.graph.node for name in node.output}
    known = {name for node in original.graph.node for name in node.output}
    fed = {each.name for each in fed_inputs(original)}
    rounded = {node.input[0] for node in quantised.graph.node if node.op_type == "QuantizeLinear"}
    found = {}
    for name, node in makers.items():
        if node.op_type == "DequantizeLinear" and node.input[0] in makers:
            source = makers[node.input[0]].input[0]
            if source in makers and (tensor := name if name in known else source) in known:
                found[name] = makers[source].name, tensor
            elif source in fed:  # an input counts with the first layer that reads it
                found[name] = next(each.name for each in original.graph.node if source in each.input), source
        elif node.op_type in (*PRODUCTS, "MatMulNBits") and name in known - rounded:
            found[name] = node.name, name
    return found
