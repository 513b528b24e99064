"""A real tracker and real servers on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
import tvm
from helpers import WORKBENCH, calling, dense_tasks, free_port, wrong

import workbench
from workbench import cli
from workbench.common.errors import TrackerError
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.device_worker import DeviceService, on_device
from workbench.lab.devices.finding import find_device_spec
from workbench.lab.devices.options import Devices
from workbench.lab.devices.tracker import LOOPBACK, Tracker, local_fleet
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.trials.timer import kernel_timer
from workbench.lab.tuning.journal import Journal
from workbench.lab.tuning.loop import SearchSettings, run_searches
from workbench.studies.network_benchmark import NetworkStudy
from workbench.studies.tuning import TuningStudy
from workbench.studies.vm_profiler import ProfilerStudy

KEY = "board"


def on(tracker, **more):
    return {"rpc_key": KEY, "rpc_port": tracker.port} | more


def spec_on(tracker, target=None, notify=print, **more):
    return find_device_spec(resolve_target(target, 1), Devices(**on(tracker, **more)), True, notify)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """TVM's own tracker and two of its servers, unchanged. Only its optional import of torch is left out."""
    tracker, processes = Tracker(LOOPBACK, free_port()), []

    hidden = tmp_path_factory.mktemp("no_torch")  # each of them starts a second process, so this goes on the path
    (hidden / "torch.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": str(hidden)}

    def start(program, port, *flags):
        ports = [f"--host={LOOPBACK}", f"--port={port}", f"--port-end={port + 1}"]
        command = [sys.executable, "-m", f"tvm.exec.{program}", *ports, *flags]
        processes.append(subprocess.Popen(command, env=environment, start_new_session=True))

    def wait_for(condition):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            with contextlib.suppress(TrackerError, KeyError):
                if condition():
                    return
            time.sleep(0.1)
        pytest.fail("the tracker or its servers did not start")

    try:
        start("rpc_tracker", tracker.port)
        wait_for(lambda: tracker.queues() == {})
        for _ in range(2):
            start("rpc_server", free_port(), f"--tracker={LOOPBACK}:{tracker.port}", f"--key={KEY}", "--silent")
        wait_for(lambda: tracker.queues()[KEY].free == 2)
        yield tracker
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def test_devices_prints_the_queue(stock, capsys):
    assert cli.main(["devices", "--port", str(stock.port)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split() for line in lines] == [["key", "total", "free", "pending"], [KEY, "2", "2", "0"]]


def test_tuning_runs_on_stock_servers(stock, open_run, monkeypatch):
    monkeypatch.setattr("workbench.lab.trials.timer.LEASE_SECONDS", 0.2)  # so that devices go back to the queue
    study = TuningStudy(open_run("tuning", model="dense:24x32x16", trials=4, strategies="bayesian", **on(stock)))
    assert study.tune().trials.status.tolist() == ["ok"] * 4
    results = study.compare().set_index("variant")
    assert results.status.tolist() == ["ok", "ok", "skipped", "skipped"]
    assert results.target["tuned"].endswith(f"on {KEY}")
    assert study.profile().operators.total_ms.gt(0).all()
    assert stock.queues()[KEY].total == 2


def test_benchmarking_runs_on_stock_servers_and_goes_on_past_a_wrong_target(stock, open_run):
    values = {"model": "multilayer_perceptron", "target": "rk3399,host", "runtimes": "workbench", "per_layer": True}
    study = NetworkStudy(open_run("network_benchmark", **values, **on(stock)))
    foreign, native = study.measure().itertuples()
    assert (foreign.status, "architecture" in foreign.comment) == ("failed", True)
    assert (native.status, native.evidence, native.error < 1e-4, native.median_ms > 0) == ("ok", "measured", True, True)
    assert study.layers.layer.tolist() == ["0, 1", "2, 3", "4"]


def test_profiling_runs_on_stock_servers(stock, open_run):
    study = ProfilerStudy(open_run("vm_profiler", model="dense:24x32x16", **on(stock)))
    assert "timed alone" in " ".join(study.findings())
    program = workbench.compile(torch.nn.Linear(16, 32), torch.randn(4, 16), threads=1)
    program.example = replace(program.example, expected=(program.example.expected[0] + 1,))
    with pytest.raises(workbench.CheckError, match="wrong output"):
        workbench.profile(program, **on(stock))


def test_a_program_of_varying_shapes_runs_at_each_size_on_a_stock_server(stock):
    rows = ({0: torch.export.Dim("rows", max=64)},)
    program = workbench.compile(torch.nn.Linear(16, 32), torch.randn(4, 16), threads=1, dynamic_shapes=rows)
    table = workbench.race({"ours": program}, sizes=[1, 50], rounds=3, **on(stock))
    assert (table["size"].tolist(), table.status.tolist()) == ([1, 50], ["ok", "ok"])


def test_an_unknown_key_a_wrong_architecture_and_a_missing_gpu_are_named(stock):
    with pytest.raises(workbench.InputError, match=f"no device 'bored'; it has {KEY}"):
        spec_on(stock, rpc_key="bored")
    with pytest.raises(workbench.RunError, match=r"library for armv7l-linux-gnueabihf: is that its architecture"):
        spec_on(stock, "rasp3b")
    with pytest.raises(workbench.RunError, match="no opencl device"):
        spec_on(stock, "opencl")


def test_a_server_with_too_few_threads_times_nothing(stock):
    spec = replace(spec_on(stock), target=str(resolve_target(threads=1024)))
    with pytest.raises(workbench.RunError, match="TVM_NUM_THREADS=1024"):
        on_device(spec, DeviceService, lambda _: None)


def test_a_dead_or_silent_tracker_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status = cli.main(["run", "tuning", "-p", "rpc_key", KEY, "-p", "rpc_port", str(free_port())])
    assert (status, "does not answer" in capsys.readouterr().err) == (1, True)
    monkeypatch.setattr("workbench.lab.devices.tracker.ANSWER_SECONDS", 0.2)
    with socket.create_server((LOOPBACK, 0)) as silent, pytest.raises(TrackerError, match="timed out"):
        Tracker(*silent.getsockname()).queues()


def test_waiting_for_a_busy_device_is_shown_and_is_no_timeout(stock):
    sessions, said = [tvm.rpc.connect(*stock.request(KEY)) for _ in range(2)], []

    def notify(text):
        """The notice comes after one second, so the whole wait is longer than `rpc_timeout`."""
        said.append(text)
        threading.Timer(2.2, sessions.clear).start()

    assert spec_on(stock, notify=notify, rpc_timeout=3).key == KEY
    assert said == [f"Waiting for a {KEY} device: 2 busy, 1 in the queue"]


def test_a_server_that_dies_costs_no_trial_and_the_last_one_stops_the_run(tmp_path, monkeypatch):
    tasks, request = dense_tasks(), Tracker.request
    monkeypatch.setattr(Tracker, "request", lambda *arguments, grace_seconds: request(*arguments))  # none comes back

    def search(fleet, kill_at):
        def kill(_text, done, _total):
            if done in kill_at:
                fleet.servers[kill_at.index(done)].close()

        with contextlib.closing(kernel_timer(spec_on(fleet.tracker))) as timer:
            settings = SearchSettings([replace(resolve_strategy("random"), batch=4)], trials=28)
            run_searches(Journal(tmp_path, tasks), settings, timer, on_trial=kill)

    with local_fleet(2, KEY) as fleet, pytest.raises(TrackerError, match="is gone"):
        search(fleet, [2, 10])
    before = pd.read_csv(tmp_path / "trials.csv")
    assert 10 <= len(before) < 24
    with local_fleet(2, KEY) as fleet:
        search(fleet, [len(before) + 2])
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert (trials.trial.tolist(), set(trials.status)) == (list(range(1, 29)), {"ok"})


def test_bad_kernels_are_caught_on_a_device_and_a_silent_server_is_named(monkeypatch):
    (task,) = dense_tasks().values()
    good = task.default().mod
    with local_fleet(1, KEY) as fleet:
        with contextlib.closing(kernel_timer(spec := spec_on(fleet.tracker))) as timer:
            outcomes = list(timer.measure(task.workload, [wrong(good), calling(good, "abort"), good]))
        assert [outcome.cause for outcome in outcomes] == ["wrong", "crash", None]
        assert np.isfinite(outcomes[2].latency_ms)
        while not fleet.tracker.queues()[KEY].free:
            time.sleep(0.05)
        fleet.servers[0].pause()
        monkeypatch.setattr("workbench.lab.devices.tracker.ANSWER_SECONDS", 1)
        with pytest.raises(TrackerError, match="no board server answers"):
            spec_on(spec.tracker, rpc_timeout=1)


def test_the_fleet_command_listens_on_loopback_and_leaves_nothing():
    port = free_port()
    with subprocess.Popen([WORKBENCH, "fleet", "--servers=2", f"--port={port}"], stdout=subprocess.PIPE) as process:
        try:
            assert b"2 server(s)" in process.stdout.readline()
            assert Tracker(LOOPBACK, port).queues()["local"].free == 2
            family = psutil.Process(process.pid).children(recursive=True)
            listening = [each for child in family for each in child.net_connections() if each.status == "LISTEN"]
            assert [each.laddr.ip for each in listening] == [LOOPBACK] * 3
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert not any(child.is_running() for child in family)
