"""Counts the optimizer steps that run inside compiled functions, where hooks are compiled away."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType

from torch.optim import Optimizer

from neuraltypes.torch_internals.call_events import Subscription, on_calls
from neuraltypes.torch_internals.compiled_regions import COMPILED_CALL, compiled_call_around, function_of
from neuraltypes.watching.watch_report import WatchReport


class CompiledSteps:
    """Learns in eager steps which compiled functions step an optimizer, and then counts their calls."""

    def __init__(self, report: WatchReport, stepped: Callable[[Optimizer], None]) -> None:
        self._report, self._stepped = report, stepped
        self._optimizers: dict[int, weakref.ref[Optimizer]] = {}
        self._subscription: Subscription | None = None
        self._steps_before = 0
        self._ending: FrameType | None = None
        self.afterwards: Callable[[], None] | None = None
        """Runs when the current step's compiled call returns. Before torch 2.16, hooks run inside it."""

    @property
    def is_inside(self) -> bool:
        """Whether compiled code may still run before the current call returns."""
        return compiled_call_around(sys._getframe()) not in (None, self._ending)

    def learn(self, optimizer: Optimizer) -> None:
        """Remember the compiled function that this eager step runs in, if there is one."""
        if call := compiled_call_around(sys._getframe()):
            self._optimizers[id(function_of(call))] = weakref.ref(optimizer)
            self._subscription = self._subscription or on_calls(COMPILED_CALL, self._starts, self._ends)

    def close(self) -> None:
        subscription, self._subscription = self._subscription, None
        if subscription:
            subscription.remove()

    def _starts(self, frame: FrameType) -> None:
        if id(function_of(frame)) in self._optimizers:
            self._steps_before, self.afterwards = self._report.steps, None

    def _ends(self, frame: FrameType) -> None:
        known = self._optimizers.get(id(function_of(frame)))
        if known and (optimizer := known()) is not None:
            self._ending = frame
            try:
                if self._report.steps == self._steps_before:
                    self._stepped(optimizer)
                elif self.afterwards:
                    self.afterwards()
            finally:
                self._ending = None
