"""Compiled code is traced again whenever the verdict on a call could be another."""

import subprocess
import sys
import warnings
from collections import OrderedDict
from dataclasses import dataclass
from types import MappingProxyType
from typing import Annotated

import pytest
import torch
from probes import FAIL, PASS, assert_verdict, tag_of, tagged
from sigmoids import LOGITS, PROBS, Constant
from torch import Tensor, nn, zeros
from torch._dynamo.comptime import ComptimeContext

from neuraltypes import (
    AudioSignal,
    LogitsType,
    LogprobsType,
    NeuralType,
    check,
    shares,
    sizes,
    spec,
    typecheck,
)
from neuraltypes.torch_internals import dynamo_frames


def T(shape, *more):
    return Annotated[Tensor, spec(shape, *more)]


# Sizes


def marked(x):
    torch._dynamo.mark_dynamic(x, 1)
    return x


@pytest.mark.parametrize("mark", [lambda x: x, marked], ids=["dynamic=True", "mark_dynamic"])
@pytest.mark.parametrize(
    ("shape", "prior"), [("B C", 8), ("B 8", 3), ("B 2*C", 4), ("B C-1", 9), ("*B C", 8), ("B #C", 8)]
)
@pytest.mark.parametrize("first", ["x", "prior"])
def test_a_dynamic_size_is_compared_with_a_static_one(compiler, shape, prior, mark, first):
    if first == "x":
        score = typecheck({"x": spec(shape), "prior": spec("C")})(lambda x, prior: x.mean() + prior.mean())
    else:
        score = typecheck({"x": spec(shape), "prior": spec("C")})(lambda prior, x: x.mean() + prior.mean())
    weights = nn.Parameter(zeros(prior))
    compiled = compiler(lambda x: score(x=x, prior=weights), dynamic=True)
    for batch in (2, 3):
        assert_verdict(PASS, compiled, mark(zeros(batch, 8)))
    assert len(compiler.graphs) == 1
    assert_verdict(FAIL, compiled, mark(zeros(2, 10)))


def test_a_formula_that_many_dynamic_sizes_meet_needs_one_graph(compiler):
    pool = typecheck({"x": spec("T")}, {"y": spec("T//4")})(lambda x: x.sum() + zeros(3))
    compiled = compiler(pool, dynamic=True)
    for length in range(12, 16):
        assert_verdict(PASS, compiled, zeros(length))
    assert len(compiler.graphs) == 1
    assert_verdict(FAIL, compiled, zeros(16))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_union_passes_if_any_choice_of_arms_fits(compiler, dynamic):
    @typecheck
    def function(x: T("a b") | T("b a"), y: T("a")):
        return x.sum() + y.sum()

    compiled = compiler(function, dynamic=dynamic)
    for length, verdict in [(3, PASS), (5, PASS), (4, FAIL), (3, PASS)]:
        assert_verdict(verdict, compiled, zeros(3, 5), zeros(length))


@dataclass
class Sequence:
    values: T("B T D")
    mask: T("B T")


def sequence(batch, length, masked=None):
    return Sequence(zeros(batch, length, 7), zeros(batch, masked or length))


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_record_has_its_own_names_unless_they_are_shared(compiler, dynamic):
    @typecheck
    def cross(source: Sequence, others: list[Annotated[Sequence, shares("B")]]) -> T("B"):
        return source.mask.sum(1)

    compiled = compiler(cross, dynamic=dynamic)
    assert_verdict(PASS, compiled, sequence(2, 8), [sequence(2, 6), sequence(2, 5)])
    assert_verdict(FAIL, compiled, sequence(2, 8), [sequence(2, 6), sequence(3, 5)])
    assert_verdict(FAIL, compiled, sequence(2, 8), [sequence(2, 6), sequence(2, 5, masked=4)])


# Declarations


@pytest.mark.parametrize("wrap", [lambda types: types, MappingProxyType], ids=["itself", "proxy"])
@pytest.mark.parametrize("cls", [dict, OrderedDict])
@pytest.mark.parametrize(
    "change",
    [
        lambda types: types.update(x=[NeuralType("BT")]),
        lambda types: types["x"].__setitem__(0, NeuralType("BT")),
        lambda types: types.update(missing=NeuralType("B")),
    ],
    ids=["entry", "list", "port"],
)
def test_the_decorators_dict_may_change(compiler, cls, wrap, change):
    types = cls(x=[NeuralType("B")])
    compiled = compiler(typecheck(wrap(types))(lambda x: x[0] + 1))
    for _ in range(2):
        assert_verdict(PASS, compiled, [zeros(2)])
    assert len(compiler.graphs) == 1
    change(types)
    assert_verdict(FAIL, compiled, [zeros(2)])


Element = LogitsType


@pytest.mark.parametrize("change", ["global", "property", "code", "constructor", "attribute"])
def test_what_a_property_reads_may_change(compiler, monkeypatch, change):
    class Voice(AudioSignal): ...

    class Head(Constant):
        output_types = property(lambda self: {"y": NeuralType("BT", Element())})

    monkeypatch.setitem(globals(), "Element", Voice)
    other = property(lambda self: {"y": NeuralType("BT", LogprobsType())})
    module = Head()
    compiled = compiler(nn.Sequential(module))
    before = tag_of(compiled(zeros(2, 2)))
    match change:
        case "global":
            monkeypatch.setitem(globals(), "Element", LogprobsType)
        case "property":
            Head.output_types = other
        case "code":
            Head.output_types.fget.__code__ = other.fget.__code__
        case "constructor":
            Voice.__init__ = lambda self: AudioSignal.__init__(self, 8000)
        case "attribute":
            Head.output_types = {"y": PROBS}
    assert before != tag_of(compiled(zeros(2, 2))) == module.output_types["y"]


def test_a_dict_on_the_instance_may_change(compiler):
    module = type("Module", (Constant,), {"input_types": None})()
    compiled = compiler(module)
    assert_verdict(PASS, compiled, zeros(2, 2))
    module.input_types = {"x": NeuralType("BT")}
    assert_verdict(PASS, compiled, zeros(2, 2))
    module.input_types["x"] = NeuralType("B")
    assert_verdict(FAIL, compiled, zeros(2, 2))


AXES = "B"


def test_a_property_sees_what_the_compiled_code_has_set(compiler, monkeypatch):
    monkeypatch.setitem(globals(), "AXES", "B")
    module = type("Module", (Constant,), {"input_types": property(lambda self: {"x": NeuralType(AXES)})})()

    def step(x):
        global AXES
        AXES = "BT"
        return module(x)

    assert_verdict(PASS, compiler(step), zeros(2, 2))


def test_instances_of_one_class_share_the_guard_of_their_properties(compiler):
    class Layer(Constant):
        output_types = property(lambda self: {"y": NeuralType("BT", LogitsType())})

    compiled = compiler(nn.Sequential(*(Layer() for _ in range(3))))
    for _ in range(2):
        assert tag_of(compiled(zeros(2, 2))) == LOGITS
    assert len(compiler.graphs) == 1


@pytest.mark.parametrize("switch", [typecheck.disable_checks, typecheck.disable_semantic_checks])
def test_a_switch_inside_compiled_code_holds_there(compiler, switch):
    module = Constant()

    def twice(x):
        with type(held)(held.switch):
            return module(module(x))

    held = switch()
    assert_verdict(PASS, compiler(twice), zeros(2, 2))
    assert_verdict(FAIL, module, tagged(PROBS))


# A torch whose internals have changed


def busy(x):
    y = check(x + 1, spec("B T", LogitsType))
    y.neural_type = NeuralType("BT", LogitsType())
    return Constant.forward(MODULE, y)


MODULE = Constant()
BREAKAGES = {
    "the translator": (ComptimeContext, "_i_will_not_complain_if_bc_breaks_InstructionTranslator", None),
    "a signature": (ComptimeContext, "_i_will_not_complain_if_bc_breaks_InstructionTranslator", lambda: None),
    "a module": (sys.modules, "neuraltypes.torch_internals.dynamo_variables", None),
}


@pytest.fixture(params=BREAKAGES)
def changed_torch(request, monkeypatch):
    owner, name, value = BREAKAGES[request.param]
    monkeypatch.setattr(dynamo_frames, "_causes", [])
    if owner is sys.modules:
        monkeypatch.delitem(vars(dynamo_frames), "comptime", raising=False)
        monkeypatch.setitem(owner, name, value)
    else:
        monkeypatch.setattr(owner, name, value)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert len([warning for warning in caught if "is unchecked" in str(warning.message)]) == 1


@pytest.mark.skipif(torch.__version__ < "2.16", reason="the fallback is for future releases")
@pytest.mark.usefixtures("changed_torch")
def test_a_changed_torch_compiles_the_model_unchecked_and_warns_once(compiler):
    assert torch.equal(compiler(busy)(zeros(2, 3)), busy(zeros(2, 3)))
    assert_verdict(PASS, compiler(nn.Sequential(Constant(), Constant())), zeros(2))
    assert_verdict(FAIL, Constant(), zeros(2))


@pytest.mark.usefixtures("changed_torch")
def test_a_body_still_gets_its_sizes_on_a_changed_torch(compiler):
    @typecheck
    def scale(x: T("n")):
        return x + sizes()["n"]

    assert compiler(scale, fullgraph=False)(zeros(2)).tolist() == [2, 2]


def test_the_package_works_where_frames_cannot_be_kept_from_dynamo():
    program = """
import torch
from unittest import mock
with mock.patch.object(torch._C._dynamo.eval_frame, "set_code_exec_strategy", None):
    from neuraltypes import LogitsType, spec, typecheck
    @typecheck({"x": spec("n")}, {"y": spec("n", LogitsType)})
    def interrupted(x):
        torch._dynamo.graph_break()
        return x + 1
for _ in range(3):
    print(torch.compile(interrupted, backend="eager")(torch.zeros(2)).tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[1.0, 1.0]\n" * 3
