"""A constructor that edits its `cfg` is given, on a restore, what it was given at first."""

import copy
import pickle
import sys
from argparse import Namespace

import pytest
from omegaconf import OmegaConf

from neuraltypes import NeuralModule


class Editing(NeuralModule):
    unsaved_arguments = ("token",)

    def __init__(self, cfg, depth=1):
        super().__init__()
        self.cfg = cfg
        self.kernel = cfg.pop("kernel", None)
        cfg["inner"]["width"] *= 2
        cfg.pop("token", None)


def settings(**more):
    return {"kernel": (3, 3), "inner": {"width": 2, "name": "a"}} | more


@pytest.mark.parametrize(
    "make",
    [
        lambda: Editing(settings()),
        lambda: Editing(settings(), depth=2),
        lambda: Editing(OmegaConf.create(settings())),
        lambda: Editing.from_config_dict(settings()),
        lambda: Editing.from_config_dict({"_target_": Editing, "cfg": settings()}),
        lambda: Editing.from_config_dict(Editing(settings()).to_config_dict()),
        lambda: copy.deepcopy(Editing(settings())),
        lambda: pickle.loads(pickle.dumps(Editing(settings()))),
    ],
)
def test_what_the_constructor_removes_or_overwrites_is_stored_as_it_was_given(make, path):
    restored = model = make()
    for _ in range(2):
        restored.save_to(path)
        restored = Editing.restore_from(path)
        assert (list(restored.kernel), restored.cfg) == ([3, 3], {"inner": {"width": 4, "name": "a"}})
        assert type(restored.kernel) is type(model.kernel)


def test_a_record_that_the_constructor_edits_is_stored_as_it_was_given(path):
    class Doubling(NeuralModule):
        def __init__(self, cfg):
            super().__init__()
            self._cfg = copy.copy(cfg)
            self._cfg.scale *= 2

    Doubling(Namespace(scale=2)).save_to(path)
    assert Doubling.restore_from(path)._cfg == Namespace(scale=4)


def test_the_argument_may_be_called_config(path):
    class Popping(NeuralModule):
        def __init__(self, config):
            super().__init__()
            self._cfg, self.scale = config, config.pop("scale", 1)

    Popping({"scale": 3}).save_to(path)
    assert Popping.restore_from(path).scale == 3


def test_later_changes_are_saved():
    model = Editing(settings(notes="private"))
    model.cfg["inner"]["name"] = "b"
    del model.cfg["notes"]
    assert model.to_config_dict() == {"kernel": [3, 3], "inner": {"width": 2, "name": "b"}}


def test_what_the_constructor_adds_fills_in_or_blanks_is_saved():
    class Completing(NeuralModule):
        def __init__(self, cfg):
            super().__init__()
            self.cfg = cfg
            cfg.update(seed=7, size=9, start_from=None)
            del cfg["callback"]

    model = Completing({"seed": None, "start_from": "old.pt", "callback": lambda: 0})
    assert model.to_config_dict() == {"seed": 7, "start_from": None, "size": 9}


def test_an_unsaved_value_that_the_constructor_removes_stays_out(path):
    model = Editing(settings(token="hunter2"))
    model.save_to(path)
    assert b"hunter2" not in path.read_bytes() + pickle.dumps(model)


@pytest.mark.parametrize(("cfg", "more"), [({}, {}), (settings(), {"unknown": 1})])
def test_a_constructor_that_fails_is_watched_no_longer(cfg, more):
    tools = list(map(sys.monitoring.get_tool, range(6)))
    with pytest.raises((KeyError, TypeError)):
        Editing(cfg, **more)
    assert list(map(sys.monitoring.get_tool, range(6))) == tools
