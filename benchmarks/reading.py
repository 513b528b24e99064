"""Reading large logs, indexing runs, loading a program, and starting the command. The logs and runs are made up."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import workbench
from benchmarks.common import publish
from workbench.compiler.records.database import record_line
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.frontend.compiling import Settings, plan_of
from workbench.frontend.opening import open_source
from workbench.reports.parameters.declarations import Tuning
from workbench.reports.runs.folder import RunFolder

PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def in_fresh_process(job: str, code: str) -> dict[str, object]:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", f"{code}\n{PEAK}"], capture_output=True, text=True, check=True)
    return {"job": job, "seconds": time.perf_counter() - started, "peak_gb": int(done.stdout.split()[-1]) * 1024 / 1e9}


def main(arguments: argparse.Namespace) -> None:
    records, runs, model = (10, 2, "dense:8x8x8") if arguments.tiny else (100_000, 1000, "resnet50")
    plan = plan_of(
        open_source(model if arguments.tiny else "dense:128x768x768"), Settings.from_keywords(threads=1, pretuned=False)
    )
    task, rows = max(extract_tasks(plan).values(), key=lambda task: task.kernel.flops), []
    knobs = [[f"tile_{axis}", "sp", [-1, 2, 4, 8]] for axis in "abcdefgh"]
    autotvm = {"input": ["llvm", "dense", [[128, 768], [768, 768]], {}], "config": {"entity": knobs}}
    lines = {
        "MetaSchedule": record_line(0, task, task.default(), 1e-3),
        "AutoTVM": json.dumps(autotvm | {"result": [[1e-3, 2e-3, 3e-3], 0, 1.5, 1e9], "version": 0.2}),
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name, line in lines.items():
            (path := Path(scratch, name)).write_text(f"{line}\n" * records)
            job = f"read {records:,} {name} records ({path.stat().st_size / 1e6:.0f} MB)"
            rows.append(
                in_fresh_process(job, f"import workbench; assert len(workbench.read_log({str(path)!r})) == {records}")
            )
        for number in range(runs):
            folder = RunFolder("tuning", Tuning(out=f"{scratch}/outputs/{number}"))
            folder.update({"status": "complete", "findings": ["A finding of the usual length, about one run." * 3] * 8})
            folder.close()
        index = f"from workbench.reports.pages import pages; pages.write_index(pages.Path({scratch!r}, 'outputs'))"
        rows.append(in_fresh_process(f"index {runs:,} runs", index))
        export = workbench.compile(model).export(Path(scratch, "program"))
        load = f"import workbench; program = workbench.load({str(export)!r}); program(*program.example.inputs)"
        starts = [("without", "import sys; sys.modules['torch'] = sys.modules['onnx'] = None"), ("with", "")]
        for job, first in starts[:1] if arguments.tiny else starts:  # importing PyTorch takes seconds at any size
            rows.append(in_fresh_process(f"load and call {model}, {job} PyTorch installed", f"{first}\n{load}"))
    started = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("workbench"), "--help"], capture_output=True, check=True)
    rows.append({"job": "workbench --help", "seconds": time.perf_counter() - started})
    publish(arguments, "reading", pd.DataFrame(rows))
