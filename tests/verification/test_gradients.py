import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from verification.zoo import D, Experts, Sandwich, Step, attention, gate, sandwich, sequences, tokens

from neuraltypes import LabelsType, LengthsType, LossType, NeuralType, spec, verify


def check(name, model, inputs=None):
    return verify(model, sequences() if inputs is None else inputs, checks=[name]).results[name]


def linear(weight=None, bias=None):
    layer = nn.Linear(D, D)
    for parameter, value in (layer.weight, weight), (layer.bias, bias):
        if value is not None:
            nn.init.constant_(parameter, value)
    return layer


FIRST = ("first.0.weight", "first.0.bias")
MIDDLE = ("middle.fc.weight", "middle.fc.bias")

DEAD = {
    "never called": (lambda: sandwich(lambda m, x: x, fc=linear()), MIDDLE, "which is never called"),
    "result dropped": (lambda: sandwich(lambda m, x: (m.fc(x), x)[1], fc=linear()), MIDDLE, "no gradient"),
    "detached": (lambda: sandwich(lambda m, x: x.detach()), FIRST, "no gradient"),
    "rounded": (lambda: sandwich(lambda m, x: x.round()), FIRST, "only zeros"),
    "a dead ReLU": (
        lambda: sandwich(lambda m, x: x + m.fc(x).relu(), fc=linear(bias=-99)),
        MIDDLE,
        "only zeros",
    ),
    "two zeros in a product": (
        lambda: sandwich(lambda m, x: x + m.a * m.b * x.flip(2), a=gate(), b=gate()),
        ("middle.a", "middle.b"),
        "only zeros",
    ),
    "all of it": (
        lambda: Step(lambda m, x: m.fc(x).detach(), fc=linear()),
        ("fc.weight", "fc.bias"),
        "no gradient",
    ),
}

LIVE = {
    "behind a softmax": lambda: nn.Sequential(linear(), nn.Softmax(-1)),
    "before batch norm": lambda: nn.Sequential(nn.Conv1d(12, 4, 1), nn.BatchNorm1d(4)),
    "attention": lambda: sandwich(lambda m, x: m.attention(x, x, x)[0], attention=attention()),
    "LoRA": lambda: sandwich(lambda m, x: x + m.b(m.a(x)), a=linear(), b=linear(0, 0)),
    "three layers at zero": lambda: nn.Sequential(linear(), linear(0), nn.Tanh(), linear(0), linear(0)),
    "for training only": lambda: sandwich(lambda m, x: m.fc(x) if m.training else x, fc=linear()).eval(),
    "layer drop": lambda: sandwich(
        lambda m, x: x if m.training and torch.rand(()) < 0.99 else m.fc(x), fc=linear()
    ),
    "a mixture of experts": lambda: Sandwich(Experts()),
    "frozen and unused": lambda: sandwich(lambda m, x: x, fc=linear().requires_grad_(False)),
    "reentrant checkpoints": lambda: sandwich(
        lambda m, x: checkpoint(m.fc, x, use_reentrant=True), fc=linear()
    ),
    "other checkpoints": lambda: sandwich(lambda m, x: checkpoint(m.fc, x, use_reentrant=False), fc=linear()),
    "lazy": lambda: nn.LazyLinear(3),
}


@pytest.mark.parametrize("name", DEAD)
def test_dead_parameters_are_named(name):
    build, dead, words = DEAD[name]
    result = check("dead_parameters", build())
    assert (result.status, result.witness.parameters) == ("failed", dead)
    assert result.witness.module == {"never called": "middle.fc", "all of it": ""}.get(name, "middle")
    assert words in result.reason


@pytest.mark.parametrize("name", LIVE)
def test_parameters_that_training_would_reach_are_live_and_finite(name):
    results = verify(LIVE[name](), sequences(), checks=["dead_parameters", "finite"]).results
    assert [result.status for result in results.values()] == ["passed", "passed"]


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (nn.Embedding(10, D, sparse=True), tokens()),
        (nn.Linear(D, D, bias=False), torch.zeros(2, D)),
        (nn.Linear(D, D).half(), sequences().half()),
        (nn.Linear(D, D, dtype=torch.cfloat), sequences().cfloat()),
    ],
    ids=["sparse", "zeros", "half", "complex"],
)
def test_the_kind_of_input_or_gradient_raises_no_alarm(model, inputs):
    assert check("dead_parameters", model, inputs).status == check("finite", model, inputs).status == "passed"


def test_a_module_that_runs_without_gradients_is_named():
    model = sandwich(lambda m, x: x + torch.no_grad()(m.fc)(x), fc=linear())
    assert check("dead_parameters", model).reason.splitlines() == [
        "no gradient: middle.fc.weight, middle.fc.bias",
        "first at fault: middle.fc (Linear)",
    ]


def test_a_backward_pass_that_raises_is_a_failure():
    result = check("dead_parameters", sandwich(lambda m, x: x.sigmoid().add_(1)))
    assert result.status == "failed"
    assert "inplace operation" in result.reason


def test_gradients_outside_the_model_are_left_alone():
    outside = torch.ones(D, requires_grad=True)
    model = sandwich(lambda m, x: checkpoint(m.fc, x * outside, use_reentrant=True), fc=linear())
    assert verify(model, sequences()).ok
    assert outside.grad is None


@pytest.mark.parametrize(
    ("name", "model", "reason"),
    [
        ("dead_parameters", nn.ReLU(), "no trainable parameters"),
        (
            "dead_parameters",
            Step(lambda m, x: m.fc(x).argmax(-1), fc=linear()),
            "no output is a floating-point",
        ),
        ("finite", Step(lambda m, x: x.argmax(-1)), "no output is a floating-point"),
    ],
)
def test_a_check_that_cannot_see_is_skipped_with_the_reason(name, model, reason):
    result = check(name, model)
    assert result.status == "skipped"
    assert reason in result.reason


def masked_then_logged(m, x):
    return m.log(m.softmax(x + m.mask(x)))


@pytest.mark.parametrize(
    ("build", "module"),
    [
        (lambda: sandwich(lambda m, x: x.log()), "middle"),
        (lambda: sandwich(lambda m, x: (x * 1e3).exp()), "middle"),
        (lambda: sandwich(lambda m, x: m.fc(x.sqrt()), fc=linear()), "middle"),
        (lambda: Sandwich(linear(torch.nan)), "middle"),
        (
            lambda: sandwich(
                masked_then_logged,
                mask=Step(lambda m, x: torch.full(x.shape[1:], -torch.inf).triu(1)),
                softmax=nn.Softmax(-1),
                log=Step(lambda m, x: x.log()),
            ),
            "middle.log",
        ),
    ],
    ids=["log", "overflow", "before a child", "weights", "beside a mask"],
)
def test_an_output_that_is_not_finite_is_traced_to_its_module(build, module):
    model = build()
    witness = check("finite", model).witness
    assert witness.module == module
    assert not model(sequences())[witness.output_index].isfinite()


def test_an_input_that_is_not_finite_takes_the_blame():
    inputs = sequences()
    inputs[1, 2, 3] = torch.nan
    witness = check("finite", linear(), inputs).witness
    assert (witness.input, witness.input_index, witness.module) == ("input", (1, 2, 3), None)


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (lambda m, x: (x - x).sqrt(), "SqrtBackward0"),
        (lambda m, x: torch.where(x > 0, x.sqrt(), x), "SqrtBackward0"),
        (lambda m, x: (x / x.detach()).acos(), "AcosBackward0"),
    ],
)
def test_a_gradient_that_is_not_finite_is_traced_to_its_operation(function, operation):
    result = check("finite", sandwich(function))
    assert (result.witness.module, result.witness.parameters) == ("middle", FIRST)
    assert result.reason.endswith(f"middle (Step), in {operation}")


def test_without_parameters_the_gradients_of_the_inputs_count():
    assert check("finite", Step(lambda m, x: x.relu())).reason == "the outputs and the gradients"
    assert check("finite", Step(lambda m, x: (x * 0).sqrt())).witness.input == "input.0"


def test_a_parameter_inside_a_returned_distribution_is_live():
    def policy(m, x):
        return torch.distributions.Independent(torch.distributions.Normal(x, m.scale.exp()), 1), m.fc(x)

    assert check("dead_parameters", Step(policy, scale=gate(), fc=linear())).status == "passed"


@pytest.mark.parametrize("stride", [1, 8])
@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize(
    ("frames", "labels"),
    [
        (NeuralType(("B", "T", "D")), NeuralType(("B", "T"), LabelsType())),
        (spec("B T D"), spec("B U", LabelsType)),
        (spec("batch time d"), spec("batch target_len", dtype="int")),
    ],
)
def test_a_sound_ctc_loss_passes_on_generated_inputs(frames, labels, zero_infinity, stride):
    def ctc(m, x, x_lens, y, y_lens):
        scores = m.fc(x[:, ::stride]).log_softmax(-1).transpose(0, 1)
        return nn.functional.ctc_loss(scores, y, -(-x_lens // stride), y_lens, zero_infinity=zero_infinity)

    class Recogniser(Step):
        def forward(self, x, x_lens, y, y_lens):
            return super().forward(x, x_lens, y, y_lens)

    counts = spec(frames.dims[0].name or "B", LengthsType)
    types = {"x": frames, "x_lens": counts, "y": labels, "y_lens": counts}
    report = verify(Recogniser(ctc, fc=linear()), input_types=types, checks=["finite", "dead_parameters"])
    assert [result.status for result in report.results.values()] == ["passed", "passed"]


def test_parameters_from_inference_mode_are_not_called_dead():
    with torch.inference_mode():
        model = linear()
    assert check("dead_parameters", model).status == "skipped"


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x + (checkpoint(m.fc, x.detach(), use_reentrant=True) if m.training else m.fc(x)),
        lambda m, x: x if m.training else m.fc(x),
        lambda m, x: x + m.drop(m.fc(x)),
    ],
    ids=["a checkpoint", "a branch", "dropout of everything"],
)
def test_what_is_dead_in_training_only_is_dead(function, training):
    result = check("dead_parameters", sandwich(function, fc=linear(), drop=nn.Dropout(1.0)).train(training))
    assert result.witness.parameters == MIDDLE
    assert "in evaluation mode there is a gradient" in result.notes[0]


def test_a_model_that_needs_labels_to_train_is_judged_in_evaluation():
    result = check("dead_parameters", sandwich(lambda m, x: m.labels if m.training else x).eval())
    assert result.status == "passed"
    assert "judged in evaluation mode" in result.notes[0]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.extra = linear(), linear()

    def forward(self, x, labels=None):
        return {"loss": self.main(x).square().mean(), "extra": self.extra(x)}


@pytest.mark.parametrize(
    ("inputs", "types", "dead"),
    [
        (sequences(), {"loss": spec("", LossType)}, True),
        ((sequences(), tokens()), None, True),
        (sequences(), None, False),
    ],
    ids=["declared", "with labels", "perhaps one loss of several"],
)
def test_a_head_that_the_loss_leaves_out_is_dead(inputs, types, dead):
    witness = verify(TwoHeads(), inputs, output_types=types).results["dead_parameters"].witness
    assert (witness and witness.parameters) == (("extra.weight", "extra.bias") if dead else None)


ALLOWED = torch.arange(D) > 1


@pytest.mark.parametrize(
    ("function", "status"),
    [
        (lambda m, x: x.masked_fill(~ALLOWED, -torch.inf), "passed"),
        (lambda m, x: torch.where(ALLOWED, x, -torch.inf).log_softmax(-1), "passed"),
        (lambda m, x: x + ALLOWED.float().log(), "passed"),
        (lambda m, x: x.detach().relu().log(), "failed"),
        (lambda m, x: x.masked_fill(~ALLOWED, torch.inf), "failed"),
        (lambda m, x: x.masked_fill(x.isfinite(), -torch.inf), "failed"),
    ],
    ids=["filled", "chosen", "added", "log of 0", "plus infinity", "all of it"],
)
def test_scores_that_are_masked_with_minus_infinity_count_as_finite(function, status):
    assert check("finite", nn.Sequential(linear(), Step(function))).status == status
