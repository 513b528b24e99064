"""The compare study: finished runs side by side, and tuning logs."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.common.errors import RunError, UndecidedError
from workbench.common.statistics import FASTER, NO_DIFFERENCE, SAME_PROGRAM, SLOWER, Interval
from workbench.common.tables import counted, number
from workbench.lab.timing.results import RESULT_COLUMNS
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import Compare
from workbench.reports.runs.record import BUNDLE, subject
from workbench.reports.session.run import Run
from workbench.studies import changes as methods
from workbench.studies import log_summary
from workbench.studies.changes import CANNOT_TELL, MAIN, PEERS, Judge, Result
from workbench.studies.stored_runs import StoredRuns, short_names
from workbench.studies.strategies import Contest, pooled
from workbench.studies.wording import in_times, listing, named

SPEEDUP = ["speedup", "low", "high", "verdict"]
CHANGES = ["series", "run", "baseline", "value", "unit", *SPEEDUP, "evidence", "note", "label", "baseline_value"]
CHANGES += ["method", "gated", "decided"]
MAX_NAMED, MAX_RACED = 8, 12
HOW_SURE = {
    methods.RACED: "Where both runs hold their programs, those were timed again now, in turns.",
    methods.BY_MAIN: "The other variants are compared across time, each by its ratio to the program that was raced.",
    methods.BY_PEERS: "Some results are compared across time, with the runtimes that both runs timed as a yardstick.",
    methods.ON_DEVICE: "Results from a remote device are compared across time, so its temperature may have differed.",
    methods.UNCHECKED: "Some results are compared across time with no yardstick. A busy machine can skew them.",
}


class CompareStudy:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.parameters: Compare = run.parameters
        self.runs = StoredRuns(run)

    @property
    def history(self) -> pd.DataFrame:
        return self.runs.history

    def differences(self) -> pd.DataFrame:
        return self.runs.differences()

    @functools.cached_property
    def logs(self) -> pd.DataFrame:
        return log_summary.read_logs(dict(zip(short_names(self.parameters.logs), self.parameters.logs, strict=True)))

    def log_table(self) -> pd.DataFrame:
        """Return the best record of each workload and target in each log, with its line and its schedule."""
        return log_summary.best_records(self.logs)

    def run_table(self) -> pd.DataFrame:
        rows = [
            (name, self.runs.labels[name], record.notebook, subject(record.parameters), record.status, record.started)
            for name, (_, record) in self.runs.records.items()
        ]
        return pd.DataFrame(rows, columns=["run", "label", "study", "subject", "status", "started"])

    @property
    def folders(self) -> dict[str, Path]:
        """Each run's folder, under its name and under its label."""
        return {
            key: folder for name, (folder, _) in self.runs.records.items() for key in (name, self.runs.labels[name])
        }

    @property
    def contests(self) -> list[Contest]:
        """The comparisons of search strategies that the tuning runs hold, joined over their seeds."""
        return [contest for contest, _ in self._pooled]

    @property
    def is_sweep(self) -> bool:
        """Whether several runs' searches are joined, and nothing got slower. The report then opens with them."""
        return any(len(folders) > 1 for _, folders in self._pooled) and self.changes.verdict.ne(SLOWER).all()

    def contest_table(self, table_of: Callable[[Contest], pd.DataFrame]) -> pd.DataFrame:
        tables = [table_of(each).assign(Model=each.model).set_index("Model").reset_index() for each in self.contests]
        return pd.concat(tables or [pd.DataFrame()], ignore_index=True)

    def ranking(self) -> pd.DataFrame:
        """Rank the runs of each study by the time of their main variant, or else of their fastest."""
        rows = self.history[self.history.unit == "ms"]
        rows = rows[rows.groupby("notebook").run.transform("nunique") > 1]
        rows = rows.assign(is_other=~rows.variant.isin(MAIN)).sort_values(["is_other", "value"])
        rows = rows.drop_duplicates(["run", "workload"])
        rows = rows.sort_values(["notebook", "value"]).rename(columns={"notebook": "study"})
        rows = rows.assign(rank=rows.groupby("study").cumcount() + 1)
        labels = ["study", "rank", "label", "workload", "variant", "target"]
        return rows[[*labels, "median_ms", "low_ms", "high_ms", "gflops", "rounds", "evidence"]]

    def results(self) -> pd.DataFrame:
        """Return every run's rows, followed by the best record of each workload in each log."""
        best = self.log_table().rename(columns={"log": "variant", "best_ms": "median_ms", "best_gflops": "gflops"})
        best = best.assign(status=np.where(best.median_ms.notna(), "ok", "failed"), comment="the best record")
        columns = [*RESULT_COLUMNS, "spread", "packets", "run", "notebook", "started"]
        return pd.concat([each.reindex(columns=columns) for each in (self.runs.rows, best)], ignore_index=True)

    @functools.cached_property
    def changes(self) -> pd.DataFrame:
        """Compare each of our results with its baseline. `gated` marks those that `fail_on_regression` looks at."""
        given, rows, pairs = self.parameters, [], list(self._pairs())
        judge, gated = Judge(self.history, self.runs.records, given.tolerance, given.rounds), self._gated()
        recent = [name for name in self.runs.records if any(after.run == name for _, after in pairs)][-MAX_RACED:]
        self.run.progress("Comparing the runs")
        for before, after in pairs:
            is_gated = after.Index in gated
            change = judge.change(before, after, after.run in recent or (is_gated and given.fail_on_regression))
            speedup, (old, new) = change.ratio.inverse, change.values
            outcome = new, after.unit, speedup.median, speedup.low, speedup.high, change.verdict, after.evidence
            gate = is_gated, change.verdict == NO_DIFFERENCE or change.is_decided(given.tolerance)
            about = self.runs.note_on(before.run, after.run), after.label, old, change.method
            rows.append((after.series, after.run, before.run, *outcome, *about, *gate))
        return pd.DataFrame(rows, columns=CHANGES).astype({"speedup": float, "gated": bool, "decided": bool})

    def check_for_regression(self) -> None:
        """Raise RunError if the newest results are slower or failed, and UndecidedError if that cannot be told."""
        if not self.parameters.fail_on_regression:
            return
        gated, failures = self.changes[self.changes.gated], self.runs.new_failures()
        failures = failures[failures.index.isin(self._newest().index)]
        if problems := [*gated[gated.verdict == SLOWER].series, *failures.workload]:
            raise RunError(
                f"regression: {counted(len(problems), 'result')} got slower or failed. The first is {problems[0]}"
            )
        last = {(record.notebook, subject(record.parameters)): name for name, (_, record) in self.runs.records.items()}
        if unfinished := [name for name in last.values() if self.runs.records[name][1].status != "complete"]:
            raise RunError(f"regression: the run {unfinished[0]} did not finish")
        if gated.empty:
            raise UndecidedError("cannot tell: the newest runs share no result with a baseline")
        for row in gated[~gated.decided].itertuples():
            raise UndecidedError(f"cannot tell whether {row.series} got slower: {row.verdict} ({row.method})")

    def findings(self) -> Iterator[str]:
        self.run.require_latest()
        fact = self.run.fact
        contests = [line for contest in self.contests for line in contest.findings(fact)]
        parts = [contests, self._change_findings()] if self.is_sweep else [self._change_findings(), contests]
        yield from dict.fromkeys(line for part in parts for line in part)
        yield from self._bundle_findings()
        for study, rows in self.ranking().groupby("study", sort=False):
            if rows.workload.nunique() > 1 and rows.workload.is_unique:  # otherwise the changes say more
                first, last = (f"{row.label}, at {number(row.median_ms)} ms" for row in rows.iloc[[0, -1]].itertuples())
                yield f"The fastest run of {study} is {first}. The slowest is {last}."
                yield Caveat(
                    "The runs were timed at different moments, so those that are close may be in either order."
                )
        for row in self.runs.new_failures().itertuples():
            yield f"On {row.workload}, {named(row.variant)} worked before, and failed in {row.run}: {row.comment}"
        yield from log_summary.findings(self.log_table(), fact)
        if self.runs.records and self.changes.empty and self.ranking().empty:
            yield "No study has two finished runs here. Run one again, and they are compared."
        if unfinished := [name for name, (_, record) in self.runs.records.items() if record.status != "complete"]:
            yield Caveat(f"These runs did not finish, and are left out: {listing(unfinished)}.")
        if not self.runs.records and self.logs.empty:
            yield "There is nothing to compare yet. Name some runs or logs in the parameters."

    def _bundle_findings(self) -> Iterator[str]:
        """Repeat the findings of a bundle's runs, which have no report of their own."""
        peers = self.runs.rows[self.runs.rows.variant.isin(PEERS)].dropna(subset="ratio")
        for name, (_, record) in self.runs.records.items():
            if record.notebook == BUNDLE:
                for row in peers[peers.run == name].itertuples():
                    ratio = Interval(row.ratio, row.ratio_low, row.ratio_high)
                    self.run.fact(
                        f"the workbench against {row.variant} in {name}", ratio if row.ratio > 1 else ratio.inverse
                    )
                yield f"{name}: {' '.join(record.findings)}"

    def _change_findings(self) -> Iterator[str]:
        """The answer counts the verdicts, and names the worst change among the newest results."""
        if (changes := self.changes).empty:
            return
        fact, words = self.run.fact, {SLOWER: "slower", FASTER: "faster"}
        words |= dict.fromkeys((NO_DIFFERENCE, SAME_PROGRAM), "unchanged")
        counts = changes.verdict.map(words).fillna("in doubt").value_counts()
        told = listing(f"{fact(f'results {word}', n)} {'is' if n == 1 else 'are'} {word}" for word, n in counts.items())
        total = counted(fact("results compared", len(changes)), "result")
        rows = changes[changes.verdict.map(words) != "unchanged"]
        rows = rows.assign(older=~rows.gated, kind=rows.verdict.map({SLOWER: 0, FASTER: 2}).fillna(1))
        rows = rows.assign(size=-np.log(rows.speedup).abs()).sort_values(["older", "kind", "size"])
        said = [self._worded(row) for row in rows.head(MAX_NAMED).itertuples()]
        yield from (" ".join([f"Of the {total} that can be compared with a baseline, {told}.", *said[:1]]), *said[1:])
        if len(rows) > MAX_NAMED:
            yield "The table of changes has the rest."
        yield from (Caveat(text) for method, text in HOW_SURE.items() if method in set(changes.method))

    def _worded(self, row: Any) -> str:
        result = self.history[self.history.series == row.series].iloc[0]
        what = result.workload if result.variant in MAIN else f"{result.workload} as {named(result.variant)}"
        what += row.series.partition(f"{result.workload}, {result.variant}")[2].replace(",", " in", 1)
        ratio, doubt = Interval(row.speedup, row.low, row.high).inverse, "the machine's load may explain that"
        ours, other = f"In the run “{row.label}”, {what}", f"in the run “{self.runs.labels[row.baseline]}”"
        said = in_times(ours, ratio, row.verdict, other, self.run.fact, doubt if row.verdict == CANNOT_TELL else "")
        return f"{said} {row.note}".strip()

    def _pairs(self) -> Iterator[tuple[Result, Result]]:
        """Yield each result after its baseline: the one in the run that `baseline` names, or else the previous."""
        named_runs, ours = self.runs.baselines, self.history[~self.history.variant.isin(PEERS)]
        # Searches with different seeds are repeats of one experiment, and not changes.
        searches = {folder for _, folders in self._pooled for folder in folders}
        seeds = {name: each.parameters["seed"] for name, (path, each) in self.runs.records.items() if path in searches}
        for _, same in ours.groupby(["series", "unit"], sort=False):
            results = list(same.itertuples())
            for place, after in enumerate(results):
                earlier = [each for each in results if each.run in named_runs] if named_runs else results[:place]
                earlier = [each for each in earlier if len({seeds.get(each.run), seeds.get(after.run)} - {None}) < 2]
                alike = [each for each in earlier if named_runs and each.settings == after.settings]
                if earlier and after.run not in named_runs:
                    yield (alike or earlier)[-1], after

    def _newest(self) -> pd.DataFrame:
        """Return the rows of each workload's newest run in its study; with a `baseline`, those of all other runs."""
        rows = self.runs.rows[~self.runs.rows.run.isin(self.runs.baselines)]
        return (
            rows
            if self.runs.baselines
            else rows[rows.run == rows.groupby(["notebook", "workload"]).run.transform("last")]
        )

    def _gated(self) -> set[int]:
        """Return the newest results that stand for their runs: the main variants, or else the counts, or else all."""
        rows = self.history[self.history.index.isin(self._newest().index)]
        rank = pd.Series(np.where(rows.unit == "packets", 0, np.where(rows.variant.isin(MAIN), 1, 2)), rows.index)
        return set(rows.index[rank == rank.groupby(rows.run).transform("min")])

    @functools.cached_property
    def _pooled(self) -> list[tuple[Contest, list[Path]]]:
        return pooled(dict(self.runs.records.values()))
