"""Each network, untuned and tuned, beside the other runtimes: float32, batch 1, one thread and two."""

import argparse
import contextlib
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean

from benchmarks.common import models, publish
from workbench.common.errors import InputError
from workbench.common.statistics import time_ratio
from workbench.compiler.build import build
from workbench.compiler.plan import Plan
from workbench.compiler.planning import make_plan
from workbench.compiler.records.algorithms import write_algorithms
from workbench.compiler.records.database import write_records
from workbench.compiler.records.file_names import WINNERS
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.models.catalog import load_model
from workbench.frontend.models.model import Model
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import record_timelines
from workbench.lab.races.contenders import exported
from workbench.lab.races.peers import peer
from workbench.lab.races.race import race
from workbench.lab.search.options import BayesianOptions
from workbench.lab.search.strategies import built_in
from workbench.lab.timing.limits import Limits, measure_limits
from workbench.lab.trials.timer import KernelTimer
from workbench.lab.tuning import algorithms
from workbench.lab.tuning.budget import priorities
from workbench.lab.tuning.journal import Journal
from workbench.lab.tuning.selection import select
from workbench.lab.tuning.tuner import Budget, tune
from workbench.runtime.example import Example

NETWORKS = ("resnet50", "mobilenetv1", "mobilenetv2", "inceptionv3", "vgg16", "bert", "gpt2")
RIVALS = ("onnxruntime", "openvino")
ROUNDS = 15


def tuned_program(
    model: Model, plan: Plan, untuned: Path, example: Example, limits: Limits, minutes: float, folder: Path
) -> Path:
    """Algorithms first, then schedules for `minutes`."""

    def planning(chosen: Mapping[str, str]) -> Plan:
        return make_plan(model.network, plan.target, algorithms=chosen)

    if kept := algorithms.winners(algorithms.search_algorithms(plan, untuned, planning, example, ROUNDS)):
        plan = planning(kept)
        untuned = build(plan, example=example).export(folder / "algorithms")
    write_algorithms(folder / WINNERS, plan)
    tasks = extract_tasks(plan)
    (timeline,) = record_timelines([untuned], rounds=3, plain=False)
    shares = priorities(Profile(timeline, limits).operators.set_index("kernel"), tasks, limits)
    journal, found = Journal(folder, tasks), defaultdict(list)
    with contextlib.closing(KernelTimer(DeviceSpec(str(plan.target)))) as timer:
        tune(
            tasks,
            built_in("bayesian", BayesianOptions(), 0),
            Budget(100_000, shares, minutes * 60),
            timer,
            journal,
            seed=0,
        )
    for trial, record in journal.entries:
        found[trial.task].append(record)
    winners = select(plan, tasks, found, untuned, example, rounds=9)
    write_records(folder / WINNERS, [(tasks[name], record) for name, record in winners.items()])
    return build(plan, {name: record.schedule(tasks[name]) for name, record in winners.items()}, example).export(
        folder / "tuned"
    )


def floor_ms(plan: Plan, limits: Limits) -> float:
    """Modelled: the multiply-adds that the program executes, at the FMA peak."""
    return sum(plan.kernels[site.kernel].executed_flops for site in plan.sites) / limits.peak_gflops / 1e6


def measure(model: Model, threads: int, peers: Sequence[str], minutes: float, scratch: Path) -> dict[str, object]:
    target, folder = resolve_target(threads=threads), scratch / str(threads)
    example, limits = (
        model.example(),
        measure_limits(spec := DeviceSpec(str(target))),
    )
    started = time.perf_counter()
    plan = make_plan(model.network, target)
    programs = {"untuned": build(plan, example=example).export(folder / "untuned")}
    row: dict[str, object] = {"network": model.name, "threads": threads, "build_s": time.perf_counter() - started}
    if minutes:
        started = time.perf_counter()
        programs["tuned"] = tuned_program(model, plan, programs["untuned"], example, limits, minutes, folder)
        row["tuning_s"] = time.perf_counter() - started
    contenders = [
        *(exported(*entry) for entry in programs.items()),
        *(peer(name, model, spec, scratch) for name in peers),
    ]
    rows = race(contenders, model.inputs, model.expected, spec, ROUNDS)
    for name, each in rows.items():
        row[f"{name}_ms"] = np.median(each.samples_ms) if each.status == "ok" else np.nan
        if each.status != "ok":
            print(f"{model.name}, {threads} thread(s): {name} {each.status}: {each.comment}")
    rivals = [rows[name].samples_ms for name in RIVALS if name in rows and rows[name].status == "ok"]
    for name in programs:
        if rows[name].status == "ok" and rivals:
            ratio = max(
                (time_ratio(rows[name].samples_ms, rival, rows[name].processes) for rival in rivals),
                key=lambda ratio: ratio.median,
            )
            row |= {f"{name}_ratio": ratio.median, f"{name}_low": ratio.low, f"{name}_high": ratio.high}
    share = plan.flops / np.median(rows["untuned"].samples_ms or [np.nan]) / 1e6 / limits.peak_gflops
    (timeline,) = record_timelines([programs["untuned"]], rounds=3, plain=False)
    families = Profile(timeline, limits).operators.groupby("family").share.sum().nlargest(3)
    row["profile"] = ", ".join(f"{name} {part:.0%}" for name, part in families.items())
    row["floor_ms"] = floor_ms(plan, limits)
    return row | {"peak_gflops": limits.peak_gflops, "peak_share": share, "error": rows["untuned"].error}


def run(
    arguments: argparse.Namespace,
    title: str,
    names: Sequence[str],
    threads: Sequence[int],
    peers: Sequence[str],
    minutes: float,
    load: Callable[[str], Model] = load_model,
) -> None:
    print("A ratio is our time over that of the faster of ONNX Runtime and OpenVINO, with its 95% interval.")
    rows, threads = [], [arguments.threads] if arguments.threads else threads
    for name in models(arguments, names):
        try:
            model = load(name)
        except InputError as error:
            rows.append({"network": name, "threads": threads[0], "failure": str(error)})
            continue
        with tempfile.TemporaryDirectory() as scratch:
            rows += [measure(model, count, peers, minutes, Path(scratch)) for count in threads]
            for found in Path(scratch).glob(f"*/{WINNERS}"):  # for `workbench export-records`
                shutil.copytree(found, arguments.out / "records" / f"{name}-{found.parent.name}", dirs_exist_ok=True)
        pd.DataFrame(rows).to_csv(arguments.out / f"{title}.csv", index=False)
        print(f"{name} measured", flush=True)
    publish(arguments, title, table := pd.DataFrame(rows))
    compared = table.dropna(subset=(columns := [column for column in table if column.endswith("_ratio")]))
    if not columns:
        return
    ratios = compared.groupby("threads")[columns].agg([gmean, "max"])
    ratios.columns = ["_".join(column) for column in ratios.columns]
    publish(arguments, f"{title}_summary", ratios.reset_index())


def main(arguments: argparse.Namespace) -> None:
    run(
        arguments,
        "networks",
        NETWORKS,
        (1, 2),
        arguments.peers or (*RIVALS, "pytorch", "torch_compile"),
        arguments.minutes,
    )
