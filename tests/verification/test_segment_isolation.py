import pytest
import torch
from torch import nn
from torch.nn import functional as F
from verification.zoo import D, T, attention, tokens

from neuraltypes import verify

SEGMENTS = torch.tensor([[1] * 4 + [2] * 5 + [3] * 3, [1] * 7 + [2] * 5])
POSITIONS = torch.tensor([[*range(4), *range(5), *range(3)], [*range(7), *range(5)]])


class Packed(nn.Module):
    def __init__(self, bug=None):
        super().__init__()
        self.table, self.attention, self.bug = nn.Embedding(10, D), attention(), bug
        self.conv = nn.Conv1d(D, D, 2 if bug == "conv" else 1)

    def forward(self, input_ids, segment_ids=None, position_ids=None, attention_mask=None):
        if segment_ids is None:
            segment_ids = (position_ids == 0).cumsum(1).expand_as(input_ids)
        if self.bug == "the last two":
            segment_ids = segment_ids.clamp(max=2)
        apart = (segment_ids[:, None] != segment_ids[..., None]) & (self.bug != "attention")
        hidden = apart | torch.ones(apart.shape[1:], dtype=torch.bool).triu(1)
        x = self.table(input_ids)
        x = self.attention(x, x, x, attn_mask=hidden.repeat_interleave(2, 0))[0]
        return self.conv(F.pad(x.mT, (self.conv.kernel_size[0] - 1, 0))).mT


@pytest.mark.parametrize(
    "packing",
    [{"segment_ids": SEGMENTS}, {"position_ids": POSITIONS}, {"position_ids": POSITIONS[:1]}],
    ids=["segment ids", "positions", "shared positions"],
)
@pytest.mark.parametrize(
    ("bug", "module"),
    [(None, None), ("attention", "attention"), ("conv", "conv"), ("the last two", "attention")],
)
def test_a_leak_between_documents_is_found_and_its_module_named(packing, bug, module):
    report = verify(Packed(bug), {"input_ids": tokens(2), **packing})
    assert list(report.problems) == (["segment_isolation"] if bug else [])
    result = report.results["segment_isolation"]
    assert (result.status, result.witness and result.witness.module) == (
        "failed" if bug else "passed",
        module,
    )


def test_the_witness_lies_on_both_sides_of_a_border():
    inputs = {"input_ids": tokens(1), "segment_ids": SEGMENTS[1:]}
    assert verify(Packed("conv"), inputs).results["segment_isolation"].witness.output_index[:2] == (0, 7)


LEFT = (torch.arange(T) >= torch.tensor([[0], [4]])).long()


@pytest.mark.parametrize(
    "inputs",
    [
        {"position_ids": torch.arange(T).expand(2, T)},
        {"position_ids": (LEFT.cumsum(1) - 1).masked_fill(LEFT == 0, 1), "attention_mask": LEFT},
        {"position_ids": torch.arange(T) * LEFT.flip(1)},
        {"segment_ids": LEFT.flip(1)},
        {"position_ids": (torch.arange(T) * 5 % T).expand(2, T)},
    ],
    ids=["one document", "left padding", "padding at position 0", "padding as segment 0", "shuffled"],
)
def test_neither_padding_nor_a_shuffle_makes_a_second_document(inputs):
    assert "segment_isolation" not in verify(Packed(), {"input_ids": tokens(2), **inputs}).results


def test_segment_ids_that_are_embedded_mark_sentences_and_not_documents():
    def encode(input_ids, segment_ids):
        x = table(input_ids) + table(segment_ids)
        return F.scaled_dot_product_attention(x, x, x)

    table = nn.Embedding(10, D)
    report = verify(encode, (tokens(2), (SEGMENTS > 1).long()))
    assert report.ok
    assert "segment_isolation" not in report.results
