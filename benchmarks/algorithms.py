"""What a search over algorithms gains on the defaults, which the cost model chose."""

import argparse
import functools
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.common import models, publish
from benchmarks.networks import NETWORKS
from workbench.common.statistics import time_ratio
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings
from workbench.frontend.models.catalog import load_model
from workbench.frontend.models.sources import Source
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.races.race import exported, race
from workbench.lab.tuning.builder import Builder
from workbench.lab.tuning.selection import kept_algorithms, search_algorithms

ROUNDS = 31
TINY_MODEL = "conv2d:32x16x16x32x3x1x1"


def measure(model: Source, threads: int, scratch: Path) -> dict[str, object]:
    target = resolve_target(threads=threads)
    builder = Builder(model, Settings(target, check="later"), DeviceSpec(str(target)), 0, [model.inputs])
    plan = builder.plan({})
    default = builder.compile(plan).export(scratch / "default")
    tried = search_algorithms(plan, functools.partial(builder.profile_algorithms, plan, default), lambda text: None)
    kept = kept_algorithms(tried)
    row: dict[str, object] = {"network": model.name, "threads": threads}
    row |= {"choices": tried.choice.nunique(), "changed": len(kept)}
    if not kept:
        return row
    searched = builder.compile(builder.plan(kept)).export(scratch / "searched")
    contenders = [exported(folder.name, folder, "float32") for folder in (searched, default)]
    after, before = race(contenders, model.inputs, model.expected, builder.spec, ROUNDS).values()
    ratio = time_ratio(after.samples_ms, before.samples_ms, after.processes)
    return row | {"ratio": ratio.median, "low": ratio.low, "high": ratio.high}


def main(arguments: argparse.Namespace) -> None:
    print("A ratio is the time after the search over the time before it. There is none where nothing changed.")
    rows = []
    for model in map(load_model, models(arguments, [TINY_MODEL] if arguments.tiny else NETWORKS)):
        for threads in [1] if arguments.tiny else [arguments.threads] if arguments.threads else [1, 2]:
            with tempfile.TemporaryDirectory() as scratch:
                rows.append(measure(model, threads, Path(scratch)))
            print(rows[-1], flush=True)
    publish(arguments, "algorithms", pd.DataFrame(rows))
