"""How often the regression gate catches a 10% slowdown, and fails an unchanged program, once the machine gets busy."""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import workbench
from benchmarks.common import publish
from benchmarks.verdicts import busy_process
from workbench.common.errors import UndecidedError
from workbench.studies.compare import CompareStudy
from workbench.studies.network_benchmark import NetworkStudy

TRIES, LAYERS = 20, 20
PLANTED = {"unchanged": 0, "a tenth more layers": LAYERS // 10}  # the layers that are added


def benchmark_run(folder: Path, layers: int, side: int, threads: int) -> str:
    """Time a chain of equal layers. Its weights are new, so that no two runs hold the same program."""
    convolutions = [torch.nn.Conv2d(64, 64, 1) for _ in range(layers)]
    for each in convolutions:
        torch.nn.init.kaiming_normal_(each.weight)
    model = torch.nn.Sequential(*(part for each in convolutions for part in (each, torch.nn.ReLU()))).eval()
    folder.mkdir()
    torch.export.save(torch.export.export(model, (torch.randn(1, 64, side, side),)), folder / "model.pt2")
    given = {"model": str(folder / "model.pt2"), "runtimes": "workbench", "threads": threads, "rounds": 6}
    run = workbench.Run("network_benchmark", given | {"out": str(folder / "run")})
    NetworkStudy(run).measure()
    run.finish([])
    return str(run.folder)


def gate(baseline: str, result: str, rounds: int) -> dict[str, Any]:
    given = {"runs": [baseline, result], "fail_on_regression": True, "rounds": rounds, "out": f"{result}-compared"}
    study, started, status = CompareStudy(workbench.Run("compare", given)), time.perf_counter(), 0
    try:
        study.check_for_regression()
    except workbench.RunError as error:
        status = 3 if isinstance(error, UndecidedError) else 1
    stored = study.history.value.iloc[1] / study.history.value.iloc[0]
    raced = {"raced_ratio": 1 / study.changes.speedup[0], "seconds": time.perf_counter() - started}
    return {"status": status, "stored_ratio": stored} | raced


def main(arguments: argparse.Namespace) -> None:
    path, side = arguments.out / "gate_tries.csv", 4 if arguments.tiny else 56
    rows = pd.read_csv(path).to_dict("records") if arguments.resume and path.exists() else []
    layers, rounds = (1, 3) if arguments.tiny else (LAYERS, 15)
    for threads in [arguments.threads] if arguments.threads else [1] if arguments.tiny else [2, 1]:
        done = sum(row["threads"] == threads for row in rows) // len(PLANTED)
        for _ in range(done, 1 if arguments.tiny else arguments.draw or TRIES):
            with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
                baseline = benchmark_run(Path(scratch, "baseline"), layers, side, threads)
                with busy_process():
                    for program, added in list(PLANTED.items())[: 1 if arguments.tiny else None]:
                        result = benchmark_run(Path(scratch, str(added)), layers + added, side, threads)
                        rows.append({"threads": threads, "program": program} | gate(baseline, result, rounds))
            pd.DataFrame(rows).to_csv(path, index=False)
    tries = pd.DataFrame(rows)
    exits = {f"exit_{status}": tries.status == status for status in (0, 1, 3)}
    how = dict.fromkeys(exits, "sum") | dict.fromkeys(["stored_ratio", "raced_ratio", "seconds"], "median")
    publish(arguments, "gate", tries.assign(**exits).groupby(["threads", "program"], as_index=False).agg(how))
