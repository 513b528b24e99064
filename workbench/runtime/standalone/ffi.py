"""Calls TVM's runtime through its stable C interface. TVM's Python binding fits only one version of Python."""

import contextlib
import ctypes
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from workbench.common.errors import RunError, first_line
from workbench.common.host import run_tool
from workbench.runtime.arrays import ALIGNMENT, aligned_copy

RUNTIME, SOURCE, CUBIN = "runtime", "kernels.cu", "kernels.cubin"
CPU, CUDA = 1, 2  # DLPack's device types
EXISTS, COMPUTE_VERSION, DEVICE_NAME = 0, 4, 5  # TVM's device attributes
POOLED_ALLOCATOR, SHARE_ALL_CORES = 2, -3
LIBRARIES = ("libtvm_ffi.so", "libtvm_runtime.so")
EXTRA = "libtvm_runtime_extra.so"  # an export has it only if its program sorts
# The type indices in tvm/ffi/c_api.h.
NONE, INT, BOOL, POINTER_TYPE, DTYPE, DEVICE, C_STRING, SMALL_STRING = 0, 1, 2, 4, 5, 6, 8, 11
FIRST_OBJECT, STRING, TENSOR = 64, 65, 70
OBJECT_HEADER_BYTES = 24
DTYPE_KINDS = {"i": 0, "u": 1, "f": 2, "b": 6}  # DLPack's codes
_USED_CAPSULE = b"used_dltensor"  # a capsule keeps only a pointer to its name


class Value(ctypes.Structure):
    _fields_ = (("kind", c_int32), ("length", c_int32), ("bits", c_int64))


class _Bytes(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("size", c_size_t))


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device", c_int64), ("ndim", c_int32)),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16), ("shape", POINTER(c_int64))),
    )


class Object:
    """A reference to one of TVM's objects, which is released with it."""

    def __init__(self, kind: int, address: int, library: ctypes.CDLL) -> None:
        self.kind, self.address = kind, address
        weakref.finalize(self, library.TVMFFIObjectDecRef, c_void_p(address)).atexit = False


class Runtime:
    _own = threading.local()

    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("TVM_BIND_THREADS", "0")  # TVM would pin threads outside the process's CPU mask
        self._c, runtime = (_library(folder, name) for name in LIBRARIES)
        if (folder / EXTRA).exists():
            _library(folder, EXTRA)
        self._set_threads = runtime["_ZN3tvm7runtime9threading17SetMaxConcurrencyEi"]
        self._callbacks: list[Any] = []

    def use_threads(self, threads: int) -> None:
        """TVM makes a pool for each thread that calls it, as large as that thread's first program asks for."""
        if getattr(self._own, "threads", None) != threads:
            self._set_threads(threads)
            if threads > 1:
                self.call("runtime.NumThreads")
                self.call("runtime.config_threadpool", SHARE_ALL_CORES, threads)
                self._set_threads(threads)
            self._own.threads = threads

    def waiting_for(self, device_type: int) -> Callable[[], Any]:
        return self.bound("runtime.Device_StreamSync", Value(DEVICE, 0, device_type), 0)

    def call(self, function: str | Object, *arguments: Any) -> Any:
        return self.bound(function, *arguments)()

    def bound(self, function: str | Object, *arguments: Any) -> Callable[[], Any]:
        """Return a call of a global function or a function object, with its arguments converted in advance."""
        callee = self._global(function) if isinstance(function, str) else function
        kept = [ctypes.create_string_buffer(each.encode()) if isinstance(each, str) else each for each in arguments]
        values = (Value * len(kept))(*map(_value, kept))

        def call() -> Any:
            self._require(
                self._c.TVMFFIFunctionCall(c_void_p(callee.address), values, len(kept), byref(result := Value()))
            )
            return self._from_value(result)

        return call

    def member(self, module: Object, name: str) -> Object:
        return self.call("ffi.ModuleGetFunction", module, name, False)

    def register(self, name: str, function: Callable[[], bytes]) -> None:
        """Register a global function that ignores its arguments."""

        @ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_void_p, c_int32, POINTER(Value))
        def callback(*arguments: Any) -> int:
            try:
                content = function()
            except Exception as error:  # ctypes would print it and carry on
                self._c.TVMFFIErrorSetRaisedFromCStr(b"RuntimeError", str(error).encode())
                return -1
            return self._c.TVMFFIBytesFromByteArray(byref(_Bytes(content, len(content))), arguments[-1])

        self._callbacks.append(callback)
        self._require(self._c.TVMFFIFunctionCreate(None, callback, None, byref(handle := c_void_p())))
        self._require(self._c.TVMFFIFunctionSetGlobal(byref(_Bytes(name.encode(), len(name))), handle, 1))

    def _view(self, array: np.ndarray) -> Object:
        capsule, api = ctypes.py_object(array.__dlpack__()), ctypes.pythonapi
        address = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", api))
        pointer = c_void_p(address(capsule, b"dltensor"))
        self._require(self._c.TVMFFITensorFromDLPack(pointer, 0, 0, byref(handle := c_void_p())))
        api.PyCapsule_SetName(capsule, _USED_CAPSULE)
        return Object(TENSOR, handle.value or 0, self._c)

    def tensor(self, array: np.ndarray, device_type: int) -> Object:
        """Put an array on the first device of this type. On the CPU, an aligned array's own memory is used."""
        if device_type == CPU and array.size:
            return self._view(
                array if array.flags.carray and not array.ctypes.data % ALIGNMENT else aligned_copy(array)
            )
        dtype = Value(DTYPE, 0, DTYPE_KINDS[array.dtype.kind] | array.itemsize * 8 << 8 | 1 << 16)
        shape, array = self.call("ffi.Shape", *array.shape), np.ascontiguousarray(array)
        tensor = self.call("runtime.TVMTensorAllocWithScope", shape, dtype, Value(DEVICE, 0, device_type), None)
        self.call("runtime.TVMTensorCopyFromBytes", tensor, Value(POINTER_TYPE, 0, array.ctypes.data), array.nbytes)
        return tensor

    def arrays(self, result: Object) -> list[np.ndarray]:
        """Copy the tensors out of a VM's result."""
        if result.kind == TENSOR:
            tensor = _Tensor.from_address(result.address + OBJECT_HEADER_BYTES)
            kind = next(kind for kind, code in DTYPE_KINDS.items() if code == tensor.code)
            found = [array := np.empty(tensor.shape[: tensor.ndim], f"{kind}{tensor.bits // 8}")]
            self.call("runtime.TVMTensorCopyToBytes", result, Value(POINTER_TYPE, 0, array.ctypes.data), array.nbytes)
        else:
            items = [self.call("ffi.ArrayGetItem", result, at) for at in range(self.call("ffi.ArraySize", result))]
            found = [array for item in items for array in self.arrays(item)]
        return found

    def _global(self, name: str) -> Object:
        self._require(self._c.TVMFFIFunctionGetGlobal(byref(_Bytes(name.encode(), len(name))), byref(at := c_void_p())))
        if not at.value:
            raise RunError(f"TVM's runtime has no function {name}")
        return Object(FIRST_OBJECT, at.value, self._c)

    def _from_value(self, value: Value) -> Any:
        if value.kind == SMALL_STRING:
            return bytes(value)[Value.bits.offset :][: value.length].decode()
        if value.kind < FIRST_OBJECT:
            return None if value.kind == NONE else value.bits
        held = Object(value.kind, value.bits, self._c)
        return _text_at(held.address + OBJECT_HEADER_BYTES) if value.kind == STRING else held

    def _require(self, failure: int) -> None:
        if failure:
            self._c.TVMFFIErrorMoveFromRaised(byref(error := c_void_p()))
            message = (error.value or 0) + OBJECT_HEADER_BYTES + ctypes.sizeof(_Bytes)  # it follows the error's kind
            raise RunError(first_line(_text_at(message)))


def _library(folder: Path, name: str) -> ctypes.CDLL:
    """Use the library that another export has loaded, if there is one. A process can hold only one runtime."""
    try:
        return ctypes.CDLL(name, ctypes.RTLD_GLOBAL | os.RTLD_NOLOAD)
    except OSError:
        return ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)


def _text_at(address: int) -> str:
    return _Bytes.from_address(address).data.decode(errors="replace")


def _value(argument: Any) -> Value:
    if isinstance(argument, Value):
        return argument
    if isinstance(argument, Object):
        return Value(argument.kind, 0, argument.address)
    if isinstance(argument, ctypes.Array):
        return Value(C_STRING, 0, ctypes.addressof(argument))
    return Value(NONE) if argument is None else Value(BOOL if isinstance(argument, bool) else INT, 0, argument)


def open_gpu(runtime: Runtime, folder: Path, architecture: str) -> str:
    """Load CUDA, and return the GPU's name. TVM calls back for machine code when it loads CUDA source."""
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
            raise RunError(f"the export has no machine code for this GPU ({found}), and there is no nvcc on the path")
        with tempfile.TemporaryDirectory() as scratch:
            run_tool("nvcc", "--cubin", f"-arch={found}", "-w", "-o", CUBIN, folder / SOURCE, folder=Path(scratch))
            return Path(scratch, CUBIN).read_bytes()

    runtime.register("tvm_callback_cuda_compile", machine_code)
    return runtime.call("runtime.GetDeviceAttr", CUDA, 0, DEVICE_NAME)
