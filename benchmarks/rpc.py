"""RPC on loopback: its agreement with a local measurement, how tuning scales, and how soon faults are told."""

import argparse
import contextlib
import dataclasses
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
from benchmarks.strategies import main_task
from workbench.common.statistics import MIN_ROUNDS, time_ratio
from workbench.compiler.build import build
from workbench.compiler.planning import make_plan
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.models.catalog import load_model
from workbench.lab.devices.rpc.local_fleet import LOOPBACK, local_fleet
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.races.contenders import exported
from workbench.lab.races.race import race
from workbench.lab.search.options import BayesianOptions
from workbench.lab.search.strategies import built_in
from workbench.lab.trials.fleet import kernel_timer
from workbench.lab.tuning.journal import Journal
from workbench.lab.tuning.tuner import Budget, tune

KEY, WAIT_SECONDS, TRIALS = "bench", 3, 32


def agreement() -> pd.DataFrame:
    model, rows = load_model("resnet50"), []
    with tempfile.TemporaryDirectory() as scratch, local_fleet(1, KEY) as fleet:
        for threads in (1, 2):
            target = resolve_target(threads=threads)
            folder = build(make_plan(model.network, target)).export(Path(scratch, "program"))
            contender, specs = (
                exported("ours", folder),
                (DeviceSpec(str(target)), DeviceSpec(str(target), fleet.tracker, KEY)),
            )
            # Whole races take turns. Within one, the server's idle threads would spin while the local side is timed.
            here, there = np.transpose(
                [
                    [
                        np.median(race([contender], model.inputs, model.expected, spec, 5)["ours"].samples_ms)
                        for spec in specs
                    ]
                    for _ in range(MIN_ROUNDS)
                ]
            )
            rows.append((threads, np.median(here), np.median(there), *dataclasses.astuple(time_ratio(there, here))[:3]))
    return pd.DataFrame(rows, columns=["threads", "local_ms", "rpc_ms", "ratio", "low", "high"])


def scaling() -> pd.DataFrame:
    def wait_before_each_measurement() -> None:  # nested, so that servers get it without importing this module
        evaluator = tvm.get_global_func("runtime.RPCTimeEvaluator")

        def slow(*arguments: object) -> object:
            time.sleep(WAIT_SECONDS)
            return evaluator(*arguments)

        tvm.register_global_func("runtime.RPCTimeEvaluator", slow, override=True)

    task, rows = main_task("dense:24x32x16"), []
    tasks, strategy = {task.name: task}, built_in("random", BayesianOptions(), 0)
    for servers in (1, 8):
        with (
            tempfile.TemporaryDirectory() as scratch,
            local_fleet(servers, KEY, prepare=wait_before_each_measurement) as fleet,
            contextlib.closing(kernel_timer(DeviceSpec(str(task.target), fleet.tracker, KEY))) as timer,
        ):
            started = time.perf_counter()
            list(timer.measure(task.workload, [task.default().mod] * servers * 2))  # workers start and connect
            warm, journal = time.perf_counter(), Journal(Path(scratch), tasks)
            tune(tasks, strategy, Budget(TRIALS, {task.name: 1}), timer, journal, seed=0)
            rows.append((servers, (journal.table().status == "ok").sum(), warm - started, time.perf_counter() - warm))
    table = pd.DataFrame(rows, columns=["servers", "trials", "warm_up_s", "seconds"])
    return table.assign(
        speedup=table.seconds[0] / table.seconds, note=f"simulation: a measurement waits {WAIT_SECONDS} s"
    )


def faults() -> pd.DataFrame:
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
        for fault, flags in cases.items():
            if not flags:
                fleet.servers[0].pause()
            started = time.perf_counter()
            done = subprocess.run([*command, *flags], cwd=scratch, capture_output=True, text=True)
            rows.append((fault, time.perf_counter() - started, done.returncode, done.stderr.strip()[-110:]))
    return pd.DataFrame(rows, columns=["fault", "seconds", "exit_status", "message"])


def main(arguments: argparse.Namespace) -> None:
    for measure in (agreement, scaling, faults):
        publish(arguments, f"rpc_{measure.__name__}", measure())
