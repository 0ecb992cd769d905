from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple, NotRequired, TypedDict

import pytest
from probes import FAIL, PASS, assert_verdict, rejection
from torch import Tensor, zeros

from neuraltypes import NeuralModule, NeuralType, NeuralTypeWarning, spec, typecheck

if TYPE_CHECKING:
    from elsewhere import Features
    from jaxtyping import Float


@typecheck
def inline(x: Annotated[Tensor, spec("n")]):
    return None


@typecheck
def defined_later(x: Vector):
    return None


@typecheck
def quoted(x: list["Vector"]):
    return None


Vector = Annotated[Tensor, spec("n")]


class Pair(NamedTuple):
    first: Vector


class Sample(TypedDict):
    first: Vector
    second: NotRequired[Vector]


@dataclass
class Batch:
    first: Vector


@typecheck
def record(x: Pair | Sample | Batch):
    return None


class Layer:
    Row = Annotated[Tensor, spec("n")]

    @typecheck
    def class_alias(self, x: Row) -> Layer:
        return self


def enclosed():
    Local = Annotated[Tensor, spec("n")]

    @typecheck
    def function(x: Local):
        return None

    return function


def enclosed_method():
    Local = Annotated[Tensor, spec("n")]

    class Inner:
        @typecheck
        def method(self, x: Local) -> Inner:
            return self

    return Inner().method


@pytest.mark.parametrize(
    "call",
    [
        inline,
        defined_later,
        Layer().class_alias,
        enclosed(),
        enclosed_method(),
        lambda x: quoted([x]),
        lambda x: record(Pair(x)),
        lambda x: record({"first": x}),
        lambda x: record(Batch(x)),
    ],
)
def test_names_resolve_where_they_were_written(call):
    assert_verdict(PASS, call, zeros(2))
    assert_verdict(FAIL, call, zeros(2, 2))


def unknown_alias(signal: Features, n: Vector): ...
def unknown_in_a_nest(signal: list[Features], n: Vector): ...
def unknown_jaxtyping(signal: Float[Tensor, " n"], n: Vector): ...


@pytest.mark.parametrize(
    ("function", "value", "name"),
    [
        (unknown_alias, zeros(2), "Features"),
        (unknown_in_a_nest, [zeros(2)], "Features"),
        (unknown_jaxtyping, zeros(2), "Float"),
    ],
)
def test_an_unresolved_annotation_that_may_declare_a_tensor_is_skipped(function, value, name):
    checked = typecheck(function)
    with pytest.warns(NeuralTypeWarning, match=f"name '{name}' is not defined") as caught:
        assert_verdict(PASS, checked, value, zeros(2))
    assert len(caught) == 1
    assert_verdict(FAIL, checked, value, zeros(2, 2))


def test_annotations_that_the_decorator_overrides_are_not_resolved():
    @typecheck(input_types={"x": NeuralType("B")}, output_types=None)
    def function(x: Features) -> Features:
        return x

    assert_verdict(PASS, function, zeros(2))


def test_a_nemo_module_runs_with_imports_made_only_for_static_checking():
    class Encoder(NeuralModule):
        input_types = output_types = {"x": NeuralType("B")}  # noqa: RUF012

        @typecheck()
        def forward(self, x: Features) -> Features:
            return x + 1

    assert_verdict(PASS, Encoder(), zeros(2))
    assert_verdict(FAIL, Encoder(), zeros(2, 2))


def test_a_local_class_can_name_itself_and_an_alias_in_its_body():
    @dataclass
    class Local:
        Row = Annotated[Tensor, spec("n")]
        row: Row

        @typecheck
        def replaced(self, row: Tensor) -> Local:
            return Local(row)

    assert_verdict(PASS, Local(zeros(2)).replaced, zeros(3))
    assert rejection(Local(zeros(2)).replaced, zeros(3, 3)).path == "return.row"


def test_a_partial_has_the_names_of_its_function():
    def scale(x: Annotated[Tensor, spec("n")], factor):
        return x * factor

    double = typecheck(functools.partial(scale, factor=2))
    assert_verdict(PASS, double, zeros(2))
    assert rejection(double, zeros(2, 2)).problem == "has 2 axes, not 1"


def test_a_word_in_a_shape_does_not_keep_a_local_alive():
    def build():
        batch = zeros(2)

        @typecheck
        def consume(x: Annotated[Tensor, spec("batch")]): ...

        return consume, weakref.ref(batch)

    consume, batch = build()
    consume(zeros(2))
    assert batch() is None


def test_a_checked_class_sees_its_own_aliases_its_type_parameters_and_the_scope_around_it():
    Outer = Annotated[Tensor, spec("3")]

    @typecheck
    class Holder[T: Annotated[Tensor, spec("3")]]:
        Inner = Annotated[Tensor, spec("3")]

        def outer(self, x: Outer): ...
        def inner(self, x: Inner): ...
        def generic(self, x: T): ...
        def several(self, x: tuple[Inner]): ...
        def tuple(self): ...

    holder = Holder()
    for method in (holder.outer, holder.inner, holder.generic, lambda x: holder.several((x,))):
        assert_verdict(PASS, method, zeros(3))
        assert_verdict(FAIL, method, zeros(4))
