"""Indices out of range and whole divisors of zero: a call raises exactly where its source does."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import Function, assert_like_onnx_runtime, assert_like_torch, families, onnx_text, plan_of
from torch import nn

import workbench

# Each takes a matrix of 4 by 4, and two indices.
OPERATORS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(0, i[None]),
    "index": lambda x, i: x[:, i],
    "index after a mask": lambda x, i: x.view(2, 2, 4).index_put((torch.eye(2) > 0, i), x[0, :2]),
    "index of a selection": lambda x, i: x[x[:, 0] > 0][i],
    "select": lambda x, i: x[i[1]],
    "select_scatter": lambda x, i: x.select_scatter(x[0], 0, i[1].item()),
    "index_select": lambda x, i: x.index_select(1, i),
    "index_copy": lambda x, i: x.index_copy(1, i, x[:, :2] * 2),
    "index_add": lambda x, i: x.index_add(0, i, x[:2], alpha=3),
    "index_fill": lambda x, i: x.index_fill(0, i, 7),
    "index_put": lambda x, i: x.index_put((i,), x[:2], accumulate=True),
    "scatter": lambda x, i: x.scatter(1, i[:, None], 7),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[:, None], x, "amax"),
    "take": lambda x, i: x.take(i),
    "put": lambda x, i: x.put(i, x[0, :2], accumulate=True),
    "bags": lambda x, i: F.embedding_bag(i[None], x),
    "offsets": lambda x, i: F.embedding_bag(torch.arange(4), x, i, mode="sum"),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "nll_loss": lambda x, i: F.nll_loss(x[:2], i, ignore_index=-5),
    "max_unpool": lambda x, i: F.max_unpool1d(x[None, :1, 1:2], i[None, None, 1:], 4),
    "masked_scatter": lambda x, i: x[0].masked_scatter(torch.arange(4) < i[1], x[1, :3]),
    "repeats": lambda x, i: x[:2].repeat_interleave(i.clamp(max=9), 0),
    "floor_divide": lambda x, i: 7 // (i - 3),
    "remainder": lambda x, i: i % (i + 1),
    "truncate": lambda x, i: i.div(i - 4, rounding_mode="trunc"),
    "nothing divided": lambda x, i: i[i > 3] // (i > 3).sum(),
}
VALID = torch.tensor([0, 1])
TRIED = (0, 3, 4, 16, -1, -4, -5, -17, 2**32 + 1)
X = torch.rand(4, 4, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 1, -1, 1])[:, None]


def assert_raises_alike(program, reference, cases):
    """Returns how many of the cases raise."""
    raised = 0
    for case in cases:
        try:
            wanted = reference(*case)
        except Exception:
            raised += 1
            with pytest.raises(workbench.InputError, match=r"layer .* refuses these inputs"):
                program(*case)
        else:
            np.testing.assert_allclose(program(*case), wanted, atol=1e-6)
    return raised


@pytest.fixture(scope="module")
def all_operators():
    """One program for all, in which each has indices of its own."""
    module = Function(lambda _, x, *indices: [each(x, i) for each, i in zip(OPERATORS.values(), indices, strict=True)])
    return workbench.compile(module, [X, *[VALID] * len(OPERATORS)], cache=False, check="off")


@pytest.mark.parametrize("name", OPERATORS)
def test_a_call_raises_where_pytorch_does(all_operators, name):
    def call(x, i):
        return all_operators(x, *(i if each == name else VALID for each in OPERATORS))[list(OPERATORS).index(name)]

    tried = [each for each in TRIED if each or name != "index_copy"]  # which of two writes wins is left open
    raised = assert_raises_alike(call, OPERATORS[name], [(X, torch.tensor([0, each])) for each in tried])
    assert (raised == 0) == (name == "nothing divided")


def test_only_the_branch_that_is_taken_can_raise():
    def forward(m, x, i):
        branches = (lambda: x[i] * 2), (lambda: x[:2] * (9 // (i[1] - 16)))
        if torch.compiler.is_exporting():
            return torch.cond(i[1] < 9, *branches)
        return branches[0]() if i[1] < 9 else branches[1]()

    program = workbench.compile(module := Function(forward), [X, VALID], cache=False)
    assert assert_raises_alike(program, module, [(X, torch.tensor([0, each])) for each in TRIED]) == 4


def test_a_fault_in_a_nested_branch_ends_its_loop(tmp_path):
    path = onnx_text(
        tmp_path,
        """g (int64[4] next, int64 start) => (int64 last) <int64 zero = {0}, int64 most = {99}> {
            go = Greater(start, zero)
            last = Loop (, go, start) <body = b (int64 n, bool g, int64 at) => (bool on, int64 to) {
                far = Greater(at, most)
                to = If (far) <then_branch = t () => (int64 stop) { stop = Identity(zero) },
                               else_branch = e () => (int64 found) { [step] found = Gather(next, at) }>
                on = Greater(to, zero) }>
        }""",
    )
    later = [[np.int64([0, 100, 1, 2]), np.array(3)]]
    program = assert_like_onnx_runtime(path, np.int64([0, 0, 0, 0]), np.array(3), later=later)
    with pytest.raises(workbench.InputError, match=r"layer step .*outside its table of 4"):
        program(np.int64([0, 0, 1, 7]), np.array(3))  # with the index clamped, it would never end


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather(x, i)",
        "j = Reshape(i, column) y = ScatterND(x, j, rows)",
        "y = ReverseSequence <batch_axis = 0, time_axis = 1> (rows, i)",
        "j = Add(i, one) k = Div(i, j) f = Cast <to = 1> (k) y = Reshape(f, column)",
        "j = Add(i, one) k = Mod(i, j) f = Cast <to = 1> (k) y = Reshape(f, column)",
    ],
)
def test_a_call_raises_where_onnx_runtime_does(nodes, tmp_path):
    constants = "int64[2] column = {2, 1}, int64 one = {1}, float[2,4] rows = {1, 2, 3, 4, 5, 6, 7, 8}"
    path = onnx_text(tmp_path, f"g (float[4,4] x, int64[2] i) => (float[?,?] y) <{constants}> {{ {nodes} }}")
    program, session = workbench.compile(path, [X, np.int64([1, 2])], cache=False), onnxruntime.InferenceSession(path)
    cases = [(X.numpy(), np.int64([2, each])) for each in TRIED[1:]]
    assert assert_raises_alike(program, lambda x, i: session.run(None, {"x": x, "i": i})[0], cases)


def test_a_region_that_cannot_be_served_is_refused():
    image, box = X[None, None], torch.tensor([[0.0, 2, 2, 3, 3]])
    program = assert_like_torch(lambda x, boxes: torchvision.ops.roi_align(x, boxes, 2), image, box)
    with pytest.raises(workbench.InputError, match="set the sampling ratio"):
        program(image, box * 20)
    with pytest.raises(workbench.InputError, match="index 1 is out of range"):
        program(image, box + 1)


class Cache(nn.Module):
    """Its last index is checked only after the rows are written."""

    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("rows", torch.arange(-9, 9).view(6, 3).to(dtype))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, at, new, read):
        self.rows.index_put_((at,), new.to(self.rows.dtype), accumulate=True)
        return self.rows.float() * self.calls.add_(1) + self.rows[read]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_refused_call_leaves_the_state_as_it_was(dtype):
    module, random = Cache(dtype), torch.Generator().manual_seed(0)
    example = torch.tensor([0, 1, 2]), torch.ones(3, 3), torch.tensor([0])
    assert "update" in families(plan_of(module, *example))
    program, refused = workbench.compile(module, example, cache=False), 0
    for _ in range(40):
        at, read = torch.randint(-7, 8, (4,), generator=random).split(3)
        case = at, torch.randint(-3, 4, (3, 3), generator=random).float(), read
        if all(-6 <= each < 6 for each in (*at, *read)):
            np.testing.assert_array_equal(program(*case), module(*case))
        else:
            refused += 1
            with pytest.raises(workbench.InputError, match="out of range; it takes -6 to 5"):
                program(*case)
    assert 5 < refused < 35
