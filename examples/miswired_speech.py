"""A 24-layer speech recogniser with a fault that tags alone miss. It draws the picture in the README:

neuraltypes check examples/miswired_speech.py:Recogniser --graph docs/flow.svg
"""

from typing import Annotated

from neuraltypes import (
    EncodedRepresentation,
    LogitsType,
    LogprobsType,
    PredictionsType,
    SpectrogramType,
    spec,
    trace,
    typecheck,
)
from torch import Tensor, nn

Spectrogram = Annotated[Tensor, spec("B D T", SpectrogramType)]
Hidden = Annotated[Tensor, spec("B T D", EncodedRepresentation)]
Logits = Annotated[Tensor, spec("B T V", LogitsType)]
Logprobs = Annotated[Tensor, spec("B T V", LogprobsType)]
Letters = Annotated[Tensor, spec("B T", PredictionsType)]


class Block(nn.Linear):
    @typecheck
    def forward(self, x: Hidden) -> Hidden:
        return x.add(super().forward(x).tanh(), alpha=0.1)


class Head(nn.Linear):
    @typecheck
    def forward(self, x: Hidden) -> Logits:
        return super().forward(x)


@typecheck
def decode(logprobs: Logprobs) -> Letters:
    """The likeliest letter of each frame, or the blank where none has a probability over a half."""
    best, letters = logprobs.max(-1)
    return letters.where(best.exp() > 0.5, 0)


class Recogniser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.front = nn.Conv1d(80, 64, 1)
        self.blocks = nn.Sequential(*(Block(64, 64) for _ in range(24)))
        self.head = Head(64, 29)

    @typecheck
    def forward(self, audio: Spectrogram) -> Letters:
        logits = self.head(self.blocks(self.front(audio).mT))
        return decode(logits.float() / 0.8)  # The fault: a log_softmax is missing.


if __name__ == "__main__":
    print(trace(Recogniser()))
