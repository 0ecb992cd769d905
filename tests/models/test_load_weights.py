import copy

import pytest
import torch
from models.networks import Layer, Net, assert_same_weights, everything, flipped, handmade
from torch import nn
from torch.nn.utils import parametrize, prune

from neuraltypes import NeuralModule, NeuralTypeWarning
from neuraltypes.models.errors import ArchiveError, WeightsMismatchError


class Classifier(NeuralModule):
    def __init__(self, classes=3):
        super().__init__()
        self.body, self.head = nn.Linear(80, 80), nn.Linear(80, classes)


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Parameter(torch.rand(80, 2)), nn.Parameter(torch.rand(2, 80))

    def forward(self, weight):
        return weight + self.down @ self.up


CHANGES = {
    "a new head": lambda model: setattr(model, "head", nn.Linear(80, 5)),
    "pruning": lambda model: prune.random_unstructured(model.body, "weight", 0.5),
    "LoRA": lambda model: parametrize.register_parametrization(model.body, "weight", LowRank()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_was_changed_after_it_was_built_is_loaded_into_one_changed_alike(change, any_path):
    model, other = Classifier(), Classifier()
    for each in model, other:
        CHANGES[change](each)
    model.save_to(any_path)
    with pytest.raises(WeightsMismatchError, match=r"changed after it was built.*load_weights"):
        Classifier.restore_from(any_path)
    assert other.load_weights(any_path) == ([], [], [])
    assert_same_weights(other, model)


def test_the_model_keeps_its_parameters_dtypes_flags_and_modes(any_path):
    model, other = Classifier().eval().requires_grad_(False), Classifier().double()
    model.save_to(any_path)
    parameters = list(other.parameters())
    other.load_weights(any_path)
    assert all(old is new for old, new in zip(parameters, other.parameters(), strict=True))
    assert everything(other) == everything(model.double().train().requires_grad_())


def test_a_graph_from_before_the_load_notices_that_the_weights_have_changed(model, path):
    loss = model(torch.ones(80, requires_grad=True)).sum()
    model.load_weights(path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def with_a_hook(model):
    model.register_load_state_dict_pre_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("prepare", [lambda model: model, with_a_hook], ids=["plain", "hook"])
def test_a_lenient_load_skips_other_shapes_and_says_which(prepare, any_path):
    model, other = Classifier(3), prepare(Classifier(5))
    model.old, other.new = nn.PReLU(), nn.PReLU()
    model.save_to(any_path)
    head = copy.deepcopy(other.head)
    with pytest.warns(NeuralTypeWarning, match=r"(?s)head\.weight has .*shape.*head\.bias") as caught:
        result = other.load_weights(any_path, strict=False)
    assert result == (["new.weight"], ["old.weight"], ["head.weight", "head.bias"])
    assert [warning.filename for warning in caught] == [__file__]
    assert_same_weights(other.body, model.body)
    assert_same_weights(other.head, head)


def test_a_lenient_restore_gives_a_new_head_its_initial_values_in_the_saved_dtype(any_path):
    model = Classifier(3).double()
    model.save_to(any_path)
    torch.manual_seed(0)
    fresh = Classifier(5).double()
    torch.manual_seed(0)
    with pytest.warns(
        NeuralTypeWarning, match=r"head\.weight has the shape \[3, 80\] in the archive, but \[5, 80\]"
    ):
        again = Classifier.restore_from(any_path, strict=False, arguments={"classes": 5})
    assert_same_weights(again.body, model.body)
    assert_same_weights(again.head, fresh.head)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (CHANGES["a new head"], r"head\.weight has the shape"),
        (lambda model: setattr(model, "new", nn.PReLU()), r"new\.weight is missing from the archive"),
        (lambda model: delattr(model, "head"), r"head\.weight is not in the model"),
    ],
    ids=["shape", "missing", "unexpected"],
)
def test_a_strict_load_that_does_not_fit_changes_nothing(change, message, any_path):
    Classifier().save_to(any_path)
    change(model := Classifier())
    before = everything(model)
    with pytest.raises(WeightsMismatchError, match=message):
        model.load_weights(any_path)
    assert everything(model) == before


def test_a_damaged_archive_changes_nothing(any_path):
    Classifier(80).save_to(any_path)
    any_path.write_bytes(flipped(any_path.read_bytes(), 45_000))
    before = everything(model := Classifier(80))
    with pytest.raises(ArchiveError, match="checksum does not match"):
        model.load_weights(any_path)
    assert everything(model) == before


def test_two_saved_tensors_never_overwrite_each_other_in_a_tied_model(any_path):
    model, tied = Classifier(80), Classifier(80)
    tied.head.weight = tied.body.weight
    model.save_to(any_path)
    with pytest.raises(
        WeightsMismatchError, match=r"head\.weight and body\.weight are one tensor in the model"
    ):
        tied.load_weights(any_path)
    with pytest.warns(NeuralTypeWarning, match="are one tensor"):
        assert tied.load_weights(any_path, strict=False).skipped_keys == ["head.weight"]
    assert torch.equal(tied.body.weight, model.body.weight)
    model.head.weight.data.copy_(model.body.weight)
    model.save_to(any_path)
    tied.load_weights(any_path)
    assert_same_weights(tied, model)


def test_a_part_that_is_compiled_only_now_gets_its_weights(any_path):
    model, other = Classifier(), Classifier()
    model.save_to(any_path)
    body, other.body = other.body, torch.compile(other.body)
    other.load_weights(any_path)
    assert_same_weights(body, model.body)


def test_the_config_of_an_archive_is_not_even_read(path):
    model, other = Layer(), Net({"width": 2})
    other.load_weights(handmade(path, "{_target_: shutil.rmtree, a: '${oc.env:HOME}'", model.state_dict()))
    assert_same_weights(other, model)
