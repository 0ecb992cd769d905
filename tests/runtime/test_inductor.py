"""`torch.compile` with its default backend, which generates C++ and reuses buffers."""

import pytest
import torch
from probes import FAIL, PASS, assert_verdict, rejection, tag_of, taking
from tagger import Miswired, Tagger, Unchecked, batch, train

from neuraltypes import LogitsType, LogprobsType, spec

pytestmark = pytest.mark.usefixtures("compiler")


def inductor(model):
    return torch.compile(model, fullgraph=True, dynamic=True)


def test_training_gives_the_unchecked_losses_at_any_size_with_one_compilation():
    batches = [batch(seed, size=3 + 4 * seed, steps=5 + 4 * seed) for seed in range(3)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert train(inductor(Tagger()), batches) == train(inductor(Unchecked()), batches)


def test_a_result_is_tagged_until_it_is_changed():
    logits = inductor(Tagger())(*batch())
    assert tag_of(logits) is spec("B T V", LogitsType)
    assert_verdict(FAIL, taking(spec("B T V", LogprobsType)), logits)
    with torch.no_grad():
        logits -= logits.logsumexp(-1, keepdim=True)
    assert_verdict(PASS, taking(spec("B T V", LogprobsType)), logits)


def test_a_wrong_size_is_rejected_after_a_good_call():
    model, (x, lengths) = inductor(Tagger()), batch()
    model(x, lengths)
    assert rejection(model, x, lengths[:1]).port == "lengths"  # torch would broadcast it.


def test_a_miswired_model_is_rejected():
    assert rejection(inductor(Miswired()), *batch()).port == "encoded"
