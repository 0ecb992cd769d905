"""Whole training recipes of the usual kinds: each is quiet and unchanged, and its planted bugs are found."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from loops import Net, mlp, rules_of, sgd, train, watched
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn.attention.flex_attention import flex_attention
from torch.optim import AdamW, swa_utils


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


class Block(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug, self.norm = bug, nn.LayerNorm(12)
        self.split, self.merge = nn.Linear(12, 36), nn.Linear(12, 12)
        self.register_buffer("causal", torch.ones(1, 1, 7, 7).tril())

    def forward(self, x):
        batch, time, width = x.shape
        q, k, v = (y.view(batch, time, 3, 4).transpose(1, 2) for y in self.split(self.norm(x)).split(12, 2))
        if self.bug == "attention mask":
            y = F.scaled_dot_product_attention(q, k, v, self.causal)
        else:
            scores = (q @ k.transpose(-2, -1) / 2).masked_fill(self.causal == 0, -math.inf)
            y = (
                F.dropout(scores.softmax(-1), 0.1, self.training or self.bug == "randomness in evaluation")
                @ v
            )
        y = y if self.bug == "scrambled axes" else y.transpose(1, 2)
        return x + self.merge(y.contiguous().view(batch, time, width))


class LanguageModel(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.tokens, self.positions, self.head = nn.Embedding(11, 12), nn.Embedding(7, 12), nn.Linear(12, 11)
        self.blocks = (list if bug == "not optimised" else nn.ModuleList)([Block(bug), Block(bug)])
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(7))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def language_model(bug=None):
    model, losses = LanguageModel(bug), []
    groups = [[each for each in model.parameters() if each.ndim == rank] for rank in (1, 2)]
    optimizer = AdamW([{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}])

    def loss():
        text = torch.randint(11, (5, 8))
        with torch.autocast("cpu"):
            return F.cross_entropy(model(text[:, :-1]).view(-1, 11), text[:, 1:].reshape(-1))

    for step in range(1, 7):
        for _ in range(2):
            (loss() / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if bug != "stale gradient":
            optimizer.zero_grad()
        if step % 5 == 0:
            with torch.no_grad():
                model.eval()
                losses.append(loss().item())
                model.train()
    return losses


def wasserstein_gan(bug=None):
    generator, critic, losses = mlp(), nn.Sequential(mlp(), nn.Linear(4, 1)), []
    for_generator, for_critic = AdamW(generator.parameters()), AdamW(critic.parameters())
    for step in range(10):
        real, fake, mix = torch.randn(8, 4), generator(torch.randn(8, 4)).detach(), torch.rand(8, 1)
        between = (mix * real + (1 - mix) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        if bug != "stale gradient":
            critic.zero_grad()
        (critic(fake).mean() - critic(real).mean() + penalty).backward()
        for_critic.step()
        if step % 3 == 2:
            fake = generator(torch.randn(8, 4))
            losses.append(
                update(for_generator, -critic(fake.detach() if bug == "no gradient" else fake).mean())
            )
    return losses


def actor_critic(bug=None):
    actor, critic, losses = mlp(), nn.Sequential(mlp(), nn.Linear(4, 1)), []
    optimizer = sgd(actor) if bug == "not optimised" else sgd(actor, critic)
    for _ in range(2):
        states = torch.randn(20, 4)
        with torch.no_grad():
            actions = torch.stack([Categorical(logits=actor(state)).sample() for state in states])
            before, returns = Categorical(logits=actor(states)).log_prob(actions), torch.randn(20)
        for _ in range(2):
            policy, values = Categorical(logits=actor(states)), critic(states)
            advantages = returns - (values if bug == "broadcast" else values.squeeze(1))
            ratio, fixed = (policy.log_prob(actions) - before).exp(), advantages.detach()
            gain = torch.min(ratio * fixed, ratio.clamp(0.8, 1.2) * fixed).mean()
            losses.append(update(optimizer, advantages.square().mean() - gain - policy.entropy().mean() / 99))
    return losses


def soft_actor_critic(bug=None):
    actor, critic, warmth = mlp(), nn.Linear(6, 1), torch.zeros(1, requires_grad=True)
    target, optimizers, losses = copy.deepcopy(critic), [sgd(critic), sgd(actor), sgd(warmth)], []

    def act(states):
        mean, spread = actor(states).chunk(2, -1)
        policy = Normal(mean, spread.exp())
        action = policy.sample() if bug == "no gradient" else policy.rsample()
        return torch.cat([states, action.tanh()], 1), policy.log_prob(action).sum(-1, keepdim=True)

    for _ in range(4):
        with torch.no_grad():
            wanted = torch.randn(8, 1) + 0.9 * target(act(torch.randn(8, 4))[0])
        losses.append(update(optimizers[0], F.mse_loss(critic(torch.randn(8, 6)), wanted)))
        pairs, logs = act(torch.randn(8, 4))
        update(optimizers[1], -critic(pairs).mean())
        update(optimizers[2], -(warmth * (logs.detach() + 1)).mean())
        for average, parameter in zip(target.parameters(), critic.parameters(), strict=True):
            average.data.lerp_(parameter.data, 0.01)
    return losses


def diffusion(bug=None):
    def forward(self, inputs):
        x, times = inputs
        angles = times[:, None] * torch.logspace(0, -2, 2)[None]
        code = self.time(torch.cat([angles.sin(), angles.cos()], -1))[..., None, None]
        return self.out(F.silu(self.norm(self.inner(x) + (0 if bug == "no gradient" else code))))

    parts = {"inner": nn.Conv2d(1, 4, 3, padding=1), "norm": nn.GroupNorm(2, 4), "out": nn.Conv2d(4, 1, 1)}
    model = Net(forward, time=mlp(), **parts)
    nn.init.zeros_(model.out.weight)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn())
    optimizer, kept, losses = AdamW(model.parameters()), (1 - torch.linspace(1e-4, 0.2, 9)).cumprod(0), []
    for _ in range(4):
        times, (images, noise) = torch.randint(9, (6,)), torch.randn(2, 6, 1, 6, 6)
        share = kept[times].view(-1, 1, 1, 1)
        noisy = share.sqrt() * images + (1 - share).sqrt() * noise
        losses.append(update(optimizer, F.mse_loss(model((noisy, times)), noise)))
        average.update_parameters(model)
    return [*losses, average.eval()((noise, times)).sum().item()]


def low_rank_adaptation(bug=None):
    def forward(self, x):
        return self.base(x) + F.dropout(x, 0.1, self.training) @ self.down @ self.up

    model = mlp().requires_grad_(False).eval()
    up = torch.zeros(2, 4, requires_grad=True)
    up = up if bug == "not optimised" else nn.Parameter(up)
    model[0] = Net(forward, base=model[0], down=nn.Parameter(torch.randn(4, 2)), up=up)
    return train(model, AdamW(model.parameters()))


def distillation(bug=None):
    teacher = mlp(nn.Dropout()).eval()

    def loss(student):
        x = torch.randn(8, 4)
        scores, soft = student(x), (teacher(x) / 2).softmax(-1)
        logs = (scores / 2).softmax(-1) if bug == "loss input" else (scores / 2).log_softmax(-1)
        return 4 * F.kl_div(logs, soft, reduction="batchmean") + F.cross_entropy(scores, x.argmax(-1))

    return train(mlp(), loss=loss)


def meta_learning():
    def loss(model):
        weights = dict(model.named_parameters())
        error = lambda: torch.func.functional_call(model, weights, torch.randn(8, 4)).square().mean()  # noqa: E731
        slopes = torch.autograd.grad(error(), [*weights.values()], create_graph=True)
        weights = {name: weights[name] - 0.1 * slope for name, slope in zip(weights, slopes, strict=True)}
        return error()

    return train(mlp(), loss=loss)


def reptile():
    outer, losses = sgd(model := mlp()), []
    for _ in range(5):
        losses += train(learner := copy.deepcopy(model), steps=2)
        for parameter, learned in zip(model.parameters(), learner.parameters(), strict=True):
            parameter.grad = (parameter - learned).detach()
        outer.step()
    return losses


def federated_averaging():
    server, losses = mlp(), []
    for _ in range(4):
        clients = [copy.deepcopy(server) for _ in range(3)]
        for client in clients:
            distance = lambda client: sum(  # noqa: E731
                (a - b).square().sum() for a, b in zip(client.parameters(), server.parameters(), strict=True)
            )
            losses += train(client, steps=2, loss=lambda m: m(torch.randn(8, 4)).mean() + distance(m))  # noqa: B023
        states = [client.state_dict() for client in clients]
        server.load_state_dict({key: sum(each[key] for each in states) / 3 for key in states[0]})
    return losses


def physics():
    model = Net(lambda self, x: self.body(x), body=mlp(), points=torch.rand(8, 4, requires_grad=True))

    def loss(model):
        (slope,) = torch.autograd.grad(model(model.points).sum(), model.points, create_graph=True)
        return (slope - model(model.points)).square().mean()

    return train(model, loss=loss)


def sharpness_aware():
    optimizer, losses = sgd(model := mlp()), []
    for x in torch.randn(4, 8, 4):
        model(x).square().mean().backward()
        shifts = {each: 0.05 * each.grad for each in model.parameters()}
        for each, shift in shifts.items():
            each.data += shift
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        for each, shift in shifts.items():
            each.data -= shift
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def vector_quantisation(bug=None):
    def forward(self, x):
        z = self.encoder(x)
        nearest = self.codes(torch.cdist(z, self.codes.weight).argmin(1))
        passed = nearest if bug == "no gradient" else z + (nearest - z).detach()
        return F.mse_loss(self.decoder(passed), x) + F.mse_loss(nearest, z.detach())

    model = Net(forward, encoder=mlp(), decoder=mlp(), codes=nn.Embedding(6, 4))
    return train(model, loss=lambda model: model(torch.randn(8, 4)))


def recurrence(bug=None):
    cell, head, state, losses = nn.GRUCell(4, 4), nn.Linear(4, 1), torch.zeros(8, 4), []
    optimizer = sgd(head) if bug == "not optimised" else sgd(cell, head)
    for _ in range(3):
        state = state.detach()
        for x in torch.randn(20, 8, 4):
            state = cell(x, state)
        losses.append(update(optimizer, head(state).square().mean()))
    return losses


def continual_learning():
    optimizer, importance = sgd(model := mlp()), 0
    losses = train(model, optimizer, 2)
    for x in torch.randn(5, 4):
        model.eval().zero_grad()
        model(x).log_softmax(-1)[0].backward()
        importance += model[0].weight.grad.square()
    penalty = lambda model: (importance * model[0].weight.square()).sum()  # noqa: E731
    return losses + train(model.train(), loss=lambda model: model(torch.randn(8, 4)).mean() + penalty(model))


def branching():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.left(x), lambda x: self.right(x), (x,))

    return train(Net(forward, left=nn.Linear(4, 4), right=nn.Linear(4, 4)), steps=2)


def flexible_attention():
    def loss(model):
        x = torch.randn(1, 1, 4, 4)
        with torch.no_grad():
            target = flex_attention(x, x, x, lambda score, batch, head, query, key: score + query - key)
        return F.mse_loss(model(x), target)

    return train(mlp(), steps=2, loss=loss)


def exporting_between_steps():
    optimizer = sgd(model := mlp())
    losses = train(model, optimizer, 1)
    x = torch.ones(2, 4)
    copies = [torch.export.export(model, (x,), strict=strict).module() for strict in (False, True)]
    losses += [each(x).sum().item() for each in (*copies, torch.fx.symbolic_trace(model))]
    return losses + train(model, optimizer, 2)


RECIPES = {
    language_model: [
        "attention mask",
        "scrambled axes",
        "randomness in evaluation",
        "not optimised",
        "stale gradient",
    ],
    wasserstein_gan: ["stale gradient", "no gradient"],
    actor_critic: ["not optimised", "broadcast"],
    soft_actor_critic: ["no gradient"],
    diffusion: ["no gradient"],
    low_rank_adaptation: ["not optimised"],
    distillation: ["loss input"],
    vector_quantisation: ["no gradient"],
    recurrence: ["not optimised"],
    meta_learning: [],
    reptile: [],
    federated_averaging: [],
    physics: [],
    sharpness_aware: [],
    continual_learning: [],
    branching: [],
    flexible_attention: [],
    exporting_between_steps: [],
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_sound_recipe_is_quiet_and_unchanged(recipe):
    losses = []
    assert [finding.message for finding in watched(lambda: losses.extend(recipe())).findings] == []
    torch.manual_seed(0)
    assert losses == recipe() != []


@pytest.mark.parametrize(("recipe", "bug"), [(recipe, bug) for recipe in RECIPES for bug in RECIPES[recipe]])
def test_a_planted_bug_is_found_by_its_rule(recipe, bug):
    found = {*rules_of(watched(lambda: recipe(bug)))}
    if (recipe, bug) == (language_model, "not optimised"):  # `eval()` misses a plain list too.
        found.remove("randomness in evaluation")
    assert found == {bug}
