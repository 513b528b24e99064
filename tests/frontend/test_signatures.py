"""A program is called as its model is, and returns what its model returns."""

import collections
import dataclasses
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from helpers import Function, onnx_text
from torch import nn

import workbench
from workbench.runtime.structure import Fields, flatten, leaves_in, paths, rebuild

Pair = collections.namedtuple("Pair", "low high")
BERT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@dataclasses.dataclass(frozen=True)
class Box:
    content: object
    label: str = "box"


class Blend(nn.Module):
    def forward(self, first, scale=2.0, second=None, *, mode="sub", count=1):
        assert type(count) is int
        return first * scale * count - second if mode == "sub" else first


def encoded(tokens=6, seed=0):
    """In a tokenizer's order, which is not the model's."""
    ids = torch.randint(1, 50, (2, tokens), generator=torch.Generator().manual_seed(seed))
    return {
        "input_ids": ids,
        "token_type_ids": ids % 2,
        "attention_mask": (torch.arange(tokens) < 4).long().repeat(2, 1),
    }


@pytest.fixture(scope="module")
def bert():
    torch.manual_seed(0)
    return transformers.BertModel(transformers.BertConfig(**BERT, initializer_range=0.3)).eval().requires_grad_(False)


def test_a_tokenizers_output_goes_in_and_the_models_class_comes_out(bert, tmp_path):
    shapes = {name: {1: torch.export.Dim("tokens", max=20)} for name in reversed(encoded())}
    program = workbench.compile(bert, transformers.BatchEncoding(encoded()), dynamic_shapes=shapes, threads=1)
    later, wanted = encoded(9, seed=1), bert(**encoded(9, seed=1))
    for each in (program, workbench.load(program.export(tmp_path / "export"))):
        found = each(later["input_ids"], attention_mask=later["attention_mask"], token_type_ids=later["token_type_ids"])
        assert (type(found), found.attentions, len(each.run(**later))) == (type(wanted), None, 2)
        np.testing.assert_allclose(found["pooler_output"], wanted.pooler_output, atol=1e-5)
    with pytest.raises(workbench.InputError, match="name them here too"):
        program(*later.values())
    with pytest.raises(workbench.InputError, match="axis 1 of input 'input_ids' must be 1 to 20, got 21"):
        program(**encoded(21))


def test_a_pt2_file_opens_where_its_output_class_is_not_imported(bert, tmp_path):
    torch.export.save(torch.export.export(bert, (), encoded() | {"position_ids": None}), tmp_path / "m.pt2")
    script = """if True:
        import sys, workbench
        program = workbench.compile("m.pt2", threads=1)
        out = program(**dict(zip(program.signature.names, program.example.inputs)), position_ids=None)
        assert "transformers" not in sys.modules and out[1] is out["pooler_output"]
        print(out.pooler_output.tolist())"""
    found = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    np.testing.assert_allclose(found, bert(**encoded()).pooler_output, atol=1e-5)


def test_arguments_bind_as_in_python_and_a_wrong_one_lists_the_right_ones():
    a, b = np.float32([1, 2]), np.float32([10, 30])
    program = workbench.compile(Blend(), {"second": b, "first": a, "count": 3})
    for found in (program(b, second=a, count=3), program(b, 2.0, a, count=3, mode="sub")):
        assert found.tolist() == [59, 178]
    for args, kwargs, message in [
        ((a,), {"secnd": b, "count": 3}, "there is no input 'secnd'; its inputs are second, first, count"),
        ((a,), {"count": 3}, "the input 'second' is missing"),
        ((a,), {"first": a}, "'first' is given twice"),
        ((a, 3.0, b), {"count": 3}, "the example had no input 'scale'"),
        ((a,), {"second": b}, "count is fixed at its example's value, 3; got 1"),
        ((a,), {"second": None, "count": 3}, "second must be a tensor"),
        ((a,), {"second": b[:1], "count": 3}, r"input 'second' must be float32 of shape \[2\]"),
    ]:
        with pytest.raises(workbench.InputError, match=message):
            program(*args, **kwargs)
    with pytest.raises(workbench.InputError, match="unexpected keyword argument 'third'; its inputs are first, scale"):
        workbench.compile(Blend(), {"first": a, "third": b})


def test_a_number_that_the_model_tells_from_a_tensor_stays_a_number():
    program = workbench.compile(
        Function(lambda _, x, flag, scale: x * scale if flag is True else -x), (torch.ones(2), True, 2.0)
    )
    assert program(np.float32([1, 3]), True, 4.0).tolist() == [4, 12]
    with pytest.raises(workbench.InputError, match="fixed at its example's value, True"):
        program(np.float32([1, 3]), False, 4.0)


def test_nested_absent_empty_and_strided_arguments_and_nested_results():
    def model(_, maps, nothing, more):
        joined = torch.cat([*maps, more["pair"].high], 1)
        return {"box": Box((joined + more["pair"].low,)), 3: [None, joined.shape[1], joined.topk(1)]}

    def inputs(seed):
        x = np.random.default_rng(seed).random((2, 4), "float32")
        return [x[:, ::-1], x[:, :0]], None, {"pair": Pair(x[:, :1], x.T[:2])}

    program = workbench.compile(Function(model), inputs(0))
    (reversed_x, _), _, more = later = inputs(1)
    found, joined = program(*later), np.concatenate([reversed_x, more["pair"].high], 1)
    np.testing.assert_equal(found["box"].content, (joined + more["pair"].low,))
    assert (found["box"].label, found[3][:2], found[3][2].indices.tolist()) == (
        "box",
        [None, 6],
        joined.argmax(1)[:, None].tolist(),
    )
    with pytest.raises(
        workbench.InputError, match=r"inputs\[0\] must have 2 item\(s\), as in the example; got a list with 1"
    ):
        program(later[0][:1], *later[1:])


def test_a_model_that_keeps_state_in_an_argument_is_refused():
    def remembering(_, x, memory):
        memory["last"] = total = memory["last"] + x
        return total

    with pytest.raises(workbench.InputError, match=r"changes what its argument 'inputs\[1\]' holds"):
        workbench.compile(Function(remembering), (torch.ones(2), {"last": torch.ones(2)}))


@pytest.mark.parametrize("form", ["module", "export"])
def test_a_model_in_bfloat16_is_computed_in_float32_and_left_as_it_was(form):
    module = Function(lambda self, x: self.dense(x.float().sin().to(x.dtype)), dense=nn.Linear(8, 4)).bfloat16()
    x, later = torch.randn(2, 3, 8).bfloat16()
    program = workbench.compile(module if form == "module" else torch.export.export(module, (x,)), x)
    assert module.dense.weight.dtype == torch.bfloat16
    np.testing.assert_allclose(program(later), module.float()(later.float()).detach(), atol=1e-5)


def test_an_onnx_files_inputs_and_outputs_go_by_name_in_calls_races_and_profiles(tmp_path):
    path = onnx_text(
        tmp_path, "g (float[64] a, float[64] b) => (float[64] less, float[64] more) {less = Sub(a, b) more = Add(a, b)}"
    )
    a, b = np.random.default_rng(0).random((2, 64), "float32")
    program = workbench.compile(path, {"b": b, "a": a}, threads=1)
    less, more = found = program(b=a, a=b)
    np.testing.assert_equal((less, more, found["less"]), (b - a, a + b, b - a))

    class Turned(nn.Module):
        def forward(self, b, a):
            return a - b, a + b

    variants = {"file": program, "module": workbench.compile(Turned(), (b, a), threads=1), "eager": Turned()}
    for inputs in (None, {"b": b, "a": a}):
        assert workbench.race(variants, inputs, rounds=3).status.tolist() == ["ok"] * 3
    with pytest.raises(workbench.InputError, match="inputs: there is no input 'c'; its inputs are a, b"):
        workbench.profile(program, {"a": a, "c": b})


def test_calibration_goes_by_name_and_int8_keeps_the_structure(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.small, self.large = nn.Linear(16, 8), nn.Linear(16, 8)

        def forward(self, small, large):
            return {"small": self.small(small), "large": [self.large(large)]}

    torch.manual_seed(0)
    module, small, large = Scaled(), torch.randn(8, 4, 16), 1000 * torch.randn(8, 4, 16)
    np.savez(tmp_path / "typical.npz", large=large, small=small)
    for calibration in (
        tmp_path / "typical.npz",
        [{"large": b, "small": a} for a, b in zip(small, large, strict=True)],
    ):
        program = workbench.compile(module, (small[0], large[0]), dtype="int8", calibration=calibration)
        np.testing.assert_allclose(program(small[1], large[1])["small"], module.small(small[1]).detach(), atol=0.06)


def test_large_outputs_are_the_callers_own():
    table = torch.randn(200, 200)
    program = workbench.compile(Function(lambda _, x: (y := x + 1, y.view(-1), x, table, x * 2)), table + 1, threads=1)
    x = np.array(table)
    first = program(x)
    for each in (*first[1:], *program(x + 5)):
        each[...] = 0
    np.testing.assert_equal((first[0], x, program(x)[3]), (table.numpy() + 1, table.numpy(), table.numpy()))


@pytest.mark.parametrize("seed", range(20))
def test_a_structure_survives_json(seed):
    draw = random.Random(seed)

    def value(depth):
        if not depth or draw.random() < 0.2:
            return draw.choice([np.float32(draw.random()), None, "text", 3, 0.5, torch.float16])
        a, b = value(depth - 1), value(depth - 1)
        return draw.choice([[a, b], (a,), (), {"a": a, 7: b}, Pair(a, b), Box(a), collections.OrderedDict(b=b, a=a)])

    leaves, tree = flatten(original := value(4))
    tree = json.loads(json.dumps(tree))
    assert repr(rebuild(tree, iter(leaves), keeps_numbers=True)) == repr(original)
    assert leaves_in(original, tree, "x") == leaves and len(set(paths(tree, "x"))) == len(leaves)


def test_a_class_that_is_not_imported_stays_so():
    found = rebuild({"kind": "object", "type": "this:Zen", "keys": ["a"], "items": ["tensor"]}, iter([1]))
    assert (type(found), found.a, found[0], "this" in sys.modules) == (Fields, 1, 1, False)
