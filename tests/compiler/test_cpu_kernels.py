"""Seeded property tests: each kernel family against torch, with default and with random schedules."""

import contextlib
import ctypes
import mmap
import random
import sys

import cloudpickle
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from helpers import Function, error_of, families, plan_of, torch_outputs

from benchmarks.graphs import assert_stays_local
from workbench.common.workers.worker import Worker
from workbench.compiler.build import build
from workbench.compiler.choices import APART, DIRECT
from workbench.compiler.kernels.cpu.transforms import MAX_PRODUCTS, Transform
from workbench.compiler.kernels.function import signature
from workbench.compiler.planning import make_plan
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.runtime.checking import relative_error
from workbench.runtime.library import LIBRARY
from workbench.runtime.program import Program

SEEDS = range(5)


def pair(draw, low, high):
    return draw.randint(low, high), draw.randint(low, high)


def activation(draw):
    return draw.choice([torch.nn.Identity, torch.nn.ReLU, torch.nn.SiLU, torch.nn.Hardswish, torch.nn.GELU])()


def convolution(draw):
    groups = draw.choice([1, 1, 2, 3])
    channels, filters = groups * draw.randint(2, 13), groups * draw.randint(1, 21)
    layer = torch.nn.Conv2d(
        channels, filters, pair(draw, 1, 4), pair(draw, 1, 3), pair(draw, 0, 3), pair(draw, 1, 2), groups
    )
    return torch.nn.Sequential(layer, activation(draw)), [(draw.randint(1, 2), channels, *pair(draw, 7, 19))]


def winograd(draw):
    channels, size = draw.randint(40, 70), draw.choice([(3, 3), (3, 3), (5, 5), (1, 7), (7, 1), (3, 2)])
    padding = tuple(min(width, taps - 1) for width, taps in zip(pair(draw, 0, 2), size, strict=True))
    layer = torch.nn.Conv2d(channels, draw.randint(40, 70), size, padding=padding)
    return torch.nn.Sequential(layer, activation(draw)), [(draw.randint(1, 2), channels, *pair(draw, 16, 30))]


def depthwise(draw):
    channels = draw.randint(2, 40)
    layer = torch.nn.Conv2d(
        channels, channels, pair(draw, 1, 5), pair(draw, 1, 2), pair(draw, 0, 3), pair(draw, 1, 2), channels
    )
    return torch.nn.Sequential(layer, activation(draw)), [(draw.randint(1, 2), channels, *pair(draw, 9, 30))]


def pooling(draw, layer, **options):
    size = pair(draw, 2, 4)
    padding = tuple(draw.randint(0, side // 2) for side in size)
    pool = layer(size, pair(draw, 1, 3), padding, ceil_mode=draw.random() < 0.5, **options)
    return pool, [(draw.randint(1, 2), draw.randint(1, 30), *pair(draw, 5, 23))]


def dense(draw):
    depth, leading = draw.randint(1, 90), [draw.choice([1, 1, 2, 7, 33]) for _ in range(draw.randint(1, 2))]
    return torch.nn.Sequential(torch.nn.Linear(depth, draw.randint(1, 90)), activation(draw)), [(*leading, depth)]


def batch_matmul(draw):
    batch, (rows, columns), depth = draw.randint(2, 5), pair(draw, 2, 40), draw.randint(2, 40)
    shapes = [(draw.choice([1, batch]), rows, depth), (batch, columns, depth)]
    return Function(lambda _, a, b: a @ b.transpose(1, 2)), shapes


def reduction(draw):
    shape, axis = (draw.randint(2, 5), *pair(draw, 2, 45)), draw.randint(0, 2)
    function = draw.choice(
        [
            lambda x: x.softmax(axis),
            lambda x: F.layer_norm(x, shape[axis:]),
            lambda x: x.mean((0, 2)),
            lambda x: x.amax(axis),
            lambda x: x.permute(2, 0, 1).sum(axis, keepdim=True),
        ]
    )
    return Function(lambda _, x: function(x)), [shape]


def elementwise(draw):
    shape = tuple(draw.randint(1, 19) for _ in range(3))
    other, order = tuple(draw.choice([1, size]) for size in shape), draw.sample(range(3), 3)
    return Function(lambda _, a, b: (torch.tanh(a) * b + torch.erf(b)).permute(order)[::2].exp()), [shape, other]


def deep_product(draw):
    """Its space also cuts the depth into blocks."""
    if draw.random() < 0.5:
        depth = draw.choice([512, 600, 1026])
        return torch.nn.Linear(depth, draw.randint(1, 90)), [(draw.randint(20, 150), depth)]
    return torch.nn.Conv2d(96, draw.randint(1, 70), 3, 2), [(draw.randint(1, 2), 96, *pair(draw, 9, 19))]


def strassen(draw):
    depth, columns = draw.choice([256, 320, 1664]), 32 * draw.randint(8, 14)
    if draw.random() < 0.5:
        layer, shape = torch.nn.Linear(depth, columns), (draw.randint(1, 3), draw.randint(49, 131), depth)
    else:
        layer, shape = torch.nn.Conv2d(depth, columns, 1, pair(draw, 1, 2), pair(draw, 0, 1)), (1, depth, 15, 17)
    return torch.nn.Sequential(layer, activation(draw)), [shape]


def chain(draw):
    narrow, wide, size = draw.randint(3, 20), draw.randint(50, 75), pair(draw, 1, 5)
    window = pair(draw, 1, 2), tuple(draw.randint(0, side // 2) for side in size)
    middle = draw.choice(
        [torch.nn.MaxPool2d(size, *window, ceil_mode=True), torch.nn.AvgPool2d(size, *window), None, None]
    )
    layers = [
        torch.nn.Conv2d(narrow, wide, *draw.choice([(1, 1, 0), (3, 2, 1)] if narrow < 8 else [(1, 1, 0)])),
        activation(draw),
        middle or torch.nn.Conv2d(wide, wide, size, *window, pair(draw, 1, 2), wide),
        activation(draw),
        torch.nn.Conv2d(wide, draw.randint(1, 40), 1),
    ]
    return torch.nn.Sequential(*layers[: draw.choice([4, 5, 5])]), [(draw.randint(1, 3), narrow, *pair(draw, 43, 50))]


def attention(draw):
    (queries, keys), (depth, width), batch = pair(draw, 16, 70), pair(draw, 2, 40), pair(draw, 2, 3)
    causal = draw.random() < 0.5

    def attend(_, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, None if causal else mask, is_causal=causal)

    return Function(attend), [(*batch, queries, depth), (*batch, keys, depth), (*batch, keys, width), (queries, keys)]


def normalisation(draw):
    shape = (draw.randint(1, 5), draw.randint(4, 23), draw.randint(16, 200))
    function = draw.choice(
        [
            lambda x: x.softmax(-1),
            lambda x: F.layer_norm(x, shape[2:]).relu(),
            lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(),
            lambda x: (x - x.amax(-1, keepdim=True)).exp().sum(-1),
        ]
    )
    return Function(lambda _, x: function(x)), [shape]


def varied_plan(module, inputs, family, draw, threads):
    """With any of the algorithms that make this family."""
    joining = ["row_blocks"] * (family == "reduction")
    plan = plan_of(module, *inputs, threads=threads, disable=joining)
    others = {
        key: [name for name in each.algorithms if name not in (DIRECT, APART)] for key, each in plan.choices.items()
    }
    chosen = {
        key: draw.choice(names)
        for key, names in others.items()
        if family in ("winograd", "strassen", "chain", "attention")
    }
    return make_plan(plan.options.network, plan.target, disable=joining, algorithms=chosen) if chosen else plan


CASES = {
    "strassen": strassen,
    "chain": chain,
    "attention": attention,
    "normalisation": normalisation,
    "conv": convolution,
    "winograd": winograd,
    "depthwise": depthwise,
    "max_pool": lambda draw: pooling(draw, torch.nn.MaxPool2d),
    "sum_pool": lambda draw: pooling(draw, torch.nn.AvgPool2d, count_include_pad=draw.random() < 0.5),
    "dense": dense,
    "batch_matmul": batch_matmul,
    "reduction": reduction,
    "elementwise": elementwise,
}


class FencedRunner:
    """Runs kernels on buffers that end at, or start after, a page that cannot be touched."""

    def run(self, path, signatures):
        library = tvm.runtime.load_module(str(path))
        for name, operands in signatures.items():
            for at_end in (False, True):
                library.get_function(name, query_imports=True)(*(self.fenced(*each, at_end) for each in operands))
        return len(signatures)

    def fenced(self, shape, dtype, at_end):
        dtype = np.dtype(dtype)
        size, fence = -(-int(np.prod(shape)) * dtype.itemsize // 64) * 64, 64 * mmap.PAGESIZE
        inside = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, inside + 2 * fence), np.uint8)
        for start in (0, fence + inside):
            assert (
                ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(fence), 0) == 0
            )
        start = fence + (inside - size) * at_end
        array = np.frombuffer(memory, dtype, int(np.prod(shape)), start).reshape(shape)
        array[...] = np.nan if dtype.kind == "f" else 0  # so that every range guard takes its direct sum
        return tvm.runtime.from_dlpack(array)


@pytest.fixture(scope="module")
def fenced():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with contextlib.closing(Worker(FencedRunner, threads=2)) as worker:
        yield worker


def built_within_bounds(plan, schedules, worker, folder):
    """Builds the program once, and runs each of its kernels between fences. A stray access kills only the worker."""
    build(plan, schedules).export(folder)
    signatures = {name: signature(kernel.workload().params) for name, kernel in plan.kernels.items()}
    assert worker.call(FencedRunner.run, folder / LIBRARY, signatures, timeout=60) == len(plan.kernels)
    return Program.load(folder)


def random_schedule(task, draw):
    space = DecisionSpace(task.design_spaces)
    return space.schedule(tuple(draw.randrange(len(knob.options)) for knob in space.knobs), task.context(None, 1))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", CASES)
def test_family_matches_torch_stays_in_bounds_and_spreads_no_value(family, seed, fenced, tmp_path):
    draw = random.Random(f"{family}{seed}")
    torch.manual_seed(seed)
    module, shapes = CASES[family](draw)
    inputs = [torch.randn(shape) for shape in shapes]
    plan = varied_plan(module, inputs, family, draw, 1 + seed % 2)
    assert family in families(plan)
    tasks = extract_tasks(plan)
    schedules = {name: random_schedule(task, draw) for name, task in tasks.items()}
    arrays = [each.numpy() for each in inputs]
    for name, chosen in {"default": {}, "random": schedules}.items():
        program = built_within_bounds(plan, chosen, fenced, tmp_path / name)
        assert relative_error(program.run(*arrays), torch_outputs(module, arrays)) < 1e-4
        assert_stays_local(module, program.run, inputs, draw)


@pytest.mark.parametrize("seed", range(4))
def test_a_depth_in_blocks_matches_torch_and_stays_in_bounds(seed, fenced, tmp_path):
    module, (shape,) = deep_product(draw := random.Random(seed))
    plan = plan_of(module, x := torch.randn(shape), threads=1 + seed % 2)
    name, task = next(each for each in extract_tasks(plan).items() if each[1].kernel.flops)
    sch = next(each for each in (random_schedule(task, draw) for _ in range(50)) if "sums_rf" in each.mod.script())
    program = built_within_bounds(plan, {name: sch}, fenced, tmp_path)
    assert relative_error(program.run(x.numpy()), torch_outputs(module, [x.numpy()])) < 1e-4


def test_rows_that_read_other_rows_are_not_joined():
    def forward(_, x):
        centred = x - x.mean(-1, keepdim=True)
        return (centred.T * x.sum(-1)).softmax(-1) + x.amax(-1)

    module, x = Function(forward), torch.randn(32, 32)
    assert error_of(plan_of(module, x), module, x) < 1e-4


@pytest.mark.parametrize("taps", range(1, MAX_PRODUCTS))
def test_every_winograd_transform_is_a_convolution(taps):
    numbers = np.random.default_rng(taps)
    for outputs in range(1, MAX_PRODUCTS - taps + 2):
        transform = Transform(outputs, taps)
        data, weights = numbers.standard_normal(transform.size), numbers.standard_normal(taps)
        matrices = transform.matrices
        result = matrices.output @ ((matrices.weight @ weights) * (matrices.input @ data))
        np.testing.assert_allclose(result, np.correlate(data, weights), atol=1e-10)


@pytest.mark.parametrize(
    ("function", "absolute"), [(torch.exp, 1e-37), (torch.sigmoid, 1e-37), (torch.tanh, 0), (torch.erf, 0)]
)
def test_vector_maths_over_the_whole_range(function, absolute):
    special = torch.tensor([0.0, 1e-20, -1e-6, 88.5, 88.7, 1e4, -1e4, torch.inf, -torch.inf, torch.nan])
    values = torch.cat([torch.linspace(-88, 88, 5001), torch.linspace(-2, 2, 5001), special])
    actual = build(plan_of(Function(lambda _, x: function(x)), values))(values)
    np.testing.assert_allclose(actual, function(values.double()).float(), rtol=3e-6, atol=absolute)


def test_the_error_function_is_close_and_has_exact_tails():
    values = torch.cat([torch.linspace(-6, 6, 100_001), torch.tensor([2.0**70, -3e38])])
    actual, wanted = build(plan_of(Function(lambda _, x: x.erf()), values))(values), values.double().erf().numpy()
    assert np.abs(actual - wanted).max() < 5e-7 and (np.abs(actual)[values.abs() > 3.9] == 1).all()
