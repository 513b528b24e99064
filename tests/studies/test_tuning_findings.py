import pytest

from workbench.studies.tuning import TuningStudy


@pytest.mark.parametrize(("dtype", "peers_dtype"), [("int8", "int8"), ("float16", "float32")])
def test_the_findings_say_when_the_peers_ran_in_another_precision(dtype, peers_dtype, open_run):
    given = {"model": "dense:32x64x64", "dtype": dtype, "trials": 1, "strategies": "random", "peers": "onnxruntime"}
    study = TuningStudy(open_run("tuning", **given))
    study.tune()
    assert study.compare().set_index("variant").dtype["onnxruntime"] == peers_dtype
    said = [line for line in study.findings() if "other runtimes ran" in line]
    assert said == ([] if dtype == peers_dtype else [f"The other runtimes ran in float32, not {dtype}."])
