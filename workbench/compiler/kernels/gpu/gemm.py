"""Dense layers, batched matrix products and convolution as an implicit GEMM: one kernel, addressed differently."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx

from workbench.common.precisions import BFLOAT16, Precision
from workbench.compiler.kernels.access import Index, extent
from workbench.compiler.kernels.blocks import Stages
from workbench.compiler.kernels.expressions import Store, cast
from workbench.compiler.kernels.forms import ProductForm
from workbench.compiler.kernels.gpu import tensor_cores
from workbench.compiler.kernels.gpu.kernel import LANES, GpuKernel, powers_of_two, thread_each
from workbench.compiler.kernels.gpu.product import FRAGMENT, Matrix, Product
from workbench.compiler.kernels.kernel import Sketch, as_register_tile, choose, compute_in
from workbench.compiler.symbolic import most
from workbench.compiler.targets.gpu import Gpu

WARP, VECTOR_BYTES = 32, 16
FEW_ROWS = 4  # up to here, no weight is read twice, so staging it gains nothing


@dataclass(frozen=True)
class Gemm(ProductForm, GpuKernel):
    """result[batch, row, column] = sum over depth of data[batch, row, depth] * weights[batch, depth, column].

    With several `parts`, each share of the depth has its own blocks, and a second launch adds them up.
    """

    kind: str
    data: Matrix  # operand 0
    weights: Matrix  # operand 1
    store: Store
    precision: Precision
    parts: int = 1

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return extent(self.data.batch), self.data.shape[0], self.weights.shape[1], self.data.shape[1]

    @property
    def product(self) -> Product:
        return Product(*self.sizes, is_half=self.precision.is_half or self.precision.factors == BFLOAT16)

    @property
    def factors(self) -> str:
        """The type that its tiles are staged in. Bfloat16 is only for tensor cores."""
        return (
            BFLOAT16
            if self.precision.factors == BFLOAT16 and min(self.product.largest) >= FRAGMENT
            else self.precision.storage
        )

    @property
    def family(self) -> str:
        return ("bf16_" if self.factors == BFLOAT16 else "") + self.kind

    def workload(self) -> tirx.PrimFunc:
        stages, sizes = Stages(self.operands), self.product
        storage, dtype = self.factors, self.precision.accumulator
        rows, columns, depth = sizes.padded

        def staged(name: str, matrix: Matrix, number: int, axes: dict[str, int]) -> Any:
            axes = {"batch": sizes.batch} | axes
            return stages.compute(name, axes, lambda *at: matrix.element(stages.buffers[number], storage, *at), storage)

        def term(part: Index, batch: Index, row: Index, column: Index, step: Index) -> Any:
            step += part * (depth // self.parts)
            return cast(data[batch, row, step], dtype) * cast(weights[batch, step, column], dtype)

        def finish(part: Index, batch: Index, row: Index, column: Index) -> Any:
            at, extents = [batch, row, column], [sizes.batch, sizes.rows, sizes.columns]
            if self.kind == "conv":  # its batch is the group, and a pixel's groups lie side by side
                at[:2], extents[:2] = (row, batch), (sizes.rows, sizes.batch)
            return self.store.statement(stages.buffers, at, extents, cast(sums[part, batch, row, column], "float32"))

        data = staged("data", self.data, 0, {"row": rows, "step": depth})
        weights = staged("weights", self.weights, 1, {"step": depth, "column": columns})
        axes = {"part": self.parts, "batch": sizes.batch, "row": sizes.rows, "column": sizes.columns}
        padded, whole = axes | {"row": rows, "column": columns}, axes | {"part": 1}
        sums = stages.reduce("sums", padded, {"step": depth // self.parts}, term, dtype=dtype)
        if self.parts > 1:
            partial = stages.compute("partial", axes, lambda *at: cast(sums[at], "float32"))
            sums = stages.reduce("total", whole, {"each": self.parts}, lambda *at: partial[at[4], *at[1:4]])
        stages.store("result", whole, finish)
        return stages.function()

    def sketches(self, gpu: Gpu) -> Sequence[Sketch]:
        if not gpu.shared_bytes or most(self.product.rows) <= FEW_ROWS:
            return [self._in_registers]
        return [self._on_tensor_cores] if self.product.fits_tensor_cores(gpu) else [self._staged]

    @property
    def _operands(self) -> dict[str, tuple[int, Matrix]]:
        return {"data": (0, self.data), "weights": (1, self.weights)}

    def _in_registers(self, sch: s_tir.Schedule, gpu: Gpu) -> None:
        """Each thread reads its own operands, through the cache."""
        rows, columns, _ = self.product.largest
        height, across = min(rows, 4), min(columns // LANES, 32 if rows <= FEW_ROWS else 8)
        *_, step = self._thread_tiles(sch, gpu, (min(rows // height, 8), height), across, LANES)
        for name, (_, matrix) in self._operands.items():
            *_, row, column = compute_in(sch, sch.get_sblock(name), step, "local")
            sch.unroll(row)
            as_register_tile(sch, sch.split(column, [None, matrix.lanes(LANES)]))
        sch.decompose_reduction(sch.get_sblock("sums"), sch.get_loops(sch.get_sblock("sums"))[4])

    def _staged(self, sch: s_tir.Schedule, gpu: Gpu) -> None:
        """A block stages its tiles in shared memory, and each thread takes its own from there."""
        rows, columns = self.product.best_tile(self.parts, gpu)
        height, depth = min(rows, 8 if rows >= 64 else 4), min(self.product.largest[2], 16 if rows >= 64 else 32)
        threads, stage, step = self._thread_tiles(sch, gpu, (rows // height, height), columns // LANES, depth)
        sums = sch.get_sblock("sums")
        for name in self._operands:
            own = sch.cache_read(sums, self._read_index(sch, name), "local")
            *_, row, column = compute_in(sch, own, step)
            as_register_tile(sch, [row, column])
            self._fetch(sch, name, stage, threads, gpu)
        sch.decompose_reduction(sums, stage)

    def _thread_tiles(
        self, sch: s_tir.Schedule, gpu: Gpu, down: tuple[int, int], across: int, depth: int
    ) -> tuple[dict[str, Any], Any, Any]:
        """By default a block has `down` threads by their rows, and `across` threads with a vector each.

        Returns its threads, the loop over stages of the depth, and that over a stage's steps of one vector.
        """
        rows, columns, deepest = self.product.largest
        tallest, widest = max(min(8, rows // 4), down[1]), 2 if columns > 64 and rows > FEW_ROWS else 1
        height, vectors = choose(sch, powers_of_two(1, tallest), down[1]), choose(sch, range(1, widest + 1), 1)
        most_down, most_across = rows // tallest, columns // LANES // widest
        threads = {
            "threadIdx.y": choose(sch, powers_of_two(2, most_down), min(down[0], most_down)),
            "threadIdx.x": choose(sch, powers_of_two(4, most_across), min(across, most_across)),
        }
        part, batch, row, column = sch.get_loops(self._written(sch, gpu))
        row_block, y, row = sch.split(row, [None, threads["threadIdx.y"], height])
        column_block, vector, x, lane = sch.split(column, [None, vectors, threads["threadIdx.x"], LANES])
        sch.reorder(row_block, column_block, vector, y, x, row, lane)
        sch.bind(sch.fuse(part, batch, row_block, column_block), "blockIdx.x")
        for loop, axis in ((vector, "vthread.x"), (y, "threadIdx.y"), (x, "threadIdx.x")):
            sch.bind(loop, axis)
        sch.unroll(row)
        as_register_tile(sch, sch.split(lane, [None, self._written_lanes]))

        *units, row, lane, step = compute_in(sch, sch.get_sblock("sums"), x, "local")
        steps = choose(sch, powers_of_two(1, deepest // LANES), depth // LANES)
        stage, step, within = sch.split(step, [None, steps, LANES])
        sch.reorder(stage, step, within, *units, row, lane)
        as_register_tile(sch, [step, within, row, lane])
        return threads, stage, step

    def _on_tensor_cores(self, sch: s_tir.Schedule, gpu: Gpu) -> None:
        """Each warp multiplies fragments. The sums pass through shared memory, where threads can address them."""
        sides, largest = self.product.best_tile(self.parts, gpu), self.product.largest
        warps, fragments = [], []
        for side, widest in zip(sides, largest, strict=False):
            warps.append(choose(sch, powers_of_two(1, min(widest // FRAGMENT, 2)), min(side // FRAGMENT, 2)))
            most_each, default = (max(size // FRAGMENT // 2, 1) for size in (widest, side))
            fragments.append(choose(sch, powers_of_two(1, most_each), default))
        threads = {"threadIdx.z": warps[0], "threadIdx.y": warps[1], "threadIdx.x": WARP}
        part, batch, row, column = sch.get_loops(self._written(sch, gpu))
        row_block, *row = sch.split(row, [None, warps[0], fragments[0], FRAGMENT])
        column_block, *column = sch.split(column, [None, warps[1], fragments[1], FRAGMENT])
        sch.reorder(column_block, *row)
        sch.bind(block := sch.fuse(part, batch, row_block, column_block), "blockIdx.x")
        self._share(sch, sch.fuse(*row), sch.fuse(*column), self._written_lanes, threads)

        sums, dtype = sch.get_sblock("sums"), self.precision.accumulator
        unload = sch.cache_write(sums, 0, tensor_cores.SUMS)
        *_, row, column = compute_in(sch, unload, block, tensor_cores.STAGED_SUMS)
        z, down, row = sch.split(row, [warps[0], fragments[0], FRAGMENT])
        y, across, column = sch.split(column, [warps[1], fragments[1], FRAGMENT])
        sch.reorder(z, y, down, across, row, column)
        sch.bind(z, "threadIdx.z")
        sch.bind(y, "threadIdx.y")
        sch.unroll(sch.fuse(down, across))
        unloaded = row

        *units, row, column, step = compute_in(sch, sums, y)
        steps = choose(sch, powers_of_two(1, largest[2] // FRAGMENT), largest[2] // FRAGMENT)
        stage, step, within = sch.split(step, [None, steps, FRAGMENT])
        sch.reorder(stage, step, *units, row, column, within)
        tensorised = [(self._fragments(sch, row, column), tensor_cores.intrinsic("multiply", dtype, self.factors))]
        sch.unroll(step)
        for name, scope in zip(self._operands, (tensor_cores.DATA, tensor_cores.WEIGHTS), strict=True):
            *_, row, column = compute_in(sch, sch.cache_read(sums, self._read_index(sch, name), scope), step)
            tensorised.append((self._fragments(sch, row, column), tensor_cores.intrinsic("load", scope, self.factors)))
            self._fetch(sch, name, stage, threads, gpu)
        start = sch.get_loops(sch.decompose_reduction(sums, stage))[-2]
        unload = sch.blockize(unloaded)
        tensorised += [(start, tensor_cores.intrinsic("fill", dtype)), (unload, tensor_cores.intrinsic("store", dtype))]
        for part, intrinsic in tensorised:
            sch.tensorize(part, intrinsic)
        sch.storage_align(unload, 0, 2, 16, 8)

    @staticmethod
    def _fragments(sch: s_tir.Schedule, row: Any, column: Any) -> Any:
        """Unrolls a tile's fragments, and returns the outer loop of one."""
        (down, row), (across, column) = (sch.split(loop, [None, FRAGMENT]) for loop in (row, column))
        sch.reorder(down, across, row, column)
        sch.unroll(down)
        sch.unroll(across)
        return row

    @staticmethod
    def _read_index(sch: s_tir.Schedule, name: str) -> int:
        return [each.source.name for each in sch.get(sch.get_sblock("sums")).reads].index(name)

    def _fetch(self, sch: s_tir.Schedule, name: str, stage: Any, threads: Mapping[str, Any], gpu: Gpu) -> None:
        """The block's threads copy an operand's tile into shared memory, neighbours reading neighbours."""
        block, (number, matrix) = sch.get_sblock(name), self._operands[name]
        *_, row, column = compute_in(sch, block, stage, "shared")
        stored, read = (tvm.DataType(each).itemsize for each in (self.factors, self.operands[number].dtype))
        # A vector more in each row puts the rows of a tile in different banks.
        sch.storage_align(block, 0, 1, 2 * VECTOR_BYTES // stored, VECTOR_BYTES // stored)
        if matrix.is_transposed:
            sch.reorder(column, row)
            row, column = column, row
        widest = gpu.max_lanes if self.product.fits_tensor_cores(gpu) and read == stored else LANES
        self._share(sch, row, column, matrix.lanes(widest), threads)

    @staticmethod
    def _share(sch: s_tir.Schedule, row: Any, column: Any, lanes: int, threads: Mapping[str, Any]) -> None:
        vector, lane = sch.split(column, [None, lanes])
        turn, *loops = sch.split(sch.fuse(row, vector), [None, *threads.values()])
        for loop, axis in zip(loops, threads, strict=True):
            sch.bind(loop, axis)
        as_register_tile(sch, [turn, lane])

    def _written(self, sch: s_tir.Schedule, gpu: Gpu) -> Any:
        """Returns the stage that the tiles' sums go to. If that is not the result, it schedules the second launch."""
        result, sizes = sch.get_sblock("result"), self.product
        if self.parts == 1:
            return result
        *outer, column = sch.get_loops(result)
        lanes = self.lanes(self.store, sizes.columns)
        vector, lane = sch.split(column, [None, lanes])
        sch.vectorize(lane)
        *tile, each = compute_in(sch, total := sch.get_sblock("total"), vector, "local")
        sch.reorder(each, *tile)
        sch.vectorize(tile[-1])
        thread_each(sch, [*outer, vector], self.result_size // lanes, gpu)
        sch.decompose_reduction(total, each)
        return sch.get_sblock("partial")

    @property
    def _written_lanes(self) -> int:
        columns = self.product.columns
        return self.lanes(self.store, columns) if self.parts == 1 else 1 if columns % LANES else LANES
