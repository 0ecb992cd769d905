"""Axes that get scrambled, and attention masks that mask nothing."""

import torch
import torch.nn.functional as F
from einops import rearrange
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
    heads,
    merged,
    padded_tokens,
    perceptron,
    sound,
)


@bug("scrambled axes")
def heads_split_without_a_transpose(bug):
    class Model(Attention):
        def forward(self, input_ids):
            parts = self.qkv(self.embed(input_ids)).chunk(3, dim=-1)
            q, k, v = (x.reshape(len(x), H, -1, D // H) if bug else heads(x) for x in parts)
            return self.head(merged(F.scaled_dot_product_attention(q, k, v)))

    return Program(Model(), {"input_ids": classes(B, T)})


@bug("scrambled axes")
def heads_merged_without_a_transpose(bug):
    class Model(Attention):
        def forward(self, input_ids):
            q, k, v = self.project(input_ids)
            attended = (q @ k.mT / 2).softmax(-1) @ v
            return self.head(attended.reshape(*input_ids.shape, D) if bug else merged(attended))

    return Program(Model(), {"input_ids": classes(B, T)})


@bug("scrambled axes")
def a_view_to_put_channels_first(bug):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.convolve = nn.Embedding(V, D), nn.Conv1d(D, V, 3)

        def forward(self, input_ids):
            x = self.embed(input_ids)
            return self.convolve(x.view(len(x), D, -1) if bug else x.transpose(1, 2)).amax(-1)

    y = classes()
    return Program(Model(), {"input_ids": classes(B, T)}, lambda out: F.cross_entropy(out, y))


@bug("scrambled axes")
def a_reshape_for_images_with_channels_last(bug):
    class Model(nn.Conv2d):
        def forward(self, images):
            images = images.reshape(-1, 3, 8, 8) if bug else images.permute(0, 3, 1, 2)
            return super().forward(images).mean((2, 3))

    y = classes()
    return Program(Model(3, V, 3), {"images": torch.rand(B, 8, 8, 3)}, lambda out: F.cross_entropy(out, y))


@bug("scrambled axes")
def a_view_to_put_time_first(bug):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.recur = nn.Embedding(V, D), nn.GRU(D, V)

        def forward(self, input_ids):
            x = self.embed(input_ids)
            return self.recur(x.view(-1, len(x), D) if bug else x.transpose(0, 1))[1][0]

    return Program(Model(), {"input_ids": classes(B, T)})


@bug("scrambled axes")
def time_first_scores_against_batch_first_labels(bug):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.recur, self.head = nn.Embedding(V, D), nn.LSTM(D, D), nn.Linear(D, V)

        def forward(self, input_ids):
            return self.head(self.recur(self.embed(input_ids.T))[0])

    ids, labels = classes(B, T), classes(B, T)

    def loss(scores):
        return F.cross_entropy(scores.view(-1, V), (labels if bug else labels.T).reshape(-1))

    return Program(Model(), {"input_ids": ids}, loss)


@bug("scrambled axes")
def pixel_scores_flattened_with_channels_first(bug):
    labels = classes(B, 5, 7)

    def loss(scores):
        return F.cross_entropy(
            (scores if bug else scores.permute(0, 2, 3, 1)).reshape(-1, V), labels.view(-1)
        )

    return Program(nn.Conv2d(3, V, 3, padding=1), {"input": torch.rand(B, 3, 5, 7)}, loss)


@bug("scrambled axes")
def a_view_to_put_classes_second(bug):
    labels = classes(B, T)
    return Program(
        perceptron(),
        {"input": torch.randn(B, T, D)},
        lambda out: F.cross_entropy(out.view(B, V, T) if bug else out.permute(0, 2, 1), labels),
    )


@sound("scrambled axes")
def patches_of_an_image():
    class Model(nn.Linear):
        def forward(self, images):
            grid = images.view(-1, 3, 2, 4, 3, 4).permute(0, 2, 4, 3, 5, 1)
            return super().forward(grid.reshape(len(images), 6, 48))

    return Program(Model(48, D), {"images": torch.rand(B, 3, 8, 12)})


@sound("scrambled axes")
def pixel_shuffle_by_hand():
    class Model(nn.Conv2d):
        def forward(self, images):
            x = super().forward(images).view(-1, 3, 2, 2, 5, 7)
            return x.permute(0, 1, 4, 2, 5, 3).reshape(-1, 3, 10, 14)

    return Program(Model(3, 12, 1), {"images": torch.rand(B, 3, 5, 7)})


@sound("scrambled axes")
def heads_folded_into_the_batch():
    class Model(Attention):
        def forward(self, input_ids):
            q, k, v = (x.reshape(-1, x.shape[2], D // H) for x in self.project(input_ids))
            attended = torch.bmm(torch.bmm(q, k.mT).softmax(-1), v)
            return self.head(rearrange(attended, "(b h) t d -> b t (h d)", h=H))

    return Program(Model(), {"input_ids": classes(B, T)})


@sound("scrambled axes")
def frames_stacked_in_pairs():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(D, D), nn.Linear(2 * D, V)

        def forward(self, frames):
            return self.second(self.first(frames).reshape(len(frames), -1, 2 * D))

    return Program(Model(), {"frames": torch.randn(B, T, D)})


@sound("scrambled axes")
def channel_shuffle():
    class Model(nn.Conv2d):
        def forward(self, images):
            return super().forward(images).view(-1, 2, 4, 5, 7).transpose(1, 2).reshape(-1, 8, 5, 7)

    return Program(Model(3, 8, 1), {"images": torch.rand(B, 3, 5, 7)})


@sound("scrambled axes")
def a_vector_reshaped_into_a_feature_map():
    model = nn.Sequential(nn.Linear(D, 8 * 9), nn.Unflatten(1, (8, 3, 3)), nn.ConvTranspose2d(8, 3, 2, 2))
    return Program(model, {"input": torch.randn(B, D)})


@bug("attention mask")
def a_float_causal_mask(bug):
    class Model(Attention):
        def forward(self, input_ids):
            allowed = torch.ones(input_ids.shape[1], input_ids.shape[1]).tril()
            mask = allowed if bug else allowed.bool()
            return self.head(merged(F.scaled_dot_product_attention(*self.project(input_ids), attn_mask=mask)))

    return Program(Model(), {"input_ids": classes(B, T)}, causal=True)


@bug("attention mask")
def a_float_key_padding_mask(bug):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.attend = nn.Embedding(V, D), nn.MultiheadAttention(D, H, batch_first=True)

        def forward(self, input_ids, attention_mask):
            x, padding = self.embed(input_ids), attention_mask == 0
            return self.attend(x, x, x, key_padding_mask=padding.float() if bug else padding)[0]

    return Program(Model(), padded_tokens())


@bug("attention mask")
def a_mask_of_ones_added_to_the_scores(bug):
    class Model(Attention):
        def forward(self, input_ids, attention_mask):
            q, k, v = self.project(input_ids)
            mask = attention_mask[:, None, None, :].float()
            scores = q @ k.mT / 2 + (mask if bug else (1 - mask) * -1e9)
            return self.head(merged(scores.softmax(-1) @ v))

    return Program(Model(), padded_tokens())


@sound("attention mask")
def a_position_bias():
    class Model(Attention):
        def forward(self, input_ids):
            steps = torch.arange(input_ids.shape[1])
            bias = -(steps[:, None] - steps).abs().float()
            return self.head(merged(F.scaled_dot_product_attention(*self.project(input_ids), attn_mask=bias)))

    return Program(Model(), {"input_ids": classes(B, T)})


@sound("attention mask")
def a_learned_bias_that_starts_at_zero():
    class Model(Attention):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.zeros(T, T))

        def forward(self, input_ids):
            bias = self.bias[: input_ids.shape[1], : input_ids.shape[1]]
            return self.head(merged(F.scaled_dot_product_attention(*self.project(input_ids), attn_mask=bias)))

    return Program(Model(), {"input_ids": classes(B, T)})


@sound("attention mask")
def torchs_own_additive_mask():
    class Model(nn.TransformerEncoderLayer):
        def forward(self, x):
            return super().forward(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]))

    return Program(
        Model(D, H, 32, batch_first=True), {"x": torch.randn(B, T, D)}, lambda out: out[..., 0].mean()
    )
