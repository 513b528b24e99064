"""Runs TVM's OpenCL kernels through pyopencl, timed by the driver's profiling events."""

import copy
import functools
import io
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from workbench.common.errors import LimitError, RunError
from workbench.compiler.ir import takes_sizes
from workbench.compiler.kernels.gpu.opencl import Launch, Lowered, Memory, lower_for_any_size
from workbench.lab.devices.device import Device
from workbench.lab.devices.opencl.drivers import find_device
from workbench.lab.timing.clock import Runner, Timed
from workbench.runtime.arrays import shapes_of
from workbench.runtime.checking import Arrays
from workbench.runtime.manifest import CALLS, CONSTANTS, Calls
from workbench.runtime.program import Program
from workbench.runtime.ranges import size_arguments, value_of

import pyopencl as cl  # isort: skip  # optional, so this module is imported only where it is needed


MOST_SIZES = 8  # that a function stays ready for


class _Tensor:
    def __init__(self, queue: cl.CommandQueue, memory: Memory) -> None:
        self._queue, self.memory, device = queue, memory, queue.device
        if memory.image is None:
            self._region = {}
            if (size := math.prod(memory.shape) * np.dtype(memory.dtype).itemsize) > device.max_mem_alloc_size:
                raise LimitError(f"a buffer of {size:,} bytes is past the device's {device.max_mem_alloc_size:,}")
            self.handle = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(size, 1))
            return
        if not device.image_support:
            raise LimitError("the device has no images")
        most = device.image2d_max_width, device.image2d_max_height, device.image_max_array_size
        if any(size > limit for size, limit in zip(memory.image, most, strict=True)):
            raise LimitError("an image of {}x{}x{} texels is past the device's {}x{}x{}".format(*memory.image, *most))
        description = cl.ImageDescriptor()
        description.image_type = cl.mem_object_type.IMAGE2D_ARRAY
        description.shape, description.array_size = memory.image[:2], memory.image[2]
        description.pitches, description.buffer = (0, 0), None
        description.num_mip_levels = description.num_samples = 0
        channel = cl.channel_type.HALF_FLOAT if memory.dtype == "float16" else cl.channel_type.FLOAT
        texel = cl.ImageFormat(cl.channel_order.RGBA, channel)
        self.handle = cl.Image(queue.context, cl.mem_flags.READ_WRITE, texel, desc=description)
        self._region = {"origin": (0, 0, 0), "region": memory.image}

    def copyfrom(self, array: np.ndarray) -> "_Tensor":
        if array.size:
            cl.enqueue_copy(self._queue, self.handle, np.ascontiguousarray(array, self.memory.dtype), **self._region)
        return self

    def numpy(self) -> np.ndarray:
        array = np.empty(math.prod(self.memory.shape), self.memory.dtype)
        if array.size:
            cl.enqueue_copy(self._queue, array, self.handle, **self._region)
        return array.reshape(self.memory.shape)

    def _create_view(self, shape: tuple[int, ...], dtype: str) -> "_Tensor":
        view = copy.copy(self)
        view.memory = Memory(shape, dtype, "global")
        return view


class _Code:
    """A function's kernels, built once for all sizes."""

    def __init__(
        self, queue: cl.CommandQueue, function: tvm.tirx.PrimFunc, target: tvm.target.Target, pipeline: str
    ) -> None:
        self._queue, self.function = queue, function
        self._source, self._lowered = lower_for_any_size(function, target, pipeline)
        if "cl_khr_fp16" in self._source and "cl_khr_fp16" not in queue.device.extensions:
            raise LimitError("the device has no float16 arithmetic (cl_khr_fp16)")
        self._sized: dict[Any, _Function] = {}
        if not takes_sizes(function):
            self.at({})  # so that a limit shows now

    def at(self, sizes: Mapping[str, int]) -> "_Function":
        if (key := tuple(sizes.items())) not in self._sized:
            self._sized = dict([*self._sized.items()][-MOST_SIZES:])
            self._sized[key] = _Function(self._queue, self._lowered(sizes), lambda: self._program)
        return self._sized[key]

    def __call__(self, arguments: Sequence[Any]) -> list[cl.Event]:
        """Take tensors and sizes, as TVM's function would."""
        sizes: dict[str, int] = {}
        for parameter, value in zip(self.function.params, arguments, strict=True):
            pairs = (
                [(parameter, value)]
                if isinstance(value, int)
                else zip(parameter.shape, value.memory.shape, strict=False)
            )
            sizes |= {each.name: size for each, size in pairs if isinstance(each, tvm.ir.Var)}
        return self.at(sizes)([each for each in arguments if not isinstance(each, int)])

    @functools.cached_property
    def _program(self) -> cl.Program:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            return cl.Program(self._queue.context, self._source).build()


class _Function:
    """A function's launches at one size, with the temporaries that they pass to each other."""

    def __init__(self, queue: cl.CommandQueue, lowered: Lowered, program: Callable[[], cl.Program]) -> None:
        self._queue, self.lowered = queue, lowered
        for launch in lowered.launches:
            self._check_limits(launch)
        self._kernels = [cl.Kernel(program(), launch.name) for launch in lowered.launches]
        for launch, kernel in zip(lowered.launches, self._kernels, strict=True):
            most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, queue.device)
            if math.prod(launch.threads) > most:
                raise LimitError(f"a work-group of {math.prod(launch.threads)} is past the {most} for this kernel")
        self._temporaries = [_Tensor(queue, memory) for memory in lowered.temporaries]

    def __call__(self, tensors: Sequence[_Tensor]) -> list[cl.Event]:
        handles = [tensor.handle for tensor in (*tensors, *self._temporaries)]
        return [
            kernel(
                self._queue,
                launch.items,
                launch.threads,
                *(handles[each] if type(each) is int else each for each in launch.arguments),
            )
            for launch, kernel in zip(self.lowered.launches, self._kernels, strict=True)
            if all(launch.items)
        ]

    def _check_limits(self, launch: Launch) -> None:
        device, group = self._queue.device, "x".join(map(str, launch.threads))
        too_long = any(size > most for size, most in zip(launch.threads, device.max_work_item_sizes, strict=False))
        if too_long or math.prod(launch.threads) > device.max_work_group_size:
            raise LimitError(f"a work-group of {group} is past the device's {device.max_work_group_size} work-items")
        if launch.shared_bytes > device.local_mem_size:
            raise LimitError(f"{launch.shared_bytes:,} bytes of local memory are past its {device.local_mem_size:,}")


def _milliseconds(events: Sequence[cl.Event]) -> float:
    if events:
        cl.wait_for_events(list(events))
    return sum(event.profile.end - event.profile.start for event in events) / 1e6


class OpenClDevice(Device):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._context = cl.Context([find_device(name)])  # with some drivers a queue does not keep it alive
        self._queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def build(self, module: tvm.IRModule, target: tvm.target.Target, pipeline: str) -> _Code:
        return _Code(self._queue, module["main"], target, pipeline)

    def tensor(self, array: np.ndarray, scope: str = "global") -> _Tensor:
        return _Tensor(self._queue, Memory(array.shape, array.dtype.name, scope)).copyfrom(array)

    def timed(self, loaded: _Code, name: str, arguments: Iterator[Sequence[Any]]) -> Timed:
        return lambda: _milliseconds(loaded(next(arguments)))

    def open(self, folder: Path) -> Runner:
        program = Program.load(folder)
        calls = Calls.model_validate_json(program.library.files[CALLS])
        if calls.unsupported:
            raise RunError(f"the program uses {calls.unsupported}, which needs TVM's OpenCL runtime: use an rpc_key")
        functions = {
            name: self.build({"main": tvm.ir.load_json(info.function)}, program.target, program.manifest.pipeline)
            for name, info in program.manifest.kernels.items()
        }
        stored = np.load(io.BytesIO(program.library.files[CONSTANTS]))
        weights = dict(zip(calls.inputs[len(program.manifest.inputs) :], program.weights, strict=True))
        constants, ranges = {int(key): stored[key] for key in stored} | weights, program.manifest.ranges

        @functools.lru_cache(maxsize=1)
        def network_for(*numbers: tuple[str, int]) -> _Network:
            sizes = dict(numbers)
            sized = {name: each.at(sizes | size_arguments(each.function, sizes)) for name, each in functions.items()}
            shapes = [[value_of(str(size), sizes) for size in shape] for shape in calls.shapes]
            return _Network(self._queue, calls.model_copy(update={"shapes": shapes}), sized, constants)

        last: list[_Network] = []

        def run(*inputs: np.ndarray) -> Arrays:
            arrays = program.checked(inputs)
            last[:] = [network_for(*(ranges.numbers(shapes_of(arrays)) if ranges else {}).items())]
            return program.outputs(last[0].run(arrays))

        return Runner(run, lambda _: lambda: sum(last[0].kernel_ms()), lambda: last[0].kernel_ms())


class _Network:
    """Calls a program's functions in order. A tensor that is wanted in two scopes is copied on the device."""

    def __init__(
        self, queue: cl.CommandQueue, calls: Calls, functions: dict[str, _Function], constants: dict[int, np.ndarray]
    ) -> None:
        self._queue, self._calls, self._constants = queue, calls, constants
        self._tensors: dict[int, list[_Tensor]] = {}
        self._steps = []
        for name, numbers in calls.calls:
            copies, arguments = [], []
            for number, memory in zip(numbers, functions[name].lowered.parameters, strict=True):
                forms = self._tensors.setdefault(number, [])
                if not (found := [form for form in forms if form.memory.image == memory.image]):
                    found = [_Tensor(queue, memory)]
                    forms += found
                    if number in constants:
                        found[0].copyfrom(constants[number])
                    elif len(forms) > 1 and number not in calls.inputs:
                        copies.append((forms[0], found[0]))
                arguments.append(found[0])
            self._steps.append((copies, functions[name], arguments))

    def run(self, inputs: Arrays) -> Arrays:
        given = dict(zip(self._calls.inputs, inputs, strict=False))
        for number, array in given.items():
            for form in self._tensors.get(number, []):
                form.copyfrom(array)
        self.kernel_ms()
        known, shapes = self._constants | given, self._calls.shapes
        arrays = [known[each] if each in known else self._tensors[each][0].numpy() for each in self._calls.outputs]
        return list(map(np.reshape, arrays, shapes)) if shapes else arrays  # type: ignore[arg-type]

    def kernel_ms(self) -> list[float]:
        events = [
            [event for pair in copies for event in self._copy(*pair)] + function(arguments)
            for copies, function, arguments in self._steps
        ]
        return [_milliseconds(each) for each in events]

    def _copy(self, source: _Tensor, destination: _Tensor) -> list[cl.Event]:
        if source.memory.image and destination.memory.image:
            between = _Tensor(self._queue, Memory(source.memory.shape, source.memory.dtype, "global"))
            return self._copy(source, between) + self._copy(between, destination)
        region = {"offset": 0, "origin": (0, 0, 0), "region": source.memory.image or destination.memory.image}
        return [cl.enqueue_copy(self._queue, destination.handle, source.handle, **region)]
