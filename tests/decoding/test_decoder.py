"""Generating tokens, against the model's own code with its own cache."""

import numpy as np
import pytest
import torch
import transformers

import workbench
from workbench.decoding import causal_model

SIZES = {
    "vocab_size": 97,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
CONFIGS = {
    "gpt2": transformers.GPT2Config(**SIZES, n_positions=100, bos_token_id=0, eos_token_id=0),
    # Shared keys, heads that are no whole number of vectors, a window in every other layer, and bent scores.
    "gemma2": transformers.Gemma2Config(
        **SIZES,
        intermediate_size=96,
        num_key_value_heads=2,
        head_dim=24,
        sliding_window=9,
        attn_logit_softcapping=2.0,
        tie_word_embeddings=False,
    ),
}


def saved(config, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def greedy(model, tokens, count):
    for _ in range(count):
        tokens = [*tokens, int(causal_model.next_logits(model, tokens).argmax())]
    return tokens[-count:]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return workbench.decoder(saved(CONFIGS["gpt2"], tmp_path_factory.mktemp("gpt2")), "int8", threads=1)


def test_tokens_are_pytorchs_across_the_blocks_of_the_cache(tmp_path):
    decoder, model = (
        workbench.decoder(saved(CONFIGS["gemma2"], tmp_path), threads=2, context=90),
        causal_model.load(tmp_path),
    )
    for prompt in ([5], np.random.default_rng(0).integers(0, 97, 13).tolist()):
        assert list(decoder.generate(prompt, 70)) == (wanted := greedy(model, prompt, 70)) and len(set(wanted)) > 5
    tokens = torch.tensor([prompt])
    assert decoder.perplexity(tokens) == pytest.approx(model(tokens, labels=tokens).loss.exp().item(), rel=1e-3)
    assert decoder.pass_for(13).program.manifest.weight_bytes < decoder.pass_for(1).program.manifest.weight_bytes / 20


def test_int8_holds_each_dense_layer_in_groups(gpt2):
    causal_model.round_weights(model := causal_model.load(gpt2.name))
    assert list(gpt2.generate([3], 20)) == greedy(model, [3], 20)
    assert {each.family for each in gpt2.pass_for(1).program.manifest.kernels.values() if each.flops} == {
        "grouped_dense"
    }


@pytest.mark.parametrize(
    ("tokens", "count", "message"),
    [
        ([], 1, "at least one"),
        ("text", 1, "whole numbers"),
        ([97], 1, "outside the vocabulary"),
        ([1], -1, "count"),
        ([1, 2], 100, "needs 101 tokens"),
    ],
)
def test_bad_prompts_are_refused_before_any_token(gpt2, tokens, count, message):
    with pytest.raises(workbench.InputError, match=message):
        gpt2.generate(tokens, count)


def test_a_generator_whose_context_was_taken_says_so(gpt2):
    next(first := gpt2.generate([1], 5))
    next(gpt2.generate([2], 5))
    with pytest.raises(workbench.InputError, match="later call"):
        next(first)


def test_a_model_with_attention_of_its_own_is_refused(tmp_path):
    with pytest.raises(workbench.InputError, match="cannot take the workbench's attention"):
        workbench.decoder(saved(transformers.BloomConfig(vocab_size=97, hidden_size=32, n_layer=1, n_head=2), tmp_path))
