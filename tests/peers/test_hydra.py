"""`from_config_dict` builds what Hydra's `instantiate` builds."""

import dataclasses
import enum
import functools
from pathlib import Path
from typing import Any

import attrs
import pytest
import torch
from hydra.utils import instantiate
from omegaconf import MISSING, DictConfig, ListConfig, OmegaConf
from torch import nn

from neuraltypes import Serialization

CALL = "builtins.dict"
RELU = {"_target_": "torch.nn.ReLU"}


class Pooling(enum.Enum):
    MAX = 1


@dataclasses.dataclass
class Inner:
    pooling: Pooling = Pooling.MAX
    sizes: list[int] = dataclasses.field(default_factory=lambda: [1])


@dataclasses.dataclass
class Outer:
    inner: Inner = dataclasses.field(default_factory=Inner)
    folder: Path = Path("runs")
    anything: Any = None


@attrs.define
class Attributed:
    width: int = 2


@dataclasses.dataclass
class LinearConfig:
    _target_: str = "torch.nn.Linear"
    _partial_: bool = True
    in_features: int = MISSING
    out_features: int = 3


def shown(value):
    """The value with the type of each container, which `==` does not compare."""
    if isinstance(value, dict | DictConfig):
        schema = OmegaConf.get_type(value) if isinstance(value, DictConfig) else None
        return type(value), schema if schema is not dict else None, {key: shown(value[key]) for key in value}
    if isinstance(value, list | tuple | ListConfig):
        return type(value), [shown(item) for item in value]
    if isinstance(value, functools.partial):
        return value.func, shown(list(value.args)), shown(value.keywords)
    return (type(value), shown(vars(value))) if dataclasses.is_dataclass(value) else repr(value)


def with_objects(config):
    return OmegaConf.create(config, flags={"allow_objects": True})


@pytest.mark.parametrize("form", [dict, with_objects])
@pytest.mark.parametrize(
    "config",
    [
        {"_target_": "torch.nn.Linear", "in_features": 2, "out_features": 3},
        {"_target_": "torch.nn.Linear", "_args_": [2, 3], "bias": False},
        {"_target_": "torch.nn.Linear", "_args_": (2, 3), "dtype": torch.half},
        {"_target_": "torch.nn.Linear", "_partial_": True, "_args_": [2], "bias": False},
        {"_target_": "torch.nn.Linear", "_partial_": True, "in_features": "???", "bias": False},
        {"_target_": nn.Sequential, "_args_": [{"_target_": nn.ReLU}]},
        {"_target_": "torch.nn.Sequential", "_args_": [RELU, {"_target_": "torch.nn.Dropout", "p": 0.1}]},
        {"_target_": "torch.nn.ModuleList", "modules": [RELU, RELU]},
        {"_target_": "fractions.Fraction.from_float", "f": 0.5},
        {"_target_": CALL, "a": 1, "b": "${a}", "c": {"d": "${..a} and ${.e}", "e": None}},
        {"_target_": CALL, "a": {"b": [RELU, {"c": RELU}]}, "params": 3, "target": "x.y"},
        {"_target_": CALL, "a": RELU | {"_partial_": True}},
        {"_target_": CALL, "a": LinearConfig()},
        {"_target_": CALL, "_recursive_": False, "a": RELU, "b": [RELU]},
        {"_target_": CALL, "a": {"_target_": CALL, "_recursive_": False, "b": RELU}, "c": RELU},
        {"_target_": CALL, "_convert_": "all", "a": {"b": [1, RELU]}, "c": {"_target_": CALL, "d": [1]}},
        {"_target_": CALL, "a": {"_target_": CALL, "_convert_": "object", "b": [1]}, "c": [1]},
        {"_target_": CALL, "a": nn.ReLU(), "b": [nn.GELU]},
    ],
    ids=str,
)
def test_a_target_builds_what_hydra_builds(config, form):
    assert shown(Serialization.from_config_dict(form(config))) == shown(instantiate(form(config)))


@pytest.mark.parametrize("form", [dict, with_objects])
@pytest.mark.parametrize("recursive", [True, False])
@pytest.mark.parametrize("convert", ["none", "partial", "object", "all"])
@pytest.mark.parametrize(
    "value",
    [
        Pooling.MAX,
        Path("a"),
        (1, 2),
        {"a": [Pooling.MAX, Path("a"), (1,)], Pooling.MAX: b"a"},
        Outer(),
        Outer(anything={"a": [Inner()]}),
        Outer(anything=RELU),
        Outer(anything="${width}"),
        [Inner(), {"a": Attributed()}],
    ],
    ids=str,
)
def test_a_value_is_converted_as_hydra_converts_it(value, convert, recursive, form):
    config = {"_target_": CALL, "_convert_": convert, "_recursive_": recursive, "width": 2, "value": value}
    assert shown(Serialization.from_config_dict(form(config))) == shown(instantiate(form(config)))


@pytest.mark.parametrize(
    "config", [LinearConfig, LinearConfig(), OmegaConf.structured(LinearConfig)], ids=type
)
def test_a_structured_config_builds_what_hydra_builds(config):
    assert shown(Serialization.from_config_dict(config)) == shown(instantiate(config))


class Filter(Serialization):
    def __init__(self, taps, window):
        self.got = taps, window


def test_hydra_builds_the_config_that_we_give():
    assert instantiate(Filter([1, 2], window={"a": 1}).to_config_dict()).got == ([1, 2], {"a": 1})
