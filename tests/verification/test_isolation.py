import copy
import itertools
import random
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, NamedTuple

import numpy as np
import pytest
import torch
from graph.typed_models import declaring, regression
from ranks import on_two_ranks
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from verification.zoo import LENGTHS, SEQUENCE, D, Step, T, lengths, sequences

from neuraltypes import BatchGradientVerification, example_inputs, is_typecheck_enabled, spec, trace, verify
from neuraltypes.running.arguments import arguments_for
from neuraltypes.running.isolation import isolated


class Restless(nn.Module):
    """Changes all that it can at each call, mixes its batch, and raises at the call `fails_at`."""

    def __init__(self, fails_at=None, error=RuntimeError):
        super().__init__()
        self.norm, self.frozen = nn.BatchNorm1d(T), nn.BatchNorm1d(T).eval()
        self.linear, self.unused = nn.Linear(D, D), nn.Linear(D, D)
        self.gate = nn.Parameter(torch.zeros(()))
        self.register_buffer("average", torch.zeros(D))
        self.register_buffer("replaced", torch.zeros(D))
        self.log, self.steps, self.generator = {"sizes": []}, 0, torch.Generator()
        self.calls, self.fails_at, self.error = itertools.count(), fails_at, error

    def forward(self, x, n):
        noise = torch.rand(()) + random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        x = self.linear(self.frozen(self.norm(x.mul_(2) + noise)))
        self.average.data += x.detach().mean((0, 1))
        self.replaced = self.replaced + 1
        self.unused.bias.data.add_(1)
        self.unused.requires_grad_(False)
        self.unused.register_forward_hook(print)
        self.log["sizes"].append(len(x))
        self.steps, self.cached = self.steps + 1, x
        if next(self.calls) == self.fails_at:
            raise self.error
        return x + self.gate * x.flip(0, 1)


def fingerprint(model, inputs):
    """All that can be seen of a model, its inputs and the process."""
    tensors = model.state_dict(keep_vars=True) | dict(enumerate(inputs))
    return {
        "tensors": {
            name: (
                id(t),
                t.data_ptr(),
                t.tolist(),
                t.requires_grad,
                id(t.grad),
                t.grad is None or t.grad.tolist(),
            )
            for name, t in tensors.items()
        },
        "modules": [
            (m.training, list(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in model.modules()
        ],
        "attributes": (copy.deepcopy(model.log), model.steps, model.generator.get_state().tolist()),
        "random": (
            torch.get_rng_state().tolist(),
            random.getstate(),
            repr(np.random.get_state()[2:]),
            np.random.get_state()[1].tolist(),
        ),
        "switches": (torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), is_typecheck_enabled()),
    }


def by_hand(model, inputs):
    with isolated(model, seed=1):
        model.eval()
        model.norm.train()
        model(*arguments_for(model, inputs).args).sum().backward()


RUNS = {
    "isolated": by_hand,
    "verify": lambda model, inputs: verify(
        model, inputs, causal=True, input_types={"x": SEQUENCE, "n": LENGTHS}
    ),
    "Bolts": lambda model, inputs: BatchGradientVerification(model).check(inputs),
}


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("fails_at", [None, 0, 1, 2, 3, 5, 8, 13, 21, 34])
@pytest.mark.parametrize("run", RUNS)
def test_the_model_its_inputs_and_the_process_are_left_as_they_were(run, fails_at, error):
    model, inputs = Restless(fails_at, error), (sequences().requires_grad_(), lengths())
    model.linear.weight.grad = torch.ones(D, D)
    before = fingerprint(model, inputs)
    with suppress(error):
        RUNS[run](model, inputs)
    assert next(model.calls) > 0
    assert fingerprint(model, inputs) == before


def test_a_restless_model_is_still_judged():
    report = RUNS["verify"](Restless(), (sequences(), lengths()))
    failed = [name for name, result in report.results.items() if result.status == "failed"]
    assert failed == ["batch_independence", "padding_invariance", "determinism", "causality"]


def test_a_pending_backward_pass_still_works():
    model = nn.Sequential(nn.Linear(D, D), nn.BatchNorm1d(T), nn.Linear(D, D))
    twin = copy.deepcopy(model)
    loss = model(sequences()).square().sum()
    verify(model, sequences())
    loss.backward()
    twin(sequences()).square().sum().backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


def test_a_lazy_module_is_lazy_again():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    assert verify(model, torch.randn(3, 5)).ok
    assert model[0].has_uninitialized_params()
    assert model(torch.randn(3, 7)).shape == (3, 4)


def test_a_scripted_module_gets_its_mode_and_buffers_back():
    model = torch.jit.script(nn.BatchNorm1d(3))
    with isolated(model):
        model(torch.randn(4, 3))
        model.eval()
    assert model.training
    assert model.running_mean.tolist() == [0, 0, 0]


def distributed_gradients(disturbed):
    torch.manual_seed(0)
    sharded, replicated = (nn.Sequential(nn.Linear(D, D), nn.Linear(D, D)) for _ in range(2))
    fully_shard(sharded[0])
    fully_shard(sharded)
    wrapped = nn.parallel.DistributedDataParallel(replicated)
    if disturbed:
        with isolated(sharded):
            sharded(sequences())
        with pytest.raises(ValueError, match="before you shard it"):
            verify(sharded, sequences())
        if torch.distributed.get_rank() == 0:
            assert verify(wrapped, sequences()).ok
    (sharded(sequences()) + wrapped(sequences())).sum().backward()
    return sharded[0].weight.grad.full_tensor().tolist(), replicated[0].weight.grad.tolist()


def test_distributed_models_train_on_as_if_nothing_had_happened():
    assert on_two_ranks(distributed_gradients, True) == on_two_ranks(distributed_gradients, False)


def test_a_seed_fixes_every_generator():
    def draws(seed):
        with isolated(nn.Identity(), seed):
            return torch.rand(()).item(), random.random(), np.random.rand()

    assert draws(1) == draws(1)
    assert not set(draws(1)) & set(draws(2))


class Pair(NamedTuple):
    x: Tensor


@dataclass(frozen=True)
class Frozen:
    x: Tensor


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda args, kwargs: args[0]),
        (lambda x: ("text", x), lambda args, kwargs: args[1]),
        (lambda x: {"x": x}, lambda args, kwargs: kwargs["x"]),
        (lambda x: [x], lambda args, kwargs: args[0][0]),
        (Pair, lambda args, kwargs: args[0].x),
        (Frozen, lambda args, kwargs: args[0].x),
        (lambda x: SimpleNamespace(x=x), lambda args, kwargs: args[0].x),
    ],
)
def test_inputs_are_copied_to_the_device_of_the_model_with_their_tags(wrap, unwrap):
    x = sequences().requires_grad_()
    x.neural_type = SEQUENCE
    moved = unwrap(*arguments_for(nn.Linear(1, 1, device="meta"), wrap(x)))
    assert (moved.device.type, moved.neural_type, moved.requires_grad) == ("meta", SEQUENCE, False)
    assert unwrap(*arguments_for(nn.Identity(), wrap(x))).data_ptr() != x.data_ptr()


def test_inputs_that_contain_themselves_are_refused():
    inputs = [sequences()]
    inputs.append(inputs)
    with pytest.raises(ValueError, match="holds itself"):
        verify(nn.Identity(), inputs)


class Ballasted(nn.Module):
    """Has too many weights to copy, which take no memory as long as nothing touches them."""

    def __init__(self, write=lambda weight: None):
        super().__init__()
        self.ballast = nn.Parameter(torch.empty(1).expand(2**40), requires_grad=False)
        self.linear, self.write = nn.Linear(D, D), write

    def forward(self, x: Annotated[Tensor, spec("B T D")]):
        with torch.no_grad():
            self.write(self.linear.weight)
        return self.linear(x)


WRITES = {
    "none": lambda weight: None,
    "in place": lambda weight: weight.mul_(2),
    "through data": lambda weight: weight.data[1].fill_(3),
    "as out": lambda weight: torch.neg(weight, out=weight.detach()),
    "in a list": lambda weight: torch._foreach_add_([weight], 1),
    "max_norm": lambda weight: nn.functional.embedding(torch.arange(D), weight, max_norm=0.01),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("run", [example_inputs, trace, verify])
def test_a_large_model_is_left_as_it_was_without_a_copy_of_its_weights(run, write):
    model = Ballasted(WRITES[write])
    before = model.linear.weight.clone()
    run(model)
    assert torch.equal(model.linear.weight, before)


def test_a_traced_training_step_leaves_the_optimizer_as_it_was():
    (model, *batch), (twin, *_) = regression(), regression()
    for each in model, twin:
        each.train_step(*batch)
    trace(model.train_step, tuple(batch))
    assert [model.train_step(*batch) for _ in range(3)] == [twin.train_step(*batch) for _ in range(3)]


def test_meta_inputs_trace_a_real_model_without_computing():
    model = Ballasted()
    inputs = example_inputs(model, {"B": 2**20, "T": 2**20}, device="meta")
    assert trace(model, inputs).connections[-1].tensor == f"({2**20}, {2**20}, {D})"
    assert not model.linear.weight.is_meta
    with pytest.raises(ValueError, match="no values for a model on cpu"):
        verify(model, inputs)


def test_an_operator_that_compiles_itself_runs_eagerly():
    from torch.nn.attention.flex_attention import flex_attention

    model = declaring(Annotated[Tensor, spec("B heads T 16")], lambda x: flex_attention(x, x, x))
    assert verify(model, checks=["types", "causality"]).results["causality"].status == "failed"


def test_a_cache_among_the_inputs_is_copied_for_each_pass():
    def decode(m, x, cache):
        cache.layers[0].keys = torch.cat([cache.layers[0].keys, x], 1)
        return cache.layers[0].keys.mean(1)

    cache = SimpleNamespace(layers=[SimpleNamespace(keys=sequences())])
    cache.layers[0].owner = cache
    assert verify(Step(decode), (sequences(), cache)).results["batch_independence"].status == "passed"
    assert torch.equal(cache.layers[0].keys, sequences())
