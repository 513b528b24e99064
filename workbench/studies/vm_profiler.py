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
from workbench.lab.devices.device import Device
from workbench.lab.devices.finding import name_of
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.profile import LayerTimes, Profile, layer_difference
from workbench.lab.races.peers import EXACT_PRODUCTS, onnx_layer_times, peer
from workbench.lab.races.race import Contender, exported, race
from workbench.lab.timing.clock import Runner
from workbench.lab.timing.results import Measurement
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import VmProfiler
from workbench.runtime.arrays import aligned_copy
from workbench.runtime.example import Example
from workbench.runtime.manifest import EXAMPLE, read_manifest
from workbench.runtime.targets import describe
from workbench.studies import results as shared
from workbench.studies.base import ModelStudy, records_for
from workbench.studies.results import compared, dtype_of, latency

PROFILED, ONNX_RUNTIME = "end_to_end", "onnxruntime"
MEANINGS = {"unbound": "The variant unbound, whose weights arrive with each call,"}
LARGE_DRIFT = 0.15


class ProfilerStudy(ModelStudy[VmProfiler]):
    """One race times the whole programs. A separate profile says how each one's time divides among its kernels."""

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
        source, flops = self.source, self.profile.summary["flops"]
        table = shared.race_table(self._rows, PROFILED, source, name_of(self.spec), self.parameters.dtype, flops)
        table.loc[table.variant.isin(PRECISIONS), "dtype"] = table.variant.map(lambda name: dtype_of(source, name))
        if "one_thread" in self._rows:
            table.loc[table.variant == "one_thread", "target"] = describe(resolve_target(self.settings.target, 1))
        return shared.with_operator_times(table, self._profiles)

    def findings(self) -> Iterator[str]:
        summary, operators, results, fact = self.profile.summary, self.profile.operators, self.results(), self.run.fact
        (ours, *others), top = results[results.status == "ok"].itertuples(), operators.iloc[0]
        families = operators.groupby("family").share.sum().nlargest(2)
        shares = [f"{fact(f'share of {name}', share):.0%} goes to {name}" for name, share in families.items()]
        yield f"{self.source.name} takes {latency(ours)} ms. Of its kernels' time, {' and '.join(shares)}."
        yield from shared.operator_findings(results, PROFILED)
        for row in others:
            name = MEANINGS.get(row.variant, row.variant)
            yield f"{name} {compared(row, 'the profiled program', fact)}.{self._largest_loss(row.variant)}"
        roof = "" if np.isnan(top.roofline_share) else f" It runs at {top.roofline_share:.0%} of its roofline."
        yield (
            f"The slowest kernel, {top.kernel}, takes {top.share:.0%} of the time in {counted(top.calls, 'call')}. "
            f"Its first layer is {top.layer.partition(', ')[0]}.{roof}"
        )
        yield from shared.problem_findings(results)
        yield from shared.overhead_findings(self.profile, ours, fact)
        if len(slow := self.profile.fallbacks):
            count, share = fact("layers on the fallback", len(slow)), fact("their share", summary["fallback_share"])
            yield (
                f"{counted(count, 'layer')} ran on the fallback schedule, for {share:.1%} of the time. "
                f"The slowest is {slow.layer[0]}."
            )
        if tuned := (operators.schedule == "tuned").sum():
            kernels = counted(fact("tuned kernels", tuned), "kernel")
            yield f"{kernels} took a schedule from {self.settings.records.name}."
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
        names = (name for name in self.parameters.against if name != ONNX_RUNTIME and not self._reason_to_skip(name))
        return {PROFILED: self._export(PROFILED)} | {name: self._export(name) for name in names}

    def _export(self, variant: str) -> Path:
        source, settings = self.source, self.settings
        from workbench.frontend.compiling import compile  # slow to import, so a bad parameter shows first
        from workbench.frontend.models.sources import UnboundSource

        if variant == "unbound":  # its reference ignores the weights among its inputs, so only the race can check it
            source, settings = UnboundSource(source), replace(settings, records=RecordSet([]), check="later")
        elif variant == "untuned":
            settings = replace(settings, records=RecordSet([]))
        elif variant != PROFILED:
            target = resolve_target(settings.target, 1) if variant == "one_thread" else settings.target
            records = replace(records_for(target, self.parameters), asked_for=False)  # no warning if none fit
            settings = replace(settings, target=target, dtype=self._dtype(variant), records=records)
        self.run.progress(f"Compiling {variant}")
        program = compile(source, settings)
        if variant == PROFILED:
            program.export(self.run.workspace / "library")
        return program.export(self.scratch / variant)

    def _dtype(self, variant: str) -> str:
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
        if name == self.parameters.dtype or (name == "one_thread" and self.spec.threads == 1):
            return "it is the variant that was profiled"
        return ""

    @functools.cached_property
    def _profiles(self) -> dict[str, Profile]:
        folders = self._folders
        self.run.progress("Profiling")
        return shared.profiles_of(folders, self.parameters.rounds, self.spec, self.limits)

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
            return replace(contender, spec=DeviceSpec(read_manifest(folder).target))
        return replace(contender, open=open_with_weights, example=None) if name == "unbound" else contender

    def _largest_loss(self, name: str) -> str:
        if name != ONNX_RUNTIME:
            return ""
        if name not in self.differences:
            return " Its profiler failed, so its layers are not compared."
        worst = self.differences[name].dropna(subset="difference_ms").nlargest(1, "difference_ms")
        for row in worst[worst.verdict == SLOWER].itertuples():
            return f" The workbench loses most to it at {row.layer}, by an estimated {number(row.difference_ms)} ms."
        return ""

    def _difference_from_onnx_runtime(self) -> pd.DataFrame:
        """Its profiler cannot take turns with ours, so each side's layers are scaled to its time in the race."""
        from workbench.frontend.models.sources import TorchSource

        self.run.progress("Profiling ONNX Runtime")
        path, rounds = self.source.onnx_file(self.scratch), len(self.profile.timeline.duration_ms)
        by_module, exact = isinstance(self.source, TorchSource), EXACT_PRODUCTS in self._rows[ONNX_RUNTIME].comment
        theirs = onnx_layer_times(path, self.source.example(), self.spec.threads, rounds, by_module, exact)

        def scaled(name: str, side: LayerTimes) -> LayerTimes:
            scale = np.median(self._rows[name].samples_ms) / sum(np.median(times) for _, times in side)
            return [(layers, times * scale) for layers, times in side]

        ours = scaled(PROFILED, self.profile.layer_times())
        return layer_difference(ours, scaled(ONNX_RUNTIME, theirs), ONNX_RUNTIME).assign(evidence="modelled")
