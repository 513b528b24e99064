"""The other runtimes, at their best settings for latency and with their usage reporting off."""

import contextlib
import copy
import ctypes
import functools
import importlib.util
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.common.errors import Cause, InputError, first_line
from workbench.common.statistics import MIN_ROUNDS
from workbench.compiler.build import build
from workbench.compiler.planning import make_stock_plan
from workbench.frontend.models.onnx_runtime import import_onnxruntime
from workbench.lab.devices.device import Device, Runner
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.races.contenders import Contender, exported
from workbench.lab.races.onnx_optimiser import optimised_transformer
from workbench.lab.races.race import race
from workbench.lab.timing.clock import Timed, clocked
from workbench.lab.timing.results import Measurement
from workbench.runtime.checking import Arrays
from workbench.runtime.targets import parse_target

if TYPE_CHECKING:
    from workbench.frontend.models.model import Model

EXACT_PRODUCTS = "with its exact 8-bit products, since its usual ones failed the check"


def peer(name: str, model: "Model", spec: DeviceSpec, scratch: Path) -> Contender | Measurement:
    """A peer runtime for `model`, or the row that says why it cannot take part."""
    kind, is_torch = parse_target(spec.target).kind.name, name in ("pytorch", "torch_compile")
    if name == "stock_tvm":
        return _stock_tvm(model, spec, scratch / name)
    if spec.tracker:
        return Measurement(name, "skipped", comment="TVM's RPC server runs only TVM's programs")
    if kind not in (("llvm", "cuda") if is_torch else ("llvm",)):
        return Measurement(name, "skipped", comment=f"it is not run on {kind} devices")
    if is_torch:
        if model.program is None:
            return Measurement(name, "skipped", comment="PyTorch does not run ONNX files")
        settings = (
            model.source,
            model.inputs,
            spec.threads,
            name == "torch_compile",
            "cuda" if kind == "cuda" else "cpu",
        )
        return Contender(
            name, functools.partial(_open_torch, *settings), with_torch=True, allowances=model.example().allowances
        )
    if importlib.util.find_spec(name) is None:
        return Measurement(name, "skipped", comment=f"not installed; pip install {name}")
    try:
        path = model.onnx_file(scratch)
    except Exception as error:
        return Measurement(name, "failed", comment=f"export to ONNX failed: {first_line(error)}")
    opener = {"onnxruntime": _open_onnxruntime, "openvino": _open_openvino}[name]
    plain = Contender(name, functools.partial(opener, path, spec.threads), allowances=model.example().allowances)
    return _best_onnxruntime(plain, path, model, spec, scratch) if name == "onnxruntime" else plain


def _best_onnxruntime(plain: Contender, path: Path, model: "Model", spec: DeviceSpec, scratch: Path) -> Contender:
    """Its fastest setting that passes the check."""

    def variant(comment: str, file: Path, exact: bool = False) -> Contender:
        return replace(
            plain, open=functools.partial(_open_onnxruntime, file, spec.threads, exact=exact), comment=comment
        )

    settings = {"usual": plain}
    if optimised := optimised_transformer(path, scratch / "optimised"):  # it does not always help
        settings["fused"] = variant("with its transformer optimiser", optimised)
    if not (optimised or model.is_quantised):
        return plain
    rows = race(
        [replace(each, name=key) for key, each in settings.items()], model.inputs, model.expected, spec, MIN_ROUNDS
    )
    if times := {key: np.median(row.samples_ms) for key, row in rows.items() if row.samples_ms}:
        return settings[min(times, key=times.__getitem__)]
    return variant(EXACT_PRODUCTS, path, exact=True) if model.is_quantised else plain


def _stock_tvm(model: "Model", spec: DeviceSpec, folder: Path) -> Contender | Measurement:
    try:
        program = build(make_stock_plan(model.network, parse_target(spec.target)), example=model.example())
    except InputError as error:
        return Measurement.of_failure("stock_tvm", Cause.BUILD, first_line(error))
    return exported("stock_tvm", program.export(folder))


def _open_onnxruntime(path: Path, threads: int, _: Device, exact: bool = False) -> Runner:
    session = onnx_session(path, threads, exact=exact)
    names = [each.name for each in session.get_inputs()]
    return Runner(lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True))))


def _open_openvino(path: Path, threads: int, _: Device) -> Runner:
    request = openvino_request(path, threads)
    return Runner(lambda *inputs: request.infer(list(inputs), share_inputs=True, share_outputs=True).to_tuple())


def _open_torch(source: Any, example: Arrays, threads: int, compiled: bool, device: str, _: Device) -> Runner:
    import torch

    torch.set_num_threads(threads)
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("this PyTorch has no CUDA; install a CUDA build of torch")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False  # its fastest true float32
    if isinstance(source, Path):
        from workbench.frontend.models.files import FlatCall, read_pt2

        source = FlatCall(read_pt2(source))
    module = source.to(device)
    if device == "cpu":
        # Channels last is PyTorch's faster layout for convolutions, but a model that calls `view` may refuse it.
        with contextlib.suppress(RuntimeError), torch.no_grad():
            copy.deepcopy(module).to(memory_format=torch.channels_last)(*map(torch.tensor, example))
            module = module.to(memory_format=torch.channels_last)  # the trial may have changed the copy's state
    if compiled:
        from torch._inductor import config

        config.freezing = True  # as an option of `compile`, it comes too late for tracing
        # conda's PyTorch keeps its vector maths in a library that Inductor does not link. Inductor's trial of
        # vector code then fails, and it silently writes scalar code.
        if sleef := next(Path(sys.prefix, "lib").glob("libsleef.so*"), None):
            ctypes.CDLL(str(sleef), ctypes.RTLD_GLOBAL)
            config.cpp.vec_isa_ok = True
        module = torch.compile(module)
    forward = torch.no_grad()(lambda tensors: module(*tensors))

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        result = forward([torch.from_numpy(array).to(device) for array in inputs])
        return [leaf.cpu().numpy() for leaf in torch.utils._pytree.tree_leaves(result) if leaf is not None]

    def on_gpu(inputs: Arrays) -> Timed:
        """Like TVM's programs there, without the copies to and from the host."""
        tensors = [torch.from_numpy(array).to(device) for array in inputs]
        return clocked(lambda: (forward(tensors), torch.cuda.synchronize()))

    return Runner(run, on_gpu if device == "cuda" else None)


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


def openvino_request(path: Path, threads: int) -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then uses its silent stub
    import openvino

    # It would choose bfloat16 on CPUs that have it.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}  # its worker's CPUs are chosen already
    return openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
