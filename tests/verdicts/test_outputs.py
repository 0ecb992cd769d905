"""How returned values find their ports."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from probes import FAIL, PASS, assert_verdict, rejection, returning, tag_of
from torch import zeros

from neuraltypes import LengthsType, LogitsType, LossType, NeuralType, spec

LOGITS, LENGTHS = NeuralType("BT", LogitsType()), NeuralType("B", LengthsType())
LOSS = NeuralType((), LossType(), optional=True)
OPTIONAL_NEST = [NeuralType("B", optional=True)]
Pair = namedtuple("Pair", ["first", "second"])


@dataclass
class Fields:
    lengths: torch.Tensor
    logits: torch.Tensor


@dataclass
class ModelOutput(OrderedDict):
    """A dataclass that is also a mapping of its fields that are not None, as Hugging Face's is."""

    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    lengths: torch.Tensor | None = None

    def __post_init__(self):
        self.update({name: value for name, value in vars(self).items() if value is not None})

    def __getitem__(self, key):
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


@pytest.mark.parametrize(
    ("ports", "value", "verdict"),
    [
        ([LOGITS], zeros(2, 3), PASS),
        ([LOGITS], zeros(2), FAIL),
        ([LOGITS], (zeros(2, 3),), PASS),
        ([LOGITS], [zeros(2, 3)], PASS),
        ([LOGITS], None, PASS),
        ([LOGITS], (zeros(2, 3), zeros(2, 3)), FAIL),
        ([LOGITS], (), FAIL),
        ([LOGITS, LENGTHS], (zeros(2, 3), zeros(2)), PASS),
        ([LOGITS, LENGTHS], [zeros(2, 3), zeros(2)], PASS),
        ([LOGITS, LENGTHS], Pair(zeros(2, 3), zeros(2)), PASS),
        ([LOGITS, LENGTHS], (zeros(2, 3), None), PASS),
        ([LOGITS, LENGTHS], (zeros(2), zeros(2, 3)), FAIL),
        ([LOGITS, LENGTHS], zeros(2, 3), FAIL),
        ([LOGITS, LENGTHS], (zeros(2, 3), zeros(2), zeros(())), FAIL),
        ([LENGTHS, LENGTHS], zeros(2, 3).max(dim=1), PASS),
        ([LOGITS, LOSS], zeros(2, 3), PASS),
        ([LOGITS, LOSS], (zeros(2, 3),), PASS),
        ([LOGITS, LOSS], (zeros(2, 3), zeros(())), PASS),
        ([LOGITS, LOSS], (zeros(2, 3), zeros(1)), FAIL),
        ([[LENGTHS]], [zeros(2), zeros(3), zeros(4)], PASS),
        ([[LENGTHS]], (zeros(2), zeros(3)), PASS),
        ([[LENGTHS]], ([zeros(2), zeros(3)],), PASS),
        ([[LENGTHS]], [], PASS),
        ([[LENGTHS]], zeros(2), PASS),
        ([[LENGTHS]], [zeros(2), zeros(3, 1)], FAIL),
        ([[LENGTHS]], [[zeros(2)]], FAIL),
        ([[[LENGTHS]]], [[zeros(2)], [zeros(2)]], PASS),
        ([[[LENGTHS]]], [zeros(2)], FAIL),
        ([LOGITS, [LENGTHS]], (zeros(2, 3), [zeros(2), zeros(2)]), PASS),
        ([LOGITS, LENGTHS], (zeros(2, 3), [zeros(2)]), FAIL),
        ([LOGITS, OPTIONAL_NEST], (zeros(2, 3), None), PASS),
        ([LOGITS, NeuralType()], (zeros(2, 3), (zeros(1), zeros(1, 1))), PASS),
    ],
)
def test_outputs_match_ports_by_position(ports, value, verdict):
    assert_verdict(verdict, returning(value, dict(zip("ab", ports, strict=False))))


def test_a_lone_container_takes_a_tuple_of_one_tensor():
    assert_verdict(PASS, returning((zeros(2),), {"states": [LENGTHS]}))


def test_each_output_gets_its_ports_tag():
    value = zeros(2, 3), [zeros(2), zeros(2)]
    assert returning(value, {"logits": LOGITS, "lengths": [LENGTHS]})() is value
    assert [tag_of(tensor) for tensor in (value[0], *value[1])] == [LOGITS, LENGTHS, LENGTHS]


@pytest.mark.parametrize("record", [dict, OrderedDict, Fields, ModelOutput])
@pytest.mark.parametrize(
    "ports",
    [
        {"logits": LOGITS, "lengths": LENGTHS},
        {"logits": spec("B T", LogitsType), "lengths": spec("B", LengthsType)},
    ],
    ids=["NeuralType", "spec"],
)
class TestRecords:
    def test_ports_match_by_name(self, ports, record):
        logits, lengths = zeros(2, 3), zeros(2)
        returning(record(lengths=lengths, logits=logits), ports)()
        assert (tag_of(logits), tag_of(lengths)) == (ports["logits"], ports["lengths"])

    def test_a_bad_field_is_named(self, ports, record):
        assert rejection(returning(record(logits=zeros(2, 3), lengths=zeros(2, 1)), ports)).port == "lengths"


@pytest.mark.parametrize(
    ("value", "verdict"),
    [
        (ModelOutput(logits=zeros(2, 3), lengths=zeros(2)), PASS),
        (ModelOutput(zeros(()), zeros(2, 3), zeros(2)), PASS),
        (ModelOutput(zeros(1), zeros(2, 3), zeros(2)), FAIL),
        (ModelOutput(logits=zeros(2, 3), lengths=zeros(5)), FAIL),
        (ModelOutput(logits=zeros(2, 3)), FAIL),
        ({"logits": zeros(2, 3), "lengths": zeros(2), "extra": zeros(9)}, PASS),
        ({"logits": zeros(2, 3)}, FAIL),
        ({"other": zeros(2, 3)}, FAIL),
    ],
)
def test_spec_ports_need_their_fields_and_share_sizes(value, verdict):
    ports = {"loss": spec("", optional=True), "logits": spec("B T"), "lengths": spec("B")}
    assert_verdict(verdict, returning(value, ports))


def test_nemo_ports_leave_alone_a_record_without_their_names():
    value = {"scores": zeros(7)}
    assert_verdict(PASS, returning(value, {"logits": LOGITS}))
    assert tag_of(value["scores"]) is None
