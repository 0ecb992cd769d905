"""`tensor.neural_type`: the type that a checked function gave to a tensor, for as long as it holds."""

import functools
import sys
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from neuraltypes.checking.checksums import FIRST_CALLS, Allowance, Checksum, Proof, checksum_of, is_exposed
from neuraltypes.torch_internals.dynamo_frames import at_trace_time, never_compiled, not_compiled_itself
from neuraltypes.torch_internals.execution_state import storage_of
from neuraltypes.torch_internals.unversioned_writes import on_collectives, on_exports
from neuraltypes.torch_internals.version_counters import UNKNOWN, stamp
from neuraltypes.types.axes import AxisKind
from neuraltypes.types.neural_type import NeuralType

KEY = "_neural_tag"
"""Where the tag is in a tensor's `__dict__`."""
_STALE_UNTIL = "_neural_tags_stale_until"
"""An attribute of a storage: the tags that its tensors got up to this `clock` time are stale."""

clock = array("Q", [0])
"""Counts the calls that have set tags. A call reads it when it starts, to know which tags are older."""


class Tag(NamedTuple):
    """What a tensor keeps behind `neural_type`. `csrc/tags.h` reads these fields by position."""

    neural_type: Any
    stamp: int
    """The tensor's stamp when it was tagged. Under any other, the tag is stale."""
    counts: bool = True
    """Whether a port may reject it: not if it is no `NeuralType`, or was passed through as another type."""
    time: int = 0
    """The `clock` when the tensor was tagged."""
    thread: int = 0
    """The thread that tagged it."""
    proofs: tuple[Proof, ...] = ()
    """If the stamp could miss a change, the tag counts only while one of these holds."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default `torch.load` takes an OrderedDict, with or without this package installed.
        return OrderedDict, ()


# Reading


def live_type(tensor: Tensor) -> NeuralType | None:
    """Return the tensor's type, if it has one that a port may reject. This may wait for its device."""
    tag = tensor.__dict__.get(KEY)
    if type(tag) is not Tag or not tag.counts or tag.stamp != stamp(tensor):
        return None
    if tag.proofs:
        now = checksum_of(tensor)
        holds = any(proof.holds(now) for proof in tag.proofs)
    else:
        stale_until = getattr(storage_of(tensor), _STALE_UNTIL, -1)
        holds = tag.stamp != UNKNOWN and tag.time > stale_until and not is_exposed(tensor)
    return tag.neural_type if holds else None


def rejected_type(tensor: Tensor, port: NeuralType) -> NeuralType | None:
    """Return the tensor's type if `port` rejects it. Only a tensor that is about to fail is waited for."""
    tag = getattr(tensor, KEY, None) if type(tensor) is Tensor else tensor.__dict__.get(KEY)
    if type(tag) is not Tag or tag.neural_type is port or not tag.counts or accepts(port, tag.neural_type):
        return None
    return live_type(tensor)


@functools.lru_cache(maxsize=1024)
def accepts(port: NeuralType, tag: NeuralType) -> bool:
    """`port.accepts(tag)`, remembered."""
    return port.accepts(tag)


@functools.lru_cache(maxsize=1024)
def says_no_more(declared: NeuralType, tag: NeuralType) -> bool:
    """Tell whether `declared` is at least as general as `tag`, so that a tensor may keep that tag."""
    # NeMo's "any" axis fits every `spec`, but no axis of a known kind in NeMo's own spelling.
    vague = not tag.strict and any(axis.kind is AxisKind.Any for axis in tag.axes or ())
    return accepts(declared, tag) and not (vague and declared.strict and declared.axes is not None)


# Writing


def tag_outputs(
    outputs: Iterable[tuple[Tensor, int, NeuralType]],
    seen: dict[int, int],
    started: int,
    allowance: Allowance,
    input_checksums: Mapping[int, Checksum | None] | None = None,
) -> None:
    """Tag the outputs of a call, which have all passed. Its twin is `Tagger` in `csrc/tags.h`.

    Args:
        outputs: Each tensor with its stamp and its declared type.
        seen: The stamps of the tensors that the call has come across, by address. The outputs are added.
        started: The `clock` when the call began.
        allowance: The checksums that the function may still take.
        input_checksums: Those of the arguments that have no version, by address.
    """
    time, thread = clock[0] + 1, get_ident()
    clock[0] = time
    checksums = len(input_checksums) if input_checksums else 0
    for tensor, now, declared in outputs:
        # Reading `__dict__` would build it, which is slow. It is needed only where a subclass may intercept.
        is_exact, address = type(tensor) is Tensor, id(tensor)
        old: Any = getattr(tensor, KEY, None) if is_exact else tensor.__dict__.get(KEY)
        if type(old) is not Tag or old[1] != now:
            old = None
        # Other code already holds an argument, a parameter, or a tensor that was tagged outside this call.
        passed_through = (
            seen.get(address) == now
            or (old is not None and (old[3] <= started or old[4] != thread))
            or (not is_exact and isinstance(tensor, Parameter))
        )
        proofs: tuple[Proof, ...] = ()
        if (now == UNKNOWN or allowance.probing) and allowance.wants(tensor, now):
            checksums += 1
            before = input_checksums.get(address) if input_checksums else None
            if (before or not passed_through) and (after := checksum_of(tensor)):
                proofs = (Proof(after, before),)
        seen[address] = now
        if old is not None and old[0] is declared and old[2] and not proofs:
            continue
        tag = tuple.__new__(Tag, (declared, now, True, time, thread, proofs))  # Faster than `Tag(...)`.
        if passed_through:
            tag = _passed_through(old, tag)
        if is_exact:
            setattr(tensor, KEY, tag)
        else:
            tensor.__dict__[KEY] = tag
    if checksums or allowance.probing:
        allowance.charge(checksums)


def _passed_through(old: Tag | None, new: Tag) -> Tag:
    """Return the tag for an output that other code already holds."""
    if old is not None and old.counts:
        if old.neural_type is new.neural_type:
            return old._replace(proofs=(*old.proofs[:FIRST_CALLS], *new.proofs))
        if says_no_more(new.neural_type, old.neural_type):
            return old
    if new.proofs:  # They will tell whether the function changed it.
        return new if old is None else new._replace(time=old.time, thread=old.thread)
    # The other holders still use it as its old type, so both types are right and neither may reject it.
    if old is None:
        return new._replace(counts=False)
    return old._replace(counts=False, neural_type=(new if new.stamp == UNKNOWN else old).neural_type)


# Writes that do not move the version


def _expire_tags(tensor: Tensor, until: int) -> None:
    """Expire the tags of all tensors that share this one's storage, such as its views."""
    if (storage := storage_of(tensor)) is not None and until > getattr(storage, _STALE_UNTIL, 0):
        setattr(storage, _STALE_UNTIL, until)


def _before_collective(tensor: Tensor) -> None:
    """Treat the write as any change in place, which leaves only a `neural_type` that is no `NeuralType`."""
    _expire_tags(tensor, clock[0])
    if isinstance(getattr(vars(tensor).get(KEY), "neural_type", None), NeuralType):
        vars(tensor).pop(KEY, None)


on_collectives(_before_collective)
on_exports(functools.partial(_expire_tags, until=sys.maxsize))  # The other library may write at any time.


# The property


@never_compiled
def _get(tensor: Tensor) -> Any:
    tag = tensor.__dict__.get(KEY)
    if type(tag) is Tag and (not isinstance(tag.neural_type, NeuralType) or _is_current(tag, tensor)):
        return tag.neural_type
    raise AttributeError("this tensor has no neural_type: it was never tagged, or has since been changed")


def _is_current(tag: Tag, tensor: Tensor) -> bool:
    if tag.stamp != stamp(tensor):
        return False
    if not (tag.proofs and tensor.is_cpu):  # Reading a tag must never wait for a GPU.
        return True
    now = checksum_of(tensor)
    return now is None or any(proof.after.matches(now) for proof in tag.proofs)


@never_compiled
def set_tag(tensor: Tensor, value: Any) -> None:
    """Do what `tensor.neural_type = value` does."""
    now, counts = stamp(tensor), isinstance(value, NeuralType)
    checksum = checksum_of(tensor) if counts and (now == UNKNOWN or is_exposed(tensor)) else None
    clock[0] += 1
    proofs = () if checksum is None else (Proof(checksum),)
    tensor.__dict__[KEY] = Tag(value, now, counts, clock[0], get_ident(), proofs)


@not_compiled_itself
def _set(tensor: Tensor, value: Any) -> None:
    if torch.compiler.is_dynamo_compiling():  # From torch 2.16, Dynamo traces a property's setter.
        at_trace_time(_assign, tensor, value)
    else:
        set_tag(tensor, value)


def _assign(tracer: Any, tensor: Any, value: Any) -> None:
    tracer.assign(tensor, "neural_type", value)


def _delete(tensor: Tensor) -> None:
    if torch.compiler.is_dynamo_compiling():  # Dynamo can replay an assignment, but not a deletion.
        tensor.neural_type = None  # type: ignore[attr-defined]
    else:
        tensor.__dict__.pop(KEY, None)  # A compiled graph may delete a tag that only its trace had.


# It is a property, so that a type which a user assigns is wrapped in a `Tag` too.
Tensor.neural_type = property(_get, _set, _delete)  # type: ignore[attr-defined]
