import pandas as pd
from helpers import quick_run

from workbench.studies.vm_profiler import ProfilerStudy


def test_the_notebook_goes_from_naive_loops_to_a_network(tmp_path):
    small = {"rows": 24, "columns": 128, "depth": 128, "sizes": 32, "trials": 3, "rounds": 3}
    folder, results = quick_run("kernel_lab", *(part for pair in small.items() for part in ("-p", *pair)), cwd=tmp_path)
    assert list(results.variant) == ["naive", "reordered", "tiled", "packed", "tuned"]
    loops = pd.read_csv(folder / "inner_loops.csv").set_index("variant")
    assert loops.loc["tiled", ["stores", "spills"]].tolist() == [0, 0] and loops.fmas["packed"] > loops.fmas["tiled"]
    assert "own" in set(pd.read_csv(folder / "profile.csv").schedule)


def test_an_operators_copies_are_reported_apart(open_run):
    study = ProfilerStudy(open_run("vm_profiler", model="depthwise:32x28x28x3", against=[], threads=1))
    (row,) = study.results().itertuples()
    times = study.profile.calls.groupby("family").median_ms.sum()
    assert round(row.copies_ms / row.operator_ms, 6) == round(times["copy"] / times["depthwise"], 6)
    assert row.copies_ms + row.operator_ms <= row.median_ms * 1.000001
    assert any("Copies to its layout" in each for each in study.findings())
