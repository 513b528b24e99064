"""Python files in KernelBench's form."""

import numpy as np
import pytest
import torch

import workbench
from workbench import InputError
from workbench.frontend.models.catalog import load_model
from workbench.frontend.models.problems import read_problem

PROBLEM = """import torch


class Model(torch.nn.Module):
    def __init__(self, width):
        super(Model, self).__init__()
        self.dense, self.drop = torch.nn.Linear(width, 4), torch.nn.Dropout()

    def forward(self, x, scale):
        return self.drop(self.dense(x)) * scale


def get_inputs():
    return [torch.randn(3, 8), 2.5]


def get_init_inputs():
    return [8]


if __name__ == "__main__":
    raise SystemExit("only a script comes here")
"""


def test_a_problem_is_a_model_whose_weights_follow_the_seed(tmp_path):
    (path := tmp_path / "7_Dense (copy).PY").write_bytes(b"\xef\xbb\xbf" + PROBLEM.replace("\n", "\r\n").encode())
    model, inputs = read_problem(path)
    with torch.no_grad():
        np.testing.assert_allclose(workbench.compile(path, threads=1)(*inputs), model(*inputs), atol=1e-5)
    first, again, other = (load_model(str(path), seed=seed).expected[0] for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def get_inputs", "def inputs", "lacks get_inputs"),
        ("return [8]", "return [size]", "line 18, fails with NameError"),
        ("class Model(", "class Model((", "SyntaxError"),
        ("(torch.nn.Module)", "", "must be a torch.nn.Module"),
        ("randn(3, 8)", "randn(2**40, 8)", "choose smaller sizes"),
    ],
)
def test_a_bad_problem_is_refused_with_its_cause(old, new, message, tmp_path):
    (path := tmp_path / "bad.py").write_text(PROBLEM.replace(old, new))
    with pytest.raises(InputError, match=message):
        workbench.compile(path)
