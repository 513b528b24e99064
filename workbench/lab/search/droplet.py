"""TVM's Droplet search, a coordinate descent from the best schedule, with its measurements left to the tuner."""

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir.meta_schedule.post_optimization.droplet import Droplet

from workbench.compiler.records.database import FAILED_SECONDS, record_line, workload_line
from workbench.compiler.spaces.tasks import Task

MAX_TRIALS = 100  # for one kernel, as in TVM's `post_optimization`


def descend(
    task: Task, start: s_tir.Schedule, seconds_of: Callable[[s_tir.Schedule], float | None]
) -> Iterator[list[s_tir.Schedule]]:
    """Yield the neighbours to measure, round by round. `seconds_of` must know each round's times before the next."""
    record, workload = (
        json.loads(line) for line in (record_line(0, task, start, seconds_of(start)), workload_line(task))
    )
    with tempfile.TemporaryDirectory() as scratch:
        # Its target serves only its own builder, which knows no device but a CPU and CUDA, and is not used here.
        droplet = Droplet(record, workload, tvm.target.Target("llvm"), str(Path(scratch, "log")))
    droplet.speculation()
    left = MAX_TRIALS
    while droplet.has_next() and left:
        traces = [droplet.space.template(values, create=False)[0] for _, values in droplet.next[:left]]
        schedules, left = [_replayed(task, trace) for trace in traces], left - len(traces)
        yield list(filter(None, schedules))
        droplet.update([[(sch and seconds_of(sch)) or FAILED_SECONDS] for sch in schedules])


def _replayed(task: Task, trace: Any) -> s_tir.Schedule | None:
    sch = s_tir.Schedule(task.module, seed=1, error_render_level="none")
    try:
        s_tir.schedule.Trace.apply_json_to_schedule(trace, sch)
    except (RuntimeError, ValueError, TypeError):
        return None
    return sch
