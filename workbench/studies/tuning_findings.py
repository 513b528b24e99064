"""What a tuning run found, in sentences."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from workbench.common.statistics import SAME_PROGRAM, Interval
from workbench.common.tables import counted, number
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.lab.profiling.profile import Profile
from workbench.lab.search import history
from workbench.reports.pages.certainty import Caveat
from workbench.reports.session.run import Run
from workbench.studies import operator_alone
from workbench.studies.wording import compared, latency, overhead_findings, slower_mode_findings

if TYPE_CHECKING:
    from workbench.lab.tuning.models import TuningResult


def of_programs(
    run: Run, result: "TuningResult", results: pd.DataFrame, gains: pd.DataFrame, profile: Profile
) -> Iterator[str]:
    table, fact, limits = results.set_index("variant", drop=False), run.fact, profile.limits
    tuned, untuned = table.loc["tuned"], table.loc["untuned"]
    peers = table[table.index.isin(run.parameters.peers)].dropna(subset="ratio").sort_values("ratio")
    rivals = [f"{name} {compared(row, 'the workbench', fact)}." for name, row in peers.iterrows()]
    yield " ".join([f"{tuned.workload} runs in {latency(tuned)} ms.", *rivals[:1]])
    yield from operator_alone.findings(results, "tuned")
    yield from rivals[1:]
    changed, tasks = fact("schedules replaced", len(result.winners)), fact("tasks", len(result.tasks))
    replaced = f"Tuning replaced {changed} of {counted(tasks, 'schedule')}"
    if choices := fact("choices of algorithm", len(result.default_plan.choices)):
        switched = fact("algorithms replaced", int((gains.kind == "algorithm").sum()))
        replaced += f", and {switched} of {counted(choices, 'algorithm')}"
    if untuned.verdict == SAME_PROGRAM:
        yield f"{replaced}, so tuned and untuned are the same program."
    else:
        yield f"{replaced}. The untuned program {compared(untuned, 'the tuned one', fact)}."
    for row in gains[gains.low_ms > 0].head(1).itertuples():
        saved, how = (
            Interval(row.saved_ms, row.low_ms, row.high_ms),
            f": {row.change}" if row.kind == "algorithm" else "",
        )
        yield f"The largest gain is {saved} ms, from the {row.kind} of {row.where}{how}."
    speed = f"It reaches {number(tuned.gflops)} GFLOPS"
    if not np.isnan(limits.highest):
        name = "int8 peak, GOPS" if limits.highest > limits.peak_gflops else "FMA peak, GFLOPS"
        speed += f", and the measured peak is {number(fact(name, limits.highest))}"
    yield f"{speed}. Its relative error against the reference is {tuned.error:.1g}."
    yield from overhead_findings(profile, tuned, fact)
    yield from slower_mode_findings(results)
    yield from (f"{name} {row.status}: {row.comment}" for name, row in table[table.status != "ok"].iterrows())
    for dtype in set(peers["dtype"]) - {tuned["dtype"]}:
        yield Caveat(f"The other runtimes ran in {dtype}, not {tuned['dtype']}.")


def of_searches(run: Run, result: "TuningResult", strategies: pd.DataFrame, searches: pd.DataFrame) -> Iterator[str]:
    trials, search, fact = result.trials, result.search, run.fact
    for row in strategies[strategies.strategy < strategies.against].itertuples():  # each pair once
        if np.isnan(row.low):
            ratio, outcome = number(row.time_ratio), "too few repeats for a verdict"
        else:
            ratio, outcome = str(Interval(row.time_ratio, row.low, row.high)), row.verdict
        matched = f"matched at trial {row.trials_to_match:.0f}" if np.isfinite(row.trials_to_match) else "never matched"
        yield (
            f"When measured again, {row.strategy}'s program takes {ratio} times as long as {row.against}'s: {outcome}. "
            f"By the times of the trials, {row.against}'s best was {matched}."
        )
    yield from result.notes
    if len(shares := result.kernels.share[~result.kernels.index.isin(trials.task)]):
        count, share = fact("tasks without trials", len(shares)), fact("their share of the time", shares.sum())
        yield f"{counted(count, 'task')}, with {share:.0%} of the time, got no trials; see the table of tasks."
    if failed := (trials.status != "ok").sum():
        yield f"{fact('failed trials', failed)} of {counted(fact('trials', len(trials)), 'trial')} failed."
    if (fewest := min(searches.trials, default=0)) < search.trials:
        timed_out = search.minutes and trials.elapsed_s.max() >= search.minutes * 60 * 0.9
        reason = "its time ran out" if timed_out else "the space was exhausted: the strategy had no new program"
        asked = fact("trials asked for", search.trials)
        yield f"A search ended early, after {fewest} of {asked} trials, because {reason}."
    if earlier := sum(map(len, result.earlier.values())):
        yield f"The search was seeded with {counted(fact('earlier records', earlier), 'earlier record')}."
    if run.parameters.history:
        spaces = [DecisionSpace(result.tasks[name].design_spaces) for name in trials.task.unique()]
        related = fact("tasks with history", sum(bool(history.related(each, search.history)) for each in spaces))
        searched = counted(fact("tasks searched", len(spaces)), "task")
        yield f"The history holds trials of related kernels for {related} of the {searched} that were searched."
