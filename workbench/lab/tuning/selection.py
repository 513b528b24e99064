"""Keeps a tuned schedule only if it beats the default in two new measurements."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from workbench.common.statistics import Samples, time_ratio, verdict
from workbench.compiler.plan import Plan
from workbench.compiler.records.database import Record, fastest
from workbench.compiler.spaces.tasks import Task
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.trials.timer import race_kernels
from workbench.lab.tuning.journal import RecordsByTask

if TYPE_CHECKING:  # it imports PyTorch, which tuning a single kernel should not wait for
    from workbench.lab.tuning.builder import Builder

FINALISTS, MIN_SELECTION_ROUNDS, SELECTION_SECONDS = 3, 9, 0.5
# Times the finalists in a new process. For each task it returns the default's samples and then each finalist's.
TimeFinalists = Callable[[RecordsByTask], Mapping[str, Sequence[Samples]]]


def confirmed_winners(records: RecordsByTask, time_finalists: TimeFinalists) -> dict[str, Record]:
    """Time the best records twice, since a best time is partly luck and a process's memory layout can favour one."""
    finalists = {name: best for name, found in records.items() if (best := fastest(found, FINALISTS))}
    for _ in range(2):
        times = time_finalists(finalists) if finalists else {}
        finalists = {name: winner for name, found in finalists.items() if (winner := _winner(found, *times[name]))}
    return {name: record for name, (record,) in finalists.items()}


def winners_alone(tasks: Mapping[str, Task], records: RecordsByTask, spec: DeviceSpec) -> dict[str, Record]:
    """Confirm the winners of kernels that belong to no model."""

    def time_alone(finalists: RecordsByTask) -> dict[str, list[list[float]]]:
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


def winners_in_model(builder: "Builder", plan: Plan, baseline: Path, records: RecordsByTask) -> dict[str, Record]:
    """Confirm the winners inside the model, where the caches hold other data than in a trial."""

    def time_in_model(finalists: RecordsByTask) -> dict[str, list[np.ndarray]]:
        ranks = itertools.zip_longest(*finalists.values())  # one program has every task's best, one its second...
        timelines = builder.profile(baseline, ((plan, filter(None, rank)) for rank in ranks), MIN_SELECTION_ROUNDS)
        return {name: [timeline.kernel_ms(name) for timeline in timelines] for name in finalists}

    return confirmed_winners(records, time_in_model)


def _winner(finalists: Sequence[Record], default: Samples, *rivals: Samples) -> list[Record]:
    ratios = {
        each: time_ratio(times, default)
        for each, times in zip(finalists, rivals, strict=False)
        if len(times) == len(default) > 0
    }
    faster = [each for each, ratio in ratios.items() if verdict(ratio, smallest=0) == "faster"]
    return sorted(faster, key=lambda each: ratios[each].median)[:1]
