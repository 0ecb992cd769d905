import pytest
import torch
from torch import nn
from torch.nn import functional as F
from verification.zoo import LENGTHS, SEQUENCE, B, D, T, lengths, sequences, tokens

from neuraltypes import verify


class Attention(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.qkv, self.bug = nn.Linear(D, 3 * D), bug

    def forward(self, x, valid, past):
        q, k, v = self.qkv(x).chunk(3, -1)
        if past is not None:
            k, v = (torch.cat(pair, 1) for pair in zip(past, (k, v), strict=True))
        steps, keys = q.shape[1], k.shape[1]
        offset = keys - steps
        if self.bug == "a mask that starts at the top left" or (self.bug == "chunks" and steps > 1):
            offset = 0
        allowed = torch.ones(steps, keys, dtype=torch.bool).tril(offset)
        if valid is not None and not (self.bug == "cached padding" and past is not None):
            allowed = allowed & valid[:, None].bool()
        weights = (q @ k.mT).masked_fill(~allowed, -1e9).softmax(-1)
        return weights @ v, (k, 2 * v if self.bug == "other values in the cache" else v)


class Decoder(nn.Module):
    def __init__(self, bug=None, returns="tuple"):
        super().__init__()
        self.table, self.places = nn.Embedding(10, D), nn.Embedding(64, D)
        self.attention, self.head = Attention(bug), nn.Linear(D, 10)
        self.bug, self.returns = bug, returns

    def forward(self, idx, attention_mask=None, past_key_values=None, use_cache=False):
        seen = 0 if past_key_values is None or self.bug == "positions" else past_key_values[0].shape[1]
        places = torch.arange(seen, seen + idx.shape[1])
        if attention_mask is not None:
            places = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, -idx.shape[1] :]
        x, cache = self.attention(self.table(idx) + self.places(places), attention_mask, past_key_values)
        logits = self.head(x)
        match self.returns:
            case "dict":
                return {"logits": logits, "past_key_values": cache}
            case "only when asked":
                return (logits, cache) if use_cache else logits
            case "the last step":
                return logits[:, -1:] if use_cache else logits, None, cache
            case "a window":
                return logits, cache if use_cache else tuple(part[:, -3:] for part in cache)
        return logits, cache


def check(model, inputs, **options):
    return verify(model, inputs, checks="cache_consistency", **options).results["cache_consistency"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("returns", ["tuple", "dict", "only when asked", "the last step", "a window"])
def test_a_sound_decoder_passes_every_check_however_it_returns_its_cache(returns, dtype):
    report = verify(Decoder(returns=returns).to(dtype), tokens(), causal=True)
    assert report.ok
    assert report.results["cache_consistency"].reason == "idx, decoded step by step and in chunks"


@pytest.mark.parametrize("returns", ["tuple", "dict", "only when asked"])
@pytest.mark.parametrize(
    ("bug", "way", "module"),
    [
        ("positions", "step by step", ""),
        ("a mask that starts at the top left", "step by step", "attention"),
        ("chunks", "in chunks", "attention"),
    ],
)
def test_a_planted_bug_is_found_and_its_module_named(bug, way, module, returns):
    result = check(Decoder(bug, returns), tokens())
    assert (result.status, result.witness.module, result.witness.input) == ("failed", module, "idx")
    assert way in result.reason


def test_a_cache_that_is_filled_wrongly_is_blamed_on_the_module_that_filled_it():
    assert check(Decoder("other values in the cache"), tokens()).witness.module == "attention"


@pytest.mark.parametrize(("bug", "status"), [(None, "passed"), ("cached padding", "failed")])
def test_the_mask_of_left_padding_covers_the_cached_steps(bug, status):
    mask = (torch.arange(T) >= torch.arange(B)[:, None]).long()
    assert check(Decoder(bug), {"idx": tokens(), "attention_mask": mask}).status == status


def test_it_runs_with_causal_and_only_where_there_is_a_cache():
    assert "cache_consistency" not in verify(Decoder("positions"), tokens()).results
    assert list(verify(Decoder("positions"), tokens(), causal=True).problems) == ["cache_consistency"]
    assert "cache_consistency" not in verify(nn.Embedding(10, D), tokens(), causal=True).results
    assert not verify(nn.Embedding(10, D), tokens(), checks=["finite", "cache_consistency"]).ok


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(("bidirectional", "status"), [(False, "passed"), (True, "failed")])
def test_a_state_is_described_by_the_name_of_its_argument(layer, bidirectional, status):
    model = layer(D, D, batch_first=True, bidirectional=bidirectional)
    assert verify(model, sequences(), cache="hx").results["cache_consistency"].status == status


class Streaming(nn.Module):
    """A causal convolution, which keeps its last inputs between chunks."""

    def __init__(self, stride, forgets):
        super().__init__()
        self.conv, self.forgets = nn.Conv1d(D, D, 4, stride), forgets
        self.context = 4 - stride

    def forward(self, x, n=None):
        return self.conv(F.pad(x.mT, (self.context, 0))).mT

    def step(self, x, n=None, *, state):
        x = F.pad(x.mT, (self.context, 0)) if state is None else torch.cat([state, x.mT], 2)
        state = x[..., -self.context :].clone()
        state[..., : self.forgets] = 0
        return self.conv(x).mT, state


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("forgets", "status"), [(0, "passed"), (1, "failed")])
def test_any_other_state_is_described_by_a_function(stride, forgets, status):
    model = Streaming(stride, forgets)
    assert check(model, sequences(), cache=model.step).status == status
    types = {"x": SEQUENCE, "n": LENGTHS}
    assert check(model, (sequences(), lengths()), cache=model.step, input_types=types).status == status


def test_state_that_the_model_keeps_is_judged_and_left_as_it_was():
    class Keeping(Streaming):
        kept = None

        def push(self, x, state):
            y, self.kept = self.step(x, state=self.kept)
            return y, None

    model = Keeping(1, 0)
    assert check(model, sequences(), cache=model.push).status == "passed"
    assert model.kept is None


@pytest.mark.parametrize(
    ("cache", "error", "message"),
    [("state", ValueError, "cache is 'state', but GRU.forward takes input, hx"), (3, TypeError, "not a int")],
)
def test_a_wrong_description_gets_a_clear_error(cache, error, message):
    with pytest.raises(error, match=message):
        verify(nn.GRU(D, D), sequences(), cache=cache)
