"""A call passes if any choice of arms fits all of it."""

import itertools
from dataclasses import dataclass
from typing import Annotated, TypeVar, Union

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxtyping import Float
from probes import FAIL, PASS, annotated, assert_verdict, rejection
from torch import Tensor, zeros

from neuraltypes import spec, typecheck


def shaped(*shapes):
    return Union[*(Annotated[Tensor, spec(shape)] for shape in shapes)]


def function_of(annotations, result=None):
    """A checked function with one parameter for each annotation. It returns its last argument."""
    names = [f"x{index}" for index in range(len(annotations))]
    function = eval(f"lambda {', '.join(names)}, result=None: result")
    function.__annotations__ = dict(zip(names, annotations, strict=True)) | {"return": result}
    return typecheck(function)


SHAPES = st.lists(st.sampled_from("abc"), min_size=1, max_size=2)
PORTS = st.tuples(
    st.lists(SHAPES, min_size=1, max_size=3), st.lists(st.integers(1, 2), min_size=1, max_size=2)
)


def fits(arms, shapes):
    sizes = {}
    return all(
        len(arm) == len(shape)
        and all(sizes.setdefault(*pair) == pair[1] for pair in zip(arm, shape, strict=True))
        for arm, shape in zip(arms, shapes, strict=True)
    )


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(PORTS, min_size=2, max_size=4))
def test_the_verdict_is_that_of_trying_every_choice_of_arms(ports):
    unions, shapes = zip(*ports, strict=True)
    *inputs, result = [shaped(*map(" ".join, arms)) for arms in unions]
    verdict = any(fits(arms, shapes) for arms in itertools.product(*unions))
    assert_verdict(verdict, function_of(inputs, result), *map(zeros, shapes))


CALLS = {
    "a later argument decides": (PASS, [shaped("B", "T"), shaped("B T")], [(5,), (2, 5)]),
    "no arm agrees with it": (FAIL, [shaped("B", "T"), shaped("B T")], [(4,), (2, 5)]),
    "a formula decides": (PASS, [shaped("a", "b"), shaped("2*a a")], [(5,), (4, 2)]),
    "a formula in an arm": (PASS, [shaped("2*a", "3*a"), shaped("a")], [(6,), (2,)]),
    "a formula in no arm": (FAIL, [shaped("2*a", "3*a"), shaped("a")], [(8,), (2,)]),
    "a run decides": (PASS, [shaped("*v", "*v _"), shaped("*v")], [(2, 3), (2,)]),
    "jaxtyping": (PASS, [Float[Tensor, "b"] | Float[Tensor, "t"], Float[Tensor, "b t"]], [(5,), (2, 5)]),
}


@pytest.mark.parametrize(("verdict", "annotations", "shapes"), CALLS.values(), ids=CALLS)
def test_the_rest_of_the_call_chooses_the_arm(verdict, annotations, shapes, compiler):
    function = function_of(annotations)
    assert_verdict(verdict, function, *map(zeros, shapes))
    assert_verdict(verdict, compiler(lambda *values: function(*values)), *map(zeros, shapes))


@pytest.mark.parametrize(("last", "verdict"), [(5, PASS), (4, FAIL)])
def test_each_item_of_a_list_takes_its_own_arm(last, verdict):
    function = annotated(list[shaped("B", "T")], shaped("B T"))
    assert_verdict(verdict, function, [zeros(5), zeros(2)] * 500 + [zeros(last)], zeros(2, 5))


def test_a_search_of_a_trillion_choices_ends_and_rejects_no_correct_call():
    unions = [shaped(f"a{index}", f"b{index}") for index in range(40)]
    last = shaped(" ".join(f"a{index}" for index in range(40)))
    function = function_of([shaped("n"), *unions, last, shaped("n")])
    values = [zeros(3), *[zeros(2)] * 40, zeros([1] * 40)]
    assert_verdict(PASS, function, *values, zeros(3))
    assert_verdict(FAIL, function, *values, zeros(4))


def test_arms_that_overlap_at_every_level_of_a_deep_nest_end():
    type Nest = list[Nest] | list[Nest | None] | shaped("n")
    good, bad = zeros(2), zeros(2, 2)
    for _ in range(40):
        good, bad = [good], [bad]
    assert_verdict(PASS, annotated(Nest), good)
    assert_verdict(FAIL, annotated(Nest), bad)


@dataclass
class Audio:
    wave: shaped("B T")
    lengths: shaped("B")


@dataclass
class Text:
    tokens: shaped("B T")


@pytest.mark.parametrize(
    ("annotation", "value", "problem"),
    [
        (Text | Audio, Audio(zeros(2, 3), zeros(2, 2)), "'x.lengths' has 2 axes, not 1"),
        (list[Text | Audio | None], [None, Text(zeros(2))], "'x[1].tokens' has 1 axis, not 2"),
        (shaped("n") | dict[str, shaped("n")], {"a": zeros(2, 2)}, "\"x['a']\" has 2 axes, not 1"),
        (shaped("3", "n n"), zeros(2, 3), "'x' has n=3"),
        (Text | Audio, 3, "'x' fits no arm of its union"),
    ],
)
def test_a_failed_union_names_what_broke_its_nearest_arm(annotation, value, problem):
    assert problem in str(rejection(annotated(annotation), value))


Constrained = TypeVar("Constrained", shaped("a"), Float[Tensor, "a b"])
Bounded = TypeVar("Bounded", bound=shaped("a", "a b"))


@pytest.mark.parametrize("variable", [Constrained, Bounded])
@pytest.mark.parametrize(
    ("shape", "verdict"), [((2,), PASS), ((2, 3), PASS), ((3,), FAIL), ((2, 1, 1), FAIL)]
)
def test_a_type_variable_over_arrays_is_a_union(variable, shape, verdict):
    assert_verdict(verdict, annotated(shaped("a"), variable), zeros(2), zeros(shape))
