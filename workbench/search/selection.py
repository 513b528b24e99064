"""Keeps a tuned schedule only if it beats the default inside the model, on a fresh measurement."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from workbench.checking import Example
from workbench.compiler.build import build
from workbench.compiler.plan import Plan
from workbench.devices.places import Place
from workbench.devices.timelines import record_timelines
from workbench.search.records import Record, fastest
from workbench.search.tasks import Task
from workbench.statistics import time_ratio

FINALISTS = 3


def select(
    plan: Plan,
    tasks: Mapping[str, Task],
    records: Mapping[str, Sequence[Record]],
    untuned: Path,
    example: Example,
    rounds: int,
    place: Place | None = None,
) -> dict[str, Record]:
    """A search's best time is partly luck, and was taken with other data in the caches."""
    finalists = {name: fastest(found, FINALISTS) for name, found in records.items()}
    teams = [{name: best[rank] for name, best in finalists.items() if rank < len(best)} for rank in range(FINALISTS)]
    if not (teams := [team for team in teams if team]):
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        folders = [
            build(plan, {name: record.schedule(tasks[name]) for name, record in team.items()}, example).export(
                Path(scratch, str(rank))
            )
            for rank, team in enumerate(teams)
        ]
        default, *rivals = record_timelines([untuned, *folders], rounds, plain=False, place=place)
    winners = {}
    for name in finalists:
        entries = [
            (time_ratio(rival.kernel_ms(name), default.kernel_ms(name)), team[name])
            for team, rival in zip(teams, rivals, strict=True)
            if name in team
        ]
        if gains := [(ratio.median, record) for ratio, record in entries if ratio.high < 1]:
            winners[name] = min(gains, key=lambda gain: gain[0])[1]
    return winners
