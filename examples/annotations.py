"""Declare tensors in annotations: named sizes, dtypes, meaning and records, with no other library."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from neuraltypes import AudioSignal, LengthsType, NeuralTypeError, spec, typecheck
from torch import Tensor

# To mypy and to editors these are plain tensors.
Audio = Annotated[Tensor, spec("B T", AudioSignal(16_000), dtype="float")]
TelephoneAudio = Annotated[Tensor, spec("B T_telephone", AudioSignal(8_000), dtype="float")]
Lengths = Annotated[Tensor, spec("B", LengthsType, dtype="int")]


@typecheck  # on a dataclass, this checks construction
@dataclass
class Batch:
    audio: Audio
    lengths: Lengths


class Frames(NamedTuple):
    """A shape can do arithmetic on other sizes, and on the arguments of the call."""

    samples: Annotated[Tensor, spec("B T//{size} {size}", dtype="float")]
    counts: Lengths


@typecheck  # B and T are bound once, for the fields of both records
def frame(batch: Batch, size: int) -> Frames:
    return Frames(batch.audio.unfold(1, size, size), batch.lengths // size)


@typecheck  # every element of a list is checked; `_` lets their lengths differ
def collate(clips: list[Annotated[Tensor, spec("_", dtype="float")]]) -> Batch:
    lengths = torch.tensor([len(clip) for clip in clips])
    return Batch(torch.nn.utils.rnn.pad_sequence(clips, batch_first=True), lengths)


@typecheck  # the result carries its sample rate to the next typed call
def downsample(audio: Audio) -> TelephoneAudio:
    return audio[:, ::2]


def show(mistake: Callable[[], object]) -> None:
    try:
        mistake()
    except NeuralTypeError as error:
        print(f"\n{error}")


def main() -> None:
    batch = collate([torch.randn(16_000), torch.randn(12_000)])
    frames = frame(batch, size=400)
    print(f"{list(batch.audio.shape)} samples make {list(frames.samples.shape)} frames")

    show(lambda: collate([torch.randn(16_000), torch.zeros(12_000, dtype=torch.int16)]))  # a dtype
    show(lambda: Batch(batch.audio, batch.lengths[:1]))  # a size
    show(lambda: downsample(downsample(batch.audio)))  # a meaning


if __name__ == "__main__":
    main()
