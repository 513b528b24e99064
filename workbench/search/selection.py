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

    def beating_the_default(finalists: Mapping[str, Sequence[Record]]) -> dict[str, Record]:
        ranks = range(max(map(len, finalists.values()), default=0))
        if not (teams := [{name: best[rank] for name, best in finalists.items() if best[rank:]} for rank in ranks]):
            return {}
        with tempfile.TemporaryDirectory() as scratch:
            schedules = ({name: record.schedule(tasks[name]) for name, record in team.items()} for team in teams)
            folders = [build(plan, each, example).export(Path(scratch, str(n))) for n, each in enumerate(schedules)]
            default, *rivals = record_timelines([untuned, *folders], rounds, plain=False, place=place)
        winners = {}
        for name, found in finalists.items():
            ratios = [time_ratio(rival.kernel_ms(name), default.kernel_ms(name)) for rival in rivals]
            if gains := [
                (ratio.median, record) for ratio, record in zip(ratios, found, strict=False) if ratio.high < 1
            ]:
                winners[name] = min(gains, key=lambda gain: gain[0])[1]
        return winners

    # Where buffers land in memory can favour a schedule for a whole process, so it must win again in another.
    first = beating_the_default({name: fastest(found, FINALISTS) for name, found in records.items()})
    return beating_the_default({name: [record] for name, record in first.items()})
