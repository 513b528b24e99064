"""A timeline as tables, by call and by kernel, and the difference between two profiles."""

import dataclasses
import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.common.errors import InputError
from workbench.common.files import write_atomically
from workbench.common.statistics import Interval, spread, verdict
from workbench.common.tables import counted, number
from workbench.common.validation import nearest
from workbench.compiler.graph.nodes import describe_shapes
from workbench.compiler.kernels.assembly import readable
from workbench.compiler.kernels.forms import COPY
from workbench.lab.explaining.explanation import Explanation, explain
from workbench.lab.profiling.timelines import Timeline
from workbench.lab.timing.limits import Limits, roofline_share
from workbench.runtime.checking import Arrays
from workbench.runtime.program import Program

# For each kernel call: the layers that it computes, and its milliseconds in each round.
LayerTimes = Sequence[tuple[Sequence[str], np.ndarray]]
DIFFERENCES = ["layer", "ours_ms", "other_ms", "difference_ms", "ratio", "variant"]
INTERVALS = ["difference_low_ms", "difference_high_ms", "ratio_low", "ratio_high", "verdict"]
SHOWN_KERNELS = 5


@dataclass(frozen=True, repr=False)
class Profile:
    """Where a program's time goes. `workbench.profile` returns one."""

    timeline: Timeline
    limits: Limits
    # For `explain`, which runs it again: the program and its inputs. None if it ran on another device.
    subject: tuple[Program, Arrays] | None = None

    def __repr__(self) -> str:
        operators, time = self.operators, number(self.summary["end_to_end_ms"])
        lines = [f"<Profile: {time} ms in {counted(len(self.timeline.kernels), 'kernel call')}. The slowest kernels:"]
        for row in operators.head(SHOWN_KERNELS).itertuples():
            layer = row.layer.partition(", ")[0]
            lines.append(f"{row.share:6.1%}  {number(row.total_ms)} ms  {row.kernel}, in the layer {layer!r}")
        return "\n".join([*lines, "`.operators` has them all>"])

    @property
    def calls(self) -> pd.DataFrame:
        """One row for each kernel call, in order."""
        timeline, sites = self.timeline, self._sites()
        return pd.DataFrame(
            {
                "kernel": timeline.kernels,
                "family": [timeline.manifest.kernels[name].family for name in timeline.kernels],
                "layer": [", ".join(layers) for layers, _ in sites],
                "shapes": [shapes for _, shapes in sites],
                "start_ms": np.median(timeline.start_ms, axis=0),
                "median_ms": np.median(timeline.duration_ms, axis=0) * self._scale,
            }
        )

    @property
    def operators(self) -> pd.DataFrame:
        """One row for each kernel, the slowest first."""
        rows, sites = [], self._sites()
        for name, calls in self.calls.groupby("kernel", sort=False):
            info, samples = self.timeline.manifest.kernels[name], self.timeline.kernel_ms(name) * self._scale
            time, flops, moved = Interval.of(samples), info.flops * len(calls), info.bytes * len(calls)
            peak, executed = self.limits.peak_of(info.family), info.executed_flops * len(calls) / time.median / 1e6
            share, bound = roofline_share(executed / peak, moved / time.median / 1e6 / self.limits.bandwidth_gb_s)
            rows.append(
                {
                    "kernel": name,
                    "layer": _joined(layer for call in calls.index for layer in sites[call][0]),
                    "family": info.family,
                    "shapes": calls.shapes.iloc[0],
                    "calls": len(calls),
                    "total_ms": time.median,
                    "low_ms": time.low,
                    "high_ms": time.high,
                    "spread": spread(samples),
                    "flops": flops,
                    "bytes": moved,
                    "gflops": flops / time.median / 1e6,
                    "executed_gflops": executed,
                    "roofline_share": share if info.bytes else np.nan,
                    "bound_by": bound if info.bytes else "",
                    "above_peak": info.flops > info.executed_flops and flops / time.median / 1e6 > peak,
                    "schedule": info.schedule,
                    "evidence": "measured",
                }
            )
        empty = pd.DataFrame(columns=["kernel", "layer", "calls", "total_ms", "flops", "gflops"])
        table = pd.DataFrame(rows) if rows else empty
        table.insert(4, "share", table.total_ms / table.total_ms.sum())
        return table.sort_values("total_ms", ascending=False, ignore_index=True)

    @property
    def fallbacks(self) -> pd.DataFrame:
        """The layers that ran on the fallback schedule, with their share of all kernels' time, the slowest first."""
        calls, kernels = self.calls, self.timeline.manifest.kernels
        slow = calls[np.array([kernels[name].schedule == "fallback" for name in calls.kernel], bool)]
        table = slow.groupby("layer", as_index=False).agg(
            operators=("family", _joined), calls=("kernel", "size"), total_ms=("median_ms", "sum")
        )
        table = table.assign(share=table.total_ms / calls.median_ms.sum(), evidence="measured")
        return table.sort_values("total_ms", ascending=False, ignore_index=True)

    @property
    def copy_share(self) -> float:
        """The share of the kernels' time that goes to changing layouts, padding and concatenating."""
        calls = self.calls
        return float(calls.median_ms[calls.family == COPY].sum() / max(calls.median_ms.sum(), 1e-12))

    @property
    def summary(self) -> dict[str, float]:
        timeline = self.timeline
        kernels, end_to_end = timeline.duration_ms.sum(axis=1), float(np.median(timeline.end_to_end_ms))
        named = [
            bool(layers) and not all(re.fullmatch(r"[lg]v\d*", layer) for layer in layers)
            for layers, _ in self._sites()
        ]
        share = self._kernel_share
        return {
            "kernel_sum_ms": min(share, 1) * end_to_end,
            "vm_overhead_ms": max(1 - share, 0) * end_to_end,
            "end_to_end_ms": end_to_end,
            "kernel_share": share,
            "named_share": float(timeline.duration_ms[:, named].sum() / max(kernels.sum(), 1e-9)),
            "fallback_share": float(self.fallbacks.share.sum()),
            "copy_share": self.copy_share,
            "flops": sum(timeline.manifest.kernels[name].flops for name in timeline.kernels),
            "peak_activation_mb": timeline.activation_bytes / 1e6,
            "packed_weights_mb": timeline.manifest.weight_bytes / 1e6,
            "output_error": timeline.error,
        } | dataclasses.asdict(self.limits)

    def layer_times(self) -> LayerTimes:
        durations = self.timeline.duration_ms.T * self._scale
        return [(layers, times) for (layers, _), times in zip(self._sites(), durations, strict=True)]

    def difference(self, other: "Profile", name: str = "other") -> pd.DataFrame:
        """Compare this profile with another, layer by layer. `name` goes in the column `variant`."""
        paired = self.timeline.recording == other.timeline.recording
        own = {
            layer
            for manifest in (self.timeline.manifest, other.timeline.manifest)
            for name, layers, _ in manifest.sites
            if manifest.kernels[name].schedule == "own"
            for layer in layers
        }

        def whole(layer: str) -> str:
            """A user's kernel that replaced a module is compared with all the layers inside that module."""
            return next((outer for outer in own if not outer or layer.startswith(f"{outer}.")), layer)

        ours, theirs = (
            [(list(map(whole, layers)), times) for layers, times in each.layer_times()] for each in (self, other)
        )
        return layer_difference(ours, theirs, name, paired)

    def code(self, kernel: str) -> dict[str, str]:
        """Return a kernel's scheduled TensorIR, and its assembly or GPU code."""
        function, library = self.timeline.manifest.kernel(kernel), self.timeline.manifest.build(kernel)
        if library.imports:
            return {"TensorIR": function.script(), "Device code": library.imports[0].inspect_source()}
        assembly = readable(library.inspect_source("asm"))
        body = re.search(r"^.*_compute_:$", assembly, re.MULTILINE)  # what comes before it checks the arguments
        return {"TensorIR": function.script(), "Assembly": assembly[body.start() :] if body else assembly}

    def explain(self, layer: str | None = None) -> Explanation:
        """Say what limits a kernel, and what to try.

        Args:
            layer: The name of a layer, which stands for its slowest kernel, or of a kernel. By default, the slowest.

        Raises:
            InputError: There is no such layer, or the program did not run on this machine's CPU.
        """
        if not self.subject:
            raise InputError("explain: it needs a program or a kernel that runs on this machine's CPU")
        calls = self.calls
        calls["names"] = [(*layers, kernel) for kernel, (layers, _) in zip(calls.kernel, self._sites(), strict=True)]
        named = calls[[layer is None or _is_among(layer, names) for names in calls.names]]
        if named.empty:
            known = sorted({name for names in calls.names for name in names})
            hint = f"; the nearest is {nearest(str(layer), known)!r}" if known else ""
            raise InputError(f"layer: the program has no layer or kernel {layer!r}{hint}")
        kernel = named.groupby("kernel").median_ms.sum().idxmax()
        return explain(*self.subject, kernel, calls.median_ms[calls.kernel == kernel].mean())

    def write_trace(self, path: str | Path) -> None:
        """Write the run with the median time in Chrome's trace format, which ui.perfetto.dev opens."""
        timeline, events = self.timeline, []
        typical = np.argsort(timeline.duration_ms.sum(axis=1))[len(timeline.duration_ms) // 2]
        starts_us, durations_us = timeline.start_ms[typical] * 1e3, timeline.duration_ms[typical] * 1e3
        for call, start, duration in zip(self.calls.itertuples(), starts_us, durations_us, strict=True):
            labels = {"name": call.layer or call.kernel, "cat": call.family}
            details = {"kernel": call.kernel, "shapes": call.shapes}
            events.append({"ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": duration, "args": details} | labels)
        write_atomically(Path(path), json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))

    @property
    def _kernel_share(self) -> float:
        """The share of a whole call that its kernels take. The two are paired by round, which cancels drift."""
        return float(np.median(self.timeline.duration_ms.sum(axis=1) / self.timeline.end_to_end_ms))

    @functools.cached_property
    def _scale(self) -> float:
        """The factor that makes the kernels' medians add up to their measured total.

        Each round delays a few kernels, and their medians leave those delays out.
        """
        timeline = self.timeline
        medians = sum(np.median(timeline.kernel_ms(name)) for name in set(timeline.kernels))
        together = min(self._kernel_share, 1) * np.median(timeline.end_to_end_ms)
        return float(together / medians) if timeline.in_place and medians and np.isfinite(together) else 1.0

    def _sites(self) -> list[tuple[tuple[str, ...], str]]:
        """Return each call's layers and shapes. Under control flow, those are all the layers that use its kernel."""
        timeline, sites = self.timeline, self.timeline.manifest.sites
        if [kernel for kernel, _, _ in sites] == timeline.kernels and timeline.manifest.in_order:
            return [(layers, shapes) for _, layers, shapes in sites]
        candidates: dict[str, list[str]] = defaultdict(list)
        for kernel, layers, _ in sites:
            candidates[kernel] += layers
        calls = zip(timeline.kernels, timeline.shapes, strict=True)
        return [
            (tuple(dict.fromkeys(candidates[name])), describe_shapes(shapes[:-1], shapes[-1])) for name, shapes in calls
        ]


def _is_among(layer: str, names: Sequence[str]) -> bool:
    """A module also stands for the layers inside it."""
    return any(name == layer or name.startswith(f"{layer}.") for name in names)


def _joined(layers: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(layers))


def layer_difference(ours: LayerTimes, theirs: LayerTimes, name: str, paired: bool = False) -> pd.DataFrame:
    """Compare two profiles by layer. Layers that either side fuses into one kernel are compared as one group."""
    parent: dict[str, str] = {}

    def root(layer: str) -> str:
        while parent.setdefault(layer, layer) != layer:
            layer = parent[layer]
        return layer

    # A module that is called in several places, such as a shared ReLU, would chain whole blocks together.
    uses: dict[str, set[str]] = defaultdict(set)
    for layers, _ in ours:
        for layer in layers[1:]:
            uses[layer].add(layers[0])
    for layers, _ in (*ours, *theirs):
        for layer in layers[1:]:
            if len(uses[layer]) <= 1:
                parent[root(layer)] = root(layers[0])
    groups: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for side, times in (("ours_ms", ours), ("other_ms", theirs)):
        for layers, samples in times:
            group = groups[root(layers[0]) if layers else "(unmatched)"]
            group[side] = group.get(side, 0) + samples
    rows = [{"layer": layer} | _compared(sides, paired, len(groups)) for layer, sides in groups.items()]
    return pd.DataFrame(rows, columns=[*DIFFERENCES, *INTERVALS]).assign(variant=name, evidence="measured")


def _compared(sides: dict[str, np.ndarray], paired: bool, comparisons: int) -> dict[str, Any]:
    row: dict[str, Any] = {side: np.median(samples) for side, samples in sides.items()}
    if len(sides) == 2:
        gap, ratio = (
            Interval.between(sides["ours_ms"], sides["other_ms"], how, paired, comparisons)
            for how in (np.subtract, np.divide)
        )
        row |= {"difference_ms": gap.median, "ratio": ratio.median}
        row |= dict(zip(INTERVALS, (gap.low, gap.high, ratio.low, ratio.high, verdict(ratio)), strict=True))
    return row
