"""`typecheck` on classes, properties and records, and where it does nothing."""

import contextlib
import copy
import dataclasses
import functools
import pickle
from collections.abc import Iterator
from typing import Annotated, NamedTuple, no_type_check

import attrs
import pydantic
import pytest
import torch
from probes import FAIL, PASS, assert_verdict, rejection
from torch import Tensor, nn, zeros

from neuraltypes import NeuralModule, NeuralTypeWarning, spec, typecheck

Row = Annotated[Tensor, spec("3")]
Column = Annotated[Tensor, spec("B")]
Table = Annotated[Tensor, spec("B 3")]


class MarkedProperty(property):
    def __init__(self, getter, *, mark):
        super().__init__(getter)
        self.mark = mark


@typecheck
class Layer(nn.Module):
    def __init__(self, x: Row = None):
        super().__init__()
        self.x = x

    def forward(self, x: Row): ...
    @staticmethod
    def static(x: Row): ...
    @classmethod
    def make(cls, x: Row): ...
    @property
    def row(self) -> Row:
        """The row."""
        return self.x

    @row.setter
    def row(self, x: Row): ...
    @functools.cached_property
    def cached(self) -> Row:
        return self.x

    @contextlib.contextmanager
    def holding(self, x: Row) -> Iterator[Row]:
        yield x

    def _scaled(self, factor, x: Row): ...

    bound = functools.partialmethod(_scaled, 2)

    @functools.singledispatchmethod
    def by_class(self, key, x): ...
    @by_class.register(int)
    def _(self, key, x: Row): ...
    def _marked(self) -> Row:
        return self.x

    marked = MarkedProperty(_marked, mark="kept")

    @no_type_check
    def loose(self, x: Row): ...
    @typecheck(input_types={"x": spec("4")})
    def its_own(self, x: Row): ...
    def count(self, n: int): ...

    class Inner:
        def method(self, x: Row): ...


class Child(Layer): ...


def holding(x):
    layer = Child()
    layer.x = x
    return layer


@pytest.mark.parametrize(
    "call",
    [
        Child,
        Child(),
        Child.static,
        Child.make,
        lambda x: Child().holding(x).__enter__(),
        Child().bound,
        lambda x: Child().by_class(1, x),
        lambda x: holding(x).marked,
        Layer.Inner().method,
        lambda x: holding(x).row,
        lambda x: holding(x).cached,
        lambda x: setattr(Child(), "row", x),
    ],
)
def test_a_class_has_its_methods_and_properties_checked(call):
    assert_verdict(PASS, call, zeros(3))
    assert_verdict(FAIL, call, zeros(4))


def test_a_cached_method_is_checked_and_keeps_its_cache():
    @typecheck
    class Tables:
        @functools.cache  # noqa: B019
        def method(self, n) -> Row:
            return zeros(n)

        @staticmethod
        @functools.lru_cache(maxsize=2)
        def static(n) -> Row:
            return zeros(n)

        @typecheck
        @functools.cache  # noqa: B019
        def its_own(self, n) -> Row:
            return zeros(n)

    tables = Tables()
    for cached in (tables.method, tables.static, tables.its_own):
        assert cached(3) is cached(3)
        assert cached.cache_info().hits == 1
        assert_verdict(FAIL, cached, 4)
        cached.cache_clear()
        assert cached.cache_info().currsize == 0


def test_a_class_keeps_what_is_exempt_checked_or_declares_nothing():
    assert_verdict(PASS, Layer().loose, zeros(4))
    assert_verdict(PASS, Layer().its_own, zeros(4))
    assert not hasattr(Layer.count, "__wrapped__")
    assert Layer.row.__doc__ == "The row."
    assert Layer.marked.mark == "kept"


def test_a_method_is_checked_inside_decorators_that_change_what_it_takes_and_returns():
    def with_lists(method):
        @functools.wraps(method)
        def wrapper(self, x):
            wrapper.calls += 1
            return method(self, "injected", torch.tensor(x)).tolist()

        wrapper.calls = 0
        return wrapper

    @typecheck
    class Converting:
        @torch.no_grad()
        @with_lists
        def twice(self, name, x: Row) -> Row:
            return 2 * x

    assert Converting().twice([1, 2, 3]) == [2, 4, 6]
    assert Converting.twice.__wrapped__.calls == 1
    assert rejection(Converting().twice, [1, 2]).port == "x"


def test_a_builtin_without_a_signature_has_its_result_checked():
    relu = typecheck(output_types={"y": spec("3")})(torch.relu)
    assert_verdict(PASS, relu, zeros(3))
    assert_verdict(FAIL, relu, zeros(4))


@pytest.mark.filterwarnings("error")
def test_the_methods_that_pydantic_adds_to_a_model_are_left_alone():
    @typecheck
    class WithPrivate(pydantic.BaseModel, arbitrary_types_allowed=True):
        x: Row
        _count: int = 0

    assert_verdict(PASS, WithPrivate, x=zeros(3))


def test_the_types_of_a_class_apply_to_forward_alone():
    @typecheck(plain=True)
    class Net(NeuralModule):
        @property
        def input_types(self) -> dict:
            return {"x": spec("3")}

        def forward(self, x):
            return self.helper(x[:1], 1)

        def helper(self, x, n: int): ...

    assert_verdict(PASS, Net(), zeros(3))
    assert_verdict(FAIL, Net(), zeros(4))
    assert_verdict(FAIL, Net().helper, zeros(3), "1")


def test_the_decorator_goes_above_a_property():
    class Holder:
        @typecheck
        @property
        def row(self) -> Row:
            return zeros(4)

    assert rejection(lambda: Holder().row).side == "output"


def test_no_type_check_counts_on_either_side():
    def function(x: Row): ...
    def other(x: Row): ...

    @no_type_check
    @typecheck
    class Above:
        def method(self, x: Row): ...

        @property
        def wrong(self) -> Row:
            return zeros(4)

    @typecheck
    @no_type_check
    @dataclasses.dataclass
    class Below:
        x: Row

    for loose in (typecheck(no_type_check(function)), no_type_check(typecheck(other)), Above().method, Below):
        assert_verdict(PASS, loose, zeros(4))
    assert len(Above().wrong) == 4


def test_a_function_that_declares_nothing_is_returned_as_it_is():
    def double(n: int) -> int:
        return 2 * n

    class Plain:
        @typecheck
        def method(self, n: int):
            return n

    assert typecheck(double) is double
    assert Plain().method("any") == "any"


def test_a_class_that_forgot_typing_is_an_error():
    class Net(nn.Module):
        input_types = {"x": spec("3")}  # noqa: RUF012

        @typecheck()
        def forward(self, x): ...

    for _ in range(2):
        with pytest.raises(RuntimeError, match="inherit from Typing"):
            Net()(zeros(3))


def test_the_decorator_below_dataclass_gets_a_warning():
    with pytest.warns(NeuralTypeWarning, match="above @dataclass") as caught:

        @dataclasses.dataclass
        @typecheck
        class Batch:
            x: Row

    assert caught[0].filename == __file__


def test_a_named_tuple_can_still_be_collated():
    @typecheck
    class Sample(NamedTuple):
        x: Row

    assert torch.utils.data.default_collate([Sample(zeros(3))] * 2).x.shape == (2, 3)


ANY_CLASS = {"arbitrary_types_allowed": True}


@typecheck
@attrs.define(on_setattr=attrs.setters.NO_OP)
class WithAttrs:
    _x: Table
    y: Column = attrs.field(converter=torch.as_tensor)
    mask: Column = None


@typecheck
@pydantic.dataclasses.dataclass(config=ANY_CLASS)
class WithPydantic:
    x: Table
    y: Annotated[Column, pydantic.BeforeValidator(torch.as_tensor)]
    mask: Column = None


@typecheck
class Model(pydantic.BaseModel, **ANY_CLASS):
    table: Table = pydantic.Field(alias="x")
    y: Annotated[Column, pydantic.BeforeValidator(torch.as_tensor)]
    mask: Column = None


@pytest.mark.parametrize("record", [WithAttrs, WithPydantic, Model])
def test_attrs_and_pydantic_records_are_checked_after_their_conversions(record):
    assert_verdict(PASS, record, x=zeros(2, 3), y=[1, 2])
    assert rejection(record, x=zeros(2, 3), y=[1, 2, 3]).port == "y"
    assert rejection(record, x=zeros(2, 3), y=[1, 2], mask=zeros(1)).function == f"{record.__name__}.__init__"
    assert pickle.loads(pickle.dumps(record(x=zeros(2, 3), y=[1, 2]))).y.tolist() == [1, 2]


def test_model_validate_checks_the_fields():
    class Wider(Model):
        table: Annotated[Tensor, spec("B 4")]

    assert Model.model_validate({"x": zeros(2, 3), "y": [1, 2]}).y.tolist() == [1, 2]
    assert rejection(Model.model_validate, {"x": zeros(2, 3), "y": [1, 2, 3]}).port == "y"
    assert type(Wider.model_validate({"table": zeros(1, 4), "y": [1]})) is Wider
    assert_verdict(FAIL, Wider.model_validate, {"table": zeros(1, 3), "y": [1]})


def test_a_model_that_is_read_from_json_is_checked():
    @typecheck
    class Stored(pydantic.BaseModel, **ANY_CLASS):
        x: Annotated[Row, pydantic.PlainValidator(torch.as_tensor)]

    assert_verdict(PASS, Stored.model_validate_json, '{"x": [1, 2, 3]}')
    assert_verdict(FAIL, Stored.model_validate_json, '{"x": [1, 2]}')


def test_a_checked_model_does_not_hide_the_methods_of_a_later_base():
    ran = []

    class Logged(pydantic.BaseModel):
        def __init__(self, **fields):
            ran.append("__init__")
            super().__init__(**fields)

        @classmethod
        def model_validate(cls, fields):
            ran.append("model_validate")
            return super().model_validate(fields)

    class Both(Model, Logged): ...

    Both(x=zeros(1, 3), y=[1])
    Both.model_validate({"x": zeros(1, 3), "y": [1]})
    assert ran[:2] == ["__init__", "model_validate"]


def test_a_subclass_of_a_model_is_held_to_its_own_fields():
    class Wider(Model):
        table: Annotated[Tensor, spec("B 4")]

    assert_verdict(PASS, Wider, table=zeros(1, 4), y=[1])
    assert_verdict(FAIL, Wider, table=zeros(1, 3), y=[1])


@pytest.mark.skipif(torch.__version__ < "2.15", reason="torch cannot compile an attrs converter")
def test_an_attrs_record_is_checked_while_compiling(compiler):
    build = compiler(lambda x, y: WithAttrs(x, y).y + 1)
    assert_verdict(PASS, build, zeros(2, 3), zeros(2))
    assert_verdict(FAIL, build, zeros(2, 3), zeros(3))


def wrapped_layer():
    layer = nn.Linear(3, 3, bias=False)
    layer.forward = typecheck(input_types={"input": spec("2 3")})(layer.forward)
    return layer


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_of_a_module_that_was_wrapped_on_the_instance_runs_its_own_weights(clone):
    layer = wrapped_layer()
    twin = clone(layer)
    nn.init.zeros_(twin.weight)
    assert layer(torch.ones(2, 3)).any()
    assert not twin(torch.ones(2, 3)).any()
    assert_verdict(FAIL, twin, zeros(1, 3))


def test_a_copy_of_a_checked_object_has_its_own_state():
    class Scale:
        factor = 1

        def __call__(self, x: Row):
            return self.factor

    scale = Scale()
    twin, checked_twin = copy.deepcopy((scale, typecheck(scale)))
    twin.factor = 2
    assert checked_twin(zeros(3)) == 2
    assert_verdict(FAIL, checked_twin, zeros(4))


def test_a_module_that_was_wrapped_on_the_instance_compiles_and_exports(compiler):
    model = nn.Sequential(wrapped_layer())
    for compiled in (compiler(model), compiler(model[0])):
        assert_verdict(PASS, compiled, zeros(2, 3))
        assert_verdict(FAIL, compiled, zeros(1, 3))
    x = torch.ones(2, 3)
    assert torch.equal(torch.export.export(model[0], (x,)).module()(x), model(x))
