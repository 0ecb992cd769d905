"""`verify` on transformers' architectures, with no description. Each finding is confirmed without it."""

import pytest
import torch
import transformers
from peers.architectures import (
    ARCHITECTURES,
    BART,
    DECODERS,
    ENCODER_DECODERS,
    MIXTURES_OF_EXPERTS,
    STATE_SPACE_MODELS,
    TOKENS,
    build,
)

from neuraltypes import example_inputs, export, verify
from neuraltypes.signatures import signature_of

CAUSAL = [*DECODERS, *MIXTURES_OF_EXPERTS, *STATE_SPACE_MODELS, *ENCODER_DECODERS, "whisper"]
CAUSAL += ["llava", "llava_next", "paligemma", "gemma3", "qwen2_vl"]
FINDINGS = {
    "mamba": {"cache_consistency": "backbone.layers.0.mixer"},
    "falcon_mamba": {"cache_consistency": "backbone.layers.0.mixer"},
    "convbert": {"padding_invariance": "encoder.layer.0.attention.self.key_conv_attn_layer.depthwise"},
    "wav2vec2": {"padding_invariance": "wav2vec2.feature_extractor.conv_layers.0.layer_norm"},
    "siglip": {"padding_invariance": "text_model"},
    "llava": {"dead_parameters": "model"},
    "llava_next": {"dead_parameters": "model"},
}


def findings(report):
    return {name: result.witness and result.witness.module for name, result in report.problems.items()}


def passed(report):
    return {name for name, result in report.results.items() if result.status == "passed"}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_needs_no_description_and_raises_no_false_alarm(kind):
    model = ARCHITECTURES[kind]()
    report = verify(model, causal=kind in CAUSAL)
    assert findings(report) == FINDINGS.get(kind, {})

    takes = signature_of(model.forward).parameters
    expected = {"batch_independence", "dead_parameters", "finite", "determinism", "registered_parameters"}
    if "attention_mask" in takes and "attention_mask" in report.notes[0]:
        expected.add("padding_invariance")
    else:  # Only a model that takes images or spectrograms of one size has no mask.
        assert "input_ids" not in takes
    if kind in CAUSAL:
        expected |= {"causality", "cache_consistency"}
    assert passed(report) - {"types"} == expected - FINDINGS.get(kind, {}).keys()


@pytest.mark.parametrize(
    ("kind", "source", "output", "leaks"),
    [
        ("convbert", "input_ids", "last_hidden_state", True),
        ("distilbert", "input_ids", "last_hidden_state", False),
        ("wav2vec2", "input_values", "logits", True),
        ("hubert", "input_values", "logits", False),
        ("siglip", "input_ids", "text_embeds", True),
        ("clip", "input_ids", "text_embeds", False),
    ],
)
def test_a_padded_sample_differs_from_the_same_sample_alone_only_where_verify_says(
    kind, source, output, leaks
):
    model = ARCHITECTURES[kind]().double()
    padded = {name: tensor[-1:] for name, tensor in example_inputs(model).items()}
    length = padded["attention_mask"].sum()
    alone = padded | {name: padded[name][:, :length] for name in (source, "attention_mask")}
    expected = model(**alone)[output]
    change = (model(**padded)[output][:, : expected.shape[1]] - expected).abs().max()
    assert change > 1e-7 if leaks else change < 1e-12


@pytest.mark.parametrize(("kind", "forgets"), [("mamba", True), ("falcon_mamba", True), ("mamba2", False)])
def test_a_second_chunk_differs_from_the_full_pass_only_where_verify_says(kind, forgets):
    model, ids = ARCHITECTURES[kind](), text("none")["input_ids"]
    cache = model(ids[:, :5], use_cache=True).cache
    change = (model(ids[:, 5:], cache=cache, use_cache=True).logits - model(ids).logits[:, 5:]).abs().max()
    assert change > 1e-4 if forgets else change < 1e-5


def test_qwen2_vl_generates_the_logits_of_its_full_pass():
    model = ARCHITECTURES["qwen2_vl"]()
    inputs = example_inputs(model, {"B": 1})
    made = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    ids = made.sequences[:, :-1]
    inputs |= {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == 98).long(),
    }
    torch.testing.assert_close(torch.stack(made.logits, 1), model(**inputs).logits[:, -3:])
    assert findings(verify(model, text("left"), causal=True)) == {}


def test_a_cache_that_loses_its_values_is_found_in_qwen2_vl():
    model = ARCHITECTURES["qwen2_vl"]()

    def forget(module, args, output):
        if output.cache is not None:
            output.cache.layers[0].values.zero_()

    model.register_forward_hook(forget)
    assert "cache_consistency" in findings(verify(model, checks=["cache_consistency"], causal=True))


@pytest.mark.parametrize("kind", ["paligemma", "gemma3"])
def test_generated_token_types_let_an_image_attend_both_ways_and_no_text(kind):
    model = ARCHITECTURES[kind]()
    model.set_attn_implementation("eager")
    inputs = example_inputs(model, {"B": 1})
    looks_ahead = model(**inputs, output_attentions=True).attentions[0][0, 0].triu(1).any(0)
    assert looks_ahead.any()
    assert (inputs["input_ids"][0, looks_ahead] == 98).all()


@pytest.mark.parametrize("kind", ["qwen2_vl", "llava_next"])
def test_a_model_whose_images_cannot_be_traced_is_exported_for_text_with_a_warning(kind):
    model, inputs = ARCHITECTURES[kind](), text()
    with pytest.warns(UserWarning, match="takes text alone") as caught:
        program = export(model)
    assert caught[0].filename == __file__
    torch.testing.assert_close(program.module()(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("kind", ["llava", "llava_next"])
def test_llava_never_uses_the_last_norm_of_its_vision_tower(kind):
    model = ARCHITECTURES[kind]().train()
    inputs = example_inputs(model)
    model(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert model.model.vision_tower.post_layernorm.weight.grad is None
    assert verify(model, accept=["*.post_layernorm"]).ok


def text(side="right", labels=False):
    mask = torch.arange(11) < torch.tensor([11, 9, 6, 5])[:, None]
    mask = {"right": mask, "left": mask.flip(1), "none": torch.ones_like(mask)}[side]
    ids = torch.randint(3, 98, (4, 11), generator=torch.Generator().manual_seed(0)) * mask
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    return inputs | {"labels": ids.masked_fill(~mask, -100)} if labels else inputs


@pytest.mark.parametrize("side", ["right", "none"])
@pytest.mark.parametrize("kind", ["gpt2", "opt", "bert", "t5"])
def test_a_model_in_training_with_labels_raises_no_alarm(kind, side):
    report = verify(ARCHITECTURES[kind]().train(), text(side, labels=True), causal=kind in CAUSAL)
    assert findings(report) == {}
    assert "padding_invariance" in passed(report)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gemma2", "mamba2", "bloom"])
def test_a_language_model_in_bfloat16_raises_no_alarm_with_left_padding(kind):
    report = verify(ARCHITECTURES[kind]().bfloat16(), text("left", labels=True), causal=True)
    assert findings(report) == {}
    assert "padding_invariance" in passed(report)


def test_gpt2_needs_position_ids_with_left_padding():
    model, inputs = ARCHITECTURES["gpt2"](), text("left")
    assert findings(verify(model, inputs)) == {"padding_invariance": "transformer"}
    assert not torch.allclose(
        model(**inputs).logits[3, -5:], model(inputs["input_ids"][3:, -5:]).logits[0], atol=1e-3
    )
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert verify(model, inputs, causal=True).ok


@pytest.mark.parametrize("side", ["right", "none"])
@pytest.mark.parametrize(
    ("kind", "options"), [("gpt2", TOKENS | {"n_embd": 32, "n_layer": 1, "n_head": 4}), ("bart", BART)]
)
def test_a_classifier_that_pools_at_the_last_token_raises_no_alarm(kind, options, side):
    inputs = text(side)
    inputs["input_ids"].scatter_(1, inputs["attention_mask"].sum(1, True) - 1, TOKENS["eos_token_id"])
    report = verify(
        build("ForSequenceClassification", kind, options), inputs | {"labels": torch.arange(4) % 2}
    )
    assert findings(report) == {}
    assert "padding_invariance" in passed(report)


@pytest.mark.parametrize(("use_cache", "status"), [(False, "passed"), (True, "failed")])
def test_llama_keeps_packed_documents_apart_only_without_a_cache(use_cache, status):
    model, ids = ARCHITECTURES["llama"](), text("none")["input_ids"][:1]
    inputs = {
        "input_ids": ids,
        "position_ids": torch.tensor([[*range(5), *range(6)]]),
        "use_cache": use_cache,
    }
    assert verify(model, inputs).results["segment_isolation"].status == status
    assert torch.allclose(model(**inputs).logits[:, 5:], model(ids[:, 5:]).logits, atol=1e-5) != use_cache


def test_a_multimodal_model_on_text_alone_has_no_dead_tower():
    result = verify(ARCHITECTURES["llava"](), text()).results["dead_parameters"]
    assert result.status == "passed"
    assert "model.vision_tower" in result.notes[0]


def test_positions_that_ignore_the_cache_are_found_in_a_real_model():
    model = ARCHITECTURES["llama"]()
    rotary, forward = model.model.rotary_emb, model.model.rotary_emb.forward
    rotary.forward = lambda x, position_ids: forward(x, position_ids - position_ids[:, :1])
    assert findings(verify(model, causal=True)) == {"cache_consistency": "model.rotary_emb"}


def test_a_cache_that_the_model_holds_or_is_given_is_left_as_it_was():
    model, ids = ARCHITECTURES["llama"](), text("none")["input_ids"]
    holder = torch.nn.Sequential(model)
    holder.cache = transformers.DynamicCache()
    holder.forward = lambda input_ids: model(input_ids, cache=holder.cache).logits
    verify(holder, ids)
    assert holder.cache.get_seq_length() == 0

    given = transformers.DynamicCache()
    assert verify(model, {"input_ids": ids, "cache": given}, causal=True).ok
    assert given.get_seq_length() == 0
