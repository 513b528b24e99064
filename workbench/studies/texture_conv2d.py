"""The texture study: one convolution through three memory hierarchies."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from tvm import s_tir

from workbench.devices.finding import find_place, name_of
from workbench.devices.fleet import kernel_timer
from workbench.devices.kernels import race_kernels
from workbench.devices.opencl_drivers import device_facts, reason_no_device
from workbench.errors import InputError, RunError
from workbench.logs.json_logs import TEXTURE_STUDY
from workbench.logs.reader import read_log
from workbench.results import Measurement, results_table
from workbench.runs import RECORD
from workbench.schedules.opencl import Lowered, lower
from workbench.schedules.textures import NAMED, Layer, ScheduleFunction, TextureConv
from workbench.schedules.traffic import count_traffic
from workbench.search.budget import QUANTUM
from workbench.search.journal import Journal, Trial
from workbench.search.record_files import is_record_file, read_records
from workbench.search.records import ALL_TRIALS, WINNERS, Record, fastest, records_for, write_records
from workbench.search.strategies import built_in
from workbench.search.tasks import Task
from workbench.search.tuner import Budget, tune
from workbench.session import Run
from workbench.statistics import time_ratio, verdict
from workbench.studies.base import Study
from workbench.targets import describe, resolve_target

FINALISTS = 2
LOG_COLUMNS = ["log", "workload", "status", "gflops", "latency_ms", "config", "evidence"]


@dataclass(frozen=True, eq=False)
class Variant:
    task: Task
    schedule: str  # default, tuned, or the log that it replays
    sch: s_tir.Schedule

    @property
    def kernel(self) -> TextureConv:
        assert isinstance(self.task.kernel, TextureConv)
        return self.task.kernel

    @property
    def name(self) -> str:
        return f"{self.task.name}, {self.schedule}"


class TextureStudy(Study):
    def __init__(self, run: Run, schedule: ScheduleFunction) -> None:
        super().__init__(run)
        given, self._schedule = self.parameters, schedule
        self.target = resolve_target(given.target)
        if self.target.kind.name != "opencl":
            raise InputError(f"target: must be an OpenCL target such as adreno, got {given.target!r}")
        self._labels = {Layer.named(name, given.shrink): self._label(name) for name in given.model}
        self._known, self.logs = self._read_records()
        self._no_driver = None if given.rpc_key or given.opencl_device else reason_no_device()
        if self._no_driver:
            self.device_name, self.is_cpu = describe(self.target), False
        else:
            self.place = find_place(self.target, given, False, run.progress)
            self.device_name = name_of(self.place)
            self.is_cpu = not given.rpc_key and device_facts(given.opencl_device).is_cpu
        run.note(target=str(self.target))
        self.tasks = {task.name: task for layer in self._labels for task in self._tasks(layer)}
        self.journal = Journal(run.folder, self.tasks)
        self.variants = {
            each.name: each for task in self.tasks.values() for each in [Variant(task, "default", task.default())]
        }
        self._replay_logs()

    def lowered(self, name: str) -> Lowered:
        variant = self.variants[name]
        return lower(variant.sch.mod["main"], self.target, variant.kernel.pipeline)

    def code(self, name: str) -> dict[str, str]:
        return {"TensorIR": self.variants[name].sch.mod["main"].script(), "OpenCL": self.lowered(name).source}

    def search(self) -> None:
        """Tunes the kernels that this device can run, and adds each one's best as a variant."""
        given = self.parameters
        if self._no_driver or not (given.trials or self._known):
            return
        runs = self._race([each for each in self.variants.values() if each.schedule == "default"], rounds=1)
        names = [name for name in self.tasks if runs[f"{name}, default"].status == "ok"]
        found = {name: list(records) for name, records in records_for(self.tasks, self._known).items()}
        quantum = min(QUANTUM, math.ceil(given.trials / max(len(names), 1)))
        budget = Budget(
            given.trials, dict.fromkeys(names, 1.0), start_from_default=False, earlier=found, quantum=quantum
        )
        with contextlib.closing(kernel_timer(self.place)) as timer:
            for name in given.strategies:
                tune(
                    self.tasks,
                    built_in(name, given, given.population),
                    budget,
                    timer,
                    self.journal,
                    given.seed,
                    0,
                    self._report,
                )
        for trial, record in self.journal.entries:
            found.setdefault(trial.task, []).append(record)
        self._select({name: fastest(found.get(name, []), FINALISTS) for name in names})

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
        self.results = pd.concat(tables, ignore_index=True)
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
        if self._no_driver:
            yield f"The kernels were compiled and their traffic counted, but none ran: {self._no_driver}."
        ok = self.results[self.results.evidence == "measured"]
        for (workload, dtype), rows in ok.groupby(["workload", "dtype"], sort=False):
            best = rows.loc[rows.groupby("hierarchy").gflops.idxmax()].sort_values("gflops", ascending=False)
            ranking = ", ".join(f"{row.hierarchy} {row.gflops:.3g}" for row in best.itertuples())
            device = "CPU driver" if self.is_cpu else "device"
            yield f"For {workload} in {dtype}, the best GFLOPS on this {device} are: {ranking}."
        if self.is_cpu:
            yield (
                "Warning: the device is a CPU driver. It emulates images in software and has no texture cache, "
                "so these times do not predict a phone's."
            )
        yield from self._tuning_findings()
        for log, rows in self.logs[self.logs.status == "ok"].groupby("log", sort=False):
            yield f"{log} recorded {rows.gflops.max():.1f} GFLOPS at best on its own device, in {len(rows)} trials."
        for (status, comment), rows in self.results[self.results.status != "ok"].groupby(["status", "comment"]):
            yield f"{len(rows)} kernel(s) {status}: {comment}."

    def _tuning_findings(self) -> Iterator[str]:
        ratios = {
            name: time_ratio(tuned.samples_ms, default.samples_ms)
            for name in self.tasks
            if (tuned := self._rows.get(f"{name}, tuned"))
            and tuned.samples_ms
            and (default := self._rows[f"{name}, default"]).samples_ms
        }
        if self.journal.entries or self._known:
            gains = [1 / ratio.median for ratio in ratios.values() if verdict(ratio) == "faster"]
            how = f", by {min(gains):.2f} to {max(gains):.2f} times" if gains else ""
            yield f"Measured afresh, tuning beat the default for {len(gains)} of {len(self.tasks)} kernels{how}."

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

    def _read_records(self) -> tuple[list[Record], pd.DataFrame]:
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

    def _replay_logs(self) -> None:
        """A log does not say which hierarchy it was tuned for, so its best runs in each."""
        for (log, _), rows in self.logs[self.logs.status == "ok"].groupby(["log", "workload"], sort=False):
            best = rows.loc[rows.latency_ms.idxmin()]
            for task in self._tasks(best.layer):
                assert isinstance(task.kernel, TextureConv)
                variant = Variant(
                    self.tasks.get(task.name, task), f"from {log}", task.kernel.configured(json.loads(best.config))
                )
                self.variants[variant.name] = variant

    def _select(self, finalists: dict[str, list[Record]]) -> None:
        """The search's best time is partly luck, so finalists meet the default again before one is called tuned."""
        entrants = {
            Variant(self.tasks[name], str(rank), record.schedule(self.tasks[name])): record
            for name, records in finalists.items()
            for rank, record in enumerate(records)
        }
        defaults = [self.variants[f"{name}, default"] for name in finalists]
        rows, winners = self._race([*entrants, *defaults], rounds=5), []
        for default in defaults:
            rivals = [each for each in entrants if each.task is default.task and rows[each.name].samples_ms]
            ratios = {
                each: time_ratio(rows[each.name].samples_ms, rows[default.name].samples_ms).median for each in rivals
            }
            if ratios and ratios[best := min(ratios, key=ratios.__getitem__)] < 1:
                self.variants[f"{best.task.name}, tuned"] = Variant(best.task, "tuned", best.sch)
                winners.append((best.task, entrants[best]))
        write_records(self.run.folder / WINNERS, winners)

    def _race(self, variants: list[Variant], rounds: int) -> dict[str, Measurement]:
        if self._no_driver:
            built = [each.name for each in variants if self.lowered(each.name).source]
            return {name: Measurement(name, evidence="compiled", comment=self._no_driver) for name in built}
        ordered = sorted(variants, key=lambda each: each.task.name)  # a task's variants share their operands
        entrants = {each.name: (each.task.workload, each.sch.mod) for each in ordered}
        return race_kernels(self.place, entrants, rounds)

    def _report(self, trial: Trial) -> None:
        given = self.parameters
        done = given.strategies.index(trial.strategy) * given.trials + trial.trial
        self.run.step(
            f"{trial.strategy}: trial {trial.trial} of {given.trials}, {trial.task}",
            done,
            given.trials * len(given.strategies),
        )


def _logged_layer(workload: str) -> Layer:
    (_, chunks, height, width, lanes), (filter_chunks, _, size, _, _) = json.loads(workload.partition(" ")[2])[:2]
    return Layer(chunks * lanes, height, width, filter_chunks * lanes, size)
