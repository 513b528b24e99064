import pandas as pd
import pytest


def test_the_notebook_gives_each_runtime_and_precision_a_time_and_a_loss(quick):
    folder, results = quick("precision")
    losses = results.set_index(["variant", "dtype"]).loss
    assert (results.status == "ok").all() and ("openvino", "default") in losses.index
    assert 0 == losses["workbench", "float32"] < losses["workbench", "int8_grouped"] < losses["workbench", "int4"]
    assert losses["openvino", "int4"] == pytest.approx(losses["workbench", "int4"], rel=0.1)  # it runs the same file
    assert results.loss_high[results.chosen].item() <= 0.01
    assert pd.read_csv(folder / "layers.csv").dtype[0] == "int4"
