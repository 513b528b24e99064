"""Searches the schedules of kernels that belong to no model."""

import contextlib
import hashlib
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from workbench.common.files import write_atomically
from workbench.compiler.records.database import Record, write_records
from workbench.compiler.records.file_names import ALL_TRIALS, WINNERS
from workbench.compiler.spaces.tasks import Task
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.search.strategies import Search
from workbench.lab.trials.fleet import kernel_timer
from workbench.lab.tuning.journal import TRIALS, Journal, Trial
from workbench.lab.tuning.selection import winners_alone
from workbench.lab.tuning.tuner import Budget, tune


def open_journal(folder: Path, tasks: Mapping[str, Task], conditions: str = "") -> Journal:
    """Trials of another schedule, or under other `conditions`, are set aside.

    A trial replays without the function that made it, so an edit of the schedule would otherwise keep the old one's.
    """
    traces = "".join(str(task.default().trace) for task in tasks.values())
    digest, path = hashlib.sha256((traces + conditions).encode()).hexdigest()[:12], folder / ALL_TRIALS / "schedule.txt"
    if path.exists() and path.read_text() != digest:
        (aside := folder / f"earlier_schedule_{uuid.uuid4().hex[:4]}").mkdir()
        for each in filter(Path.exists, (folder / name for name in (ALL_TRIALS, WINNERS, TRIALS))):
            each.rename(aside / each.name)
    journal = Journal(folder, tasks)
    write_atomically(path, digest)
    return journal


def search_kernels(
    tasks: Mapping[str, Task],
    searches: Sequence[Search],
    budget: Budget,
    spec: DeviceSpec,
    journal: Journal,
    seed: int,
    on_trial: Callable[[Trial], None],
) -> dict[str, Record]:
    """The schedules that then beat their task's default on fresh measurements. They are also written to `best/`."""
    with contextlib.closing(kernel_timer(spec)) as timer:
        for search in searches:
            tune(tasks, search, budget, timer, journal, seed, 0, on_trial)
    found = {name: list(budget.earlier.get(name, [])) for name in budget.priorities}
    for trial, record in journal.entries:
        found.get(trial.task, []).append(record)
    winners = winners_alone(tasks, found, spec)
    write_records(journal.folder / WINNERS, [(tasks[name], record) for name, record in winners.items()])
    return winners
