"""The profiler study: where a model's time goes, and how other variants differ layer by layer."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.common.errors import RunError
from workbench.common.precisions import PRECISIONS, QUANTISED
from workbench.common.statistics import SLOWER
from workbench.common.tables import counted, number
from workbench.common.workers.worker import WorkerError
from workbench.compiler.records.record_files import RecordSet
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.finding import name_of
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.explaining.explanation import Explanation
from workbench.lab.profiling.profile import Profile, layer_difference
from workbench.lab.profiling.timelines import profiled
from workbench.lab.races.peers import EXACT_PRODUCTS, onnx_layer_times, peer
from workbench.lab.races.race import Contender, exported, race
from workbench.lab.timing.limits import IN_CACHE
from workbench.lab.timing.results import Measurement
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import VmProfiler
from workbench.runtime.manifest import read_manifest
from workbench.runtime.program import Program
from workbench.runtime.targets import describe
from workbench.studies import explanations
from workbench.studies import results as shared
from workbench.studies.base import ModelStudy, records_for
from workbench.studies.results import dtype_of
from workbench.studies.wording import against, device, latency, listing, named

PROFILED, ONNX_RUNTIME = "end_to_end", "onnxruntime"
VARIANTS = {name: f"it is in {name}" for name in PRECISIONS} | {
    "unbound": "it is when the weights arrive with each call",
    "untuned": "it is without tuning records",
    "one_thread": "it is on one thread",
}


class ProfilerStudy(ModelStudy[VmProfiler]):
    """One race times the whole programs and, in the same turns, each of their kernels."""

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

    @functools.cached_property
    def explanations(self) -> dict[str, Explanation]:
        """What limits each of the slowest kernels, if the program runs on this machine's CPU."""
        if not self.spec.is_own_cpu:
            return {}
        self.run.progress("Explaining the slowest kernels")
        profile = replace(self.profile, subject=(Program.load(self._folders[PROFILED]), self.source.inputs))
        slowest = profile.operators.kernel.head(self.parameters.top)
        return {name: why for name in slowest if (why := explanations.of(profile.explain, name))}

    def totals(self) -> pd.DataFrame:
        """Divide each variant's time between its kernels and a call's overhead."""
        summaries = [
            {"variant": name, "calls": len(each.timeline.kernels)} | each.summary
            for name, each in self._profiles.items()
        ]
        times = ["kernel_sum_ms", "vm_overhead_ms", "end_to_end_ms"]
        others = ["named_share", "peak_activation_mb", "packed_weights_mb"]
        return pd.DataFrame(summaries)[["variant", "calls", *times, *others]].assign(evidence="measured")

    def results(self) -> pd.DataFrame:
        source, flops = self.source, self.profile.summary["flops"]
        table = shared.race_table(self._rows, PROFILED, source, name_of(self.spec), self.parameters.dtype, flops)
        table.loc[table.variant.isin(PRECISIONS), "dtype"] = table.variant.map(lambda name: dtype_of(source, name))
        if "one_thread" in self._rows:
            table.loc[table.variant == "one_thread", "target"] = describe(resolve_target(self.settings.target, 1))
        return shared.with_operator_times(table, self._profiles)

    def findings(self) -> Iterator[str]:
        summary, operators, results, fact = self.profile.summary, self.profile.operators, self.results(), self.run.fact
        ours, *others = results[results.status == "ok"].itertuples()
        families = operators.groupby("family").share.sum().nlargest(2)
        shares = listing(
            f"{fact(f'share of {name}', share):.1%} goes to {name} kernels" for name, share in families.items()
        )
        rivals = [
            against(row, "the program", VARIANTS.get(row.variant) or named(row.variant), fact)
            for row in sorted(others, key=lambda row: row.variant != ONNX_RUNTIME)
        ]
        time = f"On {device(ours.target, fact)}, {self.source.name} takes {latency(ours)}."
        yield from (" ".join([time, f"Of its kernels' time, {shares}.", *rivals[:1]]), *rivals[1:])
        yield from shared.operator_findings(results, PROFILED)
        yield from self._loss_findings()
        yield self._slowest_finding(operators.iloc[0])
        yield from shared.problem_findings(results)
        yield from shared.overhead_findings(self.profile, ours, fact)
        if len(slow := self.profile.fallbacks):
            count, share = fact("layers on the fallback", len(slow)), fact("their share", summary["fallback_share"])
            yield (
                f"{counted(count, 'layer')} ran on the general fallback schedule, for {share:.1%} of the time. "
                f"The slowest is the one named “{slow.layer[0]}”."
            )
        if tuned := (operators.schedule == "tuned").sum():
            kernels = counted(fact("tuned kernels", tuned), "kernel")
            yield f"{kernels} took a schedule from {self.settings.records.name}."
        yield from shared.precision_findings(results, ours.dtype)
        if not self.profile.timeline.in_place:
            yield Caveat(
                "On this device each kernel is timed alone, with warm caches, so the sum need not match the whole."
            )

    def _slowest_finding(self, top: pd.Series) -> str:
        layer = self.run.fact("first layer of the slowest kernel", top.layer.partition(", ")[0])
        said = f"The slowest kernel is {top.kernel}, which computes the layer named “{layer}”"
        said += f"{' and others' if top.calls > 1 else ''}. It takes {top.share:.1%} of the time."
        if why := self.explanations.get(top.kernel):
            return f"{said} It is bound by {why.bound}." if why.bound else said
        if not 0 < top.roofline_share <= 1:  # above 1, the machine was slower while its peak was measured
            return said
        if top.bound_by == "memory":
            return f"{said} It uses {top.roofline_share:.0%} of the memory's bandwidth."
        cached = " Its operands come from the cache, faster than memory could send them." * (top.bound_by == IN_CACHE)
        return f"{said} It reaches {top.roofline_share:.0%} of the CPU's peak.{cached}"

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
            program.export(self.run.workspace / "library", in_parts=True)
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
        if name in PRECISIONS and self.parameters.dtype in QUANTISED:
            return "a quantised model is another model; network_benchmark times it beside float32"
        if name == self.parameters.dtype or (name == "one_thread" and self.spec.threads == 1):
            return "it is the variant that was profiled"
        return ""

    @functools.cached_property
    def _profiles(self) -> dict[str, Profile]:
        return shared.profiles_of(self._rows, self._folders, self.limits)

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
        folder = self._folders[name]
        contender = profiled(exported(name, folder, self._dtype(name)), folder)
        spec = DeviceSpec(read_manifest(folder).target) if name == "one_thread" else None
        return replace(contender, spec=spec, on_own_inputs=name == "unbound")

    def _loss_findings(self) -> Iterator[str]:
        if ONNX_RUNTIME in self.differences:
            worst = self.differences[ONNX_RUNTIME].dropna(subset="difference_ms").nlargest(1, "difference_ms")
            for row in worst[worst.verdict == SLOWER].itertuples():
                loss = f"about {number(row.difference_ms)} ms"
                yield f"The workbench loses most to ONNX Runtime in the layer named “{row.layer}”, by {loss}."
        elif ONNX_RUNTIME in self._rows and self._rows[ONNX_RUNTIME].samples_ms:
            yield "ONNX Runtime's profiler failed, so its layers are not compared."

    def _difference_from_onnx_runtime(self) -> pd.DataFrame:
        """Its profiler cannot take turns with ours, so its layers are scaled to its time in the race."""
        from workbench.frontend.models.sources import TorchSource

        self.run.progress("Profiling ONNX Runtime")
        path, rounds = self.source.onnx_file(), len(self.profile.timeline.duration_ms)
        by_module, exact = isinstance(self.source, TorchSource), EXACT_PRODUCTS in self._rows[ONNX_RUNTIME].comment
        theirs = onnx_layer_times(path, self.source.example(), self.spec.threads, rounds, by_module, exact)
        scale = np.median(self._rows[ONNX_RUNTIME].samples_ms) / sum(np.median(times) for _, times in theirs)
        theirs = [(layers, times * scale) for layers, times in theirs]
        return layer_difference(self.profile.layer_times(), theirs, ONNX_RUNTIME).assign(evidence="modelled")
