import typing

import pytest
import torch
from probes import rejection, tag_of
from torch import nn

from neuraltypes import LogitsType, Model, NeuralModule, NeuralType, Typing, typecheck


class Classifier(NeuralModule):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(4, 3)
        self.head = nn.Linear(3, 2, bias=False)
        self.hidden.bias.requires_grad = False

    @property
    def input_types(self):
        return {"x": NeuralType(("B", "D"))}

    @property
    def output_types(self):
        return {"logits": NeuralType(("B", "D"), LogitsType())}

    @typecheck()
    def forward(self, x):
        return self.head(self.hidden(x))


@pytest.fixture
def model():
    return Classifier()


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def test_it_is_a_typed_torch_module(model):
    assert isinstance(model, nn.Module)
    assert isinstance(model, Typing)
    assert tag_of(model(torch.zeros(5, 4))) == model.output_types["logits"]
    assert rejection(model, torch.zeros(4)).port == "x"


def test_it_declares_nothing_by_default():
    module = NeuralModule()
    assert (module.input_types, module.output_types) == (None, None)
    assert module.input_example() is None
    assert module.input_example(max_batch=2, max_dim=8) is None


def test_num_weights_counts_trainable_values_once(model):
    model.tied = model.head
    assert model.num_weights == 4 * 3 + 3 * 2


def test_freeze_stops_gradients_and_training(model):
    model.freeze()
    assert (trainable(model), model.num_weights) == (set(), 0)
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("partial", "expected"),
    [(False, {"hidden.weight", "hidden.bias", "head.weight"}), (True, {"hidden.weight", "head.weight"})],
)
def test_unfreeze_frees_everything_or_what_was_free_before(model, partial, expected):
    model.freeze()
    model.unfreeze(partial=partial)
    assert trainable(model) == expected
    assert model.training


def test_a_partial_unfreeze_needs_a_freeze_of_its_own(model):
    with pytest.raises(ValueError, match="freeze"):
        model.unfreeze(partial=True)
    model.freeze()
    model.unfreeze()
    with pytest.raises(ValueError, match="freeze"):
        model.unfreeze(partial=True)


@pytest.mark.filterwarnings("ignore:.*extra")
def test_a_partial_unfreeze_frees_a_parameter_added_since(model):
    model.freeze()
    model.extra = nn.Parameter(torch.zeros(1), requires_grad=False)
    model.unfreeze(partial=True)
    assert "extra" in trainable(model)


@pytest.mark.parametrize("training", [True, False])
def test_as_frozen_restores_the_module_even_after_an_error(model, training):
    model.train(training)
    before = trainable(model)
    with pytest.raises(ZeroDivisionError), model.as_frozen():
        assert (trainable(model), model.training) == (set(), False)
        raise ZeroDivisionError
    assert (trainable(model), model.training) == (before, training)


@pytest.mark.parametrize("base", [NeuralModule, Model])
def test_the_annotations_of_the_base_classes_can_be_evaluated_as_transformers_does(base):
    assert typing.get_type_hints(base)["unsaved_arguments"] == typing.ClassVar[tuple[str, ...]]


def test_as_frozen_nests(model):
    before = trainable(model)
    with model.as_frozen():
        with model.as_frozen():
            pass
        assert trainable(model) == set()
    assert trainable(model) == before


def test_freezing_adds_nothing_to_the_state_dict(model):
    model.freeze()
    assert set(model.state_dict()) == {"hidden.weight", "hidden.bias", "head.weight"}
