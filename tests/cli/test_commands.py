"""The smaller commands."""

import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from helpers import ROOT, workbench, write_notebook

from workbench import cli
from workbench.cli.runners import HEADER, append_row
from workbench.common.validation import validated
from workbench.reports.parameters.notebooks import NOTEBOOKS


def test_any_notebook_runs_with_the_parameters_that_it_declares(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_notebook(tmp_path / "plain.ipynb", "size = 2\nlabel = 'a'", "print(label * size)")
    assert cli.main(["run", "plain.ipynb", "-p", "size", "3", "-p", "label", "07", "--out", "run"]) == 0
    assert "070707" in (tmp_path / "run" / "report.html").read_text()
    assert cli.main(["run", "plain.ipynb", "-p", "sise", "3"]) == 2
    assert "nearest is 'size'" in capsys.readouterr().err


def test_a_wheel_holds_the_notebooks_and_init_keeps_edits(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall(tmp_path / "site")
    (edited := tmp_path / "mine" / "notebooks" / "tuning.ipynb").parent.mkdir(parents=True)
    edited.write_text("mine")
    script = "import sys; from workbench import cli; cli.main(['init', 'mine']); "
    script += "print(cli.__file__, 'pandas' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.endswith(f"{tmp_path / 'site' / 'workbench' / 'cli' / '__init__.py'} False\n")
    assert ({path.stem for path in edited.parent.iterdir()}, edited.read_text()) == (set(NOTEBOOKS), "mine")
    assert (tmp_path / "mine" / "parameters" / "compare" / "quick.yaml").exists()
    assert list((tmp_path / "site" / "workbench" / "parameters" / "records").glob("*.json"))


def test_concurrent_rows_all_reach_the_shared_table(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: append_row(tmp_path / "t.csv", [number] * 15), range(40)))
    table = pd.read_csv(tmp_path / "t.csv")
    assert (",".join(table.columns), sorted(table.trials)) == (HEADER, list(range(40)))


def test_doctor_catches_a_tvm_that_crashes(tmp_path, monkeypatch):
    assert workbench("doctor", cwd=tmp_path).returncode == 0
    (tmp_path / "tvm.py").write_text("import os, signal\nos.kill(os.getpid(), signal.SIGSEGV)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = workbench("doctor", cwd=tmp_path)
    assert (done.returncode, "SIGSEGV" in done.stderr, "apache-tvm-ffi==" in done.stderr) == (1, True, True)


@pytest.mark.parametrize(
    ("flags", "notebook", "expected"),
    [
        (
            "benchmark --model rk3399 --target opencl --network resnet-18 --rpc-key k --dtype float16",
            "network_benchmark",
            {"model": ["resnet18"], "target": "mali-t860", "rpc_key": "k", "dtype": "float16"},
        ),
        (
            "evaluate -m vgg16 -t float16 -r h -p 1 -k k --debug",
            "network_benchmark",
            {"model": "vgg16", "target": "adreno", "rpc_host": "h", "rpc_port": "1", "per_layer": True},
        ),
        (
            "texture -t conv2d_NCHWc_KCRSk_tx_tune -m texture -s -T",
            "texture_conv2d",
            {"model": "mobilenetv1_1x1", "hierarchies": "texture_shared_local", "trials": 256},
        ),
    ],
)
def test_old_flags_set_the_notebooks_parameters(flags, notebook, expected, monkeypatch):
    calls = []
    monkeypatch.setattr("workbench.cli.batch.run_notebook", lambda *arguments: calls.append(arguments))
    assert cli.main(flags.split()) == 0
    ((name, values),) = calls
    assert (name, {key: values[key] for key in expected}) == (notebook, expected)
    assert validated(NOTEBOOKS[name], values)
