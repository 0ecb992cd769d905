"""Notices the first evaluation pass, whenever it comes, at no cost to the steps before it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from torch import nn

from neuraltypes.torch_internals.call_events import Subscription, on_calls
from neuraltypes.watching.watch_report import WatchReport

_ATTEMPTS = 4
"""How often `eval()` may open a window in which no evaluation follows, as when it freezes a batch norm."""


class Evaluations:
    """Calls `starting` when a model that is being trained is put in evaluation mode, until it has run so."""

    def __init__(self, report: WatchReport, trained: set[int], starting: Callable[[], bool]) -> None:
        self._report, self._trained, self._starting = report, trained, starting
        self._subscriptions: list[Subscription] = []
        self._untrained: dict[int, int] = {}
        """For the `id` of each module that had no trained parameter, how many there were at the time."""
        self._attempts = _ATTEMPTS
        self._last_switch = -2
        self._has_run_a_model = False

    @contextmanager
    def awaited(self) -> Iterator[None]:
        if self._attempts:
            self._subscriptions = [
                on_calls(nn.Module.eval.__code__, self._evaluating),
                on_calls(nn.Module.train.__code__, self._switching),
            ]
        try:
            yield
        finally:
            self._unsubscribe()

    def is_first(self, model: nn.Module) -> bool:
        """Take note of a watched call of `model`, and tell whether it starts the first evaluation."""
        self._has_run_a_model = True
        if model.training or not self._attempts or not self._is_trained(model):
            return False
        self._attempts = 0
        self._unsubscribe()
        return True

    def _switching(self, frame: FrameType) -> None:
        """`train` runs for each submodule. A loop that calls it at every step is left with `eval` alone."""
        if frame.f_locals["mode"] is False:
            self._evaluating(frame)
        steps = self._report.steps
        if steps == self._last_switch + 1 > 1 and len(self._subscriptions) > 1:
            self._subscriptions.pop().remove()
        self._last_switch = steps

    def _evaluating(self, frame: FrameType) -> None:
        is_awaited = not self._has_run_a_model or self._is_trained(frame.f_locals["self"])
        if is_awaited and self._starting():
            self._attempts -= 1
            if self._attempts <= 0:
                self._unsubscribe()

    def _is_trained(self, module: nn.Module) -> bool:
        if not self._trained or self._untrained.get(id(module)) == len(self._trained):
            return False
        if any(id(each) in self._trained for each in module.parameters()):
            return True
        if len(self._untrained) < 10_000:
            self._untrained[id(module)] = len(self._trained)
        return False

    def _unsubscribe(self) -> None:
        while self._subscriptions:
            self._subscriptions.pop().remove()
