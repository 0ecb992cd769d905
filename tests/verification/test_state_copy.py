"""Whatever a model keeps, and wherever it keeps it, a run leaves it as it was."""

import collections
import dataclasses
import functools
import itertools
import logging
import random
import threading
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from neuraltypes import example_inputs, spec, trace, verify
from neuraltypes.running.isolation import isolated


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    steps: list


class Locked:
    """Can be neither copied nor pickled."""

    def __init__(self):
        self.lock, self.count = threading.Lock(), 0

    def add(self):
        with self.lock:
            self.count += 1


class Log(list):
    total = 0

    def add(self):
        self.append(0)
        self.total += 1


def counter():
    count = 0

    def add(step):
        nonlocal count
        count += step
        return count

    return add


def looped():
    items = []
    items.append({"owner": items})
    return items


def peek(generator):
    return generator.bit_generator.state["state"]["state"]


STATES = {
    "a dataclass with slots": (lambda: Slotted([]), lambda s: s.steps.append(1), lambda s: len(s.steps)),
    "an object with a lock": (Locked, Locked.add, lambda s: s.count),
    "a subclass of list": (Log, Log.add, lambda s: (len(s), s.total)),
    "a counter": (collections.Counter, lambda s: s.update("a"), dict),
    "a default dict": (lambda: collections.defaultdict(list), lambda s: s[0].append(1), len),
    "an empty dict": (dict, lambda s: s.update(a=1), len),
    "a dict by objects": (lambda: {(1, 2): []}, lambda s: s[1, 2].append(1), repr),
    "a deque": (lambda: collections.deque([1], 1), lambda s: s.append(2), list),
    "a set": (set, lambda s: s.add(1), len),
    "a list in a tuple": (lambda: ([],), lambda s: s[0].append(1), repr),
    "a list that holds itself": (looped, lambda s: s[0]["owner"].append(1), len),
    "a closure": (counter, lambda s: s(1), lambda s: s(0)),
    "a partial": (lambda: functools.partial(list.append, []), lambda s: s(1), lambda s: len(s.args[0])),
    "a bound method": (lambda: [].append, lambda s: s(1), lambda s: len(s.__self__)),
    "an array": (lambda: np.zeros(2), lambda s: s.fill(1), np.ndarray.tolist),
    "a tensor in an object": (lambda: SimpleNamespace(x=torch.zeros(2)), lambda s: s.x.add_(1), repr),
    "a layer in a list": (
        lambda: [nn.BatchNorm1d(1)],
        lambda s: s[0](torch.randn(2, 1)),
        lambda s: repr(s[0].state_dict()),
    ),
    "NumPy's generator": (lambda: np.random.default_rng(0), lambda s: s.random(), peek),
    "Python's generator": (lambda: random.Random(0), lambda s: s.random(), random.Random.getstate),
}


class Keeping(nn.Linear):
    def __init__(self, state, change):
        super().__init__(4, 4)
        self.state, self.change, self.logger = state, change, logging.getLogger(__name__)

    def forward(self, x: Annotated[Tensor, spec("B D")]):
        self.change(self.state)
        return super().forward(x)


@pytest.mark.parametrize("run", [example_inputs, trace, verify])
@pytest.mark.parametrize("kind", STATES)
def test_state_of_any_kind_is_left_as_it_was(kind, run):
    make, change, read = STATES[kind]
    model = Keeping(state := make(), change)
    before = read(state)
    run(model)
    assert model.state is state
    assert read(state) == before
    model(torch.zeros(1, 4))
    assert read(state) != before


def test_what_is_shared_stays_shared_in_the_copy():
    model, memory = nn.Module(), torch.zeros(4)
    model.first = model.second = {}
    model.whole, model.part = memory, memory[2:]
    with isolated(model):
        model.first["key"] = 1
        model.part.add_(1)
        assert (model.second, model.whole.tolist()) == ({"key": 1}, [0, 0, 1, 1])
    assert (model.second, memory.tolist()) == ({}, [0] * 4)


def test_a_hook_that_removes_itself_is_there_again():
    model, calls = nn.Identity(), []

    def once(*_):
        calls.append(1)
        handle.remove()

    handle = model.register_forward_hook(once)
    with isolated(model):
        model(model(0))
    model(model(0))
    assert calls == [1, 1]


@pytest.mark.parametrize("run", [trace, verify])
def test_an_empty_cache_among_the_inputs_stays_empty(run):
    def decode(x, cache):
        cache.steps.append(x)
        return torch.cat(cache.steps, 1)

    run(decode, (torch.randn(3, 4), cache := Slotted([])))
    assert cache.steps == []


@pytest.mark.parametrize("run", [verify, trace])
def test_set_up_that_a_class_attribute_records_runs_once(run):
    class Kernel(nn.Linear):
        is_registered, registrations = False, itertools.count()

        def forward(self, x):
            if not Kernel.is_registered:
                assert next(Kernel.registrations) == 0, "it is already registered"
                Kernel.is_registered = True
            return super().forward(x)

    model, x = Kernel(4, 4), torch.randn(3, 4)
    assert run(model, x).ok
    assert model(x).shape == (3, 4)
