import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from verification.zoo import D, Sandwich, Step, sandwich, sequences

from neuraltypes import verify


def check(model):
    return verify(model, sequences().to(next(model.parameters())), checks="determinism").results[
        "determinism"
    ]


def averaging(m, x):
    m.mean = 0.9 * m.mean + 0.1 * x.mean()
    return x - m.mean * torch.arange(D).to(x)


class AlwaysTraining(nn.Dropout):
    def train(self, mode=True):
        return self


BUGS = {
    "functional dropout": lambda: sandwich(lambda m, x: F.dropout(x, 0.1)),
    "attention dropout": lambda: sandwich(
        lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
    ),
    "dropout in a plain list": lambda: sandwich(lambda m, x: m.layers[0](x), layers=[nn.Dropout()]),
    "dropout that ignores eval": lambda: Sandwich(AlwaysTraining()),
    "layer drop": lambda: sandwich(lambda m, x: x if random.random() < 0.3 else -x),
    "a running mean": lambda: sandwich(averaging, mean=0),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_and_its_module_named(bug, training, dtype):
    result = check(BUGS[bug]().to(dtype).train(training))
    assert (result.status, result.witness.module, result.witness.output) == ("failed", "middle", "output")


def unordered(m, x):
    """Rounds in another way each time, whatever the seed, as a kernel with atomic additions does."""
    return x * (1 + 1e-7 * (next(m.calls) % 3))


SOUND = {
    "dropout": lambda: Sandwich(nn.Dropout()),
    "batch norm": lambda: Sandwich(nn.BatchNorm1d(12)),
    "spectral norm": lambda: Sandwich(nn.utils.parametrizations.spectral_norm(nn.Linear(D, D))),
    "a number that is drawn and not used": lambda: sandwich(lambda m, x: x * (torch.rand(()) < 2)),
    "rounding": lambda: sandwich(unordered, calls=itertools.count()),
    "NaN": lambda: sandwich(lambda m, x: x.log()),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes(name):
    assert check(SOUND[name]()).status == "passed"


def test_weights_that_eval_merges_are_whole_again_for_the_next_check():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data *= 1 if mode else torch.nan
            return super().train(mode)

    assert verify(Merging(D, D), sequences(), checks=["determinism", "finite"]).ok


def test_outputs_of_another_shape_differ():
    model = Step(lambda m, x: m.fc(x)[:, : random.randint(1, 9)], fc=nn.Linear(D, D))
    assert "of shape" in check(model).reason
