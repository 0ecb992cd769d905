"""`tensor.neural_type`: the type that a checked function gave to a tensor, for as long as it holds."""

import functools
from array import array
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from neuraltypes.torch_internals.dynamo_frames import at_trace_time, never_compiled, not_compiled_itself
from neuraltypes.torch_internals.version_counters import UNKNOWN, stamp
from neuraltypes.types.neural_type import NeuralType

KEY = "_neural_tag"
"""Where the tag is in a tensor's `__dict__`."""

clock = array("Q", [0])
"""Counts the tags that have been set, by either walk. If it stood still during a call, every tag is older."""


class Tag(NamedTuple):
    neural_type: Any
    stamp: int
    """The tensor's stamp when it was tagged. Under any other, the tag is stale."""
    counts: bool = True
    """False for a foreign value, and for a tensor that was since handed on unchanged as another type."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default `torch.load` takes an OrderedDict, with or without this package installed.
        return OrderedDict, ()


def live_type(tensor: Tensor) -> NeuralType | None:
    """Return the tensor's type, if it has one that a port may reject."""
    tag = tensor.__dict__.get(KEY)
    if type(tag) is Tag and tag.counts and tag.stamp != UNKNOWN and tag.stamp == stamp(tensor):
        live: NeuralType = tag.neural_type
        return live
    return None


def tag_output(tensor: Tensor, now: int, declared: NeuralType, seen: dict[int, int], older: bool) -> None:
    """Tag an output that has passed, and whose stamp is `now`.

    `seen` has the stamps of the tensors that the call has come across. If `older`, a tag that the tensor
    has is from before the call.
    """
    attributes, address = tensor.__dict__, id(tensor)
    tag: Any = attributes.get(KEY)
    live = type(tag) is Tag and tag[1] == now
    if live and tag[0] is declared and tag[2]:
        pass
    elif (
        (live and older)
        or seen.get(address) == now
        or (type(tensor) is not Tensor and isinstance(tensor, Parameter))
    ):
        # Others hold this very tensor under its old type, so now either type is right.
        attributes[KEY] = Tag(tag[0] if live else declared, now, False)
    else:
        attributes[KEY] = tuple.__new__(Tag, (declared, now, True))  # Spares the frame of `Tag.__new__`.
        clock[0] += 1
    seen[address] = now


@functools.lru_cache(maxsize=1024)
def accepts(port: NeuralType, tag: NeuralType) -> bool:
    """`port.accepts(tag)`, remembered."""
    return port.accepts(tag)


@never_compiled
def _get(tensor: Tensor) -> Any:
    tag = tensor.__dict__.get(KEY)
    if type(tag) is Tag and (tag.stamp == stamp(tensor) or not isinstance(tag.neural_type, NeuralType)):
        return tag.neural_type
    raise AttributeError("this tensor has no neural_type: it was never tagged, or has since been changed")


@never_compiled
def set_tag(tensor: Tensor, value: Any) -> None:
    """Do what `tensor.neural_type = value` does."""
    tensor.__dict__[KEY] = Tag(value, stamp(tensor), isinstance(value, NeuralType))
    clock[0] += 1


@not_compiled_itself
def _set(tensor: Tensor, value: Any) -> None:
    if torch.compiler.is_dynamo_compiling():  # From torch 2.16 it looks inside a setter.
        at_trace_time(_assign, tensor, value)
    else:
        set_tag(tensor, value)


def _assign(tracer: Any, tensor: Any, value: Any) -> None:
    tracer.assign(tensor, "neural_type", value)


def _delete(tensor: Tensor) -> None:
    if torch.compiler.is_dynamo_compiling():  # It can replay an assignment, but not this.
        tensor.neural_type = None  # type: ignore[attr-defined]
    else:
        tensor.__dict__.pop(KEY, None)  # A compiled graph may delete a tag that only its trace had.


# A property, so that a tag which a user sets is stamped too, and so that no pickle ever holds a type.
Tensor.neural_type = property(_get, _set, _delete)  # type: ignore[attr-defined]
