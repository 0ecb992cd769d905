"""Which parts of a program are watched."""

import sys

import pytest
import torch
from loops import Net, is_watching, loss_of, mlp, sgd, train, watched
from torch import nn


def spy(seen):
    """A model that notes at each call whether it is watched."""
    return Net(lambda self, x: seen.append(is_watching()) or self.body(x), body=mlp())


def numbers(seen):
    return [number for number, is_watched in enumerate(seen, 1) if is_watched]


def test_the_first_three_steps_are_watched_and_then_ever_rarer_ones():
    seen = []
    report = watched(lambda: train(spy(seen), steps=70))
    assert numbers(seen) == report.watched_steps == [1, 2, 3, 8, 16, 32, 64]
    assert report.steps == 70


def test_a_million_steps_have_twenty_watched_ones():
    optimizer = sgd(nn.Parameter(torch.zeros(1), requires_grad=False))

    def program():
        (hook,) = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks.values()
        (after,) = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks.values()
        for _ in range(10**6):  # A real step takes a hundred times as long as its hooks.
            hook(optimizer, (optimizer,), {})
            after(optimizer, (optimizer,), {})

    assert len(watched(program).watched_steps) == 20


def test_an_unwatched_step_calls_two_short_hooks_and_nothing_else():
    model, calls = mlp(), []
    optimizer = sgd(model)

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("neuraltypes"):
            calls.append(frame.f_code.co_name)

    def program():
        train(model, optimizer, 4)
        sys.setprofile(note)
        train(model, optimizer, 1)
        sys.setprofile(None)

    watched(program)
    assert calls == ["_before_step", "_after_step"]


def test_an_optimizer_that_starts_late_gets_first_steps_of_its_own():
    seen = []
    watched(lambda: (train(first := spy(seen), steps=9), train(first, steps=5)))
    assert numbers(seen) == [1, 2, 3, 8, 11, 12, 13]


def test_a_new_optimizer_for_every_step_is_not_watched_for_ever():
    model = spy(seen := [])
    watched(lambda: [train(model, steps=1) for _ in range(100)])
    assert len(numbers(seen)) < 25


@pytest.mark.parametrize("switch", [nn.Module.eval, lambda model: model.train(False)], ids=["eval", "train"])
def test_the_first_evaluation_is_watched_whenever_it_comes(switch):
    model, evaluations = spy(seen := []), []
    optimizer = sgd(model)

    def program():
        for _ in range(2):
            train(model.train(), optimizer, 20)
            seen.clear()
            with torch.no_grad():
                for _ in range(50):
                    loss_of(switch(model))
            evaluations.append(numbers(seen))

    watched(program)
    assert evaluations == [[*range(1, 17)], []]


def test_training_is_not_watched_after_a_short_evaluation():
    model = spy(seen := [])
    optimizer = sgd(model)
    watched(lambda: (train(model, optimizer, 4), loss_of(model.eval()), train(model.train(), optimizer, 2)))
    assert seen[3:] == [False, True, False, False]


def test_a_teacher_that_is_switched_at_every_step_is_no_evaluation():
    model, teacher = spy(seen := []), mlp().requires_grad_(False)

    def program():
        train(model, steps=20, loss=lambda model: loss_of(model.train()) + loss_of(teacher.eval()))
        loss_of(model.eval())

    watched(program)
    assert numbers(seen) == [1, 2, 3, 8, 16, 21]


def test_a_program_with_no_optimizer_is_watched_for_its_first_passes():
    model = spy(seen := [])
    watched(lambda: [loss_of(model.eval()) for _ in range(100)])
    assert numbers(seen) == [*range(1, 17)]


@pytest.mark.parametrize(
    ("work", "times"),
    [(lambda x: x.sum().backward(), 20), (lambda x: x.detach(), 51_000)],
    ids=["backward passes", "operations"],
)
def test_a_program_with_no_modules_either_is_watched_for_a_bounded_start(work, times):
    seen, x = [], torch.ones(1, requires_grad=True)

    def program():
        seen.append(is_watching())
        for _ in range(times):
            work(x)
        seen.append(is_watching())

    watched(program)
    assert seen == [True, False]


def test_three_whole_steps_are_watched_after_a_long_preparation():
    model = spy(seen := [])
    watched(lambda: ([loss_of(model) for _ in range(20)], seen.clear(), train(model, steps=6)))
    assert numbers(seen) == [1, 2, 3]


def test_a_first_step_of_many_batches_is_watched_whole():
    many = lambda model: sum(loss_of(model) for _ in range(40))  # noqa: E731
    assert watched(lambda: train(mlp(), loss=many)).watched_steps == [1, 2, 3]


def test_an_optimizer_that_never_steps_is_not_waited_for_without_end():
    model = spy(seen := [])
    watched(lambda: (sgd(model), [loss_of(model).backward() for _ in range(130)]))
    assert numbers(seen) == [*range(1, 129)]


def test_a_layer_that_is_frozen_at_every_step_does_not_use_up_the_evaluation():
    model = spy(seen := [])

    def loss(model):
        model.train().body[0].eval()
        return loss_of(model)

    watched(lambda: (train(model, steps=20, loss=loss), loss_of(model.eval())))
    assert numbers(seen)[-3:] == [8, 16, 21]


def test_the_first_evaluation_of_a_moving_average_is_watched():
    average = spy(seen := [])
    watched(lambda: (train(mlp(), steps=5), loss_of(average.eval())))
    assert seen == [True]


def test_an_optimizer_that_steps_inside_backward_follows_the_schedule():
    model = spy(seen := [])
    optimizer = sgd(weight := model.body[0].weight)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step() or model.zero_grad())
    watched(lambda: [loss_of(model).backward() for _ in range(10)])
    assert numbers(seen) == [1, 2, 3, 8]
