"""Each tensor's type and history, for as long as a trace runs."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from neuraltypes.checking.tags import KEY, live_type
from neuraltypes.graph.flow.known_types import Known, stated_by
from neuraltypes.graph.flow.steps import End
from neuraltypes.running.writes import storage_of
from neuraltypes.torch_internals.version_counters import stamp
from neuraltypes.types.elements import ElementType

_PLAIN = frozenset({int, float, bool, str, type(None)})


@dataclass(eq=False, slots=True)
class Join:
    """An operation on tensors from several origins. It becomes a step only if its result reaches a port."""

    operation: str
    origins: list[End | Join]
    end: End | None = None


@dataclass(eq=False, slots=True)
class Flow:
    """A tensor at one moment. It got here from `before`, through an operation or a port."""

    known: Known | None
    origin: End | Join | None
    """The last port on its way."""
    before: Flow | None = None
    operation: str | None = None
    declared: bool = False
    """Whether it has just passed a port that gave it this type."""

    @property
    def elements(self) -> ElementType | None:
        return self.known.elements if self.known else None

    def history(self) -> Iterator[Flow]:
        """Yield this flow and the earlier ones, latest first."""
        flow: Flow | None = self
        while flow is not None:
            yield flow
            flow = flow.before


class Flows:
    """The flow of each tensor. It neither keeps a tensor alive nor leaves a mark on it."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], Flow, int, Any]] = {}
        # Torch's own count of changes misses those to inference tensors and those made through `.data`.
        self._writes: Counter[int | None] = Counter()

    def stamp(self, tensor: Tensor) -> int:
        """Return a number that changes when the tensor, or a view of it, is changed in place."""
        version = 0 if tensor.is_inference() else stamp(tensor)
        return version + self._writes[storage_of(tensor)] if self._writes else version

    def set(self, tensor: Tensor, flow: Flow) -> Flow:
        now = 0 if flow.known is None else self.stamp(tensor)
        self._entries[id(tensor)] = weakref.ref(tensor), flow, now, tensor.__dict__.get(KEY)
        return flow

    def set_result(self, tensor: Tensor, flow: Flow) -> None:
        """Set the flow of an operation's result. If it changes an old tensor's meaning, views lose theirs."""
        entry = self._entries.get(id(tensor))
        if entry and entry[0]() is tensor and not (flow.elements and flow.elements is entry[1].elements):
            self._writes[storage_of(tensor)] += 1
        self.set(tensor, flow)

    def get(self, tensor: Tensor) -> Flow | None:
        """Return `None` for a tensor that has no tag and does not depend on any port."""
        tag = tensor.__dict__.get(KEY)
        entry = self._entries.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            return None if tag is None else self._from_tag(tensor, None)
        _, flow, then, old_tag = entry
        if tag is not old_tag and (tagged := self._from_tag(tensor, flow)):
            return tagged
        if flow.known is not None and then != self.stamp(tensor):
            return self.set(tensor, Flow(None, flow.origin, flow, "a change through a view"))
        return flow

    def among(self, arguments: Iterable[Any]) -> list[Flow]:
        """Return the flows of the arguments of a torch function, which takes tensors bare or in a list."""
        flows = []
        for argument in arguments:
            if type(argument) in _PLAIN:
                continue
            for item in argument if isinstance(argument, (list, tuple)) else (argument,):
                if isinstance(item, Tensor) and (flow := self.get(item)):
                    flows.append(flow)
        return flows

    def _from_tag(self, tensor: Tensor, before: Flow | None) -> Flow | None:
        """A tag that the trace did not see being set is the user's word, and overrides what was known."""
        tag = live_type(tensor)
        if tag is None:
            return None
        origin = before.origin if before else None
        return self.set(tensor, Flow(stated_by(tag, tensor.ndim), origin, before, declared=True))
