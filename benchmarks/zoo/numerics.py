"""NaNs, indices out of range, and randomness in evaluation."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.zoo.program import (
    STEPS,
    Attention,
    B,
    D,
    Program,
    T,
    V,
    bug,
    classes,
    features,
    merged,
    perceptron,
    sgd,
    sound,
)


@bug("not finite")
def the_logarithm_of_zero(bug):
    return Program(
        perceptron(V, nn.ReLU()), features(), lambda out: -(out if bug else out + 1e-3).log().mean()
    )


@bug("not finite")
def the_gradient_of_a_root_at_zero(bug):
    def loss(points):
        squares = (points[:, None] - points[None]).square().sum(-1)
        return (squares if bug else squares + 1e-6).sqrt().mean()

    return Program(perceptron(), features(), loss)


@bug("not finite")
def a_nan_in_the_branch_that_where_drops(bug):
    def loss(out):
        return torch.where(out > 0, (out if bug else out.clamp(min=1e-3)).sqrt(), 0).mean()

    return Program(perceptron(), features(), loss)


@bug("not finite")
def a_row_that_is_masked_whole(bug):
    class Model(Attention):
        def forward(self, input_ids):
            q, k, v = self.project(input_ids)
            later = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(0 if bug else 1)
            return self.head(merged((q @ k.mT).masked_fill(later, -torch.inf).softmax(-1) @ v))

    return Program(Model(), {"input_ids": classes(B, T)})


@bug("not finite")
def an_overflow_in_a_softmax_by_hand(bug):
    def loss(out):
        scores = out / 0.001
        return (scores.exp().sum(-1).log() if bug else scores.logsumexp(-1)).mean() * 1e-3

    return Program(perceptron(), features(), loss)


@bug("not finite")
def a_mean_over_no_labels(bug):
    valid = torch.ones(B, V).index_fill(0, torch.tensor(2), 0)

    def loss(out):
        counts = valid.sum(1)
        return ((out.square() * valid).sum(1) / (counts if bug else counts.clamp(min=1))).mean()

    return Program(perceptron(), features(), loss)


@sound("not finite")
def classes_ruled_out_by_minus_infinity():
    y, banned = torch.randint(1, V, (B,)), torch.arange(V) == 0
    return Program(
        perceptron(), features(), lambda out: F.cross_entropy(out.masked_fill(banned, -torch.inf), y)
    )


@sound("not finite")
def missing_targets_that_are_left_out():
    y = torch.randn(B, V).index_fill(1, torch.tensor(3), torch.nan)
    return Program(perceptron(), features(), lambda out: F.mse_loss(out[~y.isnan()], y[~y.isnan()]))


@sound("not finite")
def steps_that_a_gradient_scaler_skips():
    model, inputs, y = perceptron(), features(), classes()

    def loop():
        optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=2.0**21)
        for _ in range(2 * STEPS):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.cross_entropy(model(**inputs), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    return Program(model, inputs, loop=loop)


@bug("values")
def labels_that_count_from_one(bug):
    y = torch.arange(V - B, V) + bug
    return Program(perceptron(), features(), lambda out: F.cross_entropy(out, y))


@bug("values")
def a_token_added_without_resizing_the_embedding(bug):
    ids = classes(B, T).index_fill(1, torch.tensor(0), V)
    return Program(nn.Embedding(V if bug else V + 1, D), {"input": ids})


@sound("values")
def ignored_labels():
    y = classes().index_fill(0, torch.tensor(1), -100)
    return Program(perceptron(), features(), lambda out: F.cross_entropy(out, y))


@bug("randomness in evaluation")
def functional_dropout_without_the_mode(bug):
    class Model(nn.Linear):
        def forward(self, input):
            return super().forward(F.dropout(input, 0.2) if bug else F.dropout(input, 0.2, self.training))

    return Program(Model(D, V), features())


@bug("randomness in evaluation")
def attention_dropout_without_the_mode(bug):
    class Model(Attention):
        def forward(self, input_ids):
            rate = 0.2 if bug or self.training else 0.0
            return self.head(merged(F.scaled_dot_product_attention(*self.project(input_ids), dropout_p=rate)))

    return Program(Model(), {"input_ids": classes(B, T)})


@bug("randomness in evaluation")
def a_dropout_layer_built_inside_forward(bug):
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(D, V)
            self.drop = nn.Dropout(0.3)

        def forward(self, input):
            return super().forward((nn.Dropout(0.3) if bug else self.drop)(input))

    return Program(Model(), features())


@sound("randomness in evaluation")
def sampling_from_the_output():
    def loss(logits):
        return F.cross_entropy(logits, torch.multinomial(logits.softmax(-1), 1).squeeze(1))

    return Program(perceptron(V, nn.Dropout(0.1)), features(), loss)
