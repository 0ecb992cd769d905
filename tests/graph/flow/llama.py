"""A small Llama, typed as a careful user would: grouped queries, rotary positions, a gated feed-forward."""

from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from neuraltypes import LabelsType, LogitsType, LossType, spec, typecheck

VOCABULARY, WIDTH, HEADS, GROUPS = 50, 32, 4, 2
Tokens = Annotated[Tensor, spec("B T", LabelsType)]
Hidden = Annotated[Tensor, spec("B T D")]
Heads = Annotated[Tensor, spec("B heads T E")]
Logits = Annotated[Tensor, spec("B T V", LogitsType)]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    @typecheck
    def forward(self, x: Hidden) -> Hidden:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x)


@typecheck
def rotated(x: Heads, angles: Annotated[Tensor, spec("T F")]) -> Heads:
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(3)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        narrow = WIDTH * GROUPS // HEADS
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, each) for each in (WIDTH, narrow, narrow, WIDTH))

    def split(self, x):
        return x.view(*x.shape[:2], -1, WIDTH // HEADS).transpose(1, 2)

    def merge(self, x):
        return x.transpose(1, 2).flatten(2)

    @typecheck
    def forward(self, x: Hidden, angles: Annotated[Tensor, spec("T F")]) -> Hidden:
        q, k, v = (self.split(layer(x)) for layer in (self.q, self.k, self.v))
        q, k = rotated(q, angles), rotated(k, angles)
        k, v = (each.repeat_interleave(HEADS // GROUPS, 1) for each in (k, v))
        return self.out(self.merge(F.scaled_dot_product_attention(q, k, v, is_causal=True)))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)

    @typecheck
    def forward(self, x: Hidden) -> Hidden:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.attention = Norm(), Attention()
        self.second_norm, self.feed_forward = Norm(), FeedForward()

    @typecheck
    def forward(self, x: Hidden, angles: Annotated[Tensor, spec("T F")]) -> Hidden:
        x = x + self.attention(self.first_norm(x), angles)
        return x + self.feed_forward(self.second_norm(x))


@typecheck
def next_token_loss(logits: Logits, tokens: Tokens) -> Annotated[Tensor, spec("", LossType)]:
    return F.cross_entropy(logits[:, :-1].float().reshape(-1, VOCABULARY), tokens[:, 1:].reshape(-1))


class Llama(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.norm, self.head = Norm(), nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("angles", torch.outer(torch.arange(64.0), 0.1 ** torch.arange(4.0)))

    @typecheck
    def forward(self, tokens: Tokens) -> Logits:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.angles[: tokens.shape[1]])
        return self.head(self.norm(x))

    def loss(self, tokens):
        return next_token_loss(self(tokens), tokens)
