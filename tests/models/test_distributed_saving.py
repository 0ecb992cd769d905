import importlib
import sys
import time
from contextlib import suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models.networks import Net, assert_same_weights, everything
from ranks import on_two_ranks

from neuraltypes import Model, SaveRestoreConnector
from neuraltypes.models.errors import ArchiveError


def same_on_each_rank():
    torch.manual_seed(0)
    return Net({"width": 80, "part": {"_target_": "models.networks.Layer", "width": 5}})


def late(rank):
    time.sleep(0.3 * (dist.get_rank() == rank))


@pytest.mark.parametrize("slow_rank", [0, 1])
def test_rank_0_writes_and_every_rank_can_then_read(slow_rank, path):
    def run():
        model, seen = same_on_each_rank(), []
        for step in range(2):
            model.cfg["step"] = step, dist.get_rank()
            late(slow_rank)
            model.save_to(path)
            seen.append(list(Net.restore_from(path).cfg["step"]))
            dist.barrier()
        return seen

    assert on_two_ranks(run) == [[[0, 0], [1, 0]]] * 2


CHANGES = {
    "weights": lambda model: model.linear.weight.data.add_(1),
    "one weight": lambda model: model.linear.weight.data[3, 5].add_(1),
    "buffer": lambda model: model.steps.add_(1),
    "config": lambda model: model.cfg.update(name="new"),
}


class Counting(Net):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.register_buffer("steps", torch.zeros(()))


@pytest.mark.parametrize("has_barrier", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_rank_0_may_save_alone_and_a_later_joint_save_is_still_waited_for(change, has_barrier, path):
    def run():
        torch.manual_seed(0)
        model = Counting({"width": 80})
        if dist.get_rank() == 0:
            model.save_to(path)
        if has_barrier:
            dist.barrier()
        CHANGES[change](model)
        late(0)
        model.save_to(path)
        again = Counting.restore_from(path)
        assert_same_weights(again, model)
        return again.cfg == model.cfg

    assert on_two_ranks(run) == [True, True]


def test_an_outdated_save_is_never_taken_for_the_joint_one_however_late_rank_0_is(path):
    def run():
        model = same_on_each_rank()
        if dist.get_rank() == 0:
            model.save_to(path)
        dist.barrier()
        model.linear.weight.data.add_(1)
        late(0)
        with mock.patch("neuraltypes.models.ranks._GRACE_SECONDS", 0):
            model.save_to(path)
        assert_same_weights(Net.restore_from(path), model)
        return True

    assert on_two_ranks(run) == [True, True]


def test_the_other_ranks_may_save_after_waiting_for_rank_0(path):
    def run():
        model = same_on_each_rank()
        if dist.get_rank() == 1:
            dist.barrier()
        model.save_to(path)
        if dist.get_rank() == 0:
            dist.barrier()
        return path.exists()

    assert on_two_ranks(run) == [True, True]


def test_a_rank_that_is_several_saves_behind_waits_for_none_that_is_over(path):
    def run():
        model, start = same_on_each_rank(), time.monotonic()
        late(1)
        for _ in range(3):
            model.linear.weight.data.add_(1)
            model.save_to(path)
        dist.barrier()
        return time.monotonic() - start < 9

    assert on_two_ranks(run) == [True, True]


def restart():
    """What torchrun does to a rank: the process forgets everything, and the store nothing."""
    dist.barrier()
    importlib.reload(sys.modules["neuraltypes.models"])
    importlib.reload(sys.modules["neuraltypes.models.ranks"])
    dist.barrier()


@pytest.mark.parametrize("ranks_that_saved", [[0], [0, 1], [1]])
def test_saves_from_before_a_restart_neither_hang_nor_release_the_other_ranks(ranks_that_saved, path):
    def run():
        model = same_on_each_rank()
        if dist.get_rank() in ranks_that_saved:
            # A rank whose partner has died is killed while it waits.
            killing = KeyboardInterrupt if ranks_that_saved == [1] else time.sleep
            with suppress(KeyboardInterrupt), mock.patch("time.sleep", side_effect=killing):
                model.save_to(path)
        restart()
        if dist.get_rank() == 0:
            path.unlink(missing_ok=True)
        dist.barrier()
        late(0)
        model.save_to(path)
        return path.exists()

    assert on_two_ranks(run) == [True, True]


def test_a_failure_on_rank_0_is_raised_on_every_rank(tmp_path):
    def run():
        with pytest.raises((FileExistsError, ArchiveError), match="over a directory") as caught:
            SaveRestoreConnector().save_to(same_on_each_rank(), tmp_path)
        dist.barrier()
        return caught.type

    assert on_two_ranks(run) == [FileExistsError, ArchiveError]


def test_a_sharded_model_saves_its_full_weights_and_its_own_class(any_path):
    path = any_path

    def run():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model, mesh = same_on_each_rank(), init_device_mesh("cpu", (2,))
        model.part.eval().linear.bias.requires_grad_(False)
        expected = everything(model)
        fully_shard(model.part, mesh=mesh)
        fully_shard(model, mesh=mesh)
        model.save_to(path)
        again = Model.restore_from(path)
        assert everything(again) == expected
        for parameter in model.parameters():
            parameter.data.zero_()
        model.load_weights(path)
        assert torch.equal(model.linear.weight.full_tensor(), again.linear.weight)
        return type(again), model.linear.weight.to_local().shape

    assert on_two_ranks(run) == [(Net, (40, 80))] * 2
