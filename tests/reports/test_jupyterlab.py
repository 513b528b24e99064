"""Notebooks in JupyterLab, driven through a browser."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from helpers import chromium, free_port, workbench, write_notebook
from playwright.sync_api import expect

from workbench.reports.parameters.notebooks import NOTEBOOKS
from workbench.reports.runs.record import read_record

expect.set_options(timeout=90_000)
NOTEBOOK = "window.jupyterapp.shell.currentWidget"


class Lab:
    def __init__(self, page, folder, address):
        self.page, self.folder, self._address = page, folder, address

    def open(self, name):
        self.page.goto(self._address.format(name))
        self.page.get_by_text("| Idle").wait_for()

    def execute(self, command):
        self.page.evaluate(f"void window.jupyterapp.commands.execute('notebook:{command}')")

    def sources(self):
        return self.page.evaluate(f"{NOTEBOOK}.content.widgets.map(cell => cell.model.sharedModel.getSource())")

    def place(self, words):
        return next(place for place, source in enumerate(self.sources()) if words in source)

    def edit(self, old, new):
        place = self.place(old)
        script = f"([at, text]) => {NOTEBOOK}.content.widgets[at].model.sharedModel.setSource(text)"
        self.page.evaluate(script, [place, self.sources()[place].replace(old, new)])
        return place

    def run(self, *places, wait=True):
        """Runs these cells, and returns the last one's output."""
        for place in places:
            self.page.evaluate(f"{NOTEBOOK}.content.activeCellIndex = {place}")
            self.page.evaluate(f"{'' if wait else 'void '}window.jupyterapp.commands.execute('notebook:run-cell')")
        return self.page.locator(".jp-Notebook:visible .jp-Cell").nth(places[-1]).locator(".jp-OutputArea")

    def field(self, name):
        return self.page.locator(f".parameter-{name} input")


def text_with(output, words):
    """A cell's output is drawn a moment after the cell has ended."""
    expect(output).to_contain_text(words)
    return output.inner_text()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    workbench("init", ".", cwd=(tmp_path := tmp_path_factory.mktemp("lab")))
    port, token = free_port(), secrets.token_hex()
    private = {
        f"JUPYTER{name}_DIR": str(tmp_path / ".jupyter")
        for name in ("_CONFIG", "_RUNTIME", "LAB_WORKSPACES", "LAB_SETTINGS")
    }
    settings = tmp_path / ".jupyter" / "@jupyterlab" / "notebook-extension" / "tracker.jupyterlab-settings"
    settings.parent.mkdir(parents=True)
    settings.write_text('{"windowingMode": "none"}')  # otherwise only the cells on screen exist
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
            page = browser.new_page(viewport={"width": 1300, "height": 700})
            page.set_default_timeout(90_000)
            yield Lab(page, tmp_path, f"http://127.0.0.1:{port}/lab/tree/notebooks/{{}}.ipynb?token={token}&reset")
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait(30)


def test_the_form_marks_bad_values_saves_what_it_shows_and_outlives_a_restart(lab):
    lab.open("network_benchmark")
    parameters, form = lab.edit("rounds = 15", "rounds = 30"), lab.place("workbench.form(")
    lab.run(parameters, form)
    # The file is valid alone, and is refused once `dtype` falls back to its default.
    for name, text in {"calibration": "inputs.npy", "threads": "0", "target": "rasp3c"}.items():
        lab.field(name).fill(text)
    expect(lab.page.locator(".remark-target")).to_contain_text("rasp3b")
    lab.page.evaluate(f"{NOTEBOOK}.sessionContext.restartKernel()")
    lab.run(parameters, form)
    expect(lab.page.locator(".remark-threads")).to_contain_text("must be greater than or equal to 1")
    expect(lab.page.locator(".remark-target")).to_contain_text("rasp3b")
    lab.page.get_by_role("button", name="Reset").click()
    expect(lab.field("target")).to_have_value("host")

    lab.page.locator(".jupyter-widget-Collapse-header", has_text="Measuring").click()
    lab.field("rounds").fill(str(NOTEBOOKS["network_benchmark"]().rounds))
    lab.page.locator(".form-file input").fill("mine.json")
    lab.page.get_by_role("button", name="Save parameters").click()
    expect(lab.page.get_by_text("Saved /")).to_be_in_viewport()
    assert json.loads((lab.folder / "notebooks" / "mine.json").read_text()) == {"rounds": 15}

    lab.run(lab.edit("threads = None", "threads = 1"))  # without running the form's cell again
    expect(lab.field("threads")).to_have_value("1")
    lab.run(lab.place("workbench.Run("))
    used = read_record(*lab.folder.glob("outputs/*-network_benchmark-*")).parameters
    assert [lab.field(name).input_value() for name in ("threads", "rounds")] == ["1", "15"]
    assert (used["threads"], used["rounds"]) == (1, 15)


def test_a_schedule_that_is_made_wrong_reaches_the_report(lab):
    lab.open("hvx_elementwise")
    smaller = 'vectors, alignments, target, out = [4, 32], [128], None, "outputs/mine"\nseed = 0'
    lab.edit("seed = 0", smaller)
    lab.execute("run-all-cells")
    lab.page.get_by_text("Report: /").wait_for()
    expect(lab.page.get_by_text(re.compile(r"6 of 6 configurations \|█+\|"))).to_be_visible()
    first = lab.folder / "outputs" / "mine" / "results.csv"
    picture, written = lab.page.locator(".explorer-panel img"), first.stat().st_mtime_ns
    before = picture.get_attribute("src")
    lab.page.locator(".explorer-schedule select").select_option("unrolled")
    expect(picture).not_to_have_attribute("src", before)

    shuffle = 'sch.transform_layout("result", ("write", 0), lambda i: i % 2 * (sch.get(loop).extent // 2) + i // 2)'
    schedule = lab.edit("def unrolled(sch, loop, lanes):", f"def unrolled(sch, loop, lanes):\n    {shuffle}")
    finish = lab.place("run.finish(")
    refusal = text_with(lab.run(schedule, finish), "out of date")
    headings = re.findall("“(.*?)”", refusal)
    assert headings == ["Packets", "Inner loops", "Time"] and len(refusal.strip().splitlines()) == 1
    lab.run(*range(lab.place(f"## {headings[0]}"), lab.place("## Beyond element-wise")))
    report = re.search("Report: (.*)", text_with(lab.run(finish), "Report: /"))[1]
    assert first.stat().st_mtime_ns == written and set(pd.read_csv(first).status) == {"ok"}
    lab.page.goto(Path(report).as_uri())
    assert re.match(r"2 configurations failed. The first is .*unrolled.*wrong output", lab.page.inner_text(".answer"))
    assert "transform_layout" in lab.page.inner_text("body")
    assert lab.page.locator("td", has_text=re.compile("^failed$")).count() >= 2


CELLS = [
    """import time, workbench, workbench.common.progress as settings
settings.QUIET_SECONDS = settings.REDRAW_SECONDS = 0.05
run = workbench.Run("tuning", globals())
run""",
    "time.sleep(0.5); print('a line'); time.sleep(0.5); 'a result'",
    "print('waiting', flush=True); time.sleep(600)",
    "program = workbench.compile('multilayer_perceptron', threads=1); program",
    "workbench.profile(program)",
    "from tvm import te; x = te.placeholder((8,)); workbench.kernel([x, te.compute((8,), lambda i: x[i] * 2)])",
]


def test_a_cell_leaves_a_short_view_and_an_interrupt_leaves_one_line(lab):
    write_notebook(lab.folder / "notebooks" / "views.ipynb", "tag = 'views'", *CELLS)
    lab.open("views")
    opening, slow, endless, *others = range(2, 2 + len(CELLS))
    views = [text_with(lab.run(1, opening), "<Run of tuning")]
    assert text_with(lab.run(slow), "a result").split() == ["a", "line", "[3]:", "'a", "result'"]
    output = lab.run(endless, wait=False)
    expect(output).to_contain_text("Working")
    lab.execute("interrupt-kernel")
    expect(output).to_have_text(re.compile(r"^\s*waiting\s*Interrupted\. [^\n]*\s*$"), use_inner_text=True)
    starts = ["<Program for", "The slowest kernels", "<Kernel "]
    views += [text_with(lab.run(place), start) for place, start in zip(others, starts, strict=True)]
    assert max(map(len, views)) < 600
