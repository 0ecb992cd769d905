"""Checked data sets and collation in `DataLoader` workers."""

import multiprocessing
from typing import Annotated

import pytest
import torch
from probes import rejection, tag_of
from tagger import FEATURES, Tagger, Unchecked, train
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset
from workers import ROOT

from neuraltypes import LengthsType, LogitsType, NeuralType, SpectrogramType, Typing, spec, typecheck


class Clips(Dataset, Typing):
    def __init__(self, *widths, elements=SpectrogramType):
        self.widths = widths
        self.output_types = {"clip": NeuralType(("T", "D"), elements())}

    def __len__(self):
        return len(self.widths)

    @typecheck()
    def __getitem__(self, index):
        return torch.full((index + 1, self.widths[index]), index / 4)


@typecheck
def collate(
    clips: list[Annotated[Tensor, spec("_ D", SpectrogramType)]],
) -> tuple[Annotated[Tensor, spec("B T D", SpectrogramType)], Annotated[Tensor, spec("B", LengthsType)]]:
    return pad_sequence(clips, batch_first=True), torch.tensor([len(clip) for clip in clips])


@pytest.fixture(params=["fork", "spawn"])
def loader(request, monkeypatch):
    if request.param not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {request.param}")
    monkeypatch.syspath_prepend(ROOT)
    return lambda clips: DataLoader(
        clips, 2, collate_fn=collate, num_workers=1, multiprocessing_context=request.param, timeout=120
    )


def test_batches_arrive_untagged_and_train_as_unchecked_ones_do(loader):
    clips = Clips(*[FEATURES] * 4)
    local = list(DataLoader(clips, 2, collate_fn=collate))  # So the worker inherits plans that are in use.
    remote = list(loader(clips))
    assert tag_of(local[0][0]) is spec("B T D", SpectrogramType)
    assert tag_of(remote[0][0]) is None
    assert train(Tagger(), remote) == train(Unchecked(), local)


def test_a_worker_checks_sizes_and_goes_on_after_an_error(loader):
    batches = iter(loader(Clips(3, 4, 3, 3)))
    assert "clips[1]" in str(rejection(next, batches))
    assert [padded.shape for padded, _ in batches] == [(2, 4, 3)]


def test_a_worker_checks_tags(loader):
    batches = iter(loader(Clips(3, 3, elements=LogitsType)))
    assert "LogitsType" in str(rejection(next, batches))
    assert not list(batches)
