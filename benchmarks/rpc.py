"""RPC on loopback: its agreement with a local measurement, how tuning scales, and how soon faults are reported."""

import argparse
import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tvm

from benchmarks.common import publish
from workbench.common.statistics import MIN_ROUNDS, time_ratio
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings, compile, plan_of
from workbench.frontend.models.catalog import load_model
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.devices.tracker import LOOPBACK, local_fleet
from workbench.lab.races.race import exported, race
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.trials.timer import kernel_timer
from workbench.lab.tuning.journal import Journal
from workbench.lab.tuning.loop import SearchSettings, run_searches

KEY, SMALL_MODEL = "bench", "dense:24x32x16"


def agreement(tiny: bool) -> pd.DataFrame:
    """Time one program on this machine and through a server on it."""
    source, rows = load_model(SMALL_MODEL if tiny else "resnet50"), []
    thread_counts, repeats, rounds = ([1], 1, 1) if tiny else ([1, 2], MIN_ROUNDS, 5)

    def median_ms(folder: Path, spec: DeviceSpec) -> float:
        (row,) = race([exported("ours", folder)], source.inputs, source.expected, spec, rounds).values()
        return float(np.median(row.samples_ms))

    with tempfile.TemporaryDirectory() as scratch, local_fleet(1, KEY) as fleet:
        for threads in thread_counts:
            target = resolve_target(threads=threads)
            folder = compile(source, Settings(target, check="later")).export(Path(scratch, "program"))
            specs = DeviceSpec(str(target)), DeviceSpec(str(target), fleet.tracker, KEY)
            # Whole races take turns. Within one, the server's idle threads would spin while the local side is timed.
            here, there = np.transpose([[median_ms(folder, spec) for spec in specs] for _ in range(repeats)])
            ratio = time_ratio(there, here)
            rows.append((threads, np.median(here), np.median(there), ratio.median, ratio.low, ratio.high))
    return pd.DataFrame(rows, columns=["threads", "local_ms", "rpc_ms", "ratio", "low", "high"])


def scaling(tiny: bool) -> pd.DataFrame:
    """Tune on one server and on several. Each is made slow, as a board would be."""
    server_counts, trials, wait_seconds = ([1, 2], 2, 0.01) if tiny else ([1, 8], 32, 3)

    def wait_before_each_measurement(_: object) -> None:  # nested, so that servers need not import this module
        evaluator = tvm.get_global_func("runtime.RPCTimeEvaluator")

        def slow(*arguments: object) -> object:
            time.sleep(wait_seconds)
            return evaluator(*arguments)

        tvm.register_global_func("runtime.RPCTimeEvaluator", slow, override=True)

    tasks, rows = extract_tasks(plan_of(load_model(SMALL_MODEL), Settings(resolve_target(threads=1)))), []
    (task,) = tasks.values()
    for servers in server_counts:
        with (
            tempfile.TemporaryDirectory() as scratch,
            local_fleet(servers, KEY) as fleet,
            contextlib.closing(kernel_timer(DeviceSpec(str(task.target), fleet.tracker, KEY))) as timer,
        ):
            for server in fleet.servers:
                server.call(wait_before_each_measurement, timeout=60)
            started = time.perf_counter()
            list(timer.measure(task.workload, [task.default().mod] * servers * 2))  # workers start and connect
            warm, journal = time.perf_counter(), Journal(Path(scratch), tasks)
            run_searches(journal, SearchSettings([resolve_strategy("random")], trials), timer)
            rows.append((servers, (journal.table().status == "ok").sum(), warm - started, time.perf_counter() - warm))
    table = pd.DataFrame(rows, columns=["servers", "trials", "warm_up_s", "seconds"])
    note = f"simulation: a measurement waits {wait_seconds} s"
    return table.assign(speedup=table.seconds[0] / table.seconds, note=note)


def faults(tiny: bool) -> pd.DataFrame:
    """Time how soon the command line reports each fault."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch, local_fleet(1, KEY) as fleet, socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        cases = {
            "unknown key": ["-p", "rpc_key", "other"],
            "dead tracker": ["-p", "rpc_port", str(closed.getsockname()[1])],
            "wrong architecture": ["-p", "target", "rk3399"],
            "silent server": [],
        }
        command = [str(Path(sys.executable).with_name("workbench")), "run", "network_benchmark"]
        command += ["-p", "rpc_key", KEY, "-p", "rpc_port", str(fleet.tracker.port)]
        for fault, flags in list(cases.items())[: 1 if tiny else None]:
            if not flags:
                fleet.servers[0].pause()
            started = time.perf_counter()
            done = subprocess.run([*command, *flags], cwd=scratch, capture_output=True, text=True)
            rows.append((fault, time.perf_counter() - started, done.returncode, done.stderr.strip()[-110:]))
    return pd.DataFrame(rows, columns=["fault", "seconds", "exit_status", "message"])


def main(arguments: argparse.Namespace) -> None:
    for measure in (agreement, scaling, faults):
        publish(arguments, f"rpc_{measure.__name__}", measure(arguments.tiny))
