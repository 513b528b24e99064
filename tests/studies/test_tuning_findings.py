import pytest

from workbench.lab.timing.limits import Limits
from workbench.reports.plots import tuning_plots
from workbench.studies.tuning import TuningStudy


@pytest.mark.parametrize(("dtype", "peers_dtype"), [("int8", "int8"), ("float16", "float32")])
def test_the_findings_say_when_the_peers_ran_in_another_precision(dtype, peers_dtype, open_run):
    given = {"model": "dense:32x64x64", "dtype": dtype, "trials": 1, "strategies": "random", "peers": "onnxruntime"}
    study = TuningStudy(open_run("tuning", **given))
    study.tune()
    assert study.compare().set_index("variant").dtype["onnxruntime"] == peers_dtype
    said = [line for line in study.findings() if " ran in " in line]
    assert said == ([] if dtype == peers_dtype else [f"ONNX Runtime ran in float32, and the workbench in {dtype}."])


@pytest.mark.parametrize(("model", "is_explained"), [("conv2d:64x64x16x16x3", True), ("dense:8x16x16", False)])
def test_only_the_multiplications_that_are_done_count_against_the_peak(model, is_explained, open_run, monkeypatch):
    for module in ("workbench.studies.base", "workbench.lab.tuning.models"):
        monkeypatch.setattr(f"{module}.measure_limits", lambda *_: Limits(1e4, 1.0))
    study = TuningStudy(open_run("tuning", model=model, trials=0, threads=1, peers=[]))
    study.tune()
    tuned, said = study.compare().iloc[-1], " ".join(study.findings())
    assert ("so the CPU really does" in said, tuned.executed_gflops < 0.9 * tuned.gflops) == (is_explained,) * 2
    assert f"That is {tuned.executed_gflops / 1e4:.0%} of the CPU's peak" in said


def test_a_run_without_trials_only_builds_and_can_go_on_with_a_live_plot(open_run, monkeypatch):
    given = {"model": "dense:8x16x16", "threads": 1, "strategies": "random", "peers": []}
    study = TuningStudy(open_run("tuning", trials=0, **given))
    assert study.tune().trials.empty and study.compare().variant.tolist() == ["untuned", "tuned"]
    assert "The search found nothing better" in " ".join(study.findings())
    study, drawn = TuningStudy(open_run("tuning", trials=2, **given)), []
    monkeypatch.setattr(study.run, "step", lambda text, done, total, plot: drawn.append(plot()))
    study.tune(live_plot=tuning_plots.convergence)
    assert [plot.data.trial.max() for plot in drawn] == [1, 2]
