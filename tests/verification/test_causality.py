import pytest
import torch
from graph.typed_models import declaring
from jaxtyping import Float
from torch import nn
from torch.nn import functional as F
from verification.zoo import (
    LENGTHS,
    SEQUENCE,
    D,
    Experts,
    Sandwich,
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

from neuraltypes import NeuralType, verify


def check(model, inputs=None, input_types=None, **options):
    inputs = sequences().to(next(model.parameters(), torch.ones(1))) if inputs is None else inputs
    types = {"x": SEQUENCE} if input_types is None else input_types
    return verify(model, inputs, checks="causality", input_types=types or None, **options).results[
        "causality"
    ]


def attend(m, x):
    return m.attention(
        x, x, x, attn_mask=torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(m.diagonal)
    )[0]


def convolving(padding, stride=1):
    return sandwich(lambda m, x: conv(m.a, x, padding), a=nn.Conv1d(D, D, sum(padding) + 1, stride))


def by_fft(m, x):
    size = x.shape[1] * m.room
    kernel = torch.fft.rfft(m.kernel[: x.shape[1]].float(), size, 0)
    return torch.fft.irfft(torch.fft.rfft(x.float(), size, 1) * kernel, size, 1)[:, : x.shape[1]].to(x)


def stacking(m, x):
    return F.pad(x, (0, 0, 0, -x.shape[1] % 5)).unflatten(1, (-1, 5)).sum(2)


BUGS = {
    "a mask that is off by one": (
        lambda: sandwich(attend, attention=attention(), diagonal=2),
        "middle.attention",
    ),
    "a centred convolution": (lambda: convolving((1, 1)), "middle.a"),
    "a stride that looks ahead": (lambda: convolving((0, 2), 2), "middle.a"),
    "a circular FFT": (lambda: sandwich(by_fft, kernel=nn.Parameter(torch.randn(T, D)), room=1), "middle"),
    "a norm over time": (lambda: Sandwich(nn.LayerNorm((T, D))), "middle"),
    "a detached mean": (lambda: sandwich(lambda m, x: x - x.mean(1, True).detach()), "middle"),
    "a roll for a shift": (lambda: sandwich(lambda m, x: x + x.roll(1, 1)), "middle"),
    "smooth upsampling": (lambda: sandwich(lambda m, x: F.interpolate(x.mT, None, 2, "linear").mT), "middle"),
}

SOUND = {
    "masked attention": lambda: sandwich(attend, attention=attention(dropout=0.5), diagonal=1),
    "a causal convolution": lambda: convolving((2, 0)),
    "a causal stride": lambda: convolving((2, 0), 2),
    "a convolution without padding": lambda: sandwich(lambda m, x: conv(m.a, x), a=nn.Conv1d(D, D, 4, 2)),
    "stacked frames": lambda: sandwich(stacking),
    "frames that must be whole": lambda: sandwich(lambda m, x: x.unflatten(1, (-1, 4)).sum(2)),
    "repeated frames": lambda: sandwich(lambda m, x: x.repeat_interleave(2, 1)),
    "a padded FFT": lambda: sandwich(by_fft, kernel=nn.Parameter(torch.randn(T, D)), room=2),
    "a mixture of experts": lambda: Sandwich(Experts()),
    "a start token": lambda: sandwich(lambda m, x: F.pad(x, (0, 0, 1, 0)).cumsum(1)),
    "an RNN with its state": lambda: Step(lambda m, x: m.rnn(x), rnn=nn.LSTM(D, T, batch_first=True)),
    "a fixed length": lambda: sandwich(
        lambda m, x: x.cumsum(1) + m.places, places=nn.Parameter(torch.randn(T, D))
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_and_its_module_named(bug, dtype):
    build, module = BUGS[bug]
    result = check(build().to(dtype))
    assert result.status == "failed"
    assert result.witness.module == module


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes(name, dtype):
    result = check(SOUND[name]().to(dtype))
    assert (result.status, result.reason) == ("passed", "every cut of the 12 steps of x")


def test_undeclared_outputs_are_not_judged_beside_declared_ones():
    model = Step(lambda m, x: {"logits": x.cumsum(1), "memory": x.flip(1)})
    assert check(model).witness.output == "output['memory']"
    assert check(model, output_types={"logits": SEQUENCE}).status == "passed"


@pytest.mark.parametrize("step", range(1, T))
def test_a_leak_across_any_one_cut_is_found_with_its_indices(step):
    def leak(m, x):
        y = x.clone()
        y[:, step - 1] += x[:, step]
        return y

    witness = check(Step(leak)).witness
    assert (witness.input, witness.input_index, witness.output_index) == (
        "x",
        (0, step, None),
        (0, step - 1, 0),
    )


def test_a_long_sequence_gets_a_stated_sample_of_cuts():
    result = check(Step(lambda m, x: x.cumsum(1)), sequences(2, 1000))
    assert result.reason == "64 of the 999 cuts of x: the first and last 8, and a seeded sample of the rest"
    in_chunks = Step(lambda m, x: x.unflatten(1, (-1, 10)).flip(2).flatten(1, 2))
    assert check(in_chunks, sequences(2, 1000)).status == "failed"


def test_it_runs_only_when_asked_for():
    model, types = convolving((1, 1)), {"x": SEQUENCE}
    assert "causality" not in verify(model, sequences(), input_types=types).results
    assert not verify(model, sequences(), input_types=types, causal=True).ok
    assert list(verify(model, sequences(), checks=["finite"], causal=True).results) == ["finite", "causality"]


def test_the_second_axis_of_untyped_tokens_is_time():
    sound, ahead = (nn.Sequential(nn.Embedding(10, D), convolving(padding)) for padding in ((2, 0), (1, 1)))
    assert check(sound, tokens(), {}).notes == ("time was taken to be axis 1 of input",)
    assert check(ahead, tokens(), {}).witness.module == "1.middle.a"


def test_a_decoder_may_look_at_all_of_its_source():
    model = Step(lambda m, y, x: m.attention(y.cumsum(1), x, x)[0], attention=attention())
    result = check(model, (sequences(), sequences().flip(0)), {"target": SEQUENCE, "source": SEQUENCE})
    assert (result.status, result.reason) == ("passed", "every cut of the 12 steps of target")


def test_outputs_in_the_padding_do_not_count():
    model = Step(lambda m, x, n: torch.where(valid(x, n), x, x.flip(1).cumsum(1).flip(1)))
    assert check(model, (sequences(), lengths()), {"x": SEQUENCE, "n": LENGTHS}).status == "passed"


def test_a_time_axis_needs_no_batch():
    types = {"x": NeuralType(("D", "T"))}
    assert check(Step(lambda m, x: x.cumsum(1).flip(0)), torch.randn(D, T), types).status == "passed"
    assert check(Step(lambda m, x: x.flip(1)), torch.randn(D, T), types).status == "failed"


@pytest.mark.parametrize(
    ("function", "inputs", "types", "reason"),
    [
        (lambda m, x: x, sequences(), {}, "no input has a time axis"),
        (lambda m, x: x.sum(1), sequences(), None, "no output has a time axis"),
        (lambda m, x: x, sequences(steps=1), None, "no output has a time axis"),
        (lambda m, x: x[:, :3].flip(1), sequences(), None, "no output has a time axis"),
        (lambda m, x: x * 0, sequences(), None, "no output changes"),
    ],
)
def test_a_check_that_cannot_see_is_skipped_with_the_reason(function, inputs, types, reason):
    result = check(Step(function), inputs, types)
    assert result.status == "skipped"
    assert reason in result.reason


@pytest.mark.parametrize(
    ("step", "status"), [(lambda x: x.cumsum(1), "passed"), (lambda x: x.flip(1), "failed")]
)
def test_the_n_of_b_n_d_is_taken_for_time(step, status):
    model = declaring(Float[torch.Tensor, "b n d"], step)
    assert verify(model, checks="causality").results["causality"].status == status
