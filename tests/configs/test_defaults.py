"""An archive keeps the defaults that its model was built with, and leaves out its unsaved arguments."""

import copy
import importlib
import pickle
import sys
from argparse import Namespace

import cloudpickle
import pytest
import torch
from configs.arguments import Configured, Holder, Pooling, announce, described
from omegaconf import OmegaConf
from torch import nn

from neuraltypes import NeuralModule
from neuraltypes.models.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("error::neuraltypes.NeuralTypeWarning")

SOURCE = """
from torch import nn
from neuraltypes import NeuralModule

class Base(NeuralModule):
    def __init__({parameters}):
        super().__init__()
        self.got = {{name: value for name, value in locals().items() if name not in ("self", "__class__")}}

class Passing(Base):
    def __init__(self, depth=1, **options):
        super().__init__(**options)

class Choosing(Base):
    def __init__(self, **options):
        options.setdefault("rate", 9)
        super().__init__(**options)

class Positional(Base):
    def __init__(self, **options):
        super().__init__(9, **options)
"""


@pytest.fixture
def release(write_module, monkeypatch):
    """Imports the module as it is when the constructor has these parameters."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(parameters):
        write_module("plugin", SOURCE.format(parameters=f"self, {parameters}"))
        sys.modules.pop("plugin", None)
        return importlib.import_module("plugin")

    return load


@pytest.mark.parametrize(
    ("before", "after", "got"),
    [
        ("rate=0.25", "rate=0.5", {"rate": 0.25}),
        ("rate=1", "rate=True", {"rate": 1}),
        ("*, rate=(1, b'a', {2: 3})", "*, rate=None", {"rate": (1, b"a", {2: 3})}),
        ("a=1, b=2, /", "a=1, b=3, /", {"a": 1, "b": 2}),
        ("rate=nn.ReLU", "rate=nn.Tanh", {"rate": nn.ReLU}),
        ("rate=0.25", "rate", {"rate": 0.25}),
        ("rate=0.25, old=1", "rate=0.5, new=2", {"rate": 0.25, "new": 2}),
        ("old=1", "**options", {"options": {}}),
        ("rate=lambda: 0", "rate=3", {"rate": 3}),
    ],
)
def test_a_default_that_is_edited_does_not_change_an_archive(before, after, got, release, path):
    release(before).Base().save_to(path)
    assert described(release(after).Base.restore_from(path).got) == described(got)


@pytest.mark.parametrize(("name", "rate"), [("Passing", 0.25), ("Choosing", 9), ("Positional", 9)])
def test_a_bases_default_is_kept_where_the_subclass_leaves_it(name, rate, release, path):
    getattr(release("rate=0.25"), name)().save_to(path)
    assert getattr(release("rate=0.5"), name).restore_from(path).got == {"rate": rate}


def test_an_old_default_stays_a_default_when_the_model_is_saved_again(release, path):
    release("rate=0.25").Base().save_to(path)
    release("rate=0.5").Base.restore_from(path).save_to(path)
    assert release("rate=0.75").Base.restore_from(path).got == {"rate": 0.25}
    assert release("").Base.restore_from(path).got == {}


def test_an_argument_that_was_given_is_not_dropped(release, path):
    release("rate=0.25").Base(0.25).save_to(path)
    with pytest.raises(ConfigError, match=r"does not fit Base.*'rate'"):
        release("").Base.restore_from(path)


class Composed(NeuralModule):
    def __init__(self, cfg):
        super().__init__()
        self.value = self.from_config_dict(cfg["part"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Holder(Holder(), 1),
        lambda: Holder.from_config_dict({"value": {"_target_": Holder}, "rate": 1}),
        lambda: Composed({"part": {"_target_": "configs.arguments.Holder"}}),
    ],
    ids=["argument", "nested target", "built by the constructor"],
)
def test_a_part_keeps_its_defaults(make, path, monkeypatch):
    model = make()
    model.save_to(path)
    monkeypatch.setattr(Holder.__init__, "__defaults__", (None, 0.5))
    type(model).restore_from(path).save_to(path)
    assert type(model).restore_from(path).value.rate == 0.25


def test_defaults_are_those_of_the_time_when_the_model_was_built(path, monkeypatch):
    early = Configured({"width": 2})
    monkeypatch.setattr(Configured.__init__, "__defaults__", (Pooling.MAX, None))
    late = Configured({"width": 2})
    monkeypatch.setattr(Configured.__init__, "__defaults__", (3, None))
    for model in early, late:
        model.save_to(path)
        assert Configured.restore_from(path).depth == model.depth
        assert Configured.restore_from(path, {"width": 2}).depth == model.depth


def test_a_default_that_has_not_changed_needs_no_trust(path, monkeypatch):
    monkeypatch.setattr(Holder.__init__, "__defaults__", (announce, 0.25))
    Holder().save_to(path)
    assert Holder.restore_from(path).value is announce


SECRET = "hunter2"


class Client(NeuralModule):
    unsaved_arguments = ("token",)

    def __init__(self, width=2, token=SECRET + " by default", *more):
        super().__init__()
        self.token, self.more, self.linear = token, more, nn.Linear(width, width)


class Strict(Client):
    unsaved_arguments = ("key", "login.password")

    def __init__(self, key, token, login):
        super().__init__(2, token)
        self._login = login


class Remote(NeuralModule):
    unsaved_arguments = ("token",)

    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg


@pytest.mark.parametrize(
    "make",
    [
        Client,
        lambda: Client(2, SECRET),
        lambda: Client(2, SECRET, 3),
        lambda: Client(token=SECRET),
        lambda: Client.from_config_dict({"token": SECRET}),
        lambda: Client.from_config_dict({"_target_": Client, "_args_": [2, SECRET]}),
        lambda: Holder(Client(token=SECRET)),
        lambda: Holder.from_config_dict({"value": {"_target_": Client, "token": SECRET}}),
        lambda: Strict(SECRET, SECRET, {"user": "me", "password": SECRET}),
        lambda: Remote({"width": 2, "token": SECRET}),
        lambda: Remote(Namespace(token=SECRET)),
        lambda: Remote(OmegaConf.create({"model": {"token": SECRET}}).model),
        lambda: Remote.from_config_dict({"width": 2, "token": SECRET}),
    ],
)
def test_an_unsaved_argument_is_in_no_archive_config_or_pickle(make, path):
    model = make()
    model.save_to(path)
    assert SECRET.encode() not in path.read_bytes() + pickle.dumps(model)
    assert SECRET not in str(model.to_config_dict())


def test_an_unsaved_argument_is_supplied_or_takes_its_default(path):
    Client(3, SECRET).save_to(path)
    assert Client.restore_from(path).token.endswith("by default")
    assert Client.restore_from(path, arguments={"token": "new"}).token == "new"
    Client(3, SECRET, 4).save_to(path)
    restored = Client.restore_from(path, arguments={"token": "new"})
    assert (restored.token, restored.more) == ("new", (4,))
    Strict(1, 2, {"user": "me"}).save_to(path)
    with pytest.raises(ConfigError, match=r"missing .*'key'.*in `arguments`"):
        Strict.restore_from(path)


def test_a_copy_keeps_the_attribute_that_a_pickle_leaves_out():
    model = Client(token=SECRET)
    assert [copy.copy(model).token, copy.deepcopy(model).token, model.token] == [SECRET] * 3
    unpickled = pickle.loads(pickle.dumps(model))
    assert unpickled.token is None
    assert torch.equal(unpickled.linear.weight, model.linear.weight)


def test_a_local_class_that_is_pickled_by_value_carries_no_record_of_its_bases():
    class Local(NeuralModule):
        def __init__(self, width=2):
            super().__init__()

    unused = cloudpickle.dumps(Local)
    Local()
    assert len(cloudpickle.dumps(Local)) < len(unused) + 100
    assert cloudpickle.loads(cloudpickle.dumps(Local))(3).to_config_dict().width == 3
