"""`torch.compile(model, backend="workbench")`."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from workbench.frontend.torch_backend import programs


@pytest.fixture
def compiled(monkeypatch):
    """The programs that the back end has made."""
    made, compile = [], programs.compile
    monkeypatch.setattr(
        programs, "compile", lambda *args, **options: made.append(compile(*args, **options)) or made[-1]
    )
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield made


def ours(model, **options):
    return torch.compile(model, backend="workbench", options={"threads": 1}, **options)


def test_pytorch_finds_it_without_an_import():
    script = "import torch; print(torch.compile(lambda x: x + 1, backend='workbench')(torch.ones(1)).item())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2.0\n"


def test_one_program_takes_every_size_and_number(compiled):
    dense = nn.Linear(8, 4)

    def model(x, mask, start):
        return dense(x) * mask[:, None] + start

    fast = ours(model, dynamic=True)
    for rows, start in ((3, 5), (7, 2), (40, 3), (2, 90)):
        inputs = torch.randn(rows, 8), torch.rand(rows), start
        assert_close(fast(*inputs), model(*inputs))
    assert [(each.threads, len(each.manifest.inputs)) for each in compiled] == [(1, 3)]


@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_weight_that_changes_is_never_stale(is_foreign, compiled):
    dense, x = nn.Linear(64, 64), torch.randn(2, 64)
    if is_foreign:  # as a mapped file's is
        dense.weight = nn.Parameter(torch.from_numpy(np.array(dense.weight)))
    fast = ours(dense)
    changes = [
        lambda: None,
        dense.weight.data_ptr,  # this only reads
        lambda: dense.weight.data[5, 7].add_(1),
        lambda: dense.weight.mul_(2),
        lambda: dense.weight.data.neg_(),
        lambda: setattr(dense.bias, "data", torch.ones(64)),
    ]
    counts = []
    for change in changes:
        change()
        assert_close(fast(x), dense(x))
        counts.append(len(compiled))
    assert counts == [1, 1, 2, 3, 3, 4]  # at its second change it becomes an input


def test_models_that_share_a_graph_keep_their_own_weights(compiled):
    first, second, shared, x = nn.Linear(8, 4), nn.Linear(8, 4), nn.Linear(8, 4).share_memory(), torch.randn(2, 8)
    second.weight = nn.Parameter(torch.from_numpy(np.array(second.weight)))
    fast = ours(lambda layer, x: layer(x))
    for layer in (first, second, first, second, shared, first):
        assert_close(fast(layer, x), layer(x))
    assert [len(each.manifest.inputs) for each in compiled] == [1, 1, 3]


def test_views_writes_and_strides_are_as_in_pytorch(compiled):
    def model(x, y):
        x.add_(y)
        z = y.sin()
        return x[1:], z, z[:, 2]

    x, y = torch.zeros(3, 4), torch.randn(4, 6).T[::2]
    view, z, column = ours(model)(x, y)
    assert_close((x, z, column), (y, y.sin(), y.sin()[:, 2]))
    view.zero_()
    column.zero_()
    assert (x[1:].any(), z[:, 2].any(), z.stride(), len(compiled)) == (False, False, y.sin().stride(), 1)


def test_a_float_setting_and_bfloat16(compiled):
    norm, x = nn.LayerNorm(8).bfloat16(), torch.randn(3, 8).bfloat16()
    fast = ours(lambda x, scale: norm(x) * scale, dynamic=True)
    for scale in (0.5, 0.25, 3.0):
        assert_close(fast(x, scale), norm(x) * scale)
    assert len(compiled) <= 2


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_fused_encoder_layer(norm_first, compiled):
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True, norm_first=norm_first).eval()
    inputs = torch.randn(2, 5, 16), None, torch.arange(5) >= torch.tensor([[3], [5]]) if norm_first else None
    assert_close(ours(layer)(*inputs), layer(*inputs))
    assert len(compiled) == 1


def test_a_models_own_generate(compiled):
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, initializer_factor=3.0
    )
    config.decoder_start_token_id = 0
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.tensor([[4, 9, 7, 3]])
    settings = {"min_new_tokens": 7, "max_new_tokens": 7, "return_dict_in_generate": True, "output_logits": True}
    wanted = model.generate(ids, **settings)
    model.compile(backend="workbench", options={"threads": 1})
    found = model.generate(ids, **settings)
    assert_close((found.sequences, found.logits), (wanted.sequences, wanted.logits), rtol=1e-3, atol=1e-3)
    assert len(compiled) == 3  # for no past, for one token of it, and for any more


def test_what_it_cannot_do_fails_with_the_reason(compiled):
    x = torch.randn(4, 4)
    with torch.enable_grad(), pytest.raises(Exception, match="needs gradients"):
        ours(nn.Linear(4, 4))(x)
    with pytest.raises(Exception, match="draws random numbers"):
        ours(lambda x: x + torch.rand_like(x))(x)
    with pytest.raises(Exception, match="no option 'thread'; its options are target, threads"):
        torch.compile(lambda x: x * 2, backend="workbench", options={"thread": 1})(x)
    assert not compiled
