"""Under `torch.compile` the checks run while tracing and leave nothing in the graph."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
from jaxtyping import Float
from probes import FAIL, PASS, assert_verdict, rejection, tag_of, tagged
from sigmoids import LOGITS, PROBS, Constant
from torch import Tensor, nn, zeros
from torch._dynamo.convert_frame import register_bytecode_hook
from torch.utils.checkpoint import checkpoint

from neuraltypes import (
    AudioSignal,
    LogitsType,
    NeuralType,
    ProbsType,
    StringType,
    spec,
    typecheck,
)


class Plain(nn.Module):
    def forward(self, x):
        return x.sigmoid()


class SelfDependent(Constant):
    axes, rate = "BT", 8000

    @property
    def input_types(self):
        return {"x": NeuralType(self.axes, LogitsType())}

    @property
    def output_types(self):
        return {"y": NeuralType(self.axes, AudioSignal(freq=self.rate))}


class SpecInProperty(Constant):
    shape = "B T"

    @property
    def input_types(self):
        return {"x": spec(self.shape, LogitsType, dtype="float")}


class Annotations(nn.Module):
    @typecheck
    def forward(
        self, x: Annotated[Tensor, spec("B T", dtype="float")]
    ) -> Annotated[Tensor, spec("*_ 2*T//2")]:
        return x.sigmoid()


class Jaxtyped(nn.Module):
    @typecheck
    def forward(self, x: Float[Tensor, "b t"]) -> Float[Tensor, "#b t"]:
        return x.sigmoid()


@pytest.mark.parametrize("place", [lambda module: module, nn.Sequential], ids=["root", "child"])
@pytest.mark.parametrize("typed", [Constant, SelfDependent, SpecInProperty, Annotations, Jaxtyped])
class TestEveryDeclaration:
    def test_the_graphs_are_those_of_the_unchecked_module(self, compiler, typed, place):
        def graphs(module):
            compiler.reset()
            compiled = compiler(place(module))
            for size in range(2, 7):
                x = torch.randn(size, size + 5)
                assert torch.equal(compiled(x), x.sigmoid())
            return compiler.operations()

        assert graphs(typed()) == graphs(Plain())

    def test_a_violation_is_a_neural_type_error(self, compiler, typed, place):
        compiled = compiler(place(typed()))
        compiled(zeros(2, 3))
        assert rejection(compiled, zeros(2, 3, 4)).port == "x"
        assert_verdict(PASS, compiled, zeros(2, 3))


@pytest.mark.parametrize("fullgraph", [True, False])
def test_miswired_children_get_the_eager_message(compiler, fullgraph):
    chain = nn.Sequential(Constant(), Constant())
    traced = rejection(compiler(chain, fullgraph=fullgraph), zeros(2, 3))
    assert str(traced).startswith(str(rejection(chain, zeros(2, 3))))  # Dynamo adds the user's line.


def test_eager_calls_between_compiled_ones_cause_no_recompile(compiler):
    module = SelfDependent()
    compiled = compiler(module)
    for rate in range(3):
        compiled(zeros(2, 3))
        other = SelfDependent()
        other.rate = rate
        other(zeros(2, 3))
        module(zeros(2, 3))
    assert len(compiler.graphs) == 1


def test_a_compiled_module_follows_self(compiler):
    module = SelfDependent()
    compiled = compiler(module)
    for module.rate in (8000, 16000, 44100):
        assert tag_of(compiled(zeros(2, 3))) == NeuralType("BT", AudioSignal(module.rate))
    module.axes = "BTD"
    assert_verdict(FAIL, compiled, zeros(2, 3))


def test_a_compiled_module_follows_the_switches(compiler):
    compiled = compiler(Constant())
    with typecheck.disable_checks():
        assert_verdict(PASS, compiled, zeros(2))
    assert_verdict(FAIL, compiled, zeros(2))
    with typecheck.disable_semantic_checks():
        assert_verdict(PASS, compiled, tagged(PROBS))
    assert_verdict(FAIL, compiled, tagged(PROBS))


def test_checks_can_be_switched_off_inside_compiled_code(compiler):
    module = Constant()

    def twice(x):
        with typecheck.disable_checks():
            return module(module(x))

    assert_verdict(PASS, compiler(twice, fullgraph=False), zeros(2, 2))
    assert_verdict(FAIL, module, zeros(2))


@pytest.mark.parametrize(("extra", "verdict"), [(0, PASS), (1, FAIL)])
def test_bindings_survive_a_graph_break(compiler, extra, verdict):
    @typecheck
    def interrupted(x: Annotated[Tensor, spec("n")]) -> Annotated[Tensor, spec("n", ProbsType)]:
        x = x + 1
        torch._dynamo.graph_break()
        return nn.functional.pad(x, (0, extra))

    compiled = compiler(interrupted, fullgraph=False)
    for size in range(2, 6):
        assert_verdict(verdict, compiled, zeros(size))
    if verdict is PASS:
        assert tag_of(compiled(zeros(9))) == spec("n", ProbsType)
        assert len(compiler.graphs) == 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_nothing_of_the_checker_is_compiled_between_two_graphs(compiler, mode):
    class Interrupted(SelfDependent):
        @typecheck
        def forward(self, x: Annotated[Tensor, spec("B {x.shape[1]}", ProbsType, dtype="float")]):
            torch._dynamo.graph_break()
            return x + 1

    started = []
    tensor = tagged(PROBS)
    with register_bytecode_hook(lambda code, _: started.append(code.co_name)), mode():
        compiler(Interrupted(), fullgraph=False)(tensor)
    assert {"forward" in name for name in started} == {True}


def test_many_decorated_classes_do_not_share_a_recompile_limit(compiler):
    for index in range(12):
        forward = typecheck(eval(f"lambda self, x: x + {index}"))
        module = type(f"Layer{index}", (Constant,), {"forward": forward})()
        assert compiler(module)(zeros(1, 1)).item() == index
    assert len(compiler.graphs) == 12


def test_checkpointing_compiles_whole(compiler):
    module = Constant()
    x = tagged(LOGITS).requires_grad_()
    compiler(lambda x: checkpoint(module, x, use_reentrant=False))(x).sum().backward()
    assert x.grad.tolist() == [[0.25, 0.25]] * 2


def test_a_training_step_compiles_through_autograd(compiler):
    model = nn.Sequential(nn.Linear(3, 3), Constant())
    result = torch.compile(model, backend="aot_eager", fullgraph=True)(zeros(2, 3))
    result.sum().backward()
    assert tag_of(result) == PROBS
    assert model[0].bias.grad is not None


Rows = Annotated[Tensor, spec("B *rest")]


@dataclass
class Batch:
    signal: Rows
    others: dict[str, list[Rows | None]]


class Pool(nn.Module):
    width = 4

    @typecheck
    def forward(self, batch: Batch) -> Annotated[Tensor, spec("B {self.width}")]:
        return batch.signal.sum(1) + batch.others["a"][0].sum(1)


def test_records_are_checked_on_symbolic_sizes(compiler):
    compiled = compiler(Pool(), dynamic=True)
    for size in range(5, 9):
        compiled(Batch(zeros(size, size + 9, 4), {"a": [zeros(size, size + 9, 4), None]}))
    assert len(compiler.graphs) == 1
    assert_verdict(FAIL, compiled, Batch(zeros(5, 6, 4), {"a": [zeros(5, 7, 4), None]}))


def test_a_size_conflict_is_caught_after_sizes_became_symbolic(compiler):
    @typecheck(input_types={"x": spec("n"), "y": spec("n")})
    def totals(x, y):
        return x.sum() + y.sum()

    compiled = compiler(totals)
    for size in range(2, 6):
        compiled(zeros(size), zeros(size))
    assert len(compiler.graphs) == 2
    assert rejection(compiled, zeros(7), zeros(8)).port == "y"


def test_a_data_dependent_size_passes(compiler):
    @typecheck(input_types={"x": spec("n")}, output_types={"a": spec("k"), "b": spec("k")})
    def positive(x):
        return x[x > 0], x[x > 0] * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert compiler(positive)(torch.tensor([1.0, -1.0, 2.0]))[1].tolist() == [2, 4]


def test_a_checked_dataclass_is_built_in_compiled_code(compiler):
    @typecheck
    @dataclass
    class Pair:
        first: Rows
        second: Rows

    compiled = compiler(lambda x, y: Pair(x + 1, y + 1).first)
    assert_verdict(PASS, compiled, zeros(2), zeros(2))
    assert_verdict(FAIL, compiled, zeros(2), zeros(3))


def test_an_unlisted_parameter_may_be_left_at_its_default(compiler):
    scale = typecheck(input_types={"x": LOGITS})(lambda x, eps=1e-5, axes=(0, 1): x.sum(axes) + eps)
    assert_verdict(PASS, compiler(scale, dynamic=True), zeros(2, 2))


@pytest.mark.parametrize("port", [NeuralType(), [NeuralType(None, StringType())]], ids=["void", "list"])
def test_new_strings_cause_no_recompile(compiler, port):
    compiled = compiler(typecheck(input_types={"x": LOGITS, "ids": port})(lambda x, ids: x + 1))
    for index in range(3):
        compiled(zeros(2, 2), [f"utterance {index}"])
    assert len(compiler.graphs) == 1


def test_a_tensor_subclass_compiles_whole(compiler):
    class Image(Tensor):
        pass

    compiled = compiler(nn.Sequential(Constant()))
    assert_verdict(PASS, compiled, zeros(2, 2).as_subclass(Image))
    assert_verdict(FAIL, compiled, zeros(2).as_subclass(Image))


def test_a_shared_name_does_not_pin_a_dynamic_size_to_a_static_one(compiler):
    double = typecheck(input_types={"x": spec("B D"), "n": spec("B")})(lambda x, n: (x * 2, n))
    x = zeros(5, 3)
    torch._dynamo.mark_dynamic(x, 0)
    assert_verdict(PASS, compiler(double), x, zeros(5))
    assert_verdict(FAIL, compiler(double), x, zeros(4))


def test_a_lookup_may_be_a_numpy_integer(compiler):
    module = Pool()
    module.width = np.prod([2, 2])
    assert_verdict(PASS, compiler(module), Batch(zeros(5, 6, 4), {"a": [zeros(5, 6, 4)]}))


def test_a_switch_as_a_decorator_compiles_whole(compiler):
    module = Constant()
    twice = typecheck.disable_checks()(lambda x: module(module(x)))
    assert_verdict(PASS, compiler(lambda x: twice(x)), zeros(2, 2))


def test_a_checked_compiled_function_is_checked_inside_a_compiled_one(compiler):
    inner = typecheck(input_types={"x": LOGITS})(torch.compile(lambda x: x + 1, backend="eager"))
    assert_verdict(FAIL, compiler(lambda x: inner(x)), zeros(2))


def test_compiled_code_follows_a_global_that_a_property_reads(compiler, monkeypatch):
    class FromGlobal(Constant):
        input_types = property(lambda self: {"x": LOGITS})

    compiled = compiler(FromGlobal())
    assert_verdict(PASS, compiled, zeros(2, 2))
    monkeypatch.setitem(globals(), "LOGITS", NeuralType("B"))
    assert_verdict(FAIL, compiled, zeros(2, 2))
