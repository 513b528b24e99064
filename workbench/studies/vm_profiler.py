"""The profiler study: where a model's time goes, and how other variants differ layer by layer."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.common.errors import RunError
from workbench.common.precisions import INT8, PRECISIONS
from workbench.common.statistics import SLOWER
from workbench.common.tables import counted, number
from workbench.common.workers.worker import WorkerError
from workbench.compiler.records.record_files import RecordSet
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend import compiling
from workbench.frontend.models.sources import TorchSource, UnboundSource
from workbench.lab.devices.device import Device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.difference import LayerTimes, layer_difference
from workbench.lab.profiling.onnx_profile import onnx_layer_times
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import record_timelines
from workbench.lab.races.contenders import Contender, exported
from workbench.lab.races.peers import EXACT_PRODUCTS, peer
from workbench.lab.races.race import race
from workbench.lab.timing.clock import Runner
from workbench.lab.timing.results import Measurement, ratios_to, results_table
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import VmProfiler
from workbench.runtime.arrays import aligned_copy
from workbench.runtime.example import Example
from workbench.runtime.manifest import EXAMPLE, read_manifest
from workbench.runtime.targets import describe
from workbench.studies import operator_alone
from workbench.studies.base import ModelStudy, dtype_of, records_for
from workbench.studies.wording import compared, latency, overhead_findings, slower_mode_findings

PROFILED, ONNX_RUNTIME = "end_to_end", "onnxruntime"
MEANINGS = {"unbound": "The variant unbound, whose weights arrive with each call,"}
LARGE_DRIFT = 0.15


class ProfilerStudy(ModelStudy[VmProfiler]):
    """One race times the whole programs. A separate profile says how each one's time divides among its kernels."""

    @functools.cached_property
    def records(self) -> RecordSet:
        return records_for(self.target, self.parameters)

    @property
    def profile(self) -> Profile:
        """The profile of the model itself, with its weights bound as constants."""
        return self._profiles[PROFILED]

    @functools.cached_property
    def differences(self) -> dict[str, pd.DataFrame]:
        """For each variant, its layers' times beside the model's."""
        found = {name: self.profile.difference(each, name) for name, each in self._profiles.items() if name != PROFILED}
        if ONNX_RUNTIME in self._rows and self._rows[ONNX_RUNTIME].samples_ms:
            with contextlib.suppress(WorkerError):  # the findings say that its profiler failed
                found[ONNX_RUNTIME] = self._difference_from_onnx_runtime()
        return found

    def totals(self) -> pd.DataFrame:
        """Divide each variant's time in the race between its kernels and a call's overhead, as its profile does."""
        summaries = [
            {"variant": name, "calls": len(each.timeline.kernels)} | each.summary
            for name, each in self._profiles.items()
        ]
        table, times = pd.DataFrame(summaries), ["kernel_sum_ms", "vm_overhead_ms", "end_to_end_ms"]
        raced_ms = [np.median(self._rows[name].samples_ms or [np.nan]) for name in table.variant]
        table[times] = table[times].mul(raced_ms / table.end_to_end_ms, axis=0)
        others = ["kernel_share", "named_share", "peak_activation_mb", "packed_weights_mb"]
        return table[["variant", "calls", *times, *others]].assign(evidence="measured")

    def results(self) -> pd.DataFrame:
        rows, flops = self._rows, self.profile.summary["flops"]
        table = results_table(rows.values(), self.source.name, self.device_name, self.dtype, flops)
        table["dtype"] = [dtype_of(self.source, self._dtype(name)) for name in table.variant]
        if "one_thread" in rows:
            table.loc[table.variant == "one_thread", "target"] = describe(resolve_target(self.target, 1))
        return operator_alone.with_operator_times(table.join(ratios_to(rows[PROFILED], rows.values())), self._profiles)

    def findings(self) -> Iterator[str]:
        summary, operators, results, fact = self.profile.summary, self.profile.operators, self.results(), self.run.fact
        (ours, *others), top = results.itertuples(), operators.iloc[0]
        families = operators.groupby("family").share.sum().nlargest(2)
        shares = [f"{fact(f'share of {name}', share):.0%} goes to {name}" for name, share in families.items()]
        yield f"{self.source.name} takes {latency(ours)} ms. Of its kernels' time, {' and '.join(shares)}."
        yield from operator_alone.findings(results, PROFILED)
        for row in others:
            if row.status == "ok":
                name = MEANINGS.get(row.variant, row.variant)
                yield f"{name} {compared(row, 'the profiled program', fact)}.{self._largest_loss(row.variant)}"
            else:
                yield f"{row.variant} {row.status}: {row.comment}"
        roof = "" if np.isnan(top.roofline_share) else f" It runs at {top.roofline_share:.0%} of its roofline."
        yield (
            f"The slowest kernel, {top.kernel}, takes {top.share:.0%} of the time in {counted(top.calls, 'call')}. "
            f"Its first layer is {top.layer.partition(', ')[0]}.{roof}"
        )
        yield from slower_mode_findings(results)
        yield from overhead_findings(self.profile, ours, fact)
        if len(slow := self.profile.fallbacks):
            count, share = fact("layers on the fallback", len(slow)), fact("their share", summary["fallback_share"])
            yield (
                f"{counted(count, 'layer')} ran on the fallback schedule, for {share:.1%} of the time. "
                f"The slowest is {slow.layer[0]}."
            )
        if tuned := (operators.schedule == "tuned").sum():
            yield f"{counted(fact('tuned kernels', tuned), 'kernel')} took a schedule from {self.records.name}."
        if not self.profile.timeline.in_place:
            yield Caveat(
                "On this device each kernel is timed alone, with warm caches, so the sum need not match the whole."
            )
        drift = summary["end_to_end_ms"] / ours.median_ms
        if abs(drift - 1) > LARGE_DRIFT:
            times = number(fact("time in the profile over that in the race", drift))
            yield Caveat(
                f"While it was profiled, a call took {times} times as long as in the race. "
                "Trust the kernels' shares more than their milliseconds."
            )

    @functools.cached_property
    def _folders(self) -> dict[str, Path]:
        """The exported program of each variant that can be built."""
        source = self.source
        self.run.progress(f"Compiling {PROFILED}")
        program = compiling.compile(source, self.settings)
        program.export(self.run.workspace / "library")
        folders = {PROFILED: program.export(self.scratch / PROFILED)}
        for name in self.parameters.against:
            if name != ONNX_RUNTIME and not self._reason_to_skip(name):
                self.run.progress(f"Compiling {name}")
                variant = UnboundSource(source) if name == "unbound" else source
                folders[name] = compiling.compile(variant, self._settings_of(name)).export(self.scratch / name)
        return folders

    def _settings_of(self, variant: str) -> compiling.Settings:
        if variant == "unbound":  # its reference ignores the weights among its inputs, so only the race can check it
            return replace(self.settings, records=RecordSet([]), check="later")
        if variant == "untuned":
            return replace(self.settings, records=RecordSet([]))
        target = resolve_target(self.target, 1) if variant == "one_thread" else self.target
        records = replace(records_for(target, self.parameters), asked_for=False)  # no warning if none fit a variant
        return replace(self.settings, target=target, dtype=self._dtype(variant), records=records)

    def _dtype(self, variant: str) -> str:
        if variant == ONNX_RUNTIME:
            return "float32"
        return variant if variant in PRECISIONS else self.parameters.dtype

    def _reason_to_skip(self, name: str) -> str:
        kernels = read_manifest(self.scratch / PROFILED).kernels.values()
        if name == "unbound" and not self.source.network.params:
            return "the model has no named parameters to leave unbound"
        if name == "untuned" and not any(kernel.schedule == "tuned" for kernel in kernels):
            return "no records apply, so the model is untuned already"
        if name in ("one_thread", "unbound") and not self.spec.is_own_cpu:
            return "this variant runs only on this machine's own CPU"
        if name in PRECISIONS and self.parameters.dtype == INT8:
            return "a quantised model is another model; network_benchmark times it beside float32"
        if name == self.parameters.dtype or (name == "one_thread" and self.threads == 1):
            return "it is the variant that was profiled"
        return ""

    @functools.cached_property
    def _profiles(self) -> dict[str, Profile]:
        folders = self._folders
        self.run.progress("Profiling")
        timelines = record_timelines(list(folders.values()), self.parameters.rounds, spec=self.spec)
        return {name: Profile(each, self.limits) for name, each in zip(folders, timelines, strict=True)}

    @functools.cached_property
    def _rows(self) -> dict[str, Measurement]:
        names = [PROFILED, *self.parameters.against]
        contenders = [self._contender(name) for name in names]
        self.run.progress(f"Timing {', '.join(names)}")
        rows = race(contenders, self.source.inputs, self.source.expected, self.spec, self.parameters.rounds)
        if rows[PROFILED].status != "ok":
            raise RunError(f"the program failed: {rows[PROFILED].comment}")
        return rows

    def _contender(self, name: str) -> Contender | Measurement:
        if name == ONNX_RUNTIME:
            return peer(name, self.source, self.spec, self.scratch)
        if name not in self._folders:
            return Measurement(name, "skipped", comment=self._reason_to_skip(name))
        folder, inputs = self._folders[name], len(self.source.inputs)

        # A closure reaches the worker by value. A function of this module would make the worker import PyTorch.
        def open_with_weights(device: Device) -> Runner:
            run = device.open(folder).run
            weights = [aligned_copy(array) for array in Example.load(folder / EXAMPLE).inputs[inputs:]]
            return Runner(lambda *arrays: run(*arrays, *weights))

        contender = exported(name, folder, self._dtype(name))
        if name == "one_thread":
            return replace(contender, spec=DeviceSpec(str(self._settings_of(name).target)))
        return replace(contender, open=open_with_weights) if name == "unbound" else contender

    def _largest_loss(self, name: str) -> str:
        if name != ONNX_RUNTIME:
            return ""
        if name not in self.differences:
            return " Its profiler failed, so its layers are not compared."
        for row in self.differences[name].dropna(subset="difference_ms").nlargest(1, "difference_ms").itertuples():
            if row.verdict == SLOWER:
                return (
                    f" The workbench loses most to it at {row.layer}, by an estimated {number(row.difference_ms)} ms."
                )
        return ""

    def _difference_from_onnx_runtime(self) -> pd.DataFrame:
        """Its profiler cannot take turns with ours, so each side's layers are scaled to its time in the race."""
        self.run.progress("Profiling ONNX Runtime")
        path, rounds = self.source.onnx_file(self.scratch), len(self.profile.timeline.duration_ms)
        by_module, exact = isinstance(self.source, TorchSource), self._rows[ONNX_RUNTIME].comment == EXACT_PRODUCTS
        theirs = onnx_layer_times(path, self.source.example(), self.threads, rounds, by_module, exact)

        def scaled(name: str, side: LayerTimes) -> LayerTimes:
            scale = np.median(self._rows[name].samples_ms) / sum(np.median(times) for _, times in side)
            return [(layers, times * scale) for layers, times in side]

        ours = scaled(PROFILED, self.profile.layer_times())
        return layer_difference(ours, scaled(ONNX_RUNTIME, theirs), ONNX_RUNTIME).assign(evidence="modelled")
