"""Cells run again and out of order, in a kernel that is driven as JupyterLab drives it."""

import hashlib
import json
import os
import random
import re

import nbformat
import pandas as pd
import pytest
from helpers import assert_report_holds, write_notebook
from jupyter_client.manager import start_new_kernel

from workbench.common.progress import PROGRESS_TYPE
from workbench.reports.runs.record import read_record

CELLS = {
    "run": """
import workbench
from matplotlib.figure import Figure
from workbench.reports.plots.theme import Plot

def bare_plot(table):
    figure = Figure(figsize=(1, 1))
    figure.subplots().barh([0], table.median_ms).patches[0].axes.set_axis_off()
    return Plot("Time", figure, table)

run = workbench.Run("tuning", globals())""",
    "measure": """
from workbench.lab.timing.results import Measurement, results_table
took = globals().get("took", 10) + 1
results = results_table([Measurement("tuned", samples_ms=[took] * 9)], "m", "cpu", "float32", 10**6)
run.show(results, save_as="results")""",
    "plot": """run.plot("latency", bare_plot(results))""",
    "finish": 'run.finish([f"It takes {results.median_ms[0]:.1f} ms."])',
}


class Lab:
    def __init__(self, folder, notebook):
        self.folder, self.cells = (
            folder,
            [each for each in nbformat.read(notebook, 4).cells if each.cell_type == "code"],
        )
        environment = os.environ | {"JUPYTER_PREFER_ENV_PATH": "1", "JPY_SESSION_NAME": str(notebook)}
        self.manager, self.client = start_new_kernel(cwd=folder, env=environment)
        self.finished, self.pictures, self.progress = {}, [], []

    def run(self, *cells, allow_stdin=True):
        """Returns what they printed, or the first error."""
        printed = []
        for cell in cells:
            content = {"code": cell.source, "silent": False, "allow_stdin": allow_stdin, "stop_on_error": False}
            request = self.client.session.msg("execute_request", content, metadata={"cellId": cell.id})
            self.client.shell_channel.send(request)
            while True:
                message = self.client.get_iopub_msg(timeout=300)
                printed.append(message["content"].get("text", ""))
                if PROGRESS_TYPE in message["content"].get("data", {}):
                    self.progress.append(message["content"]["data"][PROGRESS_TYPE])
                if "<img" in str(state := message["content"].get("data", {}).get("state", {})):
                    self.pictures.append(state["value"])
                is_ours = message["parent_header"].get("msg_id") == request["msg_id"]
                if is_ours and message["content"].get("execution_state") == "idle":
                    break
            reply = self.client._recv_reply(request["msg_id"], timeout=60)["content"]
            self._assert_finished_runs_stand()
            if reply["status"] == "error":
                return f"{reply['ename']}: {reply['evalue']}"
        return "".join(printed)

    def _assert_finished_runs_stand(self):
        """Wherever they have moved to, all the runs that were ever complete are there, with the same bytes."""
        now = {}
        for path in self.folder.rglob("run.json"):
            if read_record(path.parent).status == "complete":
                files = sorted(each for each in path.parent.rglob("*") if each.is_file() and each.name[0] != ".")
                digest = hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()
                now[digest] = path.parent
                if digest not in self.finished:
                    assert_report_holds(path.parent)
        assert set(self.finished) <= set(now), self.finished
        self.finished = now


@pytest.fixture
def lab(tmp_path):
    labs = []

    def start(notebook=None, parameters="out = None"):
        if not notebook:
            write_notebook(notebook := tmp_path / "mine.ipynb", parameters, *CELLS.values())
        labs.append(Lab(tmp_path, notebook))
        return labs[-1]

    yield start
    for each in labs:
        each.client.stop_channels()
        each.manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("out", [None, "mine"])
def test_no_order_of_cells_damages_a_finished_run(out, lab):
    kernel, draw = lab(parameters=f"out = {out!r}"), random.Random(out or "")
    assert "Report:" in kernel.run(*kernel.cells)
    for _ in range(14):
        start = draw.randrange(1, len(kernel.cells))
        kernel.run(*kernel.cells[start : start + draw.choice([1, 1, 4])])
    assert "Report:" in kernel.run(*kernel.cells)
    assert len(kernel.finished) > 2
    for folder in kernel.finished.values():
        (time,) = pd.read_csv(folder / "results.csv").median_ms
        assert read_record(folder).findings[0] == f"It takes {time:.1f} ms."
        assert pd.read_csv(folder / "figures" / "latency.csv").median_ms.tolist() == [time]


def test_an_interrupted_run_is_resumed_and_stale_findings_are_refused(lab, tmp_path):
    kernel = lab()
    assert "KeyboardInterrupt" in kernel.run(*kernel.cells[:3], nbformat.v4.new_code_cell("raise KeyboardInterrupt"))
    (folder,) = tmp_path.glob("outputs/2*")
    assert read_record(folder).status == "interrupted"
    nbformat.validate(json.loads((folder / "notebook.ipynb").read_text()))
    printed = kernel.run(*kernel.cells).replace(f"{tmp_path}/", "")
    assert f"Resuming the unfinished run in outputs/{folder.name}" in printed
    assert list(kernel.finished.values()) == [folder]
    assert read_record(folder).error is None and 'class="problem"' not in (folder / "report.html").read_text()
    *_, measure, plot, finish = kernel.cells
    assert 'sections again: `run.plot("latency"' in kernel.run(measure, finish)
    assert "Report:" in kernel.run(plot, finish)
    assert len(kernel.finished) == 2


SLOW = """
import time, workbench.common.progress as settings
settings.QUIET_SECONDS = settings.REDRAW_SECONDS = settings.BATCH_SECONDS = 0.05
"""
STEPS = """
run.progress("Compiling")
time.sleep(0.4)
for done in (1, 2):
    run.step(f"{done} of 2 trials", done, 2, lambda: bare_plot(results.assign(median_ms=done - 1)))
"""


def test_progress_is_shown_live_and_in_a_batch_run_but_not_in_the_report(lab):
    kernel, (slow, steps) = lab(), map(nbformat.v4.new_code_cell, (SLOW, STEPS))
    kernel.run(*kernel.cells[:3], slow, steps)
    assert re.search(r"Compiling: \d\d:\d\d so far\n\n(.*\n)*2 of 2 trials \|█+\| .* left", "\n".join(kernel.progress))
    assert len(set(kernel.pictures)) == 2
    batch = kernel.run(steps, allow_stdin=False)
    assert re.search(r"\nCompiling: \d\d:\d\d so far\n(.*\n)*2 of 2 trials: .* left\n", batch)
    assert ("\r" in batch, len(kernel.pictures)) == (False, 2)
    kernel.run(*kernel.cells[3:])
    (folder,) = kernel.finished.values()
    assert "so far" not in (folder / "report.html").read_text()


# Each cell with the cells that are computed from it.
FLOW = {
    "size = 3": {1, 2, 4, 5, 6, 7},
    "def doubled():\n    return 2 * size": {2, 4, 5, 6, 7},
    "times = {'a': doubled()}": {4, 5, 6, 7},
    "other = 5\nrun.save('other', pd.DataFrame({'other': [other]}))": {4, 5, 6, 7},
    "times['b'] = other": {5, 6, 7},
    "size = 7\ntotal = size + sum(times.values())": {6, 7},
    "run.save('total', pd.DataFrame({'total': [total * 1]}))": {7},
    "(run.folder / 'total.csv').read_text()[:99]": set(),
}


def test_a_change_outdates_exactly_the_cells_that_were_computed_from_it(lab, tmp_path):
    v4, opening = nbformat.v4, "import pandas as pd, workbench\nrun = workbench.Run('tuning', globals())"
    cells = [v4.new_code_cell("trials = 1", metadata={"tags": ["parameters"]}), v4.new_code_cell(opening)]
    for number, source in enumerate(FLOW):
        cells += [v4.new_markdown_cell(f"## Step {number}"), v4.new_code_cell(source)]
    nbformat.write(v4.new_notebook(cells=[*cells, v4.new_code_cell("run.finish([])")]), tmp_path / "flow.ipynb")
    kernel = lab(tmp_path / "flow.ipynb")
    parameters, _, *steps, finish = kernel.cells
    for number, (step, outdated) in enumerate(zip(steps, FLOW.values(), strict=True)):
        assert "Report:" in kernel.run(*kernel.cells)
        step.source = re.sub(r"\d|other$|doubled\(\)}", lambda old: f"11 + {old[0]}", step.source, count=1)
        named = [int(each) for each in re.findall(r"Step (\d)", kernel.run(step, finish))]
        assert named == sorted(outdated), number
        assert "RunError" not in kernel.run(*(steps[each] for each in named), finish)
    steps[2].source = "times = 1 / 0"  # the variable keeps its old value
    assert "ZeroDivisionError" in kernel.run(steps[2]) and "“Step 2”" in kernel.run(finish)
    parameters.source = "trials = 2"
    assert "the parameters have changed" in kernel.run(parameters, finish)
