"""Each network, untuned and tuned, beside the other runtimes: batch 1, one thread and two."""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean

from benchmarks.common import models, publish
from workbench.common.errors import InputError
from workbench.common.statistics import time_ratio
from workbench.compiler.plan import Plan
from workbench.compiler.records.file_names import WINNERS
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings, compile, plan_of
from workbench.frontend.models.catalog import load_model
from workbench.frontend.models.sources import Source
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import record_timelines
from workbench.lab.races.peers import peer
from workbench.lab.races.race import exported, race
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.timing.limits import Limits, measure_limits
from workbench.lab.tuning.loop import SearchSettings
from workbench.lab.tuning.models import tune

NETWORKS = ("resnet50", "mobilenetv1", "mobilenetv2", "inceptionv3", "vgg16", "bert", "gpt2")
RIVALS = ("onnxruntime", "openvino")
ROUNDS = 15
TINY_MODEL, TINY_MINUTES = "dense:8x16x16", 0.002


def floor_ms(plan: Plan, limits: Limits) -> float:
    """The modelled time of the program's multiply-adds at the peak for their type."""
    kernels = (plan.kernels[site.kernel] for site in plan.sites)
    return sum(each.executed_flops / limits.peak_of(each.family) for each in kernels) / 1e6


def measure(
    model: Source, dtype: str, threads: int, peers: Sequence[str], minutes: float, scratch: Path
) -> dict[str, object]:
    target, folder = resolve_target(threads=threads), scratch / str(threads)
    spec, settings = DeviceSpec(str(target)), Settings(target, dtype, check="later")  # the race checks the programs
    model.example(dtype)  # runs the reference, which is no part of the time to build
    limits, started = measure_limits(spec, dtype), time.perf_counter()
    plan = plan_of(model, settings)
    programs = {"untuned": compile(model, settings, plan).export(folder / "untuned")}
    row: dict[str, object] = {"network": model.name, "threads": threads, "build_s": time.perf_counter() - started}
    if minutes:
        started, search = time.perf_counter(), SearchSettings([resolve_strategy("bayesian")], 100_000, minutes=minutes)
        result = tune(model, settings, search, spec, folder, folder / "stages")
        programs["tuned"] = result.program.export(folder / "tuned")
        row["tuning_s"] = time.perf_counter() - started
    contenders = [
        *(exported(*entry, dtype) for entry in programs.items()),
        *(peer(name, model, spec, scratch, dtype) for name in peers),
    ]
    rows = race(contenders, model.inputs, model.expected, spec, ROUNDS)
    for name, each in rows.items():
        row[f"{name}_ms"] = np.median(each.samples_ms) if each.status == "ok" else np.nan
        if each.dtype:
            row[f"{name}_error"] = each.error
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
    share = plan.flops / np.median(rows["untuned"].samples_ms or [np.nan]) / 1e6 / limits.highest
    (timeline,) = record_timelines([programs["untuned"]], rounds=3, plain=False)
    families = Profile(timeline, limits).operators.groupby("family").share.sum().nlargest(3)
    row["profile"] = ", ".join(f"{name} {part:.0%}" for name, part in families.items())
    row["floor_ms"] = floor_ms(plan, limits)
    return row | {"peak_gflops": limits.highest, "peak_share": share, "error": rows["untuned"].error}


def run(
    arguments: argparse.Namespace,
    title: str,
    names: Sequence[str],
    threads: Sequence[int],
    peers: Sequence[str],
    minutes: float,
    load: Callable[[str], Source] = load_model,
) -> None:
    print("A ratio is our time divided by that of the faster of ONNX Runtime and OpenVINO, with its 95% interval.")
    if arguments.tiny:
        threads, peers, minutes = threads[:1], peers[:1], min(minutes, TINY_MINUTES)
    rows: list[dict[str, object]] = []
    title += "" if arguments.dtype == "float32" else f"_{arguments.dtype}"
    threads = [arguments.threads] if arguments.threads else threads
    for name in models(arguments, names):
        try:
            model = load(name)
        except InputError as error:
            rows.append({"network": name, "threads": threads[0], "failure": str(error)})
            continue
        with tempfile.TemporaryDirectory() as scratch:
            rows += [measure(model, arguments.dtype, count, peers, minutes, Path(scratch)) for count in threads]
            for found in Path(scratch).glob(f"*/{WINNERS}"):  # for `workbench export-records`
                shutil.copytree(found, arguments.out / "records" / f"{name}-{found.parent.name}", dirs_exist_ok=True)
        pd.DataFrame(rows).to_csv(arguments.out / f"{title}.csv", index=False)
        print(f"{name} measured", flush=True)
    publish(arguments, title, table := pd.DataFrame(rows))
    if not (columns := [column for column in table.columns if column.endswith("_ratio")]):
        return
    ratios = table.dropna(subset=columns).groupby("threads")[columns].agg([gmean, "max"])
    ratios.columns = ["_".join(column) for column in ratios.columns]
    publish(arguments, f"{title}_summary", ratios.reset_index())


def main(arguments: argparse.Namespace) -> None:
    peers = arguments.peers or (*RIVALS, "pytorch", "torch_compile")
    run(arguments, "networks", [TINY_MODEL] if arguments.tiny else NETWORKS, (1, 2), peers, arguments.minutes)
