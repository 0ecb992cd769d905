"""What a release pickled opens in every later one. Each folder holds the files of one release."""

import pickle
from pathlib import Path

import pytest
import torch
from probes import rejection
from stored import models_of_0_1_0

from neuraltypes import LogitsType

RELEASE = Path(__file__).with_name("0.1.0")


@pytest.fixture
def models():
    pytest.importorskip("lightning")
    return torch.load(RELEASE / "models.pt", weights_only=False)


def test_pickled_types_equal_new_ones():
    assert pickle.loads((RELEASE / "types.pickle").read_bytes()) == models_of_0_1_0.types()


@pytest.mark.parametrize("name", ["module", "frozen", "configured", "desc", "restored", "adapter"])
def test_a_pickled_model_gives_the_outputs_that_it_gave(models, name):
    model, output = models[name]
    torch.testing.assert_close(model(torch.ones(2, 3)), output)


def test_a_pickled_model_is_still_checked(models):
    model, _ = models["module"]
    assert model(torch.ones(2, 3)).neural_type.elements_type == LogitsType()
    assert rejection(model, torch.ones(2, 4)).port == "x"


@pytest.mark.parametrize("name", ["module", "frozen", "configured", "desc", "restored"])
def test_a_pickled_model_can_be_saved_and_restored(models, name, tmp_path):
    model, output = models[name]
    model.save_to(tmp_path / "model.nemo")
    torch.testing.assert_close(type(model).restore_from(tmp_path / "model.nemo")(torch.ones(2, 3)), output)
