"""JupyterLab, sweeps, comparison and publishing. The runs are small notebooks of a user's own, so none needs TVM."""

import json
import os
import resource
import secrets
import signal
import subprocess
import sys
import time
import types
import zipfile
from pathlib import Path

import nbformat
import pandas as pd
import psutil
import pytest
from helpers import ROOT, WORKBENCH, chromium, free_port, quick_run, workbench
from playwright.sync_api import expect

from workbench.errors import InputError
from workbench.parameter_files import read_parameters
from workbench.parameters import NOTEBOOKS
from workbench.publishing import without_home
from workbench.runs import read_record
from workbench.sweeps import read_sweep
from workbench.views import compare_plots, progress, tuning_plots

HOSTILE = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"

# A study that takes the tuning notebook's parameters, and whose made-up time is its number of trials.
STUDY = """
import pathlib, time, pandas, workbench
from workbench.results import Measurement, results_table
from workbench.views import tuning_plots
run = workbench.Run("tuning", globals())
with open("started.txt", "a") as file:
    print(run.parameters.seed, file=file)
while pathlib.Path(f"hold{run.parameters.seed}").exists():
    time.sleep(0.05)
if run.parameters.seed == 13:
    raise workbench.RunError("unlucky")
times = [run.parameters.trials * share for share in (0.99, 1, 1.01)]
rows = [Measurement("tuned", samples_ms=times, comment=run.parameters.tag)]
results = results_table(rows, run.parameters.model, "cpu", "float32", 10**6)
"""
SHOW = """
run.show(results, save_as="results")
run.plot("latency", tuning_plots.latency(results, []))
run.show_code("Where", str(pathlib.Path.home() / "secret project" / "model.pt2"))
"""


def write_notebook(path, parameters, *cells):
    first = nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})
    cells = [nbformat.v4.new_markdown_cell("# My own study"), first, *map(nbformat.v4.new_code_cell, cells)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


def write_study(folder):
    write_notebook(folder / "mine.ipynb", "seed = 0", STUDY, SHOW, "run.finish([run.parameters.tag])")


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A sweep that is killed at its third point, then called again. Its second point fails."""
    write_study(folder := tmp_path_factory.mktemp("sweep"))
    grid = {
        "notebook": "mine.ipynb",
        "tag": HOSTILE,
        "model": str(Path.home() / "a" / "m.pt2"),
        "grid": {"seed": [1, 13, 2]},
    }
    (folder / "grid.json").write_text(json.dumps(grid))
    (folder / "hold2").touch()
    with subprocess.Popen([WORKBENCH, "sweep", "grid.json"], cwd=folder) as process:
        while not (folder / "started.txt").exists() or "2" not in (folder / "started.txt").read_text().split():
            assert process.poll() is None
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    psutil.wait_procs(family, timeout=10)
    assert workbench("publish", "--out", "halfway", cwd=folder).returncode == 0
    (folder / "hold2").unlink()
    return folder, workbench("sweep", "grid.json", cwd=folder)


def test_a_killed_sweep_finishes_without_repeating_a_finished_point(swept):
    folder, done = swept
    assert (done.returncode, "1 point(s) failed" in done.stderr, "unlucky" in done.stderr) == (1, True, True)
    assert (folder / "started.txt").read_text().split() == ["1", "13", "2", "13", "2"]
    comparison = folder / "outputs" / "sweep-grid" / "comparison"
    assert pd.read_csv(comparison / "changes.csv").verdict.tolist() == ["no difference"]
    assert pd.read_csv(comparison / "differences.csv").iloc[:, 1:].values.tolist() == [["seed", 1, 2]]


def test_the_published_site_works_offline_and_tells_nothing_private(swept):
    folder, _ = swept
    assert workbench("publish", cwd=folder).returncode == 0
    files = [path for path in (folder / "site").rglob("*") if path.is_file() and path.suffix != ".png"]
    assert not [
        path
        for path in files
        if f"{Path.home()}/a" in path.read_text()
        or "secret" in path.read_text().replace('"secret', "").replace("&#34;secret", "")
    ]
    with chromium() as browser:
        page, requests, failures = (
            browser.new_context(offline=True, viewport={"width": 390, "height": 800}).new_page(),
            [],
            [],
        )
        page.on("request", lambda request: requests.append(request.url))
        page.on("requestfailed", lambda request: failures.append(request.url))
        page.goto((folder / "halfway" / "index.html").as_uri())
        assert sorted(page.locator("td.status").all_inner_texts()) == ["complete", "failed", "interrupted"]
        for path in (folder / "site").rglob("*.html"):
            page.goto(path.as_uri())
            assert page.title() != "ran"
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
            assert all(page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)"))
            for link in page.eval_on_selector_all(
                "a:not(.anchor-link)", "links => links.map(a => a.getAttribute('href'))"
            ):
                assert (path.parent / link).exists()
            if page.locator(".status.complete").count():
                assert page.locator("img").count() and page.locator("td").count()
        (first,) = (folder / "site").glob("1-*")
        page.goto((first / "report.html").as_uri())
        assert HOSTILE in page.inner_text(".findings")
        assert "workbench run tuning -f parameters.yaml" in page.inner_text("body")
        assert read_parameters(first / "parameters.yaml") == {"tag": HOSTILE, "seed": "1", "model": "m.pt2"}
        assert not failures
        assert all(url.startswith(("file:", "data:")) for url in requests)


def test_home_paths_are_cut_to_their_last_part():
    assert (
        without_home(f'see {Path.home()}/my work/m.onnx, "/home/ada/x/y.log" and /usr/lib')
        == 'see m.onnx, "y.log" and /usr/lib'
    )


def test_a_regression_exits_1_and_still_leaves_its_report(tmp_path):
    write_study(tmp_path)
    for out, trials in (("before", 100), ("after", 120)):
        assert workbench("run", "mine.ipynb", "-p", "trials", trials, "--out", out, cwd=tmp_path).returncode == 0
    done = workbench(
        "run", "compare", "-p", "runs", "before,after", "-p", "fail_on_regression", "yes", "--out", "c", cwd=tmp_path
    )
    assert (done.returncode, "regression" in done.stderr, read_record(tmp_path / "c").status) == (1, True, "complete")
    assert "<em>No logs were given.</em>" in (tmp_path / "c" / "report.html").read_text()
    (tmp_path / "x.log").write_text(
        '{"i": [["[1]", "llvm"], []], "r": [[0.002], 0]}\n{"i": [["[1]", "llvm"], []], "r": [[1], 3]}\n'
    )
    folder, results = quick_run("compare", "-p", "runs", "after,before", "-p", "logs", "x.log", cwd=tmp_path)
    (change,) = pd.read_csv(folder / "changes.csv").itertuples()
    assert (change.verdict, change.speedup, change.low < 1.2 < change.high) == ("faster", pytest.approx(1.2), True)
    assert results[["evidence", "median_ms"]].values.tolist() == [["measured", 120], ["measured", 100], ["recorded", 2]]
    assert pd.read_csv(folder / "logs.csv")[["records", "failed"]].values.tolist() == [[2, 1]]


@pytest.mark.parametrize(("results", "left_out"), [(8, False), (30, True)])
def test_a_comparison_plot_says_when_it_leaves_results_out(results, left_out):
    rows = pd.DataFrame([(f"w{n}", run) for n in range(results) for run in "ab"], columns=["workload", "run"])
    rows = rows.assign(series=rows.workload, variant="v", notebook="n", target="cpu", unit="ms", started="2026-01-01")
    rows = rows.assign(value=1.0, speedup=1.0, low=0.9, high=1.1, verdict="no difference", evidence="measured")
    logs = pd.concat([rows.assign(log="log", latency_ms=1.0)] * 2)
    plots = [compare_plots.speedups(rows), compare_plots.side_by_side(rows), compare_plots.over_time(rows)]
    plots += [compare_plots.log_progress(records) for records in (logs, logs.drop_duplicates("workload"))]
    assert [" of " in plot.title for plot in plots] == [left_out] * 5


def test_any_notebook_runs_with_the_parameters_that_it_declares(tmp_path):
    write_notebook(tmp_path / "plain.ipynb", "size = 2\nlabel = 'a'", "print(label * size)")
    assert (
        workbench("run", "plain.ipynb", "-p", "size", 3, "-p", "label", "07", "--out", "run", cwd=tmp_path).returncode
        == 0
    )
    assert "070707" in (tmp_path / "run" / "report.html").read_text()
    done = workbench("run", "plain.ipynb", "-p", "sise", 3, cwd=tmp_path)
    assert (done.returncode, "nearest is 'size'" in done.stderr) == (2, True)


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


def test_a_full_disk_leaves_earlier_results_readable(tmp_path):
    write_study(tmp_path)
    assert workbench("run", "mine.ipynb", "--out", "run", cwd=tmp_path).returncode == 0
    figure = (tmp_path / "run" / "figures" / "latency.png").read_bytes()
    full = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (60, 60))"  # writes now fail part of the way
    write_notebook(tmp_path / "mine.ipynb", "seed = 0", STUDY, full, SHOW, "run.finish([])")
    done = workbench("run", "mine.ipynb", "-p", "trials", 5, "--out", "run", cwd=tmp_path)
    assert (done.returncode, read_record(tmp_path / "run").status) == (1, "failed")
    assert pd.read_csv(tmp_path / "run" / "results.csv").median_ms.tolist() == [96]
    assert (tmp_path / "run" / "figures" / "latency.png").read_bytes() == figure
    assert not list((tmp_path / "run").rglob("*.tmp"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("notebook: tuning\ngrid:\n  seed: [1, x]", "line 3: seed"),
        ("notebook: tuning\nseed: 1\ngrid:\n  seed: [1]", "line 4: 'seed' is given twice"),
        (f"notebook: tuning\ngrid:\n  seed: {list(range(40))}\n  trials: {list(range(40))}", "limit is 1,000"),
        ("seed: [1, 2]", "a sweep needs"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_point_runs(text, message, tmp_path):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_sweep(tmp_path / "s.yaml")


def test_progress_in_jupyterlab_has_the_time_remaining_and_a_live_plot(monkeypatch):
    shown, seconds = [], iter([0, 0, 10, 10])
    monkeypatch.setattr(progress, "is_interactive", lambda: True)
    monkeypatch.setattr(progress, "display", shown.append)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(seconds)))
    curve = pd.DataFrame({"strategy": "random", "repeat": 0, "trial": [1, 2], "elapsed_s": [1, 2], "gflops": [3, 4]})
    bar, pictures = progress.Progress(), []
    for done in (1, 2):
        bar.update("trials", done, 5, lambda done=done: tuning_plots.convergence(curve.head(done)))
        pictures.append(shown[0].children[1].value)
    assert (len(shown), shown[0].children[0].children[1].value) == (1, "trials, about 30 s left")
    assert "<img" in pictures[0] != pictures[1]


def test_the_shipped_sweep_is_valid():
    assert len(read_sweep(ROOT / "parameters" / "sweeps" / "strategies.yaml")[1]) == 8


def test_a_wheel_holds_the_notebooks_and_init_keeps_edits(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall(tmp_path / "site")
    (edited := tmp_path / "mine" / "notebooks" / "tuning.ipynb").parent.mkdir(parents=True)
    edited.write_text("mine")
    script = "import sys; from workbench import cli; cli.main(['init', 'mine']); "
    script += "print(cli.__file__, 'pandas' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.endswith(f"{tmp_path / 'site' / 'workbench' / 'cli.py'} False\n")
    assert ({path.stem for path in edited.parent.iterdir()}, edited.read_text()) == (set(NOTEBOOKS), "mine")
    assert (tmp_path / "mine" / "parameters" / "compare" / "quick.yaml").exists()
    assert list((tmp_path / "site" / "workbench" / "parameters" / "records").glob("*.json"))


def test_jupyterlab_runs_a_notebook_from_its_form_and_redraws_from_a_widget(tmp_path):
    workbench("init", ".", cwd=tmp_path)
    port, token = free_port(), secrets.token_hex()
    private = {
        f"JUPYTER{name}_DIR": str(tmp_path / ".jupyter")
        for name in ("_CONFIG", "_RUNTIME", "LAB_WORKSPACES", "LAB_SETTINGS")
    }
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}"]
    offline = ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command = [Path(sys.executable).with_name("jupyter-lab"), *options, *offline, "--LabApp.extension_manager=readonly"]
    server = subprocess.Popen(
        [*command, "--LabApp.expose_app_in_browser=True"],
        cwd=tmp_path,
        env=os.environ | private | {"JUPYTER_PREFER_ENV_PATH": "1"},
    )
    try:
        while not list((tmp_path / ".jupyter").glob("jpserver-*.json")):
            assert server.poll() is None
            time.sleep(0.1)
        with chromium() as browser:
            page = browser.new_page(viewport={"width": 1300, "height": 14000})
            page.set_default_timeout(180_000)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/notebooks/hvx_elementwise.ipynb?token={token}")
            page.get_by_text("| Idle").wait_for()

            def execute(name):
                page.evaluate(f"void window.jupyterapp.commands.execute('notebook:{name}')")

            for _ in range(3):  # the title, the parameters and the form
                execute("run-cell-and-select-next")
            page.get_by_text("Parameters", exact=True).click()
            page.locator(".parameter-vectors input").fill("0")
            page.get_by_text("vectors: must be greater than 0").wait_for()
            page.locator(".parameter-vectors input").fill("4, 32")
            page.get_by_role("button", name="Save parameters").click()
            page.get_by_text("Saved /").wait_for()
            assert read_parameters(tmp_path / "notebooks" / "hvx_elementwise.yaml") == {"vectors": ["4.0", "32.0"]}
            execute("run-all-cells")
            page.get_by_text("Report: /").wait_for()
            expect(page.get_by_text("12 of 12 configurations", exact=True)).to_be_visible()
            (results,) = tmp_path.glob("outputs/*/results.csv")
            picture, written = page.locator(".explorer-panel img"), results.stat().st_mtime_ns
            before = picture.get_attribute("src")
            page.locator(".explorer-schedule select").select_option("unrolled")
            expect(picture).not_to_have_attribute("src", before, timeout=60_000)
            assert results.stat().st_mtime_ns == written
            assert read_record(results.parent).status == "complete"
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait(30)
