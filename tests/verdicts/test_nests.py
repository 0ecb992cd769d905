"""Containers in NeMo's spelling, and the limits on all nests."""

import pytest
from probes import FAIL, PASS, assert_verdict, rejection, returning, tagged, taking
from torch import zeros

from neuraltypes import LengthsType, LogitsType, NeuralType, spec

LEAF = NeuralType("B", LengthsType())
good, misshapen, mistagged = zeros(2), zeros(2, 2), tagged(NeuralType("B", LogitsType()))


class Items(list):
    pass


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("port", "value", "verdict"),
    [
        ([LEAF], [good, zeros(5)], PASS),
        ([LEAF], (good, good), PASS),
        ((LEAF,), [good], PASS),
        ([LEAF], [], PASS),
        ([LEAF], [good, None, "text"], PASS),
        ([LEAF], good, PASS),
        ([[LEAF]], good, PASS),
        ([LEAF], misshapen, FAIL),
        ([LEAF], [good, misshapen], FAIL),
        ([LEAF], Items([good, misshapen]), FAIL),
        ([LEAF], [good, mistagged], FAIL),
        ([LEAF], [[good]], FAIL),
        (LEAF, [good], FAIL),
        (LEAF, [], PASS),
        ([[LEAF]], [[good], (good, good), []], PASS),
        ([[LEAF]], [good], FAIL),
        ([[LEAF]], [[good], good], FAIL),
        ([[LEAF]], [[good], [[good]]], FAIL),
        (NeuralType(), (good, misshapen), PASS),
    ],
)
def test_a_nest_has_its_declared_depth(port, value, verdict):
    assert_verdict(verdict, taking(port), value)


@pytest.mark.parametrize(
    ("value", "verdict"),
    [(good, PASS), ([good, [good, ([good],)]], PASS), ([[misshapen]], FAIL), ([good, [[mistagged]]], FAIL)],
)
@pytest.mark.parametrize("port", [LEAF, [[LEAF]]])
def test_ignore_collections_ignores_depth_and_nothing_else(port, value, verdict):
    assert_verdict(verdict, taking(port, ignore_collections=True), value)


def test_ignore_collections_applies_to_outputs():
    leaf = zeros(2)
    returning(([[leaf]], None), {"a": LEAF, "b": LEAF}, ignore_collections=True)()
    assert leaf.neural_type == LEAF


@pytest.mark.parametrize(
    ("port", "value", "verdict"),
    [
        ([spec("B")], [good, good], PASS),
        ([spec("B")], [good, zeros(5)], FAIL),
        ([spec("_")], [good, zeros(5)], PASS),
        ([spec("B")], good, FAIL),
        ([spec("B")], [good, None], FAIL),
        ([spec("B")], None, FAIL),
        ([spec("B", optional=True)], None, PASS),
        (spec("B"), [good], FAIL),
        (spec("B"), [], FAIL),
    ],
)
def test_a_nest_of_specs_is_strict(port, value, verdict):
    assert_verdict(verdict, taking(port), value)


@pytest.mark.parametrize("position", [0, 617, 999])
def test_every_leaf_is_checked(position):
    leaves = [good] * 1000
    leaves[position] = misshapen
    assert f"'x[{position}]'" in str(rejection(taking([LEAF]), leaves))


@pytest.mark.parametrize("port", [LEAF, [LEAF], NeuralType()])
@pytest.mark.parametrize("width", [1, 3])
def test_a_list_that_contains_itself_is_refused(port, width):
    cycle = []
    cycle.extend([cycle] * width)
    assert len(str(rejection(taking(port, ignore_collections=True), cycle))) < 600


@pytest.mark.parametrize(("depth", "verdict"), [(64, PASS), (65, FAIL), (5000, FAIL)])
def test_nesting_is_limited_to_64_levels(depth, verdict):
    assert_verdict(verdict, taking(LEAF, ignore_collections=True), nested(good, depth))


def test_a_call_with_too_many_values_is_refused():
    doubling = []
    for _ in range(50):
        doubling = [doubling, doubling]
    assert "4,000,000" in str(rejection(taking(LEAF, ignore_collections=True), doubling))


def test_a_list_may_shrink_while_it_is_checked():
    class Clearing(type(good)):
        @property
        def shape(self):
            leaves.clear()
            return (2,)

    leaves = [zeros(2).as_subclass(Clearing), *(zeros(2) for _ in range(100))]
    taking([spec("2")])(leaves)
    assert leaves == []
