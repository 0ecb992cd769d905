"""`verify` on models from the Hugging Face hub."""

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
