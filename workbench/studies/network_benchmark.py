"""The network benchmark: a grid of models, targets and dtypes, each timed against other runtimes."""

import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import tvm

from workbench.common.errors import InputError, NoDeviceError, RunError, TrackerError, first_line
from workbench.common.migrations import with_verdicts
from workbench.common.precisions import QUANTISED
from workbench.common.tables import as_text
from workbench.compiler.backends.base import backend_for
from workbench.compiler.pass_manager import optional_names
from workbench.compiler.planning import require_precision
from workbench.compiler.records.record_files import choose_records
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.models.sources import Source
from workbench.frontend.opening import with_dtype
from workbench.lab.devices.cuda import RESOURCES
from workbench.lab.devices.finding import find_device_spec
from workbench.lab.timing.results import RATIO_COLUMNS, Measurement, results_table
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import NetworkBenchmark
from workbench.reports.session.run import Run
from workbench.runtime.targets import describe, parse_target, threads_of, triple_of
from workbench.studies import network_findings
from workbench.studies.base import Study, is_opencl_on_cpu, load_source
from workbench.studies.network_cell import IN_FLOAT32, OURS, OUTPUT, PROGRAM, SPEEDUP, WITHOUT, Cell, Destination
from workbench.studies.results import dtype_of

# The study's attribute for each table that is saved cell by cell.
TABLES = {"kernels": "kernels", "losses": "losses", "layers": "layers", "sizes": "sweep", "results": "results"}
MAX_LAYERS = 2  # that a row of CUDA kernels names


class NetworkStudy(Study[NetworkBenchmark]):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.results, self.layers = with_verdicts(run.saved("results")), run.saved("layers")
        self.kernels, self.losses, self.sweep = run.saved("kernels"), run.saved("losses"), run.saved("sizes")

    def target_table(self) -> pd.DataFrame:
        rows = []
        for name, where in zip(self.parameters.target, self._destinations, strict=True):
            device = where.name if where.spec else f"not run: {where.reason}"
            rows.append((as_text(name), describe(where.target), triple_of(where.target), device))
        return pd.DataFrame(rows, columns=["given", "resolved", "host", "device"])

    def measure(self) -> pd.DataFrame:
        """Measure every cell of the grid, except those that an earlier attempt on this machine finished."""
        given, errors = self.parameters, []
        cells = list(itertools.product(given.model, self._destinations, given.dtype))
        if self.run.has_moved and len(self.results):
            self.run.save("results_on_earlier_machine", self.results)
            self.results, self.layers, self.run.has_moved = self.results[:0], self.layers[:0], False
            self.run.save("results", self.results)
        earlier = self.results.reindex(columns=["cell", "status"])
        finished = set(earlier.cell) - set(earlier.cell[earlier.status == "failed"])
        load = functools.lru_cache(maxsize=1)(lambda name: load_source(name, given))  # a model's cells are in a row
        for cell, (name, where, dtype) in enumerate(cells):
            if cell in finished:
                continue
            self.run.step(f"{name} on {where.name} in {dtype}", cell, len(cells))
            try:
                tables = self._measure_cell(load(name), where, dtype)
            except TrackerError:
                raise
            except Exception as error:  # importers and code generators raise many kinds
                errors.append(error)
                failure = Measurement(OURS, "failed", comment=first_line(error))
                row = results_table([failure], name, where.name, dtype, 0)
                tables = {"results": row.reindex(columns=[*row, *SPEEDUP])}
            self._store(cell, tables)
        if not (self.results.status == "ok").any():
            first = self.results.sort_values("status").iloc[0]
            kind = InputError if errors and isinstance(errors[0], InputError) else RunError
            raise kind(f"nothing could be run or built. {first.workload}, {first.variant}: {first.comment}")
        return self.results

    def ablation(self) -> pd.DataFrame:
        """For each pass in `without`, return the time without it divided by the time with it."""
        rows = self._with_ratios()[self.results.variant.str.startswith(WITHOUT)]
        rows = rows.assign(without=rows.variant.str.removeprefix(WITHOUT))
        labels = ["workload", "target", "dtype", "without"]
        return rows[[*labels, "median_ms", *RATIO_COLUMNS, "status", "evidence", "comment"]]

    def int8_table(self) -> pd.DataFrame:
        """Return each quantised network's time, its speed-up over float32, its loss, and the layer that loses most."""
        losses, results = self.losses, self.results
        if losses.empty:
            return losses
        layers = losses[losses.layer != OUTPUT].sort_values("own_loss").drop_duplicates("cell", keep="last")
        times = results.drop_duplicates("cell")[["cell", "median_ms"]]
        gains = results[results.variant == IN_FLOAT32][["cell", "speedup", "speedup_low", "speedup_high"]]
        table = losses[losses.layer == OUTPUT][["cell", "workload", "target", "dtype", "loss"]]
        for part in (times, gains, layers[["cell", "layer", "own_loss"]].rename(columns={"layer": "worst_layer"})):
            table = table.merge(part, how="left")
        return table.drop(columns="cell")

    def cuda_table(self) -> pd.DataFrame:
        """Return the CUDA kernels in a table that fits a page, with the heaviest of every program first."""
        if (kernels := self.kernels).empty:
            return kernels
        rows = kernels.assign(rank=kernels.groupby("cell").cumcount()).sort_values(["rank", "cell"])
        labels = [name for name in PROGRAM if rows[name].nunique() > 1]
        rows = rows[[*labels, "layers", "flops_share", *RESOURCES[1:]]].drop(columns="local_bytes")
        return rows.assign(layers=rows.layers.astype(str).map(_first_layers))

    def findings(self) -> Iterator[str]:
        self.run.require_latest()
        tables = self.ablation(), self.int8_table(), self.kernels, self.sweep
        yield from network_findings.findings(self._with_ratios(), *tables, self.parameters.vary, self.run.fact)
        if self.parameters.run_networks and any(is_opencl_on_cpu(each.spec) for each in self._destinations):
            yield Caveat(
                "OpenCL kernels ran on a CPU driver. That checks them, but says nothing about a phone's speed."
            )

    def _with_ratios(self) -> pd.DataFrame:
        return self.results.rename(columns=dict(zip(SPEEDUP, RATIO_COLUMNS, strict=True)))

    def _measure_cell(self, source: Source, where: Destination, dtype: str) -> dict[str, pd.DataFrame]:
        given, folder = self.parameters, self.run.workspace
        require_precision(dtype, where.target)
        source = with_dtype(source, dtype, given.calibration, given.max_loss, for_study=True, seed=given.seed)
        with tempfile.TemporaryDirectory(prefix="workbench-") as scratch:
            cell = Cell(source, dtype_of(source, dtype), where, given, self._without, Path(scratch), folder, dtype)
            return cell.measure(self._comparisons)

    def _store(self, cell: int, tables: dict[str, pd.DataFrame]) -> None:
        """Replace a cell's rows in each table. The results are saved last, because they mark the cell as finished."""
        for name, attribute in TABLES.items():
            if name in tables and len(tables[name]):
                table = getattr(self, attribute)
                others = [table[table.cell != cell]] if len(table) else []
                table = pd.concat([*others, tables[name].assign(cell=cell)])
                setattr(self, attribute, table.sort_values("cell", kind="stable", ignore_index=True))
                self.run.save(name, getattr(self, attribute))

    @property
    def _comparisons(self) -> int:
        """The number of comparisons in the grid, for which the intervals are corrected (Bonferroni)."""
        given, devices = self.parameters, sum(bool(each.spec) for each in self._destinations)
        variants = len(given.runtimes) - 1 + len(self._without) + any("texture" in each.keys for each in self._targets)
        return len(given.model) * (len(given.dtype) * variants + len(set(QUANTISED) & set(given.dtype))) * devices

    @functools.cached_property
    def _targets(self) -> list[tvm.target.Target]:
        return [resolve_target(target, self.parameters.threads) for target in self.parameters.target]

    @functools.cached_property
    def _without(self) -> tuple[str, ...]:
        passes = {each.name: each for target in self._targets for each in backend_for(target).passes}
        return optional_names(self.parameters.without, list(passes.values()), "without")

    @functools.cached_property
    def _destinations(self) -> list[Destination]:
        _ = self._without, choose_records(self.parameters.records)  # a bad name or file should show at once
        found = [self._find_device(target) for target in self._targets]
        if self.parameters.rpc_key and not any(each.spec for each in found):
            raise RunError(found[0].reason)
        self.run.note(target="\n".join(str(each.target) for each in found), threads=threads_of(found[0].target))
        return found

    def _find_device(self, target: tvm.target.Target) -> Destination:
        try:
            spec = find_device_spec(target, self.parameters, bool(self.parameters.threads), self.run.progress)
        except NoDeviceError as error:
            return Destination(target, reason=error.reason)
        except TrackerError:
            raise
        except RunError as error:  # the tracker's devices cannot run this target, but may run another
            return Destination(target, reason=str(error))
        return Destination(parse_target(spec.target), spec)  # this target has the threads that the device grants


def _first_layers(layers: str) -> str:
    names = layers.split(", ")
    return layers if len(names) <= MAX_LAYERS else f"{', '.join(names[:MAX_LAYERS])} and {len(names) - MAX_LAYERS} more"
