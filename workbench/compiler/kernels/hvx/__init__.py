"""The HVX study's element-wise kernels, and Hexagon's targets. The schedules are in the notebook."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import tirx
from tvm.tirx import compilation_pipeline

from workbench.common.errors import LimitError
from workbench.compiler.ir import mapping
from workbench.compiler.kernels.blocks import Stages
from workbench.runtime.targets import is_hexagon

VECTOR_BYTES, CACHE_LINE = 128, 64
ARCHITECTURES = ("v68", "v69", "v73", "v75")
PIPELINE = "workbench-hvx"  # TVM's own, after `_with_prefetch`
# On a loop: how many vectors of each input one iteration reads. The next iteration's are then fetched ahead.
PREFETCH = "workbench.prefetch_vectors"


@dataclass(frozen=True)
class Operator:
    """The same function of its inputs twice: on TensorIR values, and on numpy arrays as the reference."""

    compute: Callable[..., Any]
    reference: Callable[..., np.ndarray]
    inputs: int = 2


def _saturating_add(a: Any, b: Any) -> Any:
    if (dtype := np.dtype(str(a.ty.dtype))).kind == "f":
        raise LimitError("saturating add is defined for integers only")
    wide, limits = f"int{16 * dtype.itemsize}", np.iinfo(dtype)
    total = tirx.max(a.astype(wide) + b.astype(wide), tirx.const(int(limits.min), wide))
    return tirx.min(total, tirx.const(int(limits.max), wide)).astype(dtype.name)


def _clipped_sum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.clip(a.astype("int64") + b, np.iinfo(a.dtype).min, np.iinfo(a.dtype).max).astype(a.dtype)


OPERATORS = {
    "add": Operator(lambda a, b: a + b, np.add),
    "saturating_add": Operator(_saturating_add, _clipped_sum),
    "multiply": Operator(lambda a, b: a * b, np.multiply),
    "max": Operator(tirx.max, np.maximum),
    "add_relu": Operator(lambda a, b: tirx.max(a + b, tirx.const(0, a.ty.dtype)), lambda a, b: np.maximum(a + b, 0)),
}


def workload(
    operator: Operator, dtype: str, elements: int, scope: str, alignment: int, may_alias: bool
) -> tirx.PrimFunc:
    names = [*(f"input{number}" for number in range(operator.inputs)), "output"]
    stages = Stages(
        [tirx.decl_buffer((elements,), dtype, name, scope=scope, data_alignment=alignment) for name in names]
    )
    *inputs, output = stages.buffers

    def store(at: Any) -> Any:
        return tirx.BufferStore(output, operator.compute(*(buffer[at] for buffer in inputs)), [at])

    stages.store("result", {"element": elements}, store)
    return stages.function().with_attr("tirx.noalias", not may_alias)


def operands(operator: Operator, dtype: str, elements: int, seed: int) -> list[np.ndarray]:
    """Returns inputs of random bits, which start with every combination of the type's extreme values."""
    random, kind = np.random.default_rng(seed), np.dtype(dtype)
    limits: Any = np.finfo(kind) if kind.kind == "f" else np.iinfo(kind)
    corners = np.meshgrid(*[np.array([limits.max, limits.min, 1], kind)] * operator.inputs)
    inputs = []
    for corner in corners:
        values = np.frombuffer(random.bytes(elements * kind.itemsize), kind).copy()
        values[~np.isfinite(values)] = 1  # NaN's bits are not defined
        values[: corner.size] = corner.ravel()[:elements]
        inputs.append(values)
    return inputs


def hexagon_target(architecture: str, auto_vectorise: bool) -> tvm.target.Target:
    """Returns a target of the `llvm` kind. The `hexagon` kind emits x86 without a host, and leaves auto-HVX on."""
    features = list(_tag(architecture).attrs["mattr"])
    options = [f"-hexagon-autohvx:bool={str(auto_vectorise).lower()}"]
    config = {"mtriple": "hexagon", "mcpu": f"hexagon{architecture}", "mattr": features, "cl-opt": options}
    return tvm.target.Target({"kind": "llvm", "num-cores": 4} | config)


def vtcm_bytes(architecture: str) -> int:
    return int(_tag(architecture).attrs["vtcm-capacity"])


def _tag(architecture: str) -> tvm.target.Target:
    return tvm.target.Target(f"qcom/hexagon-{architecture}")


def _with_prefetch(loop: tirx.For, function: tirx.PrimFunc) -> tirx.For:
    """Turns the PREFETCH annotation into instructions. HVX loads bypass L1, so Hexagon fetches into L2."""
    if not (vectors := int(loop.annotations.get(PREFETCH, 0))):
        return loop

    def fetches(buffer: Any) -> list[Any]:
        item = buffer.dtype.itemsize
        start = (loop.loop_var + 1) * (vectors * VECTOR_BYTES // item)
        if is_hexagon(function.attrs["target"]):
            box = VECTOR_BYTES << 16 | VECTOR_BYTES << 8 | vectors  # stride, width and height
            return [tirx.call_llvm_intrin("void", "llvm.hexagon.Y4.l2fetch", tirx.address_of(buffer[start]), box)]
        lines = (buffer[start + offset // item] for offset in range(0, vectors * VECTOR_BYTES, CACHE_LINE))
        return [tirx.call_llvm_intrin("void", "llvm.prefetch", tirx.address_of(line), 0, 2, 1) for line in lines]

    calls = [tirx.Evaluate(call) for buffer in function.params[:-1] for call in fetches(buffer)]
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, tirx.SeqStmt([*calls, loop.body]))


def _pipeline() -> tuple[Any, ...]:
    passes, *finish = tirx.get_tir_pipeline("default")
    return tvm.transform.Sequential([mapping(tirx.For, _with_prefetch), passes]), *finish


compilation_pipeline.register_tir_pipeline(PIPELINE, _pipeline)
