"""Each tensor's type and history, for as long as the engine runs."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from neuraltypes.checking.arrays import shape_of
from neuraltypes.checking.tags import KEY, live_type
from neuraltypes.graph.flow.tracking.known_types import (
    FEATURES,
    Known,
    Origin,
    Shape,
    new_axis,
    renamed,
    stated_by,
    unknown,
)
from neuraltypes.graph.flow.tracking.steps import End, Join
from neuraltypes.running.writes import storage_of
from neuraltypes.torch_internals.version_counters import stamp

# The traits of a tensor. They are bits, and a result has those of all its operands.
LEARNED = 1
"""It depends on a parameter."""
LOGARITHM = 2
"""A logarithm was taken since the last layer."""
REWEIGHTED = 4
"""Arithmetic followed that logarithm, as in a focal loss."""
REPORTED = 8
"""It has violated a port since the last layer, so its values are not reported as well."""


@dataclass(eq=False, slots=True)
class Flow:
    """What is known about a tensor at one moment. `before` is its state one operation or port earlier."""

    known: Known
    shape: Shape
    traits: int = 0
    probe: Any = None
    """What the rule "not finite" has noted about its values."""
    origin: End | Join | None = None
    """The last port that it passed."""
    before: Flow | None = None
    operation: str | None = None
    suspicions: tuple[Any, ...] = ()
    """The alarms that wait to see what the tensor is used for."""
    declared: bool = False
    """Whether it has just passed a port that gave it this type."""
    location: str | None = None
    """The line of the softmax or sigmoid that made it."""

    def history(self) -> Iterator[Flow]:
        """Yield this flow and the earlier ones, latest first."""
        flow: Flow | None = self
        while flow is not None:
            yield flow
            flow = flow.before

    def is_under(self, suspicion: type) -> bool:
        return any(isinstance(each, suspicion) for each in self.suspicions)

    def retyped(self, known: Known, origin: End | Join | None, declared: bool = False) -> Flow:
        """Return the flow of the same values under another type."""
        return Flow(known, self.shape, self.traits, self.probe, origin, self, None, self.suspicions, declared)

    def operations(self) -> tuple[str, ...]:
        """Return what the tensor has gone through since its origin."""
        flow, operations = self, []
        while flow.operation and flow.before and flow.origin is flow.before.origin:
            operations.append(flow.operation)
            flow = flow.before
        return tuple(reversed(operations))

    def producer(self) -> tuple[End | None, tuple[str, ...]]:
        """Return the port that gave the tensor its type, and the operations since.

        If only operations gave it the type, it is the first port after them, or else the last one before.
        """
        operations: list[str] = []
        passed: End | None = None
        for flow in self.history():
            origin = flow.origin.end if isinstance(flow.origin, Join) else flow.origin
            if flow.declared:
                return origin, tuple(reversed(operations))
            if flow.known.elements is None and not flow.known.is_named:
                operations += reversed(self.operations()) if flow is self else ()
                return passed or origin, tuple(reversed(operations))
            if flow.operation:
                operations.append(flow.operation)
            elif origin and origin.side == "output":
                passed = origin
        return passed, tuple(reversed(operations))


def sizes_of(tensor: Tensor) -> Shape:
    """Return the shape of any tensor. A nested one has `None` for a ragged size, and a lazy one no axes."""
    try:
        return tensor.shape
    except RuntimeError:
        return () if is_lazy(tensor) else tuple(shape_of(tensor) or ())


@functools.lru_cache(maxsize=1024)
def _weights(shape: Shape) -> Flow:
    return Flow(Known((FEATURES,) * len(shape)), shape, LEARNED)


class Flows:
    """The flow of each tensor. It neither keeps a tensor alive nor sets an attribute on it.

    Parameters have no entry: all that is known about one follows from its shape.
    """

    def __init__(self, probe: Callable[[Tensor], Any]) -> None:
        self._probe = probe
        self._entries: dict[int, tuple[weakref.ref[Tensor], Flow, int, Any]] = {}
        # Version counters miss writes to inference tensors and through `.data`. These go by storage.
        self._writes: Counter[int | None] = Counter()

    def clear(self) -> None:
        self._entries.clear()
        self._writes.clear()

    def forget(self, tensor: Tensor) -> None:
        self._entries.pop(id(tensor), None)

    def stamp(self, tensor: Tensor) -> int:
        """Return a number that changes when the tensor, or a view of it, is changed in place."""
        return stamp(tensor) + self._writes.get(storage_of(tensor), 0) if self._writes else stamp(tensor)

    def note_write(self, tensor: Tensor) -> None:
        """Record an in-place change, so that the stamps of all views of the tensor change too."""
        self._writes[storage_of(tensor)] += 1

    def set(self, tensor: Tensor, flow: Flow) -> Flow:
        if type(tensor) is Tensor or not isinstance(tensor, Parameter):  # The second test is slow.
            tag = getattr(tensor, KEY, None)
            self._entries[id(tensor)] = weakref.ref(tensor), flow, self.stamp(tensor), tag
        return flow

    def get(self, tensor: Tensor) -> Flow:
        entry, shape = self._entries.get(id(tensor)), sizes_of(tensor)
        if entry is None or entry[0]() is not tensor or entry[1].shape != shape:
            if type(tensor) is Parameter or (type(tensor) is not Tensor and isinstance(tensor, Parameter)):
                return _weights(shape)
            traits = LEARNED if tensor.requires_grad else 0
            flow = Flow(unknown(len(shape), Origin.LEADING), shape, traits, self._probe(tensor))
            return self.set(tensor, self._from_tag(tensor, flow) or flow)
        _, flow, then, tag = entry
        if getattr(tensor, KEY, None) is not tag and (tagged := self._from_tag(tensor, flow)):
            return self.set(tensor, tagged)
        if then != self.stamp(tensor):
            known, traits = overwritten(flow.known), flow.traits | LEARNED * tensor.requires_grad
            changed = Flow(known, shape, traits, flow.probe, flow.origin, flow, "a change through a view")
            return self.set(tensor, changed)
        return flow

    def _from_tag(self, tensor: Tensor, flow: Flow) -> Flow | None:
        """A tag that the engine did not set comes from the user, and overrides what was known."""
        tag = live_type(tensor)
        if tag is None:
            return None
        return flow.retyped(renamed(stated_by(tag, len(flow.shape)), flow.known), flow.origin, declared=True)


def overwritten(known: Known) -> Known:
    """Return what is still known about a tensor after some of its elements were set."""
    axes = (new_axis() if axis.origin is Origin.COPIES else axis for axis in known.axes)
    return Known(tuple(axes), computed=True)
