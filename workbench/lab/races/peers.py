"""The other runtimes, at their best settings for latency and with usage reporting off, and ONNX Runtime's profile."""

import ast
import contextlib
import functools
import importlib.util
import json
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.common.errors import Cause, InputError, first_line
from workbench.common.host import cpu_flags
from workbench.common.precisions import BFLOAT16
from workbench.common.statistics import MIN_ROUNDS
from workbench.common.workers.worker import WorkerError, call_in_worker
from workbench.compiler.backends.stock import StockBackend
from workbench.frontend.models.onnx_runtime import import_onnxruntime
from workbench.lab.devices.device import Device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.races.race import Contender, exported, race
from workbench.lab.timing.clock import Runner
from workbench.lab.timing.results import Measurement
from workbench.runtime.checking import Arrays
from workbench.runtime.example import Example
from workbench.runtime.targets import parse_target

if TYPE_CHECKING:
    from workbench.frontend.models.sources import Source

BACKEND = "workbench_backend"  # the model under `torch.compile`, with our back end
DEFAULT = "default"  # in place of a dtype: whatever a runtime takes if it is not told
EXACT_PRODUCTS = "with its exact 8-bit products, since its usual ones failed the check"
MIN_PRODUCTS = 4  # in one layer of attention
WARM_UP_RUNS = 2  # of a profile


def peer(
    name: str, source: "Source", spec: DeviceSpec, scratch: Path, our_dtype: str = "float32"
) -> Contender | Measurement:
    """Return another runtime as a contender on `source`, or the row that says why it cannot take part."""
    # Imported late, because they need PyTorch and most workers that import this module do not.
    from workbench.frontend.compiling import Settings, compile
    from workbench.frontend.models.sources import TorchSource

    target, is_torch = parse_target(spec.target), name in ("pytorch", "torch_compile", BACKEND)
    if name == "stock_tvm":
        try:
            program = compile(source, Settings(target, check="later", backend=StockBackend()))
        except InputError as error:
            return Measurement.of_failure(name, Cause.BUILD, first_line(error))
        return exported(name, program.export(scratch / name))
    if spec.tracker:
        return Measurement(name, "skipped", comment="TVM's RPC server runs only TVM's programs")
    if (kind := target.kind.name) not in (("llvm", "cuda") if is_torch else ("llvm",)):
        return Measurement(name, "skipped", comment=f"it is not run on {kind} devices")
    if is_torch:
        if not isinstance(source, TorchSource):
            return Measurement(name, "skipped", comment="PyTorch does not run ONNX files")
        compiled: Any = name == "torch_compile"
        if name == BACKEND:
            if kind != "llvm":
                return Measurement(name, "skipped", comment="it takes tensors on the CPU")
            compiled = {"backend": "workbench", "options": {"target": json.loads(spec.target)}}
        settings = source.path or source.module, source.inputs, spec.threads, kind == "cuda", compiled
        opening = functools.partial(_open_torch, *settings)
        return Contender(name, opening, with_torch=True, allowances=source.example().allowances)
    if importlib.util.find_spec(name) is None:
        return Measurement(name, "skipped", comment=f"not installed; pip install {name}")
    try:
        path = source.onnx_file()
    except Exception as error:
        return Measurement(name, "failed", comment=f"export to ONNX failed: {first_line(error)}")
    # Only OpenVINO has bfloat16, which is its default on a CPU with this flag.
    if name == "openvino" and our_dtype in (BFLOAT16, DEFAULT) and "avx512_bf16" in cpu_flags():
        hint, example = "" if our_dtype == DEFAULT else "bf16", source.example(BFLOAT16)
        opening = functools.partial(_open_openvino, path, spec.threads, hint=hint)
        return Contender(name, opening, example.tolerance, allowances=example.allowances, dtype=BFLOAT16)
    opener = _open_onnxruntime if name == "onnxruntime" else _open_openvino
    example = source.example()
    plain = Contender(
        name, functools.partial(opener, path, spec.threads), example.tolerance, allowances=example.allowances
    )
    return (
        _best_onnxruntime(plain, path, source, spec, scratch)
        if name == "onnxruntime" and our_dtype != DEFAULT
        else plain
    )


def _best_onnxruntime(plain: Contender, path: Path, source: "Source", spec: DeviceSpec, scratch: Path) -> Contender:
    """Return ONNX Runtime with its fastest setting that passes the check."""

    def variant(comment: str, file: Path, exact: bool = False) -> Contender:
        opening = functools.partial(_open_onnxruntime, file, spec.threads, exact=exact)
        return replace(plain, open=opening, comment=comment)

    settings = {"usual": plain}
    if _is_transformer(path):
        with contextlib.suppress(WorkerError):  # the optimiser fails on some models, and does not always help
            optimised = call_in_worker(_optimise_transformer, path, scratch / "optimised", with_torch=True)
            settings["fused"] = variant("with its transformer optimiser", optimised)
    if len(settings) == 1 and not source.is_quantised:
        return plain
    named = [replace(each, name=key) for key, each in settings.items()]
    rows = race(named, source.inputs, source.expected, spec, MIN_ROUNDS)
    if times := {key: np.median(row.samples_ms) for key, row in rows.items() if row.samples_ms}:
        return settings[min(times, key=times.__getitem__)]
    return variant(EXACT_PRODUCTS, path, exact=True) if source.is_quantised else plain


def _nodes(path: Path) -> Any:
    import onnx  # the workers that run a peer do not need it

    return onnx.load(path, load_external_data=False).graph.node


def _is_transformer(path: Path) -> bool:
    counts = Counter(node.op_type for node in _nodes(path))
    return counts["Softmax"] + counts["Attention"] > 0 and counts["MatMul"] + counts["Gemm"] >= MIN_PRODUCTS


def _optimise_transformer(path: Path, folder: Path) -> Path:
    """Run ONNX Runtime's offline optimiser, as its users do before they time a transformer."""
    if not (result := folder / "model.onnx").exists():
        import_onnxruntime()
        from onnxruntime.transformers.optimizer import optimize_model

        models = (optimize_model(str(path), kind, opt_level=0) for kind in ("bert", "gpt2"))
        best = max(models, key=lambda model: sum(model.get_fused_operator_statistics().values()))
        folder.mkdir(exist_ok=True)
        best.save_model_to_file(str(result), use_external_data_format=True)
    return result


def _open_onnxruntime(path: Path, threads: int, _: Device, exact: bool = False) -> Runner:
    session = onnx_session(path, threads, exact=exact)
    names = [each.name for each in session.get_inputs()]
    return Runner(lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True))))


def _open_openvino(path: Path, threads: int, _: Device, hint: str = "f32") -> Runner:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then uses its silent stub
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    settings |= {"INFERENCE_PRECISION_HINT": hint} if hint else {}
    settings |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}  # its worker's CPUs are chosen already
    request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
    return Runner(lambda *inputs: request.infer(list(inputs), share_inputs=True, share_outputs=True).to_tuple())


def _open_torch(model: Any, example: Arrays, threads: int, on_gpu: bool, compiled: Any, _: Device) -> Runner:
    from workbench.lab.races.pytorch_peer import open_torch

    if isinstance(model, Path):
        from workbench.frontend.models.files import read_pt2

        model = read_pt2(model)
    runner = open_torch(model, example, threads, on_gpu, compiled)
    return runner if on_gpu else Runner(runner.run)  # on a CPU, all are timed from numpy arrays in to arrays out


def onnx_session(path: Path, threads: int, profile_prefix: Path | None = None, exact: bool = False) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if exact:  # without VNNI, its usual products of bytes can saturate
        options.add_session_config_entry("session.x64quantprecision", "1")
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def onnx_layer_times(
    path: Path, example: Example, threads: int, rounds: int, by_module: bool, exact: bool
) -> list[tuple[list[str], np.ndarray]]:
    """Profile a file in ONNX Runtime. With `by_module` its layers are PyTorch's modules, and otherwise its nodes."""
    samples = call_in_worker(_node_times, path, example, threads, rounds, exact, threads=threads)
    layers = _layers_by_name(path, by_module)
    return [
        (_match(name, layers), np.reshape(times, (rounds + WARM_UP_RUNS, -1)).sum(axis=1)[WARM_UP_RUNS:])
        for name, times in samples.items()
    ]


def _node_times(path: Path, example: Example, threads: int, rounds: int, exact: bool) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as scratch:
        session = onnx_session(path, threads, Path(scratch, "profile"), exact)
        feed = dict(zip((each.name for each in session.get_inputs()), example.inputs, strict=True))
        example.check(session.run(None, feed))
        for _ in range(rounds + WARM_UP_RUNS - 1):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_text())
    samples = defaultdict(list)
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            samples[event["name"].removesuffix("_kernel_time")].append(event["dur"] / 1e3)
    return samples


def _layers_by_name(path: Path, by_module: bool) -> dict[str, list[str]]:
    """Return the layer of each node and tensor. ONNX Runtime names a fused node after either."""
    by_node, by_tensor = {}, dict[str, list[str]]()
    for node in _nodes(path):
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        scopes = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))
        layer = (scopes[-2] or scopes[-1]) if by_module and len(scopes) > 1 else node.name
        by_node[node.name] = [layer]
        # An activation or a residual sum is fused into the convolution that ran last before it.
        fused = node.op_type in ("Relu", "Clip", "Add", "HardSigmoid", "HardSwish", "LeakyRelu", "Sigmoid", "Tanh")
        source = next((by_tensor[name] for name in node.input if name in by_tensor), None)
        by_tensor |= dict.fromkeys(node.output, source if fused and source else [layer])
    return by_tensor | by_node


def _match(name: str, layers: dict[str, list[str]]) -> list[str]:
    stem = name.removeprefix("fused ")
    while stem and stem not in layers:
        stem = stem[: max(stem.rfind("_"), stem.rfind("/"), 0)]
    return layers.get(stem, [])
