"""A declaration that changes between calls is followed: no plan is ever stale."""

import sys

import pytest
from probes import FAIL, PASS, assert_verdict, rejection, tag_of, tagged
from torch import zeros

from neuraltypes import AudioSignal, LogitsType, LogprobsType, NeuralModule, NeuralType, spec, typecheck

AXES = "B"
SETTINGS = {"axes": "B"}
Element = LogitsType


class Config:
    axes = "B"


def current_axes():
    return SETTINGS["axes"]


class Base(NeuralModule):
    @typecheck()
    def forward(self, x):
        return zeros(2)


def declaring(input_types):
    return type("Declaring", (Base,), {"input_types": input_types})()


def assert_rank(module, rank):
    for candidate in (1, 2, 3, rank):  # Enough calls for the declaration to be learnt, and then reused.
        assert_verdict(candidate == rank, module, zeros([2] * candidate))


def repeat(module, x):
    for _ in range(4):
        module(x)


def ports(axes):
    return {"x": NeuralType(axes)}


@pytest.mark.parametrize(
    "read",
    [
        pytest.param(lambda self: {"x": NeuralType(AXES)}, id="global"),
        pytest.param(lambda self: {"x": NeuralType(SETTINGS["axes"])}, id="global-dict"),
        pytest.param(lambda self: {"x": NeuralType(Config.axes)}, id="attribute-of-a-class"),
        pytest.param(lambda self: {"x": NeuralType(Config().axes)}, id="instance-of-a-class"),
        pytest.param(lambda self: {"x": NeuralType(vars(Config)["axes"])}, id="vars"),
        pytest.param(lambda self: {"x": NeuralType(globals()["AXES"])}, id="globals"),
        pytest.param(lambda self: {"x": NeuralType(current_axes())}, id="function"),
        pytest.param(lambda self: {name: NeuralType(AXES) for name in ["x"]}, id="comprehension"),
        pytest.param(lambda self, settings=SETTINGS: {"x": NeuralType(settings["axes"])}, id="default"),
    ],
)
def test_a_property_follows_shared_state(read, monkeypatch):
    module = declaring(property(read))
    assert_rank(module, 1)
    monkeypatch.setattr(sys.modules[__name__], "AXES", "BT")
    monkeypatch.setitem(SETTINGS, "axes", "BT")
    monkeypatch.setattr(Config, "axes", "BT")
    assert_rank(module, 2)


@pytest.mark.parametrize(
    "read",
    [
        lambda self: {"x": NeuralType(self.axes)},
        lambda self: {name: NeuralType(self.axes) for name in ["x"]},
        lambda *args: {"x": NeuralType(args[0].axes)},
        lambda self: {"x": spec(" ".join(self.axes))},
    ],
)
def test_a_property_follows_self(read):
    module = declaring(property(read))
    for axes in ["B", "BT", "B", "BTD"]:
        module.axes = axes
        assert_rank(module, len(axes))


def test_a_property_follows_its_closure():
    module = declaring(property(lambda self: {"x": NeuralType(axes)}))
    axes = "B"
    assert_rank(module, 1)
    axes = "BT"
    assert_rank(module, 2)


def test_a_property_follows_a_rebound_class(monkeypatch):
    module = declaring(property(lambda self: {"x": NeuralType("B", Element())}))
    logits = tagged(NeuralType("B", LogitsType()))
    repeat(module, logits)
    monkeypatch.setattr(sys.modules[__name__], "Element", LogprobsType)
    assert_verdict(FAIL, module, logits)


class Configured(AudioSignal):
    def __init__(self):
        super().__init__(SETTINGS.get("rate", 8000))


def test_a_property_follows_an_element_that_reads_shared_state(monkeypatch):
    module = declaring(property(lambda self: {"x": NeuralType("B", Configured())}))
    audio = tagged(NeuralType("B", Configured()))
    repeat(module, audio)
    monkeypatch.setitem(SETTINGS, "rate", 16000)
    assert_verdict(FAIL, module, audio)


def test_many_instances_of_a_class_keep_their_own_types():
    class Source(Base):
        @property
        def output_types(self):
            return {"audio": NeuralType("B", AudioSignal(self.rate))}

    modules = [Source() for _ in range(100)]
    for rate, module in [*enumerate(modules)] * 4:
        module.rate = rate
        assert tag_of(module(None)) == NeuralType("B", AudioSignal(rate))


def test_subclasses_that_share_a_method_keep_their_own_types():
    modules = {
        1: declaring(property(lambda self: {"x": NeuralType("B")})),
        2: declaring(property(lambda self: {"x": NeuralType("BT")})),
        3: declaring(ports("BTD")),
    }
    for rank in [1, 2, 3, 1, 3, 2]:
        assert_rank(modules[rank], rank)


def test_a_property_may_change_the_dict_that_super_gives_it():
    class Parent(Base):
        @property
        def input_types(self):
            return {"x": NeuralType("B")}

    class Child(Parent):
        @property
        def input_types(self):
            types = super().input_types
            types["x"] = NeuralType("BT")
            return types

    for module, rank in [(Parent(), 1), (Child(), 2)] * 3:
        assert_rank(module, rank)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda module: module.input_types.update(ports("BT")), id="mutated"),
        pytest.param(lambda module: setattr(module, "input_types", ports("BT")), id="shadowed"),
        pytest.param(lambda module: setattr(type(module), "input_types", ports("BT")), id="rebound"),
        pytest.param(lambda module: setattr(module, "__class__", type(declaring(ports("BT")))), id="recast"),
    ],
)
def test_a_class_attribute_may_change(change):
    module = declaring(ports("B"))
    assert_rank(module, 1)
    change(module)
    assert_rank(module, 2)


@pytest.mark.parametrize("replacement", [ports("BT"), property(lambda self: {"x": NeuralType("BT")})])
def test_a_constant_property_may_be_replaced_on_a_base_class(replacement):
    parent = type(declaring(property(lambda self: {"x": NeuralType("B")})))
    module = type("Child", (parent,), {})()
    assert_rank(module, 1)
    parent.input_types = replacement
    assert_rank(module, 2)


@pytest.mark.parametrize("change", ["property", "code"])
@pytest.mark.parametrize("side", ["input_types", "output_types"])
def test_either_of_two_constant_properties_may_change(side, change):
    class Identity(NeuralModule):
        input_types = property(lambda self: {"x": NeuralType("B")})
        output_types = property(lambda self: {"x": NeuralType("B")})

        @typecheck()
        def forward(self, x):
            return x

    module, matrix = Identity(), property(lambda self: {"x": NeuralType("BT")})
    repeat(module, zeros(2))
    if change == "code":  # As a reloading tool does it.
        getattr(Identity, side).fget.__code__ = matrix.fget.__code__
    else:
        setattr(Identity, side, matrix)
    assert rejection(module, zeros(2)).side == side.removesuffix("_types")


def test_types_may_appear_on_an_instance_and_go_again():
    module = Base()
    repeat(module, zeros(2))
    module.input_types = ports("BT")
    assert_rank(module, 2)
    module.input_types = None
    assert_verdict(PASS, module, zeros(2))


def test_a_nest_in_a_declaration_may_change():
    module = declaring({"x": [NeuralType("B")]})
    repeat(module, [zeros(2)])
    module.input_types["x"][0] = NeuralType("BT")
    assert_verdict(FAIL, module, [zeros(2)])
    module.input_types["x"][0] = [NeuralType("B")]
    assert_verdict(FAIL, module, [zeros(2)])


def test_a_port_may_be_renamed():
    module = declaring(ports("B"))
    repeat(module, zeros(2))
    module.input_types["other"] = module.input_types.pop("x")
    assert_verdict(FAIL, module, zeros(2))


def test_the_decorators_dict_may_change():
    declared = ports("B")
    function = typecheck(input_types=declared)(lambda x: None)
    assert_rank(function, 1)
    declared.update(ports("BT"))
    assert_rank(function, 2)
