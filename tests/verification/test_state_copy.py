"""Whatever a model keeps, and wherever it keeps it, a run leaves it as it was."""

import collections
import dataclasses
import functools
import io
import logging
import random
import threading
from types import ModuleType, SimpleNamespace
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from neuraltypes import example_inputs, export, spec, trace, verify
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


SOURCE = """
import functools, torch

STEPS, TOTAL = [], 0


def record():
    STEPS.append(1)


def count():
    global TOTAL
    TOTAL += 1


def remember(seen=[]):
    seen.append(1)


def define():
    global LATE
    LATE = 1


add = functools.partial(record)


class Registry:
    entries = []

    @classmethod
    def add(cls):
        cls.entries.append(1)


class Base(torch.nn.Linear):
    calls, table, total = 0, {{}}, torch.zeros(())

    @property
    def ticket(self):
        Base.calls += 1


class Net(Base):
    def forward(self, x):
        {change}
        return super().forward(x)
"""
GLOBAL_STATES = {
    "a global list": ("STEPS.append(1)", "STEPS"),
    "a global list, in a helper": ("record()", "STEPS"),
    "a global list, behind a partial": ("add()", "STEPS"),
    "a global number": ("count()", "TOTAL"),
    "a mutable default": ("remember()", "remember.__defaults__"),
    "a new global": ("define()", "'LATE' in globals()"),
    "a global of another module": ("settings.step += 1", "settings.step"),
    "a class attribute": ("Base.calls += 1", "Base.calls"),
    "a class attribute, in a property": ("self.ticket", "Base.calls"),
    "a new attribute of a subclass": ("type(self).calls += 1", "'calls' in vars(Net)"),
    "a dict of the class": ("self.table[len(self.table)] = x", "len(Base.table)"),
    "a tensor of the class": ("self.total.add_(1)", "Base.total"),
    "a list of another class": ("Registry.add()", "Registry.entries"),
}


def script(change):
    namespace = {"__name__": "script", "settings": ModuleType("settings")}
    namespace["settings"].step = 0
    exec(SOURCE.format(change=change), namespace)  # noqa: S102
    return namespace


@pytest.mark.parametrize("run", [trace, verify, export])
@pytest.mark.parametrize("kind", GLOBAL_STATES)
def test_globals_and_class_attributes_are_left_as_they_were(kind, run):
    change, read = GLOBAL_STATES[kind]
    namespace, x = script(change), torch.randn(3, 4)
    model, before = namespace["Net"](4, 4), repr(eval(read, namespace))
    run(model, x)
    assert repr(eval(read, namespace)) == before
    model(x)
    assert repr(eval(read, namespace)) != before


def test_a_bug_is_found_in_a_model_whose_global_state_changes_its_outputs():
    model = script("count(); x = x - x.mean(0) + TOTAL")["Net"](4, 4)
    assert list(verify(model, torch.randn(3, 4)).problems) == ["batch_independence", "determinism"]


def test_the_state_of_a_verified_function_is_left_as_it_was():
    steps = []

    def decode(x):
        steps.append(x)
        return torch.cat(steps, 1)

    assert verify(decode, torch.randn(3, 4)).results["batch_independence"].status == "passed"
    assert steps == []


DATA_SETS = {
    "a long list": lambda: list(range(30_000)),
    "a list of rows": lambda: [{"ids": [0] * 100} for _ in range(300)],
    "a list of records": lambda: [SimpleNamespace(ids=[0] * 100) for _ in range(300)],
    "a list of tensors": lambda: list(torch.zeros(2000, 2)),
    "an array": lambda: np.zeros(2**22),
}


@pytest.mark.parametrize("kind", DATA_SETS)
def test_a_global_data_set_is_not_copied_but_the_state_beside_it_is(kind):
    namespace, data = script("DATA, TASK"), DATA_SETS[kind]()
    namespace.update(DATA=data, TASK=SimpleNamespace(data=DATA_SETS[kind](), steps=[]))
    task_data, steps = vars(namespace["TASK"]).values()
    with isolated(namespace["Net"](4, 4)):
        assert namespace["DATA"] is data
        assert namespace["TASK"].data is task_data
        assert namespace["TASK"].steps is not steps


def test_a_global_of_another_library_remembers_what_it_was_sent():
    namespace = script("BAR.update()")
    namespace["BAR"] = bar = pytest.importorskip("tqdm").tqdm(file=io.StringIO())
    with isolated(model := namespace["Net"](4, 4)):
        model(torch.randn(3, 4))
    assert bar.n == 1


WORKER = """
class Run:
    def __init__(self):
        self.sent = []

    def work(self, started, go):
        started.set()
        go.wait()
        self.sent.append(1), record(), count()


RUN = Run()
"""


def test_what_another_thread_writes_meanwhile_is_kept():
    namespace = script("STEPS, RUN, count()")
    exec(WORKER, namespace)  # noqa: S102
    started, go = threading.Event(), threading.Event()
    thread = threading.Thread(target=namespace["RUN"].work, args=(started, go), daemon=True)
    thread.start()
    started.wait()
    with isolated(namespace["Net"](4, 4)):
        go.set()
        thread.join()
    assert (namespace["RUN"].sent, namespace["STEPS"], namespace["TOTAL"]) == ([1], [1], 1)


def test_globals_are_restored_while_their_script_waits_on_another_thread():
    namespace = {"__name__": "script", "threading": threading, "trace": trace}
    ending = """
thread = threading.Thread(target=lambda: traces.append(trace(Net(4, 4), torch.randn(3, 4))))
traces = []
thread.start(), thread.join()
"""
    exec(SOURCE.format(change="record()") + ending, namespace)  # noqa: S102
    assert (len(namespace["traces"]), namespace["STEPS"]) == (1, [])


def test_a_global_that_the_model_only_reads_keeps_what_a_signal_handler_assigns():
    namespace = script("TOTAL")
    with isolated(namespace["Net"](4, 4)):
        namespace["TOTAL"] = 5
    assert namespace["TOTAL"] == 5


class UnboundProxy:
    @property
    def __class__(self):
        raise RuntimeError("there is no request")


class UnboundDescriptor:
    def __get__(self, instance, owner):
        return self

    def __getattr__(self, name):
        raise KeyError(name)


@pytest.mark.parametrize("cls", [UnboundProxy, UnboundDescriptor])
def test_a_global_may_raise_when_it_is_inspected(cls):
    namespace = script("PROXY")
    namespace["PROXY"] = cls()
    assert verify(namespace["Net"](4, 4), torch.randn(3, 4)).ok
