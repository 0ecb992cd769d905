"""Where types come from, and which source wins."""

from typing import Annotated

import pytest
from probes import FAIL, PASS, assert_verdict, tag_of
from torch import Tensor, nn, zeros

from neuraltypes import NeuralModule, NeuralType, Typing, spec, typecheck

VECTOR, MATRIX = NeuralType("B"), NeuralType("BT")
vector, matrix, cube = zeros(2), zeros(2, 2), zeros(2, 2, 2)


class Base(NeuralModule):
    @typecheck()
    def forward(self, x):
        return x + 1


class Properties(Base):
    @property
    def input_types(self):
        return {"x": VECTOR}

    @property
    def output_types(self):
        return {"y": VECTOR}


class ClassAttributes(Base):
    input_types = {"x": VECTOR}  # noqa: RUF012
    output_types = {"y": VECTOR}  # noqa: RUF012


class InstanceAttributes(Base):
    def __init__(self):
        super().__init__()
        self.input_types = {"x": VECTOR}
        self.output_types = {"y": VECTOR}


class NotAModule(Typing):
    input_types = Properties.input_types
    output_types = Properties.output_types

    @typecheck
    def __call__(self, x):
        return x + 1


class DecoratorArguments(nn.Module):
    @typecheck(input_types={"x": VECTOR}, output_types={"y": VECTOR})
    def forward(self, x):
        return x + 1


class PositionalDecoratorArguments(nn.Module):
    @typecheck({"x": VECTOR}, {"y": VECTOR})
    def forward(self, x):
        return x + 1


@pytest.mark.parametrize(
    "source",
    [
        Properties,
        ClassAttributes,
        InstanceAttributes,
        NotAModule,
        DecoratorArguments,
        PositionalDecoratorArguments,
    ],
)
def test_each_source_of_types_is_checked(source):
    assert tag_of(source()(vector)) == VECTOR
    assert_verdict(FAIL, source(), matrix)


class Layered(Properties):
    @typecheck(input_types={"x": NeuralType("BTD")})
    def decorated(self, x: Annotated[Tensor, spec("a b")]):
        return zeros(2)

    @typecheck
    def annotated(self, x: Annotated[Tensor, spec("a b")]):
        return zeros(2)

    @typecheck
    def forward(self, x: Annotated[Tensor, spec("a b")]):
        return zeros(2)

    @typecheck
    def plain(self, x: Tensor) -> Tensor:
        return zeros(2)

    @typecheck(input_types=None)
    def inputs_off(self, x: Annotated[Tensor, spec("a b")], other=None):
        return zeros(2)

    @typecheck(output_types=None)
    def outputs_off(self, x):
        return zeros(2, 2)

    @typecheck
    def annotated_output(self, x) -> Annotated[Tensor, spec("a b")]:
        return zeros(2, 2)


@pytest.mark.parametrize(("method", "rank"), [("decorated", 3), ("forward", 2), ("plain", 1)])
def test_the_decorator_wins_over_annotations_and_they_over_the_instance(method, rank):
    checked = getattr(Layered(), method)
    for value in (vector, matrix, cube):
        assert_verdict(value.ndim == rank, checked, value)
    assert tag_of(checked(zeros([2] * rank))) == VECTOR


def test_an_annotated_helper_is_not_held_to_the_types_of_forward():
    assert tag_of(Layered().annotated_output(matrix)) == spec("a b")
    assert tag_of(Layered().annotated(matrix)) is None


def test_none_turns_one_side_off():
    module = Layered()
    assert tag_of(module.inputs_off(cube, other=1)) == VECTOR
    assert tag_of(module.outputs_off(vector)) is None
    assert_verdict(FAIL, module.outputs_off, matrix)


def test_a_typing_instance_that_declares_nothing_is_unchecked():
    assert tag_of(Base()(cube)) is None


def test_an_empty_dict_declares_that_there_are_no_inputs():
    assert_verdict(FAIL, typecheck(input_types={})(lambda x: None), vector)


def test_a_property_is_not_read_before_a_call_that_needs_it():
    class Unfinished(Base):
        @property
        def input_types(self):
            raise NotImplementedError

        @typecheck(input_types={"x": VECTOR})
        def other(self, x):
            return None

    module = Unfinished()
    assert_verdict(PASS, module.other, vector)
    for _ in range(2):
        with pytest.raises(NotImplementedError):
            module(vector)


def test_the_instances_types_govern_a_call_through_super():
    class Child(Properties):
        input_types = output_types = {"x": MATRIX}  # noqa: RUF012

        @typecheck()
        def forward(self, x):
            return super().forward(x=x)

    assert_verdict(PASS, Properties(), vector)
    assert_verdict(PASS, Child(), matrix)
    assert_verdict(FAIL, Child(), vector)


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"signal": [VECTOR, MATRIX]}, "signal"),
        ({"signal": []}, "signal"),
        ({"signal": "B T"}, "signal"),
        ({"signal": NeuralType}, "signal"),
        ([VECTOR], "input_types"),
    ],
)
def test_a_malformed_declaration_is_named(declared, cause):
    with pytest.raises(TypeError, match=cause):
        typecheck(input_types=declared)(lambda signal: None)(vector)
