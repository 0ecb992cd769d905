"""What other arguments or a subclass ask for is done, and the rest comes back as it was saved."""

import pytest
import torch
from models.networks import WEIGHTS, checkpoint, everything, unpacked
from torch import nn

from neuraltypes import NeuralModule, NeuralTypeWarning
from neuraltypes.models.errors import WeightsMismatchError


class Tuned(NeuralModule):
    def __init__(self, frozen=False, dtype=torch.float32, tied=False, rate=0.1, activation=nn.ReLU):
        super().__init__()
        self.body, self.head = nn.Linear(3, 3, dtype=dtype), nn.Linear(3, 3, dtype=dtype)
        self.drop, self.activation = nn.Dropout(rate), activation()
        self.body.requires_grad_(not frozen).train(not frozen)
        if tied:
            self.head.weight = self.body.weight


class Reading(Tuned):
    """Cannot be built on the meta device."""

    def __init__(self, **options):
        super().__init__(**options)
        self.largest = self.body.weight.max().item()


def expected(cls, saved, history, **options):
    model = cls(**options)
    history(model)
    model.load_state_dict(saved.state_dict())
    return everything(model)


HISTORIES = {
    "none": lambda model: None,
    "a part frozen": lambda model: model.head.bias.requires_grad_(False),
    "a part in evaluation mode": lambda model: model.drop.eval(),
}


@pytest.mark.parametrize("cls", [Tuned, Reading])
@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("frozen", True, False),
        ("frozen", False, True),
        ("dtype", torch.bfloat16, torch.float32),
        ("dtype", torch.float32, torch.float64),
        ("tied", True, False),
        ("rate", 0.1, 0.5),
    ],
)
def test_an_argument_changes_what_it_controls_and_nothing_else(name, old, new, history, cls, path):
    model = cls(**{name: old})
    HISTORIES[history](model)
    model.save_to(path)
    again = cls.restore_from(path, arguments={name: new})
    assert everything(again) == expected(cls, model, HISTORIES[history], **{name: new})
    assert again.drop.p == (new if name == "rate" else 0.1)


def test_an_overriding_config_unfreezes_a_model_that_stays_in_its_saved_dtype(path):
    model = Tuned(frozen=True).double()
    model.save_to(path)
    config = Tuned.restore_from(path, return_config=True)
    config.frozen = False
    assert everything(Tuned.restore_from(path, config)) == expected(Tuned, model, nn.Module.double)


def test_a_subclass_may_freeze_what_its_base_has_saved(path):
    class Frozen(Tuned):
        def __init__(self, **options):
            super().__init__(**options)
            self.head.requires_grad_(False)

    model = Tuned().half()
    model.save_to(path)
    assert everything(Frozen.restore_from(path)) == expected(Frozen, model, nn.Module.half)


def test_two_saved_tensors_never_overwrite_each_other_under_a_new_tie(path):
    Tuned().save_to(path)
    with pytest.raises(WeightsMismatchError, match="one tensor in the model, but differ in the archive"):
        Tuned.restore_from(path, arguments={"tied": True})


def test_nor_do_they_in_a_directory_whose_weights_were_replaced(path):
    Tuned(tied=True).save_to(path)
    (unpacked(path) / WEIGHTS).write_bytes(checkpoint(Tuned().state_dict()))
    with pytest.raises(WeightsMismatchError, match="one tensor in the model, but differ in the archive"):
        Tuned.restore_from(path)


def test_an_argument_that_could_not_be_stored_may_bring_another_layer(path):
    with pytest.warns(NeuralTypeWarning, match="activation"):
        Tuned(activation=lambda: nn.ELU(0.5)).save_to(path)
    assert type(Tuned.restore_from(path, arguments={"activation": nn.Tanh}).activation) is nn.Tanh
    assert Tuned.restore_from(path, arguments={"activation": nn.ELU}).activation.alpha == 1


class Adapting(NeuralModule):
    def __init__(self, backbone, rate=0.1):
        super().__init__()
        backbone[1] = nn.Linear(3, 2)
        self.backbone, self.drop = backbone, nn.Dropout(rate)


def test_a_module_that_is_passed_in_is_changed_by_one_constructor_only(path):
    def backbone():
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))

    model = Adapting(backbone()).double()
    with pytest.warns(NeuralTypeWarning, match="backbone"):
        model.save_to(path)
    again = Adapting.restore_from(path, arguments={"backbone": backbone(), "rate": 0.5})
    assert everything(again) == everything(model)
