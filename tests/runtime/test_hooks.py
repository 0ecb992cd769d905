"""Module hooks run outside `forward`, so the checker sees what pre-hooks give and not what hooks return."""

import pytest
import torch
from probes import PASS, assert_verdict, rejection, tag_of, taking
from tagger import WIDTH, Miswired, Tagger, Unchecked, batch, train
from torch.nn.utils import parametrizations, prune

from neuraltypes import LogitsType, LogprobsType, spec


def test_a_forward_hook_sees_tagged_inputs_and_outputs():
    model, seen = Tagger(), []
    model.head.register_forward_hook(lambda _, args, result: seen.extend([tag_of(*args), tag_of(result)]))
    model(*batch())
    assert [type(tag.elements_type).__name__ for tag in seen] == ["EncodedRepresentation", "LogitsType"]


def test_the_arguments_that_a_pre_hook_gives_are_checked():
    head = Tagger().head
    head.register_forward_pre_hook(lambda _, args: args[0][None])
    assert_verdict(PASS, head, torch.zeros(5, WIDTH))
    assert rejection(head, torch.zeros(3, 5, WIDTH)).port == "encoded"


def test_the_keywords_that_a_pre_hook_gives_are_checked():
    model = Tagger()
    model.encoder.register_forward_pre_hook(
        lambda _, args, kwargs: ((), {"x": args[0], "lengths": args[1][None]}), with_kwargs=True
    )
    assert rejection(model, *batch()).port == "lengths"


@pytest.mark.parametrize(
    "normalise",
    [lambda x: x.log_softmax(-1), lambda x: x.sub_(x.detach().logsumexp(-1, keepdim=True))],
    ids=["new tensor", "in place"],
)
def test_a_result_that_a_hook_changes_has_no_tag(normalise):
    head = Tagger().head
    head.register_forward_hook(lambda _, args, result: normalise(result))
    assert_verdict(PASS, taking(spec("B T V", LogprobsType)), head(torch.zeros(3, 5, WIDTH)))


def test_a_hook_that_is_always_called_runs_after_a_rejection():
    model, calls = Miswired(), []
    model.head.register_forward_hook(lambda *_: calls.append("head"), always_call=True)
    rejection(model, *batch())
    assert calls == ["head"]


def test_a_backward_hook_replaces_the_result_with_an_untagged_view():
    model = Tagger()
    assert tag_of(model.head(torch.zeros(3, 5, WIDTH))).elements_type is LogitsType()
    model.head.register_full_backward_hook(lambda *_: None)
    assert tag_of(model.head(torch.zeros(3, 5, WIDTH))) is None


@pytest.mark.parametrize(
    "attach",
    [
        lambda head: head.register_forward_hook(lambda _, args, result: result * 2),
        lambda head: head.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 2,)),
        lambda head: prune.l1_unstructured(head.project, "weight", 0.5),
        lambda head: parametrizations.weight_norm(head.project),
    ],
    ids=["forward", "backward", "pruning", "parametrization"],
)
def test_training_with_a_hook_gives_the_unchecked_losses(attach):
    def losses(model):
        attach(model.head)
        return train(model, map(batch, range(3)))

    assert losses(Tagger()) == losses(Unchecked())
