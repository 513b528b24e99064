"""Quantises a source to int8, by way of ONNX."""

from collections.abc import Sequence

import onnx

from workbench.common.errors import InputError, first_line
from workbench.frontend.models.onnx_source import OnnxSource
from workbench.frontend.models.qdq import write_qdq
from workbench.frontend.models.quantisation_loss import require_small_loss
from workbench.frontend.models.sources import Source, TorchSource
from workbench.runtime.checking import Arrays
from workbench.runtime.private_folder import PrivateFolder


def quantise(source: Source, cases: Sequence[Arrays], held_out: Arrays, max_loss: float) -> OnnxSource:
    """Calibrate on `cases`. A model is refused if it has side effects, or loses too much on them or on `held_out`."""
    if source.is_quantised:
        raise InputError("calibration: the model is quantised already")
    if not isinstance(source, OnnxSource | TorchSource):
        raise InputError("dtype: int8 quantises a PyTorch or ONNX model, and not a Relax module")
    if isinstance(source, TorchSource):
        _require_no_side_effects(source)
    folder = PrivateFolder()
    try:
        path = source.onnx_file(folder.path)
    except Exception as error:  # the exporter raises many kinds
        raise InputError(f"model: int8 needs it in ONNX, and the export fails: {first_line(error)}") from error
    files = write_qdq(path, cases, folder.path, from_pytorch=isinstance(source, TorchSource))
    original, quantised = (OnnxSource(each, onnx.load(each), source.inputs, folder) for each in files)
    require_small_loss(quantised, original, source, [*cases, held_out], max_loss)
    quantised.name = original.name = source.name
    quantised.original, quantised.held_out, quantised.kernels = original, held_out, source.kernels
    return quantised


def _require_no_side_effects(source: TorchSource) -> None:
    """ONNX has no side effects, so the quantised model would lose them."""
    source.run(source.inputs)  # this refuses state that is kept outside a buffer
    signature = source.decomposed.graph_signature
    if written := [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]:
        raise InputError(
            f"dtype: int8 cannot keep state, and the model writes into {', '.join(map(repr, written))} at each call. "
            "Use float32, or have the model take its state as an input and return the new one"
        )
