"""Switching passes off, adding the user's own, and looking at each step."""

import functools
import re

import pytest
import torch
import tvm
from helpers import Function, assert_like_torch, families, plan_of
from torch import nn
from tvm import relax
from tvm.relax import transform

import workbench
from benchmarks import graphs
from workbench.compiler import pipelines
from workbench.compiler.build import build
from workbench.compiler.planning import make_plan
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.models.sources import TorchSource
from workbench.reports import dumps
from workbench.runtime.checking import relative_error

# The tests of int8, bfloat16 and state switch these off.
ELSEWHERE = ("integers", "byte_tables", "dot_products", "even_depth", "bfloat16_storage", "in_place_state")
ELSEWHERE += ("float_rounding", "grouped_weights")
OPTIONAL = [each.name for each in pipelines.CPU if each.optional and each.name not in ELSEWHERE]


@pytest.fixture(scope="module")
def varied():
    """Something for every optional pass to do."""

    def forward(m, x):
        y = m.norm(m.conv(x)).relu()
        z = m.wide(m.dense(torch.cat([m.depthwise(m.point(y)), y.tanh()], 1).flatten(2).mT)).softmax(-1)
        return (
            z,
            m.narrow(nn.functional.avg_pool2d(y, 3, 1, 1)),
            x.flatten()[:256:2] * 2,
            x.view(-1, 64) @ x.view(-1, 1)[:64],
        )

    torch.manual_seed(0)
    parts = {"conv": nn.Conv2d(64, 64, 3), "depthwise": nn.Conv2d(64, 64, 3, padding=1, groups=64)}
    parts |= {"point": nn.Conv2d(64, 64, 1), "wide": nn.Linear(1024, 512), "narrow": nn.Conv2d(64, 16, 1)}
    module = Function(forward, norm=nn.BatchNorm2d(64), dense=nn.Linear(128, 1024), **parts).eval()
    module.norm.running_var.uniform_(0.5, 2)
    return TorchSource(module, [torch.randn(1, 64, 21, 21)])


@pytest.fixture(scope="module")
def built(varied):
    return functools.cache(lambda *names: build(make_plan(varied.network, resolve_target(threads=2), disable=names)))


def llvm_code(program):
    """Returns the optimised LLVM IR, which is at hand. Assembly would have to be generated a second time."""
    code = "".join(each.inspect_source("ll") for each in program.library._built.imports)
    return re.sub(r'!"0x[^"]*"', "", code)  # its metadata names buffers by their addresses in this process


def test_the_table_lists_each_pass_once():
    for target in (None, "opencl", "adreno"):
        table = workbench.passes(target)
        assert table.name.is_unique and table.description.str.len().gt(10).all()
        assert "fusion" in set(table.name[table.optional])
    assert {"winograd", "weight_folding", "weight_prefetch", "work_stealing"} < set(OPTIONAL)


def test_building_twice_gives_the_same_code(network, image):
    """Otherwise the next test could not tell that a pass changed the code."""
    first, second = (llvm_code(build(plan_of(network, image, threads=2))) for _ in range(2))
    assert first == second


@pytest.mark.parametrize("name", OPTIONAL)
def test_switching_a_pass_off_changes_the_code_and_not_the_result(name, varied, built):
    assert llvm_code(built(name)) != llvm_code(built())
    assert relative_error(built(name).run(*varied.inputs), varied.expected) < 1e-4


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("pool", "pool_is_first"),
    [
        (nn.AvgPool2d(3, 1, 1), True),
        (nn.AvgPool2d(3, 1, 1, count_include_pad=False), True),
        (nn.AvgPool2d(2), False),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), False),
    ],
)
def test_a_pool_and_a_pointwise_convolution_take_the_cheaper_order(pool, pool_is_first, bias):
    layers = [pool, nn.Conv2d(24, 8, 1, bias=bias)]
    module, x = nn.Sequential(*layers[:: 1 if pool_is_first else -1]), torch.randn(2, 24, 9, 10)
    assert_like_torch(module, x)
    order = [name for name in families(plan_of(module, x)) if name != "copy"]
    # A bias between the two is not linear at a padded border.
    assert order == (["sum_pool", "conv"] if not pool_is_first and not bias else ["conv", "sum_pool"])


def test_a_profile_shows_the_code_that_the_program_has(varied, built):
    program = built("weight_prefetch", "result_prefetch")
    program.example = varied.example()
    profile = workbench.profile(program, rounds=3)
    assert "llvm.prefetch" in llvm_code(built())
    assert not any("prefetch" in profile.code(kernel)["Assembly"] for kernel in profile.operators.kernel)


@pytest.mark.parametrize(
    "case",
    [
        *map(str, range(8)),
        *(f"{seed} in bfloat16" for seed in range(3)),
        *(f"{8 + n} without {name}" for n, name in enumerate(OPTIONAL)),
    ],
)
def test_a_random_graph_matches_torch(case):
    assert graphs.GraphSuite().run(case) == {"outcome": "right", "cause": ""}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disable": ["vinograd"]}, "'vinograd' is no pass.*weight_folding, .*winograd"),
        ({"disable": "padding"}, "cannot be switched off"),
        ({"disable": "winograd", "target": "opencl"}, "'winograd' is no pass for this target.*split_depth"),
        ({"target": {"kind": "vulkan"}}, "kind must be one of"),
        ({"passes": ["FoldConstant"]}, "each must be a TVM pass"),
        ({"passes": [lambda module: None]}, "<lambda> must return an IRModule"),
        ({"passes": [lambda module: 1 / 0]}, "failed with ZeroDivisionError"),
        ({"passes": [lambda module: tvm.IRModule()]}, "must leave a function `main`"),
        ({"dump": __file__}, "dump: cannot write"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(workbench.InputError, match=message):
        workbench.compile(nn.Linear(4, 4), torch.randn(2, 4), **options)


def test_the_cache_tells_the_options_apart(network, image):
    def calls(**options):
        return len(workbench.compile(network, image, threads=1, **options).manifest.sites)

    assert calls() < calls(disable="Fusion") != calls() < calls(passes=[transform.LegalizeOps(), transform.FuseOps(0)])


@pytest.mark.parametrize(
    "passes",
    [
        [transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OHWI"]}), transform.FoldConstant()],
        [transform.LegalizeOps(), transform.AnnotateTIROpPattern(), transform.FuseOps(), transform.FuseTIR()],
    ],
)
def test_tvms_own_passes_run_on_an_imported_model(passes, network, image):
    assert assert_like_torch(network, image, passes=passes).fallback_layers


def test_a_wrong_pass_is_caught_and_its_layer_named():
    def tanh_for_sigmoid(module):
        pattern = relax.dpl.is_op("relax.sigmoid")(x := relax.dpl.wildcard())
        module["main"] = relax.dpl.rewrite_call(pattern, lambda _, found: relax.op.tanh(found[x]), module["main"])
        return module

    module = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 8))
    with pytest.raises(workbench.CheckError, match=r"first layer that differs is 3\."):
        workbench.compile(module, torch.randn(4, 8), passes=[tanh_for_sigmoid])


@pytest.mark.parametrize(("target", "code"), [(None, ".globl"), ("adreno", "__kernel")])
def test_a_dump_has_a_file_for_each_step_in_order(target, code, network, image, tmp_path):
    (tmp_path / "01_notes.txt").write_text("mine")
    for disable in ([], ["fusion"]):  # the second replaces the first
        workbench.compile(network, image, target, dump=tmp_path, disable=disable)
    assert (tmp_path / "01_notes.txt").read_text() == "mine"
    steps = {name.partition(".")[0][3:]: (tmp_path / name).read_text() for name in dumps.names(tmp_path)}
    listed = workbench.passes(target).name.tolist()
    assert [step for step in steps if step in listed] == [name for name in listed if name != "fusion"]
    assert "R.nn.conv2d" in steps["imported"] and code in steps["generated"]
    if target is None:
        assert steps["graph"].count("multiply(") == steps["weight_folding"].count("multiply(") + 1


def test_the_notebook_races_its_own_pass_and_shows_what_it_changed(quick):
    folder, results = quick("compiler_passes")
    assert results.variant[results.ratio > 0].tolist() == ["default", "own pass", "without fusion"]
    (rewritten,) = (path.read_text() for path in folder.glob("steps/*relu_after_pooling*"))
    assert rewritten.index("max_pool2d") < rewritten.index("nn.relu")
    assert (folder / "figures" / "ratios.png").exists()


@pytest.mark.parametrize("rows", [None, torch.export.Dim("rows", max=16)])
def test_layers_that_take_turns_with_two_blocks_share_their_views(rows):
    torch.manual_seed(0)
    module, x = nn.Sequential(*(each for _ in range(12) for each in (nn.Linear(32, 32), nn.Tanh()))), torch.randn(4, 32)
    program = workbench.compile(module, x, dynamic_shapes=rows and [{0: rows}], cache=False)
    assert len(program.manifest.sites) >= 12
    assert 2 <= program.library.module["as_text"]().count("call  vm.builtin.alloc_tensor") <= 4
    other = torch.randn(7 if rows else 4, 32)
    assert relative_error(program.run(other), [module(other).detach().numpy()]) < 1e-5
