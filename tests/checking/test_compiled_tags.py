"""Tags enter compiled code, leave it and go stale in it, and cause no needless recompile."""

import random

import pytest
import torch
from probes import FAIL, PASS, assert_verdict, rejection, returning, tag_of, tagged, taking
from sigmoids import LOGITS, PROBS, Constant
from torch import nn, zeros

from neuraltypes import (
    AudioSignal,
    NeuralType,
    NeuralTypeError,
    spec,
    typecheck,
)


def test_tags_enter_compiled_code(compiler):
    compiled = compiler(Constant())
    assert_verdict(PASS, compiled, zeros(2, 2))
    assert_verdict(PASS, compiled, tagged(LOGITS))
    assert_verdict(FAIL, compiled, tagged(PROBS))
    assert_verdict(FAIL, compiled, Constant()(zeros(2, 2)))


def test_freshly_tagged_inputs_cause_no_recompile(compiler):
    compiled = compiler(Constant())
    for changes in range(4):
        tensor = zeros(2, 2)
        for _ in range(changes):
            tensor.add_(1)
        compiled(returning(tensor, {"y": LOGITS})())
    assert len(compiler.graphs) == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_tags_leave_compiled_code_and_can_go_stale(compiler, mode):
    compiled = compiler(nn.Sequential(Constant()))
    with mode():
        for _ in range(2):
            result = compiled(zeros(2, 2))
            assert tag_of(result) == PROBS
            assert_verdict(FAIL, taking(LOGITS), result)
            assert_verdict(PASS, taking(LOGITS), result.logit_())


def test_a_tag_gone_stale_outside_does_not_count_inside(compiler):
    compiled = compiler(Constant())
    probs = Constant()(zeros(2, 2))
    rejection(compiled, probs)
    assert_verdict(PASS, compiled, probs.logit_())


def test_a_tag_gone_stale_inside_does_not_count(compiler):
    module = Constant()
    assert_verdict(PASS, compiler(lambda x: module(module(x).logit_())), zeros(2, 2))
    assert_verdict(PASS, taking(LOGITS), compiler(lambda x: module(x).logit_())(zeros(2, 2)))


def test_an_input_returned_unchanged_can_be_passed_again(compiler):
    identity = typecheck(input_types={"x": LOGITS}, output_types={"y": PROBS})(lambda x: x)
    tensor = tagged(LOGITS)
    assert_verdict(PASS, compiler(lambda x: identity(x) + identity(x)), tensor)
    assert_verdict(PASS, taking(LOGITS), tensor)


checked_sigmoid = typecheck(input_types={"x": LOGITS}, output_types={"y": PROBS})(lambda x: x.sigmoid())


def test_a_gradient_does_not_get_the_tag_of_its_output():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return checked_sigmoid(x)

        @staticmethod
        def backward(context, gradient):
            return checked_sigmoid(gradient)

    x = zeros(2, 2, requires_grad=True)
    torch.compile(lambda x: Fused.apply(x).sum(), fullgraph=True, backend="aot_eager")(x).backward()
    assert torch.equal(x.grad, torch.ones(2, 2).sigmoid())


def test_one_graph_serves_every_tag_that_passes(compiler):
    compiled = compiler(typecheck(input_types={"x": NeuralType("BT", AudioSignal())})(lambda x: x + 1))
    for x in (zeros(2, 2), *(tagged(NeuralType("BT", AudioSignal(rate))) for rate in range(3))):
        compiled(x)
    assert len(compiler.graphs) == 1
    assert_verdict(FAIL, compiled, tagged(PROBS))


def test_a_tag_that_traced_code_sets_is_checked_and_leaves_the_graph(compiler):
    def labelled(x):
        y = x + 1
        y.neural_type = PROBS
        return y

    module = Constant()
    assert tag_of(compiler(labelled)(zeros(2, 2))) == PROBS
    assert_verdict(FAIL, compiler(lambda x: module(labelled(x))), zeros(2, 2))


def test_traced_code_may_delete_a_tag_or_change_a_tensor_that_it_has_tagged(compiler):
    module = Constant()

    def deleting(x):
        y = module(x)
        del y.neural_type
        return module(y)

    def changing(x):
        y = x + 1
        y.neural_type = PROBS
        return module(y.logit_())

    assert_verdict(PASS, compiler(deleting), zeros(2, 2))
    assert_verdict(PASS, compiler(changing), zeros(2, 2))


# The rules for a tensor that a function returns unchanged


def handing_on(declared):
    return typecheck({"x": NeuralType()}, {"y": declared})(lambda x: x)


STEPS = {
    "says less": handing_on(NeuralType("BT")),
    "says nothing": handing_on(spec("...")),
    "as logits": handing_on(LOGITS),
    "as probs": handing_on(PROBS),
    "makes logits": typecheck(output_types={"y": LOGITS})(lambda x: x + 1),
    "makes probs": typecheck(output_types={"y": PROBS})(lambda x: x + 1),
    "converts": typecheck(output_types={"y": PROBS})(lambda x: x.sigmoid_()),
    "changes": lambda x: x.add_(1),
    "wants logits": typecheck({"x": LOGITS})(lambda x: x),
    "wants probs": typecheck({"x": PROBS})(lambda x: x),
}


def passes(function, x):
    try:
        function(x)
    except NeuralTypeError:
        return False
    return True


@pytest.mark.parametrize("seed", range(25))
def test_compiled_code_gives_the_verdicts_of_eager_code(compiler, seed):
    names = random.Random(seed).choices([*STEPS], k=3)

    def program(x):
        for name in names:
            x = STEPS[name](x)
        return x, x + 1

    def outcome(run, tag):
        x = zeros(2, 2) if tag is None else tagged(tag)
        try:
            y, _ = run(x)
        except NeuralTypeError:
            return "rejected"
        return [passes(taking(port), each) for each in (x, y) for port in (LOGITS, PROBS)]

    compiled = compiler(program)
    for tag in (None, LOGITS, PROBS):
        assert outcome(compiled, tag) == outcome(program, tag), (names, tag)


def test_an_input_that_is_converted_in_place_leaves_with_its_new_tag(compiler):
    x = tagged(LOGITS)
    compiler(lambda x: STEPS["converts"](x.add_(1)).sum())(x)
    assert_verdict(FAIL, taking(LOGITS), x)


def test_a_tensor_that_was_changed_under_another_name_is_still_handed_on(compiler):
    def program(x, same):
        x.add_(1)
        return STEPS["as probs"](same), STEPS["wants logits"](x)

    x = zeros(2, 2)
    compiler(program)(x, x)
    assert_verdict(PASS, taking(LOGITS), x)


def test_a_function_that_is_not_compiled_reads_the_tag_from_the_graph_before_it():
    read = torch.compiler.disable(tag_of)
    assert torch.compile(lambda x: read(checked_sigmoid(x)), backend="eager")(zeros(2, 2)) == PROBS
