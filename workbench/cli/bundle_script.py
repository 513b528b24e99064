"""Checks the program in this folder against its example, and times it in turns with PyTorch where that can run.

It writes a run folder, which the workbench's `compare` notebook opens.
"""

import argparse
import csv
import datetime
import functools
import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from workbench.common import host
from workbench.common.errors import CheckError, InputError, RunError, first_line
from workbench.common.statistics import Interval
from workbench.lab.timing.clock import TURN_SECONDS, Runner, Timed, clocked, in_turns, median_ms, wait_until_idle
from workbench.lab.timing.results import RESULT_COLUMNS, Measurement
from workbench.runtime.example import Example
from workbench.runtime.standalone.loader import load
from workbench.studies.wording import in_times, latency, named

FOLDER = Path(__file__).resolve().parent
MODEL = "model.pt2"
MODEL_EXAMPLE = "model.npz"  # beside an int8 program, whose own example has the quantised model's outputs
OURS, PEERS = "workbench", ("pytorch", "torch_compile")
SPEEDUP_COLUMNS = ["speedup", "speedup_low", "speedup_high", "verdict"]

Row = dict[str, Any]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="Interleaved rounds of timing")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="What else to time; by default both")
    parser.add_argument("--out", type=Path, help="The run folder; by default a new one under outputs/ in the bundle")
    arguments, now = parser.parse_args(), datetime.datetime.now(datetime.UTC)
    out = arguments.out or FOLDER / "outputs" / f"{now:%Y%m%d-%H%M%S}-bundle"
    try:
        if arguments.rounds < 1:
            raise InputError(f"--rounds: must be at least 1, got {arguments.rounds}")
        if out.is_file() or (out.exists() and any(out.iterdir())):
            raise InputError(f"--out: {out} exists and is not an empty folder")
        about, manifest = (json.loads((FOLDER / name).read_text()) for name in ("bundle.json", "program.json"))
        about["threads"] = json.loads(manifest["target"]).get("num-cores", 1)
        rows, gpu = measure(about, list(dict.fromkeys(arguments.peers)), arguments.rounds)
        write_run(out, about, manifest, rows, gpu, now)
    except (InputError, RunError, CheckError, OSError) as error:
        print(f"run.py: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    print(*findings(rows), f"Run: {out}", sep="\n")
    return 0


def measure(about: Row, peers: list[str], rounds: int) -> tuple[list[Row], str]:
    """Return the rows of results.csv and the GPU's name. If the program itself is wrong, nothing is timed."""
    example, absence = Example.load(FOLDER / "example.npz"), reason_no_torch() if peers else ""
    program = load(FOLDER)
    threads, gpu, on_gpu = program.threads, program.gpu, program.on_gpu
    runner = Runner(program.run_afresh, lambda inputs: clocked(program.call_in_place(inputs)))
    results, timers = {OURS: Measurement(OURS, error=runner.check(example))}, {OURS: runner.timer(example.inputs)}
    if (FOLDER / MODEL_EXAMPLE).exists():
        example = Example.load(FOLDER / MODEL_EXAMPLE)
    half = on_gpu and about["dtype"] != "float32"
    for name in peers:
        if absence:
            results[name] = Measurement(name, "skipped", comment=absence)
            continue
        try:
            runner = open_peer(example, threads, on_gpu, name == "torch_compile", half)
            results[name], timers[name] = Measurement(name, error=runner.check(example)), runner.timer(example.inputs)
        except Exception as error:  # PyTorch and its compiler raise many kinds
            results[name] = Measurement(name, "failed", comment=first_line(error))
    samples = in_turns([functools.partial(turn, timer) for timer in timers.values()], rounds)
    for name, times in zip(timers, samples, strict=True):
        results[name].samples_ms = times
    target, rows = f"{about['target']} on {gpu}" if on_gpu else about["target"], []
    for name, result in results.items():
        dtype = about["dtype"] if name == OURS else "float16" if half else "float32"
        speedup = zip(SPEEDUP_COLUMNS, result.ratio_to(results[OURS], len(timers) - 1), strict=True)
        rows.append(result.row(about["model"], target, dtype, about["flops"]) | dict(speedup))
    return rows, gpu


def reason_no_torch() -> str:
    """Return why PyTorch cannot take part, or else import it, so that its CUDA runtime loads before TVM's."""
    if not (FOLDER / MODEL).exists():
        return f"the bundle has no {MODEL}"
    try:
        importlib.import_module("torch")
    except ImportError:
        return "PyTorch is not installed"
    return ""


def open_peer(example: Example, threads: int, on_gpu: bool, compiled: bool, half: bool) -> Runner:
    import torch

    from workbench.lab.races.pytorch_peer import open_torch

    return open_torch(torch.export.load(FOLDER / MODEL), example.inputs, threads, on_gpu, compiled, half)


def turn(timer: Timed) -> float:
    """Take one sample, after the last contender's threads have stopped and a first call has warmed the caches."""
    wait_until_idle()
    timer()
    return median_ms(timer, 1, TURN_SECONDS)


def findings(rows: list[Row]) -> list[str]:
    ours, *peers = rows
    took = latency(SimpleNamespace(**ours))
    found = [f"On {ours['target']}, in {ours['dtype']}, the workbench runs {ours['workload']} in {took}."]
    for row in peers:
        if row["status"] == "ok":
            ratio = Interval(row["speedup"], row["speedup_low"], row["speedup_high"]).inverse
            found.append(in_times("it", ratio, row["verdict"], named(row["variant"]), lambda _, value: value))
        else:
            found.append(f"{named(row['variant'])} was not timed: {row['comment']}.")
    return found


def write_run(out: Path, about: Row, manifest: Row, rows: list[Row], gpu: str, started: datetime.datetime) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with (out / "results.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, [*RESULT_COLUMNS, "spread", *SPEEDUP_COLUMNS])
        table.writeheader()
        table.writerows(rows)
    record = {
        "format_version": 1,
        "notebook": "bundle",
        "status": "complete",
        "started": started.isoformat(timespec="seconds"),
        "parameters": {name: about[name] for name in ("model", "target", "dtype")} | {"rounds": rows[0]["rounds"]},
        "versions": host.versions() | about["versions"],
        "machine": host.machine() | ({"gpu": gpu} if gpu else {}),
        "target": manifest["target"],
        "threads": about["threads"],
        "findings": findings(rows),
    }
    (out / "run.json").write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(main())
