"""A DTensor is checked on its global sizes, on two gloo ranks."""

from typing import Annotated

import pytest
import torch
import torch.distributed as dist
from probes import annotated, rejection, returning, taking
from ranks import on_two_ranks
from tagger import Miswired, Tagger, Unchecked, batch, train
from torch import Tensor
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from neuraltypes import LogprobsType, ProbsType, spec


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def sharded(*shape, placement=None):
    return distribute_tensor(torch.ones(shape), mesh(), [placement or Shard(0)])


def check_sizes(placement):
    x = sharded(5, 3, placement=placement)  # The ranks get unequal shards.
    pair = annotated(Annotated[Tensor, spec("B 3", dtype=torch.float32)], Annotated[Tensor, spec("B")])
    with CommDebugMode() as traffic:
        pair(x, torch.ones(5))
        error = rejection(pair, x, torch.ones(3))
    return error.sizes["B"], traffic.get_total_counts()


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate(), Partial()], ids=str)
def test_sizes_are_global_and_reading_them_sends_nothing(placement):
    assert on_two_ranks(check_sizes, placement) == [(5, 0), (5, 0)]


def tag_and_change():
    probs = returning(sharded(4, 2), {"y": spec("B V", ProbsType)})()
    takes_logs = taking(spec("B V", LogprobsType))
    error = rejection(takes_logs, probs)
    takes_logs(probs.log_())
    return error.got


def test_a_tag_counts_until_the_tensor_is_changed_in_place():
    assert on_two_ranks(tag_and_change) == ["(B, V) ProbsType, float32[4, 2]"] * 2


def check_a_pending_result():
    pending = all_reduce(torch.ones(2, 3), "sum", dist.group.WORLD)
    returning(pending, {"y": spec("2 3", ProbsType, dtype="float")})()
    taking(spec("2 3", ProbsType))(pending)
    return pending.completed, pending.sum().item()


def test_checking_does_not_wait_for_an_asynchronous_collective():
    assert on_two_ranks(check_a_pending_result) == [(False, 12)] * 2


def tensor_parallel(model, local_output):
    plan = {
        "encoder.up": ColwiseParallel(use_local_output=local_output),
        "encoder.down": RowwiseParallel(),
        "head.project": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh(), plan)


def losses(cls, local_output):
    return train(tensor_parallel(cls(), local_output), map(batch, range(4)))


@pytest.mark.parametrize("local_output", [True, False])
def test_tensor_parallel_losses_equal_those_of_the_unchecked_run(local_output):
    assert on_two_ranks(losses, Tagger, local_output) == on_two_ranks(losses, Unchecked, local_output)


def miswired_port():
    return rejection(tensor_parallel(Miswired(), True), *batch()).port


def test_a_miswired_tensor_parallel_model_is_rejected():
    assert on_two_ranks(miswired_port) == ["encoded", "encoded"]


def run_with_split_classes(local_output):
    model = parallelize_module(
        Tagger(), mesh(), {"head.project": ColwiseParallel(use_local_output=local_output)}
    )
    return tuple(model(*batch()).shape)


def test_a_declared_global_size_holds_for_a_dtensor_and_not_for_its_local_shard():
    assert on_two_ranks(run_with_split_classes, False) == [(3, 5, 4)] * 2
    assert rejection(on_two_ranks, run_with_split_classes, True).side == "output"
