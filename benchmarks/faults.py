"""Plants one fault in each kernel, asks `explain` for it, and times the schedule that its advice leads to."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pandas as pd
import torch
from tvm import te

import workbench
from benchmarks.common import publish
from workbench.compiler.targets.cpu import Cpu
from workbench.compiler.targets.resolving import resolve_target

Definition = tuple[list[Any], Callable[..., Any]]  # its tensors and its reference
Schedule = Callable[[Any], Any]


class Fault(NamedTuple):
    name: str
    bound: str  # that `explain` should name
    words: str  # that its advice should hold
    definition: Definition
    planted: Schedule
    advised: Schedule


def matmul(rows: int, columns: int, depth: int) -> Definition:
    a, b = te.placeholder((rows, depth), name="a"), te.placeholder((depth, columns), name="b")
    k = te.reduce_axis((0, depth), "k")
    return [a, b, te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="out")], torch.matmul


def polynomial(size: int) -> Definition:
    def horner(x: Any) -> Any:
        return functools.reduce(lambda total, n: total * x + 1 / n, range(2, 10), 0.125)

    x = te.placeholder((size,), name="x")
    return [x, te.compute((size,), lambda i: horner(x[i]), name="out")], horner


def column_sums(rows: int, columns: int) -> Definition:
    x, k = te.placeholder((rows, columns), name="x"), te.reduce_axis((0, rows), "k")
    return [x, te.compute((columns,), lambda j: te.sum(x[k, j], k), name="out")], lambda x: x.sum(0)


def row_sums(rows: int, columns: int) -> Definition:
    x, k = te.placeholder((rows, columns), name="x"), te.reduce_axis((0, columns), "k")
    return [x, te.compute((rows,), lambda i: te.sum(x[i, k] * x[i, k], k), name="out")], lambda x: (x * x).sum(1)


def scaled(rows: int, columns: int) -> Definition:
    x = te.placeholder((rows, columns), name="x")
    return [x, te.compute((rows, columns), lambda i, j: x[i, j] * 3, name="out")], lambda x: x * 3


def two_stages(size: int) -> Definition:
    x = te.placeholder((size,), name="x")
    first = te.compute((size,), lambda i: x[i] * 3, name="first")
    return [x, te.compute((size,), lambda i: first[i] + x[i], name="out")], lambda x: x * 3 + x


def in_vectors(sch: Any, lanes: int, block: str = "out") -> None:
    sch.vectorize(sch.split(sch.get_loops(block)[-1], [None, lanes])[1])


def tiled(sch: Any, rows: int, vectors: int, lanes: int, panels_first: bool = True) -> None:
    i, j, k = sch.get_loops("out")
    (tile, i), (panel, j, lane) = sch.split(i, [None, rows]), sch.split(j, [None, vectors, lanes])
    sch.reorder(*(outer := (panel, tile) if panels_first else (tile, panel)), k, i, j, lane)
    sch.reverse_compute_at(result := sch.cache_write("out", 0, "local"), outer[1], preserve_unit_loops=True)
    row, column = sch.get_loops(result)[-2:]
    for *unrolled, vector in ((i, j, lane), (row, *sch.split(column, [None, lanes]))):
        for loop in unrolled:
            sch.unroll(loop)
        sch.vectorize(vector)
    sch.decompose_reduction("out", k)


def along_rows(sch: Any, lanes: int, block: int = 0) -> None:
    """Puts the sum's loop outside the last axis, or outside a block of it."""
    *_, j, k = sch.get_loops("out")
    *_, j, lane = sch.split(j, [None, block // lanes, lanes] if block else [None, lanes])
    sch.reorder(k, j, lane)
    sch.vectorize(lane)
    sch.decompose_reduction("out", k)


def partial_sums(sch: Any, ways: int, lanes: int) -> None:
    _, k = sch.get_loops("out")
    sums = sch.rfactor(sch.split(k, [None, ways * lanes])[1], 1)
    sch.compute_at(sums, sch.get_loops("out")[0])
    sch.set_scope(sums, 0, "local")
    _, part, step = sch.get_loops(sums)
    way, lane = sch.split(part, [ways, lanes])
    sch.reorder(step, way, lane)
    sch.unroll(way)
    sch.vectorize(lane)
    sch.decompose_reduction(sums, step)


def by_columns(sch: Any, lanes: int) -> None:
    i, j = sch.get_loops("out")
    j, lane = sch.split(j, [None, lanes])
    sch.reorder(j, i, lane)
    sch.vectorize(lane)


def across_rows(sch: Any, lanes: int) -> None:
    i, k = sch.get_loops("out")
    i, lane = sch.split(i, [None, lanes])
    sch.reorder(k, lane)
    sch.vectorize(lane)
    sch.decompose_reduction("out", k)


def faults(cpu: Cpu) -> Iterator[Fault]:
    lanes, width = cpu.lanes, cpu.registers // 8

    def tile(rows: int = 6, vectors: int = width, size: int = lanes, **order: bool) -> Schedule:
        return functools.partial(tiled, rows=rows, vectors=vectors, lanes=size, **order)

    def of(schedule: Callable[..., None], *sizes: int) -> Schedule:
        return lambda sch: schedule(sch, *sizes)

    def apart(sch: Any) -> None:
        for block in ("first", "out"):
            in_vectors(sch, lanes, block)

    def fused(sch: Any) -> None:
        sch.compute_inline("first")
        in_vectors(sch, lanes)

    small, sums = matmul(384, 64, 128), row_sums(16, 4096)
    yield Fault("no vectors in a sum", "scalar", "rfactor", sums, lambda _: None, of(partial_sums, 8, lanes))
    yield Fault("no vectors in a product", "scalar", "vectorise", small, tile(4, 1, 1), tile(4, 1))
    yield Fault("short vectors", "scalar", "ectorise", polynomial(2**16), of(in_vectors, 2), of(in_vectors, lanes))
    yield Fault("one accumulator in a product", "latency", "sums", matmul(384, 16, 512), tile(1, 1), tile(8, 1))
    one_sum, many_sums = of(partial_sums, 1, lanes), of(partial_sums, 8, lanes)
    yield Fault("one accumulator in a sum", "latency", "sums", row_sums(8, 16384), one_sum, many_sums)
    yield Fault("a tile too tall for the registers", "spills", "smaller tile", small, tile(16), tile())
    wide = matmul(384, 16 * lanes, 32)
    yield Fault("a tile too wide for the registers", "spills", "smaller tile", wide, tile(6, 16), tile())
    yield Fault("no register tile", "loads", "registers", matmul(384, 1024, 8), of(along_rows, lanes), tile())
    lanes_apart = row_sums(64, 1000), of(across_rows, lanes), of(partial_sums, 1, 8)
    yield Fault("vectors across the rows", "loads", "contiguous", *lanes_apart)
    strided = column_sums(2048, 4096), of(along_rows, lanes, lanes), of(along_rows, lanes)
    yield Fault("a strided read", "memory", "stride", *strided)
    yield Fault("a strided copy", "memory", "stride", scaled(1024, 1024), of(by_columns, lanes), of(in_vectors, lanes))
    large = matmul(64, 4096, 512), of(along_rows, lanes), tile(8, 2)
    yield Fault("a tile too large for the cache", "memory", "Tile", *large)
    yield Fault("a stage that goes through memory", "memory", "fuse", two_stages(2**21), apart, fused)


def main(arguments: argparse.Namespace) -> None:
    rows = []
    for fault in list(faults(Cpu.of(resolve_target())))[: 1 if arguments.tiny else None]:
        tensors, reference = fault.definition
        planted, advised = (workbench.kernel(tensors, each, reference, threads=1) for each in fault[-2:])
        why, ratio = planted.explain(), workbench.race({"planted": planted, "advised": advised}).iloc[1]
        print(f"{fault.name}: {why}\n", flush=True)
        is_named = why.bound == fault.bound and fault.words in why.advice
        rows.append({"fault": fault.name, "bound": why.bound, "named": is_named, "then": advised.explain().bound})
        rows[-1] |= {"time_ratio": ratio.ratio, "verdict": ratio.verdict}
    publish(arguments, "faults", pd.DataFrame(rows))
