"""What `typecheck` can decorate, and what the result keeps."""

import asyncio
import functools
import gc
import inspect
import typing
import weakref
from typing import Annotated

import pytest
import torch
from probes import FAIL, PASS, assert_verdict, rejection, tag_of
from torch import Tensor, nn, zeros

from neuraltypes import NeuralModule, NeuralType, spec, typecheck

VECTOR = spec("B")
Vector = Annotated[Tensor, VECTOR]


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@typecheck
def bare(x: Vector) -> Vector:
    return x + 1


@typecheck()
def called(x: Vector) -> Vector:
    return x + 1


class Host:
    @typecheck
    def method(self, x: Vector) -> Vector:
        return x + 1

    @staticmethod
    @typecheck
    def static_outside(x: Vector) -> Vector:
        return x + 1

    @typecheck
    @staticmethod
    def static_inside(x: Vector) -> Vector:
        return x + 1

    @classmethod
    @typecheck(input_types={"x": NeuralType("B")}, output_types={"y": VECTOR})
    def class_outside(cls, x):
        return x + 1

    @typecheck(input_types={"x": NeuralType("B")}, output_types={"y": VECTOR})
    @classmethod
    def class_inside(cls, x):
        return x + 1

    @typecheck(input_types={"x": NeuralType("B")}, output_types={"y": VECTOR})
    def odd_receiver(this, x):
        return x + 1

    @typecheck
    @logged
    def over_a_decorator(self, x: Vector) -> Vector:
        return x + 1

    @logged
    @typecheck
    def under_a_decorator(self, x: Vector) -> Vector:
        return x + 1

    @typecheck
    @typecheck
    def twice(self, x: Vector) -> Vector:
        return x + 1


class Inference(NeuralModule):
    input_types = output_types = {"x": VECTOR}  # noqa: RUF012

    @typecheck()
    @torch.no_grad()
    def forward(self, x):
        return x + 1


@pytest.mark.parametrize(
    "function",
    [
        bare,
        called,
        Host().method,
        functools.partial(Host.method, Host()),
        Host.static_outside,
        Host().static_inside,
        Host.class_outside,
        Host().class_inside,
        Host().odd_receiver,
        Host().over_a_decorator,
        Host().under_a_decorator,
        Host().twice,
        Inference(),
    ],
)
def test_every_kind_of_function_is_checked(function):
    assert tag_of(function(zeros(2))) == tag_of(function(x=zeros(2))) == VECTOR
    assert rejection(function, zeros(2, 2)).port == "x"


def test_a_decorator_that_supplies_an_argument_still_works():
    def with_scale(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, scale=2, **kwargs)

        return wrapper

    @typecheck
    @with_scale
    def scaled(x: Vector, scale):
        return x * scale

    assert scaled(torch.ones(1)).item() == 2
    assert_verdict(FAIL, scaled, zeros(2, 2))


def test_a_decorator_that_consumes_an_argument_still_works():
    def with_verbose(function):
        @functools.wraps(function)
        def wrapper(*args, verbose=False, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    assert_verdict(PASS, typecheck(with_verbose(bare.__wrapped__)), zeros(2), verbose=True)


def test_one_decorator_serves_many_functions():
    decorate = typecheck(input_types={"x": NeuralType("B")})
    first, second = decorate(lambda x: 1), decorate(lambda y=None, x=None: 2)
    assert (first(zeros(2)), second(x=zeros(2))) == (1, 2)


def test_the_function_keeps_its_signature_and_names():
    def original(a: Vector, /, b: int = 1, *rest: Vector, c: str, d=(), **more) -> Vector:
        """The documentation."""

    original.marker = 7
    checked = typecheck(original)
    assert inspect.isfunction(checked)
    assert inspect.signature(checked) == inspect.signature(original)
    assert inspect.getfullargspec(checked) == inspect.getfullargspec(original)
    assert inspect.getsource(checked) == inspect.getsource(original)
    assert inspect.unwrap(checked) is original
    assert typing.get_type_hints(checked) == typing.get_type_hints(original)
    for name in ["__name__", "__qualname__", "__module__", "__doc__", "marker"]:
        assert getattr(checked, name) == getattr(original, name)


def test_a_mutable_default_stays_one_object():
    seen = []

    @typecheck
    def record(x: Vector, log=seen):
        return log

    assert record(zeros(2)) is seen


def test_an_error_in_the_body_passes_through():
    error = TypeError("the body's own")

    @typecheck
    def broken(x: Vector):
        raise error

    with pytest.raises(TypeError) as caught:
        broken(zeros(2))
    assert caught.value is error
    assert error.__context__ is None


def test_a_coroutines_awaited_result_is_checked():
    @typecheck
    async def resize(x: Vector, size) -> Vector:
        await asyncio.sleep(0)
        return zeros(size)

    assert inspect.iscoroutinefunction(resize)
    assert tag_of(asyncio.run(resize(zeros(2), 2))) == VECTOR
    assert rejection(lambda: asyncio.run(resize(zeros(2), 3))).side == "output"
    assert rejection(lambda: asyncio.run(resize(zeros(2, 2), 2))).side == "input"


def test_a_coroutine_is_unchecked_if_it_starts_while_checks_are_off():
    @typecheck
    async def flatten(x: Vector) -> Vector:
        return x.view(1, -1)

    with typecheck.disable_checks():
        assert asyncio.run(flatten(zeros(2, 2))).shape == (1, 4)


def test_a_generators_inputs_are_checked_and_its_items_pass_through():
    @typecheck
    def items(x: Vector) -> typing.Iterator[Tensor]:
        yield from x

    assert len(list(items(zeros(3)))) == 3
    rejection(lambda: list(items(zeros(3, 3))))


def test_a_property_can_be_checked():
    class Table(nn.Module):
        @property
        @typecheck
        def weights(self) -> Vector:
            return zeros(2, 2)

    assert rejection(lambda: Table().weights).side == "output"


def test_a_checked_class_can_be_collected():
    class Temporary(NeuralModule):
        @property
        def input_types(self):
            return {"x": NeuralType("B")}

        @typecheck()
        def forward(self, x):
            return Temporary

    module = Temporary()
    module(zeros(2))
    references = weakref.ref(module), weakref.ref(Temporary)
    module = Temporary = None
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_checked_generator_is_a_generator_to_the_decorators_above_it():
    weight = torch.ones(2, requires_grad=True)

    @torch.no_grad()
    @typecheck(input_types={"x": spec("n")})
    def stream(x):
        yield x * weight

    assert not next(stream(torch.ones(2))).requires_grad
    assert rejection(next, stream(torch.ones(2, 2))).port == "x"


def test_annotations_that_were_edited_in_place_count():
    def consume(x: object): ...

    consume.__annotations__["x"] = Annotated[torch.Tensor, spec("3")]
    assert rejection(typecheck(consume), torch.zeros(2)).port == "x"
