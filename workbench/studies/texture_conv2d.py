"""The texture study: one convolution through three memory hierarchies."""

import functools
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import tvm

from workbench.common.errors import InputError, RunError
from workbench.common.tables import counted, number
from workbench.compiler.kernels.gpu.opencl import Lowered, lower
from workbench.compiler.kernels.gpu.traffic import count_traffic
from workbench.compiler.kernels.texture.conv2d import NAMED, Layer, ScheduleFunction, TextureConv
from workbench.compiler.records.database import Record, records_for
from workbench.compiler.records.file_names import ALL_TRIALS
from workbench.compiler.records.record_files import is_record_file, read_records
from workbench.compiler.spaces.tasks import Task
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.finding import find_device_spec, name_of
from workbench.lab.devices.opencl.drivers import device_facts, reason_no_device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.own_kernels.checked import BASE_SECONDS
from workbench.lab.own_kernels.running import rehearsed
from workbench.lab.own_kernels.scheduled import Scheduled, race_scheduled
from workbench.lab.search.strategies import built_in
from workbench.lab.timing.results import Measurement, ratios_to, results_table
from workbench.lab.tuning.budget import TRIALS_PER_TURN
from workbench.lab.tuning.journal import Journal, Trial
from workbench.lab.tuning.kernels import open_journal, search_kernels
from workbench.lab.tuning.tuner import Budget
from workbench.reports.logs.json_logs import TEXTURE_STUDY
from workbench.reports.logs.reader import read_log
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import TextureConv2d
from workbench.reports.runs.record import RECORD
from workbench.reports.session.run import Run
from workbench.runtime.targets import describe
from workbench.studies.base import Study

LOG_COLUMNS = ["log", "workload", "status", "gflops", "latency_ms", "config", "evidence"]


@dataclass(eq=False, repr=False)
class Variant(Scheduled):
    schedule: str  # default, tuned, or the log that it replays

    @property
    def kernel(self) -> TextureConv:
        assert isinstance(self.task.kernel, TextureConv)
        return self.task.kernel

    @property
    def name(self) -> str:
        return f"{self.task.name}, {self.schedule}"


class TextureStudy(Study[TextureConv2d]):
    def __init__(self, run: Run, schedule: ScheduleFunction) -> None:
        super().__init__(run)
        self._schedule = schedule
        self._journal: Journal | None = None
        self._rows: dict[str, Measurement] | None = None

    @functools.cached_property
    def target(self) -> tvm.target.Target:
        if (target := resolve_target(self.parameters.target)).kind.name != "opencl":
            raise InputError(f"target: must be an OpenCL target such as adreno, got {self.parameters.target!r}")
        self.run.note(target=str(target))
        return target

    @functools.cached_property
    def spec(self) -> DeviceSpec:
        return find_device_spec(self.target, self.parameters, False, self.run.progress)

    @property
    def device_name(self) -> str:
        return describe(self.target) if self._no_driver else name_of(self.spec)

    @property
    def is_cpu(self) -> bool:
        return not (self._no_driver or self.parameters.rpc_key) and device_facts(self.parameters.opencl_device).is_cpu

    @functools.cached_property
    def tasks(self) -> dict[str, Task]:
        return {task.name: task for layer in self._labels for task in self._tasks(layer)}

    @property
    def journal(self) -> Journal:
        if self._journal is None:
            self._journal = open_journal(self.run.workspace, self.tasks)
        return self._journal

    @property
    def results(self) -> pd.DataFrame:
        if self._rows is None:
            raise RunError("the kernels have not been timed since the last search: run the cell with `measure` first")
        return self._results

    @functools.cached_property
    def variants(self) -> dict[str, Variant]:
        _ = self.logs, self.device_name  # a bad file or device should show first
        rehearsed(lambda: [task.default() for task in self.tasks.values()], BASE_SECONDS)
        _ = self.journal
        defaults = (Variant(task, task.default(), "default") for task in self.tasks.values())
        return {each.name: each for each in (*defaults, *self._replayed())}

    @property
    def logs(self) -> pd.DataFrame:
        return self._records_and_logs[1]

    def lowered(self, name: str) -> Lowered:
        variant = self.variants[name]
        return lower(variant.sch.mod["main"], self.target, variant.kernel.pipeline)

    def code(self, name: str) -> dict[str, str]:
        return {"TensorIR": self.variants[name].script(), "OpenCL": self.variants[name].source()}

    def search(self) -> None:
        """Tunes the kernels that this device can run, and adds each one's best as a variant."""
        given = self.parameters
        if self._no_driver or not (given.trials or self._known):
            return
        if self.journal.folder != self.run.workspace:  # the run was finished, and goes on in a copy
            self._journal = None
        self._rows = None
        runs = self._race([each for each in self.variants.values() if each.schedule == "default"], rounds=1)
        names = [name for name in self.tasks if runs[f"{name}, default"].status == "ok"]
        found = {name: list(records) for name, records in records_for(self.tasks, self._known).items()}
        trials_per_turn = min(TRIALS_PER_TURN, math.ceil(given.trials / max(len(names), 1)))
        budget = Budget(
            given.trials,
            dict.fromkeys(names, 1.0),
            start_from_default=False,
            earlier=found,
            trials_per_turn=trials_per_turn,
        )
        searches = [built_in(name, given, given.population) for name in given.strategies]
        winners = search_kernels(self.tasks, searches, budget, self.spec, self.journal, given.seed, self._report)
        self.variants = {name: each for name, each in self.variants.items() if each.schedule != "tuned"}
        for name, record in winners.items():
            self.variants[f"{name}, tuned"] = Variant(self.tasks[name], record.schedule(self.tasks[name]), "tuned")

    def measure(self) -> pd.DataFrame:
        self.run.progress(f"Checking and timing {len(self.variants)} kernels on {self.device_name}")
        self._rows = self._race(list(self.variants.values()), self.parameters.rounds)
        tables = []
        for name, variant in self.variants.items():
            kernel = variant.kernel
            table = results_table(
                [self._rows[name]], self._name(kernel.layer), self.device_name, kernel.dtype, kernel.flops
            )
            short = kernel.hierarchy + ("" if variant.schedule == "default" else f" {variant.schedule}")
            tables.append(
                table.assign(
                    variant=short, hierarchy=kernel.hierarchy, schedule=variant.schedule, shape=str(kernel.layer)
                )
            )
        # Each is compared with its own kernel's default schedule.
        defaults = [self._rows.get(f"{each.task.name}, default") for each in self.variants.values()]
        count = sum(each.schedule != "default" for each in self.variants.values())
        ratios = [
            ratios_to(default, [self._rows[name]], count or 1)
            for name, default in zip(self.variants, defaults, strict=True)
        ]
        self._results = pd.concat(tables, ignore_index=True).join(pd.concat(ratios, ignore_index=True))
        self.run.save("results", self.results)
        if set(self.results.status) - {"skipped"} == {"failed"}:
            raise RunError(f"no kernel ran. The first: {self.results[self.results.status == 'failed'].comment.iloc[0]}")
        return self.results

    def traffic(self) -> pd.DataFrame:
        """Megabytes over all work-items, counted from the lowered program."""
        rows = []
        for (name, variant), row in zip(self.variants.items(), self.results.itertuples(), strict=True):
            if row.status == "failed":
                continue
            counts, items = count_traffic(lowered := self.lowered(name)), math.prod(lowered.launches[0].items)
            moved = {
                kind: counts[f"{kind}_read"] + counts[f"{kind}_written"] for kind in ("global", "texture", "local")
            }
            rows.append(
                {"workload": row.workload, "variant": row.variant, "dtype": row.dtype}
                | {f"{kind}_mb": size / 1e6 for kind, size in moved.items()}
                | {"barriers_per_item": counts["barriers"] / items, "work_items": items}
                | {
                    "flops_per_byte": variant.kernel.flops / (moved["global"] + moved["texture"]),
                    "evidence": "compiled",
                }
            )
        return pd.DataFrame(rows)

    def findings(self) -> Iterator[str]:
        self.run.require_latest()
        if self._no_driver:
            yield f"The kernels were compiled and their traffic counted, but none ran: {self._no_driver}."
        ok = self.results[self.results.evidence == "measured"]
        for (workload, dtype), rows in ok.groupby(["workload", "dtype"], sort=False):
            best = rows.loc[rows.groupby("hierarchy").gflops.idxmax()].sort_values("gflops", ascending=False)
            ranking = ", ".join(f"{row.hierarchy} {number(row.gflops)}" for row in best.itertuples())
            device = "CPU driver" if self.is_cpu else "device"
            yield f"For {workload} in {dtype}, the best GFLOPS on this {device} are: {ranking}."
        if self.is_cpu:
            yield Caveat(
                "The device is a CPU driver. It emulates images in software and has no texture cache, "
                "so these times do not predict a phone's."
            )
        yield from self._tuning_findings()
        for log, rows in self.logs[self.logs.status == "ok"].groupby("log", sort=False):
            best, count = (
                self.run.fact(f"best GFLOPS in {log}", rows.gflops.max()),
                self.run.fact(f"trials in {log}", len(rows)),
            )
            yield f"{log} recorded {best:.1f} GFLOPS at best on its own device, in {counted(count, 'trial')}."
        for (status, comment), rows in self.results[self.results.status != "ok"].groupby(["status", "comment"]):
            yield f"{counted(self.run.fact(f'{status}: {comment}', len(rows)), 'kernel')} {status}: {comment}."

    def _tuning_findings(self) -> Iterator[str]:
        if self.journal.entries or self._known:
            ratios, fact = self.results.query("schedule == 'tuned' and verdict == 'faster'").ratio, self.run.fact
            ran = len(self.results.query("schedule == 'default' and status == 'ok'"))
            faster, kernels = fact("kernels that tuning made faster", len(ratios)), fact("kernels that ran", ran)
            how = f" The largest gain leaves {number(ratios.min())} of the time." if len(ratios) else ""
            yield f"Measured afresh, tuning beat the default for {faster} of {counted(kernels, 'kernel')}.{how}"

    @functools.cached_property
    def _no_driver(self) -> str | None:
        return None if self.parameters.rpc_key or self.parameters.opencl_device else reason_no_device()

    @functools.cached_property
    def _labels(self) -> dict[Layer, str]:
        return {Layer.named(name, self.parameters.shrink): self._label(name) for name in self.parameters.model}

    @property
    def _known(self) -> list[Record]:
        return self._records_and_logs[0]

    def _label(self, name: str) -> str:
        shrink = self.parameters.shrink
        return f"{name} reduced {shrink}x" if name in NAMED and shrink > 1 else name

    def _name(self, layer: Layer) -> str:
        return self._labels.get(layer) or next((name for name in NAMED if Layer.named(name) == layer), str(layer))

    def _tasks(self, layer: Layer) -> Iterator[Task]:
        given = self.parameters
        for dtype, hierarchy in itertools.product(given.dtype, given.hierarchies):
            kernel = TextureConv((), layer, hierarchy, dtype, self._schedule, given.seed)
            yield Task(f"{self._name(layer)}, {dtype}, {hierarchy}", kernel, self.target)

    @functools.cached_property
    def _records_and_logs(self) -> tuple[list[Record], pd.DataFrame]:
        """The workbench's own records, and the rows of AutoTVM logs."""
        nothing = pd.DataFrame(columns=[*LOG_COLUMNS, "layer"])
        if not self.parameters.records:
            return [], nothing
        path = Path(self.parameters.records).expanduser()
        logs = sorted(path.glob("*.log")) if path.is_dir() else [path]
        if (path / RECORD).exists() or not logs or is_record_file(path):
            return read_records(path, ALL_TRIALS), nothing
        table = pd.concat([read_log(log).assign(log=log.name) for log in logs], ignore_index=True)
        if (table := table[table.workload.astype(str).str.startswith(TEXTURE_STUDY)]).empty:
            raise InputError(f"records: {path} has no AutoTVM record of a {TEXTURE_STUDY} task")
        layers = table.workload.map(_logged_layer)
        return [], table.assign(workload=layers.map(self._name), layer=layers)[[*LOG_COLUMNS, "layer"]]

    def _replayed(self) -> Iterator[Variant]:
        """A log does not say which hierarchy it was tuned for, so its best runs in each."""
        for (log, _), rows in self.logs[self.logs.status == "ok"].groupby(["log", "workload"], sort=False):
            best = rows.loc[rows.latency_ms.idxmin()]
            for task in self._tasks(best.layer):
                assert isinstance(task.kernel, TextureConv)
                yield Variant(
                    self.tasks.get(task.name, task), task.kernel.configured(json.loads(best.config)), f"from {log}"
                )

    def _race(self, variants: list[Variant], rounds: int) -> dict[str, Measurement]:
        if self._no_driver:
            built = [each.name for each in variants if self.lowered(each.name).source]
            return {name: Measurement(name, evidence="compiled", comment=self._no_driver) for name in built}
        return race_scheduled(self.spec, {each.name: each for each in variants}, rounds)

    def _report(self, trial: Trial) -> None:
        given = self.parameters
        done = list[str](given.strategies).index(trial.strategy) * given.trials + trial.trial
        self.run.step(
            f"{trial.strategy}: trial {trial.trial} of {given.trials}, {trial.task}",
            done,
            given.trials * len(given.strategies),
        )


def _logged_layer(workload: str) -> Layer:
    (_, chunks, height, width, lanes), (filter_chunks, _, size, _, _) = json.loads(workload.partition(" ")[2])[:2]
    return Layer(chunks * lanes, height, width, filter_chunks * lanes, size)
