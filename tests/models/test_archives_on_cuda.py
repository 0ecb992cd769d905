"""Saving from a GPU, restoring to one, and gathering shards over NCCL."""

import pytest
import torch
import torch.distributed as dist
from models.networks import Net, assert_same_weights, everything
from torch import nn

from neuraltypes import NeuralModule

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Recurrent(NeuralModule):
    def __init__(self, device="cpu"):
        super().__init__()
        self.rnn, self.first, self.last = nn.LSTM(70, 70), nn.Linear(70, 70), nn.Linear(70, 70)
        self.last.weight = self.first.weight
        self.register_buffer("noise", torch.rand(70), persistent=False)
        self.to(device)

    def forward(self, x):
        return self.last(self.rnn(self.first(x))[0]) + self.noise


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("built_on", ["cpu", "cuda"])
def test_a_model_on_a_gpu_comes_back(built_on, any_path):
    model, x = Recurrent(built_on).cuda().half().eval(), torch.rand(3, 2, 70, device="cuda").half()
    model.save_to(any_path)
    again = Recurrent.restore_from(any_path, map_location="cuda")
    assert everything(again) == everything(model)
    assert torch.equal(again(x), model(x))


def test_a_model_from_a_gpu_is_restored_where_its_constructor_puts_it(any_path):
    model = Recurrent().cuda()
    model.save_to(any_path)
    again = Recurrent.restore_from(any_path)
    assert not any(parameter.is_cuda for parameter in again.parameters())
    assert_same_weights(again, model.cpu())


@pytest.mark.filterwarnings("error:RNN module weights")
def test_a_recurrent_layer_from_the_cpu_is_laid_out_for_cudnn(any_path):
    Recurrent().save_to(any_path)
    again = Recurrent.restore_from(any_path, arguments={"device": "cuda"})
    assert again(torch.rand(3, 2, 70, device="cuda")).is_cuda


def test_weights_are_loaded_into_a_model_on_a_gpu(any_path):
    model, other = Recurrent(), Recurrent("cuda")
    model.save_to(any_path)
    other.load_weights(any_path)
    assert_same_weights(other, model.cuda())


@pytest.fixture
def nccl(tmp_path):
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("nccl")
@pytest.mark.parametrize("shards_on", ["cpu", "cuda"])
def test_shards_are_gathered_over_nccl_even_if_they_are_offloaded(shards_on, any_path):
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    model = Net({"width": 80})
    expected = everything(model)
    fully_shard(model, offload_policy=CPUOffloadPolicy() if shards_on == "cpu" else OffloadPolicy())
    model(torch.ones(2, 80, device="cuda")).sum().backward()
    model.save_to(any_path)
    assert model.linear.weight.to_local().device.type == shards_on
    assert everything(Net.restore_from(any_path)) == expected
    model.linear.weight.detach().zero_()
    model.load_weights(any_path)
    model.save_to(any_path)
    assert everything(Net.restore_from(any_path)) == expected
