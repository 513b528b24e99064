"""Compiles one model with other algorithms or schedules, and profiles those programs against each other."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from workbench.common.host import core_count
from workbench.common.statistics import Samples
from workbench.compiler.plan import Plan
from workbench.compiler.records.database import Record
from workbench.compiler.records.record_files import RecordSet
from workbench.frontend.compiling import Settings, compile, plan_of
from workbench.frontend.models.sources import Source
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.timelines import Timeline, summed_timelines
from workbench.lab.tuning import selection
from workbench.lab.tuning.journal import RecordsByTask
from workbench.runtime.checking import Arrays
from workbench.runtime.program import Program

MAX_BUILDS_AT_ONCE = 4  # each holds a copy of the weights
Candidate = tuple[Plan, Iterable[Record]]


@dataclass(frozen=True)
class Builder:
    source: Source
    settings: Settings
    spec: DeviceSpec
    rounds: int
    calls: Sequence[Arrays]  # the inputs that it is timed on, one after the other

    def plan(self, algorithms: Mapping[str, str]) -> Plan:
        """Plan the model with these algorithms, and the default ones for all other layers."""
        chosen = {**self.settings.algorithms, **algorithms}
        return plan_of(self.source, replace(self.settings, records=RecordSet([]), algorithms=chosen))

    def compile(self, plan: Plan, records: Iterable[Record] = (), is_candidate: bool = False) -> Program:
        """Compile the plan with these schedules. A candidate is not cached, and is checked only when it is timed."""
        settings = replace(self.settings, records=RecordSet(list(records), any_target=True))
        return compile(self.source, replace(settings, check="later", cache=False) if is_candidate else settings, plan)

    def profile_algorithms(self, plan: Plan, baseline: Path, variants: selection.Variants) -> list[Timeline]:
        candidates = ((self.plan({**plan.algorithms, **each}), ()) for each in variants)
        return self._profile(baseline, candidates, selection.MIN_ALGORITHM_ROUNDS)

    def time_finalists(self, plan: Plan, baseline: Path, finalists: RecordsByTask) -> dict[str, list[Samples]]:
        """Time schedules inside the model, where the caches hold other data than in a trial."""
        ranks = itertools.zip_longest(*finalists.values())  # one program has every task's best, one its second...
        candidates = ((plan, filter(None, rank)) for rank in ranks)
        timelines = self._profile(baseline, candidates, selection.MIN_SELECTION_ROUNDS)
        return {name: [timeline.kernel_ms(name) for timeline in timelines] for name in finalists}

    def export_all(self, candidates: Iterator[Candidate], folder: Path) -> list[Path]:
        """Build the candidates, several at once, into subfolders."""
        self.source.example(self.settings.dtype)  # this runs the reference, which the threads must not do
        folders, workers = list[Path](), min(core_count(), MAX_BUILDS_AT_ONCE)

        def export(candidate: Candidate, number: int) -> Path:
            return self.compile(*candidate, is_candidate=True).export(folder / str(number))

        with ThreadPoolExecutor(workers) as pool:
            while batch := list(itertools.islice(candidates, workers)):
                folders += pool.map(export, batch, itertools.count(len(folders)))
        return folders

    def _profile(self, baseline: Path, candidates: Iterator[Candidate], min_rounds: int) -> list[Timeline]:
        """Profile the candidates in turns with the program in `baseline`."""
        with tempfile.TemporaryDirectory() as scratch:
            folders = [baseline, *self.export_all(candidates, Path(scratch))]
            return summed_timelines(folders, max(self.rounds, min_rounds), self.calls, self.spec)
