"""`verify` on models from the Hugging Face hub, and on small ones of other architectures."""

import pytest
import torch
import transformers

from neuraltypes import LogitsType, MaskType, spec, verify

TEXTS = ["The cat sat on the mat.", "Hello there", "Types say what is time"]
TEXT_TYPES = {"input_ids": spec("B T"), "attention_mask": spec("B T", MaskType)}


def tokenized(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(TEXTS, padding=True, return_tensors="pt")


def not_passed(report):
    return {name: result.status for name, result in report.results.items() if result.status != "passed"}


def test_distilgpt2_is_causal_and_batch_independent():
    name = "distilbert/distilgpt2"
    model, inputs = transformers.AutoModelForCausalLM.from_pretrained(name), tokenized(name)
    outputs = {"logits": spec("B T V", LogitsType)}
    assert not_passed(verify(model, inputs, causal=True, input_types=TEXT_TYPES, output_types=outputs)) == {}
    assert not_passed(verify(model, inputs, checks=["batch_independence", "causality"])) == {}


def test_distilbert_is_not_causal_from_its_first_attention_on():
    name = "distilbert/distilbert-base-uncased"
    report = verify(
        transformers.AutoModel.from_pretrained(name), tokenized(name), causal=True, input_types=TEXT_TYPES
    )
    assert not_passed(report) == {"causality": "failed"}
    assert report.results["causality"].witness.module == "transformer.layer.0.attention"


@pytest.mark.parametrize("training", [False, True])
def test_resnet_is_batch_independent_until_a_bug_is_planted(training):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train(
        training
    )
    images = torch.randn(3, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    assert not_passed(verify(model, images)) == {"types": "skipped", "padding_invariance": "skipped"}

    name = "resnet.encoder.stages.2.layers.1.activation"
    model.get_submodule(name).forward = lambda x: x.relu().transpose(0, 1).reshape(x.shape)
    assert (
        verify(model, images, checks="batch_independence").results["batch_independence"].witness.module
        == name
    )


def small(kind, auto, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    return auto.from_config(
        transformers.AutoConfig.for_model(kind, vocab_size=99, pad_token_id=0, **sizes, **options)
    )


def padded_tokens():
    mask = torch.arange(11) < torch.tensor([11, 9, 6, 5])[:, None]
    return {"input_ids": torch.randint(3, 99, (4, 11)) * mask, "attention_mask": mask.long()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("mixtral", {"num_local_experts": 4, "num_key_value_heads": 2}),
        ("gemma2", {"head_dim": 8, "sliding_window": 4, "num_key_value_heads": 2}),
        ("mamba", {"state_size": 4}),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32, "layerdrop": 0.3}),
        ("bloom", {}),
    ],
)
def test_language_models_of_other_kinds_raise_no_alarm(kind, options, dtype):
    model = small(kind, transformers.AutoModelForCausalLM, **options).to(dtype)
    assert not_passed(verify(model, padded_tokens(), causal=True, input_types=TEXT_TYPES)) == {}


@pytest.mark.parametrize(
    ("norm", "module"), [("layer", None), ("group", "wav2vec2.feature_extractor.conv_layers.0.layer_norm")]
)
def test_wav2vec2_ignores_its_padding_only_with_layer_norm(norm, module):
    model = small("wav2vec2", transformers.AutoModelForCTC, conv_dim=[8] * 7, feat_extract_norm=norm).eval()
    mask = torch.arange(4000) < torch.tensor([4000, 3100, 2500])[:, None]
    inputs = {"input_values": torch.randn(3, 4000), "attention_mask": mask.long()}
    types = {"input_values": spec("B T"), "attention_mask": spec("B T", MaskType)}
    result = verify(model, inputs, input_types=types).results["padding_invariance"]
    assert result.status == ("failed" if module else "passed")
    assert (result.witness and result.witness.module) == module
