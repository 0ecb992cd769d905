"""Inputs for models that declare no types, from the names of their arguments or from their configs."""

import pytest
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from neuraltypes import example_inputs, spec


def shapes(inputs):
    return {name: tuple(tensor.shape) for name, tensor in inputs.items()}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.linear, self.conv = nn.Embedding(30, 6), nn.Linear(6, 6), nn.Conv2d(3, 6, 3)


class Encoder(Layers):
    def forward(self, input_ids=None, attention_mask=None, inputs_embeds=None, labels=None):
        return self.embed(input_ids) * (1 - attention_mask)[..., None]


class BooleanMask(Layers):
    def forward(self, input_ids, attention_mask):
        return self.embed(input_ids).masked_fill(~attention_mask[..., None], 0)


class Tagger(Layers):
    def forward(self, input_ids, position_ids, labels):
        return F.cross_entropy((self.embed(input_ids) + self.embed(position_ids)).mT, labels)


class Classifier(Layers):
    def forward(self, pixel_values, labels):
        return F.cross_entropy(self.conv(pixel_values).mean((2, 3)), labels)


class Translator(Layers):
    def forward(self, input_ids, decoder_input_ids, labels):
        return F.cross_entropy((self.embed(decoder_input_ids) + self.embed(input_ids)[:, :1]).mT, labels)


class PartlyTyped(Layers):
    def forward(self, x: Float[Tensor, "batch seq 6"], attention_mask):
        return self.linear(x) * attention_mask[..., None]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Encoder, {"input_ids": (2, 9), "attention_mask": (2, 9)}),
        (BooleanMask, {"input_ids": (2, 9), "attention_mask": (2, 9)}),
        (Tagger, {"input_ids": (2, 9), "position_ids": (2, 9), "labels": (2, 9)}),
        (Translator, {"input_ids": (2, 9), "decoder_input_ids": (2, 16), "labels": (2, 16)}),
        (PartlyTyped, {"x": (2, 9, 6), "attention_mask": (2, 9)}),
    ],
)
def test_usual_names_say_enough(model, expected):
    inputs = example_inputs(model(), {"B": 2, "T": 9})
    assert shapes(inputs) == expected
    model()(**inputs)


def test_an_image_gets_the_channels_of_the_weights_and_one_label():
    inputs = example_inputs(Classifier(), {"B": 2})
    assert (inputs["pixel_values"].shape[:2], inputs["labels"].shape) == ((2, 3), (2,))


def test_positions_count_up_and_a_mask_has_padding():
    assert example_inputs(Tagger(), {"T": 4})["position_ids"][1].tolist() == [0, 1, 2, 3]
    assert example_inputs(Encoder(), {"T": 4})["attention_mask"].sum(1).tolist() == [4, 3, 2]


def test_input_types_describe_a_model_whose_names_say_nothing():
    with pytest.raises(ValueError, match="declares no inputs"):
        example_inputs(nn.Linear(5, 2))
    assert shapes(example_inputs(nn.Linear(5, 2), input_types={"input": spec("B D")})) == {"input": (3, 5)}


SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
TOKENS = {"input_ids": (2, 16), "attention_mask": (2, 16)}
T5 = {
    "vocab_size": 40,
    "d_model": 16,
    "d_ff": 16,
    "num_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}


def build(auto, kind, options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **options)
    return getattr(transformers, f"AutoModel{auto}").from_config(config)


@pytest.mark.parametrize(
    ("auto", "kind", "options", "expected"),
    [
        ("ForCausalLM", "llama", TEXT, TOKENS),
        ("", "roberta", TEXT | {"max_position_embeddings": 12}, dict.fromkeys(TOKENS, (2, 10))),
        ("ForMultipleChoice", "bert", TEXT, dict.fromkeys(TOKENS, (2, 2, 16))),
        ("", "t5", T5, TOKENS | {"decoder_input_ids": (2, 10), "decoder_attention_mask": (2, 10)}),
        ("", "vit", VISION | {"num_channels": 1}, {"pixel_values": (2, 1, 8, 8)}),
        ("", "videomae", VISION | {"num_frames": 4}, {"pixel_values": (2, 4, 3, 8, 8)}),
        ("", "clip", {"text_config": TEXT, "vision_config": VISION}, TOKENS | {"pixel_values": (2, 3, 8, 8)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_transformers_config_says_enough(auto, kind, options, expected):
    model = build(auto, kind, options).double()
    inputs = example_inputs(model, {"B": 2})
    assert shapes(inputs) == expected
    assert model.training
    model(**inputs)


LLAMA = TEXT | {"model_type": "llama"}
QWEN = {
    "text_config": TEXT | {"num_key_value_heads": 2, "rope_parameters": {"mrope_section": [2, 1, 1]}},
    "vision_config": {"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2, "patch_size": 2},
}
TILED = {"text_config": LLAMA, "vision_config": VISION, "image_grid_pinpoints": [[16, 16], [8, 16]]}


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("qwen2_vl", QWEN, {"pixel_values": (32, 24), "image_grid_thw": (2, 3)}),
        ("llava_next", TILED, {"pixel_values": (2, 3, 3, 8, 8), "image_sizes": (2, 2)}),
        ("mistral3", {"text_config": LLAMA, "vision_config": VISION}, {"image_sizes": (2, 2)}),
    ],
    ids=["patches", "tiles", "sizes"],
)
def test_images_come_in_the_form_that_a_model_takes(kind, options, expected):
    model = build("ForImageTextToText", kind, options | {"image_token_id": 39}).double().eval()
    inputs = example_inputs(model, {"B": 2})
    assert shapes(inputs).items() >= expected.items()
    assert not model(**inputs).logits.equal(
        model(**inputs | {"pixel_values": -inputs["pixel_values"]}).logits
    )


def test_tokens_are_ordinary_up_to_the_end_token_and_then_padding():
    inputs = example_inputs(build("", "bert", TEXT), {"T": 8})
    for ids, length in zip(inputs["input_ids"].tolist(), inputs["attention_mask"].sum(1), strict=True):
        assert min(ids[: length - 1]) > 2
        assert ids[length - 1 :] == [2] + [0] * (8 - length)


def test_a_transformers_model_that_cannot_run_says_what_was_tried():
    with pytest.raises(ValueError, match=r"config suggests: input_ids \[3, 99\]"):
        example_inputs(build("", "bert", TEXT | {"max_position_embeddings": 12}), {"T": 99})
    with pytest.raises(ValueError, match="no free size called 'D'"):
        example_inputs(build("", "bert", TEXT), {"D": 4})
