"""The texture study's convolution, NCHW4c by KCRS4k. Its schedule is in the notebook."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from workbench.common.errors import InputError
from workbench.common.operator_names import MAX_ELEMENTS, parse_operator
from workbench.common.precisions import PRECISIONS
from workbench.compiler.ir import nodes_of
from workbench.compiler.kernels.blocks import Stages
from workbench.compiler.kernels.gpu.opencl import Memory
from workbench.compiler.kernels.kernel import Kernel, ceil_div, choose, divisors
from workbench.compiler.kernels.texture.lowering import TEXTURE_PIPELINE
from workbench.compiler.kernels.texture.texels import LANES
from workbench.runtime.example import Example

MAX_TEXELS_PER_THREAD = 32  # beyond this sums spill from registers, and drivers take minutes to compile
CHOICES = {"auto_unroll_max_step": (0, 512, 1500), "unroll_explicit": (0, 1)}
# The most that the default puts in each part of a split but the first.
DEFAULT_SPLITS = {"tile_fc": (1, 4, 2), "tile_y": (1, 4, 1), "tile_x": (1, 8, 2), "tile_rcc": (2,)}
DEFAULT_CHOICES = {"auto_unroll_max_step": 512, "unroll_explicit": 0}


@dataclass(frozen=True)
class Layer:
    channels: int
    height: int
    width: int
    filters: int
    size: int
    stride: int = 1
    padding: int = 0
    depthwise: bool = False

    @classmethod
    def named(cls, name: str, shrink: int = 1) -> "Layer":
        channels = 128 // shrink
        if name in NAMED:
            side, size = NAMED[name]
            side = (side - size + 1) // shrink + size - 1
            return cls(channels, side, side, channels, size)
        if not name.startswith(("conv2d:", "depthwise:")):
            raise InputError(f"model: must be {' or '.join(NAMED)}, or a conv2d: or depthwise: operator, got {name!r}")
        kind, sizes = parse_operator(name)
        sizes[3:3] = sizes[:1] if kind == "depthwise" else []
        sizes += [1, sizes[4] // 2][len(sizes) - 5 :]
        layer = cls(*sizes[:7], depthwise=kind == "depthwise")  # type: ignore[misc,arg-type]
        if min(layer.shapes[2]) < 1:
            raise InputError(f"model: the window of {name} is larger than its padded image")
        if max(map(math.prod, layer.shapes)) > MAX_ELEMENTS:
            raise InputError(f"model: {name} needs a tensor of more than {MAX_ELEMENTS:,} elements")
        return layer

    def __str__(self) -> str:
        kind, filters = ("depthwise", []) if self.depthwise else ("conv2d", [self.filters])
        sizes = [self.channels, self.height, self.width, *filters, self.size, self.stride, self.padding]
        return f"{kind}:{'x'.join(map(str, sizes))}"

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of the data, the filters and the output. Channels are padded with zeros to whole texels."""
        chunks, filter_chunks = ceil_div(self.channels, LANES), ceil_div(self.filters, LANES)
        sides = [(side + 2 * self.padding - self.size) // self.stride + 1 for side in (self.height, self.width)]
        filters = (filter_chunks, 1 if self.depthwise else chunks * LANES, self.size, self.size, LANES)
        return (1, chunks, self.height, self.width, LANES), filters, (1, filter_chunks, *sides, LANES)


NAMED = {"vgg16_3x3": (112, 3), "mobilenetv1_1x1": (56, 1)}  # the image's side and the window's, at 128 channels


class Knobs:
    """The original study's knobs, as decisions that a search may change. `values` are as in an AutoTVM log."""

    def __init__(self, sch: s_tir.Schedule, values: Mapping[str, Any]) -> None:
        self._sch, self._values = sch, values

    def split(self, name: str, loop: Any, parts: int) -> tuple[list[Any], list[Any]]:
        """Splits a loop, and returns the new loops, outermost first, and their extents."""
        extent, inner = int(self._sch.get(loop).extent), list(self._values.get(name, [None]))[1:]
        if name not in self._values:
            for most in reversed(DEFAULT_SPLITS.get(name, (extent,) * (parts - 1))):
                inner.insert(0, max(divisors(extent // math.prod(inner), most)))
        if len(inner) != parts - 1 or min(inner) < 1 or extent % math.prod(inner):
            raise InputError(f"{name}: {self._values.get(name)} does not cut {extent} into {parts} parts")
        factors = self._sch.sample_perfect_tile(loop, parts, extent, [extent // math.prod(inner), *inner])
        return list(self._sch.split(loop, factors)), list(factors)

    def choose(self, name: str) -> Any:
        return choose(self._sch, CHOICES[name], self._values.get(name, DEFAULT_CHOICES[name]))


ScheduleFunction = Callable[[s_tir.Schedule, Knobs, bool], None]


@dataclass(frozen=True)
class TextureConv(Kernel):
    layer: Layer
    hierarchy: str
    dtype: str
    apply: ScheduleFunction = field(compare=False)
    seed: int = 0

    pipeline = TEXTURE_PIPELINE

    @property
    def family(self) -> str:
        return self.hierarchy

    @property
    def signature(self) -> str:
        return str(self.layer)

    @property
    def flops(self) -> int:
        depth = self.layer.size**2 * (1 if self.layer.depthwise else self.layer.channels)
        return 2 * self.layer.filters * math.prod(self.layer.shapes[2][2:4]) * depth

    @property
    def storage(self) -> str:
        return PRECISIONS[self.dtype].storage

    def workload(self) -> tirx.PrimFunc:
        layer, sums = self.layer, PRECISIONS[self.dtype].accumulator
        textures = ["global.texture", "global.texture-weight", "global.texture"]
        scopes = textures if "texture" in self.hierarchy else ["global"] * 3
        declared = zip(layer.shapes, ("data", "filters", "output"), scopes, strict=True)
        stages = Stages([tirx.decl_buffer(shape, self.storage, name, scope=scope) for shape, name, scope in declared])
        (data, filters, output), border = stages.buffers, layer.padding

        def with_border(chunk: Any, y: Any, x: Any, lane: Any) -> Any:
            pixel = data[0, chunk, y - border, x - border, lane]
            inside = tirx.all(y >= border, y < layer.height + border, x >= border, x < layer.width + border)
            return tirx.if_then_else(inside, pixel, tirx.const(0, self.storage)) if border else pixel

        def product(chunk: Any, y: Any, x: Any, lane: Any, source: Any, row: Any, column: Any, channel: Any) -> Any:
            at = y * layer.stride + row, x * layer.stride + column
            pixel = image[(chunk, *at, lane) if layer.depthwise else (source, *at, channel)]
            weight = weights[chunk, source * LANES + channel, row, column, lane]
            return pixel.astype(sums) * weight.astype(sums)

        def axes(*sizes: int) -> dict[str, int]:
            return dict(zip(("chunk", "y", "x", "lane"), sizes, strict=True))

        chunks, sides = layer.shapes[0][1], (layer.height + 2 * border, layer.width + 2 * border)
        image = stages.compute("image", axes(chunks, *sides, LANES), with_border, self.storage)
        filter_axes = dict(zip(("chunk", "channel", "row", "column", "lane"), layer.shapes[1], strict=True))
        weights = stages.compute("weights", filter_axes, lambda *at: filters[at], self.storage)
        depth = (1, 1) if layer.depthwise else (chunks, LANES)
        over = {"source": depth[0], "row": layer.size, "column": layer.size, "channel": depth[1]}
        total = stages.reduce("sums", result := axes(*layer.shapes[2][1:]), over, product, dtype=sums)
        stages.store("result", result, lambda *at: tirx.BufferStore(output, total[at].astype(self.storage), [0, *at]))
        # Two hierarchies share a computation, and their records must not be mixed.
        return stages.function().with_attr("hierarchy", self.hierarchy)

    def configured(self, values: Mapping[str, Any]) -> s_tir.Schedule:
        self.apply(sch := self.unscheduled(), Knobs(sch, values), "shared" in self.hierarchy)
        return sch

    def default(self, target: tvm.target.Target) -> s_tir.Schedule:
        return self.configured({})

    def postprocs(self, target: tvm.target.Target) -> list[Any]:
        return [FitsDevice(*(int(target.attrs[f"max_{name}_per_block"]) for name in ("threads", "shared_memory")))]

    def example(self) -> Example:
        layer, random = self.layer, np.random.default_rng(self.seed)
        data, filters = (random.uniform(-1, 1, shape).astype(self.storage) for shape in layer.shapes[:2])
        data[0, -1, ..., (layer.channels - 1) % LANES + 1 :] = filters[-1, ..., (layer.filters - 1) % LANES + 1 :] = 0
        border, step = (layer.padding, layer.padding), layer.stride
        padded = np.pad(data[0].astype("float64"), [(0, 0), border, border, (0, 0)])
        _, chunks, height, width, _ = layer.shapes[2]
        expected = np.zeros(layer.shapes[2])
        for row, column in np.ndindex(layer.size, layer.size):
            pixels = padded[:, row::step, column::step][:, :height, :width]
            weights = filters[:, :, row, column].astype("float64")
            if layer.depthwise:
                expected[0] += pixels * weights[:, None]
            else:
                by_texel = weights.reshape(chunks, -1, LANES, LANES)
                expected[0] += np.einsum("cyxi,kcio->kyxo", pixels, by_texel, optimize=True)
        return Example((data, filters), (expected,), PRECISIONS[self.dtype].tolerance)


@derived_object
class FitsDevice(ms.postproc.PyPostproc):
    def __init__(self, max_threads: int, max_shared_bytes: int) -> None:
        self._limits = max_threads, max_shared_bytes

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        return

    def apply(self, sch: s_tir.Schedule) -> bool:
        extents: dict[str, int] = {}
        for loop in map(sch.get, sch.get_loops(sch.get_sblock("result"))):
            kind = "vthread" if loop.thread_binding is None else loop.thread_binding.thread_tag.partition(".")[0]
            extents[kind] = extents.get(kind, 1) * int(loop.extent)
        if extents.get("threadIdx", 1) > self._limits[0] or extents["vthread"] > MAX_TEXELS_PER_THREAD * LANES:
            return False
        passes = s_tir.transform
        compact = [
            passes.LowerInitBlock(),
            passes.PlanAndUpdateBufferAllocationLocation(),
            passes.ConvertBlocksToOpaque(),
            passes.CompactBufferAllocation(),
        ]
        body = tvm.transform.Sequential(compact)(sch.mod)["main"].body
        buffers = [buffer for block in nodes_of(s_tir.SBlock, body) for buffer in block.alloc_buffers]
        return sum(Memory.of(buffer).bytes for buffer in buffers if buffer.scope() == "shared") <= self._limits[1]

    def clone(self) -> ms.Postproc:
        return FitsDevice(*self._limits)
