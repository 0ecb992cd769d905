"""`watch` with DDP and FSDP2, on two gloo ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
from loops import Net, loss_of, mlp, rules_of, sgd, watched
from ranks import on_two_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh, **options)
    return model


WRAPPERS = {
    "ddp": functools.partial(DistributedDataParallel, find_unused_parameters=True),
    "ddp_with_bucket_views": functools.partial(
        DistributedDataParallel, find_unused_parameters=True, gradient_as_bucket_view=True
    ),
    "fsdp2": sharded,
    "fsdp2_in_bfloat16": functools.partial(sharded, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def fit(wrap, bug=None, make_optimizer=lambda parameters: sgd(*parameters)):
    """The gain has one value, so one rank's shard of it is empty."""

    def forward(self, x):
        y = (self.body(x) * self.gain).float()
        return y + (y - y.detach()).square().sum().sqrt() if bug == "not finite" else y

    torch.manual_seed(0)
    spare = nn.LayerNorm(4) if bug == "no gradient" else None
    model = wrap(Net(forward, body=mlp(), gain=nn.Parameter(torch.ones(1)), spare=spare))
    optimizer = make_optimizer([*model.parameters()][3 * (bug == "not optimised") :])
    torch.manual_seed(dist.get_rank())
    losses = []
    for _ in range(1 if bug == "not finite" else 9):
        if bug != "stale gradient":
            model.zero_grad()
        for _ in range(2):
            (loss := loss_of(model)).backward()
        optimizer.step()
        losses.append(loss.item())
    model.double()
    return losses


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def compare(*arguments):
    start, losses = collectives(), []
    report = watched(lambda: losses.extend(fit(*arguments)))
    middle = collectives()
    assert losses == fit(*arguments)
    assert collectives() - middle == middle - start > 0
    return rules_of(report), report.watched_steps


@each_wrapper
def test_a_sound_run_is_quiet_and_unchanged_and_adds_no_collective(wrap):
    assert on_two_ranks(compare, wrap) == [([], [1, 2, 3, 8])] * 2


def zero_redundancy(parameters):
    return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.05)


def test_a_sharded_optimizer_is_quiet():
    assert on_two_ranks(compare, DistributedDataParallel, None, zero_redundancy) == [([], [1, 2, 3, 8])] * 2


def found(wrap, bug):
    return rules_of(watched(lambda: fit(wrap, bug)))


@each_wrapper
@pytest.mark.parametrize("bug", ["not optimised", "no gradient", "stale gradient", "not finite"])
def test_each_rank_finds_the_bug(wrap, bug):
    assert on_two_ranks(found, wrap, bug) == [[bug], [bug]]
