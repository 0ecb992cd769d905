"""`watch` changes nothing, keeps nothing, and leaves nothing behind."""

import contextlib
import functools
import gc
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from loops import Net, is_watching, loss_of, mlp, rules_of, sgd, train, watched
from torch import nn
from torch.overrides import BaseTorchFunctionMode, _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import neuraltypes


def noisy():
    return mlp(nn.BatchNorm1d(4), nn.Dropout(), nn.GELU())


def through(wrap):
    """A program whose model is called as `wrap(model, x)`."""
    return lambda: train(model := noisy(), sgd(model), 9, lambda _: loss_of(functools.partial(wrap, model)))


def under(context):
    def wrap(model, x):
        with context():
            return model(x).float()

    return through(wrap)


def with_optimizer(kind, **options):
    return lambda: train(model := noisy(), kind(model.parameters(), **options), 9)


def with_closure():
    optimizer = torch.optim.LBFGS((model := noisy()).parameters(), lr=0.1, max_iter=3)
    closure = lambda: optimizer.zero_grad() or (loss := loss_of(model)).backward() or loss  # noqa: E731
    return [optimizer.step(closure).item() for _ in range(4)]


def with_scaler():
    optimizer, scaler = sgd(model := noisy()), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    losses = []
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            losses.append(loss_of(model))
        scaler.scale(losses[-1]).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return [loss.item() for loss in losses]


def with_gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return model(x) + slope


def with_fused_teacher():
    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    padding = torch.tensor([[False] * 4, [False, False, True, True]])

    def loss(model):
        x = torch.randn(2, 4, 4)
        with torch.no_grad():
            target = teacher(x, src_key_padding_mask=padding)
        return F.mse_loss(model(x), target)

    return train(mlp(), loss=loss)


def with_flop_counter():
    with FlopCounterMode(display=False) as counter:
        return train(noisy()), counter.get_total_flops()


def with_complex_weights():
    model = nn.Linear(4, 4, dtype=torch.complex64)
    return train(model, loss=lambda model: model(torch.randn(8, 4, dtype=torch.complex64)).abs().mean())


def with_lazy_and_parametrized_layers():
    model = nn.Sequential(nn.LazyLinear(4), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))
    loss_of(model)
    return train(model)


def with_functional_transforms():
    def loss(model):
        one = lambda weights, x: torch.func.functional_call(model, weights, x).square().sum()  # noqa: E731
        slopes = torch.vmap(torch.func.grad(one), (None, 0))(
            dict(model.named_parameters()), torch.randn(3, 4)
        )
        return loss_of(model) + slopes["0.bias"].square().mean()

    return train(mlp(), loss=loss)


SAVING_PRODUCTS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
PROGRAMS = {
    "plain": through(lambda model, x: model(x)),
    "autocast": under(lambda: torch.autocast("cpu")),
    "default device": under(lambda: torch.device("cpu")),
    "a mode of the user's": under(BaseTorchFunctionMode),
    "anomaly detection": under(lambda: torch.autograd.set_detect_anomaly(True)),
    "checkpoint": through(functools.partial(checkpoint, use_reentrant=False)),
    "reentrant checkpoint": through(
        lambda model, x: checkpoint(model, x.requires_grad_(), use_reentrant=True)
    ),
    "selective checkpoint": through(
        functools.partial(checkpoint, use_reentrant=False, context_fn=SAVING_PRODUCTS)
    ),
    "gradient penalty": through(with_gradient_penalty),
    "fused": with_optimizer(torch.optim.AdamW, fused=True),
    "foreach": with_optimizer(torch.optim.SGD, foreach=True, momentum=0.9, nesterov=True),
    "adafactor": with_optimizer(torch.optim.Adafactor),
    "closure": with_closure,
    "scaler": with_scaler,
    "fused teacher": with_fused_teacher,
    "flop counter": with_flop_counter,
    "complex weights": with_complex_weights,
    "lazy and parametrized": with_lazy_and_parametrized_layers,
    "functional transforms": with_functional_transforms,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_losses_and_random_draws_are_bit_identical(program):
    results = []
    assert watched(lambda: results.append((program(), torch.rand(()).item()))).findings == []
    torch.manual_seed(0)
    assert results == [(program(), torch.rand(()).item())]


def traces():
    """Everything in the process that `watch` touches."""
    optimizer, module = sys.modules["torch.optim.optimizer"], torch.nn.modules.module
    return (
        _get_current_function_mode_stack(),
        [
            [*hooks]
            for hooks in (optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks)
        ],
        module._has_any_global_hook(),
        [sys.monitoring.get_tool(tool) for tool in range(6)],
        sys.modules["torch._dynamo.eval_frame"]._stance.stance,
    )


def failing_in(place):
    def fail(*_):
        raise KeyError

    model = mlp()
    optimizer = sgd(model)
    {
        "forward": model[1].register_forward_hook,
        "backward": model[0].weight.register_hook,
        "step": optimizer.register_step_pre_hook,
    }[place](fail)
    train(model, optimizer)


@pytest.mark.parametrize("steps", [0, 2, 5, 7])
@pytest.mark.parametrize("place", [None, "forward", "backward", "step"])
def test_nothing_is_left_after_the_block(place, steps):
    sgd(mlp())
    before = traces()
    with pytest.raises(KeyError) if place else contextlib.nullcontext(), neuraltypes.watch():
        train(mlp(), steps=steps)
        if place:
            failing_in(place)
    assert traces() == before


@pytest.mark.parametrize(
    "context", [lambda: torch.device("cpu"), BaseTorchFunctionMode], ids=["device", "mode"]
)
@pytest.mark.parametrize(("before", "inside"), [(0, 5), (2, 2), (5, 2), (5, 5), (7, 2)])
def test_a_users_mode_may_open_and_close_at_any_step(context, before, inside):
    optimizer = sgd(model := mlp())

    def program():
        train(model, optimizer, before)
        with context() as entered:
            train(model, optimizer, inside)
            modes = _get_current_function_mode_stack()
            assert len(modes) == 1 + is_watching()
            assert isinstance(entered, torch.device) or entered in modes
        assert len(_get_current_function_mode_stack()) == is_watching()
        train(model, optimizer, 10)

    assert watched(program).watched_steps == [1, 2, 3, 8, 16][: 4 + (before + inside > 5)]
    assert _get_current_function_mode_stack() == []


def test_a_users_stance_may_outlast_a_watched_step():
    optimizer = sgd(model := mlp())
    before = traces()
    with neuraltypes.watch(), torch.compiler.set_stance("eager_on_recompile"):
        train(model, optimizer)
        assert traces()[-1] == "eager_on_recompile"
    assert traces() == before


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.filterwarnings("ignore::neuraltypes.NeuralTypeWarning")
def test_no_tensor_is_kept_alive_even_until_the_next_collection(steps):
    references = []

    def forward(self, x):
        hidden = self.body(x)
        references.extend(map(weakref.ref, [x, hidden, self, *self.parameters()]))
        return hidden.exp() + self.hidden[0](x)

    def program():
        model = Net(forward, body=mlp(), spare=nn.Linear(4, 4), hidden=[nn.Linear(4, 4)])
        train(model, steps=steps)
        references.append(weakref.ref(model.body[0].weight.grad))
        loss_of(model).backward()

    sgd(mlp())  # The first optimizer imports Dynamo, which leaves cycles that hold the caller's frame.
    gc.collect()
    gc.disable()
    try:
        with neuraltypes.watch():
            program()
            assert [each() for each in references if each() is not None] == []
    finally:
        gc.enable()


def test_parameters_can_be_swapped_between_watched_steps():
    def program():
        train(model := mlp(), steps=2)
        torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.zeros(4, 4)))

    assert watched(program).ok


class Flags(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return is_watching()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_worker_is_not_watched():
    flags = []

    def program():
        flags.extend(DataLoader(Flags(), batch_size=None, num_workers=1, multiprocessing_context="fork"))
        flags.append(is_watching())

    watched(program)
    assert flags == [False, False, True]


def in_a_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def test_a_loop_on_another_thread_is_left_alone():
    stances = []
    report = watched(lambda: in_a_thread(lambda: (train(mlp(), steps=9), stances.append(traces()[-1]))))
    assert (rules_of(report), stances) == ([], ["default"])


def test_a_second_thread_cannot_watch_at_the_same_time():
    errors = []

    def second():
        with pytest.raises(RuntimeError, match="another thread") as error, neuraltypes.watch():
            pass
        errors.append(error)

    watched(lambda: in_a_thread(second))
    assert len(errors) == 1


def test_a_models_other_attributes_are_not_touched():
    model, trainer = mlp(), mlp()
    vars(model).update(trainer=weakref.proxy(trainer), helpers=[weakref.proxy(trainer)])
    del trainer
    assert watched(lambda: train(model)).ok


def test_a_tensor_whose_memory_is_freed_between_uses_is_not_read():
    def program():
        model, spare = mlp(), nn.Parameter(torch.ones(1000))
        spare.untyped_storage().resize_(0)
        spare.detach().view(10, 100)
        train(model, sgd(model, spare))

    assert rules_of(watched(program)) == ["no gradient"]
