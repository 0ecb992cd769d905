"""Each record value has names of its own, and shares only those that it is asked to."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypedDict

import attrs
import pydantic
import pytest
from jaxtyping import Float
from probes import FAIL, PASS, annotated, assert_verdict, rejection
from torch import Tensor, zeros

from neuraltypes import NeuralTypeError, shares, spec, typecheck

Steps = Annotated[Tensor, spec("B T")]
Lengths = Annotated[Tensor, spec("B")]
ARBITRARY = pydantic.ConfigDict(arbitrary_types_allowed=True)


@dataclass
class Seq:
    steps: Steps
    lengths: Lengths


class NamedSeq(NamedTuple):
    steps: Steps
    lengths: Lengths


class DictSeq(TypedDict):
    steps: Steps
    lengths: Lengths


@attrs.define
class AttrsSeq:
    steps: Steps
    lengths: Lengths


@pydantic.dataclasses.dataclass(config=ARBITRARY)
class PydanticSeq:
    steps: Steps
    lengths: Lengths


class ModelSeq(pydantic.BaseModel):
    model_config = ARBITRARY
    steps: Steps
    lengths: Lengths


@dataclass
class Pair:
    source: Seq
    target: Seq


@dataclass
class AlignedPair:
    source: Annotated[Seq, shares("B")]
    target: Annotated[Seq, shares("B")]


@dataclass
class Tree:
    value: Annotated[Tensor, spec("n")]
    children: list[Tree]


@dataclass
class Memory:
    keys: Float[Tensor, "B T"]


def seq(batch, time, record=Seq, *, lengths=None):
    return record(steps=zeros(batch, time), lengths=zeros(lengths or batch))


every_kind = pytest.mark.parametrize("record", [Seq, NamedSeq, DictSeq, AttrsSeq, PydanticSeq, ModelSeq])


@every_kind
def test_two_records_may_differ_but_the_fields_of_one_may_not(record):
    cross = annotated(record, record)
    assert_verdict(PASS, cross, seq(2, 8, record), seq(3, 6, record))
    assert_verdict(FAIL, cross, seq(2, 8, record), seq(3, 6, record, lengths=2))


@every_kind
def test_a_record_shares_only_the_names_that_the_signature_writes(record):
    function = annotated(record, record, Lengths)
    assert_verdict(PASS, function, seq(2, 8, record), seq(2, 6, record), zeros(2))
    assert_verdict(FAIL, function, seq(2, 8, record), seq(3, 6, record), zeros(2))


@every_kind
def test_shares_ties_a_name_inside_a_list(record):
    function = annotated(list[Annotated[record, shares("B")]])
    assert_verdict(PASS, function, [seq(2, 8, record), seq(2, 6, record)])
    assert_verdict(FAIL, function, [seq(2, 8, record), seq(3, 8, record)])


SHARED_B = Annotated[Seq, shares("B")]
CALLS = {
    "ragged list": (PASS, (list[Seq], Lengths), ([seq(2, 8), seq(3, 6)], zeros(7))),
    "ragged mapping": (PASS, (dict[str, Seq], Lengths), ({"a": seq(2, 8), "b": seq(3, 6)}, zeros(7))),
    "ragged tuple": (PASS, (tuple[Seq, ...], Lengths), ((seq(2, 8), seq(3, 6)), zeros(7))),
    "optional is by itself": (FAIL, (Seq | None, Lengths), (seq(2, 8), zeros(3))),
    "name written later": (FAIL, (Seq, Lengths), (seq(2, 8), zeros(3))),
    "name written earlier": (FAIL, (Lengths, Seq), (zeros(3), seq(2, 8))),
    "name written in a list": (FAIL, (list[Lengths], Seq), ([zeros(3)], seq(2, 8))),
    "shares around a list": (FAIL, (Annotated[list[Seq], shares("B")],), ([seq(2, 8), seq(3, 8)],)),
    "shares with a tensor": (FAIL, (list[SHARED_B], Lengths), ([seq(2, 8)], zeros(3))),
    "shares on one side only": (PASS, (SHARED_B, Seq), (seq(2, 8), seq(3, 8))),
    "two shared names": (FAIL, (Annotated[Seq, shares("B", "T")],) * 2, (seq(2, 8), seq(2, 6))),
    "records in a record": (PASS, (Pair, Lengths), (Pair(seq(2, 8), seq(3, 6)), zeros(7))),
    "shares in a record": (FAIL, (AlignedPair,), (AlignedPair(seq(2, 8), seq(3, 6)),)),
    "shares goes one scope out": (
        PASS,
        (list[AlignedPair],),
        ([AlignedPair(seq(2, 8), seq(2, 6)), AlignedPair(seq(3, 8), seq(3, 6))],),
    ),
    "recursive record": (PASS, (Tree,), (Tree(zeros(1), [Tree(zeros(2), [Tree(zeros(3), [])])]),)),
    "deep in a recursive record": (FAIL, (Tree,), (Tree(zeros(1), [Tree(zeros(2, 2), [])]),)),
    "jaxtyping on both sides": (PASS, (Memory, Float[Tensor, "B T"]), (Memory(zeros(2, 8)), zeros(3, 1))),
    "jaxtyping in the record": (PASS, (Memory, Steps), (Memory(zeros(2, 8)), zeros(3, 1))),
    "jaxtyping in the signature": (PASS, (Seq, Float[Tensor, "B T"]), (seq(2, 8), zeros(3, 1))),
    "jaxtyping with shares": (
        FAIL,
        (Annotated[Memory, shares("B")], Float[Tensor, "B"]),
        (Memory(zeros(2, 8)), zeros(3)),
    ),
}


@pytest.mark.parametrize(("verdict", "annotations", "values"), CALLS.values(), ids=CALLS)
def test_which_names_a_record_shares(verdict, annotations, values):
    assert_verdict(verdict, annotated(*annotations), *values)


@pytest.mark.parametrize(("verdict", "annotations", "values"), CALLS.values(), ids=CALLS)
def test_compiled_code_shares_the_same_names(verdict, annotations, values, compiler):
    function = annotated(*annotations)
    assert_verdict(verdict, compiler(lambda *values: function(*values)), *values)


@pytest.mark.parametrize(("batch", "verdict"), [(2, PASS), (3, FAIL)])
def test_a_returned_record_shares_the_names_that_the_signature_writes(batch, verdict):
    @typecheck
    def alone(lengths: Lengths) -> Seq:
        return seq(batch, 5)

    @typecheck
    def beside_another_result(lengths: Lengths) -> tuple[Seq, int]:
        return seq(batch, 5), 0

    assert_verdict(verdict, alone, zeros(2))
    assert_verdict(verdict, beside_another_result, zeros(2))


def test_a_function_may_return_its_record_with_other_sizes():
    @typecheck
    def crop(x: Seq) -> Seq:
        return dataclasses.replace(x, steps=x.steps[:, ::2])

    assert_verdict(PASS, crop, seq(2, 8))


def test_each_of_many_arguments_has_its_own_names():
    @typecheck
    def collate(*samples: Seq, weights: Lengths): ...

    assert_verdict(PASS, collate, seq(2, 8), seq(3, 6), weights=zeros(7))


def test_a_formula_in_a_record_reads_its_own_fields():
    @dataclass
    class Heads:
        count: int
        split: Annotated[Tensor, spec("{count} 2*d")]
        single: Annotated[Tensor, spec("d")]

    function = annotated(list[Heads])
    assert_verdict(PASS, function, [Heads(2, zeros(2, 6), zeros(3)), Heads(4, zeros(4, 2), zeros(1))])
    assert_verdict(FAIL, function, [Heads(3, zeros(2, 6), zeros(3))])
    assert_verdict(FAIL, function, [Heads(2, zeros(2, 6), zeros(2))])


@pytest.mark.parametrize(
    ("annotations", "values", "problem"),
    [
        ((Seq,), (seq(2, 8, lengths=3),), "'x.lengths' has B=3, but 'x.steps' has B=2"),
        ((SHARED_B, SHARED_B), (seq(2, 8), seq(3, 8)), "'y.steps' has B=3, but 'x.steps' has B=2"),
        ((list[SHARED_B],), ([seq(2, 8), seq(3, 8)],), "'x[1].steps' has B=3, but 'x[0].steps' has B=2"),
        ((Seq | Lengths | None,), (seq(2, 8, lengths=3),), "'x.lengths' has B=3, but 'x.steps' has B=2"),
    ],
)
def test_a_conflict_names_both_fields(annotations, values, problem):
    assert problem in str(rejection(annotated(*annotations), *values))


def test_a_conflict_with_the_result_names_the_field_of_the_argument():
    @typecheck
    def pool(x: Seq) -> Lengths:
        return x.steps.mean(0)

    assert "'return' has B=8, but 'x.steps' has B=2" in str(rejection(pool, seq(2, 8)))


@pytest.mark.parametrize("annotation", [Annotated[Seq, shares("D")], Annotated[Lengths, shares("B")]])
def test_a_name_that_no_record_has_cannot_be_shared(annotation):
    with pytest.raises(NeuralTypeError, match="is on no record"):
        annotated(annotation)(seq(2, 8))
