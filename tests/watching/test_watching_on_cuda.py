"""`watch` on CUDA, where autograd runs the backward pass on a thread of its own."""

import functools

import pytest
import torch
from loops import Net, is_watching, loss_of, mlp, rules_of, sgd, train, watched
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_gpu = functools.partial(loss_of, device="cuda")


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaled_run_that_skips_steps_is_quiet_and_bit_identical(fused):
    def program():
        model, losses = mlp(nn.Dropout()).cuda(), []
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler(init_scale=2.0**22)
        for _ in range(16):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                losses.append(on_gpu(model))
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**22
        return [loss.item() for loss in losses]

    found = []
    assert watched(lambda: found.extend(program())).findings == []
    torch.manual_seed(0)
    assert found == program()


def test_a_nan_is_traced_on_autograds_thread():
    model = Net(lambda self, x: (y := self.body(x)) + (y - y.detach()).square().sum().sqrt(), body=mlp())
    (finding,) = watched(lambda: train(model.cuda(), steps=1, loss=on_gpu)).findings
    assert "backward pass of sqrt" in finding.problem
    assert finding.location.startswith(__file__)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_rules_see_through_a_checkpoint(reentrant):
    model = mlp().cuda()
    run = lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=reentrant)  # noqa: E731
    assert rules_of(watched(lambda: train(model, sgd(model[2]), loss=lambda _: on_gpu(run)))) == [
        "not optimised"
    ]


def test_an_optimizer_that_steps_on_autograds_thread_follows_the_schedule():
    seen = []
    model = Net(lambda self, x: seen.append(is_watching()) or self.body(x), body=mlp()).cuda()
    optimizer = sgd(weight := model.body[0].weight)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step() or model.zero_grad())
    assert watched(lambda: [on_gpu(model).backward() for _ in range(9)]).ok
    assert seen == [True] * 3 + [False] * 4 + [True, False]


def test_an_unwatched_step_never_waits_for_the_gpu():
    optimizer = sgd(model := mlp().cuda())

    def program():
        train(model, optimizer, 3, on_gpu)
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.zero_grad()
            on_gpu(model).backward()
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert watched(program).steps == 4


@pytest.mark.parametrize("warm_up", [2, 6])
def test_a_step_can_be_captured_in_a_cuda_graph(warm_up):
    optimizer, graph = sgd(model := mlp().cuda()), torch.cuda.CUDAGraph()

    def program():
        with torch.cuda.stream(torch.cuda.Stream()):
            train(model, optimizer, warm_up, on_gpu)
        torch.cuda.synchronize()
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            on_gpu(model).backward()
            optimizer.step()
        before = model[0].weight.clone()
        graph.replay()
        assert not torch.equal(model[0].weight, before)

    assert watched(program).ok


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_can_be_forked_in_a_watched_step():
    def loss(model):
        first = on_gpu(model)
        (x,) = DataLoader(torch.ones(2, 4), batch_size=2, num_workers=1, multiprocessing_context="fork")
        return first + model(x.cuda()).mean()

    assert watched(lambda: train(mlp().cuda(), steps=2, loss=loss)).ok


def test_a_checkpoint_repeats_compiled_code_as_it_first_ran():
    block = torch.compile(mlp().cuda(), backend="aot_eager")
    run = functools.partial(checkpoint, block, use_reentrant=False)
    assert watched(lambda: train(block, steps=9, loss=lambda _: on_gpu(run))).ok
