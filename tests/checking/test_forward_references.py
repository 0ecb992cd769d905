"""Annotations are evaluated late, so they may name, without quotes, what is not defined yet."""

import dataclasses
import functools
import inspect
import pickle
import warnings
from typing import TYPE_CHECKING, Annotated

import cloudpickle
import pytest
from probes import FAIL, PASS, assert_verdict
from torch import Tensor, nn, zeros

from neuraltypes import NeuralModule, NeuralTypeWarning, spec, typecheck

if TYPE_CHECKING:
    from elsewhere import Unknown


def logged(function):
    return functools.update_wrapper(lambda *args, **kwargs: function(*args, **kwargs), function)


@typecheck
def bare(x: Later): ...
@typecheck
@logged
def over_a_decorator(x: Later): ...
@logged
@typecheck
def under_a_decorator(x: Later): ...


@typecheck
@dataclasses.dataclass
class Batch:
    x: Later
    rest: Batch | None = None

    def replaced(self, x: Later) -> Batch:
        return Batch(x)


class Net(NeuralModule):
    def __init__(self, width: int = 2, trainer: Unknown = None):
        super().__init__()
        self.linear = nn.Linear(width, width)

    @typecheck
    def forward(self, x: Later, trainer: Unknown = None):
        return self.linear(x)


Later = Annotated[Tensor, spec("2")]


def local():
    @typecheck
    def function(x: Local): ...

    Local = Annotated[Tensor, spec("2")]
    return function


@pytest.mark.parametrize(
    "function", [bare, over_a_decorator, under_a_decorator, Batch, Batch(zeros(2)).replaced, local()]
)
def test_a_name_that_is_defined_later_is_found_at_the_call(function):
    with warnings.catch_warnings(action="error"):
        assert_verdict(PASS, function, zeros(2))
        assert_verdict(FAIL, function, zeros(3))


def test_the_wrapper_shows_the_annotation_once_it_is_defined():
    assert inspect.signature(bare).parameters["x"].annotation is bare.__annotations__["x"] is Later


def test_a_name_that_is_never_defined_gets_one_warning():
    @typecheck
    @logged
    def function(x: Later, y: Unknown, z: list[Unknown] | None = None) -> Unknown:
        return y

    with pytest.warns(NeuralTypeWarning, match="function has the annotation Unknown") as caught:
        assert_verdict(PASS, function, zeros(2), zeros(3), [zeros(4)])
    assert len(caught) == 1
    assert_verdict(FAIL, function, zeros(3), zeros(3))


@pytest.mark.filterwarnings("ignore::neuraltypes.NeuralTypeWarning")
def test_a_name_that_is_never_defined_does_not_stop_saving(tmp_path):
    net = Net()
    net(zeros(2))
    net.save_to(tmp_path / "net.nemo")
    for twin in (Net.restore_from(tmp_path / "net.nemo"), pickle.loads(cloudpickle.dumps(net))):
        assert twin(zeros(2)).equal(net(zeros(2)))
        assert_verdict(FAIL, twin, zeros(3))
