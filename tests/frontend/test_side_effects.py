"""What a model changes as it runs is carried by its program, or refused by name. Compiling changes nothing."""

import collections
import copy
import dataclasses
import itertools
import types

import numpy as np
import pytest
import torch
from helpers import Function
from torch import nn

import workbench
from workbench.frontend.models.sources import TorchSource

X = torch.arange(8.0).view(2, 4)
CALLS = 0


def with_buffers(function, **buffers):
    module = Function(function)
    for name, buffer in buffers.items():
        module.register_buffer(name, buffer)
    return module


@dataclasses.dataclass(slots=True)
class Slots:
    total: float = 0.0


def in_a_list(m, x):
    m.kept[0] = m.kept[0] + x
    return m.kept[0]


def in_a_dict(m, x):
    return x + m.kept["inner"]["sum"].add_(x)


def late_count(m, x):
    m.kept += 1
    return x if m.kept < 1000 else -x


def long_history(m, x):
    m.kept.append(x)
    return x if len(m.kept) < 50 else m.kept[0]


def in_an_object(m, x):
    m.kept.total += 1e-9
    return x + m.kept.total


def in_an_array(m, x):
    m.kept += 1
    return x * float(m.kept[0] > 9)


def first_input(m, x):
    if not hasattr(m, "kept"):
        m.kept = x.mean()
    return x - m.kept


def last_input(m, x):
    before, m.kept = m.kept, x.long() * 0 + x.gt(99)
    return x + before


def in_a_global(m, x):
    global CALLS
    CALLS += 1
    return x * (CALLS < 99)


def in_a_closure():
    kept = 0

    def forward(m, x):
        nonlocal kept
        kept += 1
        return x * (kept < 99)

    return Function(forward)


def first_update(m, x):
    before = m.mean.clone()
    m.mean.lerp_(x, 0.1 if hasattr(m, "kept") else 1.0)
    m.kept = True
    return before


def growing_buffer(m, x):
    m.kept = torch.cat([m.kept, x])
    return m.kept.sum(0)


def behind_autograd(m, x):
    m.kept.data = m.kept.data + x
    return m.kept * 1


HIDDEN = {
    "list": lambda: Function(in_a_list, kept=[torch.zeros(4)]),
    "dict": lambda: Function(in_a_dict, kept={"inner": {"sum": torch.zeros(2, 4)}}),
    "late count": lambda: Function(late_count, kept=0),
    "deque": lambda: Function(long_history, kept=collections.deque()),
    "namespace": lambda: Function(in_an_object, kept=types.SimpleNamespace(total=0.0)),
    "slots": lambda: Function(in_an_object, kept=Slots()),
    "array": lambda: Function(in_an_array, kept=np.zeros(1)),
    "iterator": lambda: Function(lambda m, x: x * (next(m.kept) < 99), kept=itertools.count()),
    "first input": lambda: Function(first_input),
    "last input": lambda: Function(last_input, kept=torch.zeros(2, 4).long()),
    "global": lambda: Function(in_a_global),
    "closure": in_a_closure,
    "first update": lambda: with_buffers(first_update, mean=torch.zeros(2, 4)),
    "growing buffer": lambda: with_buffers(growing_buffer, kept=torch.zeros(1, 4)),
    "data of a buffer": lambda: with_buffers(behind_autograd, kept=torch.zeros(2, 4)),
    "parameter": lambda: Function(lambda m, x: x + m.kept.data.add_(1), kept=nn.Parameter(torch.zeros(4))),
    "alias": lambda: with_buffers(
        lambda m, x: x + m.row + m.kept.add_(1), kept=(table := torch.zeros(2, 4)), row=table[0]
    ),
    "tied": lambda: with_buffers(lambda m, x: m.kept.add_(x) + m.twin, kept=(table := torch.zeros(2, 4)), twin=table),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_hidden_state_is_refused_by_name_and_left_as_it_was(name):
    before = repr(getattr(module := HIDDEN[name](), "kept", None))
    with pytest.raises(workbench.InputError, match=r"(?i)(state in|updates).* '?(kept|CALLS)"):
        TorchSource(module, [X.numpy()]).run([X.numpy()])
    assert name == "iterator" or repr(getattr(module, "kept", None)) == before
    assert CALLS == 0


def test_what_does_not_change_the_result_is_no_state():
    def forward(m, x):
        if x.shape not in m.tables:
            m.tables[x.shape] = torch.arange(x.shape[1]).sin()
        if m.scale is None:
            m.scale = torch.arange(4.0)
            m.register_buffer("shift", torch.ones(4))
        m.calls += 1
        m.log.append(f"{m.calls:3d}")
        m.mean = 0.9 * m.mean + 0.1 * x.mean()
        m.found["dense"] = m.dense(x)
        m.last, m.found = m.found["dense"], {}
        m.front.add_(x)
        return m.last * m.scale + m.shift + m.tables[x.shape] + m.front + m.back

    module = with_buffers(forward, **dict(zip(("front", "back"), torch.ones(2, 2, 4), strict=True)))
    vars(module).update(found={}, tables={}, calls=0, log=[], mean=torch.zeros(()))
    module.dense = nn.Linear(4, 4)
    module.register_buffer("scale", None)
    program = workbench.compile(module, X, cache=False)
    assert (module.tables, module.calls, module.log, hasattr(module, "last")) == ({}, 0, [], False)
    assert list(module._buffers) == ["front", "back", "scale"] and module.scale is None
    for scale in (1, 2, 3):
        np.testing.assert_allclose(program(X * scale), module(X * scale).detach(), rtol=1e-5)


def test_buffers_that_start_as_one_tensor_and_are_replaced_part_ways():
    def forward(m, x):
        m.first, m.second = m.first + x, m.second - 2 * x
        return m.first * m.second

    module = with_buffers(forward, first=(zeros := torch.zeros(2, 4)), second=zeros)
    program = workbench.compile(module, X, cache=False)
    for _ in range(3):
        np.testing.assert_array_equal(program(X), module(X))


def test_a_run_in_float64_leaves_the_module_in_float32():
    source = TorchSource(module := nn.Linear(4, 4), inputs := [X.numpy()])
    np.testing.assert_allclose(source.second_opinion(inputs), source.run(inputs), atol=1e-5)
    assert module.weight.dtype == torch.float32


def test_a_write_into_an_input_reaches_the_caller(tmp_path):
    def forward(m, x, cache, at):
        cache[at] = x.mul_(2)[0]
        return cache.sum(0) + m.total.add_(1)

    module, example = with_buffers(forward, total=torch.zeros(4)), (X.clone(), torch.zeros(3, 4), torch.tensor([0]))
    program = workbench.load(workbench.compile(module, example, cache=False).export(tmp_path))
    program.run_afresh(*example)
    assert torch.equal(example[0], X) and not example[1].any()
    ours, theirs = [np.asfortranarray(X), torch.zeros(3, 4)], copy.deepcopy(example[:2])
    for row in (2, 1):
        np.testing.assert_array_equal(program(*ours, np.int64([row])), module(*theirs, torch.tensor([row])))
    for inputs, message in {
        (0, 1, 3): "index 3 is out of range",
        (2, 1, 0): "input 0, which shares memory with input 1",
        (3, 1, 0): "input 0; pass a writable",
    }.items():
        choices = [*ours, ours[1][1:], np.broadcast_to(X[0], (2, 4))]
        with pytest.raises(workbench.InputError, match=message):
            program(choices[inputs[0]], choices[inputs[1]], np.int64([inputs[2]]))
    for found, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(found, wanted)
