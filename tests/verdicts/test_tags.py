"""When a tensor's tag counts, and what tagging leaves untouched."""

import copy
import gc
import pickle
import sys
import weakref
from typing import Annotated

import pytest
import torch
from probes import FAIL, PASS, assert_verdict, rejection, returning, tag_of, tagged, taking
from torch import nn, zeros

from neuraltypes import LogitsType, LogprobsType, NeuralType, ProbsType, spec, typecheck

LOGITS, LOGPROBS, PROBS = (NeuralType("BT", kind()) for kind in (LogitsType, LogprobsType, ProbsType))


def produced(neural_type):
    return returning(torch.ones(2, 2), {"y": neural_type})()


def converting(source, target, body):
    return typecheck(input_types={"x": source}, output_types={"y": target})(body)


@pytest.fixture(params=[produced, tagged], ids=["by-the-checker", "by-the-user"])
def tag(request):
    return request.param


@pytest.fixture(params=[torch.enable_grad, torch.inference_mode], ids=["ordinary", "inference"])
def _any_mode(request):
    with request.param():
        yield


@pytest.mark.usefixtures("_any_mode")
def test_a_tag_is_readable_and_counts(tag):
    tensor = tag(LOGITS)
    assert isinstance(tensor.neural_type, NeuralType)
    assert tensor.neural_type == LOGITS
    assert hash(tensor.neural_type) == hash(LOGITS)
    assert tensor.neural_type.axes == LOGITS.axes
    assert isinstance(tensor.neural_type.elements_type, LogitsType)
    assert_verdict(PASS, taking(LOGITS), tensor)
    assert_verdict(FAIL, taking(LOGPROBS), tensor)


def test_an_untagged_tensor_has_no_such_attribute_even_after_being_an_input():
    tensor = zeros(2, 2)
    taking(LOGITS)(tensor)
    assert not hasattr(tensor, "neural_type")


def test_a_user_may_replace_copy_and_delete_a_tag(tag):
    tensor = tag(LOGITS)
    tensor.neural_type = LOGPROBS
    assert_verdict(FAIL, taking(LOGITS), tensor)

    other = zeros(2, 2).add_(1).add_(1)
    other.neural_type = tag(PROBS).neural_type
    assert_verdict(FAIL, taking(LOGITS), other)

    del tensor.neural_type
    assert_verdict(PASS, taking(LOGITS), tensor)


def test_a_tag_may_declare_a_port():
    assert_verdict(FAIL, taking(produced(LOGITS).neural_type), tagged(PROBS))


@pytest.mark.parametrize("foreign", [None, "logits", 3, (1, 2), {}, LogitsType(), NeuralType], ids=repr)
def test_a_foreign_value_counts_as_untagged(foreign):
    tensor = zeros(2, 2)
    tensor.neural_type = foreign
    assert_verdict(PASS, taking(LOGITS), tensor)
    assert_verdict(FAIL, taking(NeuralType("B")), tensor)


@pytest.mark.parametrize(
    "derive", [torch.clone, torch.t, lambda x: x + 1, lambda x: x[:], torch.Tensor.detach]
)
def test_a_derived_tensor_is_untagged(derive):
    assert tag_of(derive(produced(LOGITS))) is None


@pytest.mark.usefixtures("_any_mode")
@pytest.mark.parametrize(
    ("change", "port"),
    [
        pytest.param(lambda x: x.transpose_(0, 1), NeuralType("TB", ProbsType()), id="transpose_"),
        pytest.param(lambda x: x.unsqueeze_(2), NeuralType("BTD", ProbsType()), id="unsqueeze_"),
        pytest.param(lambda x: x.log_(), LOGPROBS, id="log_"),
        pytest.param(lambda x: x.view(-1).log_(), LOGPROBS, id="through-a-view"),
        pytest.param(lambda x: torch.log(x, out=x), LOGPROBS, id="out="),
    ],
)
def test_a_tag_stops_counting_after_a_change_in_place(change, port):
    tensor = produced(PROBS)
    rejection(taking(port), tensor)
    change(tensor)
    assert_verdict(PASS, taking(port), tensor)


def test_a_users_tag_stops_counting_after_a_change_in_place():
    tensor = tagged(PROBS).log_()
    assert_verdict(PASS, taking(LOGPROBS), tensor)


def test_a_tag_set_after_a_change_in_place_counts():
    tensor = produced(PROBS).log_()
    tensor.neural_type = LOGPROBS
    assert_verdict(FAIL, taking(PROBS), tensor)


@pytest.mark.usefixtures("_any_mode")
def test_an_input_changed_in_place_and_returned_is_tagged():
    result = converting(PROBS, LOGPROBS, lambda x: x.log_())(produced(PROBS))
    assert result.neural_type == LOGPROBS
    assert_verdict(PASS, taking(LOGPROBS), result)
    assert_verdict(FAIL, taking(PROBS), result)


@pytest.mark.usefixtures("_any_mode")
class TestReturnedUnchanged:
    @pytest.mark.parametrize(
        "make", [lambda: produced(LOGITS), lambda: zeros(2, 2)], ids=["tagged", "untagged"]
    )
    def test_it_is_good_as_the_input_and_as_the_output(self, make):
        tensor = make()
        identity = converting(LOGITS, LOGPROBS, lambda x: x)
        for _ in range(3):
            assert identity(tensor) is tensor
            assert isinstance(tensor.neural_type, NeuralType)
            assert_verdict(PASS, taking(LOGITS), tensor)
            assert_verdict(PASS, taking(LOGPROBS), tensor)

    def test_its_tag_still_counts_if_the_types_agree(self):
        tensor = converting(LOGITS, LOGITS, lambda x: x)(produced(LOGITS))
        assert_verdict(FAIL, taking(LOGPROBS), tensor)

    def test_a_leaf_of_a_nest_is_treated_alike(self):
        leaves = [produced(LOGITS), zeros(2, 2)]
        reverse = converting([LOGITS], [LOGPROBS], lambda x: x[::-1])
        assert_verdict(PASS, reverse, leaves)
        assert_verdict(PASS, taking([LOGPROBS]), leaves)

    def test_an_input_with_no_port_is_treated_alike(self):
        tensor = produced(LOGITS)
        typecheck(output_types={"y": LOGPROBS})(lambda x: x)(tensor)
        assert_verdict(PASS, taking(LOGITS), tensor)

    def test_one_tensor_may_fill_two_ports(self):
        tensor = zeros(2, 2)
        returning((tensor, tensor), {"a": LOGITS, "b": LOGPROBS})()
        assert_verdict(PASS, taking(LOGITS), tensor)
        assert_verdict(PASS, taking(LOGPROBS), tensor)


def test_an_outer_function_may_give_an_inner_result_a_new_type():
    tensor = typecheck(output_types={"y": LOGPROBS})(lambda: produced(LOGITS))()
    assert tensor.neural_type == LOGPROBS
    assert_verdict(PASS, taking(LOGPROBS), tensor)


def test_a_returned_parameter_is_good_for_every_later_use():
    weight = nn.Parameter(zeros(2, 2))
    for port in [LOGITS, LOGPROBS, LOGITS]:
        assert returning(weight, {"y": port})() is weight
        assert_verdict(PASS, taking(LOGITS), weight)
        assert_verdict(PASS, taking(LOGPROBS), weight)


def test_no_output_is_tagged_when_one_fails():
    first, second = zeros(2, 2), zeros(2)
    rejection(returning((first, second), {"a": LOGITS, "b": LOGITS}))
    assert (tag_of(first), tag_of(second)) == (None, None)


@pytest.mark.parametrize(
    ("source", "port", "verdict"),
    [
        (spec("B T", LogitsType), LOGITS, PASS),
        (spec("B T", LogitsType), LOGPROBS, FAIL),
        (spec("T B", LogitsType), LOGITS, FAIL),
        (spec("rows columns", LogitsType), LOGITS, PASS),
        (spec("... V", LogitsType), LOGITS, PASS),
        (spec("... V", LogitsType), LOGPROBS, FAIL),
        (spec("... B"), LOGITS, FAIL),
        (LOGITS, spec("B T", LogitsType), PASS),
        (LOGITS, spec("B T", LogprobsType), FAIL),
        (LOGITS, spec("T B"), FAIL),
        (LOGITS, spec("B 2"), PASS),
        (LOGITS, spec("t b"), PASS),
        (LOGITS, spec("*batch T", LogitsType), PASS),
        (LOGITS, spec("... B"), FAIL),
        (LOGITS, spec("...", LogprobsType), FAIL),
        (spec("B T_text"), spec("B T_audio"), PASS),
        (spec("B C"), spec("B D"), PASS),
        (spec("H W"), spec("W H"), FAIL),
        (spec("B ..."), spec("... T"), PASS),
        (spec("n m"), spec("m n"), PASS),
        (spec("B T", dtype="float"), spec("B T", dtype=torch.float32), PASS),
        (spec("B D"), spec("B D=2"), PASS),
    ],
    ids=repr,
)
def test_tags_pass_between_the_spellings(source, port, verdict):
    assert_verdict(verdict, taking(port), produced(source))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_tagged_tensor_can_be_copied(tag, clone):
    tensor = tag(LOGITS)
    twin = clone(tensor)
    assert torch.equal(twin, tensor)
    assert_verdict(PASS, taking(LOGITS), twin)
    assert_verdict(FAIL, taking(PROBS), tensor)


def test_a_tag_that_is_copied_with_the_other_attributes_counts():
    twin = zeros(2, 2)
    taking(PROBS)(zeros(2, 2))  # The first tensor that the core reads is given a dict, which hides a miss.
    for name, value in vars(tagged(LOGITS)).items():
        setattr(twin, name, value)
    assert_verdict(FAIL, taking(PROBS), twin)


def test_tagged_tensors_can_be_swapped():
    first, second = produced(LOGITS), produced(PROBS)
    torch.utils.swap_tensors(first, second)
    assert_verdict(PASS, taking(PROBS), first)


def test_checking_changes_no_value_no_graph_and_no_random_state():
    def run(body):
        torch.manual_seed(0)
        x = torch.randn(2, 2, requires_grad=True)
        y = body(x)
        y.sum().backward()
        return y.tolist(), y.grad_fn.name(), y._version, x._version, x.grad.tolist(), torch.rand(1).item()

    def noisy(x):
        return (x * torch.rand(2, 2)).exp()

    assert run(converting(LOGITS, PROBS, noisy)) == run(noisy)


@pytest.mark.parametrize("port", [LOGITS, NeuralType("B")], ids=["accepted", "rejected"])
def test_a_call_keeps_no_reference_to_its_values(port):
    function = converting([port], PROBS, lambda x: x[0] + 1)
    tensor = produced(LOGITS)
    gc.collect()
    before = sys.getrefcount(tensor)
    results = []
    for _ in range(20):
        try:
            results.append(weakref.ref(function([tensor])))
        except TypeError:
            continue
    gc.collect()
    assert sys.getrefcount(tensor) == before
    assert [result() for result in results] == [None] * (20 if port is LOGITS else 0)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
def test_a_change_in_place_is_seen_under_a_transform(transform):
    first, second = converting(NeuralType(), LOGITS, lambda x: x + 1), converting(PROBS, PROBS, lambda x: x)
    x = zeros(3, 2, 2) if transform is torch.vmap else zeros(2, 2)
    assert_verdict(PASS, transform(lambda x: second(first(x).sigmoid_())), x)


def test_a_tensor_that_others_hold_keeps_its_uses_when_it_is_returned_as_another_type():
    held = produced(LOGITS)
    assert returning(held, {"y": PROBS})() is held
    assert_verdict(PASS, taking(LOGITS), held)
    assert_verdict(PASS, taking(PROBS), held)


def test_an_output_that_gets_the_address_of_a_dropped_input_is_tagged():
    def merge(x):
        x.clear()
        return zeros(2, 2)

    function = converting([PROBS], LOGITS, merge)
    for _ in range(20):
        assert_verdict(FAIL, taking(PROBS), function([zeros(2, 2) for _ in range(4)]))


def test_a_result_that_fits_two_meanings_gets_the_tag_of_neither():
    Logits, Probs = (Annotated[torch.Tensor, spec("B T", kind)] for kind in (LogitsType, ProbsType))

    @typecheck
    def either(x: Logits | Probs) -> Logits | Probs:
        return x + 1

    assert tag_of(either(produced(PROBS))) is None
    assert_verdict(FAIL, either, produced(LOGPROBS))
