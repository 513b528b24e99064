"""Networks on the GPU, texture and stock back ends, on a real OpenCL driver."""

import re

import pytest
import torch
import tvm
import tvm_ffi
from helpers import Function, plan_of, torch_outputs
from torch import nn
from tvm import relax

import workbench
from benchmarks.gpus import tiled_share
from benchmarks.on_opencl import on_opencl
from workbench.common.migrations import FIRST_RELEASE_ALGORITHMS
from workbench.compiler.backends.stock import StockBackend
from workbench.compiler.build import build
from workbench.compiler.choices import DLIGHT_ROUTE
from workbench.compiler.kernels.gpu.opencl import lower
from workbench.compiler.planning import make_plan
from workbench.compiler.records.database import Record
from workbench.compiler.records.record_files import RecordSet
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.models.sources import TorchSource
from workbench.runtime.checking import relative_error
from workbench.runtime.targets import describe
from workbench.studies.network_benchmark import NetworkStudy
from workbench.studies.tuning import TuningStudy

pytestmark = pytest.mark.usefixtures("opencl_driver")


class Small(torch.nn.Sequential):
    def __init__(self):
        nn = torch.nn
        super().__init__(
            *(
                nn.Conv2d(3, 8, 3, padding=1),
                nn.ReLU6(),
                nn.Conv2d(8, 8, 3, 2, 2, dilation=2, groups=8),
                nn.MaxPool2d(2),
            ),
            *(nn.Flatten(), nn.Linear(32, 5)),
        )


def test_a_network_runs_with_textures_beside_buffers(tmp_path, open_run):
    torch.export.save(torch.export.export(Small().eval(), (torch.randn(1, 3, 8, 8),)), tmp_path / "small.pt2")
    study = NetworkStudy(run := open_run("network_benchmark", model=str(tmp_path / "small.pt2"), target="adreno"))
    results = study.measure().set_index("variant")
    assert results.error[["workbench", "workbench_buffers"]].lt(1e-4).all(), results.comment
    assert study.layers.pivot_table("median_ms", "layer", "variant").loc[["0", "2", "5"]].gt(0).all(axis=None)
    (library,) = run.folder.glob("libraries/*/program.so")
    assert b"write_imagef" in library.read_bytes()


def test_large_layers_stay_in_texels_with_their_normalisation_folded():
    module = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU6(), nn.Conv2d(32, 6, 1))
    module(image := torch.randn(1, 3, 224, 224))  # which moves the normalisation's statistics
    plan = plan_of(module, image, target="adreno")
    first, second = (site for site in plan.sites if plan.kernels[site.kernel].flops)
    assert plan.sites.index(second) == plan.sites.index(first) + 1 and tiled_share(plan) == 1
    assert len(plan.kernels[first.kernel].operands) == 4
    assert plan.flops == plan_of(module, image).flops
    assert relative_error(on_opencl(build(plan), [image.numpy()]), torch_outputs(module, [image.numpy()])) < 1e-5


@pytest.mark.parametrize("target", ["opencl", "adreno"])
def test_the_first_releases_records_still_find_their_kernels(target):
    def make(algorithms):
        return plan_of(module, torch.randn(1, 3, 8, 8), target=target, algorithms=algorithms)

    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU6())
    (task,) = (each for each in extract_tasks(make(FIRST_RELEASE_ALGORITHMS)).values() if each.kernel.flops)
    records = RecordSet([Record(task.identity, describe(task.target), 1.0, "[[], []]")], asked_for=True)
    assert task.identity not in {each.identity for each in extract_tasks(make({})).values()}
    assert list(records.schedules(records.plan(task.target, make))) == [task.name]


@pytest.mark.parametrize(("dtype", "sums"), [("float16", "half4"), ("float16_acc32", "float4")])
def test_a_network_in_half_precision_sums_in_the_type_asked_for(dtype, sums):
    plan = plan_of(Small(), torch.randn(1, 3, 8, 8), target="adreno", dtype=dtype)
    kernel = next(each for each in plan.kernels.values() if each.flops)
    lowered = lower(kernel.default(plan.target).mod["main"], plan.target, kernel.pipeline)
    assert {each.dtype for each in lowered.parameters} == {"float16"}
    assert re.search(rf"{sums} texel_convolution\w*\[", lowered.source)


@pytest.mark.parametrize(("target", "model"), [("opencl", "dense:16x16x16"), ("adreno", "conv2d:4x8x8x8x3")])
def test_gpu_kernels_are_tuned_on_the_same_path(target, model, open_run):
    study = TuningStudy(open_run("tuning", model=model, target=target, trials=3, strategies="random", peers=[]))
    assert study.tune().trials.status.tolist() == ["ok"] * 3
    assert study.compare().error.lt(1e-4).all()


@pytest.mark.parametrize("target", ["opencl", "adreno"])
def test_stock_tvm_is_tvms_own_pipeline_and_fusion_can_be_switched_off(target):
    model = TorchSource(nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU()).eval(), [torch.randn(1, 4, 8, 8)])
    stock = make_plan(model.network, resolved := resolve_target(target), backend=StockBackend())
    with resolved:
        theirs = (relax.backend.adreno if target == "adreno" else relax.backend.gpu_generic).pipeline
        module = tvm.transform.Sequential(theirs.legalize_passes(resolved))(model.network.with_weights_bound())
    assert stock.kernels and all(tvm_ffi.structural_equal(stock.module[name], module[name]) for name in stock.kernels)
    plans = {"stock": stock} | {name: make_plan(model.network, resolved, disable=name) for name in ("", "fusion")}
    assert len(plans["fusion"].sites) > len(plans[""].sites)
    program, *others = map(build, plans.values())
    program.example = model.example()
    assert workbench.race({"stock": program}, rounds=3).error[0] < 1e-4
    for other in others:
        assert relative_error(on_opencl(other, model.inputs), model.expected) < 1e-4


def test_planning_for_textures_leaves_the_network_as_it_was():
    def forward(self, x):
        return self.b(torch.cat([nn.functional.interpolate(self.a(x), size=(8, 8), mode="bilinear"), x], 1))

    module = Function(forward, a=nn.Conv2d(4, 8, 3), b=nn.Conv2d(12, 4, 1)).eval()
    network = TorchSource(module, [torch.randn(1, 4, 8, 8)]).network
    make_plan(network, resolve_target("adreno"))
    assert "vdevice" not in make_plan(network, resolve_target("opencl"), algorithms=DLIGHT_ROUTE).module.script()
