"""The HVX study: element-wise schedules on Hexagon, counted under an emulator and timed on a CPU."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tvm import s_tir

from workbench.common.errors import CheckError, InputError, LimitError, RunError, first_line
from workbench.common.files import slug, write_atomically
from workbench.common.host import core_count
from workbench.common.tables import counted, number, write_table
from workbench.common.validation import nearest
from workbench.compiler.kernels import hvx
from workbench.compiler.kernels.assembly import HVX_KINDS, InnerLoop, innermost_loops
from workbench.compiler.kernels.hvx.products import packet_bound
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.emulators import hexagon
from workbench.lab.devices.finding import find_device_spec, name_of
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.explaining.packets import PacketExplanation, explain_packets
from workbench.lab.own_kernels.checked import CheckedKernel
from workbench.lab.timing.results import RESULT_COLUMNS
from workbench.lab.trials.races import race_kernels
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import HvxElementwise
from workbench.reports.session.run import Run
from workbench.runtime.targets import parse_target
from workbench.studies.base import SetBy, Study

Schedule = Callable[[s_tir.Schedule, Any, int], None]  # takes the loop over elements, and the lanes of a vector
EMULATOR_SECONDS = 20
COUNTS = ["packets", "instructions", "hvx_instructions", "loop_packets", *HVX_KINDS]
RATIOS = ["packets_per_vector", "bound", "over_bound", "loop_packets_per_vector"]
PRODUCT_COLUMNS = ["workload", "variant", "evidence", "packets", "bound", "over_bound"]
PRODUCT_COLUMNS += ["loop_packets", "loop_multiplies", "spills"]
ORIGINAL_STATUS = {"ok": "OK", "failed": "FAIL", "skipped": "SKIP"}


@dataclass(frozen=True)
class Configuration:
    """One point of the sweep. `architecture` is empty where the kernel is for a CPU."""

    operator: str
    dtype: str
    schedule: str
    mem_scope: str
    vectors: float
    architecture: str
    auto_vectorise: bool
    alignment: int
    may_alias: bool

    @property
    def elements(self) -> int:
        return max(round(self.vectors * hvx.VECTOR_BYTES / np.dtype(self.dtype).itemsize), 1)

    @property
    def workload(self) -> str:
        return f"{self.operator}, {self.vectors:g} vectors"

    @property
    def variant(self) -> str:
        switches = {"vtcm": "vtcm" in self.mem_scope, "auto-vectorised": self.auto_vectorise}
        chosen = [name for name, is_on in (switches | {"may alias": self.may_alias}).items() if is_on]
        return ", ".join([self.schedule, f"aligned to {self.alignment}", *chosen])

    @property
    def name(self) -> str:
        return f"{self.workload}, {self.dtype}, {self.variant}, {self.architecture}"

    @property
    def labels(self) -> dict[str, Any]:
        return asdict(self) | {name: getattr(self, name) for name in ("workload", "variant", "name", "elements")}


class HvxStudy(Study[HvxElementwise]):
    results = SetBy[pd.DataFrame]("sweep")

    def __init__(self, run: Run, operators: Mapping[str, hvx.Operator], schedules: Mapping[str, Schedule]) -> None:
        super().__init__(run)
        self._operators, self._schedules = operators, schedules
        self._counted: list[dict[str, Any]] = []

    @functools.cached_property
    def configurations(self) -> dict[str, Configuration]:
        given = self.parameters
        for parameter, known in (("operators", list(self._operators)), ("schedules", list(self._schedules))):
            if unknown := [name for name in getattr(given, parameter) if name not in known]:
                raise InputError(f"{parameter}: unknown {unknown[0]!r}; the nearest is {nearest(unknown[0], known)!r}")
        return {each.name: each for each in itertools.starmap(Configuration, itertools.product(*given.axes()))}

    def sweep(self) -> pd.DataFrame:
        """Build and emulate every configuration. A resumed run starts over, since its schedules may have changed."""
        configurations, batch = list(self.configurations.values()), 16 * core_count()
        _ = self._spec  # a bad device should show before the sweep
        self.run.note(target="\n".join(str(hvx.hexagon_target(name, False)) for name in self.parameters.architectures))
        self.run.remove("configurations")  # an earlier schedule's code
        self._counted, pool = [], ThreadPoolExecutor(core_count())
        try:
            for start in range(0, len(configurations), batch):
                some = configurations[start : start + batch]
                kernels = [self._kernel(each) for each in some]  # this forks, so no other thread may be at work
                for row in pool.map(self._count, some, kernels):
                    self._counted.append(row)
                    done, total = len(self._counted), len(configurations)
                    self.run.step(f"{done} of {total} configurations", done, total)
        finally:
            self.results = _table(self._counted)  # an interrupt keeps what was counted
            self.run.save("results", self.results)
            pool.shutdown(cancel_futures=True)
        if not any(row["status"] == "ok" for row in self._counted):
            raise RunError(f"no configuration could be built and run. The first: {self._counted[0]['comment']}")
        return self.results

    def time_on_device(self) -> pd.DataFrame:
        """Time the same schedules on `target`. A CPU has no VTCM and its own vectoriser, so those axes do not vary."""
        if not self._spec:
            return _table([])
        chosen = self.configurations
        if self.parameters.target != "hexagon":
            fixed: Any = {"mem_scope": "global", "architecture": "", "auto_vectorise": True, "alignment": 64}
            chosen = {each.name: each for each in (replace(one, **fixed, may_alias=False) for one in chosen.values())}
        candidates = {
            name: (kernel.task.workload, kernel.sch.mod)
            for name, each in chosen.items()
            if isinstance(kernel := self._kernel(each, self._spec), CheckedKernel)  # else the sweep's row says why
        }
        self.run.progress(f"Timing {len(candidates)} kernels on {name_of(self._spec)}")
        rows = []
        for name, timed in race_kernels(self._spec, candidates, self.parameters.rounds).items():
            each, times = chosen[name], timed.samples_ms or [np.nan]
            row = timed.row(each.workload, name_of(self._spec), each.dtype, each.elements) | each.labels
            variant = each.variant if each.architecture else each.schedule
            rows.append(row | {"variant": variant, "min_ms": min(times), "max_ms": max(times)})
        self.results = _table([*self._counted, *rows])
        self.run.save("results", self.results)
        return _table(rows)

    def modelled(self) -> pd.DataFrame:
        """Return a lower bound on each emulated kernel's time, at one packet a cycle."""
        rows = self.results[self.results.evidence == "emulated"]
        time_us = rows.packets.astype(float) / self.parameters.clock_ghz / 1e3
        kept = ["workload", "variant", "target", "operator", "dtype", "schedule", "vectors", "bound", "auto_vectorise"]
        return rows[kept].assign(latency_us=time_us, gops=rows.elements / time_us / 1e3, evidence="modelled")

    def write_original_table(self) -> None:
        """Write hvx.tsv, whose first columns are those of TVM's former benchmark."""
        rows, numbers = self.results, {name: number for number, name in enumerate(self._schedules, start=1)}
        first = {"dtype": rows.dtype, "sched_type": rows.schedule.map(numbers), "mem_scope": rows.mem_scope}
        first |= {"num_vecs_per_tensor": rows.vectors.map("{:g}".format), "status": rows.status.map(ORIGINAL_STATUS)}
        first |= {f"{name}(µsec)": rows[f"{name}_ms"] * 1e3 for name in ("median", "min", "max")}
        rest = ["comment", "evidence", "target", "operator", "schedule", "auto_vectorise", "alignment", "may_alias"]
        write_table(self.run.workspace / "hvx.tsv", pd.DataFrame(first).join(rows[[*rest, *COUNTS[:4]]]))

    def code(self, name: str) -> dict[str, str]:
        """Return a configuration's inner loop and lowered IR, by their titles."""
        folder = self._folder(self.configurations[name])
        if not (folder / hexagon.ASSEMBLY).exists():
            return {"Not built": self.results[self.results.name == name].comment.iloc[0]}
        assembly = (folder / hexagon.ASSEMBLY).read_text()
        loop = _storing_loop(assembly)
        first = {"Inner loop": loop.text} if loop else {"Assembly, without a loop": assembly}
        return first | {"Lowered IR": (folder / hexagon.LOWERED).read_text()}

    def headline(self) -> pd.DataFrame:
        """Return the rows that the findings describe: the first operator and dtype, at the largest size."""
        evidence = self.results.evidence
        rows = self.results[evidence == ("emulated" if (evidence == "emulated").any() else "compiled")]
        if rows.empty:
            return rows
        rows = rows[(rows.operator == rows.operator.iloc[0]) & (rows.dtype == rows.dtype.iloc[0])]
        return rows[rows.vectors == rows.vectors.max()]

    def extremes(self) -> dict[str, str]:
        """Name the best and the worst configuration among the headline's rows."""
        rows = self.headline()
        cost = rows.packets_per_vector.fillna(rows.loop_packets_per_vector).dropna()
        return {"best": rows.name[cost.idxmin()], "worst": rows.name[cost.idxmax()]} if len(cost) else {}

    def explanations(self) -> dict[str, PacketExplanation]:
        """Explain the inner loops of the headline's rows, the best first. Loops that are alike appear once."""
        rows = self.headline().dropna(subset="loop_packets").sort_values("loop_packets_per_vector", kind="stable")
        found = {}
        for row in rows.drop_duplicates(["loop_packets", *HVX_KINDS]).itertuples():
            if loop := _storing_loop((self._folder(self.configurations[row.name]) / hexagon.ASSEMBLY).read_text()):
                found[row.variant] = explain_packets(loop)
        return found

    def findings(self) -> Iterator[str]:
        rows, counts = self.headline().dropna(subset="packets"), self.results.evidence.value_counts()
        fact, total = self.run.fact, counted(self.run.fact("configurations", len(self.configurations)), "configuration")
        failed = self.results[self.results.status == "failed"]
        answer = []
        if len(failed):  # a wrong schedule has no packets to compare, but a reader must learn of it first
            count, first = counted(fact("failed", len(failed)), "configuration"), failed.iloc[0]
            answer.append(f"{count} failed. The first is “{first['name']}”: {first.comment.rstrip('.')}.")
        if len(rows):
            best, worst = (rows.loc[at] for at in (rows.packets.idxmin(), rows.packets.idxmax()))
            answer.append(
                f"Under the emulator, the best schedule for {best['dtype']} {best.operator} is “{best.variant}”. "
                f"It takes {number(best.packets_per_vector)} packets for each vector, "
                f"and the fewest possible is {best.bound:g}."
            )
            if worst.packets > best.packets:
                code = "" if worst.hvx_instructions else " does not use HVX at all, and"
                times = number(fact("the worst's packets over the best's", worst.packets / best.packets))
                answer.append(f"The worst, “{worst.variant}”,{code} takes {times} times as many packets.")
        yield from filter(None, [" ".join(answer[:2]), *answer[2:]])
        for variant, why in list(self.explanations().items())[:1]:
            yield f"The tightest inner loop is that of “{variant}”. {why.advice}"
        causes = {"64-byte alignment": rows.alignment == 64, "tensors that may overlap": rows.may_alias.astype(bool)}
        for words, has_it in causes.items():
            with_it, without = rows.packets[has_it], rows.packets[~has_it]
            if len(with_it) and len(without):
                times = number(fact(f"packets with {words}, over those without", with_it.min() / without.min()))
                yield f"If the compiler must allow for {words}, the best schedule takes {times} times as many packets."
        ran, compiled = counts.get("emulated", 0), self.results[self.results.evidence == "compiled"]
        if ran:
            yield f"{fact('emulated', ran)} of {total} ran under QEMU and matched numpy bit for bit."
        for comment, same in compiled.groupby("comment"):
            count = counted(fact(f"compiled only: {comment}", len(same)), "configuration")
            yield f"For {count}, only the inner loops were counted, from the assembly: {comment}."
        if len(skipped := self.results[self.results.status == "skipped"]):
            count = counted(fact("skipped", len(skipped)), "configuration")
            yield f"{count} could not run. The first is “{skipped.name.iloc[0]}”: {skipped.comment.iloc[0]}."
        yield Caveat("The emulator has no stalls or caches, so packet counts show no gain from VTCM or prefetching.")

    @functools.cached_property
    def _spec(self) -> DeviceSpec | None:
        given = self.parameters
        if given.target == "hexagon" and not given.rpc_key:
            raise InputError("target: `hexagon` needs the rpc_key of a Hexagon server")
        if given.target is None:
            if given.rpc_key:
                raise InputError("target: with an rpc_key, name the server's CPU, or `hexagon`")
            return None
        is_hexagon = given.target == "hexagon"
        target = hvx.hexagon_target(given.architectures[0], False) if is_hexagon else resolve_target(given.target)
        if target.kind.name != "llvm":
            raise InputError(f"target: must be a CPU, got {given.target!r}")
        return replace(find_device_spec(target, given, False, self.run.progress), own_clock=True)

    def _kernel(self, each: Configuration, spec: DeviceSpec | None = None) -> CheckedKernel | Exception:
        """Return an unchecked kernel for the device of `spec` or else the emulator, or the error that prevents one."""
        operator, lanes = self._operators[each.operator], hvx.VECTOR_BYTES // np.dtype(each.dtype).itemsize

        def schedule(sch: s_tir.Schedule) -> None:
            self._schedules[each.schedule](sch, sch.get_loops(sch.get_sblock("result"))[0], lanes)

        try:
            size = (operator.inputs + 1) * each.elements * np.dtype(each.dtype).itemsize
            if "vtcm" in each.mem_scope and size > (capacity := hvx.vtcm_bytes(each.architecture)):
                raise LimitError(f"the tensors take {size:,} bytes, and {each.architecture} has {capacity:,} of VTCM")
            if each.architecture:
                target = str(hvx.hexagon_target(each.architecture, each.auto_vectorise))
                spec = replace(spec, target=target) if spec else DeviceSpec(target, emulated=True)
            assert spec
            function = hvx.workload(operator, each.dtype, each.elements, each.mem_scope, each.alignment, each.may_alias)
            inputs = hvx.operands(operator, each.dtype, each.elements, self.parameters.seed)
            settings = parse_target(spec.target), spec, inputs, 0, EMULATOR_SECONDS, hvx.PIPELINE
            return CheckedKernel.prepare(function, schedule, operator.reference, *settings)
        except Exception as error:  # users' own operators may raise anything
            return error

    def _count(self, each: Configuration, kernel: CheckedKernel | Exception) -> dict[str, Any]:
        """Check a kernel under the emulator, save its code, and return its row."""
        row = each.labels | {"target": f"hexagon {each.architecture}", "status": "ok"}
        if isinstance(kernel, Exception):
            status = "skipped" if isinstance(kernel, LimitError) else "failed"
            return row | {"status": status, "comment": first_line(kernel)}
        try:
            kernel.check()
        except (CheckError, InputError, RunError) as error:
            row |= {"status": "failed", "comment": first_line(error).removeprefix(f"{kernel.name}: ")}
        for name, content in kernel.files.items():
            write_atomically(self._folder(each) / name, content)
        if loop := _storing_loop(kernel.files.get(hexagon.ASSEMBLY, b"").decode()):
            row |= {"loop_packets": loop.packets, "loop_packets_per_vector": loop.packets / loop.vectors_stored}
            row |= loop.hvx_mix
        bound = self._operators[each.operator].inputs  # a packet holds one vector load
        if row["status"] != "ok":
            return row
        if not kernel.counts:
            return row | {"evidence": "compiled", "comment": kernel.place, "bound": bound}
        per_vector = kernel.counts.packets / each.vectors
        ratios = {"packets_per_vector": per_vector, "bound": bound, "over_bound": per_vector / bound}
        return row | asdict(kernel.counts) | ratios | {"evidence": "emulated", "error": 0.0}

    def _folder(self, each: Configuration) -> Path:
        place = list(self.configurations).index(each.name)
        return self.run.folder / "configurations" / slug(f"{place:04}", *each.name.split(", "))


def product_table(kernels: Mapping[tuple[str, str], CheckedKernel]) -> pd.DataFrame:
    """Return a row of packet counts for each kernel. The keys are the names of its operator and its schedule."""
    rows = []
    for names, kernel in kernels.items():
        packets, bound = kernel.counts and kernel.counts.packets, packet_bound(kernel.task.module["main"])
        counts = (loop.packets, loop.fmas, loop.spills) if (loop := kernel.inner_loop) else (None, None, None)
        rows.append((*names, kernel.evidence, packets, bound, packets and packets / bound, *counts))
    return pd.DataFrame(rows, columns=PRODUCT_COLUMNS).astype({"packets": "Int64", "over_bound": float})


def product_findings(table: pd.DataFrame) -> Iterator[str]:
    for workload, rows in table.dropna(subset="packets").groupby("workload", sort=False):
        best = rows.loc[rows.over_bound.idxmin()]
        yield f"For the {workload}, “{best.variant}” takes {number(best.over_bound)} times the fewest possible packets."


def _table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    labels = [*Configuration.__annotations__, "elements", *COUNTS, *RATIOS, "min_ms", "max_ms", "name", "spread"]
    table = pd.DataFrame(rows, columns=list(dict.fromkeys([*RESULT_COLUMNS, *labels])))
    return table.astype(dict.fromkeys([*COUNTS, "rounds"], "Int64"))


def _storing_loop(assembly: str) -> InnerLoop | None:
    """Return the innermost loop that writes the most output, or None for code without one."""
    loops = [loop for loop in innermost_loops(assembly) if loop.vectors_stored]
    return max(loops, key=lambda loop: loop.vectors_stored, default=None)
