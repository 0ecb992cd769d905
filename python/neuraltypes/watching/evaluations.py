"""Notices the first evaluation pass, whenever it comes, at no cost to the steps before it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from torch import nn

from neuraltypes.torch_internals.call_events import Subscription, on_calls
from neuraltypes.watching.watch_report import WatchReport

_SWITCHES = nn.Module.eval.__code__, nn.Module.train.__code__

_ATTEMPTS = 4
"""How often one module's `eval()` opens a window. A program may call it only to freeze a batch norm."""

_MOST_OTHERS = 4
"""How many windows open for modules that no optimizer trains, such as a moving average of the model."""


class Evaluations:
    """Calls `starting` at each `eval()`, until a model that is being trained has been evaluated."""

    def __init__(self, report: WatchReport, trained: set[int], starting: Callable[[], bool]) -> None:
        self._report, self._trained, self._starting = report, trained, starting
        self._subscriptions: list[Subscription] = []
        self._attempts: dict[int, int] = {}
        """The attempts that are left, by the `id` of the module."""
        self._others = self._trained_before = 0
        self._last_switch = -2
        self._is_done = False

    @contextmanager
    def awaited(self) -> Iterator[None]:
        if not self._is_done:
            self._subscriptions = [
                on_calls(nn.Module.eval.__code__, self._evaluating),
                on_calls(nn.Module.train.__code__, self._switching),
            ]
        try:
            yield
        finally:
            self._unsubscribe()

    def is_first(self, model: nn.Module) -> bool:
        """Record a watched call of `model`, and tell whether it starts the first evaluation."""
        if model.training or self._is_done or not self._is_trained(model):
            return False
        self._is_done = True
        self._unsubscribe()
        return True

    def _switching(self, frame: FrameType) -> None:
        """Handle `train(False)`. If a loop calls `train` at every step, unsubscribe to keep steps cheap."""
        is_inner = frame.f_back is not None and frame.f_back.f_code in _SWITCHES
        if not is_inner and frame.f_locals["mode"] is False:
            self._evaluating(frame)
        steps = self._report.steps
        if steps == self._last_switch + 1 > 1 and len(self._subscriptions) > 1:
            self._subscriptions.pop().remove()
        self._last_switch = steps

    def _evaluating(self, frame: FrameType) -> None:
        if self._trained_before != len(self._trained):
            self._trained_before = len(self._trained)
            self._attempts.clear()
        module = frame.f_locals["self"]
        if (left := self._attempts.get(id(module), _ATTEMPTS)) == 0:
            return
        if self._is_trained(module):
            self._attempts[id(module)] = left - 1
            self._starting()
        else:
            self._attempts[id(module)] = 0
            self._others += self._others < _MOST_OTHERS and self._starting()

    def _is_trained(self, module: nn.Module) -> bool:
        return bool(self._trained) and any(id(each) in self._trained for each in module.parameters())

    def _unsubscribe(self) -> None:
        while self._subscriptions:
            self._subscriptions.pop().remove()
