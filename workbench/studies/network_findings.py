"""The network benchmark's findings, from its tables."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import get_args

import pandas as pd

from workbench.common.statistics import FASTER, SLOWER
from workbench.common.tables import counted, number
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import Peer
from workbench.studies.network_cell import OURS, PROGRAM, WITHOUT
from workbench.studies.results import operator_findings, precision_findings, problem_findings
from workbench.studies.wording import Fact, against, compared, device, latency, listing, named

MAX_IN_ANSWER = 3  # networks whose times it gives


def findings(
    results: pd.DataFrame,
    ablation: pd.DataFrame,
    int8: pd.DataFrame,
    kernels: pd.DataFrame,
    sweep: pd.DataFrame,
    vary: str,
    fact: Fact,
) -> Iterator[str]:
    """`results` has the columns of a race: `ratio` is a variant's time over the workbench's."""
    ok = results[results.status == "ok"]
    timed = ok[ok.evidence == "measured"]
    our_dtype = timed.groupby("cell").dtype.transform("first")  # the other runtimes may run in another
    groups = list(timed.groupby([timed.target, our_dtype], sort=False))
    for (target, dtype), rows in groups:
        where = f"On {device(target, fact)}{f', in {dtype}' if dtype != 'float32' or our_dtype.nunique() > 1 else ''}"
        yield from _timing_findings(rows, where, fact)
        yield from precision_findings(rows, dtype)
    if targets := [device(each, fact) for each in ok.target[ok.evidence == "compiled"].unique()]:
        yield f"The programs for {listing(targets)} were built and exported, but not run."
    for row in ok[ok.evidence == "emulated"].itertuples():
        yield f"For {device(row.target, fact)}, {row.workload} gave the right output in an emulator, but was not timed."
    failed = results[results.status == "failed"]
    for (variant, workload, comment), rows in failed.groupby(["variant", "workload", "comment"], sort=False):
        where = listing(device(each, fact) for each in rows.target.unique())
        yield f"On {where}, {named(variant)} failed to run {workload}: {comment}"
    if len(failed):
        yield Caveat(f"Some programs failed on {listing(failed.workload.unique())}, and are left out of the times.")
    yield from operator_findings(ok, OURS)
    skipped = ablation[(ablation.status == "skipped") & ablation.target.isin(timed.target)]
    for row in skipped.drop_duplicates(["workload", "without", "comment"]).itertuples():
        yield f"On {row.workload}, the pass {row.without} was not timed, because {row.comment}."
    if len(kernels):
        yield from _cuda_findings(kernels, fact)
    for row in int8.itertuples():
        yield (
            f"In {row.dtype}, the output of {row.workload} differs from float32's by {row.loss:.1%}. "
            f"The layer that loses most by itself is “{row.worst_layer}”, with {row.own_loss:.1%}."
        )
    if len(sweep):
        yield from _size_findings(sweep, vary)
    used = results.records.dropna().unique() if "records" in results else []
    yield f"Tuning records were applied: {'; '.join(used)}." if len(used) else "No tuning records were applied."
    yield from problem_findings(ok)


def _timing_findings(rows: pd.DataFrame, where: str, fact: Fact) -> Iterator[str]:
    """Word one device and precision. The first finding has the times, and the workbench's worst comparison."""
    fastest = rows.sort_values("median_ms").groupby("workload", sort=False).head(1)
    ours = rows[rows.variant == OURS] if OURS in set(rows.variant) else fastest
    times = [f"{row.workload} in {latency(row)}" for row in ours.itertuples()]
    if len(times) > MAX_IN_ANSWER:
        ends = " to ".join(map(number, (ours.median_ms.min(), ours.median_ms.max())))
        times = [f"the {fact('networks', len(times))} networks in {ends} ms"]
    said = [f"{where}, {'the workbench' if ours is not fastest else 'the fastest runtime'} runs {listing(times)}."]
    rated = rows.dropna(subset="ratio")
    rivals = rated[rated.variant.isin(get_args(Peer))].sort_values("ratio").drop_duplicates("workload")
    won, lost = (int((rivals.verdict == word).sum()) for word in (SLOWER, FASTER))
    subject = "it"
    if won == len(rivals) > 1:
        said.append("It is the fastest runtime on every network.")
        subject = f"Its lead is smallest on {rivals.workload.iloc[0]}, where it"
    elif len(rivals) > 1:
        count = f"{fact('networks won', won)} of the {fact('networks compared', len(rivals))} networks"
        losses = f", and loses on {fact('networks lost', lost)}" if lost else ""
        said.append(f"It is clearly the fastest runtime on {count}{losses}.")
        subject = f"It does worst on {rivals.workload.iloc[0]}, where it"
    said += [against(row, subject, named(row.variant), fact) for row in rivals.head(1).itertuples()]
    yield " ".join(said)
    for name, others in rated.groupby("variant", sort=False):
        if name.startswith(WITHOUT):
            subjects = [f"Without the pass {name.removeprefix(WITHOUT)}, {each}" for each in others.workload]
            yield " ".join(compared(*pair, "with it", fact) for pair in zip(others.itertuples(), subjects, strict=True))
        elif len(others) > MAX_IN_ANSWER:
            mean = geometric_mean(others.ratio)
            word, factor = ("fast", mean) if mean >= 1 else ("slow", 1 / mean)
            fact(f"{where}, the workbench against {named(name)}: mean times as {word}", factor)
            how = f"{number(factor)} times as {word} as {named(name)}"
            yield f"{where}, the workbench is {how}, as a geometric mean over the networks."
        elif len(rated) > 1 or rivals.empty:
            yield " ".join(
                against(row, f"On {row.workload}, the workbench", named(name), fact) for row in others.itertuples()
            )


def _size_findings(sweep: pd.DataFrame, vary: str) -> Iterator[str]:
    ours = sweep[(sweep.variant == OURS) & (sweep.status == "ok")]
    for (workload, dtype), rows in ours.groupby(["workload", "dtype"], sort=False):
        ends = rows.iloc[[0, -1]].drop_duplicates().itertuples()
        times = listing(f"{latency(row)} at size {row.size}" for row in ends)
        yield f"Compiled once for any {vary.replace('_', ' ')}, {workload} in {dtype} takes {times}."


def _cuda_findings(kernels: pd.DataFrame, fact: Fact) -> Iterator[str]:
    for (workload, target, dtype), rows in kernels.groupby(PROGRAM, sort=False):
        which = f"{workload} for {target} in {dtype}"
        count, spilling = fact(f"CUDA kernels: {which}", len(rows)), rows[rows.spill_bytes > 0]
        spills = f"{fact(f'spilling: {which}', len(spilling))} spilling registers" if len(spilling) else "no spills"
        said = f"NVRTC compiles {which} to {counted(int(count), 'kernel')}, with {spills}."
        share = rows.flops_share[rows.tensor_cores.astype(bool)].sum()
        if share or dtype != "float32":
            fact(f"share of FLOPs on tensor cores: {which}", share)
            said += f" {share:.0%} of its FLOPs are in kernels that use tensor cores."
        if rows.modelled_occupancy.notna().all() and rows.flops_share.any():
            mean = fact(f"modelled occupancy: {which}", (rows.modelled_occupancy * rows.flops_share).sum())
            said += f" Weighted by FLOPs, the modelled occupancy is {mean:.0%}."
        yield said
        for row in rows[rows.modelled_occupancy == 0].itertuples():
            yield f"{row.function} of {which} cannot launch: a block takes more {row.limited_by} than the GPU has."
    yield Caveat("Occupancy is modelled from an architecture's limits. It does not measure speed.")
