"""Generating tokens, against the model's own code with its own cache."""

import json

import numpy as np
import pytest
import torch
import transformers

import workbench
from workbench.frontend.decoding import attention, causal_model, rounded_weights
from workbench.frontend.decoding.forward_pass import Pass, PassSource
from workbench.frontend.models.quantisation_loss import loss

SIZES = {
    "vocab_size": 97,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
CONFIGS = {
    "gpt2": transformers.GPT2Config(**SIZES, n_positions=100, bos_token_id=0, eos_token_id=0),
    # Shared keys, heads that are no whole number of vectors, a window in every other layer, and capped scores.
    "gemma2": transformers.Gemma2Config(
        **SIZES | {"num_hidden_layers": 2},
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
    return workbench.decoder(saved(CONFIGS["gpt2"], tmp_path_factory.mktemp("gpt2")), "int4", threads=1)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Five experts, of which a token takes two; keys longer than the values; and a rotation in complex numbers."""
    latent = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    experts = {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 0}
    folder = saved(tiny("deepseek_v2", **latent, **experts, head_dim=8), tmp_path_factory.mktemp("mixture"))
    return workbench.decoder(folder, threads=2), causal_model.load(folder)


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
    assert (
        "copy_48" not in decoder.pass_for(1).program.manifest.kernels
    )  # no half of the queries is copied to rotate it


def dense_families(decoder, count):
    kernels = decoder.pass_for(count).program.manifest.kernels.values()
    return {each.family.removeprefix("float_") for each in kernels if each.flops}


def test_int4_holds_each_dense_layer_in_groups_and_the_common_tokens_in_8_bits(gpt2):
    exact = causal_model.next_logits(model := causal_model.load(gpt2.name), tokens := [3, 50, 7, 21, 90])
    embeddings = model.get_input_embeddings().weight.clone()
    rounded_weights.quantise(model, "int4")
    assert torch.equal(model.get_input_embeddings().weight, embeddings)  # though the head was tied to them
    rounded = causal_model.next_logits(model, tokens)
    assert loss([gpt2.logits(tokens)], [rounded]) < loss([rounded], [exact]) / 5
    assert dense_families(gpt2, 1) == dense_families(gpt2, 2) == {"int4_dense", "int8_grouped_dense"}


def test_what_all_embeddings_share_costs_the_head_no_digits(gpt2):
    def probabilities(shared):
        model = causal_model.load(gpt2.name)
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + shared)
        rounded_weights.quantise(model, "int4")
        return torch.tensor(causal_model.next_logits(model, [3, 50, 7])).softmax(0)

    torch.testing.assert_close(probabilities(3 * torch.randn(64)), probabilities(0), atol=0.01, rtol=0)


def test_a_later_turn_computes_only_its_new_tokens(mixture, monkeypatch):
    (decoder, model), fed, run = mixture, [], Pass.__call__
    monkeypatch.setattr(
        Pass, "__call__", lambda self, tokens, at: fed.append((at, len(tokens))) or run(self, tokens, at)
    )
    chat = [4, 8, 15, 16, *decoder.generate([4, 8, 15, 16], 3), 23, 42]
    assert decoder.tokens == chat[:6] and list(decoder.generate(chat, 2, reuse=True)) == greedy(model, chat, 2)
    edited = [*chat[:2], 1, 2, 3]
    np.testing.assert_allclose(decoder.logits(edited), causal_model.next_logits(model, edited), atol=1e-4)
    next(decoder.generate(edited, 1))
    assert fed == [(0, 4), (4, 1), (5, 1), (6, 3), (9, 1), (2, 3), (0, 5)]
    np.testing.assert_allclose(
        decoder.logits(chat, every=True), model(torch.tensor([chat])).logits[0].detach(), atol=1e-4
    )


def test_transformers_own_processors_sample_and_stop(mixture):
    (decoder, model), prompt, settings = mixture, [5, 17, 60], {"temperature": 0.8, "top_k": 0, "top_p": 0.9}
    torch.manual_seed(1)
    wanted = model.generate(torch.tensor([prompt]), do_sample=True, max_new_tokens=12, **settings)[0, 3:].tolist()
    processors = [transformers.TemperatureLogitsWarper(0.8), transformers.TopPLogitsWarper(0.9)]
    torch.manual_seed(1)
    found = decoder.generate(
        prompt, 12, processors=processors, sample=True, stopping=[transformers.EosTokenCriteria(wanted[8])]
    )
    assert (
        list(found) == wanted[: wanted.index(wanted[8]) + 1] != greedy(model, prompt, 12)[: wanted.index(wanted[8]) + 1]
    )


def test_a_token_reads_only_its_own_experts(mixture):
    decoder, model = mixture
    prompt = np.random.default_rng(0).integers(0, 97, 41).tolist()
    assert list(decoder.generate(prompt, 10)) == greedy(model, prompt, 10)
    kernels = decoder.pass_for(1).program.manifest.kernels.values()
    experts, weights = [each for each in kernels if each.family == "experts"], 2 * 3 * 64 * 32
    assert sum(each.flops for each in experts) == 2 * weights
    assert sum(each.bytes for each in experts) == pytest.approx(4 * weights, rel=0.1)


def test_a_decoder_is_profiled_and_raced(mixture, gpt2):
    decoder, model = mixture
    profiles = workbench.profile(decoder, [1, 2, 3], sizes=[1, 8], rounds=3)
    assert profiles[8].operators.flops.sum() > 4 * profiles[1].operators.flops.sum() > 0
    table = workbench.race({"ours": decoder, "transformers": model}, [1, 2, 3], rounds=3)
    assert table.step.tolist() == ["prompt", "prompt", "token", "token"] and table.median_ms.min() > 0
    with pytest.raises(workbench.CheckError, match="other: its logits"):
        workbench.race({"ours": decoder, "other": gpt2}, [1, 2, 3])


def test_a_second_decoder_comes_from_the_cache(gpt2, monkeypatch):
    monkeypatch.setattr(PassSource, "import_network", lambda _: pytest.fail("it was compiled again"))
    again = workbench.decoder(gpt2.name, "int4", threads=1)
    assert list(again.generate([3], 20)) == list(gpt2.generate([3], 20))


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


def tiny(kind, **settings):
    sizes = SIZES | {"intermediate_size": 32, "num_key_value_heads": 4, "head_dim": 16}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    return transformers.AutoConfig.for_model(kind, **sizes | tokens | {"max_position_embeddings": 64} | settings)


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
WINDOW = {"use_sliding_window": True, "sliding_window": 12, "layer_types": ["sliding_attention"]}
BY_LENGTH = {
    "long_rope": tiny("phi3", original_max_position_embeddings=12, rope_parameters=LONG_ROPE),
    "window_in_the_mask_and_dynamic_rope": tiny(
        "qwen2_moe", **WINDOW, mlp_only_layers=[0], rope_parameters={"rope_type": "dynamic", "factor": 2.0}
    ),
}


@pytest.mark.parametrize("name", BY_LENGTH)
def test_what_changes_with_length_is_followed(name, tmp_path):
    decoder, model = workbench.decoder(saved(BY_LENGTH[name], tmp_path), threads=1), causal_model.load(tmp_path)
    wanted = greedy(model, [5], 40)
    assert list(decoder.generate([5], 40)) == wanted
    tokens = torch.tensor([wanted])
    assert decoder.perplexity(tokens) == pytest.approx(model(tokens, labels=tokens).loss.exp().item(), rel=1e-3)


def test_the_check_reaches_the_end_of_the_context(tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "_window_and_reach", lambda _, context: (0, context))
    with pytest.raises(workbench.CheckError, match="After 64 tokens"):
        workbench.decoder(saved(tiny("mistral", sliding_window=40), tmp_path), threads=1)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.BloomConfig(vocab_size=97, hidden_size=32, n_layer=1, n_head=2), "AttentionInterface"),
        (transformers.FalconConfig(**SIZES, alibi=True), "ALiBi"),
        (tiny("bert"), "as in an encoder"),
        (tiny("llama4_text", attention_chunk_size=24, intermediate_size_mlp=32, moe_layers=[]), "at most 24.*chunked"),
    ],
)
def test_attention_that_does_more_than_ours_is_refused(config, message, tmp_path):
    with pytest.raises(workbench.InputError, match=message):
        workbench.decoder(saved(config, tmp_path), context=64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, r"missing from the checkpoint: model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"unused: model\.layers\.1"),
        ({"intermediate_size": 48}, "another shape.*down_proj"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
    ],
)
def test_a_checkpoint_that_is_not_the_whole_model_is_refused(change, message, tmp_path):
    path = saved(tiny("llama", num_hidden_layers=2), tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(workbench.InputError, match=message):
        workbench.decoder(tmp_path)
