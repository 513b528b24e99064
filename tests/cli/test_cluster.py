"""A sweep on a real Dask scheduler, with two workers on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import time

import distributed
import nbformat
import pandas as pd
import psutil
from helpers import WORKBENCH, free_port

from workbench import cli
from workbench.reports.runs.record import read_record

POINT = """
import os, pathlib, time
log = pathlib.Path({log!r})
with log.open("a") as file:
    print(seed, strategies, os.environ["MACHINE"], file=file)
if strategies == "b" and not log.with_name("killed").exists():
    log.with_name("holding").touch()
    time.sleep(60)
assert "MALLOC_TRIM_THRESHOLD_" not in os.environ
assert (seed, strategies) != (2, "b"), "unlucky"
"""


@contextlib.contextmanager
def dask(*arguments, cwd, **environment):
    command = [sys.executable, "-m", "dask", *arguments, "--no-dashboard"]
    with subprocess.Popen(command, cwd=cwd, env=os.environ | environment, stderr=subprocess.DEVNULL) as process:
        yield process
        process.kill()


def test_a_lost_worker_costs_a_retry_and_compared_strategies_stay_together(tmp_path):
    (home := tmp_path / "home").mkdir()
    parameters = nbformat.v4.new_code_cell('seed = 0\nstrategies = "a"', metadata={"tags": ["parameters"]})
    cells = [parameters, nbformat.v4.new_code_cell(POINT.format(log=str(log := tmp_path / "log")))]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), home / "mine.ipynb")
    (home / "grid.json").write_text(
        json.dumps({"notebook": "mine.ipynb", "grid": {"strategies": ["a", "b"], "seed": [1, 2]}})
    )
    address = f"tcp://127.0.0.1:{(port := free_port())}"
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            dask("scheduler", "--host=127.0.0.1", f"--port={port}", "--dashboard-address=127.0.0.1:0", cwd=tmp_path)
        )
        workers = {}
        for name in ("one", "two"):
            flags = "--host=127.0.0.1", "--no-nanny", "--nthreads=2", "--dashboard-address=127.0.0.1:0"
            own = {"MACHINE": name, "XDG_CACHE_HOME": str(tmp_path / name), "MALLOC_TRIM_THRESHOLD_": "65536"}
            workers[name] = stack.enter_context(dask("worker", address, *flags, cwd=tmp_path, **own))
        with distributed.Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        command = [WORKBENCH, "sweep", "grid.json", "--scheduler", address]
        with subprocess.Popen(command, cwd=home, stderr=subprocess.PIPE, text=True) as sweep:
            while not (tmp_path / "holding").exists():
                assert sweep.poll() is None, sweep.stderr.read()
                time.sleep(0.05)
            started = log.read_text().splitlines()
            assert len(started) == 2  # the other worker shares its machine, and waits
            family = psutil.Process((lost := workers.pop(started[0].split()[2])).pid).children(recursive=True)
            (tmp_path / "killed").touch()
            lost.kill()
            errors = sweep.stderr.read()
        assert not psutil.wait_procs(family, timeout=10)[1]
    runs = pd.read_csv(log, sep=" ", names=["seed", "strategy", "machine"])
    assert (runs.seed.tolist(), "".join(runs.strategy)) == ([1, 1, 1, 1, 2, 2], "ababab")
    assert set(runs.machine[2:]) == set(workers)
    assert (sweep.returncode, "1 point(s) failed" in errors, "unlucky" in errors) == (1, True, True)
    folders = sorted((home / "outputs" / "sweep-grid").glob("*"))
    assert [read_record(each).status for each in folders if each.is_dir()] == ["complete"] * 4 + ["failed"]
    assert not list(tmp_path.glob(f"{next(iter(workers))}/*/sweeps/*"))


def test_a_scheduler_that_does_not_answer_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("workbench.cli.cluster.CONNECT_SECONDS", 0.2)
    (tmp_path / "grid.json").write_text(json.dumps({"notebook": "tuning", "grid": {"seed": [1]}}))
    arguments = [tmp_path / "grid.json", "--out", tmp_path / "out", "--scheduler", f"127.0.0.1:{free_port()}"]
    assert cli.main(["sweep", *map(str, arguments)]) == 2
    assert "--scheduler: no Dask scheduler answers at 127.0.0.1" in capsys.readouterr().err
