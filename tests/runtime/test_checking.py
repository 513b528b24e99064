"""The measures of error, and made-up inputs."""

import numpy as np
import pytest

from workbench.common.errors import CheckError
from workbench.runtime.checking import relative_error, require_informative
from workbench.runtime.inputs import other_inputs


def test_errors_are_relative_and_see_nan():
    reference = np.array([1e-9, -2e-9])
    assert relative_error([np.zeros(2)], [reference]) == 1
    assert relative_error([np.array([np.nan, -2e-9])], [reference]) == np.inf
    assert relative_error([np.array([1.0, 2.0])], [np.array([1.0, np.nan])]) == np.inf
    with pytest.raises(CheckError, match="shapes"):
        relative_error([np.zeros(1)], [reference])


def test_references_that_prove_nothing_are_refused():
    with pytest.raises(CheckError, match="all zero"):
        require_informative([np.zeros(3)])
    with pytest.raises(CheckError, match="ignores its input"):
        require_informative([np.ones(3)], [np.ones(3) + 1e-6])


def test_other_inputs_keep_token_ids_valid():
    (tokens,) = other_inputs([original := np.arange(12).reshape(3, 4)])
    assert sorted(tokens.flat) == sorted(original.flat)
    assert not np.array_equal(tokens, original)
