"""A precision for each layer, and the search for the fastest mix within a budget."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Function, onnx_text
from torch import nn

import workbench
from workbench.common.mixes import Mix
from workbench.frontend.models.grouping import in_groups
from workbench.frontend.models.quantisation_loss import loss
from workbench.lab.precision.candidates import candidates


def model():
    """One input is a thousand times the others and has no weight, so only the first layer suffers from rounding it."""
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
    body[0].weight.data[:, 0] = 0
    return Function(lambda m, x: m.head(m.body(x)), body=body, head=nn.Linear(256, 32)).eval()


def inputs(count, seed=0, rows=48):
    cases = np.random.default_rng(seed).standard_normal((count, rows, 64), "float32")
    cases[..., 0] *= 1000
    return list(cases)


def by_layer(program):
    kernels = program.manifest.kernels
    return {layers[0]: kernels[name].family for name, layers, _ in program.manifest.sites if kernels[name].flops}


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        ("body.1.fc", "int4"),
        ("body.10.fc", "int8"),
        ("body.1/MatMul_2", "int4"),
        ("body.1.attention.query", "bfloat16"),
        ("bodyguard", "float32"),
    ],
)
def test_the_longest_key_that_names_a_layer_or_its_module_counts(layer, dtype):
    assert Mix.of({"body": "int8", "*.attention": "bfloat16", "body.1": "int4"}).dtype_of(layer) == dtype


def test_each_layer_takes_its_own_precision():
    dtype, cases = {"*": "int8", "body.0": "float32", "head": "int4"}, inputs(3)
    program = workbench.compile(module := model(), cases[0], dtype=dtype, calibration=cases[1:], threads=1)
    kinds = {layer: family.removeprefix("float_") for layer, family in by_layer(program).items()}
    assert kinds == {"body.0": "dense", "body.2": "int8_dense", "head": "int4_dense"}
    assert 0.01 < loss([program(cases[0])], [module(torch.tensor(cases[0])).detach().numpy()]) < 0.15


def test_a_mix_of_floats_keeps_the_other_layers_exact():
    module = Function(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(64, 32), b=nn.Linear(64, 32)).eval()
    found = workbench.compile(module, x := torch.randn(8, 64), dtype={"*": "bfloat16", "b": "float32"})(x)
    errors = [loss([each], [wanted.detach().numpy()]) for each, wanted in zip(found, module(x), strict=True)]
    assert errors[1] < 1e-6 < 1e-4 < errors[0] < 1e-2


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        ({"haed": "float32"}, "no layer 'haed'; nearest: head"),
        ({"head": "float16"}, "one of float32, bfloat16"),
        ({"relu": "int4"}, "int4 applies to dense layers.*'relu' has none"),
        ({"*": "int8"}, "calibration: int8 takes its ranges"),
    ],
)
def test_a_bad_mix_is_refused(dtype, message, tmp_path):
    graph = """m (float[2, 2] x) => (float[2, 2] y) <float[2, 2] w = {1, 2, 3, 4}>
        { [head] a = MatMul(x, w)  [relu] y = Relu(a) }"""
    with pytest.raises(workbench.InputError, match=message):
        workbench.compile(onnx_text(tmp_path, graph), dtype=dtype)


@pytest.mark.parametrize("size", [1e-12, 0.02, 1e9])
def test_four_bits_spare_the_weights_of_large_inputs(size):
    draw = np.random.default_rng(0)
    weights, importance = np.float32(size) * draw.standard_normal((64, 72), "float32"), np.tile([1e3, *[1] * 11], 6)
    weights[0] = 0
    errors = [in_groups(weights, 4, each).weights()[:, :72] / size - weights / size for each in (None, importance)]
    plain, weighted = (np.sqrt(np.average(np.square(each).mean(0), weights=importance)) for each in errors)
    assert weighted < 0.8 * plain < 0.08 and not errors[1][0].any()


def test_the_layer_that_buys_most_time_for_its_loss_is_lowered_first():
    rows = [(layer, "float32", ms, 0) for layer, ms in (("a", 4), ("a.b", 4), ("c", 1))]
    rows += [("a", "int8", 1, 0.03), ("a.b", "int8", 1, 0.005), ("c", "int8", 0.5, 0.01)]
    listed = candidates(pd.DataFrame(rows, columns=["layer", "dtype", "median_ms", "loss"]), 0.01)
    assert [(each.dtype, each.expected_ms) for each in listed] == [
        ({"*": "int8", "a": "float32", "a.b": "int8"}, 5.5),
        ({"*": "float32", "a.b": "int8"}, 6),
    ]


def test_the_choice_keeps_its_budget_on_new_inputs_and_finds_the_fragile_layer():
    program = workbench.choose_precision(module := model(), inputs(6), 0.03, dtypes=["int8"], trials=2, threads=1)
    trials = program.trials.set_index("variant")
    assert trials.loss["int8"] > 0.2 and trials.loss_high[trials.chosen].item() <= 0.03
    assert program.layers.sort_values("output_loss").layer.iloc[-1] == "body.0"
    assert all(Mix.of(each).dtype_of("body.0") == "float32" for each in trials.dtype.drop("int8"))
    (new,) = inputs(1, seed=1)
    assert loss([program(new)], [module(torch.tensor(new)).detach().numpy()]) <= 0.03


def test_a_metric_judges_only_inputs_that_are_held_out_and_their_lengths_may_differ():
    cases, seen = [each[:rows] for each, rows in zip(inputs(4), (9, 5, 7, 3), strict=True)], set()

    def agreement(found, exact):
        seen.add(len(found))
        return 1 - 0.5 * (found != exact).any()

    program = workbench.choose_precision(model().body[:1], cases, 0.1, agreement, dtypes="bfloat16", trials=0)
    assert seen == {5, 3} and program.dtype == {"*": "float32"} and program.trials.loss.tolist() == [0, 0.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": inputs(1)}, "at least two"),
        ({"calibration": []}, "calibration: must be a list"),
        ({"max_loss": 0}, "max_loss"),
        ({"metric": lambda found, exact: found.softmax(-1)}, "metric: it fails.*numpy"),
        ({"dtypes": ["float16"]}, "dtypes"),
        ({"target": "cuda"}, "this machine's CPU"),
        ({"dtype": "int8"}, "no such option"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(workbench.InputError, match=message):
        workbench.choose_precision(nn.ReLU(), **{"calibration": inputs(2)} | options)
