"""Random graphs on the GPU schedules, at random points of their search spaces: on OpenCL and on CUDA.

CUDA runs on this machine's GPU if it has one, and is otherwise emulated on the CPU.
"""

import argparse
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from tvm import s_tir

from benchmarks.cases import outcome_of, run_cases
from benchmarks.common import publish
from benchmarks.cuda_on_cpu import emulate
from benchmarks.graphs import RandomGraph
from benchmarks.on_opencl import on_opencl
from workbench.compiler.build import build
from workbench.compiler.plan import Plan
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings, plan_of
from workbench.frontend.models.sources import TorchSource
from workbench.runtime.runnable import reason_not_runnable

COUNT, ATTEMPTS = 100, 20
ROUTES = {
    "opencl": ("opencl", "float32"),
    "mali": ("mali-t860", "float32"),
    "cuda": ("1080ti", "float32"),
    "tensor_cores": ("nvidia/nvidia-h100", "float16_acc32"),
    "bfloat16": ("nvidia/nvidia-h100", "bfloat16"),
}


def random_schedules(plan: Plan, seed: int) -> dict[str, s_tir.Schedule]:
    """A valid point of each of the workbench's own search spaces."""
    draw, found = random.Random(seed), {}
    for name, task in extract_tasks(plan).items():
        if task.kernel.has_rule:
            space, context = DecisionSpace(task.design_spaces), task.context(None, seed=1)
            points = (tuple(draw.randrange(len(knob.options)) for knob in space.knobs) for _ in range(ATTEMPTS))
            found[name] = next(filter(None, (space.schedule(point, context) for point in points)))
    return found


def run_plan(plan: Plan, inputs: Sequence[np.ndarray], seed: int | None = None) -> Sequence[np.ndarray]:
    """With a seed, on random schedules."""
    schedules = None if seed is None else random_schedules(plan, seed)
    if plan.target.kind.name != "cuda":
        return on_opencl(build(plan, schedules), inputs)
    return emulate(plan, inputs, schedules) if reason_not_runnable(plan.target) else build(plan, schedules).run(*inputs)


class GpuGraphSuite:
    def run(self, case: str) -> dict[str, Any]:
        route, seed = case.split()
        (target, dtype), graph = ROUTES[route], RandomGraph(int(seed))
        if resolve_target(target).kind.name == "cuda" and not reason_not_runnable(resolve_target("cuda")):
            target = "cuda"
        source = TorchSource(graph, graph.inputs)
        example = source.example(dtype)

        def run() -> Sequence[np.ndarray]:
            plan = plan_of(source, Settings(resolve_target(target), dtype))
            return run_plan(plan, example.inputs, int(seed) if int(seed) % 2 else None)

        def compare(outputs: Sequence[np.ndarray]) -> None:
            example.check(outputs)

        return dict(zip(("outcome", "cause"), outcome_of(run, compare), strict=True))


def main(arguments: argparse.Namespace) -> None:
    count = arguments.draw or COUNT
    cases = [f"{route} {seed + count * number}" for seed in range(count) for number, route in enumerate(ROUTES)]
    cases = cases[:1] if arguments.tiny else cases
    rows = run_cases(GpuGraphSuite, cases, arguments.out / "gpu_graphs.jsonl", arguments.resume)
    print(*(f"{row.case}: {row.outcome}: {row.cause}" for row in rows.itertuples() if row.outcome != "right"), sep="\n")
    publish(arguments, "gpu_graphs", pd.crosstab(rows.case.str.split().str[0], rows.outcome).reset_index())
