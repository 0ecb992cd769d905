"""`plain=True` checks the annotations that declare no array. beartype is the oracle."""

import collections
import enum
import io
import os
import pathlib
import re
import types
import typing
from collections import abc
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, NewType, Protocol, TypedDict, TypeVar

import numpy as np
import numpy.typing as npt
import pytest
import torch
from beartype import BeartypeConf
from beartype.door import is_bearable
from jaxtyping import Float
from probes import FAIL, PASS, assert_verdict, rejection
from torch import Tensor, nn, zeros

from neuraltypes import typecheck


def plainly(annotation):
    def echo(x):
        return x

    echo.__annotations__ = {"x": annotation, "return": annotation}
    return typecheck(echo, plain=True)


class Colour(enum.Enum):
    RED, BLUE = 1, 2


class Point(NamedTuple):
    x: int
    y: int


@dataclass
class Config:
    width: int


class Box[T]: ...


@typing.runtime_checkable
class Closes(Protocol):
    def close(self): ...


class Encodes(Protocol):
    def encode(self): ...


class Options(TypedDict):
    rate: float


type Numbers = list[int]
type Both[T] = tuple[T, T]
type Json = int | str | list[Json] | dict[str, Json]

# No container mixes kinds of items, since beartype looks at one item only.
VALUES = [
    *(None, True, 1, 2, 0.5, 1j, "a", "b", b"a", np.int64(1), np.float64(1), Colour.RED, Colour.BLUE),
    *([], [1], ["a"], [[1]], [None], (), (1,), (1, 2), ("a", "b"), {1}, frozenset("a"), range(2)),
    *({}, {"a": 1}, {1: "a"}, {"a": [1]}, collections.OrderedDict(a=1), collections.deque([1])),
    *(Point(1, 2), Config(1), Box(), int, bool, nn.Linear, len, nn.ReLU(), pathlib.Path(), io.StringIO()),
    *(zeros(1), nn.Parameter(zeros(1)), np.zeros(1), torch.float32, torch.device("cpu"), torch.Size([1])),
    *(slice(1), re.compile("a"), types, ...),
]
ANNOTATIONS = [
    *(None, bool, int, float, complex, str, bytes, object, Any, Colour, Point, Config, Box, Box[int], Closes),
    *(Tensor, nn.Parameter, nn.Module, np.ndarray, torch.dtype, torch.device, torch.Size, slice, os.PathLike),
    *(
        int | None,
        int | str,
        typing.Optional[list[int]],
        list[int] | tuple[int, ...],
        Tensor | float,
        int | Any,
    ),
    *(Literal["a"], Literal["a", 2] | None, Literal[Colour.RED], Literal["a"] | list[Literal["a"]]),
    *(list, list, list[int], list[str], list[list[int]], list[int | None], list[Any]),
    *(tuple, tuple, tuple[()], tuple[int], tuple[int, str], tuple[int, ...], tuple[Any, Any]),
    *(set[int], frozenset[str], collections.deque[int], abc.Collection[object], abc.Sized, typing.Hashable),
    *(dict, dict, dict[str, int], dict[str, Any], dict[str, list[int]], abc.Mapping[int, str]),
    *(collections.OrderedDict[str, int], abc.MutableMapping[str, int], abc.Iterator[int], abc.Iterable),
    *(abc.Callable, typing.Callable, abc.Callable[[int], int], abc.Callable[..., Any] | None),
    *(type, type[int], type[nn.Module], type[int | nn.Module], type[Any], re.Pattern[str], types.ModuleType),
    *(TypeVar("Free"), TypeVar("Bound", bound=int), typing.AnyStr, NewType("Id", int), typing.LiteralString),
    *(Annotated[int, "metres"], Numbers, Both[int], types.EllipsisType, typing.SupportsIndex),
]


@pytest.mark.filterwarnings("ignore::beartype.roar.BeartypeDecorHintPep585DeprecationWarning")
@pytest.mark.parametrize("annotation", ANNOTATIONS, ids=str)
def test_the_verdicts_are_those_of_beartype(annotation):
    function, ours, theirs = plainly(annotation), [], []
    for value in VALUES * 2:
        theirs.append((value, is_bearable(value, annotation, conf=BeartypeConf(is_pep484_tower=True))))
        try:
            ours.append((function(value), PASS))
        except TypeError:
            ours.append((value, FAIL))
    assert not [mine for mine, other in zip(ours, theirs, strict=True) if mine[1] != other[1]]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Encodes, "a"),
        (typing.TextIO, io.StringIO()),
        (typing.IO[str], io.StringIO()),
        (typing.Self, 1),
        (typing.NoReturn, 1),
        (Options, {"rate": 1}),
        (torch.LongTensor, zeros(1, dtype=torch.int32)),
        (npt.NDArray[np.float32], np.zeros(1, np.float32)),
        (npt.ArrayLike, [[1.0]]),
        (npt.DTypeLike, "float32"),
        (torch.types.Device, "cpu"),
        (torch.types.Number, 1),
        (abc.Sequence[str], "text"),
        (abc.Sequence[int], torch.Size([1])),
        (tuple[int, ...], torch.Size([1])),
        (abc.Iterable[Tensor], zeros(2)),
        (abc.Iterable[str], {"a": 1}),
        (abc.Iterable[tuple[str, int]], {"a": 1}.items()),
        (collections.Counter[str], collections.Counter("a")),
        (type[Encodes], str),
        (type[Config], Config),
        (type[list[int]], list),
        (Json, {"a": [1, {"b": "c"}]}),
        (3, "an annotation that is no type"),
    ],
    ids=lambda value: re.sub(" at 0x.*", "", str(value)),
)
def test_a_correct_value_passes(annotation, value):
    assert_verdict(PASS, plainly(annotation), value)


@pytest.mark.parametrize(
    ("annotation", "value", "problem"),
    [
        (int, "3", "'x' is of type str, not int"),
        (int, None, "'x' is None, but is not optional"),
        (list[int], [1] * 99 + ["a"], "'x[99]' is of type str, not int"),
        (dict[str, int], {"a": 1, 2: 1}, "'x' has the key 2, which is not str"),
        (tuple[int, int], (1,), "'x' has 1 item, not 2"),
        (Literal["sum"], "mean", "'x' is 'mean', which is not among the allowed values"),
        (Float[Tensor, "n"] | Literal["auto"], "oops", "'x' is 'oops', which is not among"),
        (type[nn.Module], int, "'x' is the class int, not type[Module]"),
        (Json, {"a": [1, 0.5]}, "\"x['a'][1]\" fits no arm"),
    ],
    ids=str,
)
def test_the_error_says_what_is_wrong(annotation, value, problem):
    assert problem in str(rejection(plainly(annotation), value))


def test_an_iterator_is_not_used_up():
    assert list(plainly(abc.Iterable[int])(iter([1, 2]))) == [1, 2]


def test_a_list_that_contains_itself_passes():
    cycle = [1]
    cycle.append(cycle)
    assert_verdict(PASS, plainly(Json), cycle)


def test_without_the_option_only_arrays_are_checked():
    @typecheck
    def function(x: Float[Tensor, "..."], count: int): ...

    assert_verdict(PASS, function, zeros(1), "3")


@pytest.mark.parametrize(("mode", "verdict"), [("sum", PASS), ("max", FAIL), (1, FAIL)])
def test_compiled_code_checks_them_and_takes_a_symbolic_size_for_a_number(mode, verdict, compiler):
    @typecheck(plain=True)
    def pool(
        x: Tensor, length: int, scale: float, shape: tuple[int, ...], mode: Literal["sum", "mean"]
    ) -> Tensor:
        return x.sum() * scale / length

    compiled = compiler(lambda x, mode: pool(x, x.shape[0], x.shape[0] / 2, x.shape, mode), dynamic=True)
    compiled(zeros(3), "mean")
    assert_verdict(verdict, compiled, zeros(4), mode)
