"""Graphs that are run as they were exported, and those that PyTorch must rewrite first."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_like_torch

import workbench
from workbench.frontend.importers.functional import is_functional
from workbench.frontend.models.importing import export


def in_a_chain(_, x):
    return (x * 2).add_(x).relu_().view(-1)


def into_a_narrower_type(_, x):
    return x.half().mul_(x.double()).float()


def after_a_view(_, x):
    view = (y := x * 2)[1]
    y.add_(1)
    return view


def through_a_view(_, x):
    (y := x * 2).T.neg_()
    return y


def through_what_is_the_same_tensor(_, x):
    F.dropout(y := x * 2, training=False).contiguous().to(x.dtype).exp_()
    return y


def into_the_input(_, x):
    return x.relu_() + 1


def into_statistics(_, x):
    F.batch_norm(x, mean := x[0] * 1, x[1].abs(), training=True)
    return mean


DIRECT = [in_a_chain, into_a_narrower_type]
REWRITTEN = [after_a_view, through_a_view, into_the_input, into_statistics]


@pytest.mark.parametrize("function", [*DIRECT, *REWRITTEN])
def test_a_write_is_seen_wherever_pytorch_sees_it(function):
    module, x = Function(function), torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    assert is_functional(export(module, [x])) == (function in DIRECT)
    assert_like_torch(module, x, tolerance=1e-3)


def test_a_write_that_pytorchs_rewriting_loses_is_caught():
    module, x = Function(through_what_is_the_same_tensor), torch.randn(3, 4)
    assert not is_functional(export(module, [x]))
    with pytest.raises(workbench.CheckError, match="something other than what"):
        workbench.compile(module, x)
