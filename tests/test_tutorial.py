import re

import numpy as np
from helpers import ROOT


def test_the_tutorial_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL):
        exec(block.replace("trials=32", "trials=4"), names)
    np.testing.assert_allclose(names["output"], names["model"](names["image"]).detach(), atol=1e-5)
    assert (len(names["tuned"].trials), (tmp_path / "model.pt2").exists()) == (4, True)
