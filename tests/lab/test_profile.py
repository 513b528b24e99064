import numpy as np
import pytest
import torch
import tvm
from helpers import Function
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

import workbench
from workbench.compiler.build import build
from workbench.compiler.planning import make_plan
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.models.sources import TorchSource
from workbench.lab.profiling.profile import Profile, layer_difference
from workbench.lab.timing.limits import Limits
from workbench.reports.widgets import code_picker
from workbench.runtime.example import Example


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    layers = {
        "stem": nn.Conv2d(3, 32, 3),
        "twins": nn.Sequential(nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.ReLU()),
        "planted": nn.Conv2d(32, 48, 3, 2, 1, groups=2),
        "head": nn.Linear(48, 10),
    }
    module = Function(lambda m, x: m.head(m.planted(m.twins(m.stem(x))).mean((2, 3))), **layers)
    return TorchSource(module.eval(), [torch.randn(1, 3, 66, 66)])


@pytest.fixture(scope="module")
def profile(model):
    """The model, with one kernel left unscheduled: scalar code, about a hundred times slower."""
    plan = make_plan(model.network, resolve_target(threads=1))
    name = next(site.kernel for site in plan.sites if site.layers[0] == "planted" and plan.kernels[site.kernel].flops)
    slow = tvm.s_tir.Schedule(plan.kernels[name].workload())
    program = build(plan, {name: slow})
    program.example = Example(model.inputs, model.expected, 1e-4)
    return workbench.profile(program)


def test_the_planted_kernel_is_named_by_its_layer(profile):
    top = profile.operators.iloc[0]
    assert (top.layer, top.schedule, top.shapes) == ("planted", "tuned", "1x32x66x66, 48x16x3x3 -> 1x48x32x32")
    assert profile.summary["named_share"] == pytest.approx(1)


def test_a_shared_kernel_counts_each_call_under_its_own_layer(profile):
    calls = profile.calls
    assert calls.layer[calls.layer.str.startswith("twins")].tolist() == ["twins.0, twins.1", "twins.2, twins.3"]
    assert profile.operators.calls.sum() == len(calls)


def test_flops_equal_those_of_torch(profile, model):
    with FlopCounterMode(display=False) as counter:
        model.module(torch.tensor(model.inputs[0]))
    assert profile.operators.flops.sum() == profile.summary["flops"] == counter.get_total_flops()


def test_peak_memory_holds_the_two_largest_activations_but_not_all(profile):
    image_mb = 64 * 64 * 32 * 4 / 1e6
    assert 2 * image_mb <= profile.summary["peak_activation_mb"] < 3 * image_mb


def test_picking_a_kernel_shows_its_code(profile, monkeypatch):
    monkeypatch.setattr("workbench.reports.widgets.is_interactive", lambda: True)
    kernel = profile.calls.kernel[0]
    menu, panel = code_picker(profile.operators.kernel, profile.code).children
    menu.value = kernel
    assert "T.vectorized" in panel.value
    assembly = profile.code(kernel)["Assembly"]
    assert "fm" in assembly and assembly.splitlines()[0].endswith("_compute_:")


def countdown_module():
    """main(x, n) doubles x n times through a recursive function, then negates it."""
    vector, scalar = relax.TensorType([64], "float32"), relax.TensorType([], "int64")
    builder = relax.BlockBuilder()
    x, n = relax.Var("x", vector), relax.Var("n", scalar)
    loop = builder.add_func(relax.Function.create_empty([x, n], vector), "loop")
    doubled, fewer, result = (relax.Var("doubled", vector), relax.Var("fewer", scalar), relax.Var("result", vector))
    steps = [
        (doubled, relax.op.add(x, x)),
        (fewer, relax.op.subtract(n, relax.const(1, "int64"))),
        (result, loop(doubled, fewer)),
    ]
    again = relax.SeqExpr([relax.BindingBlock([relax.VarBinding(*step) for step in steps])], result)
    builder.update_func(
        loop,
        builder.normalize(
            relax.Function([x, n], relax.If(relax.op.greater(n, relax.const(0, "int64")), again, x), vector)
        ),
    )
    x, n = relax.Var("x", vector), relax.Var("n", scalar)
    with builder.function("main", [x, n]):
        builder.emit_func_output(builder.emit(relax.op.negative(loop(x, n)), "flipped"))
    return builder.get()


def test_control_flow_is_counted_as_it_runs():
    inputs = [np.ones(64, "float32"), np.array(5)]
    found = workbench.profile(countdown_module(), inputs, threads=1, cache=False).operators
    calls = found.set_index("layer").calls
    assert (calls["doubled"], calls["fewer"], calls["flipped"], calls.sum()) == (5, 5, 1, 17)
    assert set(found.schedule) == {"default"}


@pytest.fixture(scope="module")
def unbound():
    module = nn.Sequential(nn.Sequential(nn.Linear(4, 6)), nn.Linear(6, 2)).eval()
    return module, from_exported_program(torch.export.export(module, (torch.ones(3, 4),)), keep_params_as_input=True)


def test_params_bind_by_the_names_that_users_know(unbound):
    module, relax_module = unbound
    x, params = torch.randn(3, 4), module.state_dict()
    bias = params.pop("1.bias")
    program = workbench.compile(relax_module, [x, bias], params=params)
    np.testing.assert_allclose(program(x, bias), module(x).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"0.0.wieght": torch.ones(6, 4)}, "no parameter '0.0.wieght'; nearest: p_0_0_weight"),
        ({"0.0.weight": torch.ones(4, 6)}, r"'0.0.weight' must be float32 of shape \[.*6.*4.*\], got"),
        ({"0.0.bias": torch.ones(6), "0_0.bias": torch.ones(6)}, "'0.0.bias' and '0_0.bias' are ambiguous"),
    ],
)
def test_bad_params_are_named(params, message, unbound):
    with pytest.raises(workbench.InputError, match=message):
        workbench.compile(unbound[1], params=params)


def test_a_name_that_fits_two_parameters_is_refused():
    builder, pair = (
        relax.BlockBuilder(),
        [relax.Var(name, relax.TensorType([2], "float32")) for name in ("p_a_b", "b_a_b")],
    )
    with builder.function("main", pair):
        builder.emit_func_output(relax.op.add(*pair))
    with pytest.raises(workbench.InputError, match=r"'a.b' is ambiguous: it fits p_a_b, b_a_b"):
        workbench.compile(builder.get(), params={"a.b": np.ones(2, "float32")})


def test_layers_that_one_side_fuses_are_compared_as_a_group():
    ours = [(["conv1", "bn1", "relu"], 2.0), (["conv2", "relu"], 3.0)]
    theirs = [(["conv1"], 2.0), (["bn1"], 0.5), (["conv2"], 1.0), ([], 4.0)]
    ours, theirs = ([(layers, np.full(9, time)) for layers, time in side] for side in (ours, theirs))
    table = layer_difference(ours, theirs, "other").set_index("layer")
    assert table.difference_ms.dropna().to_dict() == {"conv1": -0.5, "conv2": 2.0}
    assert table.other_ms["(unmatched)"] == 4


@pytest.mark.parametrize("paired", [False, True])
def test_a_difference_has_intervals_that_tell_noise_from_a_change(paired):
    noise = np.random.default_rng(0).uniform(0.96, 1.04, (4, 41))
    ours, theirs = [(["same"], noise[0]), (["worse"], 2 * noise[1])], [(["same"], noise[2]), (["worse"], noise[3])]
    same, worse = layer_difference(ours, theirs, "other", paired).itertuples()
    assert (same.verdict, same.difference_low_ms < 0 < same.difference_high_ms) == ("no difference", True)
    assert (worse.verdict, 1.7 < worse.ratio_low < worse.ratio < worse.ratio_high < 2.3) == ("slower", True)


def test_a_profile_does_not_differ_from_itself(profile):
    table = profile.difference(profile)
    assert set(zip(table.ratio_low, table.ratio_high, table.verdict, strict=True)) == {(1, 1, "no difference")}


def test_operands_from_the_cache_are_not_held_to_the_memorys_bandwidth():
    timeline = workbench.profile("dense:1x64x64", threads=1).timeline
    for bandwidth, bound in ((1e-6, "arithmetic, from the cache"), (1e3, "memory"), (1e9, "arithmetic")):
        (row,) = Profile(timeline, Limits(1e5, bandwidth)).operators.query("flops > 0").itertuples()
        assert (row.bound_by, 0 < row.roofline_share <= 1) == (bound, True)
