"""One schedule for network kernels whose output is in texels of four channels: NCHW4c.

dlight's Adreno rules miscompile pooling, pad in a kernel of their own, and have nothing to tune.
"""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from workbench.compiler.kernels.gpu.dlight import DlightKernel
from workbench.compiler.kernels.kernel import as_register_tile, choose, compute_in, divisors
from workbench.compiler.kernels.texture.lowering import TEXTURE_PIPELINE

LANES = 4  # values in a texel
CONVOLUTION = "texel_convolution"  # the name of its block, whose taps are channel, row and column


@dataclass(frozen=True)
class AdrenoKernel(DlightKernel):
    pipeline = TEXTURE_PIPELINE
    stock_space = False  # TVM's rules know nothing of textures

    def rules(self) -> list[Any]:
        return [dlight.adreno.LayoutTransform(), *self._general_rules()]

    def default(self, target: tvm.target.Target) -> s_tir.Schedule:
        with contextlib.suppress(s_tir.ScheduleError):
            if schedule_texels(sch := self.unscheduled()):
                return sch
        return super().default(target)


def schedule_texels(sch: s_tir.Schedule) -> bool:
    """Schedules a kernel that writes texels. Returns False if it has another form; discard `sch` then."""
    *stages, result = sch.get_child_blocks(sch.get_sblock("root"))
    sums = [block for block in (*stages, result) if sch.get(block).init is not None]
    if len(sums) > 1 or any(_shape(sch, block)[4:] != [LANES] for block in (*sums, result)):
        return False
    is_convolution = bool(sums) and sch.get(sums[0]).name_hint == CONVOLUTION
    pixels = sch.cache_read(sums[0], 0, "local") if is_convolution else None
    for block in stages:
        if sch.get(block).init is None:
            sch.compute_inline(block)
    if sums and sch.get(result).init is not None:
        result = sch.cache_write(result, 0, "local")
    elif sums:
        sch.set_scope(sums[0], 0, "local")
    items, group_size = _tiled(sch, result, is_convolution)
    first_tap = _sum_in_registers(sch, sums[0], items[-1], pixels) if sums else None
    # Only now: under a fused loop, TVM cannot always tell that the sums' indices are affine.
    group, item = sch.split(sch.fuse(*items), [None, group_size])
    sch.bind(group, "blockIdx.x")
    sch.bind(item, "threadIdx.x")
    if sums:
        sch.decompose_reduction(sums[0], first_tap)
    return True


def _shape(sch: s_tir.Schedule, block: Any) -> list[int]:
    return [int(axis.dom.extent) for axis in sch.get(block).iter_vars if axis.iter_type == tirx.IterVar.DataPar]


def _tiled(sch: s_tir.Schedule, result: Any, tiled: bool) -> tuple[list[Any], Any]:
    """Returns the loops over work-items and the size of a group. In a convolution, each item computes a tile."""
    sizes, (image, chunk, row, column, lane) = _shape(sch, result), sch.get_loops(result)
    tile = [max(divisors(sizes[axis], most)) if tiled else 1 for axis, most in ((1, 2), (3, 4))]
    (chunk, own_chunks), (column, own_columns) = (
        sch.split(loop, [None, choose(sch, divisors(size, 8 if tiled else 1), default)])
        for loop, size, default in zip((chunk, column), (sizes[1], sizes[3]), tile, strict=True)
    )
    sch.reorder(image, chunk, row, column, own_chunks, own_columns)
    items = math.prod(sizes[:4]) // math.prod(tile)
    # A whole number of groups needs no test at the edge.
    default = max(divisors(items, 64)) if max(divisors(items, 64)) >= 16 else min(items, 32)
    as_register_tile(sch, [own_chunks, own_columns, lane])
    return [image, chunk, row, column], choose(sch, (16, 32, 64, 128, 256), default)


def _sum_in_registers(sch: s_tir.Schedule, sums: Any, item: Any, pixels: Any) -> Any:
    """Returns the outermost loop over the taps."""
    loops = compute_in(sch, sums, item)
    (*tile, lane), taps, within = loops[:5], loops[5:], []
    if pixels and int(sch.get(taps[0]).extent) % LANES == 0:  # a texel is read once for its four channels
        taps[0], *within = sch.split(taps[0], [None, LANES])
    sch.reorder(*taps, *tile, *within, lane)
    if pixels:
        *texels, texel_lane = compute_in(sch, pixels, taps[-1])
        sch.vectorize(texel_lane)
        tile += texels
    sch.vectorize(lane)
    for loop in (*tile, *within):
        sch.unroll(loop)
    return taps[0]
