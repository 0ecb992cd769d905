from types import SimpleNamespace

import pytest
import torch
from torch import nn
from verification.zoo import D, Sandwich, sandwich, sequences

from neuraltypes import verify


def check(model, **options):
    report = verify(model, sequences(), checks="registered_parameters", **options)
    return report.results["registered_parameters"]


def layer():
    return nn.Linear(D, D, bias=False)


def on_first_use(m, x):
    if not hasattr(m, "late"):
        m.late = layer()
    return m.late(x)


BUGS = {
    "a list": (lambda m, x: m.part[0](x), lambda: [layer()], "middle.part[0].weight"),
    "a dict": (
        lambda m, x: m.part["a"](x),
        lambda: {"a": nn.Sequential(layer())},
        "middle.part['a'].0.weight",
    ),
    "an object": (lambda m, x: m.part.fc(x), lambda: SimpleNamespace(fc=layer()), "middle.part.fc.weight"),
    "a bare tensor": (lambda m, x: x * m.part, lambda: torch.ones(D, requires_grad=True), "middle.part"),
    "a parameter that was cast": (
        lambda m, x: x * m.part,
        lambda: nn.Parameter(torch.ones(D, dtype=torch.double)).float(),
        "middle.part",
    ),
    "made in forward": (lambda m, x: layer()(x), list, "a parameter of shape [8, 8] in middle (Step)"),
    "made on first use": (on_first_use, list, "middle.late.weight"),
    "for training only": (
        lambda m, x: m.part[0](x) if m.training else x,
        lambda: [layer()],
        "middle.part[0].weight",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_what_the_state_dict_lacks_is_named_with_the_module_that_uses_it(bug):
    function, part, name = BUGS[bug]
    witness = check(sandwich(function, part=part()).eval()).witness
    assert witness.parameters == (name,)
    assert witness.module.partition(".")[0] == "middle"


def tied():
    model = Sandwich(layer())
    model.middle.weight = model.first[0].weight
    return model


SOUND = {
    "a module list": lambda: sandwich(lambda m, x: m.part[0](x), part=nn.ModuleList([layer()])),
    "a list of registered layers": lambda: sandwich(lambda m, x: m.part[0](x), fc=(fc := layer()), part=[fc]),
    "a frozen teacher": lambda: sandwich(lambda m, x: m.part[0](x), part=[layer().requires_grad_(False)]),
    "a teacher without gradients": lambda: sandwich(
        lambda m, x: x + torch.no_grad()(m.part[0])(x), part=[layer()]
    ),
    "an activation that needs a gradient": lambda: sandwich(lambda m, x: x.detach().requires_grad_() * 2),
    "tied weights": tied,
    "weight norm": lambda: Sandwich(nn.utils.parametrizations.weight_norm(layer())),
    "a lazy layer": lambda: Sandwich(nn.LazyLinear(D)),
    "an RNN": lambda: sandwich(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(D, D)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes(name):
    assert check(SOUND[name]()).status == "passed"


def test_one_accepted_layer_does_not_hide_another():
    model = sandwich(lambda m, x: m.part[0](m.part[1](x)), part=[layer(), layer()])
    assert check(model, accept="middle.part[0]").witness.parameters == ("middle.part[1].weight",)
    assert check(model, accept="middle.part").status == "passed"
