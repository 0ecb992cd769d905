"""Small models and training loops, for the tests of `watch`."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn

import neuraltypes
from neuraltypes import NeuralTypeWarning


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 4), *(middle or [nn.Tanh()]), nn.Linear(4, 4))


def loss_of(model, device="cpu"):
    return F.mse_loss(model(torch.randn(8, 4, device=device)), torch.randn(8, 4, device=device))


def sgd(*parts, **options):
    parameters = [p for part in parts for p in (part.parameters() if isinstance(part, nn.Module) else [part])]
    return torch.optim.SGD(parameters, lr=0.05, **options)


def train(model, optimizer=None, steps=4, loss=loss_of):
    optimizer = optimizer or sgd(model)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss(model)
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses


class Net(nn.Module):
    """A module with the given parts, whose forward pass is `function(self, x)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def watched(program, **options):
    """Run `program` under `watch`, and return the report. There must be one warning for each finding."""
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NeuralTypeWarning)
        with neuraltypes.watch(**options) as report:
            program()
    warned = [each for each in caught if each.category is NeuralTypeWarning]
    assert sorted(f"{each.filename}:{each.lineno}" for each in warned) == sorted(
        finding.location for finding in report.findings
    )
    return report


def rules_of(report):
    return sorted(finding.rule for finding in report.findings)


def is_watching():
    """Tell whether this thread's operations are being followed now."""
    return any(
        "neuraltypes" in type(mode).__module__ for mode in torch.overrides._get_current_function_mode_stack()
    )
