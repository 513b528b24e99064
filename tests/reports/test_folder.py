"""What a run folder accepts."""

import json
import resource
import shutil
import subprocess
import time

import pandas as pd
import pytest
import torch
from helpers import SHOW, STUDY, WORKBENCH, workbench, write_notebook, write_study
from torch import nn

from workbench import compile, load
from workbench.cli.batch import run_notebook
from workbench.common import host
from workbench.common.errors import InputError
from workbench.reports.parameters.declarations import Tuning
from workbench.reports.runs.folder import RunFolder
from workbench.reports.runs.record import REPORT, read_record
from workbench.runtime.manifest import read_manifest
from workbench.studies.tuning import TuningStudy


def test_a_folder_takes_only_its_own_run(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.reports.runs.folder.LOCK_WAIT_SECONDS", 0.1)
    given = {"out": str(tmp_path / "run")}
    first = RunFolder("tuning", Tuning(**given))
    with pytest.raises(InputError, match="in use"):
        RunFolder("tuning", Tuning(**given))
    first.close()
    with pytest.raises(InputError, match="seed was 0, now 1"):
        RunFolder("tuning", Tuning(**given, seed=1))
    with pytest.raises(InputError, match="not a run folder"):
        RunFolder("tuning", Tuning(out=str(tmp_path)))
    RunFolder("tuning", Tuning(**given, trials=500)).update({"format_version": 2})
    with pytest.raises(InputError, match="newer workbench"):
        read_record(tmp_path / "run")


def test_resuming_after_the_weights_changed_is_refused(open_run, tmp_path):
    def save():
        torch.onnx.export(nn.Linear(32, 32).eval(), (torch.randn(16, 32),), model, verbose=False)

    model = tmp_path / "m.onnx"
    save()
    run = open_run("tuning", model=str(model))
    compile(model).export(run.folder / "library")
    run.finish([])
    before = (run.folder / "run.json").read_text()
    save()
    with pytest.raises(InputError, match=r"m.onnx has changed since the run"):
        open_run("tuning", model=str(model))
    assert (run.folder / "run.json").read_text() == before
    (run.folder / "run.json").write_text(json.dumps(json.loads(before) | {"model_files": []}))  # as first released
    with pytest.raises(InputError, match=r"m.onnx has changed since the run"):
        TuningStudy(open_run("tuning", model=str(model))).tune()


def test_two_runs_aimed_at_one_folder_cannot_damage_it(tmp_path):
    write_study(tmp_path)
    (tmp_path / "hold0").touch()
    with subprocess.Popen([WORKBENCH, "run", "mine.ipynb", "--out", "run"], cwd=tmp_path) as first:
        while not (tmp_path / "started.txt").exists():
            assert first.poll() is None
            time.sleep(0.05)
        second = workbench("run", "mine.ipynb", "--out", "run", cwd=tmp_path)
        status = read_record(tmp_path / "run").status
        (tmp_path / "hold0").unlink()
    assert (second.returncode, "in use" in second.stderr, status) == (2, True, "running")
    assert (first.returncode, read_record(tmp_path / "run").status) == (0, "complete")


def test_a_full_disk_leaves_earlier_results_readable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join([STUDY, SHOW, "run.finish([])"]), {"seed": 0, "out": "run"})
    figure = (tmp_path / "run" / "figures" / "latency.png").read_bytes()
    full = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (60, 60))"  # writes now fail part of the way
    write_notebook(tmp_path / "mine.ipynb", "seed = 0", STUDY, full, SHOW, "run.finish([])")
    done = workbench("run", "mine.ipynb", "-p", "trials", 5, "--out", "run", cwd=tmp_path)
    assert (done.returncode, read_record(tmp_path / "run").status) == (1, "complete")  # the earlier run stands
    assert pd.read_csv(tmp_path / "run" / "results.csv").median_ms.tolist() == [96]
    assert (tmp_path / "run" / "figures" / "latency.png").read_bytes() == figure
    assert not list((tmp_path / "run").rglob("*.tmp"))


def test_runs_share_the_weights_that_they_have_in_common_and_a_copy_loads_alone(open_run, tmp_path):
    image, shared = torch.randn(1, 256), [nn.Linear(256, 256) for _ in range(4)]
    programs = [compile(nn.Sequential(*shared[:2], nn.Linear(256, 256), *shared[2:]), image, threads=1) for _ in "ab"]
    for name, program in zip("ab", programs, strict=True):
        run = open_run("tuning", out=str(tmp_path / "outputs" / name))
        program.export(run.workspace / "library", in_parts=True)
        run.finish([])
    sizes = {path.stat().st_ino: path.stat().st_size for path in tmp_path.glob("outputs/*/library/weights/*")}
    assert sum(sizes.values()) == pytest.approx(programs[0].manifest.weight_bytes * 6 / 5, rel=0.01)
    a, b = (tmp_path / "outputs" / name / "library" for name in "ab")
    assert all(path.stat().st_nlink > 1 for path in run.workspace.glob("library/weights/*"))  # a copy of the run
    assert read_manifest(a).identity == read_manifest(programs[0].export(tmp_path / "whole")).identity
    shutil.copytree(b, tmp_path / "elsewhere")
    compile(shared[0], image, threads=1).export(a)  # must not reach the other run's files
    for folder in (b, tmp_path / "elsewhere"):
        assert (load(folder)(image.numpy()) == programs[1](image.numpy())).all()
    (part := max(tmp_path.glob("elsewhere/weights/*"))).write_bytes(part.read_bytes()[::-1])
    with pytest.raises(InputError, match="weights/ is damaged"):
        load(tmp_path / "elsewhere")


def test_a_new_run_starts_after_an_unfinished_ones_folder_was_deleted(open_run, tmp_path):
    shutil.rmtree(open_run("tuning").folder)
    assert repr(open_run("tuning", out=str(tmp_path / "next"))) == f"<Run of tuning in {tmp_path / 'next'}: running>"


def test_a_resumed_run_says_that_it_moved_to_another_machine(open_run, monkeypatch):
    here = host.machine()
    with monkeypatch.context() as patch:
        patch.setattr(host, "machine", lambda: here | {"cpu": "Other CPU"})
        assert not open_run("tuning").has_moved
    run = open_run("tuning")
    assert run.has_moved
    run.finish([])
    assert "another machine (Other CPU)" in read_record(run.folder).caveats[0]


def test_a_run_leaves_the_users_files_alone(open_run, tmp_path):
    (folder := tmp_path / "run").mkdir()
    (folder / "notebook.ipynb").write_text("mine")
    with pytest.raises(InputError, match=r"notebook\.ipynb is not the workbench's"):
        open_run("tuning")
    (folder / "notebook.ipynb").rename(folder / "mine.ipynb")
    run = open_run("tuning")
    (folder / "empty.md").write_text("mine")
    run.save("empty", pd.DataFrame({"a": []}))
    with pytest.raises(InputError, match=r"empty\.md is not the workbench's"):
        run.save("empty", pd.DataFrame({"a": [1]}))
    run.save("code/ours", pd.DataFrame({"a": [1]}))
    (folder / "code" / "mine.csv").write_text("mine")
    run.remove("code")
    run.finish([])
    assert [path.read_text() for path in (folder / "empty.md", *(folder / "code").iterdir())] == ["mine"] * 2
    (folder / "notebook.ipynb").write_text("edited")
    with pytest.raises(InputError, match=r"notebook\.ipynb has changed"):
        open_run("tuning")


@pytest.mark.parametrize("kernel", [None, {"name": "another-machines", "display_name": "Research"}])
def test_a_python_notebook_runs_whatever_kernel_it_names(kernel, tmp_path):
    cells = [
        {"cell_type": "code", "source": "shape = (3, 3)", "metadata": {"tags": ["parameters"]}},
        {"cell_type": "code", "source": "print('area', shape[0] * shape[1])"},
    ]
    notebook = {"cells": cells, "metadata": {"kernelspec": kernel} if kernel else {}}
    (source := tmp_path / "mine.ipynb").write_text(json.dumps(notebook), "utf-8-sig")
    assert "area 25" in (run_notebook(str(source), {"shape": "5,5", "out": str(tmp_path / "run")}) / REPORT).read_text()
    source.write_text(json.dumps(notebook | {"metadata": {"kernelspec": {"name": "absent", "language": "R"}}}))
    with pytest.raises(InputError, match="written in R"):
        run_notebook(str(source), {"out": str(tmp_path / "other")})
