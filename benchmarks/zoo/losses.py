"""Losses that are given the wrong thing, or that broadcast."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.zoo.program import B, D, Program, T, V, bug, classes, features, perceptron, sound


@bug("loss input")
def softmax_before_cross_entropy(bug):
    y = classes()
    model = perceptron(V, nn.Softmax(dim=1) if bug else nn.Identity())
    return Program(model, features(), lambda scores: nn.CrossEntropyLoss()(scores, y))


@bug("loss input")
def softmax_then_a_cast_and_a_view(bug):
    y = classes(B, T)
    model = perceptron(V, nn.Softmax(dim=-1) if bug else nn.Identity())
    return Program(
        model,
        {"input": torch.randn(B, T, D)},
        lambda out: F.cross_entropy(out.float().view(-1, V), y.view(-1)),
    )


@bug("loss input")
def sigmoid_before_a_loss_with_logits(bug):
    y = torch.rand(B).round()
    model = perceptron(1, nn.Sigmoid() if bug else nn.Identity())
    return Program(model, features(), lambda out: F.binary_cross_entropy_with_logits(out.squeeze(1), y))


@bug("loss input")
def logits_into_nll_loss(bug):
    y = classes()
    model = perceptron(V, nn.Identity() if bug else nn.LogSoftmax(dim=1))
    return Program(model, features(), lambda out: F.nll_loss(out, y))


@bug("loss input")
def probabilities_into_nll_loss(bug):
    y = classes()
    model = perceptron(V, nn.Softmax(dim=1) if bug else nn.LogSoftmax(dim=1))
    return Program(model, features(), lambda out: nn.NLLLoss()(out, y))


@bug("loss input")
def log_softmax_over_the_batch(bug):
    y = classes()
    return Program(perceptron(), features(), lambda out: F.nll_loss(out.log_softmax(0 if bug else 1), y))


@bug("loss input")
def logits_into_ctc(bug):
    targets, lengths = torch.randint(1, V, (B, 3)), (torch.full((B,), T), torch.full((B,), 3))

    def loss(logits):
        return F.ctc_loss((logits if bug else logits.log_softmax(-1)).transpose(0, 1), targets, *lengths)

    return Program(perceptron(), {"input": torch.randn(B, T, D)}, loss)


@bug("loss input")
def probabilities_into_kl_div(bug):
    teacher = torch.randn(B, V).softmax(-1)
    normalise = F.softmax if bug else F.log_softmax
    return Program(
        perceptron(),
        features(),
        lambda out: F.kl_div(normalise(out / 2, dim=-1), teacher, reduction="batchmean"),
    )


@bug("loss input")
def softmax_before_log_softmax(bug):
    y = classes()
    model = perceptron(V, nn.Softmax(dim=1) if bug else nn.Identity())
    return Program(model, features(), lambda out: F.nll_loss(F.log_softmax(out, dim=1), y))


@sound("loss input")
def log_softmax_before_cross_entropy():
    y = classes()
    return Program(perceptron(V, nn.LogSoftmax(dim=1)), features(), lambda out: F.cross_entropy(out, y))


@sound("loss input")
def focal_loss():
    y = classes()

    def loss(logits):
        log_p = logits.log_softmax(-1)
        return F.nll_loss((1 - log_p.exp()) ** 2 * log_p, y)

    return Program(perceptron(), features(), loss)


@sound("loss input")
def class_weights_multiplied_in():
    y, weights = classes(), torch.rand(V) + 0.5
    return Program(perceptron(), features(), lambda out: F.nll_loss(out.log_softmax(-1) * weights, y))


@sound("loss input")
def mixture_of_softmaxes():
    y = classes()

    def loss(out):
        prior, experts = out[:, :3].softmax(-1), out[:, 3:].reshape(B, 3, V).softmax(-1)
        return F.nll_loss(((prior[..., None] * experts).sum(1) + 1e-8).log(), y)

    return Program(perceptron(3 + 3 * V), features(), loss)


@sound("loss input")
def in_batch_contrastive_loss():
    def loss(out):
        first, second = (F.normalize(half, dim=-1) for half in out.chunk(2, dim=-1))
        similarity, pairs = first @ second.T / 0.1, torch.arange(B)
        return F.cross_entropy(similarity, pairs) + F.cross_entropy(similarity.T, pairs)

    return Program(perceptron(), features(), loss)


@sound("loss input")
def soft_targets_from_a_softmax():
    teacher = torch.randn(B, V)
    return Program(perceptron(), features(), lambda out: F.cross_entropy(out, teacher.softmax(-1)))


@sound("loss input")
def sigmoid_before_plain_binary_cross_entropy():
    y = torch.rand(B, V).round()
    return Program(perceptron(V, nn.Sigmoid()), features(), lambda out: F.binary_cross_entropy(out, y))


@bug("broadcast")
def a_column_against_a_row_in_mse_loss(bug):
    y = torch.randn(B)
    return Program(perceptron(1), features(), lambda out: F.mse_loss(out if bug else out.squeeze(1), y))


@bug("broadcast")
def a_column_minus_a_row(bug):
    y = torch.randn(B)
    return Program(perceptron(1), features(), lambda out: ((out if bug else out[:, 0]) - y).abs().mean())


@bug("broadcast")
def advantages_times_log_probabilities(bug):
    actions, returns = classes(B, 1), torch.randn(B)

    def loss(out):
        chosen = out.log_softmax(-1).gather(1, actions)
        return -((chosen if bug else chosen.squeeze(1)) * returns).mean()

    return Program(perceptron(), features(), loss)


@bug("broadcast")
def rewards_plus_next_values(bug):
    rewards, later, actions = torch.randn(B, 1), torch.randn(B, V), classes(B, 1)

    def loss(values):
        target = rewards + 0.9 * later.max(dim=1, keepdim=not bug).values
        return (values.gather(1, actions) - target).square().mean()

    return Program(perceptron(), features(), loss)


@sound("broadcast")
def pairwise_ranking():
    y = torch.randn(B)

    def loss(out):
        scores = out.squeeze(1)
        return F.softplus(-(scores[:, None] - scores) * (y.unsqueeze(1) - y).sign()).mean()

    return Program(perceptron(1), features(), loss)


@sound("broadcast")
def pairwise_distances():
    y = classes()

    def loss(points):
        norms = points.square().sum(1)
        distances = norms.view(-1, 1) + norms.view(1, -1) - 2 * points @ points.T
        return (distances * (y.view(-1, 1) == y)).mean() + F.relu(1 - distances).mean()

    return Program(perceptron(), features(), loss)


@sound("broadcast")
def rows_divided_by_their_norms():
    return Program(perceptron(B), features(), lambda out: (out / out.norm(dim=1, keepdim=True))[:, 0].mean())


@bug("wrong number")
def labels_that_are_not_shifted(bug):
    ids = classes(B, T)
    model = nn.Sequential(nn.Embedding(V, D), nn.Linear(D, V))
    labels = ids[:, :-1] if bug else ids[:, 1:]
    return Program(model, {"input": ids}, lambda out: F.cross_entropy(out[:, :-1].mT, labels))


@bug("wrong number")
def padding_counted_in_the_loss(bug):
    labels = classes(B, T) * (torch.arange(T) < 6)
    ignored = -100 if bug else 0
    return Program(
        perceptron(),
        {"input": torch.randn(B, T, D)},
        lambda out: F.cross_entropy(out.mT, labels, ignore_index=ignored),
    )


@bug("wrong number")
def a_penalty_with_the_wrong_sign(bug):
    def loss(out):
        mean, log_variance = out.chunk(2, dim=1)
        divergence = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).mean()
        return (mean - 1).square().mean() + (-divergence if bug else divergence)

    return Program(perceptron(), features(), loss)
