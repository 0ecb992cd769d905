"""Each tensor's type and history, for as long as a trace runs."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from neuraltypes.checking.stamps import UNKNOWN, stamp
from neuraltypes.checking.tags import KEY, live_type
from neuraltypes.graph.flow.knowledge import Known, stated_by
from neuraltypes.graph.flow.steps import End


@dataclass(eq=False, slots=True)
class Join:
    """An operation on tensors from several origins. It becomes a step only if its result reaches a port."""

    operation: str
    origins: list["End | Join"]
    end: End | None = None


@dataclass(eq=False, slots=True)
class Flow:
    """A tensor at one moment. It got here from `before`, through an operation or a port."""

    known: Known | None
    origin: End | Join | None
    """The last port on its way."""
    before: "Flow | None" = None
    operation: str | None = None
    declared: bool = False
    """Whether it has just passed a port that gave it this type."""

    def history(self) -> Iterator["Flow"]:
        """Yield this flow and the earlier ones, latest first."""
        flow: Flow | None = self
        while flow is not None:
            yield flow
            flow = flow.before


class Flows:
    """The flow of each tensor. It neither keeps a tensor alive nor leaves a mark on it."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], Flow, int, Any]] = {}

    def set(self, tensor: Tensor, flow: Flow) -> Flow:
        now = UNKNOWN if flow.known is None else stamp(tensor)
        self._entries[id(tensor)] = weakref.ref(tensor), flow, now, tensor.__dict__.get(KEY)
        return flow

    def get(self, tensor: Tensor) -> Flow | None:
        """Return `None` for a tensor that has no tag and does not depend on any port."""
        tag = tensor.__dict__.get(KEY)
        entry = self._entries.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            return tag and self._from_tag(tensor, None)
        _, flow, then, old_tag = entry
        if tag is not old_tag and (tagged := self._from_tag(tensor, flow)):
            return tagged
        if flow.known is not None and (then == UNKNOWN or then != stamp(tensor)):
            return self.set(tensor, Flow(None, flow.origin, flow, "a change through a view"))
        return flow

    def _from_tag(self, tensor: Tensor, before: Flow | None) -> Flow | None:
        """A tag that the trace did not see being set is the user's word, and overrides what was known."""
        tag = live_type(tensor)
        origin = before and before.origin
        return tag and self.set(tensor, Flow(stated_by(tag, tensor.ndim), origin, before, declared=True))
