"""What a tuning run found, in sentences."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from workbench.common.statistics import Interval
from workbench.common.tables import counted, number
from workbench.compiler.records.database import Record
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.lab.search import history
from workbench.lab.tuning import comparison
from workbench.lab.tuning.gains import ALGORITHM
from workbench.reports.pages.certainty import Caveat
from workbench.studies import operator_alone
from workbench.studies.wording import latency, overhead_findings, slower_mode_findings, takes

if TYPE_CHECKING:
    from workbench.studies.tuning import TuningStudy


def of_programs(
    study: "TuningStudy", results: pd.DataFrame, replaced_schedules: int, choices: int, searched: Iterable[str]
) -> list[str]:
    rows, given, fact = study.measurements, study.parameters, study.run.fact
    table = results.set_index("variant")
    tuned, peers = (
        table.loc["tuned"],
        table[table.index.isin(given.peers)].dropna(subset="ratio").sort_values("ratio"),
    )
    rivals = [f"{name} {takes(row)}." for name, row in peers.iterrows()]
    changed, tasks = fact("schedules replaced", replaced_schedules), fact("tasks", len(study.tasks))
    replaced = f"Tuning replaced {changed} of {counted(tasks, 'schedule')}"
    changes = study.gain_table()
    if fact("choices of algorithm", choices):
        switched = fact("algorithms replaced", int((changes.kind == ALGORITHM).sum()))
        replaced += f", and {switched} of {counted(choices, 'algorithm')}"
    same = rows["tuned"].program == rows["untuned"].program
    peak = study.limits.highest
    peak_name = "int8 peak, GOPS" if peak > study.limits.peak_gflops else "FMA peak, GFLOPS"
    return [
        " ".join([f"{study.model.name} runs in {latency(tuned)} ms.", *rivals[:1]]),
        *operator_alone.findings(results, "tuned"),
        *rivals[1:],
        replaced
        + (
            ", so tuned and untuned are the same program."
            if same
            else f". The untuned program {takes(table.loc['untuned'])}."
        ),
        *(
            f"The largest gain is {Interval(row.saved_ms, row.low_ms, row.high_ms)} ms, from the {row.kind} "
            f"of {row.where}" + (f": {row.change}." if row.kind == ALGORITHM else ".")
            for row in changes[changes.low_ms > 0].head(1).itertuples()
        ),
        f"It reaches {number(tuned.gflops)} GFLOPS"
        + ("." if np.isnan(peak) else f", where the measured peak is {number(fact(peak_name, peak))}.")
        + f" Its output is within {tuned.error:.1g} of the reference, as a share of its size.",
        *overhead_findings(study.profile(), tuned, fact),
        *searched,
        *slower_mode_findings(results),
        *(f"{name} {row.status}: {row.comment}" for name, row in rows.items() if row.status != "ok"),
        *(
            Caveat(f"The other runtimes ran in {dtype}, not {tuned['dtype']}.")
            for dtype in peers["dtype"].unique()
            if dtype != tuned["dtype"]
        ),
    ]


def of_searches(
    study: "TuningStudy", searches: Sequence[tuple[str, int]], earlier: int, past: Sequence[Record]
) -> Iterator[str]:
    trials, given, fact = study.journal.table(), study.parameters, study.run.fact
    yield from comparison.findings(study.strategy_table())
    yield from study.journal.notes
    if untouched := [name for name in study.untuned.index if name not in set(trials.task)]:
        count, share = (
            fact("tasks without trials", len(untouched)),
            fact("their share of the time", study.untuned.share[untouched].sum()),
        )
        yield f"{counted(count, 'task')}, with {share:.0%} of the time, got no trials; see the table of tasks."
    if failed := (trials.status != "ok").sum():
        yield f"{fact('failed trials', failed)} of {counted(fact('trials', len(trials)), 'trial')} failed."
    if (fewest := min((len(study.journal.of(*search)) for search in searches), default=0)) < given.trials:
        timed_out = given.minutes and trials.elapsed_s.max() >= given.minutes * 60 * 0.9
        reason = (
            "its time ran out" if timed_out else "the space was exhausted: the strategy had no new program to propose"
        )
        asked = fact("trials asked for", given.trials)
        yield f"A search ended early, after {fewest} of {asked} trials, because {reason}."
    if earlier:
        yield f"The search was seeded with {counted(fact('earlier records', earlier), 'earlier record')}."
    if given.history:
        spaces = [DecisionSpace(study.tasks[name].design_spaces) for name in trials.task.unique()]
        advised = fact("tasks with history", sum(bool(history.related(each, past)) for each in spaces))
        searched = counted(fact("tasks searched", len(spaces)), "task")
        yield f"The history holds trials of related kernels for {advised} of the {searched} that were searched."
