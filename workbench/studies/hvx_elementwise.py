"""The HVX study: element-wise schedules on Hexagon, counted under an emulator and timed on a CPU."""

import contextlib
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
from workbench.compiler.kernels.hvx.assembly import KINDS, inner_loop
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.emulators import hexagon
from workbench.lab.devices.finding import find_device_spec, name_of
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.own_kernels.checked import CheckedKernel
from workbench.lab.own_kernels.scheduled import race_scheduled
from workbench.lab.timing.results import RESULT_COLUMNS, Measurement, results_table
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import HvxElementwise
from workbench.reports.session.run import Run
from workbench.runtime.targets import parse_target
from workbench.studies.base import Study

Schedule = Callable[[s_tir.Schedule, Any, int], None]  # takes the loop over elements, and the lanes of a vector
EMULATOR_SECONDS = 20
COUNTS = ["packets", "instructions", "hvx_instructions", "loop_packets", *KINDS]
RATIOS = ["packets_per_vector", "bound", "over_bound", "loop_packets_per_vector"]
ORIGINAL_STATUS = {"ok": "OK", "failed": "FAIL", "skipped": "SKIP"}


@dataclass(frozen=True)
class Configuration:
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
        switches = {
            "vtcm": "vtcm" in self.mem_scope,
            "auto-vectorised": self.auto_vectorise,
            "may alias": self.may_alias,
        }
        return ", ".join(
            [self.schedule, f"aligned to {self.alignment}", *(name for name, on in switches.items() if on)]
        )

    @property
    def name(self) -> str:
        return f"{self.workload}, {self.dtype}, {self.variant}, {self.architecture}"


class HvxStudy(Study[HvxElementwise]):
    def __init__(self, run: Run, operators: Mapping[str, hvx.Operator], schedules: Mapping[str, Schedule]) -> None:
        super().__init__(run)
        self._operators, self._schedules = operators, schedules
        self._counted: pd.DataFrame | None = None
        self._timed: list[pd.DataFrame] = []

    @property
    def results(self) -> pd.DataFrame:
        if self._counted is None:
            raise RunError("nothing has been counted yet: run the cell with `sweep` first")
        return pd.concat([self._counted, *self._timed], ignore_index=True)

    @functools.cached_property
    def configurations(self) -> dict[str, Configuration]:
        given = self.parameters
        for parameter, names, known in (
            ("operators", given.operators, list(self._operators)),
            ("schedules", given.schedules, list(self._schedules)),
        ):
            if unknown := [name for name in names if name not in known]:
                raise InputError(f"{parameter}: unknown {unknown[0]!r}; the nearest is {nearest(unknown[0], known)!r}")
        return {each.name: each for each in itertools.starmap(Configuration, itertools.product(*given.axes()))}

    def sweep(self) -> pd.DataFrame:
        """Builds and emulates every configuration. A resumed run starts over, since its schedules may have changed."""
        _ = self.configurations, self._spec  # a bad name or device should show before the sweep
        self.run.note(target="\n".join(str(hvx.hexagon_target(name, False)) for name in self.parameters.architectures))
        self.run.remove("configurations")  # an earlier schedule's code
        rows: list[dict[str, Any]] = []
        configurations, step = list(self.configurations.values()), 16 * core_count()

        def counted_rows(pool: ThreadPoolExecutor) -> Iterator[dict[str, Any]]:
            for start in range(0, len(configurations), step):
                some = configurations[start : start + step]
                kernels = [self._kernel(each) for each in some]  # this forks, so no other thread may be at work
                yield from pool.map(self._row, some, kernels)

        with contextlib.ExitStack() as stack:
            stack.callback((pool := ThreadPoolExecutor(core_count())).shutdown, cancel_futures=True)
            stack.callback(lambda: self._keep(rows))  # so that an interrupt keeps what was counted
            for row in counted_rows(pool):
                rows.append(row)
                self.run.step(
                    f"{len(rows)} of {len(self.configurations)} configurations", len(rows), len(self.configurations)
                )
        if not (self.results.status == "ok").any():
            raise RunError(f"no configuration could be built and run. The first: {self.results.comment.iloc[0]}")
        return self.results

    def time_on_device(self) -> pd.DataFrame:
        """The same schedules by a clock. A CPU has no VTCM and its own vectoriser, so only their shared axes vary."""
        if not self._spec:
            return pd.DataFrame(columns=self.results.columns)
        on_hexagon, candidates, chosen = self.parameters.target == "hexagon", {}, {}
        for each in self.configurations.values():
            if not on_hexagon:
                each = replace(
                    each, mem_scope="global", architecture="", auto_vectorise=True, alignment=64, may_alias=False
                )
            # Where there is no kernel, its row of the sweep already gives the cause.
            if each.name not in chosen and isinstance(kernel := self._kernel(each, self._spec), CheckedKernel):
                candidates[each.name], chosen[each.name] = kernel, each
        self.run.progress(f"Timing {len(candidates)} kernels on {name_of(self._spec)}")
        rows = race_scheduled(self._spec, candidates, self.parameters.rounds)
        timed = pd.concat([self._timed_row(chosen[name], row) for name, row in rows.items()], ignore_index=True)
        self._timed = [timed]
        self.run.save("results", self.results)
        return timed

    def modelled(self) -> pd.DataFrame:
        """The least time that the packets could take, at one a cycle."""
        rows = self.results[self.results.evidence == "emulated"]
        time_us = rows.packets.astype(float) / self.parameters.clock_ghz / 1e3
        kept = ["workload", "variant", "target", "operator", "dtype", "schedule", "vectors", "bound"]
        return rows[[*kept, "auto_vectorise"]].assign(
            latency_us=time_us, gops=rows.elements / time_us / 1e3, evidence="modelled"
        )

    def write_original_table(self) -> None:
        """hvx.tsv, whose first columns are those of TVM's former benchmark."""
        rows, numbers = self.results, {name: number for number, name in enumerate(self._schedules, start=1)}
        first = {"dtype": rows.dtype, "sched_type": rows.schedule.map(numbers), "mem_scope": rows.mem_scope}
        first |= {"num_vecs_per_tensor": rows.vectors.map("{:g}".format), "status": rows.status.map(ORIGINAL_STATUS)}
        first |= {f"{name}(µsec)": rows[f"{name}_ms"] * 1e3 for name in ("median", "min", "max")}
        rest = ["comment", "evidence", "target", "operator", "schedule", "auto_vectorise", "alignment", "may_alias"]
        write_table(self.run.workspace / "hvx.tsv", pd.DataFrame(first).join(rows[[*rest, *COUNTS[:4]]]))

    def code(self, name: str) -> dict[str, str]:
        folder = self._folder(self.configurations[name])
        if not (folder / hexagon.ASSEMBLY).exists():
            return {"Not built": self.results[self.results.name == name].comment.iloc[0]}
        loop = inner_loop(assembly := (folder / hexagon.ASSEMBLY).read_text())
        first = {"Inner loop": loop.text} if loop else {"Assembly, without a loop": assembly}
        return first | {"Lowered IR": (folder / hexagon.LOWERED).read_text()}

    def extremes(self) -> dict[str, str]:
        """The best and worst configurations of the first operator and dtype, at the largest size."""
        rows = self._headline()
        cost = rows.packets_per_vector.fillna(rows.loop_packets_per_vector).dropna()
        return {"best": rows.name[cost.idxmin()], "worst": rows.name[cost.idxmax()]} if len(cost) else {}

    def findings(self) -> Iterator[str]:
        rows, counts = self._headline().dropna(subset="packets"), self.results.evidence.value_counts()
        fact, total = self.run.fact, counted(self.run.fact("configurations", len(self.configurations)), "configuration")
        if len(rows):
            best, worst = (rows.loc[at] for at in (rows.packets.idxmin(), rows.packets.idxmax()))
            yield (
                f"The best {best['dtype']} {best.operator} of {best.vectors:g} vectors takes "
                f"{number(best.packets_per_vector)} packets a vector, where the bound is {best.bound:g} "
                f"({best.variant}; emulated)."
            )
            if worst.packets > best.packets:
                code = "uses HVX" if worst.hvx_instructions else "is scalar code"
                times = number(fact("the worst's packets over the best's", worst.packets / best.packets))
                yield f"The worst ({worst.variant}) {code}, with {times} times as many."
            for axis, value, words in (
                ("alignment", 64, "64-byte alignment"),
                ("may_alias", True, "allowing for overlap"),
            ):
                with_it, without = (rows.packets[(rows[axis] == value) == side] for side in (True, False))
                if len(with_it) and len(without):
                    times = number(fact(f"packets with {words}, over those without", with_it.min() / without.min()))
                    yield f"With {words} the best takes {times} times the packets."
        ran, compiled = counts.get("emulated", 0), self.results[self.results.evidence == "compiled"]
        if ran:
            yield f"{fact('emulated', ran)} of {total} ran under QEMU and matched numpy bit for bit."
        for comment, same in compiled.groupby("comment"):
            count = counted(fact(f"compiled only: {comment}", len(same)), "configuration")
            yield f"For {count}, only the inner loops were counted, from the assembly: {comment}."
        for status, same in self.results[self.results.status != "ok"].groupby("status"):
            count = counted(fact(str(status), len(same)), "row")
            yield f"{count} {status}. The first, {same.name.iloc[0]}: {same.comment.iloc[0]}"
        yield Caveat(
            "Packets are not cycles. With no stalls or caches, the emulator shows no gain from VTCM or prefetch."
        )

    @functools.cached_property
    def _spec(self) -> DeviceSpec | None:
        given = self.parameters
        if given.target == "hexagon" and not given.rpc_key:
            raise InputError("target: `hexagon` needs the rpc_key of a Hexagon server")
        if given.target is None:
            if given.rpc_key:
                raise InputError("target: with an rpc_key, name the server's CPU, or `hexagon`")
            return None
        target = (
            hvx.hexagon_target(given.architectures[0], False)
            if given.target == "hexagon"
            else resolve_target(given.target)
        )
        if target.kind.name != "llvm":
            raise InputError(f"target: must be a CPU, got {given.target!r}")
        return replace(find_device_spec(target, given, False, self.run.progress), own_clock=True)

    def _kernel(self, each: Configuration, spec: DeviceSpec | None = None) -> CheckedKernel | Exception:
        """For the emulator, or else for the device of `spec`. It is not checked yet."""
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
            inputs, _ = hvx.operands(operator, each.dtype, each.elements, self.parameters.seed)
            settings = parse_target(spec.target), spec, inputs, 0, EMULATOR_SECONDS, hvx.PIPELINE
            return CheckedKernel.prepare(function, schedule, operator.reference, *settings)
        except Exception as error:  # users' own operators may raise anything
            return error

    def _row(self, each: Configuration, kernel: CheckedKernel | Exception) -> dict[str, Any]:
        row = self._labels(each) | {"target": f"hexagon {each.architecture}", "status": "ok"}
        if isinstance(kernel, Exception):
            return row | {
                "status": "skipped" if isinstance(kernel, LimitError) else "failed",
                "comment": first_line(kernel),
            }
        try:
            kernel.check()
        except (CheckError, InputError, RunError) as error:
            row |= {"status": "failed", "comment": first_line(error).removeprefix(f"{kernel.name}: ")}
        for name, content in kernel.files.items():
            write_atomically(self._folder(each) / name, content)
        if loop := inner_loop(kernel.files.get(hexagon.ASSEMBLY, b"").decode()):
            row |= {"loop_packets": loop.packets, "loop_packets_per_vector": loop.packets / loop.vectors} | loop.mix
        bound = self._operators[each.operator].inputs  # one vector load a packet
        if row["status"] != "ok":
            return row
        if not kernel.counts:
            return row | {"evidence": "compiled", "comment": kernel.place, "bound": bound}
        per_vector = kernel.counts.packets / each.vectors
        ratios = {"packets_per_vector": per_vector, "bound": bound, "over_bound": per_vector / bound}
        return row | asdict(kernel.counts) | ratios | {"evidence": "emulated", "error": 0.0}

    def _timed_row(self, each: Configuration, row: Measurement) -> pd.DataFrame:
        assert self._spec
        table = results_table([row], each.workload, name_of(self._spec), each.dtype, each.elements)
        labels = self._labels(each) | ({} if each.architecture else {"variant": each.schedule})
        return table.assign(
            **labels, min_ms=min(row.samples_ms, default=np.nan), max_ms=max(row.samples_ms, default=np.nan)
        )

    @staticmethod
    def _labels(each: Configuration) -> dict[str, Any]:
        return asdict(each) | {
            "workload": each.workload,
            "variant": each.variant,
            "name": each.name,
            "elements": each.elements,
        }

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.configurations)}

    def _folder(self, each: Configuration) -> Path:
        return self.run.folder / "configurations" / slug(f"{self._numbers[each.name]:04}", *each.name.split(", "))

    def _keep(self, rows: list[dict[str, Any]]) -> None:
        labels = [*Configuration.__annotations__, "elements", *COUNTS, *RATIOS, "min_ms", "max_ms", "name"]
        table = pd.DataFrame(rows, columns=list(dict.fromkeys([*RESULT_COLUMNS, *labels])))
        self._counted, self._timed = table.astype(dict.fromkeys(COUNTS, "Int64")), []
        self.run.save("results", self.results)

    def _headline(self) -> pd.DataFrame:
        rows = self.results[self.results.evidence.isin(["emulated", "compiled"])]
        rows = rows[rows.evidence == "emulated"] if (rows.evidence == "emulated").any() else rows
        if rows.empty:
            return rows
        rows = rows[(rows.operator == rows.operator.iloc[0]) & (rows.dtype == rows.dtype.iloc[0])]
        return rows[rows.vectors == rows.vectors.max()]
