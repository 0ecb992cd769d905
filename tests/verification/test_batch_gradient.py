import pytest
import torch
from torch import nn
from verification.zoo import B, D, Step, sandwich, sequences, tokens

from neuraltypes import BatchGradientVerification, VerificationBase


class Batch:
    """A user's class, which only an input mapping can see into."""

    def __init__(self):
        self._parts = {"time_major": sequences().transpose(0, 1)}

    def read(self):
        return self._parts["time_major"]


def test_the_base_class_is_abstract():
    with pytest.raises(TypeError, match="abstract"):
        VerificationBase(nn.Identity())


@pytest.mark.parametrize(("axis", "expected"), [(-1, True), (0, False)])
@pytest.mark.parametrize(
    ("first", "inputs"),
    [
        (lambda m, x: x, sequences()),
        (lambda m, x: x.detach(), sequences()),
        (lambda m, x: m.table(x), tokens()),
        (lambda m, x, scale, text: x * scale, (sequences(), torch.ones(D), "text")),
        (lambda m, items: items[0] + items[1]["x"], [sequences(), {"x": sequences()}]),
    ],
    ids=["plain", "detached", "tokens", "several", "nested"],
)
def test_check_says_whether_samples_are_kept_apart(first, inputs, axis, expected):
    model = Step(lambda m, *inputs: first(m, *inputs).softmax(axis), table=nn.Embedding(10, D))
    assert BatchGradientVerification(model).check(inputs) is expected


@pytest.mark.parametrize(("axis", "expected"), [(0, True), (1, False)])
def test_mappings_say_where_the_batch_is(axis, expected):
    model = Step(lambda m, batch: {"y": batch.read().cumsum(axis), "loss": batch.read().mean((0, 1))})
    passed = BatchGradientVerification(model).check(
        Batch(),
        input_mapping=lambda batch: [batch.read().transpose(0, 1)],
        output_mapping=lambda output: output["y"].transpose(0, 1).flatten(1),
    )
    assert passed is expected


@pytest.mark.parametrize("sample_idx", [0, 3, -1])
def test_sample_idx_is_looked_at_first_and_the_others_too(sample_idx):
    everywhere = BatchGradientVerification(sandwich(lambda m, x: x - x.mean(0)))
    assert not everywhere.check(sequences(), sample_idx=sample_idx)
    assert everywhere.result.witness.output_index[0] == sample_idx % B
    once = Step(lambda m, x: torch.cat([x[:2], x[1:2], x[3:]]))
    assert not BatchGradientVerification(once).check(sequences(), sample_idx=sample_idx)


def test_a_model_that_ignores_its_input_does_not_pass():
    assert not BatchGradientVerification(Step(lambda m, x: torch.ones_like(x))).check(sequences())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input_array": sequences(1)}, ValueError, "greater than 1"),
        ({"input_array": sequences(), "sample_idx": B}, IndexError, "in a batch of 5"),
    ],
)
def test_a_batch_that_cannot_be_checked_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        BatchGradientVerification(nn.Identity()).check(**arguments)
