import enum
import traceback
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Annotated

import pytest
import torch
from probes import annotated, rejection, returning, tagged, taking
from torch import Tensor, zeros

import neuraltypes
from neuraltypes import (
    AudioSignal,
    EncodedRepresentation,
    LogitsType,
    LogprobsType,
    NeuralModule,
    NeuralType,
    ProbsType,
    spec,
    typecheck,
)

Vector = Annotated[Tensor, spec("n")]


class Decoder(NeuralModule):
    @property
    def input_types(self):
        return {"features": [NeuralType("BDT", EncodedRepresentation())]}

    @typecheck()
    def forward(self, features):
        return None


@dataclass
class Batch:
    layers: dict[str, list[Vector]]


@typecheck(input_types={"signal": spec("B T"), "lengths": spec("B")}, output_types={"y": spec("B T//2")})
def subsample(signal, lengths):
    return signal + 1


@pytest.fixture
def transposed():
    time_major = tagged(NeuralType("BTD", EncodedRepresentation()), 8, 64, 64)
    return rejection(Decoder(), [zeros(1, 1, 1), zeros(1, 1, 1), time_major])


def test_a_message_says_where_what_and_how_to_mend_it(transposed):
    assert str(transposed) == (
        "Decoder.forward: input 'features[2]' has its axes in another order\n"
        "  expected  (B, D, T) EncodedRepresentation\n"
        "  got       (B, T, D) EncodedRepresentation, float32[8, 64, 64]\n"
        "  hint      features[2].transpose(1, 2)\n"
        "  note      if its values were changed through .data, clear its tag: del features[2].neural_type"
    )


def test_the_facts_are_attributes(transposed):
    facts = {
        "function": "Decoder.forward",
        "side": "input",
        "port": "features",
        "path": "features[2]",
        "problem": "has its axes in another order",
        "expected": "(B, D, T) EncodedRepresentation",
        "got": "(B, T, D) EncodedRepresentation, float32[8, 64, 64]",
        "sizes": {},
        "hint": "features[2].transpose(1, 2)",
    }
    assert isinstance(transposed, TypeError)
    assert {name: getattr(transposed, name) for name in facts} == facts


def test_an_inherited_method_is_named_for_the_instances_class():
    class SmallDecoder(Decoder):
        pass

    assert "SmallDecoder" in rejection(SmallDecoder(), [zeros(1)]).function


@pytest.mark.parametrize("order", ["BTHW", "WHTB", "THWB", "HBWT", "TBWH"])
@pytest.mark.parametrize("port", [NeuralType("BHTW"), spec("B H T W"), spec("B H steps W")], ids=str)
def test_the_hint_for_axes_puts_them_in_order(port, order):
    sizes = {"B": 2, "H": 3, "T": 4, "W": 5}
    x = tagged(NeuralType(order), *[sizes[axis] for axis in order])
    assert eval(rejection(taking(port), x).hint).shape == (2, 3, 4, 5)


@pytest.mark.parametrize(
    ("given", "wanted", "hint"),
    [
        (LogitsType, LogprobsType, "log_softmax"),
        (LogitsType, ProbsType, ".softmax"),
        (ProbsType, LogprobsType, "log"),
    ],
)
def test_an_element_mismatch_names_the_usual_hint(given, wanted, hint):
    assert hint in rejection(taking(NeuralType("BD", wanted())), tagged(NeuralType("BD", given()))).hint


def test_a_path_leads_to_the_value():
    x = Batch({"top": [zeros(2), zeros(3)]})
    assert eval(rejection(annotated(Batch), x).path) is x.layers["top"][1]


def test_a_size_conflict_inside_a_record_names_both_fields():
    record = make_dataclass("Record", [("a", Vector), ("b", Vector)])
    assert rejection(annotated(record), record(zeros(2), zeros(3))).problem == "has n=3, but 'x.a' has n=2"


def test_a_size_conflict_names_both_ports_and_the_sizes_so_far():
    error = rejection(subsample, zeros(8, 100), zeros(7))
    assert (error.port, error.sizes) == ("lengths", {"B": 8, "T": 100})
    assert "signal" in str(error)


MESSAGES = {
    "rank": (
        lambda: taking(NeuralType("BT"))(zeros(3)),
        "input 'x' has 1 axis, not 2\n  expected  (B, T)\n  got       float32[3]",
    ),
    "size conflict": (
        lambda: subsample(zeros(8, 100), zeros(7)),
        (
            "input 'lengths' has B=7, but 'signal' has B=8\n"
            "  expected  (B)\n"
            "  got       float32[7]\n"
            "  sizes     B=8, T=100"
        ),
    ),
    "formula": (
        lambda: subsample(zeros(8, 100), zeros(8)),
        (
            "output 'y' has size 100 where T//2 is 50\n"
            "  expected  (B, T//2)\n"
            "  got       float32[8, 100]\n"
            "  sizes     B=8, T=100"
        ),
    ),
    "dtype": (
        lambda: taking(spec("B", dtype="int"))(zeros(3)),
        "input 'x' has dtype float32, not int\n  expected  (B), int\n  got       float32[3]",
    ),
    "parameter": (
        lambda: taking(NeuralType("BT", AudioSignal(16000)))(tagged(NeuralType("BT", AudioSignal(8000)))),
        (
            "input 'x' has freq=8000, not freq=16000\n"
            "  expected  (B, T) AudioSignal(freq=16000)\n"
            "  got       (B, T) AudioSignal(freq=8000), float32[2, 2]\n"
            "  hint      resample it to 16000 Hz\n"
            "  note      if its values were changed through .data, clear its tag: del x.neural_type"
        ),
    ),
    "elements": (
        lambda: taking(spec("B V", LogprobsType))(tagged(spec("B V", LogitsType))),
        (
            "input 'x' holds LogitsType, not LogprobsType\n"
            "  expected  (B, V) LogprobsType\n"
            "  got       (B, V) LogitsType, float32[2, 2]\n"
            "  hint      x.log_softmax(dim=-1)\n"
            "  note      if its values were changed through .data, clear its tag: del x.neural_type"
        ),
    ),
    "not a tensor": (
        lambda: taking(spec("B"))(None),
        "input 'x' is None, but is not optional\n  expected  (B)\n  got       None",
    ),
    "depth": (
        lambda: taking([NeuralType("B")])([[zeros(3)]]),
        (
            "input 'x[0][0]' is at nesting depth 2, not 1\n"
            "  expected  [(B)]\n"
            "  got       float32[3]\n"
            "  hint      to take it as it is, put the port's type inside 2 lists"
        ),
    ),
    "union": (
        lambda: annotated(Vector | list[Vector])(zeros(2, 2)),
        "input 'x' has 2 axes, not 1\n  expected  (n)\n  got       float32[2, 2]",
    ),
    "several values for one port": (
        lambda: returning((zeros(3), zeros(3)), {"y": NeuralType("B")})(),
        (
            "returned 2 values for 1 output port\n"
            "  expected  y\n"
            "  got       tuple of 2 items\n"
            "  hint      to return a list or tuple, declare a container: {'y': [NeuralType(...)]}"
        ),
    ),
}


@pytest.mark.parametrize(("call", "message"), MESSAGES.values(), ids=MESSAGES)
def test_each_kind_of_violation_has_its_message(call, message):
    assert str(rejection(call)).partition(": ")[2] == message


@pytest.mark.parametrize("call", [call for call, _ in MESSAGES.values()], ids=MESSAGES)
def test_the_traceback_does_not_descend_into_the_checker(call):
    error = rejection(call)
    frames = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    last_of_ours = max(index for index, path in enumerate(frames) if path == Path(__file__))
    assert not any(path.is_relative_to(Path(neuraltypes.__file__).parent) for path in frames[last_of_ours:])
    assert error.__context__ is None or error.__suppress_context__


class Unprintable:
    def __repr__(self):
        pytest.fail("the value was printed")


@pytest.mark.parametrize(
    "value",
    [
        torch.full((1, 1), 31337.0).expand(10**6, 10**6),
        [31337] * 100_000,
        "31337" * 100_000,
        Unprintable(),
        {torch.tensor(31337): zeros(2, 2)},
        {Unprintable(): zeros(2, 2)},
        {"k" * 100_000: zeros(2, 2)},
        {(1,) * 100_000: zeros(2, 2)},
    ],
    ids=["tensor", "list", "text", "object", "tensor-key", "object-key", "text-key", "tuple-key"],
)
def test_a_message_is_short_and_shows_no_contents(value):
    message = str(rejection(annotated(dict[object, Vector]), value))
    assert "31337" not in message
    assert len(message) < 500


def test_a_key_that_is_an_enum_is_named():
    head = enum.Enum("Head", "WORDS TAGS")
    error = rejection(annotated(dict[head, Annotated[Tensor, spec("B")]]), {head.TAGS: torch.zeros(2, 2)})
    assert error.path == "x[Head.TAGS]"
