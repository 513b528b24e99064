"""ONNX Runtime's offline optimiser for transformers, which its users run before they time one."""

import contextlib
from collections import Counter
from pathlib import Path

from workbench.common.workers.worker import START_SECONDS, Worker, WorkerError
from workbench.frontend.models.onnx_runtime import import_onnxruntime

MIN_PRODUCTS = 4  # in one layer of attention


def optimised_transformer(path: Path, folder: Path) -> Path | None:
    """None if it is no transformer, or the optimiser fails on it."""
    with contextlib.closing(Worker(_Optimiser, with_torch=True)) as worker, contextlib.suppress(WorkerError):
        if _is_transformer(path):
            return worker.call(_Optimiser.optimise, path, folder, timeout=START_SECONDS)
    return None


def _is_transformer(path: Path) -> bool:
    import onnx

    counts = Counter(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)
    return counts["Softmax"] + counts["Attention"] > 0 and counts["MatMul"] + counts["Gemm"] >= MIN_PRODUCTS


class _Optimiser:
    def optimise(self, path: Path, folder: Path) -> Path:
        if not (result := folder / "model.onnx").exists():
            import_onnxruntime()
            from onnxruntime.transformers.optimizer import optimize_model

            models = (optimize_model(str(path), kind, opt_level=0) for kind in ("bert", "gpt2"))
            best = max(models, key=lambda model: sum(model.get_fused_operator_statistics().values()))
            folder.mkdir(exist_ok=True)
            best.save_model_to_file(str(result), use_external_data_format=True)
        return result
