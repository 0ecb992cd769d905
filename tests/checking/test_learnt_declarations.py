"""A property is spared while what it read stays the same, and followed as soon as any of that changes."""

import copy
import gc
import os
import random
import sys
import threading
import weakref
from collections import OrderedDict
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import cycle
from types import ModuleType, SimpleNamespace

import pytest
import torch
from probes import tag_of
from torch import nn, zeros

import neuraltypes as nt
from neuraltypes import AudioSignal, AxisKind, AxisType, LogitsType, NeuralModule, NeuralType, spec, typecheck

OLD, NEW = 8000, 16000


class Base(NeuralModule):
    @typecheck()
    def forward(self, x=None):
        return zeros(2)


def audio(rate):
    return {"y": NeuralType("B", AudioSignal(rate))}


def rate_of(module):
    return tag_of(module()).elements_type.type_parameters["freq"]


def rates(module):
    """The rates of enough calls for the declaration to be learnt, and then reused."""
    return {rate_of(module) for _ in range(4)}


@contextmanager
def runs_of(function):
    runs = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and frame.f_code is function.__code__ and runs.append(1)
    )
    try:
        yield runs
    finally:
        sys.setprofile(None)


SOURCE = """
RATE, RATES, TABLE, ORDERED = OLD, [OLD], {"audio": {"rate": OLD}}, OrderedDict(a=OLD, b=NEW)
FLAT, CONFIG, DEFAULT = {"rate": OLD}, SimpleNamespace(audio=SimpleNamespace(rate=OLD)), object()
ENTRIES, LOCAL, NESTED, CHOSEN = vars(CONFIG.audio), threading.local(), ([OLD],), set()
POSER = type('Poser', (), {'cls': int, '__class__': property(lambda self: self.cls)})()
library = ModuleType("library")
library.RATE = LOCAL.rate = OLD

class Mode(Enum):
    SLOW, FAST = OLD, NEW

class Settings:
    rate = OLD

class Voice(AudioSignal):
    def __init__(self):
        super().__init__(RATE)

class Plain(AudioSignal): ...

class Meddling(AudioSignal):
    def __setattr__(self, name, value):
        super().__setattr__(name, {"freq": RATE})

class Mixin: ...

def helper(rate=OLD, *, scale=1):
    return rate * scale

def doubled(rate=OLD, *, scale=1):
    return 2 * rate

class Parent(Base):
    default = OLD

    @property
    def output_types(self):
        return audio(self.default)

class Between(Parent): ...

def make():
    cell, source = OLD, helper

    def set_source(value):
        nonlocal source
        source = value

    def set_cell(value):
        nonlocal cell
        cell = value

    class Module(Between):
        def __init__(self):
            super().__init__()
            self.rate, self.fast, self.mode, self.marker = OLD, False, Mode.SLOW, DEFAULT
            self.rates, self.config, self.dtype = [OLD], copy.deepcopy(CONFIG), torch.float32
            self.inner, self.optional, self.child = nn.Linear(OLD, 1), None, Parent()
            self.size = torch.tensor(OLD)

        @property
        def derived(self):
            return self.rate

        def method(self):
            return self.rate

        @classmethod
        def class_method(cls):
            return cls.default

        @cached_property
        def cached(self):
            return self.rate

        @property
        def output_types(self):
            BODY

    return Module(), set_cell, set_source

self, set_cell, set_source = make()
"""


def scope_for(body):
    imported = (
        os,
        OrderedDict,
        Enum,
        cached_property,
        ModuleType,
        SimpleNamespace,
        torch,
        AxisKind,
        AxisType,
        spec,
    )
    names = globals() | {value.__name__: value for value in imported} | {"nt": nt}
    body = body if "return" in body else f"return audio({body})"
    exec(SOURCE.replace("BODY", body.replace("\n", "\n" + 12 * " ")), names)  # noqa: S102
    return names


def replace_init(cls, rate):
    cls.__init__ = lambda self: AudioSignal.__init__(self, rate)


# The property's body, or the rate in it; and a change after which that rate is NEW.
LEARNT = [
    ("RATE", "RATE = NEW"),
    ("RATES[0]", "RATES[0] = NEW"),
    ("RATES[-1]", "RATES.append(NEW)"),
    ("FLAT['rate']", "FLAT['rate'] = NEW"),
    ("FLAT.get('other', OLD)", "FLAT['other'] = NEW"),
    ("FLAT.get('rate', NEW)", "FLAT.clear()"),
    ("TABLE['audio']['rate']", "TABLE['audio'].update(rate=NEW)"),
    ("next(iter(ORDERED.values()))", "ORDERED.move_to_end('a')"),
    ("CONFIG.audio.rate", "CONFIG.audio.rate = NEW"),
    ("CONFIG.audio.rate", "CONFIG.audio = SimpleNamespace(rate=NEW)"),
    ("Settings.rate", "Settings.rate = NEW"),
    ("library.RATE", "library.RATE = NEW"),
    ("getattr(library, 'OTHER', OLD)", "library.OTHER = NEW"),
    ("max(OLD, 1)", "max = lambda *_: NEW"),
    ("cell", "set_cell(NEW)"),
    ("source()", "set_source(doubled)"),
    ("helper()", "helper = doubled"),
    ("helper()", "helper.__code__ = doubled.__code__"),
    ("helper()", "helper.__defaults__ = (NEW,)"),
    ("helper()", "helper.__kwdefaults__['scale'] = 2"),
    ("self.rate", "self.rate = NEW"),
    ("self.default", "self.default = NEW"),
    ("self.default", "Between.default = NEW"),
    ("self.default", "Between.default = property(lambda self: NEW)"),
    ("type(self).default", "Parent.default = NEW"),
    ("NEW if self.fast else OLD", "self.fast = True"),
    ("OLD if self.training else NEW", "self.eval()"),
    ("self.rates[0]", "self.rates[0] = NEW"),
    ("self.config.audio.rate", "self.config.audio.rate = NEW"),
    ("self.inner.in_features", "self.inner = nn.Linear(NEW, 1)"),
    ("self.inner.weight.shape[1]", "self.inner.weight.data = zeros(1, NEW)"),
    ("self.inner.rate if hasattr(self.inner, 'rate') else OLD", "self.inner.rate = NEW"),
    ("OLD if isinstance(self.inner, nn.Linear) else NEW", "self.inner = nn.ReLU()"),
    ("OLD if self.inner else NEW", "self.inner = nn.Sequential()"),
    ("OLD if self.inner.bias is not None else NEW", "self.inner.bias = None"),
    ("OLD if self.optional is None else NEW", "self.optional = object()"),
    ("OLD if self.marker is DEFAULT else NEW", "self.marker = object()"),
    ("OLD if self.marker == DEFAULT else NEW", "DEFAULT = object()"),
    ("OLD if self.dtype == torch.float32 else NEW", "self.dtype = torch.half"),
    ("OLD if self.mode is Mode.SLOW else NEW", "self.mode = Mode.FAST"),
    ("{Mode.SLOW: OLD, Mode.FAST: NEW}[self.mode]", "self.mode = Mode.FAST"),
    ("self.mode.value", "self.mode = Mode.FAST"),
    ("self.derived", "self.rate = NEW"),
    ("self.derived", "type(self).derived = NEW"),
    ("self.method()", "self.rate = NEW"),
    ("self.method()", "self.method = lambda: NEW"),
    ("self.class_method()", "Parent.default = NEW"),
    ("self.cached", "self.rate = NEW; del self.cached"),
    ("sum(rate for rate in self.rates)", "self.rates.append(OLD)"),
    ("int(f'{self.rate}')", "self.rate = NEW"),
    ("return self.child.output_types", "self.child.default = NEW"),
    ("return super().output_types", "Parent.default = NEW"),
    ("return {**super().output_types}", "Between.output_types = audio(NEW)"),
    ("return super(Between, self).output_types", "Parent.output_types = property(lambda self: audio(NEW))"),
    ("return Parent.output_types.fget(self)", "self.default = NEW"),
    ("types = super().output_types\ntypes.update(audio(self.rate))\nreturn types", "self.rate = NEW"),
    ("return OrderedDict(y=NeuralType(tuple('B'), AudioSignal(freq=self.rate)))", "self.rate = NEW"),
    ("return {'y': nt.NeuralType([AxisType(AxisKind.Batch)], nt.AudioSignal(RATE))}", "RATE = NEW"),
    ("return {'y': NeuralType('B', AudioSignal(OLD))}", "AudioSignal = lambda _: nt.AudioSignal(NEW)"),
    ("return {'y': NeuralType('B', AudioSignal(OLD))}", "NeuralType = lambda *_: audio(NEW)['y']"),
    ("return {'y': NeuralType('B', Voice())}", "RATE = NEW"),
    ("return {'y': NeuralType('B', Voice())}", "replace_init(Voice, NEW)"),
    ("return {'y': spec('B', Voice)}", "RATE = NEW"),
    (
        "return {'y': NeuralType('B', Plain(OLD))}",
        "Plain.__init__ = lambda me, _: AudioSignal.__init__(me, NEW)",
    ),
    ("NEW if isinstance(self.child, Mixin) else OLD", "Parent.__bases__ = (Mixin, Base)"),
    ("OLD if isinstance(ORDERED, dict) else NEW", "ORDERED = tuple(ORDERED.items())"),
    ("ENTRIES['rate']", "CONFIG.audio.rate = NEW"),
    ("LOCAL.rate", "LOCAL.rate = NEW"),
    ("NESTED[0][0]", "NESTED[0][0] = NEW"),
    ("OLD", "self.__class__ = type('Other', (Parent,), {'default': NEW})"),
    ("match self.rates:\n    case [rate]: return audio(rate)", "self.rates[0] = NEW"),
]
EVALUATED = [
    ("try:\n    return audio(self.other)\nexcept AttributeError:\n    return audio(OLD)", "self.other = NEW"),
    ("try:\n    return audio(int(self.size // 1))\nexcept:\n    return audio(OLD)", "self.size *= 2"),
    ("NEW if self.rates is RATES else OLD", "self.rates = RATES"),
    ("NEW if isinstance(POSER, Settings) else OLD", "POSER.cls = Settings"),
    ("return {'y': NeuralType('B', Meddling())}", "RATE = NEW"),
    ("self.size.item()", "self.size.fill_(NEW)"),
    ("NEW if 1 in CHOSEN else OLD", "CHOSEN.add(1)"),
    ("Settings().rate", "Settings.rate = NEW"),
    ("globals()['RATE']", "RATE = NEW"),
    ("vars(self)['rate']", "self.rate = NEW"),
    ("self.__class__.default", "Parent.default = NEW"),
    ("self.inner.weight.size(1)", "self.inner = nn.Linear(NEW, 1)"),
    ("int(os.environ.get('LEARNT_RATE', OLD))", "monkeypatch.setenv('LEARNT_RATE', str(NEW))"),
    ("OLD if torch.is_grad_enabled() else NEW", "monkeypatch.setattr(torch, 'is_grad_enabled', bool)"),
    ("import sys\nreturn audio(getattr(sys, 'rate', OLD))", "monkeypatch.setattr(sys, 'rate', NEW, False)"),
    ("try:\n    return audio(Settings().rate)\nexcept:\n    return audio(OLD)", "Settings.rate = NEW"),
    (
        "match self.inner:\n    case nn.Linear(): return audio(OLD)\nreturn audio(NEW)",
        "self.inner = nn.ReLU()",
    ),
    ("vars(self)\nreturn {'y': NeuralType('B', Voice())}", "RATE = NEW"),
    ("vars(self)\nreturn {'y': spec('B', Voice)}", "RATE = NEW"),
    (
        "vars(self)\nreturn {'y': NeuralType('B', Plain(OLD))}",
        "Plain.__init__ = lambda me, _: AudioSignal.__init__(me, NEW)",
    ),
]


@pytest.mark.parametrize(("body", "change"), LEARNT + EVALUATED)
def test_a_change_to_what_a_property_read_is_followed(body, change, monkeypatch):
    scope = scope_for(body)
    assert rates(scope["self"]) == {OLD}
    exec(change, scope | {"monkeypatch": monkeypatch} if "monkeypatch" in change else scope)  # noqa: S102
    assert rates(scope["self"]) == {NEW}


@pytest.mark.parametrize("body", dict(LEARNT))
def test_a_property_does_not_run_while_what_it_read_is_the_same(body):
    scope = scope_for(body)
    module = scope["self"]
    rates(module)
    scope["unrelated"], module.unrelated, scope["Settings"].unrelated = 1, 2, 3
    with runs_of(type(module).output_types.fget) as runs:
        assert rates(module) == {OLD}
    assert runs == []


@pytest.mark.parametrize(
    ("effect", "count"),
    [
        ("RATES.append(0)", "len(RATES)"),
        ("self.rates += [0]", "len(self.rates)"),
        ("self.rate += 1", "self.rate"),
        ("FLAT['rate'] += 1", "FLAT['rate']"),
        ("TABLE['audio']['rate'] += 1", "TABLE['audio']['rate']"),
        ("global RATE; RATE += 1", "RATE"),
        ("nonlocal cell; cell += 1; Settings.rate = cell", "Settings.rate"),
        ("set_cell(cell + 1)", "set_cell.__closure__[0].cell_contents"),
    ],
)
def test_a_property_with_a_side_effect_has_it_once_in_each_call(effect, count):
    scope = scope_for(f"{effect}\nreturn audio(OLD)")
    before = eval(count, scope)
    for _ in range(10):
        scope["self"]()
    assert eval(count, scope) == before + 10


def test_a_property_that_differs_by_itself_is_asked_at_every_call():
    expected = [OLD, OLD, OLD, OLD, NEW]
    upcoming = cycle(expected)
    module = type("Module", (Base,), {"output_types": property(lambda self: audio(next(upcoming)))})()
    assert [rate_of(module) for _ in range(15)] == expected * 3


def test_one_side_is_spared_while_the_other_is_evaluated():
    class Module(Base):
        input_types = property(lambda self: {"x": NeuralType("B", LogitsType(), optional=True)})
        output_types = property(lambda self: audio(vars(self)["rate"]))

    module = Module()
    module.rate = OLD
    rates(module)
    module.rate = NEW
    with runs_of(Module.input_types.fget) as runs:
        assert rates(module) == {NEW}
    assert runs == []


def test_equal_values_of_different_classes_are_told_apart():
    scope = scope_for("len(str(self.rate))")
    module = scope["self"]
    for module.rate in [1, True, 1.0, "1", 0.0, -0.0, 2**70, 2**80, (1,), [1]] * 2:
        assert rates(module) == {len(str(module.rate))}


def test_a_value_that_changes_at_every_call_is_followed_past_every_limit():
    scope = scope_for("OLD + RATE % 2")
    for scope["RATE"] in range(40):
        assert rate_of(scope["self"]) == OLD + scope["RATE"] % 2


def test_what_was_learnt_keeps_no_module_alive():
    @dataclass
    class Config:
        rate: int

    class Module(Base):
        output_types = property(lambda self: audio(self.inner.config.rate))

    module = type("PerInstance", (Module,), {})()
    module.inner = nn.Linear(1, 1)
    module.inner.config, type(module).owner = Config(OLD), module
    assert rates(module) == {OLD}
    parts = [weakref.ref(part) for part in (module, module.inner, module.inner.config)]
    del module
    gc.collect()
    assert [part() for part in parts] == [None] * 3


@pytest.mark.parametrize("body", ["self.method()", "vars(self)['rate']"])
def test_learning_leaves_no_cycle_that_holds_the_module(body):
    module = scope_for(body).pop("self")
    gc.disable()
    try:
        rates(module)
        module = weakref.ref(module)
        assert module() is None
    finally:
        gc.enable()


def test_random_changes_never_leave_a_plan_stale():
    scope = scope_for("(RATE + cell if self.fast else RATES[0] + library.RATE) + self.derived + self.default")
    modules = [scope["self"], *(copy.copy(scope["self"]) for _ in range(3))]
    targets = ["RATE", "RATES[0]", "library.RATE", "Between.default", "self.rate", "self.fast", "unrelated"]
    choose = random.Random(0).choice
    for _ in range(1500):
        module = scope["self"] = choose(modules)
        if choose(range(4)) == 0:
            change = choose([*(f"{name} = {{}}" for name in targets), "set_cell({})"])
            exec(change.format(choose([0, 1])), scope)  # noqa: S102
        assert tag_of(module()) == module.output_types["y"]


def test_threads_that_share_a_method_get_their_own_instances_types():
    cls = type("Module", (Base,), {"output_types": property(lambda self: audio(self.rate))})
    wrong = []

    def work(first):
        module = cls()
        for module.rate in [*range(first, first + 20)] * 4:
            if rate_of(module) != module.rate:
                wrong.append(module.rate)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    threads = [threading.Thread(target=work, args=(10 * index,)) for index in range(4)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert wrong == []
