"""Every benchmark runs from start to end, at its smallest size."""

import pandas as pd
import pytest

from benchmarks.__main__ import BENCHMARKS, main


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_writes_its_table(name, tmp_path, capsys):
    main([name, "--tiny", "--out", str(tmp_path)])
    assert "could not run" not in capsys.readouterr().out
    assert max(len(pd.read_csv(path)) for path in tmp_path.glob("*.csv")) > 0
