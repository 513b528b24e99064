"""Keeps a tuned schedule only if it beats the default on a fresh measurement, twice."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from workbench.common.statistics import Samples, time_ratio, verdict
from workbench.compiler.build import build
from workbench.compiler.plan import Plan
from workbench.compiler.records.database import Record, fastest
from workbench.compiler.spaces.tasks import Task
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.timelines import record_timelines
from workbench.lab.trials.timer import race_kernels
from workbench.runtime.example import Example

FINALISTS, MIN_SELECTION_ROUNDS, SELECTION_SECONDS = 3, 9, 0.5
Finalists = Mapping[str, Sequence[Record]]  # by task
# Times them in turns in a new process. For each task: the default's samples, then each finalist's; none if it failed.
TimeFinalists = Callable[[Finalists], Mapping[str, Sequence[Samples]]]


def confirmed_winners(records: Finalists, time_finalists: TimeFinalists) -> dict[str, Record]:
    """A search's best time is partly luck, and where buffers land can favour a schedule for a whole process."""
    finalists = {name: best for name, found in records.items() if (best := fastest(found, FINALISTS))}
    for _ in range(2):
        times = time_finalists(finalists) if finalists else {}
        finalists = {name: winner for name, found in finalists.items() if (winner := _winner(found, *times[name]))}
    return {name: record for name, (record,) in finalists.items()}


def winners_alone(tasks: Mapping[str, Task], records: Finalists, spec: DeviceSpec) -> dict[str, Record]:
    """The winners of kernels that belong to no model."""

    def time_alone(finalists: Finalists) -> dict[str, list[list[float]]]:
        groups = {
            name: {f"{name} {number}": each for number, each in enumerate([None, *best])}
            for name, best in finalists.items()
        }
        candidates = {
            label: (tasks[name].workload, (each.schedule(tasks[name]) if each else tasks[name].default()).mod)
            for name, group in groups.items()
            for label, each in group.items()
        }
        rows = race_kernels(spec, candidates, MIN_SELECTION_ROUNDS, SELECTION_SECONDS)
        return {name: [rows[label].samples_ms for label in group] for name, group in groups.items()}

    return confirmed_winners(records, time_alone)


def _winner(finalists: Sequence[Record], default: Samples, *rivals: Samples) -> list[Record]:
    ratios = {
        each: time_ratio(times, default)
        for each, times in zip(finalists, rivals, strict=False)
        if len(times) == len(default) > 0
    }
    faster = [each for each, ratio in ratios.items() if verdict(ratio, smallest=0) == "faster"]
    return sorted(faster, key=lambda each: ratios[each].median)[:1]


def select(
    plan: Plan,
    tasks: Mapping[str, Task],
    records: Finalists,
    untuned: Path,
    example: Example,
    rounds: int,
    spec: DeviceSpec | None = None,
) -> dict[str, Record]:
    """The winners inside the model, where the caches hold other data than in a trial."""

    def time_in_model(finalists: Finalists) -> dict[str, list[np.ndarray]]:
        with tempfile.TemporaryDirectory() as scratch:
            folders = [untuned]
            for rank in range(max(map(len, finalists.values()))):
                schedules = {name: best[rank].schedule(tasks[name]) for name, best in finalists.items() if best[rank:]}
                folders.append(build(plan, schedules, example).export(Path(scratch, str(rank))))
            timelines = record_timelines(folders, max(rounds, MIN_SELECTION_ROUNDS), plain=False, spec=spec)
        return {name: [timeline.kernel_ms(name) for timeline in timelines] for name in finalists}

    return confirmed_winners(records, time_in_model)
