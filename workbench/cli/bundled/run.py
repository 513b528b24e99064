"""Checks the program in this folder against its example, and times it in turns with PyTorch where that can run.

It writes a run folder, which the workbench's `compare` notebook opens.
"""

import argparse
import csv
import datetime
import functools
import json
import os
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.cli.bundled.contenders import MODEL, RUNTIME, Contender, open_gpu, open_program, open_torch
from workbench.cli.bundled.tvm_calls import Runtime
from workbench.common import host
from workbench.common.errors import CheckError, InputError, RunError, first_line
from workbench.common.statistics import NOISY_SPREAD, Interval, spread, time_ratio, verdict
from workbench.lab.timing.turns import in_turns
from workbench.runtime.example import Example

FOLDER = Path(__file__).resolve().parent
MODEL_EXAMPLE = "model.npz"  # beside an int8 program, whose own example has the quantised model's outputs
OURS, PEERS = "workbench", ("pytorch", "torch_compile")
SAMPLE_SECONDS = 0.005
SPIN_SECONDS = 0.25  # for which an idle pool of threads may keep its cores busy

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
        require_usable(about, manifest)
        rows, gpu = measure(about, manifest, list(dict.fromkeys(arguments.peers)), arguments.rounds)
        write_run(out, about, manifest, rows, gpu, now)
    except (InputError, RunError, CheckError, OSError) as error:
        print(f"run.py: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    print(*findings(rows), f"Run: {out}", sep="\n")
    return 0


def require_usable(about: Row, manifest: Row) -> None:
    """A damaged library, or an instruction that the CPU lacks, would kill the process."""
    for name, checksum in manifest["checksums"].items():
        if zlib.crc32((FOLDER / name).read_bytes()) != checksum:
            raise InputError(f"{name} is damaged: it is not as it was written")
    if (system := host.machine()["system"]) != about["system"]:
        raise InputError(f"the bundle is for {about['system']}, and this is {system}")
    if lacking := set(about["cpu_features"]) - host.cpu_flags():
        raise InputError(
            f"the program needs {', '.join(sorted(lacking))}, which this CPU lacks; bundle it for this CPU"
        )


def measure(about: Row, manifest: Row, peers: list[str], rounds: int) -> tuple[list[Row], str]:
    """The rows of results.csv, and the GPU's name. If the program itself is wrong, nothing is timed."""
    threads, on_gpu = about["threads"], bool(about["architecture"])
    os.environ |= {"TVM_NUM_THREADS": str(threads), "TVM_BIND_THREADS": "0"}
    example, absence = Example.load(FOLDER / "example.npz"), reason_no_torch() if peers else ""
    runtime = Runtime(FOLDER / RUNTIME)
    gpu = open_gpu(runtime, FOLDER, about["architecture"]) if on_gpu else ""
    contenders = {OURS: open_program(runtime, FOLDER, manifest, example.inputs, on_gpu)}
    half = on_gpu and about["dtype"] != "float32"
    labels = {"workload": about["model"], "target": about["target"] + f" on {gpu}" * on_gpu}
    dtypes = {OURS: about["dtype"]} | dict.fromkeys(peers, "float16" if half else "float32")
    rows = {name: labels | {"variant": name, "dtype": dtype, "status": "ok"} for name, dtype in dtypes.items()}
    rows[OURS]["error"] = example.check(contenders[OURS].outputs())
    if (FOLDER / MODEL_EXAMPLE).exists():
        example = Example.load(FOLDER / MODEL_EXAMPLE)
    for name in peers:
        if absence:
            rows[name] |= {"status": "skipped", "comment": absence}
            continue
        try:
            peer = open_torch(FOLDER, example.inputs, threads, on_gpu, half, compiled=name == "torch_compile")
            rows[name]["error"], contenders[name] = example.check(peer.outputs()), peer
        except Exception as error:  # PyTorch and its compiler raise many kinds
            rows[name] |= {"status": "failed", "comment": first_line(error)}
    pause = SPIN_SECONDS * (threads > 1 and len(contenders) > 1)
    turns: list[Callable[[], float]] = [functools.partial(sample_ms, each, pause) for each in contenders.values()]
    samples = dict(zip(contenders, in_turns(turns, rounds), strict=True))
    for name, times in samples.items():
        rows[name] |= figures(times, samples[OURS], about["flops"], len(samples) - 1)
    return list(rows.values()), gpu


def reason_no_torch() -> str:
    if not (FOLDER / MODEL).exists():
        return f"the bundle has no {MODEL}"
    try:
        import torch  # noqa: F401
    except ImportError:
        return "PyTorch is not installed"
    return ""


def sample_ms(contender: Contender, pause: float) -> float:
    """After an untimed call, which warms the caches. Short calls are averaged."""
    time.sleep(pause)
    contender.call()
    calls, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < SAMPLE_SECONDS:
        contender.call()
        calls, elapsed = calls + 1, time.perf_counter() - start
    return elapsed / calls * 1e3


def figures(times: list[float], ours: list[float], flops: int, comparisons: int) -> Row:
    took = Interval.of(times)
    row: Row = {"evidence": "measured", "median_ms": took.median, "low_ms": took.low, "high_ms": took.high}
    row |= {"rounds": len(times), "gflops": flops / took.median / 1e6, "spread": spread(times)}
    if row["spread"] > NOISY_SPREAD:
        row["comment"] = f"noisy: quartiles {row['spread']:.0%} apart"
    if times is not ours:
        ratio = time_ratio(times, ours, comparisons=comparisons)
        row |= {"speedup": ratio.median, "speedup_low": ratio.low, "speedup_high": ratio.high}
        row["verdict"] = verdict(ratio)
    return row


def findings(rows: list[Row]) -> list[str]:
    ours, *peers = rows
    took = Interval(ours["median_ms"], ours["low_ms"], ours["high_ms"])
    found = [f"On {ours['target']}, in {ours['dtype']}, the workbench runs {ours['workload']} in {took} ms."]
    for row in peers:
        if row["status"] == "ok":
            ratio = Interval(row["speedup"], row["speedup_low"], row["speedup_high"])
            found.append(f"{row['variant']} takes {ratio} times as long: {row['verdict']}.")
        else:
            found.append(f"{row['variant']} is not timed: {row['comment']}.")
    return found


def write_run(out: Path, about: Row, manifest: Row, rows: list[Row], gpu: str, started: datetime.datetime) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with (out / "results.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, about["columns"])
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
