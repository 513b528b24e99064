"""Tunes kernels that belong to no model."""

import contextlib
import hashlib
import uuid
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from workbench.common.files import write_atomically
from workbench.compiler.records.database import Record, write_records
from workbench.compiler.records.file_names import ALL_TRIALS, WINNERS
from workbench.compiler.spaces.tasks import Task
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.trials.races import race_kernels
from workbench.lab.trials.timer import kernel_timer
from workbench.lab.tuning.journal import TRIALS, Journal, RecordsByTask, by_task
from workbench.lab.tuning.loop import OnTrial, SearchSettings, run_searches
from workbench.lab.tuning.selection import MIN_SELECTION_ROUNDS, confirmed_winners
from workbench.lab.tuning.shares import Claim

SELECTION_SECONDS = 0.5  # fast kernels get more rounds, for up to this long


def tune_kernels(
    tasks: Mapping[str, Task],
    search: SearchSettings,
    spec: DeviceSpec,
    folder: Path,
    on_trial: OnTrial,
    only: Collection[str] | None = None,
    earlier: RecordsByTask | None = None,
    conditions: str = "",
) -> tuple[dict[str, Record], Journal]:
    """Search the tasks, or `only` some of them. Returns the schedules that beat their defaults, and all the trials.

    A stored trial replays without the function that made it. So if a schedule was edited, or the `conditions` have
    changed, the folder's earlier trials are moved to a subfolder and the search starts afresh.
    """
    traces = "".join(str(task.default().trace) for task in tasks.values())
    digest, path = hashlib.sha256((traces + conditions).encode()).hexdigest()[:12], folder / ALL_TRIALS / "schedule.txt"
    if path.exists() and path.read_text() != digest:
        aside = folder / f"earlier_schedule_{uuid.uuid4().hex[:4]}"
        aside.mkdir()
        for each in filter(Path.exists, (folder / name for name in (ALL_TRIALS, WINNERS, TRIALS))):
            each.rename(aside / each.name)
    journal, claims = Journal(folder, tasks), dict.fromkeys(tasks if only is None else only, Claim())
    write_atomically(path, digest)
    with contextlib.closing(kernel_timer(spec)) as timer:
        run_searches(journal, replace(search, shares="equal"), timer, claims, earlier, on_trial)

    def time_finalists(finalists: RecordsByTask) -> dict[str, list[list[float]]]:
        candidates = {
            f"{name} {rank}": (tasks[name].workload, sch.mod)
            for name, best in finalists.items()
            for rank, sch in enumerate([tasks[name].default(), *(each.schedule(tasks[name]) for each in best)])
        }
        rows = race_kernels(spec, candidates, MIN_SELECTION_ROUNDS, SELECTION_SECONDS)
        return {name: [rows[f"{name} {n}"].samples_ms for n in range(1 + len(finalists[name]))] for name in finalists}

    found = by_task(journal.entries, earlier)
    winners = confirmed_winners({name: found.get(name, []) for name in claims}, time_finalists)
    write_records(folder / WINNERS, [(tasks[name], record) for name, record in winners.items()])
    return winners, journal
