"""The network benchmark: models by targets by dtypes by runtimes."""

import functools
import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import tvm
from scipy.stats import gmean

from workbench.common.errors import InputError, NoDeviceError, RunError, TrackerError, first_line
from workbench.common.files import slug
from workbench.common.operator_names import is_operator_name
from workbench.common.precisions import INT8
from workbench.common.statistics import Interval, verdict
from workbench.common.tables import number
from workbench.common.workers.worker import WorkerError
from workbench.compiler.backends.base import backend_for
from workbench.compiler.build import build
from workbench.compiler.network import Network
from workbench.compiler.pass_manager import optional_names
from workbench.compiler.plan import Plan
from workbench.compiler.planning import make_plan, require_precision
from workbench.compiler.records.record_files import choose_records
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.emulators import arm
from workbench.lab.devices.finding import find_device_spec, name_of
from workbench.lab.devices.opencl.drivers import device_facts
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.devices.toolchain import check_cuda
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import record_timelines
from workbench.lab.races.contenders import Contender, exported
from workbench.lab.races.peers import peer
from workbench.lab.races.race import race
from workbench.lab.timing.limits import Limits
from workbench.lab.timing.results import RATIO_COLUMNS, Measurement, ratios_to, results_table
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import NetworkBenchmark
from workbench.runtime.library import NDK, linker
from workbench.runtime.manifest import read_manifest
from workbench.runtime.program import Program
from workbench.runtime.targets import describe, is_native, parse_target, threads_of, triple_of
from workbench.studies import cuda_kernels, int8_loss, operator_alone, sizes
from workbench.studies.base import Study, compiler, dtype_of, import_model, in_precision, peer_dtype
from workbench.studies.wording import latency, slower_mode_findings, takes

if TYPE_CHECKING:
    from workbench.frontend.models.model import Model

OURS, BUFFERS, WITHOUT = "workbench", "workbench_buffers", "without "
SPEEDUP = ["speedup", "speedup_low", "speedup_high"]
LAYER_COLUMNS = ["cell", "workload", "variant", "target", "dtype", "layer", "family", "median_ms", "evidence"]


class NetworkStudy(Study[NetworkBenchmark]):
    @functools.cached_property
    def results(self) -> pd.DataFrame:
        table = self.run.saved("results")
        if len(table) and "verdict" not in table:  # the first release stored none
            table["verdict"] = [
                None if pd.isna(row[0]) else verdict(Interval(*row)) for row in table[SPEEDUP].to_numpy()
            ]
        return table

    @functools.cached_property
    def layers(self) -> pd.DataFrame:
        return self.run.saved("layers")

    @functools.cached_property
    def kernels(self) -> pd.DataFrame:
        return self.run.saved("kernels")

    @functools.cached_property
    def losses(self) -> pd.DataFrame:
        return self.run.saved("losses")

    @functools.cached_property
    def sweep(self) -> pd.DataFrame:
        return self.run.saved("sizes")

    def target_table(self) -> pd.DataFrame:
        rows = [
            (
                name if isinstance(name, str) else json.dumps(name),
                describe(target),
                triple_of(target),
                name_of(spec) if isinstance(spec, DeviceSpec) else f"not run: {spec}",
            )
            for name, target, spec in zip(self.parameters.target, self._targets, self._specs, strict=True)
        ]
        return pd.DataFrame(rows, columns=["given", "resolved", "host", "device"])

    def measure(self) -> pd.DataFrame:
        """Every cell of the grid. Those that an earlier attempt finished are kept."""
        given = self.parameters
        cells = list(enumerate(itertools.product(given.model, range(len(self._targets)), given.dtype)))
        errors: list[Exception] = []
        if self.run.has_moved and len(self.results):
            self.run.save("results_on_earlier_machine", self.results)
            self.results, self.layers, self.run.has_moved = self.results[:0], self.layers[:0], False
            self.run.save("results", self.results)
        finished = {cell for cell, rows in self._by_cell(self.results) if not (rows.status == "failed").any()}
        for name, ours in itertools.groupby(
            (each for each in cells if each[0] not in finished), lambda each: each[1][0]
        ):
            model: Model | None = None
            for cell, (_, index, dtype) in ours:
                self.run.step(f"{name} on {self._name(index)} in {dtype}", cell, len(cells))
                try:
                    model = model or import_model(name, given)
                    require_precision(dtype, self._targets[index])
                    own = in_precision(model, dtype, given, self.scratch / str(cell))
                    rows = self._cell(cell, own, index, dtype_of(own, dtype))
                    if given.sizes and isinstance(spec := self._specs[index], DeviceSpec):
                        swept = sizes.sweep(own, dtype, spec, given, self.scratch / "cell")
                        self.sweep = self._replace("sizes", self.sweep, cell, swept.assign(target=self._name(index)))
                except TrackerError:
                    raise
                except Exception as error:  # importers and code generators raise many kinds
                    errors.append(error)
                    failure = Measurement(OURS, "failed", comment=first_line(error))
                    rows = results_table([failure], name, self._name(index), dtype, 0)
                self.results = self._replace("results", self.results, cell, rows)
        if not (self.results.status == "ok").any():
            first = self.results.sort_values("status").iloc[0]
            kind = InputError if errors and isinstance(errors[0], InputError) else RunError
            raise kind(f"nothing could be run or built. {first.workload}, {first.variant}: {first.comment}")
        return self.results

    def ablation(self) -> pd.DataFrame:
        """For each pass in `without`: the time without it over the time with it, paired round by round."""
        rows = self._with_ratios()[self.results.variant.str.startswith(WITHOUT)]
        rows = rows.assign(without=rows.variant.str.removeprefix(WITHOUT))
        return rows[
            ["workload", "target", "dtype", "without", "median_ms", *RATIO_COLUMNS, "status", "evidence", "comment"]
        ]

    def findings(self) -> Iterator[str]:
        ok, fact = self._with_ratios()[self.results.status == "ok"], self.run.fact
        self.run.require_latest()
        yield from slower_mode_findings(ok)
        timed = ok[ok.evidence == "measured"]
        timed = timed.assign(
            ours=timed.groupby("cell").dtype.transform("first")
        )  # the peers run in float32 beside each
        for (target, dtype), rows in timed.groupby(["target", "ours"], sort=False):
            if len(ours := rows[rows.variant == OURS]):
                times = ", ".join(f"{row.workload} in {latency(row)} ms" for row in ours.itertuples())
                yield f"On {target}, in {dtype}, the workbench runs {times}."
            for name, others in rows.dropna(subset="ratio").groupby("variant", sort=False):
                who = f"the workbench {name}" if name.startswith(WITHOUT) else name
                each = "; on ".join(
                    f"{row.workload} {'it' if at else who} {takes(row)}" for at, row in enumerate(others.itertuples())
                )
                mean = (
                    number(fact(f"geometric mean: {name}, {target}, {dtype}", gmean(others.ratio)))
                    if len(others) > 2
                    else ""
                )
                yield f"On {each}." + f" The geometric mean is {mean}." * bool(mean)
        for row in (
            self.ablation()
            .query("status == 'skipped'")
            .drop_duplicates(["workload", "without", "comment"])
            .itertuples()
        ):
            if row.target in set(timed.target):
                yield f"{row.workload} is not timed without {row.without}: {row.comment}."
        yield from operator_alone.findings(ok, OURS)
        if any(self._is_stand_in(spec) for spec in self._specs):
            yield Caveat(
                "OpenCL kernels ran on a CPU driver. That checks them, but its times do not predict a phone's."
            )
        for row in ok[ok.evidence == "emulated"].itertuples():
            yield f"Emulated, and not timed: {row.workload} for {row.target} is within {row.error:.1g} of the source."
        if len(compiled := ok[ok.evidence == "compiled"]):
            yield f"Built and exported, but not run, for want of a device: {', '.join(compiled.target.unique())}."
        yield from cuda_kernels.findings(self.kernels, fact)
        yield from int8_loss.findings(int8_loss.summary(self.losses, self.results))
        yield from sizes.findings(self.sweep, self.parameters.vary)
        used = self.results.records.dropna().unique() if "records" in self.results else []
        yield f"Tuning records applied: {'; '.join(used)}." if len(used) else "No tuning records applied."
        for row in self.results[self.results.status == "failed"].itertuples():
            yield f"Failed: {row.workload}, {row.variant} on {row.target}: {row.comment}"

    def _with_ratios(self) -> pd.DataFrame:
        return self.results.rename(columns=dict(zip(SPEEDUP, RATIO_COLUMNS, strict=False)))

    @property
    def _comparisons(self) -> int:
        """In the whole grid, whose intervals hold together."""
        given, devices = self.parameters, sum(isinstance(spec, DeviceSpec) for spec in self._specs)
        variants = len(given.runtimes) - 1 + len(self._without) + any("texture" in each.keys for each in self._targets)
        return len(given.model) * (len(given.dtype) * variants + (INT8 in given.dtype)) * devices

    @functools.cached_property
    def _given_targets(self) -> list[tvm.target.Target]:
        return [resolve_target(target, self.parameters.threads) for target in self.parameters.target]

    @functools.cached_property
    def _without(self) -> tuple[str, ...]:
        passes = {each.name: each for target in self._given_targets for each in backend_for(target).passes}
        return optional_names(self.parameters.without, list(passes.values()), "without")

    @functools.cached_property
    def _specs(self) -> list[DeviceSpec | str]:
        """Each target's device, or the reason why there is none."""
        _ = self._without, choose_records(self.parameters.records)  # a bad name or file should show at once
        specs = [self._find(target) for target in self._given_targets]
        if self.parameters.rpc_key and not any(isinstance(spec, DeviceSpec) for spec in specs):
            raise RunError(str(specs[0]))
        return specs

    @functools.cached_property
    def _targets(self) -> list[tvm.target.Target]:
        """With the threads that their devices grant."""
        pairs = zip(self._specs, self._given_targets, strict=True)
        targets = [parse_target(spec.target) if isinstance(spec, DeviceSpec) else target for spec, target in pairs]
        self.run.note(target="\n".join(map(str, targets)), threads=threads_of(targets[0]))
        return targets

    def _find(self, target: tvm.target.Target) -> DeviceSpec | str:
        try:
            return find_device_spec(target, self.parameters, bool(self.parameters.threads), self.run.progress)
        except NoDeviceError as error:
            return error.reason
        except TrackerError:
            raise
        except RunError as error:  # the tracker's devices cannot run this target, but may run another
            return str(error)

    def _name(self, index: int) -> str:
        spec = self._specs[index]
        return name_of(spec) if isinstance(spec, DeviceSpec) else describe(self._targets[index])

    def _is_stand_in(self, spec: DeviceSpec | str) -> bool:
        local = isinstance(spec, DeviceSpec) and not spec.tracker and parse_target(spec.target).kind.name == "opencl"
        return local and device_facts(self.parameters.opencl_device).is_cpu

    def _cell(self, cell: int, model: "Model", index: int, dtype: str) -> pd.DataFrame:
        given, target, spec = self.parameters, self._targets[index], self._specs[index]
        variants: dict[str, tvm.target.Target] = {OURS: target} if OURS in given.runtimes else {}
        if variants and "texture" in target.keys and isinstance(spec, DeviceSpec) and given.run_networks:
            config = json.loads(str(target))
            variants[BUFFERS] = resolve_target(config | {"keys": [key for key in config["keys"] if key != "texture"]})
        programs, used = {}, {}
        for name, each in variants.items():
            programs[name], used[name] = self._compile(model, each, dtype)
        labels = {"workload": model.name, "target": self._name(index), "dtype": dtype}
        if programs and len(kernels := cuda_kernels.table_of(programs[OURS], **labels)):
            self.kernels = self._replace("kernels", self.kernels, cell, kernels)
        if programs and len(losses := int8_loss.table_of(model, programs[OURS], **labels)):
            self.losses = self._replace("losses", self.losses, cell, losses)
        flops = programs[OURS].flops if programs else make_plan(model.network, resolve_target()).flops
        peers = [name for name in given.runtimes if name != OURS]
        # A library for another machine is what the user came for, so it stays in the run folder.
        scratch, kept = (
            self.scratch / "cell",
            self.run.workspace / "libraries" / slug(model.name, describe(target), dtype),
        )
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        profiles: dict[str, Profile] = {}
        if isinstance(spec, DeviceSpec) and given.run_networks:
            folders = {
                name: program.export(kept if name == OURS and not is_native(target) else scratch / name)
                for name, program in programs.items()
            }
            contenders: list[Contender | Measurement] = [
                exported(name, folder, dtype) for name, folder in folders.items()
            ]
            contenders += [self._ablated(model, programs[OURS], folders[OURS], dtype, name) for name in self._without]
            if programs and model.original:
                in_floats = self._compile(model.in_float32(), target, "float32")[0]
                contenders.append(int8_loss.float_contender(in_floats, scratch / int8_loss.IN_FLOAT32))
            rows = race(
                [*contenders, *(peer(name, model, spec, scratch) for name in peers)],
                *(model.inputs, model.expected, spec, given.rounds),
            )
            if is_operator_name(model.name) and OURS in folders and rows[OURS].status == "ok":
                profiles[OURS] = Profile(
                    record_timelines([folders[OURS]], given.rounds, spec=spec)[0], Limits.unknown()
                )
            if given.per_layer or BUFFERS in folders:
                passed = {name: folder for name, folder in folders.items() if rows[name].status == "ok"}
                self._profile(cell, passed, spec, **labels)
        else:
            reason = spec if isinstance(spec, str) else "run_networks is off"
            rows = {
                name: self._without_device(program, kept, reason, isinstance(spec, str))
                for name, program in programs.items()
            }
            rows |= {
                name: Measurement(name, "skipped", comment=reason)
                for name in (*(WITHOUT + each for each in self._without), *peers)
            }
        table = results_table(rows.values(), model.name, self._name(index), dtype, flops)
        table.loc[table.variant.isin(peers), "dtype"] = peer_dtype(model)
        table.loc[table.variant == int8_loss.IN_FLOAT32, ["dtype", "error"]] = "float32", None
        speedups = ratios_to(rows.get(OURS), rows.values(), self._comparisons).set_axis([*SPEEDUP, "verdict"], axis=1)
        speedups.loc[table.variant == OURS] = None
        return operator_alone.with_operator_times(table.join(speedups), profiles).assign(
            records=table.variant.map(used)
        )

    def _compile(
        self, model: "Model", target: tvm.target.Target, dtype: str, disable: str = ""
    ) -> tuple[Program, str | None]:
        given = self.parameters
        chosen = choose_records(given.records, given.any_target, target if given.pretuned else None)

        def plan_of(network: Network) -> Plan:
            return chosen.plan(target, lambda own: make_plan(network, target, dtype, disable=disable, algorithms=own))

        tuned = chosen.schedules(plan := plan_of(model.network))
        program = model.checked(build(plan, tuned, model.example(dtype)), dtype, compiler(plan_of, chosen))
        used = f"{chosen.name}, to {len(tuned)} of {model.name}'s {len(plan.kernels)} kernels"
        return program, used if tuned or chosen.algorithms else None

    def _ablated(self, model: "Model", whole: Program, folder: Path, dtype: str, name: str) -> Contender | Measurement:
        if not any(each.name == name and each.optional for each in backend_for(whole.target).passes):
            return Measurement(WITHOUT + name, "skipped", comment="this target's compiler has no such pass")
        other = self._compile(model, whole.target, dtype, name)[0].export(self.scratch / "cell" / name)
        if read_manifest(other).identity == read_manifest(folder).identity:
            return Measurement(WITHOUT + name, "skipped", comment="the program is the same without it")
        return exported(WITHOUT + name, other, dtype)

    def _without_device(self, program: Program, folder: Path, reason: str, has_none: bool) -> Measurement:
        target, notes = program.target, [reason]
        if self.parameters.rpc_key and has_none:
            return Measurement(OURS, "failed", comment=reason)
        program.export(folder)
        if target.kind.name == "cuda":
            notes.append(check_cuda(program.source(), target.attrs["arch"]))
        if "android" in triple_of(target) and "ld.lld" in (linker(target) or [""])[0]:
            notes.append(f"linked with lld; set {NDK} to link with the NDK")
        if self.parameters.emulate:
            if not (obstacle := arm.reason_not_emulated(target)):
                try:
                    error = arm.emulate(folder)
                except WorkerError as failure:
                    return Measurement(OURS, "failed", comment=f"under qemu-aarch64: {failure}")
                return Measurement(OURS, evidence="emulated", error=error, comment="checked under qemu-aarch64")
            notes.append(obstacle)
        return Measurement(OURS, evidence="compiled", comment="; ".join(notes))

    def _profile(self, cell: int, folders: dict[str, Path], spec: DeviceSpec, **labels: str) -> None:
        if folders:
            timelines = record_timelines(list(folders.values()), self.parameters.rounds, plain=False, spec=spec)
            tables = [
                Profile(timeline, Limits.unknown()).calls.assign(variant=name, cell=cell, evidence="measured", **labels)
                for name, timeline in zip(folders, timelines, strict=True)
            ]
            self.layers = self._replace("layers", self.layers, cell, pd.concat(tables)[LAYER_COLUMNS])

    @staticmethod
    def _by_cell(table: pd.DataFrame) -> Any:
        return table.groupby("cell") if len(table) else []

    def _replace(self, name: str, table: pd.DataFrame, cell: int, rows: pd.DataFrame) -> pd.DataFrame:
        others = [table[table.cell != cell]] if len(table) else []
        table = pd.concat([*others, rows.assign(cell=cell)]).sort_values("cell", kind="stable", ignore_index=True)
        table = table.reindex(
            columns=[*dict.fromkeys([*table.columns, *([*SPEEDUP, "verdict"] if name == "results" else [])])]
        )
        self.run.save(name, table)
        return table
