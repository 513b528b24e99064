"""The texture study, on a real OpenCL driver."""

import json

import pandas as pd
import pytest
from helpers import notebook_names

from workbench.reports.plots import texture_plots
from workbench.reports.published import HIERARCHIES
from workbench.studies.texture_conv2d import TextureStudy

pytestmark = pytest.mark.usefixtures("opencl_driver")
SCHEDULE = notebook_names("texture_conv2d", "schedule")["schedule"]


def test_the_notebook_tunes_and_measures_all_hierarchies(quick):
    folder, results = quick("texture_conv2d")
    defaults = results[results.schedule == "default"]
    assert (defaults.variant.tolist(), set(results.workload)) == (list(HIERARCHIES), {"vgg16_3x3 reduced 8x"})
    assert set(zip(results.status, results.evidence, results.error < 1e-4, strict=True)) == {("ok", "measured", True)}
    assert pd.read_csv(folder / "trials.csv").task.nunique() == 3


def test_an_autotvm_log_replays_its_best_configuration(tmp_path, open_run):
    def record(threads, seconds, error=0):
        splits = {"tile_fc": [-1, 2, 1, 1], "tile_y": [-1, 1, threads, 1], "tile_x": [-1, 1, 1, 2], "tile_rcc": [-1, 2]}
        entity = [[name, "sp", value] for name, value in splits.items()] + [["unroll_explicit", "ot", 1]]
        task = ["opencl", "conv2d_NCHWc_KCRSk_tx_tune2", [[1, 2, 8, 8, 4], [2, 8, 3, 3, 4]], {}]
        return json.dumps({"input": task, "config": {"entity": entity}, "result": [[seconds], error, 1, 1]})

    (log := tmp_path / "old.log").write_text("\n".join([record(2, 2e-6), record(3, 1e-6), record(6, 1e9, 4)]))
    values = {"model": "conv2d:8x8x8x8x3x1x0", "hierarchies": "texture_local", "records": str(log)}
    study = TextureStudy(open_run("texture_conv2d", **values), SCHEDULE)
    assert study.measure()[["schedule", "status"]].values.tolist() == [["default", "ok"], ["from old.log", "ok"]]
    assert study.lowered(list(study.variants)[1]).launches[0].threads == (1, 3, 1)
    assert study.logs.gflops.max() == pytest.approx(2 * 36 * 8 * 72 / 1e3)


def test_without_a_driver_kernels_are_compiled_and_their_traffic_counted(open_run, monkeypatch):
    monkeypatch.setattr("workbench.studies.texture_conv2d.reason_no_device", lambda: "no driver")
    study = TextureStudy(open_run("texture_conv2d", model="conv2d:4x4x4x4x1", trials=4), SCHEDULE)
    study.search()
    results = study.measure()
    assert (set(results.evidence), results.median_ms.count(), len(study.traffic())) == ({"compiled"}, 0, 3)
    assert (texture_plots.throughput(results), len(list(study.findings()))) == (None, 2)
    reuse = study.reuse.set_index(["workload", "hierarchy"]).loc["vgg16_3x3"]
    assert reuse.staged_mb["texture_local"] == 0 < reuse.barriers_per_item["shared_local"] and reuse.reuse.min() > 1
