"""One cell of the network benchmark's grid: a model in one dtype on one target, against the other runtimes."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
import tvm

from workbench.common.errors import Cause, CheckError, first_line
from workbench.common.files import slug
from workbench.common.operator_names import is_operator_name
from workbench.common.workers.worker import WorkerError
from workbench.compiler.backends.base import backend_for
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend import compiling
from workbench.frontend.models.sources import Source
from workbench.lab.devices.emulators import arm
from workbench.lab.devices.finding import name_of
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.devices.toolchain import check_cuda
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import record_timelines
from workbench.lab.races.contenders import Contender, exported
from workbench.lab.races.peers import peer
from workbench.lab.races.race import race
from workbench.lab.timing.limits import Limits
from workbench.lab.timing.results import Measurement, ratios_to, results_table
from workbench.reports.parameters.declarations import NetworkBenchmark
from workbench.runtime.library import NDK, linker
from workbench.runtime.manifest import read_manifest
from workbench.runtime.program import Program
from workbench.runtime.targets import describe, is_native, triple_of
from workbench.studies import cuda_kernels, int8_loss, operator_alone, sizes
from workbench.studies.base import dtype_of, records_for

OURS, BUFFERS, WITHOUT = "workbench", "workbench_buffers", "without "
SPEEDUP = ["speedup", "speedup_low", "speedup_high", "verdict"]


@dataclass(frozen=True)
class Destination:
    """A target with its device, or with the reason why it has none."""

    target: tvm.target.Target
    spec: DeviceSpec | None = None
    reason: str = ""

    @property
    def name(self) -> str:
        return name_of(self.spec) if self.spec else describe(self.target)


@dataclass
class Cell:
    source: Source
    dtype: str
    where: Destination
    given: NetworkBenchmark
    without: tuple[str, ...]  # the passes to switch off, one at a time
    scratch: Path
    libraries: Path  # where a program for another machine is kept, since the user will want to deploy it
    _records: dict[str, str] = field(default_factory=dict)  # for each variant, the tuning records that it took
    _profiles: dict[str, Profile] = field(default_factory=dict)

    def measure(self, comparisons: int) -> dict[str, pd.DataFrame]:
        """Return the cell's rows for each of the run's tables. `comparisons` counts those of the whole grid."""
        given, source, spec = self.given, self.source, self.where.spec
        labels = {"workload": source.name, "target": self.where.name, "dtype": self.dtype}
        program, tables = self._compile(OURS) if OURS in given.runtimes else None, {}
        if program:
            tables["kernels"] = cuda_kernels.table_of(program, **labels)
            tables["losses"] = int8_loss.table_of(source, program, **labels)
        if spec and given.run_networks:
            folders = self._export(program) if program else {}
            rows = self._race(folders, spec)
            passed = {name: folder for name, folder in folders.items() if rows[name].status == "ok"}
            if is_operator_name(source.name) and OURS in passed:
                (timeline,) = record_timelines([passed[OURS]], given.rounds, spec=spec)
                self._profiles[OURS] = Profile(timeline, Limits.unknown())
            if passed and (given.per_layer or BUFFERS in folders):
                tables["layers"] = self._layers(passed, spec, labels)
        else:
            reason = self.where.reason or "run_networks is off"
            skipped = [*(WITHOUT + name for name in self.without), *self._peers]
            rows = {OURS: self._build_only(program, reason)} if program else {}
            rows |= {name: Measurement(name, "skipped", comment=reason) for name in skipped}
        if spec and given.sizes:
            swept = sizes.sweep(source, self._settings(self.where.target), spec, given, self.scratch)
            tables["sizes"] = swept.assign(target=self.where.name)
        flops = program.flops if program else compiling.plan_of(source, compiling.Settings(resolve_target())).flops
        return tables | {"results": self._results(rows, flops, comparisons)}

    @property
    def _peers(self) -> list[str]:
        return [name for name in self.given.runtimes if name != OURS]

    @property
    def _library(self) -> Path:
        return self.libraries / slug(self.source.name, describe(self.where.target), self.dtype)

    def _settings(self, target: tvm.target.Target) -> compiling.Settings:
        return compiling.Settings(target, self.dtype, records_for(target, self.given), cache=True)

    def _compile(self, variant: str, target: tvm.target.Target | None = None) -> Program:
        """Compile the model, and note which tuning records applied."""
        settings = self._settings(target or self.where.target)
        program = compiling.compile(self.source, settings)
        kernels, records = program.manifest.kernels.values(), settings.records
        tuned = sum(kernel.schedule == "tuned" for kernel in kernels)
        if tuned or records.algorithms:
            self._records[variant] = f"{records.name}, to {tuned} of {self.source.name}'s {len(kernels)} kernels"
        return program

    def _export(self, program: Program) -> dict[str, Path]:
        """Export the program. On a target with textures, also export one that uses only buffers."""
        target = self.where.target
        folders = {OURS: program.export(self.scratch / OURS if is_native(target) else self._library)}
        if "texture" in target.keys:
            keys = [str(key) for key in target.keys if key != "texture"]
            plain = resolve_target(json.loads(str(target)) | {"keys": keys})
            folders[BUFFERS] = self._compile(BUFFERS, plain).export(self.scratch / BUFFERS)
        return folders

    def _race(self, folders: dict[str, Path], spec: DeviceSpec) -> dict[str, Measurement]:
        source = self.source
        contenders: list[Contender | Measurement] = [exported(*each, self.dtype) for each in folders.items()]
        contenders += [self._without_pass(name, folders[OURS]) for name in self.without]
        if folders and source.original:
            floats = compiling.compile(source.original, replace(self._settings(self.where.target), dtype="float32"))
            contenders.append(int8_loss.float_contender(floats, self.scratch / int8_loss.IN_FLOAT32))
        contenders += [peer(name, source, spec, self.scratch) for name in self._peers]
        return race(contenders, source.inputs, source.expected, spec, self.given.rounds)

    def _without_pass(self, name: str, whole: Path) -> Contender | Measurement:
        if not any(each.name == name and each.optional for each in backend_for(self.where.target).passes):
            return Measurement(WITHOUT + name, "skipped", comment="this target's compiler has no such pass")
        try:
            program = compiling.compile(self.source, replace(self._settings(self.where.target), disabled=(name,)))
        except CheckError as error:
            return Measurement.of_failure(WITHOUT + name, Cause.WRONG, first_line(error))
        folder = program.export(self.scratch / name)
        if read_manifest(folder).identity == read_manifest(whole).identity:
            return Measurement(WITHOUT + name, "skipped", comment="the program is the same without it")
        return exported(WITHOUT + name, folder, self.dtype)

    def _layers(self, folders: dict[str, Path], spec: DeviceSpec, labels: dict[str, str]) -> pd.DataFrame:
        timelines = record_timelines(list(folders.values()), self.given.rounds, plain=False, spec=spec)
        calls = [Profile(each, Limits.unknown()).calls for each in timelines]
        table = pd.concat([each.assign(variant=name, **labels) for name, each in zip(folders, calls, strict=True)])
        return table[["workload", "variant", "target", "dtype", "layer", "family", "median_ms"]].assign(
            evidence="measured"
        )

    def _build_only(self, program: Program, reason: str) -> Measurement:
        """Export a program that will not be timed, and check it as far as this machine can."""
        target, notes = program.target, [reason]
        if self.given.rpc_key and not self.where.spec:
            return Measurement(OURS, "failed", comment=reason)
        program.export(self._library)
        if target.kind.name == "cuda":
            notes.append(check_cuda(program.source(), target.attrs["arch"]))
        if "android" in triple_of(target) and "ld.lld" in (linker(target) or [""])[0]:
            notes.append(f"linked with lld; set {NDK} to link with the NDK")
        if self.given.emulate and (obstacle := arm.reason_not_emulated(target)):
            notes.append(obstacle)
        elif self.given.emulate:
            try:
                error = arm.emulate(self._library)
            except WorkerError as failure:
                return Measurement(OURS, "failed", comment=f"under qemu-aarch64: {failure}")
            return Measurement(OURS, evidence="emulated", error=error, comment="checked under qemu-aarch64")
        return Measurement(OURS, evidence="compiled", comment="; ".join(notes))

    def _results(self, rows: dict[str, Measurement], flops: float, comparisons: int) -> pd.DataFrame:
        table = results_table(rows.values(), self.source.name, self.where.name, self.dtype, flops)
        table.loc[table.variant.isin(self._peers), "dtype"] = dtype_of(self.source)
        table.loc[table.variant == int8_loss.IN_FLOAT32, ["dtype", "error"]] = "float32", None
        speedups = ratios_to(rows.get(OURS), rows.values(), comparisons).set_axis(SPEEDUP, axis=1)
        speedups.loc[table.variant == OURS] = None
        table = operator_alone.with_operator_times(table.join(speedups), self._profiles)
        return table.assign(records=table.variant.map(self._records))
