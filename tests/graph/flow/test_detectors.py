"""Each rule on its bugs and on their sound look-alikes, in programs with no types."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from neuraltypes.graph.flow.detectors import alarms
from neuraltypes.graph.flow.engine import Engine

B, T, D, HEADS, V = 4, 6, 16, 2, 5


@pytest.fixture(autouse=True, params=["read at once", "read late, as from a GPU"])
def reading(request, monkeypatch, strictly):
    torch.manual_seed(0)
    if request.param != "read at once":
        monkeypatch.setattr(alarms, "is_on_cpu", lambda tensor: False)


def findings(program):
    found = []
    engine = Engine(found.append)
    engine.start()
    try:
        result = program()
        if isinstance(result, torch.Tensor) and result.requires_grad and not result.ndim:
            result.backward()
    finally:
        engine.stop()
    return found


def rules(program):
    return [finding.rule for finding in findings(program)]


def table(**cases):
    return pytest.mark.parametrize("program", cases.values(), ids=cases)


def project(x, width=V):
    return nn.Linear(x.shape[-1], width)(x)


def out(*shape):
    """What a layer gives for a batch."""
    return project(torch.randn(*shape[:-1], 3), shape[-1])


def labels(*shape):
    return torch.randint(V, shape or (B,))


def one_hot():
    return F.one_hot(labels(), V).float()


def bits(*shape):
    return (torch.arange(math.prod(shape)) % 2).float().view(shape).clone()


# Loss input


def written_softmax(x):
    return x.exp() / x.exp().sum(-1, keepdim=True)


def focal(scores, y):
    logprobs = scores.log_softmax(-1)
    return F.nll_loss((1 - logprobs.exp()) ** 2 * logprobs, y)


def picked_focal(scores, y):
    picked = -F.nll_loss(scores.softmax(-1), y, reduction="none")
    return (-((1 - picked) ** 2) * picked.log()).mean()


def mixture():
    weights = out(B, 3).softmax(-1).unsqueeze(-1)
    return F.nll_loss((weights * out(B, 3, V).softmax(-1)).sum(1).log(), labels())


def contrastive():
    scores = F.normalize(out(B, D)) @ F.normalize(out(B, D)).T / 0.07
    return F.cross_entropy(scores, torch.arange(B)) + F.nll_loss(scores.log_softmax(0).T, torch.arange(B))


def classes_last():
    tokens = torch.randint(V, (B, V + 1))
    return F.cross_entropy(nn.Embedding(V, V)(tokens[:, :-1]), tokens[:, 1:])


def buffered(activation):
    outputs = torch.zeros(B, T, V)
    for step in range(T):
        outputs[:, step] = activation(out(B, V))
    return outputs


def ctc(scores):
    return F.ctc_loss(scores, torch.randint(1, V, (B, 2)), [T] * B, [2] * B)


@table(
    softmax=lambda: F.cross_entropy(out(B, V).softmax(-1), labels()),
    softmax_then_views=lambda: F.cross_entropy(out(B, T, V).softmax(-1).float().view(-1, V), labels(B * T)),
    written_softmax=lambda: F.cross_entropy(written_softmax(out(B, V)), labels()),
    ensemble=lambda: F.cross_entropy((out(B, V).softmax(1) + out(B, V).softmax(1)) / 2, labels()),
    sigmoid=lambda: F.binary_cross_entropy_with_logits(out(B, 1).sigmoid().squeeze(1), bits(B)),
    sigmoids_in_a_buffer=lambda: F.binary_cross_entropy_with_logits(buffered(torch.sigmoid), bits(B, T, V)),
    sigmoid_twice=lambda: F.binary_cross_entropy(out(B, 1).sigmoid().sigmoid(), bits(B, 1)),
    softmax_twice=lambda: F.nll_loss(out(B, V).softmax(1).log_softmax(1), labels()),
    written_loss=lambda: -out(B, V).softmax(1).log_softmax(1).gather(1, labels(B, 1)).mean(),
    categorical=lambda: (
        -torch.distributions.Categorical(logits=out(B, V).softmax(1)).log_prob(labels()).sum()
    ),
    logits=lambda: F.nll_loss(out(B, V), labels()),
    logits_and_z_loss=lambda: F.nll_loss(z := out(B, V), labels()) + z.logsumexp(1).square().mean(),
    logits_unreduced=lambda: (F.nll_loss(out(B, V), labels(), reduction="none") * bits(B)).sum(),
    probabilities=lambda: F.nll_loss(out(B, V).softmax(1), labels()),
    sigmoids=lambda: F.nll_loss(F.logsigmoid(out(B, V)), labels()),
    over_the_batch=lambda: F.nll_loss(out(V, V).log_softmax(0), labels(V)),
    over_time=lambda: F.nll_loss(out(B, T, V).log_softmax(1).view(-1, V), labels(B * T)),
    ctc_of_logits=lambda: ctc(out(T, B, V)),
    ctc_over_the_batch=lambda: ctc(out(T, B, V).log_softmax(1)),
    kl_of_logits=lambda: F.kl_div(out(B, V), out(B, V).softmax(1), reduction="batchmean"),
    kl_of_probabilities=lambda: F.kl_div(out(B, V).softmax(1), out(B, V).softmax(1), reduction="sum"),
    kl_target=lambda: F.kl_div(
        out(B, V).log_softmax(1), out(B, V).softmax(1), reduction="sum", log_target=True
    ),
    soft_target_of_logits=lambda: F.cross_entropy(out(B, V), out(B, V).detach()),
    soft_target_with_classes_last=lambda: F.cross_entropy(out(B, T, V), F.one_hot(labels(B, T), V).float()),
    classes_last=classes_last,
    as_many_steps_as_classes=lambda: F.cross_entropy(out(B, V, V), labels(B, V)),
    written_sigmoid=lambda: F.binary_cross_entropy_with_logits(1 / (1 + (-out(B, 1)).exp()), bits(B, 1)),
    written_softmax_twice=lambda: -(one_hot() * written_softmax(out(B, V)).log_softmax(1)).sum(),
    twice_without_gradients=lambda: F.nll_loss(torch.rand(B, V).softmax(1).log_softmax(1), labels()),
    gathered_over_the_batch=lambda: -out(B, V).log_softmax(0).gather(1, labels(B, 1)).mean(),
    indexed_over_the_batch=lambda: -out(V, V).softmax(0).log()[range(V), labels(V)].mean(),
    one_hot_over_the_batch=lambda: -(out(B, V).log_softmax(0) * one_hot()).sum(),
    kl_over_the_batch=lambda: F.kl_div(out(B, V).log_softmax(0), out(B, V).softmax(0), reduction="sum"),
    one_class=lambda: F.cross_entropy(out(B, 1), bits(B, 1)),
    softmax_of_one_class=lambda: F.binary_cross_entropy(out(B, 1).softmax(1), bits(B, 1)),
    no_class_axis=lambda: F.cross_entropy(out(B, 1).squeeze(1), bits(B)),
)
def test_a_loss_that_gets_the_wrong_scores_is_found(program):
    assert rules(program) == ["loss input"]


@table(
    log_softmax_first=lambda: F.cross_entropy(out(B, V).log_softmax(1), labels()),
    logprobs_in_a_buffer=lambda: F.nll_loss(buffered(nn.LogSoftmax(1)).view(-1, V), labels(B * T)),
    log_of_softmax=lambda: F.nll_loss((out(B, V).softmax(1) + 1e-8).log(), labels()),
    written_log_softmax=lambda: F.nll_loss(written_softmax(out(B, V)).log(), labels()),
    focal=lambda: focal(out(B, V), labels()),
    picked_focal=lambda: picked_focal(out(B, V), labels()),
    weighted=lambda: F.nll_loss(out(B, V).log_softmax(1) * torch.rand(V), labels()),
    mixture=mixture,
    mixture_of_logs=lambda: F.nll_loss((out(B, 3, V).log_softmax(-1) - math.log(3)).logsumexp(1), labels()),
    contrastive=contrastive,
    bfloat16=lambda: F.nll_loss(out(B, 999).bfloat16().log_softmax(1).float().abs().neg(), labels()),
    some_classes=lambda: F.nll_loss(out(B, 2 * V).log_softmax(1)[:, :V], labels()),
    capped_logits=lambda: F.cross_entropy(30 * (out(B, V) / 7.5).sigmoid(), labels()),
    gated_logits=lambda: F.cross_entropy(out(B, V) * out(B, V).sigmoid(), labels()),
    zero_logits=lambda: F.cross_entropy(out(B, V) * 0, labels()),
    classes_first=lambda: F.cross_entropy(out(B, T, V).transpose(1, 2), labels(B, T)),
    span=lambda: F.cross_entropy(out(B, T, 2), torch.randint(T, (B, 2))),
    distillation=lambda: F.kl_div(
        (out(B, T, V) / 2).log_softmax(-1), out(B, T, V).softmax(-1), reduction="sum"
    ),
    heat_map=lambda: F.kl_div(out(B, 16).log_softmax(1).view(B, 4, 4), torch.rand(B, 4, 4), reduction="sum"),
    sharpened_target=lambda: F.cross_entropy(out(B, V), (out(B, V).softmax(1) / 0.1).softmax(1).detach()),
    router=lambda: F.mse_loss((out(B, 3).softmax(1).softmax(1) * out(B, 3)).sum(1), torch.rand(B)),
    fixed_experts=lambda: (out(B, 3).softmax(1).softmax(1)[..., None] * torch.rand(B, 3, V)).sum(),
    advantages=lambda: F.cross_entropy(out(B, V), one_hot() * -torch.rand(B, 1)),
    blank_penalty=lambda: ctc(out(T, B, V).log_softmax(2) - torch.eye(V)[0]),
    contrastive_columns=lambda: F.nll_loss((out(B, D) @ out(B, D).T).log_softmax(0), torch.arange(B)),
    ranked_list=lambda: F.cross_entropy(out(B, 1).squeeze(1), torch.rand(B).softmax(0)),
    written_span=lambda: -out(B, T, 2).log_softmax(1).gather(1, torch.randint(T, (B, 1, 2))).sum(),
    pooled_bag=lambda: F.cross_entropy((out(T, V).softmax(0) * out(T, V)).sum(0), labels()[0]),
    normalised_afterwards=lambda: F.nll_loss(z := out(B, V), labels()) + z.logsumexp(1).mean(),
    normalised_before=lambda: (z := out(B, V)).exp().sum(1).log().mean() + F.nll_loss(z, labels()),
    unlikelihood=lambda: F.nll_loss(torch.log1p(-out(B, V).softmax(1)), labels()),
    evidential=lambda: F.nll_loss((a := out(B, V).exp()).digamma() - a.sum(1, True).digamma(), labels()),
    summed_votes=lambda: F.nll_loss(out(B, T, V).log_softmax(-1).sum(1), labels()),
    last_batch_of_one=lambda: F.cross_entropy(out(1, D) @ out(1, D).T, torch.arange(1)),
    ctc=lambda: ctc(out(B, T, V).log_softmax(2).transpose(0, 1)),
)
def test_sound_losses_are_quiet(program):
    assert findings(program) == []


# Broadcast


def q_learning():
    target = torch.rand(B) + 0.9 * out(B, V).max(1, keepdim=True).values
    return F.smooth_l1_loss(out(B, V).gather(1, labels().unsqueeze(1)), target)


def distances():
    x, y = out(B, D), out(B, D)
    return (x.square().sum(1, keepdim=True) + y.square().sum(1) - 2 * x @ y.T).mean()


class Quantiles(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels = nn.Buffer(torch.rand(B))

    def forward(self, error):
        return (self.levels * error).mean()


def ranking():
    scores = out(B, 1)
    return F.softplus(scores - scores.squeeze(1)).mean()


@pytest.mark.filterwarnings("ignore:Using a target size")
@table(
    mse_loss=lambda: F.mse_loss(out(B, 1), torch.rand(B)),
    unsqueezed_target=lambda: F.l1_loss(out(B, 1).squeeze(), torch.rand(B).unsqueeze(1)),
    written=lambda: ((out(B, 1) - torch.rand(B)) ** 2).mean(),
    reversed=lambda: (torch.rand(B, 1) - out(B, 1).squeeze(1)).abs().sum(1).mean(),
    weights=lambda: (F.cross_entropy(out(B, V), labels(), reduction="none") * torch.rand(B, 1)).mean(),
    policy=lambda: -(out(B, V).log_softmax(1).gather(1, labels(B, 1)) * torch.rand(B)).mean(),
    accuracy=lambda: (out(B, V).argmax(1, keepdim=True) == labels()).float().mean(),
    segmentation=lambda: (nn.Conv2d(3, 1, 1)(torch.rand(B, 3, 5, 5)).sigmoid() * torch.rand(B, 5, 5)).sum(),
    likelihood=lambda: -torch.distributions.Normal(out(B, 1), 1).log_prob(torch.rand(B)).mean(),
    q_learning=q_learning,
    hinge=lambda: (1 - out(B, 1) * torch.randn(B).sign()).relu().mean(),
    ratio_of_policies=lambda: (out(B, 1) - out(B, 1).squeeze(1).detach()).exp().mean(),
    two_predictions=lambda: (out(B, 1) - out(B, 1).squeeze(1)).square().mean(),
    clipped_policy=lambda: torch.min(out(B, 1).exp() * torch.rand(B), out(B, 1) * torch.rand(B)).mean(),
    gaussian=lambda: F.gaussian_nll_loss(out(B, 1), torch.rand(B), out(B, 1).exp()),
    column_of_a_data_set=lambda: (out(B, 1).squeeze() - torch.rand(20).view(-1, 1)[:B]).abs().mean(),
    convolution=lambda: (nn.Conv2d(3, 1, 8)(torch.rand(B, 3, 8, 8)).view(-1, 1) - torch.rand(B)).sum(),
)
def test_a_column_that_is_broadcast_against_a_vector_is_found(program):
    assert set(rules(program)) == {"broadcast"}


@table(
    unsqueeze=lambda: (out(B, 1).squeeze(1).unsqueeze(1) - torch.rand(B)).square().mean(),
    none=lambda: (out(B, 2)[:, 0][:, None] - torch.rand(B)).relu().mean(),
    view=lambda: (labels().view(-1, 1) == labels()).float().mean(),
    both=lambda: (out(B, 1) - out(B, 1).T).sigmoid().mean(),
    distances=distances,
    ranking=ranking,
    logistic_ranking=lambda: -F.logsigmoid(out(B, 1) - out(B, 1).squeeze(1)).mean(),
    hinge_ranking=lambda: (1 - out(B, 1) + out(B, 1).squeeze(1)).clamp(min=0).mean(),
    kernel=lambda: (-((out(B, 1) - torch.rand(B)) ** 2) / 2).exp().mean(),
    energy_distance=lambda: 2 * ((x := out(B, 1)) - torch.rand(B)).abs().mean() - (x - x[:, 0]).abs().mean(),
    rows_and_columns=lambda: (project(x := torch.rand(B, B), 1) * x.std(0)).mean(),
    nearest=lambda: (out(B, 1) - torch.rand(B)).abs().min(1).values.mean(),
    frequencies=lambda: project((torch.rand(B, 1) * torch.rand(B)).sin()).mean(),
    quantiles=lambda: (out(B, 1) * torch.linspace(0, 1, B)).mean(),
    bias=lambda: (out(B, 1) + nn.Parameter(torch.rand(B))).mean(),
    positions=lambda: (torch.tensor([0, 1, 2, 3]) < labels(B, 1)).float().mean(),
    last_batch=lambda: [(out(size, 1) * torch.rand(B)).mean() for size in (B + 1, B)],
    buffer=lambda: Quantiles()(out(B, 1)),
    one_sample=lambda: (out(1, 1) - torch.rand(1)).mean(),
)
def test_pairwise_terms_are_quiet(program):
    assert findings(program) == []


# Scrambled axes


def attend(split, merge, steps=T, weigh=lambda scores: scores.softmax(-1)):
    x = out(B, steps, D)
    q, k, v = (split(project(x, D)) for _ in range(3))
    return project(merge(weigh(q @ k.mT) @ v)).sum()


def split_heads(x):
    return x.view(B, x.shape[1], HEADS, -1).transpose(1, 2)


def merge_heads(x):
    return x.transpose(1, 2).reshape(B, -1, D)


def language_model(batch_first, shifted=True):
    tokens = labels(B, T + 1)
    x = nn.Embedding(V, D)(tokens[:, :-1] if shifted else labels(B, T))
    x = x if shifted else x + nn.Embedding(T, D)(torch.arange(T))
    return nn.TransformerEncoderLayer(D, HEADS, D, batch_first=batch_first)(x)


def last_step(batch):
    return F.cross_entropy(project(nn.LSTM(3, D)(batch)[0][:, -1]), labels())


def time_first(steps=T, transposed=False, loss=F.cross_entropy):
    tokens = labels(B, steps + 1)
    scores = project(nn.GRU(D, D)(nn.Embedding(V, D)(tokens[:, :-1].T))[0])
    targets = tokens[:, 1:].T if transposed else tokens[:, 1:]
    return loss(scores.view(-1, V), targets.reshape(-1))


def heads_with_a_mask(repeat):
    q = split_heads(out(B, T, D)).reshape(B * HEADS, T, -1)
    return torch.bmm(q, q.mT).masked_fill(repeat(torch.rand(B, 1, T) < 0.1), -9e9)


def relative_shift():
    scores = F.pad(out(B, HEADS, T, 2 * T - 1), (1, 0)).view(B, HEADS, -1, T)
    return scores[:, :, 1:].view(B, HEADS, T, 2 * T - 1).softmax(-1)


def images(channels=3):
    return nn.Conv2d(3, channels, 1)(torch.rand(B, 3, 8, 8))


def stacked_frames():
    x = out(B, 16, 8)
    return project(x.reshape(B, x.size(1) // 2, -1))


@table(
    splitting_heads=lambda: attend(lambda x: x.view(B, HEADS, T, D // HEADS), merge_heads),
    merging_heads=lambda: attend(split_heads, lambda x: x.reshape(B, -1, D)),
    channels_last=lambda: project(images(6).view(B, 8 * 8, 6)),
    channels_last_with_constants=lambda: project(images(16).view(B, -1, 16)),
    channels_first=lambda: nn.Conv1d(D, 3, 1)(out(B, T, D).view(B, D, T)),
    time_first=lambda: nn.LSTM(D, 3)(out(B, T, D).view(T, B, D)),
    unflattening=lambda: project(project(out(B, T, D).view(-1, D)).view(T, B, V)),
    classes=lambda: F.cross_entropy(out(B, T, V).view(B, V, T), labels(B, T)),
    pixels=lambda: F.cross_entropy(images(V).view(-1, V), labels(B, 8, 8).view(-1)),
    patches=lambda: project(torch.rand(B, 3, 8, 8).reshape(B, 4, 48)),
    pixel_shuffle=lambda: F.mse_loss(images(12).view(B, 3, 16, 16), torch.rand(B, 3, 16, 16)),
    flattened_apart=time_first,
    flattened_apart_with_equal_sizes=lambda: time_first(steps=B),
    flattened_apart_for_gather=lambda: time_first(loss=lambda x, y: x.gather(1, y[:, None]).sum()),
    flattened_apart_for_indexing=lambda: time_first(loss=lambda x, y: x[torch.arange(len(y)), y].sum()),
    steps_in_a_loop=lambda: F.cross_entropy(torch.cat(out(B, T, V).unbind(1)), labels(B, T).view(-1)),
    repeated_mask=lambda: heads_with_a_mask(lambda mask: mask.repeat(HEADS, 1, 1)),
    heads_not_moved=lambda: F.scaled_dot_product_attention(*[out(B, T, D).view(B, T, HEADS, -1)] * 3),
    batch_first=lambda: last_step(torch.rand(B, T, 3)),
    batch_first_and_pooled=lambda: F.cross_entropy(nn.GRU(3, V)(torch.rand(B, T, 3))[0].mean(1), labels()),
    batch_first_from_a_loader=lambda: last_step(torch.utils.data.default_collate([*torch.rand(B, T, 3)])),
    batch_first_from_indices=lambda: last_step(torch.rand(20, T, 3)[torch.randperm(20)[:B]]),
    batch_first_with_shifted_tokens=lambda: language_model(batch_first=False),
    batch_first_with_positions=lambda: language_model(batch_first=False, shifted=False),
    splitting_as_many_heads_as_steps=lambda: attend(lambda x: x.view(B, 2, 2, -1), merge_heads, HEADS),
    merging_as_many_heads_as_steps=lambda: attend(split_heads, lambda x: x.reshape(B, -1, D), HEADS),
    pooling=lambda: out(B, T, D).view(B, D, T).mean(2),
    last_step=lambda: nn.GRU(3, D)(torch.rand(T, B, 3))[0].view(B, T, D)[:, -1],
    boxes=lambda: images(6).view(B, 8, 8, 6)[..., :4],
    written_error=lambda: out(B, T, 3).view(B, 3, T) - torch.rand(B, 3, T),
    flattened_apart_for_a_range=lambda: time_first(loss=lambda x, y: x[range(len(y)), y].sum()),
)
def test_scrambled_axes_are_found(program):
    assert set(rules(program)) == {"scrambled axes"}


@table(
    heads=lambda: attend(split_heads, merge_heads),
    as_many_heads_as_steps=lambda: attend(split_heads, merge_heads, HEADS),
    language_model=lambda: language_model(batch_first=True),
    heads_of_each_step=lambda: project(out(B, 8, 16).reshape(-1, 8)),
    statistics_of_groups=lambda: images(16).view(B, 8, -1).mean(-1),
    heads_in_the_batch=lambda: heads_with_a_mask(lambda mask: mask.repeat_interleave(HEADS, 0)),
    patches=lambda: project(images().view(B, 3, 2, 4, 2, 4).permute(0, 2, 4, 3, 5, 1).reshape(B, 4, 48)),
    pixel_shuffle=lambda: project(
        images(12).view(B, 3, 2, 2, 8, 8).permute(0, 1, 4, 2, 5, 3).reshape(B, 3, 16, 16)
    ),
    channel_shuffle=lambda: project(images(8).view(B, 2, 4, 8, 8).transpose(1, 2).reshape(B, 8, 8, 8)),
    groups=lambda: project(F.group_norm(images(16).view(B, 8, -1), 8).view(B, 16, 8, 8)),
    flattening=lambda: project(project(images().flatten(1), 48).view(B, 3, 4, 4)),
    stacked_frames=stacked_frames,
    unstacked_frames=lambda: project(out(B, T, D).reshape(B, 2 * T, D // 2)),
    relative_shift=relative_shift,
    capsules=lambda: nn.Parameter(torch.rand(V, 128, D, 8)) @ images(16).view(B, 1, -1, 8, 1).tanh(),
    capsules_in_an_einsum=lambda: torch.einsum(
        "bnd,cnde->bcne", images(6).view(B, -1, 6), nn.Parameter(torch.rand(V, 64, 6, D))
    ),
    as_many_frames_as_bins=lambda: [project(out(B, steps, 2 * T).view(B, -1, T)) for steps in (5, T)],
    merged_patches=lambda: project(out(64, 16).view(-1, 64)),
    heads_folded_into_the_batch=lambda: project(out(2, 4, 16).view(-1, 8)),
    tokens_cut_again=lambda: nn.Embedding(V, D)(labels(4, 12).view(-1, 8)),
    there_and_back=lambda: project(out(B, T, D).view(B, D, T).relu().view(B, T, D)),
    flattened_alike=lambda: time_first(transposed=True),
    flattened_alike_with_equal_sizes=lambda: time_first(steps=B, transposed=True),
    two_views=lambda: F.cross_entropy(torch.cat([out(B, V)] * 2), labels().repeat(2)),
    constants=lambda: out(B, T).view(-1) + torch.zeros(T, B).view(-1),
    weights=lambda: out(B, D) @ nn.Parameter(torch.rand(V, D)).view(D, V),
    mean_of_many_runs=lambda: F.mse_loss(nn.GRU(3, D)(torch.rand(T, B, 3))[0].mean(1), torch.rand(T, D)),
    groups_as_many_as_rows=lambda: F.layer_norm(out(B, 6, 3, 5).view(B, 3, -1), [30]).view(B, 6, 3, 5).sum(),
    time_first_data=lambda: F.cross_entropy(project(nn.LSTM(3, D)(torch.rand(T, B, 3))[0][-1]), labels()),
    tagging=lambda: F.cross_entropy(project(nn.GRU(3, D)(torch.rand(T, B, 3))[0]).view(-1, V), labels(T * B)),
)
def test_sound_reshapes_are_quiet(program):
    assert findings(program) == []


@pytest.mark.parametrize("dim", [0, 1, -2])
def test_attention_that_is_not_normalised_along_the_keys_is_found(dim):
    assert rules(lambda: attend(split_heads, merge_heads, weigh=lambda x: x.softmax(dim))) == ["meaning"]


@table(
    slots=lambda: attend(split_heads, merge_heads, weigh=lambda x: F.normalize(x.softmax(-2), 1, -1)),
    transposed=lambda: attend(split_heads, merge_heads, weigh=lambda x: x.softmax(-2).mT),
    talking_heads=lambda: attend(
        split_heads,
        merge_heads,
        weigh=lambda x: torch.einsum("bhij,hg->bgij", x.softmax(-1), nn.Parameter(torch.eye(HEADS))),
    ),
    clusters=lambda: out(B, T, T).softmax(-1).mT @ out(B, T, D),
)
def test_other_uses_of_a_softmax_in_a_product_are_quiet(program):
    assert findings(program) == []


# Attention mask


def causal():
    return torch.ones(T, T).tril()


def distance():
    return (torch.arange(T)[:, None] - torch.arange(T)).abs()


def present():
    return torch.arange(T) < torch.tensor([[T], [2], [3], [4]])


def written_attention(mask, after=lambda weights: weights):
    x = out(B, T, D)
    return after(mask(x @ x.mT / 4).softmax(-1)) @ x


def fused_attention(mask):
    return F.scaled_dot_product_attention(*[out(B, HEADS, T, D)] * 3, attn_mask=mask)


def layer(**masks):
    return nn.TransformerEncoderLayer(D, HEADS, D, batch_first=True)(out(B, T, D), **masks)


@table(
    fused=lambda: fused_attention(causal()),
    expanded=lambda: fused_attention(present().float()[:, None, None].expand(B, HEADS, T, T)),
    layer=lambda: layer(src_mask=1 - causal()),
    padding=lambda: layer(src_key_padding_mask=bits(B, T)),
    added=lambda: written_attention(lambda scores: scores + causal()),
    integers=lambda: written_attention(lambda scores: present().long()[:, None] + scores, F.dropout),
    causal_in_a_window=lambda: written_attention(lambda scores: scores + causal().triu(-2)),
    added_next_to_nothing=lambda: written_attention(lambda scores: scores + (1 - causal()) * -1e-9),
    chosen_from_zeros=lambda: written_attention(lambda s: torch.where(causal() == 1, s, torch.zeros_like(s))),
    multiplied=lambda: written_attention(lambda scores: scores * causal()),
    subtracted=lambda: written_attention(lambda scores: scores - (1 - causal())),
    chosen=lambda: written_attention(lambda scores: torch.where(causal() == 1, scores, 0.0)),
    not_in_place=lambda: written_attention(lambda s: (s.masked_fill(causal() == 0, -1e9), s)[1]),
    triangle=lambda: written_attention(torch.tril),
    wrong_sign=lambda: written_attention(lambda scores: scores.masked_fill(causal() == 0, 1e9)),
    no_weights=lambda: (torch.rand(T, D) @ torch.rand(D, T) + causal()).softmax(-1) @ torch.rand(T, D),
    written_softmax=lambda: written_softmax(out(T, D) @ out(T, D).T + causal()) @ out(T, D),
    inverted=lambda: written_attention(lambda scores: scores.masked_fill(causal() == 1, -1e9)),
    inverted_and_added=lambda: written_attention(lambda scores: scores + causal() * -1e9),
    inverted_choice=lambda: written_attention(lambda scores: torch.where(causal() == 0, scores, -1e9)),
    inverted_for_the_function=lambda: fused_attention(causal() == 0),
    inverted_padding=lambda: fused_attention(~present()[:, None, None]),
    filled_with_next_to_nothing=lambda: written_attention(
        lambda scores: scores.masked_fill(causal() == 0, -1e-9)
    ),
)
def test_a_mask_that_masks_nothing_is_found(program):
    assert rules(program) == ["attention mask"]


@table(
    boolean=lambda: fused_attention(causal().bool()),
    additive=lambda: fused_attention(causal().log()),
    padding=lambda: fused_attention(present()[:, None, None]),
    padding_at_the_start=lambda: fused_attention(present().flip(1)[:, None, None] & causal().bool()),
    chosen=lambda: written_attention(lambda scores: torch.where(causal() == 1, scores, -1e9)),
    padded_queries_at_the_start=lambda: fused_attention(~present()[1:2, None] & ~present()[1:2, :, None]),
    blank_queries=lambda: written_attention(lambda scores: scores.masked_fill(~present()[..., None], 0)),
    masked_elsewhere=lambda: written_attention(lambda s: (s.masked_fill(causal() == 0, -1e9).max(), s)[1]),
    cleaned=lambda: written_attention(lambda scores: scores.masked_fill(scores.isnan(), 0)),
    rectified=lambda: written_attention(lambda scores: torch.where(scores > 0, scores, 0)),
    own_position=lambda: written_attention(lambda scores: scores + torch.eye(T)),
    dropped_keys=lambda: written_attention(lambda scores: scores * torch.full_like(scores, 0.9).bernoulli()),
    distances=lambda: written_attention(lambda scores: scores.masked_fill(causal() == 0, 1e9) / -2),
    no_padding=lambda: fused_attention(torch.zeros(T, T)),
    layer=lambda: layer(src_mask=causal() == 0, src_key_padding_mask=bits(B, T).bool()),
    position_bias=lambda: fused_attention(torch.linspace(0, 1, T).expand(T, T)),
    bias_for_neighbours=lambda: fused_attention((distance() <= 1).float()),
    bias_for_the_previous_token=lambda: fused_attention(causal() * (distance() == 1)),
    bias_for_a_segment=lambda: fused_attention(torch.block_diag(torch.ones(2, 2), torch.ones(4, 4))),
    bias_for_a_global_token=lambda: fused_attention(F.pad(torch.zeros(T - 1, T - 1), (1, 0, 1, 0), value=1)),
    bias_for_edges=lambda: written_attention(lambda scores: scores + (torch.rand(B, T, T) > 0.5)),
    learnt_bias=lambda: written_attention(lambda scores: scores + nn.Parameter(causal())),
    large_negative=lambda: written_attention(lambda scores: scores + (1 - causal()) * -1e9),
    multiplied_and_shifted=lambda: written_attention(lambda scores: scores * causal() - 1e9 * (1 - causal())),
    masked_again=lambda: written_attention(
        lambda scores: scores * causal(), lambda weights: weights * causal()
    ),
    margin=lambda: F.cross_entropy(out(B, D) @ out(V, D).T + F.one_hot(labels(), V), labels()),
)
def test_additive_masks_and_biases_are_quiet(program):
    assert findings(program) == []


# Values


@pytest.mark.parametrize(
    ("program", "problem"),
    [
        (lambda: nn.Embedding(V, D)(torch.tensor([1, 7])), "index holds 7, but there are only 5 rows"),
        (lambda: nn.Embedding(V, D)(torch.tensor([1, -100])), "index holds -100"),
        (lambda: F.cross_entropy(out(2, V), torch.tensor([V, -100])), "target holds 5, but there are only 5"),
        (lambda: F.nll_loss(out(2, V), torch.tensor([0, -1])), "target holds -1"),
        (lambda: out(2, V).gather(1, torch.tensor([[0], [-100]])), "index holds -100"),
        (lambda: out(2, V)[:, torch.tensor([9])], "index holds 9"),
        (lambda: F.one_hot(torch.tensor([V]), V), "holds 5"),
    ],
)
def test_an_index_out_of_range_is_named_before_the_kernel_fails(program, problem):
    def failing():
        with pytest.raises((IndexError, RuntimeError)):
            program()

    [finding] = findings(failing)
    assert (finding.rule, problem in finding.problem) == ("values", True)


@table(
    signed_labels=lambda: F.binary_cross_entropy_with_logits(out(B, 1), 2 * bits(B, 1) - 1),
    blank_in_target=lambda: F.ctc_loss(out(T, 1, V).log_softmax(2), torch.tensor([[1, 0]]), [T], [2]),
    long_lengths=lambda: nn.utils.rnn.pack_padded_sequence(torch.rand(T + 1, 1, D)[:T], [T + 1]),
)
def test_values_that_torch_takes_in_silence_are_found(program):
    assert rules(program) == ["values"]


@table(
    ignored=lambda: F.cross_entropy(out(2, V), torch.tensor([1, -100])),
    ignored_by_choice=lambda: F.cross_entropy(out(2, V), torch.tensor([1, 255]), ignore_index=255),
    from_the_end=lambda: out(2, V)[:, torch.tensor([-1])],
    padded_target=lambda: F.ctc_loss(out(T, 1, V).log_softmax(2), torch.tensor([[1, 0]]), [T], [1]),
    masked_labels=lambda: F.binary_cross_entropy_with_logits(out(B, 1), -bits(B, 1), reduction="none"),
)
def test_ignored_labels_are_quiet(program):
    assert findings(program) == []


# Not finite


def with_a_hole():
    x = torch.rand(B, 3)
    return torch.from_numpy((x.numpy() * [1, 1, math.nan]).astype("float32"))


@pytest.mark.parametrize(
    ("program", "operation", "what"),
    [
        (lambda: project((out(B, V) - 9).sqrt()).mean(), "sqrt", "NaN"),
        (lambda: (out(B, V).relu().mul(0).log() * 0).sum(), "log", "-inf"),
        (lambda: written_softmax(out(B, V) + 999).mean(), "exp", "inf"),
        (lambda: (out(B, V).half() + 300).square().float().mean(), "square", "inf"),
        (lambda: out(B, V).sum() / bits(1).sum(), "div", "inf"),
        (
            lambda: written_attention(lambda s: s.masked_fill(causal() < 2, -math.inf) / 2).sum(),
            "softmax",
            "NaN",
        ),
        (lambda: written_attention(lambda s: s + (1 - causal()) * -math.inf).sum(), "mul", "NaN"),
        (lambda: project(with_a_hole()).mean(), "linear", "already holds NaN"),
        (lambda: F.cross_entropy(out(B, V), torch.full((B,), -100)).detach(), "cross_entropy", "NaN"),
    ],
)
def test_the_first_operation_that_spoils_the_loss_is_named(program, operation, what):
    [finding] = findings(program)
    assert (finding.rule, finding.problem.partition(":")[0]) == ("not finite", operation)
    assert f"{what}, and the loss" in finding.problem


@table(
    mask=lambda: written_attention(lambda scores: scores.masked_fill(causal() == 0, -math.inf)).sum(),
    log_of_a_mask=lambda: written_attention(lambda scores: scores + causal().log()).sum(),
    pipeline_stage=lambda: out(B, V).masked_fill(bits(V) == 0, -math.inf).backward(torch.ones(B, V)),
    cleaned=lambda: project(with_a_hole().nan_to_num()).mean(),
    cleaned_loss=lambda: F.cross_entropy(out(B, V), torch.full((B,), -100)).detach().nan_to_num(),
    skipped_loss=lambda: F.cross_entropy(torch.rand(B, V), torch.full((B,), -100)).isnan(),
    only_logged=lambda: (out(B, V).sum() / 0, out(B, V).mean())[1],
    large_in_sum=lambda: (out(B, 999).half() + 999).mean(),
    scaled=lambda: (out(B, V).half().mean() + 9) * torch.tensor(60000.0).half(),
)
def test_what_does_not_reach_the_loss_is_quiet(program):
    assert findings(program) == []


# Randomness in evaluation


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.registered, self.listed = function, nn.Dropout(), [nn.Dropout()]

    def forward(self, x):
        return self.function(self, x)


def evaluated(function):
    with torch.no_grad():
        return nn.Sequential(nn.Linear(D, D), Applies(function)).eval()(torch.rand(B, T, D))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.dropout(x, 0.1),
        lambda m, x: torch.dropout(x, 0.1, True),
        lambda m, x: F.dropout1d(x),
        lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
        lambda m, x: nn.Dropout(0.1)(x),
        lambda m, x: m.listed[0](x),
        lambda m, x: x * (torch.rand_like(x) > 0.1) / 0.9,
        lambda m, x: x * x.new_empty(B, 1, 1).bernoulli_(0.9).div_(0.9),
        lambda m, x: x / 0.9 * (0.9 + torch.rand(B, 1, 1)).floor(),
    ],
)
def test_dropout_in_evaluation_mode_is_found(function):
    assert [(each.rule, each.module) for each in findings(lambda: evaluated(function))] == [
        ("randomness in evaluation", "1")
    ]


@table(
    switched=lambda: evaluated(lambda m, x: F.dropout(m.registered(x), 0.1, m.training)),
    no_rate=lambda: evaluated(lambda m, x: F.dropout(x, 0.0)),
    monte_carlo=lambda: evaluated(lambda m, x: m.registered.train()(x)),
    noise=lambda: evaluated(lambda m, x: x + x.exp() * torch.randn_like(x) * torch.rand_like(x)),
    samples=lambda: evaluated(lambda m, x: x * torch.bernoulli(x.sigmoid())),
    asked_for=lambda: evaluated(lambda m, x: F.dropout(x, 0.5, training=True)),
    masked_loss=lambda: evaluated(lambda m, x: (x - 1).square().mean(-1) * (torch.rand(B, T) > 0.5)),
    exploration=lambda: evaluated(lambda m, x: torch.where(torch.rand(B, T) < 0.1, 0, x.argmax(-1))),
    masked_tokens=lambda: evaluated(lambda m, x: x * (torch.rand(B, T, 1) > 0.5)),
    outside=lambda: torch.multinomial(F.dropout(evaluated(lambda m, x: x))[0].softmax(-1), 1),
    training=lambda: Applies(lambda m, x: F.dropout(m.listed[0](x)))(out(B, D)),
)
def test_sampling_and_dropout_in_training_are_quiet(program):
    assert findings(program) == []


def test_a_nan_is_found_in_a_backward_pass_that_starts_from_a_loss_for_each_sample():
    [finding] = findings(lambda: (out(B, V) - 9).log().sum(1).backward(torch.ones(B)))
    assert finding.problem.startswith("log: is the first to give NaN")


@pytest.mark.parametrize(("port", "shift"), [("input", (2, 0)), ("target", (0, -2))])
def test_a_value_that_binary_cross_entropy_refuses_is_named_before_its_kernel_fails(port, shift):
    def program():
        with pytest.raises(RuntimeError):
            F.binary_cross_entropy(torch.rand(B) + shift[0], torch.rand(B) + shift[1])

    [finding] = findings(program)
    assert finding.problem == f"binary_cross_entropy: {port} is not a probability"
