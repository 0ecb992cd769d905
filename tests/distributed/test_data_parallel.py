"""DDP and FSDP2, on two gloo ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
from probes import rejection, tag_of
from ranks import on_two_ranks
from tagger import Miswired, Tagger, Unchecked, batch, train
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from neuraltypes import NeuralTypeError


def ddp(model, **options):
    if options:  # Both options are for models that leave a parameter unused.
        model.unused = torch.nn.Linear(1, 1)
    return DistributedDataParallel(model, **options)


def compiled_ddp(model):
    torch.compiler.reset()
    return torch.compile(DistributedDataParallel(model), backend="aot_eager")


def fsdp(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh, **options)
    return model


def checkpointed_fsdp(model):
    model.encoder = checkpoint_wrapper(model.encoder)
    return fsdp(model)


WRAPPERS = {
    "ddp": ddp,
    "find_unused_parameters": functools.partial(ddp, find_unused_parameters=True),
    "static_graph": functools.partial(ddp, static_graph=True),
    "compiled_ddp": compiled_ddp,
    "fsdp2": fsdp,
    "fsdp2_in_bfloat16": functools.partial(fsdp, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
    "fsdp2_with_checkpointing": checkpointed_fsdp,
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def losses(wrap, cls):
    """Each rank has its own data, and its own number of time steps."""
    rank = dist.get_rank()
    return train(wrap(cls()), [batch(seed=2 * step + rank, steps=5 + rank) for step in range(4)])


@each_wrapper
def test_losses_equal_those_of_the_unchecked_run(wrap):
    first, second = found = on_two_ranks(losses, wrap, Tagger)
    assert found == on_two_ranks(losses, wrap, Unchecked)
    assert first != second
    assert first[-1] < first[0]


def port_with_a_wrong_dtype(wrap):
    x, lengths = batch()
    return rejection(wrap(Tagger()), x, lengths.float()).port


@each_wrapper
def test_a_wrong_input_is_rejected_on_each_rank(wrap):
    assert on_two_ranks(port_with_a_wrong_dtype, wrap) == ["lengths", "lengths"]


def miswired_port(wrap, grad):
    with torch.set_grad_enabled(grad):
        try:
            wrap(Miswired())(*batch())
        except NeuralTypeError as error:
            return error.port
    return None


@each_wrapper
def test_a_miswired_model_is_rejected_in_validation(wrap):
    assert on_two_ranks(miswired_port, wrap, False) == ["encoded", "encoded"]


@pytest.mark.parametrize("name", WRAPPERS)
def test_it_is_rejected_in_training_too_except_where_fsdp2_replaces_the_inputs(name):
    port = None if name.startswith("fsdp2") else "encoded"
    assert on_two_ranks(miswired_port, WRAPPERS[name], True) == [port, port]


def result_is_tagged(wrap):
    return tag_of(wrap(Tagger())(*batch())) is not None


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_result_keeps_its_tag_except_where_ddp_replaces_it(name):
    kept = name not in ("find_unused_parameters", "static_graph")
    assert on_two_ranks(result_is_tagged, WRAPPERS[name]) == [kept, kept]


def fail_on_the_second_rank():
    x, lengths = batch()
    train(ddp(Tagger()), [(x, lengths[: 3 - dist.get_rank()])])


def test_an_error_on_one_rank_ends_the_run():
    with pytest.raises(NeuralTypeError, match="lengths"):
        on_two_ranks(fail_on_the_second_rank)
