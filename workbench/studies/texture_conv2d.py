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
from tvm import s_tir

from workbench.common.errors import InputError, RunError
from workbench.common.statistics import FASTER, SLOWER, Interval
from workbench.common.tables import counted, number
from workbench.compiler.kernels.gpu.opencl import Lowered, lower
from workbench.compiler.kernels.gpu.traffic import count_traffic
from workbench.compiler.kernels.texture.conv2d import NAMED, Layer, ScheduleFunction, TextureConv
from workbench.compiler.records.database import records_for
from workbench.compiler.records.file_names import ALL_TRIALS
from workbench.compiler.records.record_files import is_record_file, read_records
from workbench.compiler.spaces.tasks import Task
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.finding import find_device_spec, name_of
from workbench.lab.devices.opencl.drivers import reason_no_device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.own_kernels.checked import BASE_SECONDS
from workbench.lab.own_kernels.generated_code import generate, source
from workbench.lab.own_kernels.running import tried_in_fork
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.timing.results import RATIO_COLUMNS, RESULT_COLUMNS, Measurement
from workbench.lab.trials.races import race_kernels
from workbench.lab.tuning.kernels import tune_kernels
from workbench.lab.tuning.loop import SearchSettings
from workbench.reports import published
from workbench.reports.logs.json_logs import TEXTURE_STUDY
from workbench.reports.logs.reader import read_log
from workbench.reports.parameters.declarations import TextureConv2d
from workbench.reports.runs.record import RECORD
from workbench.reports.session.run import Run
from workbench.runtime.targets import describe
from workbench.studies.base import SetBy, Study, is_opencl_on_cpu
from workbench.studies.wording import in_times, named

COLUMNS = [*RESULT_COLUMNS, "spread", "hierarchy", "schedule", "shape", *RATIO_COLUMNS]
LOG_COLUMNS = ["log", "workload", "target", "status", "gflops", "latency_ms", "config", "evidence", "layer"]
MEMORIES = ("global", "texture", "local")
BUFFERS, CACHED = "shared_local", "texture_local"  # the hierarchy without textures, and the one that stages nothing


@dataclass(frozen=True)
class Variant:
    """A convolution in one memory hierarchy, with one schedule."""

    task: Task
    sch: s_tir.Schedule
    schedule: str  # default, tuned, or the log that it replays

    @property
    def kernel(self) -> TextureConv:
        assert isinstance(self.task.kernel, TextureConv)
        return self.task.kernel

    @property
    def name(self) -> str:
        return f"{self.task.name}, {self.schedule}"


class TextureStudy(Study[TextureConv2d]):
    results = SetBy[pd.DataFrame]("measure")
    _timed = SetBy[dict[str, Measurement]]("measure")

    def __init__(self, run: Run, schedule: ScheduleFunction) -> None:
        super().__init__(run)
        self._schedule = schedule
        self._has_searched = False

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

    @functools.cached_property
    def tasks(self) -> dict[str, Task]:
        return {task.name: task for layer in self._labels for task in self._tasks(layer)}

    @functools.cached_property
    def variants(self) -> dict[str, Variant]:
        _ = self.logs, self.device_name  # a bad file or device should show first
        tried_in_fork(lambda: [task.default() for task in self.tasks.values()], BASE_SECONDS)
        defaults = (Variant(task, task.default(), "default") for task in self.tasks.values())
        return {each.name: each for each in (*defaults, *self._replayed())}

    @functools.cached_property
    def logs(self) -> pd.DataFrame:
        """The rows of the AutoTVM logs that `records` names. It is empty if that names an earlier run's records."""
        path = Path(self.parameters.records or "").expanduser()
        logs = sorted(path.glob("*.log")) if path.is_dir() else [path]
        if not self.parameters.records or (path / RECORD).exists() or not logs or is_record_file(path):
            return pd.DataFrame(columns=LOG_COLUMNS)
        table = pd.concat([read_log(log).assign(log=log.name) for log in logs], ignore_index=True)
        if (table := table[table.workload.astype(str).str.startswith(TEXTURE_STUDY)]).empty:
            raise InputError(f"records: {path} has no AutoTVM record of a {TEXTURE_STUDY} task")
        layers = table.workload.map(_logged_layer)
        return table.assign(workload=layers.map(self._name), layer=layers)[LOG_COLUMNS]

    def lowered(self, name: str) -> Lowered:
        variant = self.variants[name]
        return lower(variant.sch.mod["main"], self.target, variant.kernel.pipeline)

    def code(self, name: str) -> dict[str, str]:
        variant = self.variants[name]
        return {"TensorIR": variant.sch.mod["main"].script(), "OpenCL": generate(source, variant.task, variant.sch)}

    def search(self) -> None:
        """Tune the kernels that this device can run, and add each one's best schedule as a variant."""
        given = self.parameters
        known = read_records(given.records, ALL_TRIALS) if given.records and self.logs.empty else []
        if self._no_driver or not (given.trials or known):
            return
        defaults = self._race([each for each in self.variants.values() if each.schedule == "default"], rounds=1)
        names = [name for name in self.tasks if defaults[f"{name}, default"].status == "ok"]
        strategies = [resolve_strategy(name, given) for name in given.strategies]
        search = SearchSettings(strategies, given.trials, given.seed, start_from_default=False)
        self.results, self._has_searched, earlier = None, True, records_for(self.tasks, known)
        winners, _ = tune_kernels(self.tasks, search, self.spec, self.run.workspace, self.run.step, names, earlier)
        self.variants = {name: each for name, each in self.variants.items() if each.schedule != "tuned"}
        for name, record in winners.items():
            self.variants[f"{name}, tuned"] = Variant(self.tasks[name], record.schedule(self.tasks[name]), "tuned")

    def measure(self) -> pd.DataFrame:
        """Check and time every variant, and compare each with the default schedule of its own kernel."""
        self.run.progress(f"Checking and timing {len(self.variants)} kernels on {self.device_name}")
        timed, rows = self._race(list(self.variants.values()), self.parameters.rounds), []
        self._timed = timed
        comparisons = sum(each.schedule != "default" for each in self.variants.values()) or 1
        for name, variant in self.variants.items():
            kernel, schedule = variant.kernel, variant.schedule
            row = timed[name].row(self._name(kernel.layer), self.device_name, kernel.dtype, kernel.flops)
            row["variant"] = kernel.hierarchy if schedule == "default" else f"{kernel.hierarchy} {schedule}"
            ratio = timed[name].ratio_to(timed.get(f"{variant.task.name}, default"), comparisons)
            row |= {"hierarchy": kernel.hierarchy, "schedule": schedule, "shape": str(kernel.layer)}
            rows.append(row | dict(zip(RATIO_COLUMNS, ratio, strict=True)))
        table = pd.DataFrame(rows, columns=COLUMNS)
        self.results = table = table.astype({"rounds": "Int64"} | dict.fromkeys(RATIO_COLUMNS[:3], "float"))
        self.run.save("results", table)
        if set(table.status) - {"skipped"} == {"failed"}:
            raise RunError(f"no kernel ran. The first: {table[table.status == 'failed'].comment.iloc[0]}")
        return table

    def traffic(self) -> pd.DataFrame:
        """Return the megabytes that all work-items move, counted from the lowered program."""
        rows = []
        for (name, variant), row in zip(self.variants.items(), self.results.itertuples(), strict=True):
            if row.status == "failed":
                continue
            lowered = self.lowered(name)
            counts, items = count_traffic(lowered), math.prod(lowered.launches[0].items)
            moved = {f"{kind}_mb": (counts[f"{kind}_read"] + counts[f"{kind}_written"]) / 1e6 for kind in MEMORIES}
            intensity = variant.kernel.flops / 1e6 / (moved["global_mb"] + moved["texture_mb"])
            labels = {"workload": row.workload, "variant": row.variant, "dtype": row.dtype}
            per_item = {"barriers_per_item": counts["barriers"] / items, "work_items": items}
            rows.append(labels | moved | per_item | {"flops_per_byte": intensity, "evidence": "compiled"})
        return pd.DataFrame(rows)

    @functools.cached_property
    def reuse(self) -> pd.DataFrame:
        """Model the published layers at full size, with the default schedule, beside their published speeds."""
        rows = []
        for name, hierarchy in itertools.product(NAMED, published.HIERARCHIES):
            kernel = TextureConv((), Layer.named(name), hierarchy, "float32", self._schedule)
            lowered = lower(kernel.default(self.target).mod["main"], self.target, kernel.pipeline)
            counts, items = count_traffic(lowered), math.prod(lowered.launches[0].items)
            fetched = counts["global_read"] + counts["texture_read"]
            sizes = {
                "memory_mb": fetched,
                "staged_mb": counts["local_written"],
                "read_mb": counts["local_read"] or fetched,
            }
            rows.append({"workload": name, "hierarchy": hierarchy} | {key: size / 1e6 for key, size in sizes.items()})
            rows[-1]["barriers_per_item"] = counts["barriers"] / items
        table = pd.DataFrame(rows)
        # A cache that holds a work-group's tile fetches what the group would have staged.
        table["memory_mb"] = table.groupby("workload").memory_mb.transform("min")
        table.insert(5, "reuse", table.read_mb / table.memory_mb)
        speeds = published.texture_table().rename(columns={"gflops": "adreno_gflops"})
        return table.merge(speeds[["workload", "hierarchy", "adreno_gflops"]]).assign(evidence="modelled and recorded")

    def _reuse_findings(self) -> Iterator[str]:
        fact, rows = self.run.fact, self.reuse[self.reuse.workload == self.reuse.workload[0]].set_index("hierarchy")
        staged, cached = rows.loc[BUFFERS], rows.loc[CACHED]
        gain = fact("the published speed of textures over buffers", cached.adreno_gflops / staged.adreno_gflops)
        yield (
            f"On {cached.workload}, a work-group reads each byte that it fetches {number(cached.reuse)} times. With "
            f"buffers it must stage them, and each work-item waits at {number(staged.barriers_per_item)} barriers. A "
            f"phone's texture cache needs neither, and the published Adreno kernel is {number(gain)} times as fast."
        )

    def _texture_findings(self) -> Iterator[str]:
        """The answer says whether textures won, by how much on the first layer, and what the device tells."""
        fact, said, verdicts = self.run.fact, [], []
        timed = self.results.assign(name=list(self.variants)).dropna(subset="median_ms")
        layers = timed.groupby(["workload", "dtype"], sort=False)
        for (workload, dtype), unsorted in layers:
            rows = unsorted.sort_values("median_ms")
            textures, buffers = (list(rows[rows.hierarchy.eq(BUFFERS) == each].itertuples()) for each in (False, True))
            where = f"On {workload} in {dtype}"
            if textures and buffers:
                *ratio, outcome = self._timed[textures[0].name].ratio_to(self._timed[buffers[0].name], len(layers))
                ours = f"{where}, the best kernel that reads textures"
                said.append(in_times(ours, Interval(*ratio), outcome, "the best that reads buffers", fact))
                verdicts.append(outcome)
            else:
                said.append(f"{where}, {named(rows.hierarchy.iloc[0])} reaches {number(rows.gflops.iloc[0])} GFLOPS.")
        if verdicts:
            outcomes = {(SLOWER,): "Textures lose", (FASTER,): "Textures win"}
            outcome = outcomes.get(tuple(set(verdicts)), "Neither textures nor buffers are a clear winner")
            said[0] = f"{outcome} on this device. {said[0]}"
        if said and is_opencl_on_cpu(self.spec):
            said[0] += " This is a CPU driver with no texture cache, so it says nothing about a phone."
        yield from said

    def findings(self) -> Iterator[str]:
        self.run.require_latest()
        if self._no_driver:
            yield f"The kernels were compiled and their traffic counted, but none ran: {self._no_driver}."
        yield from self._texture_findings()
        yield from self._reuse_findings()
        ok, fact = self.results[self.results.evidence == "measured"], self.run.fact
        if self._has_searched:
            ratios = ok.query("schedule == 'tuned' and verdict == 'faster'").ratio
            ran = counted(fact("kernels that ran", int((ok.schedule == "default").sum())), "kernel")
            yield f"Tuning made {fact('kernels that tuning made faster', len(ratios))} of {ran} faster."
            if len(ratios):
                gain = fact("the largest speed-up from tuning", 1 / ratios.min())
                yield f"The kernel that gained most is {number(gain)} times as fast as with its default schedule."
        for (log, target), rows in self.logs[self.logs.status == "ok"].groupby(["log", "target"], sort=False):
            best, count = fact(f"best GFLOPS in {log}", rows.gflops.max()), fact(f"trials in {log}", len(rows))
            where = fact(f"target in {log}", target)
            yield f"The best of {counted(count, 'trial')} in {log} reached {best:.1f} GFLOPS, on {where}."
        for (status, comment), rows in self.results[self.results.status != "ok"].groupby(["status", "comment"]):
            yield f"{counted(fact(f'{status}: {comment}', len(rows)), 'kernel')} {status}: {comment}."

    @functools.cached_property
    def _no_driver(self) -> str | None:
        return None if self.parameters.rpc_key or self.parameters.opencl_device else reason_no_device()

    @functools.cached_property
    def _labels(self) -> dict[Layer, str]:
        shrink, names = self.parameters.shrink, self.parameters.model
        suffix = f" reduced {shrink}x" if shrink > 1 else ""
        return {Layer.named(name, shrink): name + suffix if name in NAMED else name for name in names}

    def _name(self, layer: Layer) -> str:
        return self._labels.get(layer) or next((name for name in NAMED if Layer.named(name) == layer), str(layer))

    def _tasks(self, layer: Layer) -> Iterator[Task]:
        given = self.parameters
        for dtype, hierarchy in itertools.product(given.dtype, given.hierarchies):
            kernel = TextureConv((), layer, hierarchy, dtype, self._schedule, given.seed)
            yield Task(f"{self._name(layer)}, {dtype}, {hierarchy}", kernel, self.target)

    def _replayed(self) -> Iterator[Variant]:
        """Yield each log's best configuration in every hierarchy, since a log does not say which it was tuned for."""
        for (log, _), rows in self.logs[self.logs.status == "ok"].groupby(["log", "workload"], sort=False):
            best = rows.loc[rows.latency_ms.idxmin()]
            for task in self._tasks(best.layer):
                assert isinstance(task.kernel, TextureConv)
                sch = task.kernel.configured(json.loads(best.config))
                yield Variant(self.tasks.get(task.name, task), sch, f"from {log}")

    def _race(self, variants: list[Variant], rounds: int) -> dict[str, Measurement]:
        if self._no_driver:
            built = [each.name for each in variants if self.lowered(each.name).source]
            return {name: Measurement(name, evidence="compiled", comment=self._no_driver) for name in built}
        return race_kernels(self.spec, {each.name: (each.task.workload, each.sch.mod) for each in variants}, rounds)


def _logged_layer(workload: str) -> Layer:
    (_, chunks, height, width, lanes), (filter_chunks, _, size, _, _) = json.loads(workload.partition(" ")[2])[:2]
    return Layer(chunks * lanes, height, width, filter_chunks * lanes, size)
