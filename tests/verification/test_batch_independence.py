import itertools
from typing import Annotated

import pytest
import torch
from graph.typed_models import regression
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from verification.zoo import (
    LENGTHS,
    SEQUENCE,
    B,
    D,
    Experts,
    Sandwich,
    Step,
    T,
    attention,
    gate,
    lengths,
    sandwich,
    sequences,
    tokens,
    valid,
)

from neuraltypes import NeuralType, spec, typecheck, verify


def check(model, inputs, **options):
    return verify(model, inputs, checks=["batch_independence"], **options).results["batch_independence"]


def view_for_permute(m, x):
    return m.rnn(x.view(T, -1, D))[0].transpose(0, 1)


def through_numpy(m, x):
    return x - torch.from_numpy(x.detach().float().numpy().mean(0)).to(x)


BUGS = {
    "view for permute": (lambda: sandwich(view_for_permute, rnn=nn.GRU(D, D)), "middle"),
    "a view that is undone wrongly": (
        lambda: sandwich(lambda m, x: x.transpose(0, 1).reshape(x.shape)),
        "middle",
    ),
    "batch_first forgotten": (lambda: sandwich(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(D, D)), "middle.rnn"),
    "attention over the batch": (lambda: Sandwich(nn.TransformerEncoderLayer(D, 2, 16)), "middle.self_attn"),
    "softmax over the batch": (lambda: Sandwich(nn.Softmax(0)), "middle"),
    "a detached mean": (lambda: sandwich(lambda m, x: x - x.mean(0).detach()), "middle"),
    "an integer path": (lambda: sandwich(lambda m, x: x + x.argsort(-1).roll(1, 0)), "middle"),
    "a path through NumPy": (lambda: sandwich(through_numpy), "middle"),
    "a global maximum": (lambda: sandwich(lambda m, x: x / x.abs().max()), "middle"),
    "a branch on the whole batch": (lambda: Step(lambda m, x: x if x.mean() > 0 else -x), ""),
    "a broadcast in a second output": (lambda: Step(lambda m, x: (x, x[:, 0, :1] - x[:, 0, 0])), ""),
    "a faint leak": (lambda: sandwich(lambda m, x: x + 1e-5 * x.flip(0)), "middle"),
    "behind a gate at zero": (lambda: sandwich(lambda m, x: x + m.gate * x.mean(0), gate=gate()), "middle"),
    "behind layer scale": (lambda: sandwich(lambda m, x: x + m.gate * x.mean(0), gate=gate(1e-9)), "middle"),
    "in training only": (lambda: sandwich(lambda m, x: x + x.roll(1, 0) if m.training else x), "middle"),
    "in evaluation only": (lambda: sandwich(lambda m, x: x if m.training else x + x.roll(1, 0)), "middle"),
    "beside batch norm": (
        lambda: sandwich(lambda m, x: m.norm(x.mT).mT + x[:1], norm=nn.BatchNorm1d(D)),
        "middle",
    ),
    "after a mixture of experts": (
        lambda: sandwich(lambda m, x: m.moe(x).cumsum(0), moe=Experts()),
        "middle",
    ),
    "in TorchScript": (lambda: Sandwich(torch.jit.trace(nn.Softmax(0), sequences())), ""),
}


def packed(m, x, n):
    result, _ = m.rnn(pack_padded_sequence(x, n, batch_first=True, enforce_sorted=m.is_sorted))
    return pad_packed_sequence(result, batch_first=True)[0]


def counting(m, x):
    m.calls += 1
    result = x * m.calls + m.total
    m.total.add_(x.detach().mean())
    return result


SOUND = {
    "permute": lambda: sandwich(lambda m, x: m.rnn(x.permute(1, 0, 2))[0].transpose(0, 1), rnn=nn.GRU(D, D)),
    "a transformer with dropout": lambda: Sandwich(
        nn.TransformerEncoderLayer(D, 2, 16, 0.5, batch_first=True)
    ),
    "softmax outputs": lambda: nn.Sequential(nn.Linear(D, 3), nn.Softmax(-1)),
    "integer outputs": lambda: Step(lambda m, x: x.argmax(-1)),
    "batch and time merged": lambda: sandwich(
        lambda m, x: m.fc(x.flatten(0, 1)).view_as(x), fc=nn.Linear(D, D)
    ),
    "batch norm": lambda: Sandwich(nn.BatchNorm1d(T)),
    "batch norm without statistics": lambda: Sandwich(nn.BatchNorm1d(T, track_running_stats=False)).eval(),
    "group norm": lambda: Sandwich(nn.GroupNorm(2, T)),
    "spectral norm": lambda: Sandwich(nn.utils.parametrizations.spectral_norm(nn.Linear(D, D))),
    "noise": lambda: sandwich(lambda m, x: x + torch.randn_like(x)),
    "a global maximum that cancels": lambda: sandwich(lambda m, x: (x.float() - x.max()).softmax(-1).to(x)),
    "a mixture of experts": lambda: Sandwich(Experts()),
    "experts with dropout": lambda: Sandwich(Experts(dropout=0.5)),
    "a shuffle that is undone": lambda: sandwich(lambda m, x: m.fc(x.flip(0)).flip(0), fc=nn.Linear(D, D)),
    "state that changes": lambda: Step(counting, calls=0, total=torch.zeros(())),
    "a change in place": lambda: Step(lambda m, x: x.mul_(2)),
    "no parameters": nn.Identity,
    "a lazy layer": lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()),
    "a loss beside the output": lambda: Step(lambda m, x: (x.tanh(), x.square().mean())),
    "as many layers as samples": lambda: nn.LSTM(D, D, num_layers=B, batch_first=True),
    "as many classes as samples": lambda: Step(lambda m, x: (x, x.flatten(0, 1)[:, :B], x.mean((0, 1))[:B])),
    "noise for negative values only": lambda: Sandwich(nn.RReLU()),
    "a list of samples beside the output": lambda: Step(lambda m, x: (x, list(x[:, :B]))),
    "batch norm called by keyword": lambda: Step(
        lambda m, x: m.norm(input=x), norm=nn.BatchNorm1d(T, track_running_stats=False)
    ),
    "a distribution": lambda: Step(lambda m, x: torch.distributions.Normal(x, x.exp())),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_and_its_module_named(bug, dtype):
    build, module = BUGS[bug]
    if (bug, dtype) == ("a faint leak", torch.bfloat16):
        build = lambda: sandwich(lambda m, x: x + 1e-2 * x.flip(0))  # noqa: E731
    result = check(build().to(dtype), sequences().to(dtype))
    assert result.status == "failed"
    assert result.witness.module == module
    assert result.witness.input_index[0] != result.witness.output_index[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes(name, dtype):
    assert check(SOUND[name]().to(dtype), sequences().to(dtype)).status == "passed"


@pytest.mark.parametrize(("source", "victim"), list(itertools.permutations(range(B), 2)))
def test_a_leak_between_any_one_pair_is_found_with_its_indices(source, victim):
    def leak(m, x):
        y = x.clone()
        y[victim, 3, 1] += x[source].sum()
        return y

    witness = check(Step(leak), sequences()).witness
    assert (witness.output, witness.output_index) == ("output", (victim, 3, 1))
    assert witness.input_index == (source, None, None)


@pytest.mark.parametrize(("batch", "most"), [(2, 2), (32, 7), (1000, 13)])
def test_the_number_of_passes_is_logarithmic_in_the_batch_size(batch, most):
    passes = itertools.count()
    model = Step(lambda m, x: (next(passes), x.tanh())[1]).eval()
    assert check(model, torch.randn(batch, 3)).status == "passed"
    assert next(passes) == most + 3  # One to warm up, one to compare with, and one with equal rows.


def test_the_reason_says_between_which_calls_the_samples_mix():
    def block(m, x):
        return view_for_permute(m, m.norm(x))

    result = check(sandwich(block, norm=nn.LayerNorm(D), rnn=nn.GRU(D, D)), sequences())
    assert result.reason.splitlines() == [
        "output[3, 0, 0] depends on another sample, x[0, :, :]",
        "first at fault: middle (Step), in its own code after norm and before rnn",
    ]


@pytest.mark.parametrize(
    "inputs",
    [tokens(), torch.zeros(B, T, dtype=torch.long), tokens().to(torch.int32), tokens(1).expand(B, T)],
    ids=["random", "zeros", "int32", "equal rows"],
)
def test_token_inputs_are_varied_within_their_vocabulary(inputs):
    assert check(nn.Sequential(nn.Embedding(10, D), nn.Softmax(-1)), inputs).status == "passed"
    assert check(nn.Sequential(nn.Embedding(10, D), nn.Softmax(0)), inputs).witness.module == "1"


def test_each_column_of_codes_keeps_to_its_own_vocabulary():
    model = Step(
        lambda m, x: m.few(x[:, 0]) + m.many(x[:, 1]), few=nn.Embedding(2, D), many=nn.Embedding(99, D)
    )
    result = check(model, torch.tensor([[0, 98], [1, 50], [0, 7]]))
    assert (result.status, len(result.notes)) == ("passed", 1)


@pytest.mark.parametrize("make", [torch.zeros, torch.ones])
def test_constant_inputs_do_not_hide_a_bug(make):
    assert check(Step(lambda m, x: x * x.mean(0)), make(B, D)).status == "failed"


@pytest.mark.parametrize(
    ("repeat", "status"), [(Tensor.repeat_interleave, "passed"), (Tensor.tile, "failed")]
)
def test_a_mask_that_reaches_the_wrong_sample_is_found(repeat, status):
    def attend(m, x, mask):
        rows = repeat(torch.arange(len(x)), (2,) if repeat is Tensor.tile else 2)
        return m.attention(x, x, x, attn_mask=mask[rows, None].expand(-1, T, -1))[0]

    inputs = sequences(), ~valid(sequences(), lengths())[..., 0]
    result = check(Step(attend, attention=attention()), inputs)
    assert result.status == status


@pytest.mark.parametrize("is_sorted", [True, False])
def test_packed_sequences_pass(is_sorted):
    model = Step(packed, rnn=nn.GRU(D, D), is_sorted=is_sorted)
    assert check(model, (sequences(), lengths())).status == "passed"


def test_the_length_of_another_sample_is_a_dependence():
    result = check(Step(lambda m, x, n: x[:, n[0] - 1]), (sequences(), lengths()))
    assert (result.witness.input, result.witness.input_index) == ("input.1", (0,))


@pytest.mark.parametrize("n", [lengths(), torch.full([B], T)], ids=["ragged", "equal"])
def test_the_longest_length_of_the_batch_is_a_dependence(n):
    types = {"x": SEQUENCE, "n": LENGTHS}
    assert check(Step(lambda m, x, n: x / n.max()), (sequences(), n), input_types=types).witness.input == "n"


@pytest.mark.parametrize("shared", [torch.randn(B, 1), torch.randn(B, B)], ids=["positions", "a square"])
def test_an_input_that_has_the_size_of_the_batch_by_chance_is_not_taken_for_one(shared):
    model = Step(lambda m, x, shared: x + shared.sum(1, True))
    assert check(model, (sequences(steps=B), shared)).status == "passed"


def test_inputs_with_rules_of_their_own_are_changed_more_gently():
    matrices = sequences(steps=D) @ sequences(steps=D).mT + torch.eye(D)
    result = check(Step(lambda m, x: torch.linalg.cholesky(x)), matrices)
    assert result.status == "passed"
    assert "the model raised" in result.notes[-1]
    assert check(Step(lambda m, x: torch.linalg.cholesky(x.mean(0) + x)), matrices).status == "failed"


class TimeMajor(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.rnn = nn.GRU(D, D, batch_first=batch_first)

    @typecheck
    def forward(self, x: Annotated[Tensor, spec("T B D")]) -> Annotated[Tensor, spec("T B D")]:
        return self.rnn(x)[0]


class Jaxtyped(TimeMajor):
    def forward(self, x: Float[Tensor, "time batch d"]) -> Float[Tensor, "time batch d"]:
        return self.rnn(x)[0]


@pytest.mark.parametrize(("batch_first", "status"), [(False, "passed"), (True, "failed")])
@pytest.mark.parametrize(
    "build",
    [
        TimeMajor,
        Jaxtyped,
        lambda batch_first: nn.Sequential(TimeMajor(batch_first), nn.Tanh()),
        lambda batch_first: Step(lambda m, x: m.inner(x).relu(), inner=TimeMajor(batch_first)),
    ],
    ids=["spec", "jaxtyping", "sequential", "wrapper"],
)
def test_the_batch_axis_is_where_the_types_say(build, batch_first, status):
    assert check(build(batch_first), sequences().transpose(0, 1)).status == status


def test_type_arguments_describe_a_model_that_declares_nothing():
    rnn, axes = nn.GRU(D, D), NeuralType(("T", "B", "D"))
    assert check(rnn, sequences()).status == "failed"
    assert check(rnn, sequences(), input_types={"input": axes}, output_types={"y": axes}).status == "passed"


def test_batch_norm_is_noted_and_an_untrained_stack_of_it_hides_nothing():
    layers = [layer for _ in range(40) for layer in (nn.Linear(D, D), nn.BatchNorm1d(D), nn.Tanh())]
    assert "batch norm was set aside: 40" in check(nn.Sequential(*layers), torch.randn(B, D)).notes[0]
    assert check(nn.Sequential(nn.Softmax(0), *layers), torch.randn(B, D)).witness.module == "0"


def unseeded(m, x):
    return x + next(m.counter)


@pytest.mark.parametrize(
    ("model", "inputs", "reason"),
    [
        (nn.Identity(), sequences(1), "a batch of 1"),
        (nn.Identity(), torch.tensor(1.0), "no input has a batch axis"),
        (Step(lambda m, x: x.sum()), sequences(), "no output changes"),
        (Step(lambda m, x: None), sequences(), "no output has a batch axis"),
        (Step(lambda m, x: torch.zeros_like(x)), sequences(), "no output changes"),
        (Step(lambda m, x: x * torch.nan), sequences(), "no output changes"),
        (Step(unseeded, counter=itertools.count()), sequences(), "different outputs for the same inputs"),
        (Step(lambda m, x: x + torch.rand(int((x > 0).sum())).sum()), sequences(), "how many random numbers"),
        (nn.Linear(D, D, device="meta"), sequences(), "meta device"),
    ],
)
def test_a_check_that_cannot_see_is_skipped_with_the_reason(model, inputs, reason):
    result = check(model, inputs)
    assert result.status == "skipped"
    assert reason in result.reason


@pytest.mark.parametrize(("axis", "status"), [(0, "failed"), (1, "passed")])
def test_a_model_that_returns_its_loss_in_training_is_judged_in_evaluation(axis, status):
    model = Step(lambda m, x: x.cumsum(axis).sum() if m.training else x.cumsum(axis))
    assert verify(model, sequences()).results["batch_independence"].status == status


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(("layer", "status"), [(nn.Softmax(0), "failed"), (nn.Softmax(1), "passed")])
def test_a_model_desc_is_judged_on_what_it_returns_without_labels(layer, status, given):
    model, *batch = regression()
    model.layer = nn.Sequential(layer, model.layer)
    report = verify(model, tuple(batch) if given else None)
    assert report.results["batch_independence"].status == status
    assert report.results["dead_parameters"].status == "passed"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "function",
    [lambda m, x: x + m.places[: len(x), None], lambda m, x: x * m.places[torch.arange(len(x)) // 4, None]],
    ids=["every row", "the last row"],
)
def test_a_dependence_on_the_row_is_found(function, dtype):
    result = check(
        sandwich(function, places=nn.Parameter(torch.randn(64, D))).to(dtype), sequences().to(dtype)
    )
    assert "depends on its row" in result.reason
    assert result.witness.module == "middle"


def stateful(m, x):
    y, m.state = m.rnn(x, m.state if m.state is not None and m.state.shape[1] == len(x) else None)
    return y


def test_state_that_is_kept_or_passed_for_each_row_is_no_dependence_on_the_row():
    rnn = nn.GRU(D, D, batch_first=True)
    assert check(Step(stateful, rnn=rnn, state=None), sequences()).status == "passed"
    assert check(rnn, (sequences(), torch.randn(1, B, D))).status == "passed"


def cosine(m, x, y):
    x, y = x[:, 0], y[:, 0]
    return x @ y.T / (x.norm(dim=1)[:, None] * y.norm(dim=1))


@pytest.mark.parametrize(
    ("function", "status"),
    [
        (lambda m, x, y: x[:, 0] @ y[:, 0].T, "passed"),
        (lambda m, x, y: (x[:, None] - y[None]).square().sum((2, 3)), "passed"),
        (cosine, "passed"),
        (lambda m, x, y: (x - x.mean(0))[:, 0] @ y[:, 0].T, "failed"),
    ],
)
def test_each_entry_of_a_similarity_may_depend_on_its_two_samples(function, status):
    assert check(Step(function), (sequences(), sequences().flip(1))).status == status


class OwnLoss(nn.Linear):
    def forward(self, x, y):
        return F.mse_loss(super().forward(x - x.mean(self.axis, True)), y).sqrt()


@pytest.mark.parametrize(("axis", "status"), [(0, "failed"), (1, "passed")])
def test_a_model_that_returns_only_its_loss_is_judged_by_its_gradients_or_its_submodules(axis, status):
    alone = OwnLoss(D, D)
    alone.axis = axis
    result = check(alone, (sequences(), sequences().flip(2)))
    assert (result.status, "the gradient of x" in result.notes[-1]) == (status, True)

    def contrastive(m, x):
        return F.cross_entropy(m.a(x)[:, 0] @ m.b(x)[:, 0].T, torch.arange(len(x)))

    towers = Step(contrastive, a=Sandwich(nn.Softmax(axis)), b=nn.Linear(D, D))
    result = check(towers, sequences())
    assert (result.status, "the output of a, b" in result.notes[-1]) == (status, True)
    assert result.witness is None or result.witness.module == "a.middle"


@pytest.mark.parametrize(("first", "second"), [("a b", "a b"), ("a b", "b a"), ("n d", "d n")])
def test_axes_that_are_named_by_the_alphabet_have_the_batch_first(first, second):
    model = Step(lambda m, x: x.softmax(1) if first == second else x.softmax(1).T)
    types = {"input_types": {"x": spec(first)}, "output_types": {"y": spec(second)}}
    assert check(model, torch.randn(3, 4), **types).status == "passed"


def test_a_final_state_with_as_many_layers_as_samples_is_sound_for_sorted_lengths():
    def final_state(x, lengths):
        return rnn(pack_padded_sequence(x, lengths, batch_first=True))[1]

    rnn = nn.GRU(D, D, num_layers=3)
    assert verify(final_state, (torch.randn(3, 6, D), torch.tensor([6, 4, 2]))).ok
