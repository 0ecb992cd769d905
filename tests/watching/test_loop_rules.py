"""Each rule about backward passes and optimizers, on its bugs and on their sound look-alikes."""

import copy
import inspect
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import Net, loss_of, mlp, rules_of, sgd, train, watched
from torch import nn
from torch.utils.checkpoint import checkpoint

import neuraltypes

BUGS, SOUND = [], []


def bug(rule, *words):
    """The program has one finding of `rule`, at the line that is marked `# here`, with these words."""
    return lambda program: BUGS.append(pytest.param(program, rule, words, id=program.__name__))


def sound(program):
    SOUND.append(pytest.param(program, id=program.__name__))


def layers(count):
    return [nn.Linear(4, 4) for _ in range(count)]


# not optimised


@bug("not optimised", "0.weight", "of Sequential", "in no optimizer")
def layer_left_out():
    model = mlp()
    train(model, sgd(model[2]))


@bug("not optimised", "blocks.1.bias", "of Net", "plain list", "nn.ModuleList")
def layers_in_a_plain_list():
    def forward(self, x):
        return self.head(self.blocks[1](self.blocks[0](x)))  # here

    train(Net(forward, blocks=layers(2), head=nn.Linear(4, 4)))


@bug("not optimised", "heads.a.weight", "of Net", "nn.ModuleDict")
def layers_in_a_plain_dict():
    heads = {"a": nn.Linear(4, 4)}
    train(Net(lambda self, x: self.heads["a"](self.body(x)), heads=heads, body=mlp()))  # here


@bug("not optimised", "gains.0", "of Net", "plain list")
def parameters_in_a_plain_list():
    train(Net(lambda self, x: self.body(x) * self.gains[0], gains=[nn.Parameter(torch.ones(4))], body=mlp()))


@bug("not optimised", "made anew", "weight, bias of Linear")
def layer_made_in_forward():
    train(Net(lambda self, x: nn.Linear(4, 4)(self.body(x)), body=mlp()))  # here


@bug("not optimised", "a tensor of shape ()")
def temperature_left_out():
    temperature = nn.Parameter(torch.tensor(1.0))
    train(mlp(), loss=lambda model: loss_of(model) / temperature)


@bug("not optimised", "weight, bias of Linear")
def decoder_left_out():
    decoder = nn.Linear(4, 4)
    train(mlp(), loss=lambda encoder: loss_of(lambda x: decoder(encoder(x))))


@bug("not optimised", "0.weight", "of Sequential")
def layer_left_out_below_a_reentrant_checkpoint():
    model = mlp()
    run = lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True)  # noqa: E731
    train(model, sgd(model[2]), loss=lambda _: loss_of(run))


@bug("not optimised", "never steps")
def step_forgotten():
    optimizer = sgd(model := mlp())
    for _ in range(3):
        optimizer.zero_grad()  # here
        loss_of(model).backward()


@bug("not optimised", "never steps")
def step_forgotten_and_the_model_cleared():
    _optimizer = sgd(model := mlp())
    for _ in range(3):
        model.zero_grad()  # here
        loss_of(model).backward()


def adversarial(steps, generator_turn, generator_steps=True):
    generator, critic = mlp(), mlp()
    ours, theirs = sgd(generator), sgd(critic)
    for step in range(1, steps + 1):
        theirs.zero_grad()
        (loss_of(critic) + loss_of(generator)).backward()
        theirs.step()
        ours.zero_grad()
        if step % generator_turn == 0:
            loss_of(generator).backward()
            if generator_steps:
                ours.step()


@sound
def a_run_that_ends_before_the_generator_has_its_turn():
    adversarial(4, generator_turn=5)


@pytest.mark.parametrize(("steps", "generator_turn"), [(4, 1), (300, 1000)])
def test_a_generator_that_never_steps_is_found(steps, generator_turn):
    report = watched(lambda: adversarial(steps, generator_turn, generator_steps=False))
    assert rules_of(report) == ["not optimised"]


@sound
def saliency_of_a_model_that_has_an_optimizer():
    _optimizer = sgd(model := mlp().eval())
    for _ in range(4):
        model.zero_grad()
        loss_of(model).backward()


@sound
def a_later_batch_that_is_as_long_as_a_vector():
    model, weights, sizes = nn.Linear(4, 1), torch.rand(3), iter([5] * 7 + [3])
    train(model, steps=8, loss=lambda _: (model(torch.rand(next(sizes), 4)) * weights).mean())


def test_a_finding_is_withdrawn_when_other_sizes_show_that_it_came_by_chance():
    model, weights, sizes = nn.Linear(4, 1), torch.rand(3), iter([3, 5])

    def loss(model):
        return (model(torch.rand(next(sizes), 4)) * weights).mean()

    with pytest.warns(neuraltypes.NeuralTypeWarning, match="broadcast"), neuraltypes.watch() as report:
        train(model, steps=2, loss=loss)
    assert report.ok


@sound
def heads_that_the_loop_picks():
    heads, tasks = nn.ModuleList(layers(3)), iter([0, 1, 0, 1])
    train(heads, steps=4, loss=lambda heads: heads[next(tasks)](torch.rand(2, 4)).sum())


@sound
def a_criterion_in_evaluation_mode_that_calls_the_model():
    class Criterion(nn.Module):
        def forward(self, model):
            return loss_of(model)

    train(nn.Sequential(mlp(), nn.Dropout()), loss=Criterion().eval())


@sound
def saliency_with_no_optimizer():
    model = mlp()
    for _ in range(4):
        model.zero_grad()
        loss_of(model).backward()


@bug("not optimised", "0.weight")
def layer_left_out_of_a_model_that_trains_in_evaluation_mode():
    train(model := mlp().eval(), sgd(model[2]))


@sound
def new_head_on_a_body_in_evaluation_mode():
    train(model := nn.Sequential(mlp().eval(), mlp()), sgd(model[1]))


@bug("not optimised", "gain of Net", "nn.Parameter")
def plain_tensor_in_place_of_a_parameter():
    train(Net(lambda self, x: self.body(x) * self.gain, gain=torch.ones(4, requires_grad=True), body=mlp()))


@sound
def input_that_the_model_keeps():
    def forward(self, x):
        self.last = x.requires_grad_()
        return self.body(x)

    train(Net(forward, body=mlp()))


@bug("not optimised", "0.weight", "replaced", "in place")
def parameter_assigned_anew_after_each_step():
    optimizer = sgd(model := mlp())
    for _ in range(3):
        train(model, optimizer, 1)
        model[0].weight = nn.Parameter(model[0].weight.clamp(-1, 1))


@sound
def layer_that_grows_and_gets_a_new_optimizer():
    model = mlp()
    for _ in range(3):
        train(model, steps=2)
        model[0].weight = nn.Parameter(model[0].weight.clone())


def gan(steps, critic_steps=1, generator_starts=0):
    generator, critic = mlp(), mlp()
    for_generator, for_critic = sgd(generator), sgd(critic)
    for step in range(steps):
        for _ in range(critic_steps):
            for_critic.zero_grad()
            (critic(generator(torch.randn(8, 4))).mean() - critic(torch.randn(8, 4)).mean()).backward()
            for_critic.step()
        if step >= generator_starts:
            for_generator.zero_grad()
            (-critic(generator(torch.randn(8, 4))).mean()).backward()
            for_generator.step()


@sound
def plain_gan():
    gan(10)


@sound
def gan_with_five_critic_steps():
    gan(4, critic_steps=5)


@sound
def gan_whose_generator_has_yet_to_start():
    gan(5, generator_starts=100)


@sound
def gan_that_ends_before_its_generators_turn():
    gan(2, generator_starts=100)


@sound
def gradients_thrown_away_after_training():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), lr=0)
    train(model, optimizer, 2)
    for _ in range(3):
        loss_of(model).backward()
        optimizer.zero_grad()


@sound
def two_optimizers_after_one_backward_pass():
    model = mlp()
    optimizers = sgd(model[0]), torch.optim.Adam(model[2].parameters())
    for _ in range(9):
        loss_of(model).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()


@sound
def frozen_teacher():
    teacher = mlp().requires_grad_(False)
    train(mlp(), loss=lambda student: loss_of(lambda x: student(x) - teacher(x)))


@sound
def teacher_with_gradients_left_from_its_own_training():
    loss_of(teacher := mlp()).backward()
    train(mlp(), loss=lambda student: loss_of(lambda x: student(x) - teacher(x).detach()))


@sound
def perceptual_loss_in_evaluation_mode():
    features = mlp().eval()
    train(mlp(), loss=lambda model: loss_of(lambda x: features(model(x))))


@sound
def teacher_that_is_an_average_of_the_student():
    teacher, optimizer = copy.deepcopy(student := mlp()), sgd(student)
    for _ in range(4):
        train(student, optimizer, 1, lambda _: loss_of(lambda x: student(x) - teacher(x + 1)))
        for average, parameter in zip(teacher.parameters(), student.parameters(), strict=True):
            average.data.lerp_(parameter.data, 0.01)


@sound
def master_weights_whose_updates_round_away():
    model = mlp().bfloat16()
    masters = [each.detach().float().requires_grad_() for each in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=1e-9)
    for _ in range(4):
        model.zero_grad()
        model(torch.randn(8, 4).bfloat16()).float().square().mean().backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)


@sound
def one_layer_updated_by_hand():
    optimizer = sgd((model := mlp())[0])
    for _ in range(4):
        train(model, optimizer, 1)
        for parameter in model[2].parameters():
            parameter.data -= 0.1 * parameter.grad
        model.zero_grad()


@sound
def all_updated_by_hand_with_an_optimizer_to_clear():
    optimizer = sgd(model := mlp())
    for _ in range(5):
        optimizer.zero_grad()
        loss_of(model).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad


@sound
def optimising_the_input():
    image, model = torch.randn(8, 4, requires_grad=True), mlp()
    train(model, sgd(image), loss=lambda model: model(image).square().mean())


@sound
def adversarial_perturbation():
    def loss(model):
        delta = nn.Parameter(torch.zeros(8, 4))
        loss_of(lambda x: model(x + delta)).backward()
        return loss_of(lambda x: model(x + 0.1 * delta.grad.sign()))

    train(mlp(), loss=loss)


@sound
def body_added_to_the_optimizer_later():
    optimizer = sgd((model := mlp())[2])
    train(model, optimizer, 18)
    optimizer.add_param_group({"params": model[0].parameters()})
    train(model, optimizer, 1)


@sound
def second_stage_with_a_new_optimizer():
    model = mlp()
    train(model, sgd(model[2]), 18)
    train(model, sgd(model), 1)


@sound
def plain_list_of_registered_layers():
    first, second = layers(2)
    train(Net(lambda self, x: self.both[1](self.both[0](x)), both=[first, second], a=first, b=second))


@sound
def an_optimizer_for_each_parameter_that_steps_in_backward():
    model = mlp()
    optimizers = {each: sgd(each) for each in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for each in model.parameters():
        each.register_post_accumulate_grad_hook(step)
    for _ in range(10):
        loss_of(model).backward()


# no gradient


@bug("no gradient", "spare.weight", "of Net", "never called")
def layer_never_called():
    train(Net(lambda self, x: self.body(x), body=mlp(), spare=nn.Linear(4, 4)))


class Guarded(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.spare, self.last = layers(3)

    def forward(self, x):
        assert x.isfinite().all()
        return self.last(self.first(x))


@bug("no gradient", "spare.weight", "of Guarded", "never called")
def layer_never_called_in_a_model_that_reads_values():
    train(Guarded())


@sound
def branch_that_a_short_run_never_takes():
    class Branching(Guarded):
        def forward(self, x):
            return self.last(self.spare(x) if x.sum() > 999 else self.first(x))

    train(Branching())


@sound
def experts_that_are_looked_up_by_name():
    class LookingUp(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.expert0, self.expert1 = layers(3)

        def forward(self, x):
            return getattr(self, f"expert{int(x.sum() > 999)}")(self.gate(x))

    train(LookingUp())


@bug("no gradient", "blocks.2.weight", "of Net")
def last_layer_skipped():
    train(Net(lambda self, x: self.blocks[1](self.blocks[0](x)), blocks=nn.ModuleList(layers(3))))


@bug("no gradient", "body.0.weight", "of Net", "detach()")
def features_detached():
    train(Net(lambda self, x: self.head(self.body(x).detach()), body=mlp(), head=nn.Linear(4, 4)))  # here


@bug("no gradient", "body.0.weight", "of Net", ".data")
def features_taken_through_data():
    train(Net(lambda self, x: self.head(self.body(x).data), body=mlp(), head=nn.Linear(4, 4)))  # here


@bug("no gradient", "norm.weight", "of Net", "does not depend")
def result_dropped():
    train(Net(lambda self, x: (self.norm(x), self.body(x))[1], body=mlp(), norm=nn.LayerNorm(4)))


@bug("no gradient", "body.0.weight", "of Net", "straight-through")
def quantised_with_round():
    train(Net(lambda self, x: self.head(self.body(x).round()), body=mlp(), head=nn.Linear(4, 4)))  # here


@pytest.mark.parametrize("set_to_none", [True, False])
def test_clearing_between_backward_and_step_leaves_no_gradient(set_to_none):
    def program():
        optimizer = sgd(model := mlp())
        for _ in range(3):
            loss_of(model).backward()
            optimizer.zero_grad(set_to_none)
            optimizer.step()

    (finding,) = watched(program).findings
    assert finding.rule == "no gradient"
    assert "cleared between" in finding.message


@bug("no gradient", "no backward pass")
def backward_forgotten():
    optimizer = sgd(model := mlp())
    for _ in range(3):
        loss_of(model)
        optimizer.step()  # here


def test_a_model_that_was_copied_after_its_optimizer_was_made_breaks_two_rules():
    model = mlp()
    report = watched(lambda: train(copy.deepcopy(model), sgd(model)))
    assert rules_of(report) == ["no gradient", "not optimised"]


@sound
def frozen_layer_in_the_optimizer():
    model = mlp()
    model[0].requires_grad_(False)
    train(model)


def distilled(teacher):
    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        return self.student(x) - target

    return Net(forward, student=mlp(), teacher=teacher)


@bug("no gradient", "teacher.0.weight", "no_grad()")
def part_in_training_mode_under_no_grad():
    train(distilled(mlp()))


@sound
def teacher_in_evaluation_mode_in_the_optimizer():
    train(distilled(mlp().eval()))


@sound
def moving_average_in_the_optimizer():
    optimizer = sgd(model := distilled(mlp()))
    for _ in range(4):
        train(model, optimizer, 1)
        model.teacher[0].weight.data.lerp_(model.student[0].weight.data, 0.01)


@sound
def expert_that_the_router_never_picks_in_a_short_run():
    def forward(self, x):
        choice = (x[:, 0] > 0).long()
        return sum(expert(x) for index, expert in enumerate(self.experts) if (choice == index).any())

    train(Net(forward, experts=nn.ModuleList(layers(3))), steps=3)


@pytest.mark.parametrize("pick", [lambda x, mask: x[mask], lambda x, mask: x[torch.where(mask)]])
def test_an_expert_that_gets_no_rows_may_wait_for_its_turn(pick):
    def forward(self, x):
        rows = [pick(x, x[:, 0] < 99), pick(x, x[:, 0] >= 99)]
        return torch.cat([expert(part) for expert, part in zip(self.experts, rows, strict=True) if len(part)])

    assert watched(lambda: train(Net(forward, experts=nn.ModuleList(layers(2))))).ok


@sound
def dropped_layers():
    draws = random.Random(3)

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if draws.random() < 0.4 else x
        return self.head(x)

    train(Net(forward, blocks=nn.ModuleList(layers(12)), head=nn.Linear(4, 4)), steps=3)


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
def test_a_part_that_a_coin_decides_on_may_wait_for_its_turn(draw):
    def forward(self, x):
        return self.body(x + self.null if draw() < 1e-9 else x)

    assert watched(lambda: train(Net(forward, body=mlp(), null=nn.Parameter(torch.ones(4))))).ok


@sound
def head_that_only_one_unwatched_step_reaches():
    steps = iter(range(1, 21))
    forward = lambda self, x: self.rare(x) if next(steps) == 18 else self.body(x)  # noqa: E731
    train(Net(forward, body=mlp(), rare=nn.LayerNorm(4)), steps=20)


@sound
def straight_through_estimator():
    quantised = lambda x: x + (x.round() - x).detach()  # noqa: E731
    train(Net(lambda self, x: self.head(quantised(self.body(x))), body=mlp(), head=nn.Linear(4, 4)))


@sound
def gradient_that_happens_to_be_zero():
    train(mlp(), loss=lambda model: F.relu(loss_of(model) - 100))


@sound
def last_layer_held_back_by_dropping_its_gradient():
    optimizer = sgd(model := mlp())
    for _ in range(4):
        optimizer.zero_grad()
        loss_of(model).backward()
        model[2].zero_grad()
        optimizer.step()


@sound
def optimizer_that_needs_no_gradients():
    class RandomSearch(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data += 0.01 * torch.randn_like(parameter)

    optimizer = RandomSearch((model := mlp()).parameters(), {})
    for _ in range(4):
        loss_of(model)
        optimizer.step()


@sound
def empty_steps_before_training():
    optimizer = sgd(model := mlp())
    for _ in range(4):
        optimizer.step()
    train(model, optimizer)


@sound
def gradients_assigned_from_autograd_grad():
    optimizer = sgd(model := mlp())
    for _ in range(4):
        gradients = torch.autograd.grad(model(torch.ones(4)).sum(), [*model.parameters()])
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()


# stale gradient


def loop(model, optimizer, after_backward=lambda: None, after_step=lambda: None, steps=4, loss=loss_of):
    for _ in range(steps):
        loss(model).backward()
        after_backward()
        optimizer.step()
        after_step()


@bug("stale gradient", "4 parameters", "zero_grad()")
def zero_grad_forgotten():
    optimizer = sgd(model := mlp())
    for _ in range(2):
        loss_of(model).backward()
        optimizer.step()  # here


@bug("stale gradient")
def zero_grad_forgotten_with_clipping():
    model = mlp()
    loop(model, sgd(model), lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01))


@bug("stale gradient", "2 parameters", "2.weight", "of Sequential")
def only_part_of_the_model_cleared():
    model = mlp()
    loop(model, torch.optim.Adam(model.parameters(), fused=True), after_step=model[0].zero_grad)


@bug("stale gradient")
def zero_grad_forgotten_in_a_closure():
    optimizer = torch.optim.LBFGS((model := mlp()).parameters(), lr=0.01, max_iter=2)
    for _ in range(2):
        optimizer.step(lambda: (loss := loss_of(model)).backward() or loss)  # here


@bug("stale gradient")
def zero_grad_dropped_after_the_first_steps():
    optimizer = sgd(model := mlp())
    train(model, optimizer, 5)
    loop(model, optimizer)


@bug("stale gradient")
def sparse_gradient_never_cleared():
    table = nn.Embedding(5, 4, sparse=True)
    loop(table, sgd(table), loss=lambda table: table(torch.tensor([1, 2])).square().sum())


@pytest.mark.parametrize(
    "clear",
    [
        lambda p: setattr(p, "grad", None),
        lambda p: p.grad.zero_(),
        lambda p: p.grad.data.zero_(),
        lambda p: setattr(p, "grad", torch.zeros_like(p)),
        lambda p: p.grad.mul_(0.9),
    ],
    ids=["none", "zero_", "through data", "new zeros", "decayed on purpose"],
)
def test_any_way_of_clearing_counts_even_if_every_step_has_the_same_gradient(clear):
    model = nn.Linear(4, 4)
    after_step = lambda: [*map(clear, model.parameters())]  # noqa: E731
    same = lambda model: model(torch.ones(4)).sum()  # noqa: E731
    assert watched(lambda: loop(model, sgd(model), after_step=after_step, steps=9, loss=same)).ok


@bug("stale gradient")
def step_called_twice():
    optimizer = sgd(model := mlp())
    loop(model, optimizer, optimizer.step, optimizer.zero_grad)


@sound
def master_gradient_overwritten_with_the_same_values():
    model, master = nn.Linear(4, 4, bias=False), torch.zeros(4, 4, requires_grad=True)
    master.grad = torch.zeros(4, 4)
    copy_gradient = lambda: master.grad.data.copy_(model.weight.grad)  # noqa: E731
    loop(model, sgd(master), copy_gradient, model.zero_grad, loss=lambda model: model(torch.ones(4)).sum())


@sound
def accumulation():
    optimizer = sgd(model := mlp())
    for batch in range(1, 40):
        loss_of(model).backward()
        if batch % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()


@sound
def closure_that_clears():
    optimizer = torch.optim.LBFGS((model := mlp()).parameters(), lr=0.01, max_iter=3)
    for _ in range(4):
        optimizer.step(closure=lambda: optimizer.zero_grad() or (loss := loss_of(model)).backward() or loss)


@sound
def one_gradient_for_two_optimizers():
    model = mlp()
    first, second = sgd(model), sgd(model)
    loop(model, first, second.step, model.zero_grad)


@sound
def optimizer_whose_step_calls_its_parents():
    class Logging(torch.optim.SGD):
        def step(self):
            super().step()

    sgd(mlp())  # Only now has `SGD.step` its hooks.
    train(model := mlp(), Logging(model.parameters()))


@sound
def optimizer_that_clears_in_its_step():
    class Clearing(torch.optim.SGD):
        def step(self):
            super().step()
            self.zero_grad()

    loop(model := mlp(), Clearing(model.parameters()))


# not finite


@bug("not finite", "backward pass of sqrt", "body.", "of Net")
def distance_of_zero():
    def forward(self, x):
        y = self.body(x)
        return y + (y - y.detach()).square().sum().sqrt()  # here

    train(Net(forward, body=mlp()), steps=1)


@bug("not finite", "backward pass of sqrt")
def nan_that_spoils_all_later_steps():
    train(Net(lambda self, x: (y := self.body(x)) + (y - y.detach()).abs().sqrt(), body=mlp()), steps=9)


@bug("not finite", "sqrt")
def nan_for_which_the_loop_skips_every_step():
    optimizer = sgd(model := mlp())
    for _ in range(4):
        optimizer.zero_grad()
        loss_of(lambda x: (y := model(x)) + (y - y.detach()).abs().sqrt()).backward()


@sound
def overflows_that_a_loop_with_its_own_scale_skips():
    optimizer = sgd(model := mlp())
    for scale in 2.0**30, 2.0**29:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model)
        (scale * loss).backward()
        assert not model[0].weight.grad.isfinite().all()


@bug("not finite", "backward pass of log", "where()")
def log_of_zero_behind_where():
    def forward(self, x):
        y = self.body(x).relu().pow(2)
        y = y * (x > 0)
        logs = y.log()  # here
        return torch.where(y > 0, logs, 0)

    train(Net(forward, body=mlp()), steps=1)


@bug("not finite", "applies a gradient that holds")
def gradient_spoilt_before_the_step():
    model = mlp()
    loop(model, sgd(model), lambda: model[0].bias.grad.div_(0), steps=1)


@sound
def nan_that_a_later_node_masks():
    train(Net(lambda self, x: self.body(x).relu().sqrt(), body=mlp()))


@sound
def minus_infinity_in_a_mask():
    mask = torch.tensor([False, True, False, True])
    train(Net(lambda self, x: self.body(x).masked_fill(mask, -torch.inf).softmax(-1), body=mlp()))


@sound
def gradients_repaired_before_the_step():
    model = Net(lambda self, x: (y := self.body(x)) + (y - y.detach()).square().sum().sqrt(), body=mlp())
    loop(model, sgd(model), lambda: [p.grad.nan_to_num_() for p in model.parameters()], model.zero_grad)


def scaled(model, steps, fused=False, scale=2.0**24):
    optimizer, scaler = sgd(model, fused=fused), torch.amp.GradScaler("cpu", init_scale=scale)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < scale


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("steps", [3, 14])
def test_the_steps_that_a_scaler_skips_are_no_finding(steps, fused):
    assert watched(lambda: scaled(mlp(), steps, fused)).ok


@bug("not finite", "sqrt")
def nan_that_no_scale_repairs():
    def forward(self, x):
        y = self.body(x)
        return y + (y - y.detach()).square().sum().sqrt()  # here

    scaled(Net(forward, body=mlp()), 20, scale=2.0**16)


@bug("not finite", "sqrt")
def nan_in_float32_that_makes_a_scaler_skip_every_step():
    def forward(self, x):
        y = self.body(x).float()
        return y + (y - y.detach()).square().sum().sqrt()  # here

    scaled(Net(forward, body=mlp()), 3, scale=2.0**16)


@pytest.mark.parametrize(("program", "rule", "words"), BUGS)
def test_a_bug_is_found_and_explained(program, rule, words):
    report = watched(program)
    assert rules_of(report) == [rule]
    (finding,) = report.findings
    assert [word for word in words if word not in finding.message] == []
    lines, first = inspect.getsourcelines(program)
    for number, line in enumerate(lines, first):
        if line.endswith("# here\n"):
            assert finding.location == f"{__file__}:{number}"


@pytest.mark.parametrize("program", SOUND)
def test_a_sound_program_has_no_finding(program):
    assert watched(program).findings == []


@pytest.mark.filterwarnings("ignore::neuraltypes.NeuralTypeWarning")
def test_a_long_run_is_told_of_an_unreached_layer_and_a_later_step_withdraws_that():
    uses_spare = False
    model = Net(
        lambda self, x: self.spare(x) if uses_spare else self.body(x), body=mlp(), spare=nn.LayerNorm(4)
    )
    optimizer = sgd(model)
    with neuraltypes.watch() as report:
        train(model, optimizer, 255)
        assert report.ok
        train(model, optimizer, 1)
        assert rules_of(report) == ["no gradient"]
        uses_spare = True
        train(model, optimizer, 1)
    assert report.ok


@pytest.mark.filterwarnings("ignore::neuraltypes.NeuralTypeWarning")
def test_a_plain_list_is_reported_by_the_third_step():
    with neuraltypes.watch() as report:
        train(Net(lambda self, x: self.head(self.blocks[0](x)), blocks=layers(1), head=mlp()), steps=3)
        assert rules_of(report) == ["not optimised"]
