"""Our safetensors files are ordinary ones to the library, and we load the library's."""

import pytest
import safetensors.torch
import torch
from models.networks import Net, assert_same_weights, everything
from torch import nn

from neuraltypes import NeuralModule
from neuraltypes.models.describing import TensorInfo, describe_archive
from neuraltypes.models.errors import ArchiveError, UntrustedError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a model.safetensors"


class Tied(NeuralModule):
    def __init__(self, vocabulary=None):
        super().__init__()
        self.register_artifact("vocabulary", vocabulary)
        self.head, self.embedding, self.norm = nn.Linear(80, 90), nn.Embedding(90, 80), nn.BatchNorm1d(2)
        self.head.weight = self.embedding.weight
        self.register_buffer("table", torch.arange(3.0), persistent=False)


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_the_library_loads_our_file_strictly(backend, vocabulary, path):
    model, other = Tied(vocabulary), Tied()
    model.save_to(path)
    safetensors.torch.load_model(other, path, strict=True, backend=backend)
    assert_same_weights(other, model)
    assert list(path.parent.glob("a model*")) == [path]


def test_an_ordinary_model_is_saved_and_restored_without_pickle(path, monkeypatch):
    monkeypatch.delattr(torch, "save")
    monkeypatch.delattr(torch, "load")
    (model := Tied()).save_to(path)
    assert everything(Tied.restore_from(path)) == everything(model)


def test_we_load_the_librarys_file_though_it_drops_tied_names(path):
    model, other = Tied(), Tied()
    safetensors.torch.save_model(model, path)
    other.load_weights(path)
    assert_same_weights(other, model)
    with pytest.raises(ArchiveError, match=r"holds weights but no config.*load_weights"):
        Tied.restore_from(path)
    assert_same_weights(Tied.restore_from(path, {"vocabulary": None}), model)
    info = describe_archive(path)
    assert (info.model_class, info.config, info.container) == (None, {}, "safetensors")
    assert info.tensors["head.bias"] == TensorInfo((90,), torch.float32)


def test_an_artifact_that_the_header_has_no_room_for_is_still_inside(vocabulary, path, monkeypatch):
    monkeypatch.setattr("neuraltypes.archives.safetensors_file._EMBEDDED_BYTES", 0)
    Net({"width": 2, "vocabulary": vocabulary}).save_to(path)
    vocabulary.unlink()
    assert Net.restore_from(path).words == ["ja", "nein"]
    assert b"ja nein" in path.read_bytes()
    assert list(describe_archive(path).tensors) == ["linear.weight", "linear.bias"]


def test_the_content_tells_the_format_whatever_the_name(path):
    model, tar = Tied(), path.with_suffix(".nemo")
    model.save_to(tar)
    model.save_to(path)
    for file in path.rename(path.with_suffix(".bin")), tar.rename(path):
        assert_same_weights(Tied.restore_from(file), model)


@pytest.mark.parametrize("size", [9, 300, -1])
def test_a_file_that_is_cut_short_says_so(size, path):
    Tied().save_to(path)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ArchiveError, match=r"a model\.safetensors is cut short"):
        Tied.restore_from(path)


def test_a_member_that_leads_outside_is_refused(path):
    safetensors.torch.save_file({}, path, {"neuraltypes/../words.txt": ""})
    with pytest.raises(UntrustedError, match="points outside"):
        Tied.restore_from(path)
