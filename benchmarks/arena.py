"""Replays our searches and other tuners on measured tables, with and without the history of other devices."""

import argparse
import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import workbench
from benchmarks import tuners
from benchmarks.common import publish
from workbench.common.errors import InputError
from workbench.common.host import core_count
from workbench.compiler.spaces.knobs import LATENCY
from workbench.lab.search.minimizing import Recording, mean_with_interval, workloads

SEEDS, CHECKPOINTS, HISTORY, HISTORY_TRIALS, MIN_RECORDS = 10, (10, 25, 50, 100), 200, 50, 200
OURS = ("bayesian", "bayesian, history", "bayesian, shuffled history", "evolutionary", "random")
PEERS = ("optuna", *tuners.KERNEL_TUNER)
SCORES = [f"at_{count}" for count in CHECKPOINTS]


@functools.cache
def recording(path: Path) -> Recording:
    return Recording(workbench.read_log(path))


def same_kernel(path: Path, paths: Sequence[Path]) -> list[Path]:
    """The other devices' tables, which are named KERNEL-DEVICE."""
    return [each for each in paths if each != path and each.name.partition("-")[0] == path.name.partition("-")[0]]


def ours(name: str, path: Path, others: Sequence[Path], seed: int, trials: int) -> pd.DataFrame:
    table, random = recording(path), np.random.default_rng(seed)
    history = [recording(each).table.sample(HISTORY, random_state=random) for each in others if "history" in name]
    if "shuffled" in name:
        history = [each.assign(**{LATENCY: random.permutation(each[LATENCY])}) for each in history]
    trials = min(trials, HISTORY_TRIALS) if history else trials

    def objective(configuration: dict[str, object]) -> float | None:
        return table.times[tuple(table.space.options[knob].index(value) for knob, value in configuration.items())]

    return workbench.minimize(objective, table.table, trials, name.partition(",")[0], seed, history)


def searches(
    path: Path, others: Sequence[Path], names: Sequence[str], seeds: int, most: int
) -> Iterator[dict[str, object]]:
    table = recording(path)

    def row(name: str, seed: int, times: Sequence[float | None], budget: int = most) -> dict[str, object]:
        shares = np.nan_to_num(table.optimum_ms / np.array(times, float))
        scores = {f"at_{count}": shares[:count].max() if count <= budget else np.nan for count in CHECKPOINTS}
        return {"table": path.name, "strategy": name, "seed": seed, "trials": len(times)} | scores

    for seed in range(seeds):
        for name in (each for each in OURS if each in names and (others or "history" not in each)):
            found = ours(name, path, others, seed, most)
            yield row(name, seed, found[LATENCY], len(found)) | {"search_ms": 1e3 * found.search_s.mean()}
        if "optuna" in names:
            yield row("optuna", seed, tuners.optuna_tpe(table, most, seed))
    if theirs := [name for name in tuners.KERNEL_TUNER if name in names]:
        for name, runs in tuners.kernel_tuner_strategies(table, theirs, most, seeds).items():
            yield from (row(f"kernel_tuner {name}", seed, times) for seed, times in enumerate(runs))


def one_table(path: Path, paths: Sequence[Path], names: Sequence[str], seeds: int, trials: int) -> pd.DataFrame:
    with threadpool_limits(1):
        table = pd.DataFrame(searches(path, same_kernel(path, paths), names, seeds, trials))
    print(f"{path.name} replayed", flush=True)
    return table


def is_replayable(path: Path) -> bool:
    return len(log := workbench.read_log(path)) >= MIN_RECORDS and len(workloads(log)) == 1


def write_tiny_tables(folder: Path) -> Path:
    """Write two tables of made-up times for one kernel, so that `--tiny` needs no data."""
    folder.mkdir(exist_ok=True)
    table = pd.DataFrame(itertools.product(range(1, 17), repeat=2), columns=["x", "y"])
    for best in (5, 6):
        times = 1 + (table.x - best) ** 2 + (table.y - 11) ** 2
        table.assign(latency_ms=times).to_csv(folder / f"made_up-{best}.csv", index=False)
    return folder


def main(arguments: argparse.Namespace) -> None:
    logs = write_tiny_tables(arguments.out / "made_up_tables") if arguments.tiny else arguments.logs
    seeds, trials = (1, CHECKPOINTS[0]) if arguments.tiny else (arguments.draw or SEEDS, CHECKPOINTS[-1])
    found = [each for pattern in (arguments.models or "*.csv*,*.log").split(",") for each in logs.glob(pattern)]
    if not (paths := sorted(filter(is_replayable, found))):
        raise InputError(f"{logs} has no table of {MIN_RECORDS} records; see docs/figures.md for sources")
    names = [*OURS[:3], *arguments.peers] if arguments.peers else [*OURS, *(PEERS[:2] if arguments.tiny else PEERS)]
    print("Recorded times. A score is the optimum over the best time found, as a mean over tables and seeds.")
    saved = arguments.out / "arena_searches.csv"
    table = pd.read_csv(saved) if arguments.resume and saved.exists() else pd.DataFrame()
    with ProcessPoolExecutor(core_count()) as pool:
        replay = functools.partial(one_table, paths=paths, names=names, seeds=seeds, trials=trials)
        for part in pool.map(replay, [path for path in paths if path.name not in set(table.get("table", ()))]):
            table = pd.concat([table, part.assign(evidence="recorded")])
            table.to_csv(saved, index=False)
    by_table = table[table.strategy.isin(OURS[:2])].groupby(["strategy", "table"])[SCORES].mean()
    publish(arguments, "arena_tables", by_table.reset_index())
    by_seed = table.groupby(["strategy", "seed"], sort=False)[SCORES].mean().groupby("strategy", sort=False)
    summary = table.groupby("strategy", sort=False)[[*SCORES, "trials", "search_ms"]].mean()
    summary["half_interval_at_50"] = by_seed.at_50.apply(lambda each: np.ptp(mean_with_interval(each)[1:]) / 2)
    publish(arguments, "arena", summary.reset_index())
