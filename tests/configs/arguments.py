"""Values of the kinds that constructors are given, models that take them, and a strict comparison."""

import dataclasses
import enum
import functools
import math
from collections import ChainMap, UserDict, defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np
import pydantic
import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn
from torch.nn import functional as F

from neuraltypes import ElementType, NeuralModule, NeuralType


class Pooling(enum.Enum):
    MEAN = 1
    MAX = 2


class Side(enum.StrEnum):
    LEFT = "l"


class Level(enum.IntEnum):
    LOW = 1


class Parts(enum.Flag):
    BIAS = 1
    NORM = 2


class Window(NamedTuple):
    size: object
    step: int = 1


@dataclasses.dataclass
class Options:
    value: object = None
    pooling: Pooling = Pooling.MAX


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


@dataclasses.dataclass
class Doubled:
    width: int
    heads: dataclasses.InitVar[int]

    def __post_init__(self, heads):
        self.width *= 2
        self.head_width = self.width // heads

    @functools.cached_property
    def table(self):
        return torch.zeros(1000, 1000)


@attrs.frozen(cache_hash=True)
class Attributed:
    _value: object
    scale: float = attrs.field(default=1, converter=lambda scale: scale * 2)


class Validated(pydantic.BaseModel, extra="allow"):
    value: object = None
    width: int = pydantic.Field(2, alias="Width")
    _seen: tuple = (1,)


class Sizes(pydantic.RootModel[tuple[int, ...]]): ...


class Box[T](pydantic.BaseModel):
    value: T


IntBox = Box[int]


@dataclasses.dataclass
class Schema:
    width: int = 2
    pooling: Pooling = Pooling.MAX
    folder: Path = Path("runs")
    rates: dict[str, float] = dataclasses.field(default_factory=lambda: {"a": 0.5})
    inner: Options | None = None


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Labels(list):
    def __init__(self, items, blank):
        super().__init__(items)
        self.blank = blank


class Name(str): ...


class Folder(Path): ...


class Swish(nn.Module):
    def forward(self, x):
        return swish(x)


def swish(x, beta=1.0):
    return x * torch.sigmoid(beta * x)


def soft_clip(x, limit=None):
    return swish(x).clamp(max=limit or math.pi).to(torch.half) if x.ndim > 1 else F.relu(x[0])


def announce(x):
    print(x)


class Holder(NeuralModule):
    def __init__(self, value=None, rate=0.25):
        super().__init__()
        self.value, self.rate, self.linear = value, rate, nn.Linear(2, 2)


class Configured(NeuralModule):
    def __init__(self, cfg, depth=1, trainer=None):
        super().__init__()
        self.cfg, self.depth = cfg, depth


def described(value):
    """All that there is to a value, with each type, which `==` does not compare."""
    match value:
        case type() | enum.Enum():
            contents = value
        case torch.Tensor():
            contents = value.dtype, value.shape, value.requires_grad, repr(value.tolist()), vars(value)
        case np.ndarray():
            contents = value.dtype, value.shape, repr(value.tolist())
        case Holder():
            contents = described([value.value, value.rate])
        case nn.CrossEntropyLoss():
            contents = described([value.weight, value.label_smoothing])
        case Path() | NeuralType() | ElementType():
            contents = value
        case functools.partial():
            contents = described([value.func, value.args, value.keywords])
        case pydantic.BaseModel():
            contents = described([dict(value), value.model_fields_set, value.__pydantic_private__])
        case _ if OmegaConf.is_config(value):
            keys = value.keys() if isinstance(value, DictConfig) else range(len(value))
            items = [
                (key, None if OmegaConf.is_missing(value, key) else described(value[key])) for key in keys
            ]
            contents = (
                OmegaConf.get_type(value),
                OmegaConf.is_struct(value),
                OmegaConf.is_readonly(value),
                items,
            )
        case defaultdict():
            contents = value.default_factory, described(dict(value))
        case Mapping() | ChainMap() | UserDict():
            contents = [(described(key), described(item)) for key, item in value.items()]
        case set() | frozenset():
            contents = sorted(map(repr, map(described, value)))
        case list() | tuple() | deque():
            contents = list(map(described, value)), getattr(value, "maxlen", 0), getattr(value, "__dict__", 0)
        case Frozen():
            contents = described(value.value)
        case Attributed():
            contents = described([value._value, value.scale])
        case _ if (
            hasattr(value, "__dict__") and not isinstance(value, str | nn.Module) and not callable(value)
        ):
            contents = described(vars(value))
        case _:
            contents = repr(value)
    return type(value), contents
