"""On a GPU the rules give the same findings, and do not wait for the device at each operation."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from neuraltypes.graph.flow.engine import Engine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def followed(program):
    """Return the findings, and how often the host waited for the device before the engine was stopped."""
    found = []
    engine = Engine(found.append)
    with torch.device("cuda"), warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        engine.start()
        try:
            program()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            engine.stop()
    return found, sum("called a synchronizing" in str(each.message) for each in caught)


def attention(mask, depth=1):
    x = nn.Linear(3, 8)(torch.rand(4, 6, 3))
    for _ in range(depth):
        x = F.layer_norm(x + mask(x @ x.mT, torch.ones(6, 6).tril()).softmax(-1) @ x, (8,))
    return x


def masked(scores, mask):
    return scores.masked_fill(mask == 0, -torch.inf)


@pytest.mark.parametrize(
    ("program", "rule"),
    [
        (lambda: attention(torch.add), "attention mask"),
        (lambda: F.nll_loss(attention(masked)[:, 0], torch.arange(4)), "loss input"),
        (lambda: attention(masked).log().sum().backward(), "not finite"),
    ],
)
def test_a_bug_in_the_values_is_found(program, rule):
    assert [finding.rule for finding in followed(program)[0]] == [rule]


def test_a_deep_model_waits_no_more_often_than_a_shallow_one():
    def step(depth):
        return followed(lambda: F.cross_entropy(attention(masked, depth)[:, 0], torch.arange(4)).backward())

    step(1)  # Libraries wait as they start.
    (_, shallow), (found, deep) = step(1), step(12)
    assert (found, deep) == ([], shallow)


def test_an_index_out_of_range_is_named_before_the_kernel_asserts():
    def refuse(finding):
        raise SystemExit(finding.problem)

    engine = Engine(refuse)
    engine.start()
    try:
        with pytest.raises(SystemExit, match="holds 7, but there are only 5 rows"):
            F.embedding(torch.tensor([1, 7], device="cuda"), torch.rand(5, 3, device="cuda"))
    finally:
        engine.stop()
    torch.cuda.synchronize()
