"""How annotations nest."""

from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import (  # noqa: UP035
    Annotated,
    List,
    Literal,
    NamedTuple,
    NotRequired,
    Optional,
    TypeAliasType,
    TypeVar,
    TypeVarTuple,
    Unpack,
)

import numpy as np
import pytest
import torch
from probes import FAIL, PASS, annotated, assert_verdict, rejection, tag_of, tagged
from torch import Tensor, nn, zeros
from typing_extensions import TypedDict

from neuraltypes import LogitsType, NeuralType, ProbsType, spec, typecheck

Vector = Annotated[Tensor, spec("n")]
Square = Annotated[Tensor, spec("n n")]
two, three, square = zeros(2), zeros(3), zeros(2, 2)

Item = TypeVar("Item")
Vectors = TypeAliasType("Vectors", list[Vector])
Twice = TypeAliasType("Twice", tuple[Item, Item], type_params=(Item,))
Tree = TypeAliasType("Tree", "Vector | list[Tree] | dict[str, Tree]")


class State(NamedTuple):
    hidden: Vector
    cell: Square
    step: int = 0


class Sample(TypedDict):
    signal: Vector
    mask: NotRequired[Vector]
    name: str


@dataclass
class Batch:
    signal: Vector
    states: list[State]
    note: str = ""


@dataclass(slots=True, frozen=True)
class Node:
    value: Vector
    next: "Node | None" = None


@dataclass
class LabelledBatch(Batch):
    labels: Vector | None = None


CASES = {
    "leaf": [
        (Vector, two, PASS),
        (Vector, nn.Parameter(two), PASS),
        *[(Vector, value, FAIL) for value in (None, 2.0, "ab", [two], [0.0, 0.0])],
        (Annotated[Tensor, "a note", spec("n"), 7], square, FAIL),
        (Annotated[Vector, "a note"], square, FAIL),
        (Annotated[np.ndarray, spec("n")], np.zeros(2), PASS),
        (Annotated[np.ndarray, spec("n")], np.zeros((2, 2)), FAIL),
        (Annotated[Tensor, NeuralType("B")], square, FAIL),
    ],
    "optional": [
        (Vector | None, None, PASS),
        (Vector | None, square, FAIL),
        (Vector | None, "text", FAIL),
        (Optional[Vector], None, PASS),
        (Annotated[Tensor | None, spec("n")], None, PASS),
        (Annotated[Tensor | None, spec("n")], square, FAIL),
        (Annotated[Tensor, spec("n", optional=True)], None, PASS),
        (list[Vector] | None, None, PASS),
        (list[Vector | None], [None, two], PASS),
        (list[Vector], [None, two], FAIL),
    ],
    "sequence": [
        (list[Vector], [], PASS),
        (list[Vector], [two, two], PASS),
        (list[Vector], [two, three], FAIL),
        (list[Vector], two, FAIL),
        (list[Vector], None, FAIL),
        (list[Vector], [[two]], FAIL),
        (List[Vector], [square], FAIL),  # noqa: UP006
        (list[list[Vector]], [[two], [], [two]], PASS),
        (list[list[Vector]], [[two], [three]], FAIL),
        (list[Annotated[Tensor, spec("_")]], [two, three], PASS),
        (Sequence[Vector], (two, two), PASS),
        (Sequence[Vector], deque([two, two]), PASS),
        (Sequence[Vector], deque([two, three]), FAIL),
        (Sequence[Vector], square, FAIL),
        (Sequence[Vector], "text", FAIL),
        (tuple[Vector, ...], (), PASS),
        (tuple[Vector, ...], (two, two, three), FAIL),
        (tuple[Vector, int, Square], (two, 1, square), PASS),
        (tuple[Vector, int, Square], (three, 1, square), FAIL),
        (tuple[Vector, Square], (two,), FAIL),
        (tuple[Vector, Square], (two, square, two), FAIL),
    ],
    "mapping": [
        (dict[str, Vector], {}, PASS),
        (dict[str, Vector], {"a": two, "b": two}, PASS),
        (dict[str, Vector], OrderedDict(a=two, b=three), FAIL),
        (dict[str, Vector], [two], FAIL),
        (dict[int, list[Vector]], {1: [two], 2: [three]}, FAIL),
        (Mapping[str, Vector], MappingProxyType({"a": two}), PASS),
        (Mapping[str, Vector], UserDict(a=two, b=three), FAIL),
    ],
    "union": [
        (Vector | Square, two, PASS),
        (Vector | Square, square, PASS),
        (Vector | Square, zeros(2, 3), FAIL),
        (Vector | list[Vector], [two, two], PASS),
        (Vector | list[Vector], [two, three], FAIL),
        (Vector | float, 0.5, PASS),
        (Vector | float, 1, PASS),
        (Vector | float, square, FAIL),
        (Vector | Literal["auto"], "auto", PASS),
        (Vector | Literal["auto"], square, FAIL),
        (Vector | Callable[[], int], int, PASS),
        (Vector | list[int], [1, 2], PASS),
        (Vector | Tensor, square, PASS),
        (Annotated[Tensor | float, spec("n")], 0.5, PASS),
    ],
    "record": [
        (State, State(two, square), PASS),
        (State, State(three, square), FAIL),
        (State, two, FAIL),
        (Sample, {"signal": two, "name": "a"}, PASS),
        (Sample, {"signal": two, "mask": two, "name": "a", "extra": square}, PASS),
        (Sample, {"signal": two, "mask": three, "name": "a"}, FAIL),
        (Sample, {"mask": two, "name": "a"}, FAIL),
        (Batch, Batch(two, [State(two, square)]), PASS),
        (Batch, Batch(three, [State(two, square)]), PASS),
        (Batch, Batch(two, [State(three, square)]), FAIL),
        (Batch, LabelledBatch(two, []), PASS),
        (Batch, None, FAIL),
        (LabelledBatch, LabelledBatch(two, [], labels=three), FAIL),
        (list[Batch], [Batch(two, []), Batch(three, [])], PASS),
        (Node, Node(two, Node(two, Node(two))), PASS),
        (Node, Node(two, Node(two, Node(square))), FAIL),
    ],
    "alias": [
        (Vectors, [two, two], PASS),
        (Vectors, [two, three], FAIL),
        (Twice[Vector], (two, two), PASS),
        (Twice[Vector], (two, three), FAIL),
        (Tree, two, PASS),
        (Tree, [two, {"a": [two, []]}], PASS),
        (Tree, [two, {"a": [three]}], FAIL),
    ],
}


@pytest.mark.parametrize(
    ("annotation", "value", "verdict"),
    [pytest.param(*case, id=group) for group, cases in CASES.items() for case in cases],
)
def test_a_value_must_fit_its_annotation_on_either_side(annotation, value, verdict):
    def produce() -> annotation:
        return value

    assert_verdict(verdict, annotated(annotation), value)
    assert_verdict(verdict, typecheck(produce))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (list[Vector], [two]),
        (dict[str, Vector], {"a": two}),
        (State, State(two, square)),
        (Sample, {"signal": two, "name": "a"}),
        (Batch, Batch(two, [])),
        (Square | Vector, two),
    ],
)
def test_a_name_has_one_size_across_parameters(annotation, value):
    assert_verdict(PASS, annotated(annotation, Vector), value, two)
    assert_verdict(FAIL, annotated(annotation, Vector), value, three)


@pytest.mark.parametrize(("first", "second"), [("n 5", "_ n"), ("*n 5", "_ *n")])
def test_a_failed_arm_leaves_no_bindings(first, second):
    either = Annotated[Tensor, spec(first)] | Annotated[Tensor, spec(second)]
    function = annotated(either, Annotated[Tensor, spec(second[2:])])
    assert_verdict(PASS, function, zeros(2, 3), three)
    assert_verdict(FAIL, function, zeros(2, 3), two)


def test_an_output_takes_the_tag_of_the_arm_that_matched():
    logits, probs = spec("n", LogitsType), spec("n", ProbsType)

    @typecheck
    def produce() -> tuple[Annotated[Tensor, logits], Square] | tuple[Annotated[Tensor, probs], Vector]:
        return zeros(2), zeros(2)

    first, _ = produce()
    assert tag_of(first) == probs
    assert_verdict(FAIL, annotated(Annotated[Tensor, logits]), first)


def test_a_tag_chooses_among_the_arms():
    either = Annotated[Tensor, spec("n", LogitsType)] | Annotated[Tensor, spec("n n", ProbsType)]
    assert_verdict(PASS, annotated(either), tagged(NeuralType("BB", ProbsType())))
    assert_verdict(FAIL, annotated(either), tagged(NeuralType("B", ProbsType())))


def test_leaves_of_a_returned_record_are_tagged():
    @typecheck
    def produce() -> Batch:
        return Batch(zeros(2), [State(zeros(2), zeros(2, 2))])

    batch = produce()
    assert (tag_of(batch.signal), tag_of(batch.states[0].cell)) == (spec("n"), spec("n n"))


@pytest.mark.parametrize(
    "annotation",
    [int, Tensor, list[Tensor], torch.device, Annotated[int, "a note"], Callable[[Vector], Vector]],
)
def test_a_parameter_without_a_tensor_declaration_is_left_alone(annotation):
    assert_verdict(PASS, annotated(Vector, annotation), two, "anything", z=square)


@pytest.mark.parametrize(
    ("args", "kwargs", "verdict"),
    [
        ((), {}, PASS),
        ((two, two), {"a": square, "b": square}, PASS),
        ((two, three), {}, FAIL),
        ((three,), {"a": square}, FAIL),
        ((), {"a": square, "b": two}, FAIL),
    ],
)
def test_starred_parameters_check_each_value(args, kwargs, verdict):
    @typecheck
    def function(*vectors: Vector, **squares: Square):
        return None

    assert_verdict(verdict, function, *args, **kwargs)


def test_checking_adds_no_key_to_a_default_dict():
    sample = defaultdict(lambda: two, signal=two)
    annotated(Sample)(sample)
    assert list(sample) == ["signal"]


def test_a_recursive_alias_refuses_a_cycle():
    cycle = [two]
    cycle.extend([cycle, cycle])
    assert len(str(rejection(annotated(Tree), cycle))) < 600


@pytest.mark.parametrize(
    "annotation",
    [
        spec("n", LogitsType),
        Annotated[Tensor, LogitsType],
        TypeVar("T", bound=Annotated[Tensor, LogitsType()]),
    ],
    ids=["bare", "element type", "bound"],
)
def test_other_ways_to_write_a_type_are_not_skipped(annotation):
    assert_verdict(PASS, annotated(annotation), tagged(spec("B", LogitsType)))
    assert_verdict(FAIL, annotated(annotation), tagged(spec("B", ProbsType)))


@pytest.mark.parametrize(
    ("annotation", "value", "verdict"),
    [
        (tuple[Square, Unpack[tuple[Vector, ...]]], (square,), PASS),
        (tuple[Square, *tuple[Vector, ...]], (square, two, two), PASS),
        (tuple[Square, *tuple[Vector, ...]], (square, two, three), FAIL),
        (tuple[Square, *tuple[Vector, Vector]], (square, two, two), PASS),
        (tuple[Square, *tuple[Vector, Vector]], (square, two), FAIL),
        (tuple[Square, tuple[Vector, *TypeVarTuple("Rest")]], (square, (two, 1, "a")), PASS),
    ],
)
def test_a_tuple_may_unpack_another(annotation, value, verdict):
    assert_verdict(verdict, annotated(annotation), value)


def test_starred_parameters_may_be_unpacked():
    @typecheck
    def function(*vectors: *tuple[Vector, ...], **sample: Unpack[Sample]):
        return None

    assert_verdict(PASS, function, two, signal=two, name="a", other=square)
    assert_verdict(FAIL, function, two, three)
    assert rejection(function, two, signal=two, mask=three).port == "mask"
