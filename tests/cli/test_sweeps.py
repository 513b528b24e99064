"""JupyterLab, sweeps, comparison and publishing. The runs are small notebooks of a user's own, so none needs TVM."""

import contextlib
import functools
import http.server
import io
import json
import shutil
import subprocess
import threading
import time
import types
from pathlib import Path

import pandas as pd
import psutil
import pytest
from helpers import ROOT, STUDY, WORKBENCH, chromium, write_study

from workbench import cli
from workbench.cli.sweeps import read_sweep
from workbench.common.errors import InputError
from workbench.reports.parameters.parameter_files import read_parameters
from workbench.reports.runs.record import read_record

HOSTILE = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"


def workbench(*arguments, cwd):
    """Call the command line in this process, which has its imports already."""
    with contextlib.chdir(cwd), contextlib.redirect_stderr(io.StringIO()) as stderr:
        return types.SimpleNamespace(returncode=cli.main(list(map(str, arguments))), stderr=stderr.getvalue())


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
    (failed,) = folder.glob("outputs/sweep-grid/seed_13-*")
    assert read_record(failed).status == "failed"
    assert "did not finish" in (failed / "report.html").read_text()
    comparison = folder / "outputs" / "sweep-grid" / "comparison"
    assert pd.read_csv(comparison / "changes.csv").verdict.tolist() == ["no difference"]
    assert pd.read_csv(comparison / "differences.csv").iloc[:, 1:].values.tolist() == [["seed", 1, 2]]


def test_the_published_site_works_offline_and_tells_nothing_private(swept):
    folder, _ = swept
    assert workbench("publish", cwd=folder).returncode == 0
    files = [path for path in (folder / "site").rglob("*") if path.is_file() and path.suffix not in (".png", ".pdf")]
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
            for link in page.eval_on_selector_all("a", "links => links.map(a => a.getAttribute('href'))"):
                assert page.locator(link).count() if link.startswith("#") else (path.parent / link).exists()
            if page.locator(".status.complete").count():
                assert page.locator("img").count() and page.locator("td").count()
        (first,) = (folder / "site").glob("seed_1-*")
        page.goto((first / "report.html").as_uri())
        assert HOSTILE in page.inner_text(".findings")
        assert "workbench run tuning -f parameters.yaml" in page.inner_text("body")
        assert read_parameters(first / "parameters.yaml") == {"tag": HOSTILE, "seed": "1", "model": "m.pt2"}
        assert not failures
        assert all(url.startswith(("file:", "data:")) for url in requests)


def test_a_site_is_the_same_when_published_twice_and_works_under_a_sub_path(swept):
    folder, _ = swept
    site, indexes = folder / "outputs" / "site", []
    for _ in range(2):
        assert workbench("publish", "outputs", "--out", "outputs/site", cwd=folder).returncode == 0
        indexes.append((site / "index.html").read_text())
    assert indexes[0] == indexes[1]
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, chromium() as browser:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page, root = browser.new_page(), f"http://127.0.0.1:{server.server_port}/outputs/site/"
        for name in ("", "comparison/report.html"):
            page.goto(root + name)
            links = page.eval_on_selector_all("a", "links => links.map(a => a.href)")
            assert all(link.startswith(root) and page.request.get(link).ok for link in links)
        page.get_by_role("link", name="seed=2").first.click()
        assert "seed_2" in page.url
        server.shutdown()
    again = workbench("run", "compare", "-f", "parameters.yaml", "--out", folder / "again", cwd=site / "comparison")
    assert again.returncode == 0, again.stderr
    assert pd.read_csv(folder / "again" / "changes.csv").verdict.tolist() == ["no difference"]
    shutil.rmtree(site)


@pytest.mark.parametrize(("device", "status", "message"), [("board", 1, "regression: "), (None, 3, "cannot tell")])
def test_the_gate_has_an_exit_status_for_each_outcome_and_still_leaves_its_report(device, status, message, tmp_path):
    """Without programs or peers, stored times can be trusted only from a device that nobody shares."""
    with contextlib.chdir(tmp_path):
        for out, trials in (("before", 100), ("after", 120)):
            exec(
                "\n".join([STUDY, "run.save('results', results); run.finish([])"]),
                {"trials": trials, "out": out, "rpc_key": device},
            )
    gate = ["-p", "runs", "after", "-p", "baseline", "before", "-p", "fail_on_regression", "yes"]
    done = workbench("run", "compare", *gate, "--out", "c", cwd=tmp_path)
    assert (done.returncode, message in done.stderr, read_record(tmp_path / "c").status) == (status, True, "complete")
    (change,) = pd.read_csv(tmp_path / "c" / "changes.csv").itertuples()
    assert change.low < change.speedup == pytest.approx(1 / 1.2) and "across time" in change.method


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


def test_the_shipped_sweep_is_valid():
    assert len(read_sweep(ROOT / "parameters" / "sweeps" / "strategies.yaml")[1]) == 8
