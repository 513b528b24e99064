"""The profiler study: where a model's time goes, and how other variants differ layer by layer."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import tvm

from workbench.common.errors import RunError
from workbench.common.precisions import INT8, PRECISIONS
from workbench.common.statistics import SLOWER
from workbench.common.tables import counted, number
from workbench.common.workers.worker import WorkerError
from workbench.compiler.build import build
from workbench.compiler.network import Network
from workbench.compiler.plan import Plan
from workbench.compiler.planning import make_plan
from workbench.compiler.records.record_files import RecordSet, choose_records
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.device import Device, Runner
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.difference import LayerTimes, layer_difference
from workbench.lab.profiling.onnx_profile import onnx_layer_times
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import record_timelines
from workbench.lab.races.contenders import Contender, exported
from workbench.lab.races.peers import EXACT_PRODUCTS, peer
from workbench.lab.races.race import race
from workbench.lab.timing.results import Measurement, ratios_to, results_table
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import VmProfiler
from workbench.runtime.arrays import aligned_copy
from workbench.runtime.example import Example
from workbench.runtime.manifest import EXAMPLE, read_manifest
from workbench.runtime.program import Program
from workbench.runtime.targets import describe
from workbench.studies import operator_alone
from workbench.studies.base import ModelStudy, compiler, dtype_of
from workbench.studies.wording import latency, overhead_findings, slower_mode_findings, takes

PROFILED, ONNX_RUNTIME = "end_to_end", "onnxruntime"
MEANINGS = {"unbound": "unbound, whose weights arrive with each call,"}
LARGE_DRIFT = 0.15


class ProfilerStudy(ModelStudy[VmProfiler]):
    """Whole programs' times all come from one race. The profile, taken apart from it, says how they divide."""

    @functools.cached_property
    def records(self) -> RecordSet:
        given = self.parameters
        return choose_records(given.records, given.any_target, self.target if given.pretuned else None)

    @property
    def profile(self) -> Profile:
        """Of the model with its weights bound, taken in turns with each variant's."""
        return self._profiles[PROFILED]

    @functools.cached_property
    def differences(self) -> dict[str, pd.DataFrame]:
        found = {name: self.profile.difference(other, name) for name, other in list(self._profiles.items())[1:]}
        if ONNX_RUNTIME in self._rows and self._rows[ONNX_RUNTIME].samples_ms:
            with contextlib.suppress(WorkerError):  # the findings say that there is none
                found[ONNX_RUNTIME] = self._difference_from_onnx_runtime()
        return found

    def totals(self) -> pd.DataFrame:
        """Each variant's time in the race, divided as in its profile between the kernels and the call's overhead."""
        rows = []
        for name, each in self._profiles.items():
            summary = each.summary
            scale = np.median(self._rows[name].samples_ms or [np.nan]) / summary["end_to_end_ms"]
            times = {key: summary[key] * scale for key in ("kernel_sum_ms", "vm_overhead_ms", "end_to_end_ms")}
            rest = {
                key: summary[key] for key in ("kernel_share", "named_share", "peak_activation_mb", "packed_weights_mb")
            }
            rows.append({"variant": name, "calls": len(each.timeline.kernels)} | times | rest)
        return pd.DataFrame(rows).assign(evidence="measured")

    books = totals  # released notebooks call it so

    def results(self) -> pd.DataFrame:
        rows, flops = self._rows, self.profile.summary["flops"]
        table = results_table(rows.values(), self.model.name, self.device_name, self.dtype, flops)
        for row, name in enumerate(table.variant):
            if name == "one_thread":
                table.loc[row, "target"] = describe(self._target(name))
            table.loc[row, "dtype"] = dtype_of(self.model, "float32" if name == ONNX_RUNTIME else self._dtype(name))
        return operator_alone.with_operator_times(table.join(ratios_to(rows[PROFILED], rows.values())), self._profiles)

    def findings(self) -> Iterator[str]:
        summary, operators, fact = self.profile.summary, self.profile.operators, self.run.fact
        (ours, *others), top = self.results().itertuples(), operators.iloc[0]
        families = operators.groupby("family").share.sum().nlargest(2)
        shares = " and ".join(f"{fact(f'share of {name}', share):.0%} {name}" for name, share in families.items())
        yield f"{self.model.name} takes {latency(ours)} ms. Its kernels' time is {shares}."
        yield from operator_alone.findings(self.results(), PROFILED)
        for row in others:
            if row.status == "ok":
                yield f"{MEANINGS.get(row.variant, row.variant)} {takes(row)}.{self._largest_loss(row.variant)}"
            else:
                yield f"{row.variant} {row.status}: {row.comment}"
        yield (
            f"The slowest kernel, {top.kernel}, takes {top.share:.0%} in {counted(top.calls, 'call')}, starting at "
            f"{top.layer.partition(', ')[0]}"
            + ("." if np.isnan(top.roofline_share) else f", and runs at {top.roofline_share:.0%} of its roofline.")
        )
        yield from slower_mode_findings(self.results())
        yield from overhead_findings(self.profile, ours, fact)
        if len(slow := self.profile.fallbacks):
            count, share = fact("layers on the fallback", len(slow)), fact("their share", summary["fallback_share"])
            how_much = f"for {share:.1%} of the time, most at {slow.layer[0]}"
            yield f"{counted(count, 'layer')} ran on the fallback schedule, {how_much}."
        if tuned := (operators.schedule == "tuned").sum():
            yield f"{counted(fact('tuned kernels', tuned), 'kernel')} took a schedule from {self.records.name}."
        if not self.profile.timeline.in_place:
            yield Caveat(
                "On this device each kernel is timed alone, with warm caches, so the sum need not match the whole."
            )
        if abs((drift := summary["end_to_end_ms"] / ours.median_ms) - 1) > LARGE_DRIFT:
            times = number(fact("time in the profile over that in the race", drift))
            yield Caveat(
                f"While it was profiled, a call took {times} times as long as in the race. "
                "Trust the kernels' shares more than their milliseconds."
            )

    @functools.cached_property
    def _folders(self) -> dict[str, Path]:
        folders = {PROFILED: self._compile(PROFILED, self.scratch / PROFILED)}
        Program.load(folders[PROFILED]).export(self.run.workspace / "library")
        for name in self.parameters.against:
            if name != ONNX_RUNTIME and not self._reason_to_skip(name):
                folders[name] = self._compile(name, self.scratch / name)
        return folders

    @functools.cached_property
    def _profiles(self) -> dict[str, Profile]:
        folders = self._folders
        self.run.progress("Profiling")
        timelines = record_timelines(list(folders.values()), self.parameters.rounds, spec=self.spec)
        return {name: Profile(each, self.limits) for name, each in zip(folders, timelines, strict=True)}

    @functools.cached_property
    def _rows(self) -> dict[str, Measurement]:
        given, contenders = self.parameters, [self._contender(name) for name in (PROFILED, *self.parameters.against)]
        self.run.progress(f"Timing {', '.join([PROFILED, *given.against])}")
        rows = race(contenders, self.example.inputs, self.example.expected, self.spec, given.rounds)
        if rows[PROFILED].status != "ok":
            raise RunError(f"the program failed: {rows[PROFILED].comment}")
        return rows

    def _contender(self, name: str) -> Contender | Measurement:
        if name == ONNX_RUNTIME:
            return peer(name, self.model, self.spec, self.scratch)
        if name not in self._folders:
            return Measurement(name, "skipped", comment=self._reason_to_skip(name) or "")
        contender, count = exported(name, folder := self._folders[name], self._dtype(name)), len(self.example.inputs)

        def with_weights(device: Device) -> Runner:
            run, weights = (
                device.open(folder).run,
                list(map(aligned_copy, Example.load(folder / EXAMPLE).inputs[count:])),
            )
            return Runner(lambda *inputs: run(*inputs, *weights))

        if name == "one_thread":
            return dataclasses.replace(contender, spec=DeviceSpec(str(self._target(name))))
        return dataclasses.replace(contender, open=with_weights) if name == "unbound" else contender

    def _largest_loss(self, name: str) -> str:
        if name != ONNX_RUNTIME:
            return ""
        if name not in self.differences:
            return " Its profiler failed, so its layers are not compared."
        table = self.differences[name].dropna(subset="difference_ms").nlargest(1, "difference_ms")
        losses = (row for row in table.itertuples() if row.verdict == SLOWER)
        return "".join(
            f" We lose most to it at {row.layer}, by an estimated {number(row.difference_ms)} ms." for row in losses
        )

    def _reason_to_skip(self, name: str) -> str | None:
        if name == "unbound" and not self.model.network.params:
            return "the model has no named parameters to leave unbound"
        if name == "untuned" and not self._is_tuned():
            return "no records apply, so the model is untuned already"
        if name in ("one_thread", "unbound") and not self.spec.is_own_cpu:
            return "this variant runs only on this machine's own CPU"
        if name in PRECISIONS and self.parameters.dtype == INT8:
            return "a quantised model is another model; network_benchmark times it beside float32"
        if name == self.parameters.dtype or (name == "one_thread" and self.threads == 1):
            return "it is the variant that was profiled"
        return None

    def _is_tuned(self) -> bool:
        return any(kernel.schedule == "tuned" for kernel in read_manifest(self.scratch / PROFILED).kernels.values())

    def _dtype(self, variant: str) -> str:
        return variant if variant in PRECISIONS else self.parameters.dtype

    def _target(self, variant: str) -> tvm.target.Target:
        return resolve_target(self.target, 1) if variant == "one_thread" else self.target

    def _compile(self, variant: str, folder: Path) -> Path:
        network, inputs, dtype = self.model.network, self.model.inputs, self._dtype(variant)
        self.run.progress(f"Compiling {variant}")
        if variant == "unbound":  # the weights arrive with each call, so nothing can be folded or packed ahead
            weights = [
                np.ascontiguousarray(network.params[each.name])
                for each in network.module["main"].params
                if each.name in network.params
            ]
            network, inputs = dataclasses.replace(network, params={}), (*inputs, *weights)
        target, records = self._target(variant), self.records if variant == PROFILED else RecordSet([])

        def plan_of(network: Network) -> Plan:
            return records.plan(target, lambda algorithms: make_plan(network, target, dtype, algorithms=algorithms))

        tuned = records.schedules(plan := plan_of(network))
        program = build(plan, tuned, dataclasses.replace(self.model.example(dtype), inputs=inputs))
        return self.model.checked(program, dtype, compiler(plan_of, records)).export(folder)

    def _difference_from_onnx_runtime(self) -> pd.DataFrame:
        """Its profiler cannot run in turns with ours, so each side's layers are scaled to its time in the race."""
        self.run.progress("Profiling ONNX Runtime")
        path, example = self.model.onnx_file(self.scratch), self.model.example()
        rounds, by_module = len(self.profile.timeline.duration_ms), self.model.program is not None
        exact = self._rows[ONNX_RUNTIME].comment == EXACT_PRODUCTS
        theirs = onnx_layer_times(path, example, self.threads, rounds, by_module, exact)

        def scaled(name: str, side: LayerTimes) -> LayerTimes:
            scale = np.median(self._rows[name].samples_ms) / sum(np.median(times) for _, times in side)
            return [(layers, times * scale) for layers, times in side]

        table = layer_difference(
            scaled(PROFILED, self.profile.layer_times()), scaled(ONNX_RUNTIME, theirs), ONNX_RUNTIME
        )
        return table.assign(evidence="modelled")
