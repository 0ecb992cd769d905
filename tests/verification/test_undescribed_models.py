"""Models with no types, whose arguments have the usual names."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from verification.zoo import B, D, T, lengths, sequences, tokens, valid

from neuraltypes import spec, verify

RIGHT = valid(tokens(), lengths())[..., 0].long()
LEFT, FULL = RIGHT.flip(1), torch.ones_like(RIGHT)
BOTH = RIGHT.roll(1, 1)


class Text(nn.Module):
    """Calls `function(self, embeddings, mask, ids, labels)`."""

    def __init__(self, function, **config):
        super().__init__()
        self.table, self.function, self.config = nn.Embedding(12, 12), function, SimpleNamespace(**config)

    def forward(self, input_ids, attention_mask, labels=None):
        return self.function(self, self.table(input_ids), attention_mask[..., None], input_ids, labels)


def padding(model, inputs, **options):
    return verify(model, inputs, checks="padding_invariance", **options).results["padding_invariance"]


def text(mask, ids=None, **more):
    return {"input_ids": (tokens() + 2) * mask if ids is None else ids, "attention_mask": mask, **more}


@pytest.mark.parametrize("mask", [RIGHT, LEFT, BOTH, FULL], ids=["right", "left", "both", "none"])
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda m, x, mask, *_: (x * mask).sum(1) / mask.sum(1), None),
        (lambda m, x, mask, *_: (x * mask).cumsum(1), None),
        (lambda m, x, mask, *_: x.mean(1), "depends on padding"),
        (lambda m, x, mask, *_: (x * mask).mean(1), "depends on the amount of padding"),
    ],
)
def test_padding_is_judged_on_whichever_side_it_is(mask, function, words):
    result = padding(Text(function), text(mask))
    assert result.status == ("failed" if words else "passed")
    assert (words or "") in result.reason


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda m, x, *_: x.cumsum(1), "depends on padding"),
        (lambda m, x, *_: x + torch.arange(x.shape[1])[:, None], "needs position_ids"),
    ],
)
def test_a_model_that_is_sound_for_right_padding_may_not_be_for_left(function, words):
    assert padding(Text(function), text(RIGHT)).status == "passed"
    assert words in str(verify(Text(function), text(LEFT)))


def at_the_last_end_token(m, x, mask, ids, _):
    return x.cumsum(1)[torch.arange(len(x)), ((ids == 1) * torch.arange(ids.shape[1])).argmax(1)]


def before_the_padding_token(m, x, mask, ids, _):
    return x.cumsum(1)[torch.arange(len(x)), ((ids != 0) * torch.arange(ids.shape[1])).argmax(1)]


@pytest.mark.parametrize(
    ("function", "mask", "config"),
    [
        (at_the_last_end_token, RIGHT, {}),
        (at_the_last_end_token, FULL, {}),
        (before_the_padding_token, RIGHT, {}),
        (before_the_padding_token, FULL, {"pad_token_id": 0}),
    ],
)
def test_a_model_may_find_the_end_by_its_tokens(function, mask, config):
    ids = ((tokens() + 2) * mask).scatter(1, mask.sum(1, True) - 1, 1)
    assert padding(Text(function, **config), text(mask, ids)).status == "passed"


def language_model(ignore_index, only_loss=False):
    def function(m, x, mask, ids, labels):
        logits = (x * mask).cumsum(1)
        loss = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], ignore_index=ignore_index)
        return loss if only_loss else {"loss": loss, "logits": logits}

    return Text(function)


@pytest.mark.parametrize("only_loss", [False, True])
@pytest.mark.parametrize("ignored", [-100, -1, 0])
@pytest.mark.parametrize("mask", [RIGHT, LEFT, FULL], ids=["right", "left", "none"])
def test_labels_raise_no_alarm(mask, ignored, only_loss):
    inputs = text(mask, labels=(tokens() + 2).masked_fill(mask == 0, ignored))
    report = verify(language_model(ignored, only_loss), inputs, causal=True)
    assert report.ok
    assert report.results["padding_invariance"].status == "passed"


def test_a_loss_that_counts_labels_in_the_given_padding_fails():
    result = padding(language_model(-100), text(RIGHT, labels=(tokens() + 2) * RIGHT))
    assert result.witness.output == "output['loss']"
    assert "labels is not -100 there" in result.notes[0]


class Speech(nn.Module):
    def __init__(self, time, masks):
        super().__init__()
        self.conv, self.time, self.masks = nn.Conv1d(20, 4, 3, padding=1), time, masks

    def forward(self, x, x_lens, speaker):
        x = x.movedim(self.time, 1)
        return self.conv((x * valid(x, x_lens) if self.masks else x).mT) + speaker.sum(1)[:, None, None]


@pytest.mark.parametrize("time", [1, 2])
@pytest.mark.parametrize("longest", [T, T - 1])
@pytest.mark.parametrize(("masks", "status"), [(True, "passed"), (False, "failed")])
def test_the_model_is_asked_which_axis_its_lengths_measure(time, longest, masks, status):
    inputs = torch.randn(B, T, 20).movedim(1, time), lengths().clamp(max=longest), torch.randn(B, T)
    report = verify(Speech(time, masks), inputs)
    assert report.results["padding_invariance"].status == status
    assert report.notes == (
        "guessed from the name: took x_lens for lengths",
        f"guessed that time is axis {time} of x",
    )


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("steps", [T, B])
def test_a_key_padding_mask_is_true_at_the_padding(batch_first, steps):
    layer = nn.TransformerEncoderLayer(D, 2, 16, batch_first=batch_first or steps == B)
    x = sequences(steps=steps) if layer.self_attn.batch_first else sequences().transpose(0, 1)
    report = verify(layer, {"src": x, "src_key_padding_mask": RIGHT[:, :steps] == 0})
    assert report.ok
    assert report.results["padding_invariance"].status == "passed"


class Translator(nn.Module):
    def __init__(self, looks_ahead):
        super().__init__()
        self.table, self.looks_ahead = nn.Embedding(10, D), looks_ahead

    def forward(self, input_ids, decoder_input_ids):
        memory, y = self.table(input_ids).flip(1), self.table(decoder_input_ids)
        return (y.flip(1) if self.looks_ahead else y.cumsum(1)) + memory.mean(1, True), memory


@pytest.mark.parametrize("steps", [T, T - 3])
@pytest.mark.parametrize("looks_ahead", [False, True])
def test_only_the_decoder_of_an_encoder_decoder_has_to_be_causal(looks_ahead, steps):
    result = verify(Translator(looks_ahead), (tokens(), tokens(steps=steps)), causal=True).results[
        "causality"
    ]
    assert result.status == ("failed" if looks_ahead else "passed")
    assert result.witness is None or result.witness.input == "decoder_input_ids"


def test_the_two_sides_may_have_been_given_one_type():
    types = dict.fromkeys(["input_ids", "decoder_input_ids"], spec("B T"))
    assert verify(Translator(False), (tokens(), tokens()), causal=True, input_types=types).ok


@pytest.mark.parametrize("steps", [T, T - 3])
@pytest.mark.parametrize("diagonal", [1, 2])
def test_the_target_of_a_transformer_is_its_decoders(diagonal, steps):
    inputs = {"src": sequences(), "tgt": sequences(steps=steps).flip(0), "tgt_is_causal": False}
    inputs["tgt_mask"] = torch.ones(steps, steps, dtype=torch.bool).triu(diagonal)
    inputs |= dict.fromkeys(["src_key_padding_mask", "memory_key_padding_mask"], RIGHT == 0)
    report = verify(nn.Transformer(D, 2, 1, 1, 16, batch_first=True), inputs, causal=True)
    assert [result.witness.input for result in report.problems.values()] == ["tgt"] * (diagonal - 1)


@pytest.mark.parametrize(("bidirectional", "problems"), [(False, []), (True, ["padding_invariance"])])
def test_lengths_show_that_time_comes_first(bidirectional, problems):
    class Recurrent(nn.GRU):
        def forward(self, x, lengths):
            return super().forward(x)[0]

    report = verify(Recurrent(D, D, bidirectional=bidirectional), (sequences().transpose(0, 1), lengths()))
    assert list(report.problems) == problems


def test_a_bag_of_two_tokens_responds_to_its_inputs():
    model, ids = Text(lambda m, x, *_: x.sum(1)), (torch.arange(T) % 2).expand(B, T)
    model.table.weight.data.round_()  # Its sums are exact in any order.
    assert verify(model, text(FULL, ids)).results["batch_independence"].status == "passed"


def test_a_report_says_which_inputs_it_made_up_and_what_it_guessed():
    report = verify(Text(lambda m, x, *_: x))
    assert str(report).splitlines()[-3:] == [
        "note: these inputs were made up: input_ids [3, 16], attention_mask [3, 16]",
        "note: guessed from the name: took attention_mask for a padding mask",
        "note: guessed that time is axis 1 of input_ids, attention_mask",
    ]
    assert report.to_dict()["notes"] == list(report.notes)


def test_types_without_meanings_are_completed_by_the_names():
    types = dict.fromkeys(["input_ids", "attention_mask"], spec("B T"))
    assert padding(Text(lambda m, x, *_: x.mean(1)), text(RIGHT), input_types=types).status == "failed"


class Multimodal(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.unused = nn.Embedding(10, D), nn.Linear(D, D)
        self.tower = nn.ModuleList([nn.Linear(D, D)])

    def forward(self, input_ids, pixel_values=None):
        return self.table(input_ids) + (0 if pixel_values is None else self.look(pixel_values))

    def look(self, pixel_values):
        return self.tower[0](pixel_values)


def test_a_tower_behind_an_argument_that_nobody_passed_is_not_dead():
    result = verify(Multimodal(), tokens()).results["dead_parameters"]
    assert result.witness.parameters == ("unused.weight", "unused.bias")
    assert "tower was set aside, which may need pixel_values" in result.notes[0]


KEYS = torch.arange(6) < torch.tensor([[6], [4], [2]])


@pytest.mark.parametrize("ignores_the_mask", [False, True])
@pytest.mark.parametrize(
    "mask",
    [KEYS[:, None], KEYS[:, None, None], KEYS.float().log(), ~KEYS[:, None, None] * -1e9, KEYS.flip(1).log()],
    ids=["B 1 T", "B 1 1 T", "added", "added, B 1 1 T", "added, on the left"],
)
def test_a_mask_that_is_ready_for_the_scores_marks_padding(mask, ignores_the_mask):
    def attend(hidden_states, attention_mask):
        x, keys = hidden_states[:, None], attention_mask.view(len(attention_mask), 1, 1, -1)
        return nn.functional.scaled_dot_product_attention(x, x, x, None if ignores_the_mask else keys)[:, 0]

    result = verify(attend, (torch.randn(3, 6, 4), mask)).results["padding_invariance"]
    assert result.status == ("failed" if ignores_the_mask else "passed")


def test_a_float_mask_of_zeros_is_not_filled_with_ones():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    assert verify(layer, {"src": torch.randn(3, 6, 4), "src_key_padding_mask": torch.zeros(3, 6)}).ok


def pooled(x, mask):
    return (x * mask).sum(2) / mask.sum(2).clamp(min=1)


def choices(*rows):
    return (torch.arange(T) < torch.tensor(rows)[..., None]).long()


CHOICES = {
    "ragged": choices([12, 9], [7, 10], [5, 4]),
    "no step is padding in every choice": choices([12, 9], [7, 12], [12, 4]),
    "as many choices as samples": choices([12, 9, 8], [7, 10, 3], [5, 4, 6]),
    "alike": choices([12, 12], [7, 7], [5, 5]),
    "none": choices([12, 12], [12, 12], [12, 12]),
    "left": choices([12, 9], [7, 10], [5, 4]).flip(2),
    "an empty choice": choices([12, 0], [7, 10], [5, 4]),
}


def multiple_choice(mask):
    return text(mask, (tokens(mask.shape[0] * mask.shape[1]).view_as(mask) + 2) * mask)


@pytest.mark.parametrize("kind", CHOICES)
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda m, x, mask, *_: pooled(x, mask).sum(2), None),
        (lambda m, x, mask, *_: (x * mask).cumsum(2) + x, None),
        (lambda m, x, mask, *_: x.mean((2, 3)), "depends on padding"),
        (lambda m, x, mask, *_: (x * mask).mean((2, 3)), "depends on the amount of padding"),
    ],
)
def test_the_padding_of_each_choice_is_judged(kind, function, words):
    report = verify(Text(function), multiple_choice(CHOICES[kind]))
    assert list(report.problems) == ["padding_invariance"] * bool(words)
    assert (words or "its values and its amount") in report.results["padding_invariance"].reason


@pytest.mark.parametrize("kind", ["ragged", "no step is padding in every choice"])
def test_the_mask_of_one_choice_will_not_do_for_another(kind):
    mask = CHOICES[kind]
    witness = padding(Text(lambda m, x, mask, *_: pooled(x, mask[:, :1])), multiple_choice(mask)).witness
    assert witness.input_index[:2] == witness.output_index[:2]
    assert mask[witness.input_index] == 0


def test_a_model_may_know_the_padding_of_each_choice_by_its_token():
    model = Text(lambda m, x, _, ids, labels: pooled(x, ids[..., None] != 0))
    assert padding(model, multiple_choice(CHOICES["ragged"])).status == "passed"


def test_a_mask_of_queries_and_keys_has_no_choices():
    def attend(hidden_states, attention_mask):
        return F.scaled_dot_product_attention(hidden_states, hidden_states, hidden_states, attention_mask)

    report = verify(attend, (torch.randn(3, 6, 6), torch.ones(3, 6, 6).tril().bool()))
    assert report.results["padding_invariance"].status == "skipped"


@pytest.mark.parametrize("mixes", [False, True])
def test_a_list_of_patches_is_split_into_samples(mixes):
    def look(pixel_values, image_grid_thw, input_ids):
        sizes = image_grid_thw.prod(1).tolist()
        images = (pixel_values - mixes * pixel_values.mean(0)).split(sizes)
        return input_ids + torch.stack([patches.square().mean() for patches in images])[:, None]

    inputs = torch.randn(B * 4, 6), torch.tensor([[1, 2, 2]] * B), tokens()
    result = verify(look, inputs).results["batch_independence"]
    assert (result.status, result.notes[1:]) == ("failed" if mixes else "passed", ())
    assert not mixes or result.witness.input == "pixel_values"


@pytest.mark.parametrize("mask", [RIGHT, FULL], ids=["right", "none"])
def test_a_model_may_pool_at_an_index_that_it_is_given(mask):
    def pool(input_ids, attention_mask, last):
        return input_ids.float().cumsum(1)[torch.arange(B), last]

    assert padding(pool, text(mask, last=mask.sum(1) - 1)).status == "passed"


def test_a_name_may_be_in_camel_case():
    assert padding(lambda x, seqLens: x.mean(1), (sequences(), lengths())).status == "failed"


@pytest.mark.parametrize(
    "function",
    [lambda x, edge_index: x.index_add(0, edge_index[1], x[edge_index[0]]), lambda x, adj: adj.float() @ x],
    ids=["edge_index", "adj"],
)
def test_the_nodes_of_a_graph_are_not_samples(function):
    report = verify(function, (torch.randn(B, D), torch.tensor([[0, 1, 2, 3, 4], [1, 2, 3, 4, 0]])))
    assert report.ok
    assert report.results["batch_independence"].status == "skipped"


@pytest.mark.parametrize(
    "layer", [nn.LSTM(D, D), nn.TransformerEncoderLayer(D, 2, D)], ids=["LSTM", "attention"]
)
def test_a_layer_that_takes_time_first_gets_a_hint(layer):
    assert "batch_first=True" in verify(layer, sequences()).results["batch_independence"].notes[-1]
