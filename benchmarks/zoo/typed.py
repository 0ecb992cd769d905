"""Bugs that show only against declared types."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.zoo.program import B, D, Program, T, V, bug, classes, features, perceptron, sound
from neuraltypes import (
    AudioSignal,
    ElementType,
    LengthsType,
    LogitsType,
    LogprobsType,
    ProbsType,
    spec,
    typecheck,
)


class Head(nn.Linear):
    @typecheck
    def forward(self, input) -> Annotated[Tensor, spec("B V", LogitsType)]:
        return super().forward(input)


@typecheck
def entropy(log_p: Annotated[Tensor, spec("B V", LogprobsType)]):
    return -(log_p.exp() * log_p).sum(-1).mean()


@bug("meaning")
def logits_for_log_probabilities(bug):
    return Program(Head(D, V), features(), lambda out: entropy(out if bug else out.log_softmax(-1)))


@bug("meaning")
def logits_for_log_probabilities_after_a_cast_and_a_slice(bug):
    def loss(out):
        return entropy((out if bug else out.log_softmax(-1)).double()[1:].contiguous())

    return Program(Head(D, V), features(), loss)


@bug("meaning")
def audio_at_the_wrong_rate_after_mean_removal(bug):
    @typecheck
    def load(samples) -> Annotated[Tensor, spec("B T", AudioSignal(freq=8000 if bug else 16000))]:
        return samples.clone()

    class Encoder(nn.Conv1d):
        @typecheck
        def forward(self, audio: Annotated[Tensor, spec("B T", AudioSignal(freq=16000))]):
            return super().forward(audio[:, None])

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = Encoder(1, D, 8, 4)

        def forward(self, samples):
            audio = load(samples)
            return self.encoder(audio - audio.mean(-1, keepdim=True))

    return Program(Model(), {"samples": torch.rand(B, 64) - 0.5})


@bug("meaning")
def batch_first_states_into_a_time_first_layer(bug):
    class Embed(nn.Embedding):
        @typecheck
        def forward(self, ids: Annotated[Tensor, spec("B T")]) -> Annotated[Tensor, spec("B T D")]:
            return super().forward(ids)

    class Recurrent(nn.GRU):
        @typecheck
        def forward(self, x: Annotated[Tensor, spec("T B D")]):
            return super().forward(x)[1][0]

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.mix, self.recur = Embed(V, D), nn.Linear(D, D), Recurrent(D, V)

        def forward(self, input_ids):
            x = F.gelu(self.mix(self.embed(input_ids)))
            return self.recur(x if bug else x.transpose(0, 1))

    return Program(Model(), {"input_ids": classes(B, T)})


@bug("meaning")
def lengths_of_another_batch_size(bug):
    @typecheck
    def per_step(scores: Annotated[Tensor, spec("B V")], lengths: Annotated[Tensor, spec("B", LengthsType)]):
        return (scores.square().sum(-1) / lengths).mean()

    lengths = torch.randint(1, V, (1 if bug else B,))
    return Program(perceptron(), features(), lambda out: per_step(out, lengths))


@sound("meaning")
def a_function_that_renames_what_it_computes():
    class Margins(ElementType): ...

    @typecheck
    def margins(
        logits: Annotated[Tensor, spec("B V", LogitsType)],
    ) -> Annotated[Tensor, spec("B V", Margins)]:
        return logits - logits.amax(-1, keepdim=True)

    @typecheck
    def hinge(x: Annotated[Tensor, spec("B V", Margins)]):
        return F.relu(1 + x).mean()

    return Program(Head(D, V), features(), lambda out: hinge(margins(out)))


@sound("meaning")
def log_probabilities_by_hand():
    return Program(Head(D, V), features(), lambda out: entropy(out - out.logsumexp(-1, keepdim=True)))


@bug("values")
def lengths_from_before_the_subsampling(bug):
    class Encoder(nn.Conv1d):
        @typecheck
        def forward(
            self, frames: Annotated[Tensor, spec("B D T")], lengths: Annotated[Tensor, spec("B", LengthsType)]
        ) -> tuple[Annotated[Tensor, spec("B D T//2")], Annotated[Tensor, spec("B", LengthsType)]]:
            return super().forward(frames), lengths if bug else lengths // 2

    def loss(encoded):
        states, lengths = encoded
        return (states * (torch.arange(T // 2) < lengths[:, None, None])).square().mean()

    inputs = {"frames": torch.randn(B, D, T), "lengths": torch.linspace(T, T // 2, B).long()}
    return Program(Encoder(D, D, 2, 2), inputs, loss)


@typecheck
def brier(p: Annotated[Tensor, spec("B V", ProbsType)], y: Annotated[Tensor, spec("B")]):
    return (p - F.one_hot(y, V)).square().mean()


@bug("values")
def scores_from_untyped_code_taken_for_probabilities(bug):
    y = classes()
    return Program(perceptron(), features(), lambda out: brier(out if bug else out.softmax(-1), y))


@sound("values")
def probabilities_rounded_to_half_precision():
    y = classes()
    return Program(perceptron(), features(), lambda out: brier(out.bfloat16().softmax(-1), y))
