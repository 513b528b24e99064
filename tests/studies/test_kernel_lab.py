import pandas as pd
from helpers import ROOT, chromium, papermill

from workbench.studies.vm_profiler import ProfilerStudy

DISTANCE = "lambda a, b: (a[:, :, None] - b).abs().sum(1)"


def test_the_notebook_goes_from_naive_loops_to_a_network(quick):
    folder, results = quick("kernel_lab")
    assert list(results.variant) == ["naive", "reordered", "tiled", "packed", "tuned"]
    loops = pd.read_csv(folder / "inner_loops.csv").set_index("variant")
    assert loops.loc["tiled", ["stores", "spills"]].tolist() == [0, 0] and loops.fmas["packed"] > loops.fmas["tiled"]
    assert "own" in set(pd.read_csv(folder / "profile.csv").schedule)


def test_the_later_cells_follow_another_operator(tmp_path):
    notebook = (ROOT / "notebooks" / "kernel_lab.ipynb").read_text().replace(r"name=\"matmul", r"name=\"distance")
    notebook = notebook.replace("a[i, k] * b[k, j]", "te.abs(a[i, k] - b[k, j])")
    (path := tmp_path / "mine.ipynb").write_text(notebook.replace("= torch.matmul", f"= {DISTANCE}"))
    small = {"rows": 12, "columns": 64, "depth": 16, "sizes": 16, "trials": 1, "rounds": 3, "out": "run"}
    done = papermill(path, *(part for pair in small.items() for part in ("-p", *pair)), cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    with chromium() as browser:
        (page := browser.new_page()).goto((tmp_path / "run" / "report.html").as_uri())
        assert "the network" in page.inner_text(".answer") and "matmul" not in page.inner_text("body")
    assert set(pd.read_csv(tmp_path / "run" / "results.csv").workload) == {"distance:12x64x16"}


def test_an_operators_copies_are_reported_apart(open_run):
    study = ProfilerStudy(open_run("vm_profiler", model="depthwise:32x28x28x3", against=[], threads=1))
    (row,) = study.results().itertuples()
    times = study.profile.calls.groupby("family").median_ms.sum()
    assert round(row.copies_ms / row.operator_ms, 6) == round(times["copy"] / times["depthwise"], 6)
    assert row.copies_ms + row.operator_ms <= row.median_ms * 1.000001
    assert any("Copies to its layout" in each for each in study.findings())
