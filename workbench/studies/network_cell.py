"""One cell of the network benchmark's grid: a model in one dtype on one target, against the other runtimes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import tvm

from workbench.common.errors import Cause, CheckError, InputError, RunError, first_line
from workbench.common.operator_names import is_operator_name
from workbench.common.workers.worker import WorkerError
from workbench.compiler.backends.base import backend_for
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend import compiling
from workbench.frontend.dynamic_shapes import with_ranges
from workbench.frontend.models.arguments import Exported
from workbench.frontend.models.quantisation_loss import layer_losses, loss
from workbench.frontend.models.sources import Source, TorchSource
from workbench.lab.devices.cuda import RESOURCES, check_cuda, program_resources
from workbench.lab.devices.emulators import arm
from workbench.lab.devices.finding import name_of
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.timelines import profiled
from workbench.lab.races.from_c import from_c
from workbench.lab.races.peers import peer
from workbench.lab.races.race import Contender, exported, race
from workbench.lab.timing.limits import Limits
from workbench.lab.timing.results import RATIO_COLUMNS, Measurement
from workbench.reports.parameters.declarations import NetworkBenchmark
from workbench.reports.runs.record import library_of
from workbench.runtime import nvrtc
from workbench.runtime.arrays import resized, shapes_of
from workbench.runtime.checking import Allowance, require_informative
from workbench.runtime.library import NDK, linker
from workbench.runtime.manifest import read_manifest
from workbench.runtime.program import Program
from workbench.runtime.runnable import reason_not_runnable
from workbench.runtime.targets import describe, triple_of
from workbench.studies.base import records_for
from workbench.studies.results import Rows, profiles_of, race_table, with_operator_times

FROM_C = "workbench_c"
OURS, BUFFERS, IN_FLOAT32, WITHOUT = "workbench", "workbench_buffers", "workbench_float32", "without "
SPEEDUP = ["speedup", "speedup_low", "speedup_high", "verdict"]
PROGRAM = ["workload", "target", "dtype"]
KERNEL_COLUMNS = ["cell", *PROGRAM, "kernel", "layers", "calls", "flops_share", *RESOURCES, "evidence"]
LAYER_COLUMNS = ["workload", "variant", "target", "dtype", "layer", "family", "median_ms"]
OUTPUT = "(output)"  # in the table of losses, the row of the whole network
AXES = {"batch": (0,), "sequence_length": (1,), "input_size": (2, 3)}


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
    folder: Path  # the run's. It keeps the program, to be deployed, or raced against a later run's
    asked: str  # the dtype to compile in. For a quantised file, `dtype` is the file's own
    _records: dict[str, str] = field(default_factory=dict)  # for each variant, the tuning records that it took

    def measure(self, comparisons: int) -> dict[str, pd.DataFrame]:
        """Return the cell's rows for each of the run's tables. `comparisons` counts those of the whole grid."""
        given, source, spec, target = self.given, self.source, self.where.spec, self.where.target
        labels = {"workload": source.name, "target": self.where.name, "dtype": self.dtype}
        program, tables, profiles = self._compile(OURS) if OURS in given.runtimes else None, {}, {}
        is_cuda = target.kind.name == "cuda" and nvrtc.knows(target.attrs["arch"])
        if program and program.manifest.kernels and is_cuda:
            kernels = program_resources(program).assign(**labels, evidence="compiled")
            tables["kernels"] = kernels.reindex(columns=KERNEL_COLUMNS)
        if program and source.original:
            tables["losses"] = self._losses(program, source.original).assign(**labels, evidence="measured")
        if spec and given.run_networks:
            folders = self._export(program) if program else {}
            by_layer, contenders = given.per_layer or BUFFERS in folders, self._contenders(folders)
            if by_layer or is_operator_name(source.name):
                contenders[: len(folders)] = [
                    profiled(exported(*each, self.dtype), each[1]) for each in folders.items()
                ]
            rows = self._race(source, contenders, spec, self.scratch)
            if (profiles := profiles_of(rows, folders, Limits())) and by_layer:
                calls = pd.concat(each.calls.assign(variant=name, **labels) for name, each in profiles.items())
                tables["layers"] = calls[LAYER_COLUMNS].assign(evidence="measured")
        else:
            reason = self.where.reason or "run_networks is off"
            skipped = [*(WITHOUT + name for name in self.without), *self._peers]
            rows = {OURS: self._build_only(program, reason)} if program else {}
            rows |= {name: Measurement(name, "skipped", comment=reason) for name in skipped}
        if spec and given.sizes:
            tables["sizes"] = self._sweep(spec)
        flops = program.flops if program else compiling.plan_of(source, compiling.Settings(resolve_target())).flops
        table = race_table(rows, OURS, source, self.where.name, self.dtype, flops, comparisons)
        table.loc[table.variant == IN_FLOAT32, ["dtype", "error"]] = "float32", None
        table.loc[table.variant == OURS, RATIO_COLUMNS] = None
        table = with_operator_times(table, profiles).assign(records=table.variant.map(self._records))
        return tables | {"results": table.rename(columns=dict(zip(RATIO_COLUMNS, SPEEDUP, strict=True)))}

    @property
    def _peers(self) -> list[str]:
        return [name for name in self.given.runtimes if name != OURS]

    @property
    def _library(self) -> Path:
        return self.folder / library_of(self.source.name, describe(self.where.target), self.dtype)

    def _settings(self, target: tvm.target.Target | None = None) -> compiling.Settings:
        target = target or self.where.target
        return compiling.Settings(target, self.asked, records_for(target, self.given), cache=True)

    def _compile(self, variant: str, target: tvm.target.Target | None = None) -> Program:
        """Compile the model, and note what the tuning records changed in it."""
        source, settings = self.source, self._settings(target)
        program = compiling.compile(source, settings)
        kernels, records = program.manifest.kernels.values(), settings.records
        if tuned := sum(kernel.schedule == "tuned" for kernel in kernels):
            self._records[variant] = f"{records.name}, to {tuned} of {source.name}'s {len(kernels)} kernels"
        elif records.algorithms:
            choices = compiling.plan_of(source, settings).choices.values()
            if any(choice.taken != choice.algorithms[0] for choice in choices):
                self._records[variant] = f"{records.name}, to {source.name}'s algorithms"
        return program

    def _export(self, program: Program) -> dict[str, Path]:
        """Export the program. On a target with textures, also export one that uses only buffers."""
        target = self.where.target
        folders = {OURS: program.export(self._library, in_parts=True)}
        if "texture" in target.keys:
            keys = [str(key) for key in target.keys if key != "texture"]
            plain = resolve_target(json.loads(str(target)) | {"keys": keys})
            folders[BUFFERS] = self._compile(BUFFERS, plain).export(self.scratch / BUFFERS)
        return folders

    def _contenders(self, folders: dict[str, Path]) -> list[Contender | Measurement]:
        contenders: list[Contender | Measurement] = [exported(*each, self.dtype) for each in folders.items()]
        contenders += [self._without_pass(name, folders[OURS]) for name in self.without]
        if folders and self.source.original:
            floats = compiling.compile(self.source.original, replace(self._settings(), dtype="float32"))
            assert floats.example  # it is checked on this, since the race's reference is the quantised model
            anything = (Allowance(np.inf, np.inf),) * len(floats.example.expected)
            contender = exported(IN_FLOAT32, floats.export(self.scratch / IN_FLOAT32))
            contenders.append(replace(contender, more_examples=(floats.example,), allowances=anything))
        return contenders

    def _race(self, source: Source, ours: Sequence[Contender | Measurement], spec: DeviceSpec, scratch: Path) -> Rows:
        peers = [
            self._from_c(source, spec, scratch) if name == FROM_C else peer(name, source, spec, scratch, self.dtype)
            for name in self._peers
        ]
        return race([*ours, *peers], source.inputs, source.expected, spec, self.given.rounds)

    def _from_c(self, source: Source, spec: DeviceSpec, scratch: Path) -> Contender | Measurement:
        if not spec.is_own_cpu:
            return Measurement(FROM_C, "skipped", comment="it is run only on this machine's CPU")
        try:
            return from_c(FROM_C, compiling.compile(source, self._settings()), scratch / FROM_C, self.dtype)
        except RunError as error:
            return Measurement.of_failure(FROM_C, Cause.BUILD, first_line(error))

    def _without_pass(self, name: str, whole: Path) -> Contender | Measurement:
        if not any(each.name == name and each.optional for each in backend_for(self.where.target).passes):
            return Measurement(WITHOUT + name, "skipped", comment="this target's compiler has no such pass")
        try:
            program = compiling.compile(self.source, replace(self._settings(), disabled=(name,)))
        except CheckError as error:
            return Measurement.of_failure(WITHOUT + name, Cause.WRONG, first_line(error))
        folder = program.export(self.scratch / name)
        if read_manifest(folder).identity == read_manifest(whole).identity:
            return Measurement(WITHOUT + name, "skipped", comment="the program is the same without it")
        return exported(WITHOUT + name, folder, self.dtype)

    def _losses(self, program: Program, original: Source) -> pd.DataFrame:
        """Return what each layer, and the output, loses to quantising."""
        source, inputs = self.source, self.source.held_out
        outputs = source.run(inputs) if reason_not_runnable(program.target) else program.run_afresh(*inputs)
        whole = pd.DataFrame({"layer": [OUTPUT], "loss": [loss(outputs, original.run(inputs))]})
        return pd.concat([layer_losses(source, original, inputs), whole], ignore_index=True)  # type: ignore[arg-type]

    def _sweep(self, spec: DeviceSpec) -> pd.DataFrame:
        """Race one program of varying shapes at each size. The other runtimes get fixed shapes, which suit them."""
        source, given, axes = self.source, self.given, AXES[self.given.vary]
        if any(each.ndim <= max(axes) for each in source.inputs):
            raise InputError(f"vary: {source.name}'s inputs have no {given.vary}")
        is_module = isinstance(source, TorchSource) and not isinstance(source.module, Exported)  # a file has its own
        dynamic = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)] * len(source.inputs) if is_module else None
        if not (varying := with_ranges(source, dynamic)).ranges:
            raise InputError(f"sizes: {source.name} has fixed shapes in {self.dtype}")
        program, tables = compiling.compile(varying, self._settings()), []
        ours = exported(OURS, program.export(self.scratch / "varying"), self.dtype)
        for size in sorted(given.sizes):
            shapes = ([size if axis in axes else n for axis, n in enumerate(each.shape)] for each in source.inputs)
            (self.scratch / str(size)).mkdir(exist_ok=True)
            sized = source.with_inputs(program.checked([*map(resized, source.inputs, shapes)]))
            require_informative(sized.expected)  # a single token id gives no second input to compare with
            contender = replace(ours, example=sized.example(self.dtype))
            rows = self._race(sized, [contender], spec, self.scratch / str(size))
            flops = program.manifest.at(shapes_of(sized.inputs)).flops
            tables.append(race_table(rows, OURS, source, self.where.name, self.dtype, flops).assign(size=size))
        return pd.concat(tables, ignore_index=True).assign(dtype=self.dtype)  # plots group the rows by our dtype

    def _build_only(self, program: Program, reason: str) -> Measurement:
        """Export a program that will not be timed, and check it as far as this machine can."""
        target, notes = program.target, [reason]
        if self.given.rpc_key and not self.where.spec:
            return Measurement(OURS, "failed", comment=reason)
        program.export(self._library, in_parts=True)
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
