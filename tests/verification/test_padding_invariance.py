from types import SimpleNamespace
from typing import TypedDict

import pytest
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from verification.zoo import (
    LENGTHS,
    SEQUENCE,
    B,
    D,
    Step,
    T,
    attention,
    conv,
    lengths,
    sandwich,
    sequences,
    tokens,
    valid,
)

from neuraltypes import LengthsType, LossType, MaskType, NeuralType, spec, verify

TYPES = {"x": SEQUENCE, "lengths": LENGTHS}


def check(model, inputs=None, input_types=TYPES, output_types=None):
    inputs = inputs or (sequences().to(next(model.parameters(), torch.ones(1))), lengths())
    report = verify(
        model, inputs, checks="padding_invariance", input_types=input_types, output_types=output_types
    )
    return report.results["padding_invariance"]


def attend(m, x, n):
    return m.attention(x, x, x, key_padding_mask=~valid(x, n + m.slack)[..., 0])[0]


def packed(m, x, n):
    return pad_packed_sequence(m.rnn(pack_padded_sequence(x, n, batch_first=True))[0], batch_first=True)[0]


def layer(stride=1, kernel=3, padding=1):
    return nn.Conv1d(D, D, kernel, stride, padding)


def twice(m, x, n):
    x = conv(m.a, x * valid(x, n))
    return conv(m.b, x * valid(x, (n + 1) // 2) if m.careful else x)


def gru(**options):
    return nn.GRU(D, D // 2, batch_first=True, bidirectional=True, **options)


BUGS = {
    "an unmasked convolution": (lambda: sandwich(lambda m, x, n: conv(m.a, x), a=layer()), "middle.a"),
    "an unmasked stride": (lambda: sandwich(lambda m, x, n: conv(m.a, x), a=layer(2)), "middle.a"),
    "a mask that is one too long": (
        lambda: sandwich(attend, attention=attention(), slack=1),
        "middle.attention",
    ),
    "a mean over the padding": (lambda: sandwich(lambda m, x, n: x.mean(1)), "middle"),
    "a maximum over the padding": (lambda: Step(lambda m, x, n: x / x.abs().amax((1, 2), True)), ""),
    "the last step of all": (lambda: sandwich(lambda m, x, n: x.cumsum(1)[:, -1]), "middle"),
    "a backward RNN": (lambda: sandwich(lambda m, x, n: m.rnn(x)[0], rnn=gru()), "middle.rnn"),
    "instance norm": (
        lambda: sandwich(lambda m, x, n: m.norm(x.mT).mT, norm=nn.InstanceNorm1d(D)),
        "middle.norm",
    ),
}

SOUND = {
    "step by step": lambda: sandwich(lambda m, x, n: x.tanh()),
    "a masked convolution": lambda: sandwich(lambda m, x, n: conv(m.a, x * valid(x, n)), a=layer()),
    "masked strides": lambda: sandwich(twice, a=layer(2), b=layer(2), careful=True),
    "a convolution without padding": lambda: sandwich(lambda m, x, n: conv(m.a, x), a=layer(2, 4, 0)),
    "upsampling": lambda: sandwich(lambda m, x, n: x.repeat_interleave(3, 1)),
    "masked attention": lambda: sandwich(attend, attention=attention(dropout=0.5), slack=0),
    "a masked mean": lambda: sandwich(lambda m, x, n: (x * valid(x, n)).sum(1) / n[:, None]),
    "the last valid step": lambda: sandwich(lambda m, x, n: x.cumsum(1)[torch.arange(len(x)), n - 1]),
    "a packed RNN": lambda: sandwich(packed, rnn=gru()),
    "batch norm": lambda: sandwich(lambda m, x, n: m.norm(x.mT).mT, norm=nn.BatchNorm1d(D)),
    "batch and time merged beside the output": lambda: Step(lambda m, x, n: (x, x.flatten(0, 1))),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_and_its_module_named(bug, dtype):
    build, module = BUGS[bug]
    result = check(build().to(dtype))
    assert result.status == "failed"
    assert result.witness.module == module
    assert result.witness.input_index[0] == result.witness.output_index[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes(name, dtype):
    assert check(SOUND[name]().to(dtype)).status == "passed"


def test_the_witness_is_the_first_step_of_padding_and_the_last_valid_one():
    result = check(BUGS["an unmasked convolution"][0]())
    assert result.reason.splitlines() == [
        "output[1, 9, 0] depends on padding, x[1, 10, :]",
        "first at fault: middle.a (Conv1d)",
    ]


def test_padding_is_made_where_the_inputs_have_none():
    full = sequences(), torch.full([B], T)
    assert check(BUGS["an unmasked convolution"][0](), full).status == "failed"
    assert check(SOUND["a packed RNN"](), full).status == "passed"


@pytest.mark.parametrize(("extra", "status"), [(0, "passed"), (1, "failed")])
def test_output_lengths_say_which_steps_are_valid(extra, status):
    model = Step(lambda m, x, n: (F.avg_pool1d(x.mT, 2), (n // 2 + extra).clamp(max=x.shape[1] // 2)))
    outputs = {"encoded": NeuralType(("B", "D", "T")), "encoded_lengths": LENGTHS}
    assert check(model, output_types=outputs).status == status


@pytest.mark.parametrize("marks_padding", [True, False])
@pytest.mark.parametrize(("uses_mask", "status"), [(True, "passed"), (False, "failed")])
def test_a_mask_of_either_sign_stands_for_lengths(marks_padding, uses_mask, status):
    def pool(m, x, mask):
        return (m.table(x) * (mask ^ marks_padding | (not uses_mask))[..., None]).sum(1)

    mask = valid(tokens(), lengths())[..., 0] ^ marks_padding
    types = {"x": spec("B T"), "mask": spec("B T", MaskType)}
    assert check(Step(pool, table=nn.Embedding(10, D)), (tokens(), mask), types).status == status


@pytest.mark.parametrize(("masked", "status"), [(True, "passed"), (False, "failed")])
def test_a_loss_may_not_count_the_padding(masked, status):
    model = Step(lambda m, x, n: (x * valid(x, n) if masked else x).square().sum())
    assert check(model, output_types={"loss": NeuralType((), LossType())}).status == status


def test_nan_in_the_padding_is_no_cover_for_a_leak():
    inputs = sequences().masked_fill(~valid(sequences(), lengths()), torch.nan), lengths()
    assert check(Step(lambda m, x, n: x.sum(1)), inputs).status == "failed"
    assert check(Step(lambda m, x, n: x.where(valid(x, n), 0).sum(1)), inputs).status == "passed"


def test_two_masks_may_describe_one_sequence():
    padding, mask = ~valid(sequences(), lengths())[..., 0], NeuralType(("B", "T"), MaskType())
    masks = ["src_key_padding_mask", "memory_key_padding_mask"]
    inputs = {"src": sequences(), "tgt": sequences().flip(0)} | dict.fromkeys(masks, padding)
    types = {"src": SEQUENCE, "tgt": SEQUENCE} | dict.fromkeys(masks, mask)
    model = nn.Transformer(D, 2, 1, 1, 16, batch_first=True)
    assert check(model, inputs, types).status == "passed"
    del inputs["memory_key_padding_mask"]
    assert check(model, inputs, types).witness.module == "decoder.layers.0.multihead_attn"


def test_a_time_major_layout_is_followed():
    types = {"x": NeuralType(("T", "B", "D")), "lengths": LENGTHS}
    inputs = sequences().transpose(0, 1), lengths()
    assert check(Step(lambda m, x, n: x.cumsum(0)), inputs, types).status == "passed"
    witness = check(Step(lambda m, x, n: x.flip(0)), inputs, types).witness
    assert (witness.input_index, witness.output_index) == ((6, 3, None), (5, 3, 0))


@pytest.mark.parametrize(
    "types",
    [
        {"target": SEQUENCE, "source": SEQUENCE, "source_lengths": LENGTHS},
        {"target": SEQUENCE, "source": SEQUENCE, "n": LENGTHS},
        {"target": spec("B T_y D"), "source": spec("B T_x D"), "n": spec("B", LengthsType)},
    ],
)
@pytest.mark.parametrize(("slack", "status"), [(0, "passed"), (1, "failed")])
def test_lengths_belong_to_one_of_two_sequences_of_equal_size(types, slack, status):
    def cross(m, target, source, n):
        return m.attention(
            target.flip(1), source, source, key_padding_mask=~valid(source, n + slack)[..., 0]
        )[0]

    result = check(Step(cross, attention=attention()), (sequences().flip(0), sequences(), lengths()), types)
    assert result.status == status
    assert result.witness is None or result.witness.input == "source"


@pytest.mark.parametrize(
    ("function", "types", "reason"),
    [
        (lambda m, x, n: x, None, "no input marks padding"),
        (lambda m, x, n: (x * 0, n), TYPES, "no output changes"),
    ],
)
def test_a_check_that_cannot_see_is_skipped_with_the_reason(function, types, reason):
    result = check(Step(function), input_types=types)
    assert result.status == "skipped"
    assert reason in result.reason


@pytest.mark.parametrize(
    ("name", "annotation", "status"),
    [
        ("lengths", Int[Tensor, "b"], "failed"),
        ("attention_mask", Bool[Tensor, "b t"], "failed"),
        ("mask", Bool[Tensor, "b t"], "skipped"),
        ("labels", Int[Tensor, "b"], "skipped"),
    ],
)
def test_where_a_spelling_has_no_meanings_a_clear_name_marks_the_padding(name, annotation, status):
    class Pool(nn.Module):
        def forward(self, x: Float[Tensor, "b t d"], extra: TypedDict("Extra", {name: annotation})):
            return x.mean(1)

    assert verify(Pool()).results["padding_invariance"].status == status


@pytest.mark.parametrize(
    ("name", "status"), [("pad", "passed"), ("key_padding_mask", "passed"), ("mask", "failed")]
)
def test_a_generated_mask_has_the_sign_of_its_name_and_a_wrong_sign_is_named(name, status):
    class Pool(nn.Module):
        def forward(self, x, **masks):
            return x.masked_fill(masks[name][..., None], 0).sum(1)

    types = {"x": SEQUENCE, name: spec("B T", MaskType)}
    result = verify(Pool(), input_types=types).results["padding_invariance"]
    assert result.status == status
    assert ("passes with mask inverted" in "".join(result.notes)) == (status == "failed")


def test_a_returned_cache_may_hold_the_padding():
    def decode(m, x, n):
        return x * 2, SimpleNamespace(layers=[SimpleNamespace(window=x[:, -1])])

    assert check(Step(decode)).status == "passed"
