"""A notebook in JupyterLab, driven through a browser."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

from helpers import chromium, free_port, workbench
from playwright.sync_api import expect

from workbench.reports.runs.record import read_record


def test_jupyterlab_runs_a_notebook_from_its_form_and_redraws_from_a_widget(tmp_path):
    workbench("init", ".", cwd=tmp_path)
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
            page.goto(f"http://127.0.0.1:{port}/lab/tree/notebooks/hvx_elementwise.ipynb?token={token}")
            page.get_by_text("| Idle").wait_for()

            def execute(name):
                page.evaluate(f"void window.jupyterapp.commands.execute('notebook:{name}')")

            for _ in range(3):  # the title, the parameters and the form
                execute("run-cell-and-select-next")
            page.locator(".parameter-vectors input").fill("0")
            expect(page.locator(".remark-vectors")).to_contain_text("must be greater than 0")
            page.locator(".parameter-target input").fill("rasp3c")
            expect(page.locator(".remark-target")).to_contain_text("rasp3b", timeout=60_000)

            def rerun_form():
                old = page.locator(".parameter-vectors input").element_handle()
                page.evaluate("window.jupyterapp.shell.currentWidget.content.activeCellIndex = 2")
                execute("run-cell")
                old.wait_for_element_state("hidden")

            rerun_form()
            expect(page.locator(".parameter-vectors input")).to_have_value("0")
            page.get_by_role("button", name="Reset").click()
            expect(page.locator(".parameter-vectors input")).to_have_value("1, 16, 64, 512, 2048")
            expect(page.locator(".parameter-target input")).to_have_value("host")
            page.locator(".parameter-vectors input").fill("4, 32")
            page.locator(".jupyter-widget-Collapse-header", has_text="The run").click()
            page.locator(".parameter-out input").fill("outputs/mine")
            page.locator(".form-file input").fill("mine.json")
            page.get_by_role("button", name="Save parameters").click()
            page.get_by_text("Saved /").wait_for()
            saved = json.loads((tmp_path / "notebooks" / "mine.json").read_text())
            assert saved == {"vectors": [4, 32], "out": str(tmp_path / "outputs" / "mine")}
            page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
            execute("run-all-cells")
            page.get_by_text("Report: /").wait_for()
            expect(page.get_by_text(re.compile(r"12 of 12 configurations \|█+\|"))).to_be_visible()
            expect(page.get_by_text("The form overrides the cell above: vectors = 4, 32")).to_be_visible()
            results = tmp_path / "outputs" / "mine" / "results.csv"
            picture, written = page.locator(".explorer-panel img"), results.stat().st_mtime_ns
            before = picture.get_attribute("src")
            page.locator(".explorer-schedule select").select_option("unrolled")
            expect(picture).not_to_have_attribute("src", before, timeout=60_000)
            assert results.stat().st_mtime_ns == written
            assert read_record(results.parent).status == "complete"
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait(30)
