"""A collective changes a tensor in place without moving its version. The old tag must not reject it."""

import pytest
import torch
import torch.distributed as dist
from probes import FAIL, PASS, assert_verdict, tag_of, taking
from ranks import on_two_ranks

from neuraltypes import ElementType, LogitsType, spec, typecheck


class PartialSums(ElementType): ...


PARTIAL, LOGITS = spec("n", PartialSums), spec("n", LogitsType)


@typecheck(output_types={"y": PARTIAL})
def shard():
    return torch.ones(2)


def exchange(x):
    other = 1 - dist.get_rank()
    sending = dist.isend(torch.ones(2), other)
    dist.recv(x, other)
    sending.wait()


def gather(x):
    for root in range(2):
        dist.gather(torch.ones(2), [x, torch.ones(2)] if root == dist.get_rank() else None, root)


WRITES = {
    "all_reduce": dist.all_reduce,
    "by keyword, asynchronously": lambda x: dist.all_reduce(tensor=x, async_op=True).wait(),
    "a view": lambda x: dist.all_reduce(x[:1]),
    "data": lambda x: dist.all_reduce(x.data),
    "broadcast": lambda x: dist.broadcast(x, 0),
    "all_gather": lambda x: dist.all_gather([torch.ones(2), x], torch.ones(2)),
    "all_to_all_single": lambda x: dist.all_to_all_single(x, torch.ones(2)),
    "gather": gather,
    "recv": exchange,
}


def write_and_pass_on(name):
    x = shard()
    assert_verdict(FAIL, taking(LOGITS), x)
    WRITES[name](x)
    assert_verdict(PASS, taking(LOGITS), x)


@pytest.mark.parametrize("name", WRITES)
def test_a_tag_rejects_a_tensor_only_until_a_collective_writes_to_it(name):
    on_two_ranks(write_and_pass_on, name)


def read_and_tag_again():
    x = shard()
    dist.all_gather([torch.ones(2), torch.ones(2)], x)
    assert_verdict(FAIL, taking(LOGITS), x)

    for declared, other in ((LOGITS, PARTIAL), (PARTIAL, LOGITS)):

        @typecheck(output_types={"y": declared})
        def reduced():
            dist.all_reduce(y := shard())
            assert tag_of(y) is None
            return y

        assert_verdict(FAIL, taking(other), reduced())


def test_a_tag_counts_if_a_collective_only_reads_the_tensor_or_came_before_it():
    on_two_ranks(read_and_tag_again)
