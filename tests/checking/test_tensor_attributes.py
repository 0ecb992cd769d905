"""A tag lies among a tensor's other attributes, however Python happens to store those."""

import copy
import gc
import sys
from typing import Annotated

import pytest
import torch
from probes import FAIL, PASS, assert_verdict
from torch import Tensor, nn

from neuraltypes import LogitsType, ProbsType, backend, spec, typecheck

LOGITS = spec("b", LogitsType())


@typecheck
def make(change) -> Annotated[Tensor, LOGITS]:
    tensor = torch.zeros(2)
    change(tensor)
    return tensor


@typecheck
def take_probabilities(x: Annotated[Tensor, spec("b", ProbsType())]): ...


def change_class_and_back(tensor):
    tensor.__class__ = nn.Parameter
    tensor.__class__ = Tensor


CHANGES = {
    "none": (lambda tensor: None, {}),
    "one attribute": (lambda tensor: setattr(tensor, "a", 1), {"a": 1}),
    "a deleted attribute": (lambda tensor: (setattr(tensor, "a", 1), delattr(tensor, "a")), {}),
    "its dict is read": (vars, {}),
    "its dict grows": (
        lambda tensor: vars(tensor).update(dict.fromkeys(map(str, range(50)))),
        dict.fromkeys(map(str, range(50))),
    ),
    "its dict is replaced": (lambda tensor: setattr(tensor, "__dict__", {"a": 1}), {"a": 1}),
    "its class is changed": (change_class_and_back, {}),
}


@pytest.mark.parametrize(("change", "attributes"), CHANGES.values(), ids=CHANGES)
def test_a_tag_counts_until_it_is_removed_and_disturbs_nothing(change, attributes):
    for _ in range(3):
        tensor = make(change)
        assert_verdict(FAIL, take_probabilities, tensor)
        assert copy.copy(vars(tensor)).items() >= attributes.items()
        assert len(vars(tensor)) == len(list(vars(tensor))) == len(attributes) + 1
        assert tensor.neural_type == LOGITS
        vars(tensor).clear()
        assert_verdict(PASS, take_probabilities, tensor)


def test_a_tag_dies_with_its_tensor():
    def holders_of_the_type():
        for _ in range(100):
            make(id).mul_(2)
        return sys.getrefcount(LOGITS)

    assert holders_of_the_type() == holders_of_the_type()


@pytest.mark.skipif(backend() != "native", reason="the Python walk reads `__dict__`")
def test_a_call_makes_no_dict_for_a_tensor():
    for _ in range(3):
        argument, result = torch.zeros(2), make(id)
        take_probabilities(argument)
    assert dict not in map(type, gc.get_referents(argument, result))
