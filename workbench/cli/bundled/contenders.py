"""Opens what a bundle times: its program, and the same model in PyTorch."""

import contextlib
import ctypes
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.cli.bundled.tvm_calls import DEVICE, Runtime, Value
from workbench.common.errors import RunError, first_line
from workbench.runtime.arrays import aligned_bytes
from workbench.runtime.checking import Arrays

RUNTIME, MODEL, CUBIN = "runtime", "model.pt2", "kernels.cubin"
CPU, CUDA = 1, 2  # DLPack's device types
EXISTS, COMPUTE_VERSION, DEVICE_NAME = 0, 4, 5  # TVM's device attributes
POOLED_ALLOCATOR = 2
PRODUCTS = re.compile(r"aten\.(linear|conv|addmm|matmul|b?mm)")


class Contender(NamedTuple):
    call: Callable[[], Any]  # on inputs that are on the device already; it returns when the device is done
    outputs: Callable[[], Arrays]


def open_gpu(runtime: Runtime, folder: Path, architecture: str) -> str:
    """Returns its name. TVM calls back for machine code when it loads a library that holds CUDA source."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RunError(f"there is no NVIDIA driver: {error}") from error
    for cudart in ("libcudart.so.13", folder / RUNTIME / "libcudart.so.13"):  # PyTorch's, if that is loaded
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(cudart))
            break
    ctypes.CDLL(str(folder / RUNTIME / "libtvm_runtime_cuda.so"))
    if not runtime.call("runtime.GetDeviceAttr", CUDA, 0, EXISTS):
        raise RunError("TVM finds no GPU; its runtime needs a driver for CUDA 13")
    found = "sm_" + runtime.call("runtime.GetDeviceAttr", CUDA, 0, COMPUTE_VERSION).replace(".", "")

    def machine_code() -> bytes:
        if found == architecture.rstrip("af") and (folder / CUBIN).exists():
            return (folder / CUBIN).read_bytes()
        if not shutil.which("nvcc"):
            raise RunError(f"the bundle has no machine code for this GPU ({found}), and there is no nvcc on the path")
        with tempfile.TemporaryDirectory() as scratch:
            flags = ["--cubin", f"-arch={found}", "-w", "-o", str(cubin := Path(scratch, CUBIN))]
            done = subprocess.run(["nvcc", *flags, folder / "kernels.cu"], capture_output=True, text=True)
            if done.returncode:
                raise RunError(f"nvcc refuses kernels.cu for {found}: {first_line(done.stderr)}")
            return cubin.read_bytes()

    runtime.register("tvm_callback_cuda_compile", machine_code)
    return runtime.call("runtime.GetDeviceAttr", CUDA, 0, DEVICE_NAME)


def open_program(runtime: Runtime, folder: Path, manifest: dict[str, Any], inputs: Arrays, on_gpu: bool) -> Contender:
    device = CUDA if on_gpu else CPU
    library = runtime.call("ffi.ModuleLoadFromFile", str(folder / "program.so"))
    vm = runtime.call(runtime.member(library, "vm_load_executable"))
    devices = [number for each in dict.fromkeys([device, CPU]) for number in (each, 0, POOLED_ALLOCATOR)]
    runtime.call(runtime.member(vm, "vm_initialization"), *devices)
    block = aligned_bytes((folder / "weights.bin").stat().st_size)
    with (folder / "weights.bin").open("rb") as file:
        file.readinto(block.data)
    views = [np.frombuffer(block, dtype, size, start) for start, size, dtype in manifest["weights"]]
    weights = [runtime.tensor(each, device) if on_gpu else runtime.view(each) for each in views]
    main = runtime.bound(runtime.member(vm, "main"), *(runtime.tensor(each, device) for each in inputs), *weights)
    wait = runtime.bound("runtime.Device_StreamSync", Value(DEVICE, 0, device), 0)
    extra = len(manifest.get("watched", ())) + len(manifest.get("state", ()))  # these follow the outputs

    def call() -> None:
        result = main()
        wait()
        runtime.release(result)

    return Contender(call, lambda: runtime.arrays(main())[: -extra or None])


def _prepare_for_autocast(module: Any) -> None:
    """An exported graph names float32 in its casts, masks and assertions, so `.half()` would leave it of mixed types.

    Autocast mends that, but would convert the weights of each product in every call.
    """
    import torch

    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.find_nodes(
                op="call_function", target=torch.ops.aten._assert_tensor_metadata.default
            ):
                part.graph.erase_node(node)
            part.recompile()
    weights = dict(module.named_parameters(remove_duplicate=False))
    for node in module.graph.find_nodes(op="get_attr"):
        if node.target in weights and all(PRODUCTS.match(str(user.target)) for user in node.users):
            owner, _, name = node.target.rpartition(".")
            setattr(module.get_submodule(owner), name, torch.nn.Parameter(weights[node.target].half(), False))


def open_torch(folder: Path, inputs: Arrays, threads: int, on_gpu: bool, half: bool, compiled: bool) -> Contender:
    import torch
    from torch._inductor import config
    from torch.export.passes import move_to_device_pass
    from torch.utils._pytree import tree_leaves, tree_unflatten

    if on_gpu and not torch.cuda.is_available():
        raise RunError("this PyTorch has no CUDA; install a CUDA build of torch")
    torch.set_num_threads(threads)
    if on_gpu:
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False  # its fastest true float32
    config.freezing, device = True, "cuda" if on_gpu else "cpu"
    program = move_to_device_pass(torch.export.load(folder / MODEL), device)
    tensors = [torch.tensor(each, device=device) for each in inputs]
    positional, named = tree_unflatten(tensors, program.call_spec.in_spec)
    module = program.module(check_guards=False)

    def forward() -> Any:
        with torch.no_grad(), torch.autocast(device, torch.float16, enabled=half):
            result = module(*positional, **named)
        if on_gpu:
            torch.cuda.synchronize()
        return result

    if half:
        _prepare_for_autocast(module)
    if half or not on_gpu:
        try:  # channels last is then the faster layout, but a model that calls `view` may refuse it
            module.to(memory_format=torch.channels_last)
            forward()
        except RuntimeError:
            module.to(memory_format=torch.contiguous_format)
    # Inductor does not link conda's vector maths, and would silently write scalar code.
    if compiled and (sleef := next(Path(sys.base_prefix, "lib").glob("libsleef.so*"), None)):
        ctypes.CDLL(str(sleef), ctypes.RTLD_GLOBAL)
        config.cpp.vec_isa_ok = True
    module = torch.compile(module) if compiled else module
    return Contender(forward, lambda: [each.cpu().numpy() for each in tree_leaves(forward()) if each is not None])
