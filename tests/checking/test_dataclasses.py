"""`@typecheck` on a dataclass checks its construction."""

import dataclasses
import inspect
import pickle
from dataclasses import InitVar, dataclass, field
from typing import Annotated, ClassVar, Generic, TypeVar

import pytest
from probes import FAIL, PASS, assert_verdict, rejection, tagged
from torch import Tensor, zeros

from neuraltypes import LengthsType, LogitsType, NeuralType, spec, typecheck

Signal = Annotated[Tensor, spec("B T")]
Lengths = Annotated[Tensor, spec("B", LengthsType)]


@typecheck
@dataclass
class Batch:
    signal: Signal
    lengths: Lengths
    extras: list[Signal] = field(default_factory=list)
    table: ClassVar[Signal]


@typecheck()
@dataclass(frozen=True, slots=True)
class Frozen:
    signal: "Signal"
    lengths: "Lengths"


@typecheck
@dataclass
class Inherited(Batch):
    name: str = ""


@typecheck
@dataclass
class Consumed:
    signal: Signal
    lengths: InitVar[Lengths]


@pytest.mark.parametrize("record", [Batch, Frozen, Inherited, Consumed])
@pytest.mark.parametrize(
    ("lengths", "verdict"),
    [(zeros(2), PASS), (zeros(3), FAIL), (None, FAIL), (tagged(NeuralType("B", LogitsType())), FAIL)],
)
def test_fields_are_checked_together(record, lengths, verdict):
    assert_verdict(verdict, record, zeros(2, 5), lengths)
    assert_verdict(verdict, record, lengths=lengths, signal=zeros(2, 5))


def test_a_field_with_a_factory_is_checked_when_given():
    assert Batch(zeros(2, 5), zeros(2)).extras == []
    assert rejection(Batch, zeros(2, 5), zeros(2), [zeros(2, 6)]).port == "extras"


def test_replace_is_checked():
    error = rejection(dataclasses.replace, Frozen(zeros(2, 5), zeros(2)), lengths=zeros(3))
    assert error.port == "lengths"
    assert "Frozen" in error.function


def test_the_class_stays_a_dataclass():
    batch = pickle.loads(pickle.dumps(Batch(zeros(2, 5), zeros(2))))
    assert type(batch) is Batch
    assert [item.name for item in dataclasses.fields(batch)] == ["signal", "lengths", "extras"]
    assert list(inspect.signature(Batch).parameters) == ["signal", "lengths", "extras"]


def test_a_model_output_can_be_rebuilt_from_its_entries():
    @typecheck
    @dataclass
    class Output(dict):
        logits: Annotated[Tensor, spec("n")] = None

    assert_verdict(PASS, Output, {"logits": zeros(2)})
    assert_verdict(PASS, Output, iter([("logits", zeros(2))]))
    assert_verdict(FAIL, Output, zeros(2, 2))


def test_a_constructor_of_its_own_keeps_its_own_annotations():
    @typecheck
    @dataclass(init=False)
    class Stacked:
        x: Annotated[Tensor, spec("n d")]

        def __init__(self, x: list[Annotated[Tensor, spec("d")]]):
            self.x = x

    assert_verdict(PASS, Stacked, [zeros(2)])
    assert_verdict(FAIL, Stacked, zeros(2, 2))


def test_an_inherited_field_has_the_argument_that_its_generic_base_was_given():
    T = TypeVar("T")

    @dataclass
    class Box(Generic[T]):
        first: T

    @dataclass
    class Pair(Box[Annotated[Tensor, spec("2")]], Generic[T]):
        second: T

    @typecheck
    def take(pair: Pair[Annotated[Tensor, spec("3")]]): ...

    assert_verdict(PASS, take, Pair(zeros(2), zeros(3)))
    assert_verdict(FAIL, take, Pair(zeros(3), zeros(3)))
    assert_verdict(FAIL, take, Pair(zeros(2), zeros(2)))
