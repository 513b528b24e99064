"""A site holds what its runs wrote, and nothing private."""

import html
import json
import random
import tempfile
from pathlib import Path
from urllib.parse import quote

import nbformat
import pandas as pd
import pytest
from helpers import released

from workbench.common.errors import InputError
from workbench.common.files import write_atomically
from workbench.reports.pages import pages
from workbench.reports.pages.publishing import publish
from workbench.reports.pages.redacting import Redactor, alias
from workbench.reports.pages.tables import table_html, table_latex, table_markdown
from workbench.reports.plots.theme import new_plot

TRACKER = {"rpc_host": "tracker.lab.invalid", "rpc_port": 54329, "rpc_key": "lab_key-77"}
PRIVATE = ["lab.invalid", "54329", "key-77", "key_77", "someone", "client", "192.168", "other-board"]


def stored_run(folder, **parameters):
    """As the first release wrote it, without a listing."""
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (released("4d36ad1", Path(scratch)) / "tuning").rename(folder)
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"parameters": record["parameters"] | parameters}))
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def leaks(site):
    texts = {name: name.encode() + content for name, content in contents(site).items()}
    return [(name, word) for name, text in texts.items() for word in PRIVATE if word.encode() in text]


def test_a_home_path_is_cut_however_it_is_written():
    draw, redactor = random.Random(0), Redactor([])
    tables = [lambda text, form=form: form(pd.DataFrame({"a": [text]})) for form in (table_latex, table_markdown)]
    for _ in range(300):
        before = draw.choice(["", "\t", "\n", "\x1b[32m", "file://", " -I", "to", "a=", "é", "x:", "(", "'"])
        home = draw.choice(["/home/someone", "/Users/some one", "/nfs/a/home/some_one", "/home/o'someone"])
        inside = draw.choice(["client", "a client/b", "client (2)", "client, Inc/é", "client/.cache", "a=1/client"])
        form = draw.choice([str, repr, ascii, html.escape, json.dumps, *tables])
        cut = redactor.text(text := form(f"{before}{home}/{inside}/data.csv took 3 ms/call"))
        assert "some" not in cut and "client" not in cut and "data.csv took 3 ms/call" in cut, (text, cut)
    for text, cut in {
        "in /home/someone.": "in ~.",
        "~/client/a.csv": "a.csv",
        quote("/home/someone/client/a.csv", safe=""): "a.csv",
        "/home/\x1b[1msomeone/\x1b[0ma.csv": "a.csv",
        r"C:\Users\someone\a.csv": "a.csv",
        "['/home/someone/a', 'b/c']": "['a', 'b/c']",
    }.items():
        assert redactor.text(text) == cut


@pytest.mark.parametrize(
    "text",
    [
        "https://example.org/home/page/one",
        "org/root/model",
        "data:image/png;base64,AA+/home/AA/54329/BB==",
        'sch.cache_read(block, 0, "local"), texture_local',
        "driver 31.0.101.4502 takes 0.54329 ms on rasp3b4",
        "<td>54329</td>",
        "target: rasp3b",
    ],
)
def test_what_is_not_private_stays(text):
    runs = [TRACKER, {"rpc_key": "local"}, {"rpc_key": "rasp3b", "target": "rasp3b"}]
    assert Redactor(runs).text(text, is_data=True) == text


def test_a_site_holds_only_what_the_run_wrote_and_nothing_private(open_run, tmp_path):
    run = open_run("tuning", **TRACKER, out=str(tmp_path / "rpc_key_lab_key_77"))
    comments = [
        "rpc_key: the tracker at old.lab.invalid:9000 has no device 'lab_key-77'; it has other-board, b",
        "no server answers; ('tracker.lab.invalid', 54329) lists 192.168.1.7:9090",
        'no "/home/someone/a client, b/m.onnx"',
    ]
    table = pd.DataFrame({"target": "llvm on lab_key-77", "comment": comments, "median_ms": [1.5, 2.5, 3.5]})
    run.save("results", table)
    run.save("edited", table)
    plot, axes = new_plot("On lab_key-77", table)
    axes.barh(table.target, table.median_ms)
    run.plot("latency", plot)
    assert [each.get_text() for each in axes.get_yticklabels()] == [f"llvm on {alias('lab_key-77')}"]
    write_atomically(run.workspace / "trace.json", json.dumps({"name": "é\n/home/someone/client/x"}))
    for name in ("credentials.json", "figures/mine.png", "figures/mine.csv", "edited.csv"):
        (run.folder / name).write_text("someone")
    run.finish(comments)
    before = contents(run.folder)
    publish([run.folder], site := tmp_path / "site")
    assert (leaks(site), contents(run.folder)) == ([], before)
    (page,) = (path.parent for path in site.glob("*/report.html"))
    published = pd.read_csv(page / "results.csv")
    assert (published.median_ms.tolist(), published.comment[2]) == ([1.5, 2.5, 3.5], 'no "m.onnx"')
    assert all((page / name).exists() for name in ("trace.json", "figures/latency.png", "figures/latency.pdf"))
    (run.folder / "notebook.ipynb").write_text("someone's edits")
    publish([run.folder], site)
    report = (page / "report.html").read_text()
    assert (leaks(site), "results.csv" in report, "notebook.ipynb" in report) == ([], True, False)


def test_a_stored_run_is_published_without_what_its_notebook_and_figures_give_away(tmp_path):
    run, v4 = stored_run(tmp_path / "run", **TRACKER), nbformat.v4
    (run / "figures").mkdir()
    for name, data in (("latency", "target\nllvm on lab_key-77\n"), ("gflops", "gflops\n1\n")):
        (run / "figures" / f"{name}.csv").write_text(data)
        (run / "figures" / f"{name}.png").write_text(name)
    shown = [pages.image_html(b"latency", ""), table_html(pd.DataFrame({"what": ["rpc_port"], "value": ["54329"]}))]
    outputs = [v4.new_output("display_data", {"text/html": each}) for each in shown]
    outputs.append(v4.new_output("error", ename="E", evalue="54329", traceback=["\x1b[32m/home/someone/client/a.py"]))
    cell = v4.new_code_cell('rpc_port = 54329\nrpc_key = "other-board"', outputs=outputs)
    nbformat.write(v4.new_notebook(cells=[cell], metadata={"papermill": {"port": 54329}}), run / "notebook.ipynb")
    (run / "results.md").write_text("someone's notes")
    publish([run], site := tmp_path / "site")
    assert leaks(site) == []
    assert [path.name for path in site.glob("run/figures/*.png")] == ["gflops.png"]
    assert pages.image_source(b"latency") not in (site / "run" / "report.html").read_text()
    assert (site / "run" / "trials.csv").read_bytes() == (run / "trials.csv").read_bytes()
    exec(nbformat.read(site / "run" / "notebook.ipynb", 4).cells[0].source, {})


@pytest.mark.parametrize("has_listing", [True, False])
def test_publishing_again_removes_only_our_pages(has_listing, tmp_path):
    first, second, site = stored_run(tmp_path / "first"), stored_run(tmp_path / "second"), tmp_path / "site"
    publish([first], site)
    if not has_listing:
        (site / ".workbench-site").write_text("")
    for name in ("README.md", "first/notes.csv"):
        (site / name).write_text("mine")
    publish([second], site)
    others = {name for name in contents(site) if not name.startswith(("second/", "."))}
    assert others == {"README.md", "first/notes.csv", "index.html"}


def test_publishing_never_harms_a_run_or_a_good_site(tmp_path):
    first, second, site = stored_run(tmp_path / "first"), stored_run(tmp_path / "second"), tmp_path / "site"
    publish([first, second], site)
    stored_run(site / "kept")
    broken = stored_run(tmp_path / "broken")
    for folder in (first, broken):
        (folder / "run.json").write_text("{")
    before = contents(site)
    for sources, message in [
        ([second / ".." / "site" / "kept"], "holds the runs"),
        ([first, second], "the site is unchanged"),
        ([broken], "no runs that can be read"),
        ([second, tmp_path / "misspelled"], "no folder"),
    ]:
        with pytest.raises(InputError, match=message):
            publish(sources, site)
        assert contents(site) == before


def test_the_index_replaces_only_an_index_of_ours(tmp_path):
    run = stored_run(tmp_path / "outputs" / "run")
    (index := run.parent / "index.html").write_text("mine")
    pages.refresh_index(run)
    assert index.read_text() == "mine"
    index.write_text(pages.index_html(run.parent, {}))  # as an earlier release left it
    pages.refresh_index(run)
    assert "model.onnx" in index.read_text()
