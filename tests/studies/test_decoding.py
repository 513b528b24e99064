import pandas as pd
import pytest


def test_the_notebook_accounts_for_a_token(quick):
    folder, results = quick("decoding")
    assert results[["step", "status"]].values.tolist() == [["prompt", "ok"], ["token", "ok"]]
    assert pd.read_csv(folder / "breakdown.csv").set_index("part").calls[["dense layers", "attention"]].tolist() == [
        15,
        2,
    ]
    # A byte for each weight, and two for the scale of each 32.
    weights = 2 * 256 * (2 * 256 + 2 * 128 + 3 * 704) + 256 * 2048
    assert pd.read_csv(folder / "bandwidth.csv").read_mb[0] == pytest.approx(weights * 34 / 32 / 1e6, rel=0.06)
