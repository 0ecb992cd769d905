"""Each documented difference from NeMo, and each leniency that is kept, as both libraries really behave."""

import asyncio
import copy
import io
import pickle

import cloudpickle
import pytest
import torch
from peers.libraries import outcome, run_on, tagged, typed
from torch import nn, zeros

PASSES, NEMO_REJECTS, REJECTED = "passes", "TypeError", "NeuralTypeError"
CASES = []


def expect(nemo, ours):
    def register(scenario):
        CASES.append(pytest.param(scenario, nemo, ours, id=scenario.__name__))
        return scenario

    return register


def feed(nt, port, value):
    return outcome(typed(nt, {"x": port}, body=id), x=value)


def vector(nt, elements):
    return nt.NeuralType(("B",), elements())


# Calls


@expect([NEMO_REJECTS, NEMO_REJECTS], [PASSES, REJECTED])
def positional_arguments(nt):
    model = nn.Sequential(typed(nt, {"x": nt.NeuralType("B")}))
    return [outcome(model, zeros(2)), outcome(model, zeros(2, 2))]


@expect(["TypeError"] * 2, [PASSES] * 2)
def an_argument_named_like_an_option(nt):
    class Module(nt.NeuralModule):
        input_types = dict.fromkeys(["input_types", "ignore_collections"], nt.NeuralType(optional=True))

        @nt.typecheck()
        def forward(self, input_types=None, ignore_collections=None): ...

    return [outcome(Module(), **{name: 1}) for name in Module.input_types]


@expect([PASSES, PASSES], [REJECTED, PASSES])
def a_mandatory_port_hidden_by_an_optional_one(nt):
    class Module(nt.NeuralModule):
        input_types = {"x": nt.NeuralType(), "y": nt.NeuralType(optional=True)}  # noqa: RUF012

        @nt.typecheck()
        def no_default(self, **ports): ...

        @nt.typecheck()
        def default(self, x=None, y=None): ...

    return [outcome(Module().no_default, y=1), outcome(Module().default, y=1)]


@expect(PASSES, REJECTED)
def an_awaited_result_of_the_wrong_rank(nt):
    class Module(nt.NeuralModule):
        @nt.typecheck(output_types={"y": nt.NeuralType("B")})
        async def forward(self):
            return zeros(2, 2)

    return outcome(lambda: asyncio.run(Module()()))


@expect([False] * 4, [True] * 4)
def works_without_brackets_and_on_a_function_a_static_and_a_class_method(nt):
    checked = nt.typecheck(input_types={"x": nt.NeuralType("B")})

    class Module(nt.NeuralModule):
        bare = nt.typecheck(lambda self, x: x)
        static = staticmethod(checked(lambda x: x))
        on_class = classmethod(checked(lambda cls, x: x))

    calls = Module().bare, checked(lambda x: x), Module.static, Module.on_class
    return [outcome(call, x=zeros(2)) == PASSES for call in calls]


@expect("RuntimeError", PASSES)
def nothing_declared(nt):
    class Plain:
        @nt.typecheck()
        def run(self, x): ...

    return outcome(Plain().run, x=1)


@expect("RuntimeError", "RuntimeError")
def a_class_that_has_types_but_not_typing(nt):
    class Forgetful:
        input_types = property(lambda _: {"x": nt.NeuralType("B")})

        @nt.typecheck()
        def run(self, x): ...

    return outcome(Forgetful().run, x=zeros(2))


@expect([True, True], [False, True])
def checking_after_the_inner_and_the_outer_disable_checks(nt):
    with nt.typecheck.disable_checks():
        with nt.typecheck.disable_checks():
            pass
        inner = nt.is_typecheck_enabled()
    return [inner, nt.is_typecheck_enabled()]


@expect([PASSES, PASSES], [PASSES, "TracedTypeError"])
def a_typed_child_of_a_compiled_parent(nt):
    class Child(nt.NeuralModule):
        @nt.typecheck(input_types={"x": nt.NeuralType("B")})
        def forward(self, x):
            return x + 1

    class Parent(nn.Module):
        def forward(self, x):
            return self.child(x=x + 1)

    parent = Parent()
    parent.child = Child()
    torch.compiler.reset()
    return [outcome(torch.compile(parent, backend="eager"), x) for x in (zeros(2), zeros(2, 2))]


# Shapes and types


@expect([PASSES] * 2, [REJECTED] * 2)
def a_fixed_size_and_a_singleton_axis_given_three(nt):
    axes = nt.AxisType(nt.AxisKind.Dimension, 80), "S"
    return [feed(nt, nt.NeuralType([axis]), zeros(3)) for axis in axes]


@expect(PASSES, REJECTED)
def wrong_axes_before_an_any_axis(nt):
    return feed(nt, nt.NeuralType(("B", "T", "any")), tagged(zeros(2, 2, 2), nt.NeuralType("DHW")))


@expect(PASSES, REJECTED)
def a_subclass_with_another_parameter(nt):
    class Speech(nt.AudioSignal): ...

    audio = tagged(zeros(2), nt.NeuralType("T", Speech(8000)))
    return feed(nt, nt.NeuralType("T", nt.AudioSignal(16000)), audio)


@expect([(NEMO_REJECTS, "INCOMPATIBLE")] * 2, [(PASSES, "INCOMPATIBLE")] * 2)
def a_tag_with_void_elements_or_no_axes(nt):
    port, tags = vector(nt, nt.LogitsType), [nt.NeuralType("B"), nt.NeuralType(None, nt.LogitsType())]
    return [(feed(nt, port, tagged(zeros(2), tag)), port.compare(tag).name) for tag in tags]


@expect([NEMO_REJECTS] * 2, [PASSES] * 2)
def none_for_an_optional_container_and_a_tuple_for_a_void_port(nt):
    ports = {"y": nt.NeuralType("B"), "states": [nt.NeuralType("B", optional=True)]}
    producer = typed(nt, None, ports, body=lambda x: (x + 0, None))
    return [outcome(producer, x=zeros(2)), feed(nt, nt.NeuralType(), (zeros(2), zeros(2)))]


@expect([True, "TypeError", PASSES], [False, PASSES, "AttributeError"])
def equality_of_different_types_hashing_and_assignment(nt):
    logits, labels = vector(nt, nt.LogitsType), vector(nt, nt.LabelsType)
    return [bool(logits == labels), outcome(hash, logits), outcome(setattr, logits, "optional", True)]


@expect(["RecursionError"] * 2, [REJECTED] * 2)
def a_list_that_contains_itself_and_a_very_deep_one(nt):
    class Module(nt.NeuralModule):
        @nt.typecheck(input_types={"x": nt.NeuralType("B")}, ignore_collections=True)
        def forward(self, x): ...

    cycle, deep = [], []
    cycle.append(cycle)
    for _ in range(2000):
        deep = [deep]
    return [outcome(Module(), x=nest) for nest in (cycle, deep)]


@expect(["RuntimeError"] * 3, [PASSES, REJECTED, PASSES])
def a_strided_nested_tensor_and_a_lazy_parameter(nt):
    ragged = torch.nested.nested_tensor([zeros(2), zeros(3)])
    cases = ("BT", ragged), ("B", ragged), ("B", nn.UninitializedParameter())
    return [feed(nt, nt.NeuralType(axes), value) for axes, value in cases]


# Tags


@expect([NEMO_REJECTS] * 2, [PASSES] * 2)
def a_tensor_changed_in_place(nt):
    probs = nt.NeuralType("BT", nt.ProbsType())
    return [
        feed(nt, nt.NeuralType("TB", nt.ProbsType()), tagged(zeros(2, 2), probs).transpose_(0, 1)),
        feed(nt, nt.NeuralType("BT", nt.LogprobsType()), tagged(zeros(2, 2), probs).log_()),
    ]


@expect([PASSES, NEMO_REJECTS] * 2, [PASSES] * 4)
def an_input_or_a_parameter_returned_unchanged(nt):
    logits, labels = vector(nt, nt.LogitsType), vector(nt, nt.LabelsType)
    x, weight = zeros(2), nn.Parameter(zeros(2))
    identity = typed(nt, {"x": logits}, {"y": labels}, body=lambda x: x)
    lender = typed(nt, None, {"y": labels}, body=lambda x: weight)
    return [outcome(identity, x=x), outcome(identity, x=x), outcome(lender), feed(nt, logits, weight)]


@expect(NEMO_REJECTS, REJECTED)
def an_input_changed_in_place_and_returned_is_tagged(nt):
    probs = vector(nt, nt.ProbsType)
    log = typed(nt, {"x": probs}, {"y": vector(nt, nt.LogprobsType)}, body=torch.log_)
    return feed(nt, probs, log(x=zeros(2)))


@expect([NEMO_REJECTS, True], [REJECTED, False])
def a_failed_output_has_a_tag(nt):
    y = zeros(2, 2)
    return [outcome(typed(nt, None, {"y": nt.NeuralType("B")}, body=lambda x: y)), hasattr(y, "neural_type")]


@expect("UnpicklingError", PASSES)
def loading_a_saved_tagged_tensor(nt):
    file = io.BytesIO()
    torch.save(tagged(zeros(2), nt.NeuralType("B")), file)
    return outcome(torch.load, io.BytesIO(file.getvalue()))


@expect("AttributeError", PASSES)
def a_foreign_tag(nt):
    return feed(nt, nt.NeuralType("B"), tagged(zeros(2), "logits"))


@expect([NEMO_REJECTS, True], [PASSES, False])
def an_object_that_is_no_tensor_has_a_tag(nt):
    class Hypothesis: ...

    found = typed(nt, None, {"y": nt.NeuralType(None, nt.HypothesisType())}, body=lambda x: Hypothesis())()
    return [feed(nt, nt.NeuralType(None, nt.LossType()), found), hasattr(found, "neural_type")]


@expect([True, True, False], [True, True, True])
def copying_a_type_a_module_and_a_bound_method(nt):
    module = typed(nt, {"x": nt.NeuralType("B")})
    ways = copy.deepcopy, lambda value: pickle.loads(cloudpickle.dumps(value))
    return [
        all(outcome(way, value) == PASSES for way in ways)
        for value in (nt.NeuralType("B"), module, module.forward)
    ]


# Leniencies that NeMo's models rely on


@expect(PASSES, PASSES)
def one_label_with_two_sizes(nt):
    return feed(nt, nt.NeuralType("TT"), zeros(2, 3))


@expect([PASSES] * 3, [PASSES] * 3)
def values_that_are_not_tensors(nt):
    return [feed(nt, nt.NeuralType("BT"), value) for value in (None, 3, "text")]


@expect(PASSES, PASSES)
def a_bare_tensor_for_a_container(nt):
    return feed(nt, [nt.NeuralType("B")], zeros(2))


@expect([PASSES, NEMO_REJECTS], [PASSES, REJECTED])
def the_instances_types_govern_super(nt):
    class Child(type(typed(nt, {"x": nt.NeuralType("B")}))):
        input_types = {"x": nt.NeuralType("BT")}  # noqa: RUF012

        def forward(self, x):
            return super().forward(x=x)

    return [outcome(Child(), x=zeros(2, 2)), outcome(Child(), x=zeros(2))]


@pytest.mark.parametrize(("scenario", "nemo", "ours"), CASES)
def test_each_library_does_what_the_manual_says(stock, patched, scenario, nemo, ours):
    assert stock(run_on, "nemo", scenario) == nemo
    assert patched(run_on, "neuraltypes", scenario) == ours
    assert patched(run_on, "nemo", scenario) == ours
