"""Export, TorchScript, fx, functorch and checkpointing."""

from typing import Annotated

import pytest
import torch
from probes import FAIL, PASS, assert_verdict, rejection
from torch import Tensor, nn, zeros
from torch.export import Dim, export
from torch.utils.checkpoint import checkpoint

from neuraltypes import LogitsType, NeuralModule, NeuralType, ProbsType, spec, typecheck

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "error::torch.jit.TracerWarning")


class Plain(nn.Module):
    def forward(self, x):
        return x.sigmoid()


class Properties(NeuralModule):
    axes = "BT"

    @property
    def input_types(self):
        return {"x": NeuralType(self.axes, LogitsType())}

    @property
    def output_types(self):
        return {"y": NeuralType(("B", "T"), ProbsType())}

    @typecheck()
    def forward(self, x):
        return torch.sigmoid(x)


class Annotations(nn.Module):
    @typecheck
    def forward(
        self, x: Annotated[Tensor, spec("B T", LogitsType, dtype="float")]
    ) -> Annotated[Tensor, spec("B 2*T//2", ProbsType)]:
        return torch.sigmoid(x)


@pytest.fixture(params=[Properties, Annotations])
def module(request):
    return request.param()


@pytest.fixture
def x():
    return torch.linspace(-1, 1, 12).view(3, 4)


@pytest.mark.parametrize("strict", [True, False])
class TestExport:
    def test_the_program_is_that_of_the_unchecked_module(self, module, x, strict):
        def program(root):
            exported = export(root, (x,), dynamic_shapes=[{0: Dim("b"), 1: Dim("t")}], strict=strict)
            assert torch.equal(exported.module()(zeros(5, 7)), zeros(5, 7).sigmoid())
            return exported.graph_module.code, list(exported.range_constraints.values())

        assert program(module) == program(Plain())

    def test_miswired_children_are_refused(self, module, x, strict):
        assert rejection(export, nn.Sequential(module, module), (x,), strict=strict).port == "x"

    def test_a_shared_name_does_not_tie_independent_dimensions(self, strict):
        class Totals(nn.Module):
            @typecheck(input_types={"x": spec("n"), "y": spec("#n")})
            def forward(self, x, y):
                return x.sum() + y.sum()

        shapes = [{0: Dim("a")}, {0: Dim("b")}]
        exported = export(Totals(), (zeros(3), zeros(3)), dynamic_shapes=shapes, strict=strict)
        assert len(exported.range_constraints) == 2


def test_jit_trace_checks_the_example_and_records_no_check(module, x):
    traced = torch.jit.trace(module, x)
    assert [node.kind() for node in traced.graph.nodes()] == ["aten::sigmoid"]
    assert torch.equal(traced(x[:2]), x[:2].sigmoid())
    rejection(torch.jit.trace, module, x[0])


@pytest.mark.parametrize("place", [lambda module: module, nn.Sequential], ids=["root", "child"])
def test_jit_script_works_unchecked(place, x):
    assert torch.equal(torch.jit.script(place(Properties()))(x[0]), x[0].sigmoid())


def test_jit_script_takes_specs_in_dicts(x):  # TorchScript itself cannot read an `Annotated`.
    class InDicts(nn.Module):
        @typecheck(input_types={"x": spec("B T")})
        def forward(self, x: Tensor) -> Tensor:
            return torch.sigmoid(x)

    assert torch.equal(torch.jit.script(InDicts())(x), x.sigmoid())


def test_a_module_still_checks_after_it_was_scripted(x):
    module = Properties()
    torch.jit.script(module)
    assert_verdict(FAIL, module, x[0])


# fx itself cannot write out an `Annotated` in the signature of the root.
@pytest.mark.parametrize("root", [Properties(), nn.Sequential(Properties()), nn.Sequential(Annotations())])
def test_fx_records_no_check(root, x):
    traced = torch.fx.symbolic_trace(root)
    assert [node.op for node in traced.graph.nodes] == ["placeholder", "call_function", "output"]
    assert torch.equal(traced(x), x.sigmoid())


def test_vmap_checks_one_example(module, x):
    stack = torch.stack([x, -x])
    assert torch.equal(torch.vmap(module)(stack), stack.sigmoid())
    assert_verdict(FAIL, torch.vmap(module), x)
    assert_verdict(FAIL, torch.vmap(nn.Sequential(module, module)), stack)


def test_functional_gradients_are_unchanged(module, x):
    assert torch.equal(torch.func.jacrev(module)(x), torch.func.jacrev(Plain())(x))


@pytest.mark.parametrize("use_reentrant", [True, False])
class TestCheckpointing:
    def test_gradients_are_unchanged(self, module, x, use_reentrant):
        x.requires_grad_()
        checkpoint(module, x, use_reentrant=use_reentrant).sum().backward()
        assert torch.equal(x.grad, torch.autograd.grad(x.sigmoid().sum(), x)[0])

    def test_the_function_is_checked(self, module, x, use_reentrant):
        x.requires_grad_()
        assert_verdict(PASS, checkpoint, module, x, use_reentrant=use_reentrant)
        assert_verdict(FAIL, checkpoint, module, module(x), use_reentrant=use_reentrant)
