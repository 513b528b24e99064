"""The runtimes that can be compared. Each opens inside a worker, as a function of numpy arrays."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.checking import TOLERANCES
from workbench.errors import first_line
from workbench.results import Measurement
from workbench.runtimes import onnx_session, openvino_request

if TYPE_CHECKING:
    from workbench.models.model import Model

Run = Callable[..., Sequence[np.ndarray]]


@dataclass(frozen=True)
class Contender:
    name: str
    open: Callable[[], Run]
    tolerance: float = TOLERANCES["float32"]
    with_torch: bool = False


def exported(name: str, folder: Path, dtype: str = "float32") -> Contender:
    return Contender(name, functools.partial(_open_program, folder), TOLERANCES[dtype])


def peer(name: str, model: "Model", threads: int, scratch: Path) -> Contender | Measurement:
    """A peer runtime for `model`, or the row that says why it cannot take part."""
    if name in ("pytorch", "torch_compile"):
        if model.program is None:
            return Measurement(name, "skipped", comment="PyTorch does not run ONNX files")
        return Contender(
            name, functools.partial(_open_torch, model.source, threads, name == "torch_compile"), with_torch=True
        )
    if importlib.util.find_spec(name) is None:
        return Measurement(name, "skipped", comment=f"not installed; pip install {name}")
    try:
        path = model.onnx_file(scratch)
    except Exception as error:
        return Measurement(name, "failed", comment=f"export to ONNX failed: {first_line(error)}")
    return Contender(
        name, functools.partial({"onnxruntime": _open_onnxruntime, "openvino": _open_openvino}[name], path, threads)
    )


def _open_program(folder: Path) -> Run:
    from workbench.compiler.program import Program

    return Program.load(folder).run


def _open_onnxruntime(path: Path, threads: int) -> Run:
    session = onnx_session(path, threads)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def _open_openvino(path: Path, threads: int) -> Run:
    request = openvino_request(path, threads)
    return lambda *inputs: request.infer(list(inputs), share_inputs=True, share_outputs=True).to_tuple()


def _open_torch(source: Any, threads: int, compiled: bool) -> Run:
    import torch

    torch.set_num_threads(threads)
    if isinstance(source, Path):
        from workbench.models.files import FlatCall, read_pt2

        module = FlatCall(read_pt2(source))
    else:
        module = source.to(memory_format=torch.channels_last)  # PyTorch's faster layout for convolutions
    if compiled:
        module = torch.compile(module, options={"freezing": True})

    @torch.no_grad()
    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        result = module(*map(torch.from_numpy, inputs))
        return [leaf.numpy() for leaf in torch.utils._pytree.tree_leaves(result) if leaf is not None]

    return run
