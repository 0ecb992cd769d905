"""`watch` around other people's models: it finds nothing in sound ones, and changes nothing."""

import random

import numpy as np
import pytest
import torch
from benchmarks.zoo import real
from loops import rules_of, watched
from peers.architectures import ARCHITECTURES


def seeded(name):
    """NeMo's and wav2vec2's augmentations draw from these two."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return real.PROGRAMS[name]()


def assert_quiet_and_unchanged(name):
    losses = []
    report = watched(lambda: losses.extend(seeded(name)))
    assert [finding.message for finding in report.findings] == []
    assert report.watched_steps == [1, 2, 3]
    assert losses == seeded(name) != []


@pytest.mark.parametrize("name", [name for name in real.PROGRAMS if name.startswith("transformers")])
def test_a_transformers_model_is_quiet_and_unchanged(name):
    assert_quiet_and_unchanged(name)


@pytest.mark.parametrize("state", ["unpatched", "patched"])
@pytest.mark.parametrize("name", [name for name in real.PROGRAMS if name.startswith("NeMo")])
def test_a_conformer_is_quiet_and_unchanged(request, state, name):
    request.getfixturevalue(state)(assert_quiet_and_unchanged, name)


def test_the_vision_layers_that_llava_skips_are_found_and_autograd_agrees():
    model = ARCHITECTURES["llava"]().train()
    optimizer = torch.optim.SGD(model.parameters())

    def program():
        for _ in range(3):
            optimizer.zero_grad()
            model(**real.captions()).loss.backward()
            optimizer.step()

    report = watched(program)
    unreached = [name for name, parameter in model.named_parameters() if parameter.grad is None]
    assert rules_of(report) == ["no gradient"]
    assert f"reaches {len(unreached)} parameters" in report.findings[0].problem
    assert all(name.startswith(f"{report.findings[0].module}.") for name in unreached)
