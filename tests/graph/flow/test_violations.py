from dataclasses import dataclass
from typing import Annotated

import pytest
import torch
from graph.flow.wiring import Sink, Source, Wired, arrival, through
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from neuraltypes import (
    AudioSignal,
    BoolType,
    EncodedRepresentation,
    FloatType,
    ImageValue,
    LabelsType,
    LogitsType,
    LogprobsType,
    LossType,
    MaskType,
    MelSpectrogramType,
    MFCCSpectrogramType,
    NeuralType,
    NormalizedImageValue,
    ProbsType,
    SpectrogramType,
    spec,
    trace,
    typecheck,
)

LOGITS, PROBS, LOGPROBS = (spec("B T V", each) for each in (LogitsType, ProbsType, LogprobsType))
Logits, Probs, Logprobs = (Annotated[Tensor, each] for each in (LOGITS, PROBS, LOGPROBS))
CUBE = (4, 4, 4)


def of(elements):
    return spec("B T V", elements)


SLOW, FAST = of(AudioSignal(8000)), of(AudioSignal(16000))


@pytest.mark.parametrize(
    ("gives", "operation", "takes", "problem", "hint"),
    [
        (LOGITS, lambda x: x, LOGPROBS, "holds LogitsType, not LogprobsType", "x.log_softmax(dim=-1)"),
        (LOGITS, lambda x: x / 2, LOGPROBS, "holds LogitsType, not LogprobsType", "x.log_softmax(dim=-1)"),
        (LOGITS, lambda x: x.softmax(-1), LOGPROBS, "holds ProbsType, not LogprobsType", "x.log()"),
        (LOGITS, lambda x: x.mean(1), spec("B V", ProbsType), "not ProbsType", "x.softmax(dim=-1)"),
        (LOGITS, torch.clone, of(LabelsType), "not LabelsType", "pass LabelsType, or correct"),
        (of(AudioSignal(8000)), torch.clone, of(AudioSignal(16000)), "has freq=8000", "resample it to 16000"),
        (LOGITS, lambda x: x.transpose(0, 1), LOGITS, "in another order", "x.transpose(0, 1)"),
        (LOGITS, lambda x: x.mT, LOGITS, "in another order", "x.permute(0, 2, 1)"),
        (NeuralType("BDT"), F.dropout, NeuralType("BTD"), "in another order", "x.transpose(1, 2)"),
        (NeuralType("BTD"), lambda x: x.mean(0), NeuralType("BD"), "has other axes", "check which axes"),
        (LOGITS, lambda x: x[0], LOGITS, "has 2 axes, not 3", "pass (B, T, V) LogitsType, or correct"),
        (spec("_ _ _"), lambda x: x.softmax(0), PROBS, "softmax over its batch axis", "dim=-1"),
        (LOGITS, lambda x: x.transpose(0, 1).sin(), LOGITS, "in another order", "x.transpose(0, 1)"),
        (LOGITS, lambda x: F.linear(x, x[0]).mT, LOGITS, "in another order", "x.transpose(1, 2)"),
        (LOGITS, lambda x: x.view(-1, 4).float().view(CUBE) + 1, LOGPROBS, "holds LogitsType", "log_softmax"),
        (LOGITS, lambda x: torch.cat([x, x]).sigmoid(), LOGITS, "holds ProbsType", "x.log()"),
        (SLOW, lambda x: x - x.mean(1, keepdim=True), FAST, "has freq=8000", "resample it"),
        (
            SLOW,
            lambda x: F.pad(x[:, 1:] - 0.97 * x[:, :-1], (1, 0)).tanh(),
            FAST,
            "has freq=8000",
            "resample it",
        ),
        (
            SLOW,
            lambda x: (x + torch.randn_like(x)).clamp(-1, 1),
            of(SpectrogramType),
            "holds Audio",
            "pass Spec",
        ),
        (
            of(MelSpectrogramType),
            lambda x: (x.log() - 1) / 2,
            of(MFCCSpectrogramType),
            "holds Mel",
            "pass MFCC",
        ),
        (
            of(ImageValue),
            lambda x: x / x.std(),
            of(EncodedRepresentation),
            "holds ImageValue",
            "pass Encoded",
        ),
    ],
)
def test_a_violation_has_its_problem_and_a_hint(gives, operation, takes, problem, hint):
    [violation] = through(gives, operation, takes, CUBE).violations
    assert (violation.producer, violation.consumer, violation.port) == ("source", "sink", "x")
    assert problem in violation.problem
    assert hint in violation.hint


def retagged(x):
    x = -x
    x.neural_type = LOGPROBS
    return x


@pytest.mark.parametrize(
    ("gives", "operation", "takes", "checked"),
    [
        (LOGITS, lambda x: x.log_softmax(-1), LOGPROBS, "meaning"),
        (LOGITS, lambda x: x.log_softmax(-1), LOGITS, "shape"),
        (LOGITS, retagged, LOGPROBS, "meaning"),
        (PROBS, torch.log, LOGITS, "meaning"),
        (LOGPROBS, lambda x: x / 0.7, LOGITS, "meaning"),
        (of(MelSpectrogramType), torch.clone, of(SpectrogramType), "meaning"),
        (spec("B D T", LogitsType), lambda x: x.mT, NeuralType("BTD", LogitsType()), "meaning"),
        (spec("B t V", LogitsType), lambda x: x.mT, spec("B t V", LogitsType), "meaning"),
        (LOGITS, lambda x: x - x.logsumexp(-1, keepdim=True), LOGPROBS, "meaning"),
        (LOGITS, lambda x: x - x.exp().sum(-1, keepdim=True).log(), LOGPROBS, "shape"),
        (SLOW, lambda x: F.interpolate(x.mT, scale_factor=2).mT, FAST, "shape"),
        (of(EncodedRepresentation), lambda x: x + 1, of(LabelsType), "shape"),
        (spec("B H W"), lambda x: F.conv1d(x, x.new_ones(4, 4, 1)), spec("B D T"), "shape"),
        (LOGITS, lambda x: x.softmax(-1), of(LabelsType), "shape"),
        (LOGPROBS, lambda x: x * -1, of(LossType), "shape"),
        (of(ImageValue), lambda x: x / 255, of(NormalizedImageValue), "shape"),
        (of(LabelsType), lambda x: x.bool(), of(BoolType), "shape"),
        (of(MaskType), lambda x: x.double(), of(FloatType), "shape"),
        (of(EncodedRepresentation), lambda x: x.mean(1), spec("B V", LogitsType), "shape"),
        (LOGITS, torch.clone, NeuralType("BTD"), "shape"),
        (NeuralType("BTD"), lambda x: x.mean(1, keepdim=True), NeuralType("BSD"), "shape"),
        (LOGITS, torch.clone, NeuralType(), "nothing"),
    ],
)
def test_sound_wiring_raises_no_alarm(gives, operation, takes, checked):
    result = through(gives, operation, takes, CUBE)
    assert result.violations == ()
    assert arrival(result).checked == checked


def test_a_message_names_the_producer_the_operations_the_consumer_and_the_cure():
    def wiring(model, x):
        return model.loss(model.drop(model.head(x).double()) / 2)

    model = Wired(wiring, head=Source(LOGITS), drop=nn.Dropout(), loss=Sink(LOGPROBS))
    [violation] = trace(model, torch.rand(2, 3, 5)).violations
    assert str(violation).splitlines() == [
        "loss (Sink.forward): input 'x' holds LogitsType, not LogprobsType",
        "  from      head (Source.forward), output 'out'",
        "  through   double, dropout, div",
        "  expected  (B, T, V) LogprobsType",
        "  got       (B=2, T=3, V=5) LogitsType",
        "  hint      x.log_softmax(dim=-1)",
        f"  at        {__file__}:{wiring.__code__.co_firstlineno + 1}",
    ]


LABELS = torch.zeros(4, 4, dtype=torch.long)
LOSSES = {
    "cross_entropy": lambda x: F.cross_entropy(x.flatten(0, 1), LABELS.flatten()),
    "nll_loss": lambda x: nn.NLLLoss()(x.mT, target=LABELS),
    "ctc_loss": lambda x: F.ctc_loss(x.transpose(0, 1), LABELS + 1, [4] * 4, [1] * 4),
    "kl_div": lambda x: F.kl_div(input=x, target=x.sin().abs(), reduction="sum"),
    "binary_cross_entropy_with_logits": lambda x: F.binary_cross_entropy_with_logits(x, x.sin().abs()),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("gives", [LOGITS, PROBS, LOGPROBS, spec("B T V")], ids=str)
def test_a_loss_reports_the_wrong_sort_of_scores(loss, gives):
    result = through(gives, LOSSES[loss], NeuralType(), CUBE)
    wrong = gives is PROBS or (gives is not LOGPROBS and "cross_entropy" not in loss)
    assert [(each.producer, each.consumer) for each in result.violations] == [("source", loss)] * wrong


def test_a_softmax_into_cross_entropy_is_found_in_a_model_with_no_types():
    net = nn.Sequential(nn.Linear(3, 5), nn.Softmax(-1))
    model = Wired(lambda m, x, y: m.loss(m.net(x), y), net=net, loss=nn.CrossEntropyLoss())
    [violation] = trace(model, (torch.rand(2, 3), torch.tensor([0, 1]))).violations
    assert (violation.producer, violation.operations) == ("net", ("softmax",))
    assert str(violation).startswith("cross_entropy in loss (CrossEntropyLoss): input holds probabilities")


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(
    ("shape", "operation", "found"),
    [
        ("B T V", lambda x: x.softmax(0), 1),
        ("B T V", lambda x: F.log_softmax(x, dim=-3), 1),
        ("B T V", nn.Softmax(), 1),
        ("T B V", lambda x: x.mT.softmax(-1), 1),
        ("T B V", lambda x: x.softmax(0), 0),
        ("B T V", lambda x: x[0].softmax(0), 0),
        ("B B_other V", lambda x: x.softmax(0), 0),
    ],
)
def test_a_softmax_over_the_batch_is_reported(shape, operation, found):
    violations = through(spec(shape), operation, NeuralType(), CUBE).violations
    assert ["batch axis" in each.problem for each in violations] == [True] * found


@pytest.mark.parametrize(
    ("body", "declared", "problem"),
    [
        (lambda x: x.softmax(-1), LOGPROBS, "holds ProbsType, not LogprobsType"),
        (Source(LOGITS), LOGPROBS, "holds LogitsType, not LogprobsType"),
        (lambda x: x.transpose(0, 1), LOGITS, "has its axes in another order"),
        (lambda x: torch.fft.fft(x).real.softmax(0), PROBS, "comes from a softmax over its batch axis"),
        (lambda x: x[0], LOGITS, "has 2 axes, not 3"),
        (lambda x: x.log_softmax(-1), LOGITS, None),
        (lambda x: x.softmax(-1), of(LabelsType), None),
        (lambda x: x / 2 + -1, LOGPROBS, None),
        (lambda x: x, spec("B H W", ProbsType), None),
    ],
)
def test_a_function_may_rename_its_result_but_not_mistake_it(body, declared, problem):
    function = typecheck({"x": LOGITS}, {"y": declared})(lambda x: body(x))
    violations = trace(Wired(lambda _, x: function(x)), torch.rand(CUBE)).violations
    assert [(each.port, each.problem) for each in violations] == ([("y", problem)] if problem else [])


def test_every_fault_is_reported_once():
    @dataclass
    class Pair:
        first: Logprobs
        second: Probs

    @typecheck
    def consume(pair: Pair, many: list[Probs], flat: Annotated[Tensor, spec("T//2")], last: Logits):
        return pair.first.clone()

    def wiring(model, x):
        x = model.source(x)
        consume(Pair(x, x / 2), [x.softmax(-1), x.clone(), x[0]], x, "text")
        model.sink(x.transpose(0, 1))

    result = trace(Wired(wiring, source=Source(LOGITS), sink=Sink(LOGITS)), torch.rand(CUBE))
    ports = [each.port for each in result.violations]
    assert sorted(ports) == ["flat", "last", "many[1]", "many[2]", "pair.first", "pair.second", "x"]
    assert not result.ok


@pytest.mark.parametrize(
    ("operation", "found"), [(torch.clone, 0), (torch.sin, 0), (lambda x: x.softmax(-1), 1)]
)
def test_a_union_takes_whatever_one_of_its_arms_does(operation, found):
    @typecheck
    def either(x: Logprobs | Logits | None):
        return x

    result = through(LOGITS, lambda x: either(operation(x)).clone(), LOGITS)
    assert [each.consumer for each in result.violations] == ["either"] * found


def test_a_tensor_that_is_handed_on_under_another_type_suits_both():
    relabel = typecheck({"x": LOGITS}, {"y": LOGPROBS})(lambda x: x)

    def wiring(model, x):
        x = model.source(x)
        return model.new(relabel(x) / 2) + model.old(x / 2)

    model = Wired(wiring, source=Source(LOGITS), old=Sink(LOGITS), new=Sink(LOGPROBS))
    assert trace(model, torch.rand(CUBE) - 2).ok


def test_a_port_types_its_tensor_only_inside_the_call():
    model = Wired(lambda m, x: m.first(x) + m.second(x), first=Sink(LOGITS), second=Sink(PROBS))
    assert trace(model, torch.rand(CUBE)).ok


def test_a_declared_input_is_followed_to_the_modules_inside():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.sink = Sink(LOGPROBS)

        @typecheck
        def forward(self, scores: Logits):
            return self.sink(scores.float())

    [violation] = trace(Outer()).violations
    assert "from      Outer.forward, input 'scores'" in str(violation)


def test_a_type_passes_through_a_function_with_jaxtyping_annotations():
    @typecheck
    def halve(x: Float[Tensor, "b t v"]) -> Float[Tensor, "b t v"]:
        return x / 2

    [violation] = through(LOGITS, halve, LOGPROBS).violations
    assert (violation.producer, violation.operations) == ("source", ("div",))


def test_a_wrong_number_of_outputs_is_a_violation():
    twice = typecheck({"x": LOGITS}, {"y": LOGITS})(lambda x: (x, x))
    [violation] = trace(Wired(lambda _, x: twice(x)), torch.rand(CUBE)).violations
    assert violation.problem == "returned 2 values for 1 output port"
    assert "declare a container" in violation.hint


def test_the_switches_that_a_model_uses_are_obeyed():
    for switch in typecheck.disable_checks, typecheck.disable_semantic_checks:
        wiring = switch()(lambda m, x: m.sink(m.source(x) / 2))
        assert trace(Wired(wiring, source=Source(LOGITS), sink=Sink(PROBS)), torch.rand(CUBE)).ok


@pytest.mark.parametrize(
    ("shape", "operation", "problem"),
    [
        ("batch time d", lambda x: x.transpose(0, 1), "has its axes in another order"),
        ("b t d", lambda x: x.permute(1, 2, 0), "has its axes in another order"),
        ("b t d", lambda x: x.softmax(0), "is normalised over its batch axis, which mixes the samples"),
        ("b t d", lambda x: x.softmax(1), None),
        ("b n m", lambda x: x.mT, None),
        ("a b c", lambda x: x.softmax(1).transpose(0, 1), None),
    ],
)
def test_the_usual_names_of_jaxtyping_tell_the_batch(shape, operation, problem):
    @typecheck
    def layer(x: Float[Tensor, shape]) -> Float[Tensor, shape]:
        return x + 1

    result = trace(Wired(lambda m, x: layer(operation(layer(x)))), torch.rand(CUBE))
    assert [violation.problem for violation in result.violations] == [problem] * bool(problem)
