"""Outputs that depend on what they must not: other samples, padding, the future or another document."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.zoo.program import (
    Attention,
    B,
    D,
    H,
    Program,
    T,
    V,
    bug,
    classes,
    features,
    merged,
    padded_tokens,
    sound,
)


@bug("samples that mix")
def an_encoder_without_batch_first(bug):
    model = nn.Sequential(nn.Embedding(V, D), nn.TransformerEncoderLayer(D, H, 32, batch_first=not bug))
    return Program(model, {"input": classes(B, T)}, lambda out: out[..., 0].mean())


@bug("samples that mix")
def a_mean_over_the_wrong_axis(bug):
    class Model(nn.Linear):
        def forward(self, input):
            return super().forward(input - input.mean(0 if bug else 1, keepdim=True))

    return Program(Model(D, V), features())


@bug("samples that mix")
def positions_added_along_the_batch(bug):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(V, D)
            self.register_buffer("positions", torch.randn(64, 1, D))

        def forward(self, input_ids):
            x = self.embed(input_ids)
            return x + (self.positions[: len(x)] if bug else self.positions[: x.shape[1], 0])

    return Program(Model(), {"input_ids": classes(B, T)})


@sound("samples that mix")
def batch_norm():
    return Program(nn.Sequential(nn.Linear(D, D, bias=False), nn.BatchNorm1d(D), nn.Linear(D, V)), features())


@bug("padding that leaks")
def pooling_over_the_padding(bug):
    class Model(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            x, valid = super().forward(input_ids), attention_mask[..., None]
            return x.mean(1) if bug else (x * valid).sum(1) / valid.sum(1)

    return Program(Model(V, D), padded_tokens())


@bug("padding that leaks")
def a_masked_sum_divided_by_the_padded_length(bug):
    class Model(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            valid = attention_mask[..., None]
            return (super().forward(input_ids) * valid).sum(1) / (valid.shape[1] if bug else valid.sum(1))

    return Program(Model(V, D), padded_tokens())


@bug("padding that leaks")
def a_mask_on_the_queries_and_not_the_keys(bug):
    class Model(Attention):
        def forward(self, input_ids, attention_mask):
            q, k, v = self.project(input_ids)
            valid = attention_mask[:, None, :, None] if bug else attention_mask[:, None, None, :]
            return self.head(merged((q @ k.mT).masked_fill(valid == 0, -1e9).softmax(-1) @ v))

    return Program(Model(), padded_tokens())


@bug("the future leaks")
def a_causal_mask_that_is_off_by_one(bug):
    class Model(Attention):
        def forward(self, input_ids):
            allowed = torch.ones(input_ids.shape[1], input_ids.shape[1], dtype=torch.bool).tril(int(bug))
            return self.head(merged(F.scaled_dot_product_attention(*self.project(input_ids), allowed)))

    return Program(Model(), {"input_ids": classes(B, T)}, causal=True)


@bug("the future leaks")
def a_convolution_padded_on_both_sides(bug):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.convolve = nn.Embedding(V, D), nn.Conv1d(D, V, 3)

        def forward(self, input_ids):
            return self.convolve(F.pad(self.embed(input_ids).mT, (1, 1) if bug else (2, 0))).mT

    return Program(Model(), {"input_ids": classes(B, T)}, causal=True)


@bug("a cache that differs")
def positions_that_ignore_the_cache(bug):
    class Model(Attention):
        def __init__(self):
            super().__init__()
            self.positions = nn.Embedding(64, D)

        def forward(self, input_ids, past_key_values=None):
            seen = 0 if past_key_values is None else past_key_values[0].shape[2]
            steps = torch.arange(input_ids.shape[1])
            x = self.embed(input_ids) + self.positions(steps if bug else steps + seen)
            q, k, v = (part.unflatten(-1, (H, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, dim=-1))
            if past_key_values is not None:
                k, v = (torch.cat(pair, dim=2) for pair in zip(past_key_values, (k, v), strict=True))
            allowed = torch.arange(k.shape[2]) <= seen + steps[:, None]
            logits = self.head(merged(F.scaled_dot_product_attention(q, k, v, allowed)))
            return {"logits": logits, "past_key_values": (k, v)}

    return Program(
        Model(), {"input_ids": classes(B, T)}, lambda out: out["logits"].square().mean(), causal=True
    )


@bug("documents that mix")
def packed_documents_under_one_causal_mask(bug):
    class Model(Attention):
        def forward(self, input_ids, position_ids):
            documents = (position_ids == 0).cumsum(1)
            same = documents[:, None, :, None] == documents[:, None, None, :]
            allowed = (torch.ones_like(same) if bug else same).tril()
            return self.head(merged(F.scaled_dot_product_attention(*self.project(input_ids), allowed)))

    positions = torch.cat([torch.arange(4), torch.arange(T - 4)]).repeat(B, 1)
    return Program(Model(), {"input_ids": classes(B, T), "position_ids": positions}, causal=True)


@bug("wrong number")
def attention_without_its_scale(bug):
    class Model(Attention):
        def forward(self, input_ids):
            attended = F.scaled_dot_product_attention(*self.project(input_ids), scale=1.0 if bug else None)
            return self.head(merged(attended))

    return Program(Model(), {"input_ids": classes(B, T)})
