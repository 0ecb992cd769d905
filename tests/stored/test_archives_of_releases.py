"""Every archive that a release wrote opens in each later one. Never write these files again."""

from pathlib import Path

import pytest
import torch
from models.networks import Child, everything
from stored.models_of_0_2_0 import Tagger, projector, tagger

from neuraltypes import Model
from neuraltypes.models.describing import describe_archive

STORED = Path(__file__).parent


def test_an_archive_of_format_version_1_opens():
    path = STORED / "0.1.0" / "format_version_1.nemo"
    model = Model.restore_from(path)
    assert (type(model), model.cfg.name, model.words) == (Child, "größe ${kept}", ["ja", "nein"])
    assert (model.part.width, Path(model.part.path).read_text()) == (1, "part")
    assert model.linear.weight.tolist() == [[0, 1], [2, 3]]
    assert describe_archive(path).format_version == 1


@pytest.mark.parametrize("suffix", ["nemo", "safetensors"])
def test_an_archive_of_format_version_2_opens(suffix, tmp_path, monkeypatch):
    path, saved = STORED / "0.2.0" / f"format_version_2.{suffix}", tagger(tmp_path)
    monkeypatch.setattr(Tagger.__init__, "__defaults__", (0.5,))
    model = Model.restore_from(path)
    assert (everything(model), repr(model)) == (everything(saved), repr(saved))
    for name in "words", "options", "scale", "extras", "rate", "best":
        assert repr(getattr(model, name)) == repr(getattr(saved, name))
    assert describe_archive(path).format_version == 2


@pytest.mark.parametrize("suffix", ["nemo", "safetensors"])
def test_an_archive_with_plain_tensors_functions_and_reordered_layers_opens(suffix):
    model, x = Model.restore_from(STORED / "0.2.0" / f"attributes.{suffix}"), torch.eye(3, 2)
    torch.testing.assert_close(model(x), projector()(x))
