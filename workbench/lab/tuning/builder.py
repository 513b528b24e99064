"""Compiles one model with other algorithms or schedules, and profiles those programs against each other."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from workbench.common.host import core_count
from workbench.compiler.plan import Plan
from workbench.compiler.records.database import Record
from workbench.compiler.records.record_files import RecordSet
from workbench.frontend.compiling import Settings, compile, plan_of
from workbench.frontend.models.sources import Source
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.timelines import Timeline, record_timelines
from workbench.runtime.program import Program

MAX_BUILDS_AT_ONCE = 4  # each holds a copy of the weights
Candidate = tuple[Plan, Iterable[Record]]


@dataclass(frozen=True)
class Builder:
    source: Source
    settings: Settings
    spec: DeviceSpec
    rounds: int

    def plan(self, algorithms: Mapping[str, str]) -> Plan:
        """Plan the model with these algorithms, and the default ones for all other layers."""
        chosen = {**self.settings.algorithms, **algorithms}
        return plan_of(self.source, replace(self.settings, records=RecordSet([]), algorithms=chosen))

    def compile(self, plan: Plan, records: Iterable[Record] = (), is_candidate: bool = False) -> Program:
        """Compile the plan with these schedules. A candidate is not cached, and is checked only when it is timed."""
        settings = replace(self.settings, records=RecordSet(list(records), any_target=True))
        return compile(self.source, replace(settings, check="later", cache=False) if is_candidate else settings, plan)

    def profile(self, baseline: Path, candidates: Iterator[Candidate], min_rounds: int) -> list[Timeline]:
        """Build the candidates, several at once, and profile them in turns with the program in `baseline`."""
        self.source.example(self.settings.dtype)  # this runs the reference, which the threads must not do
        folders, workers = [baseline], min(core_count(), MAX_BUILDS_AT_ONCE)
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(workers) as pool:

            def export(candidate: Candidate, number: int) -> Path:
                return self.compile(*candidate, is_candidate=True).export(Path(scratch, str(number)))

            while batch := list(itertools.islice(candidates, workers)):
                folders += pool.map(export, batch, itertools.count(len(folders)))
            return record_timelines(folders, max(self.rounds, min_rounds), plain=False, spec=self.spec)
