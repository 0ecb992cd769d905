"""Connects a program's events to the schedule, the engine and the rules of the loop."""

import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from neuraltypes.running.text import is_users
from neuraltypes.torch_internals.autograd_engine import is_in_backward
from neuraltypes.torch_internals.call_events import Subscription, on_calls, on_lines
from neuraltypes.torch_internals.dynamo_frames import never_compiled
from neuraltypes.watching.compiled_steps import CompiledSteps
from neuraltypes.watching.evaluations import Evaluations
from neuraltypes.watching.loop_rules import LoopRules
from neuraltypes.watching.schedule import FIRST_STEP, START, STEP, Budget, Limits, Schedule
from neuraltypes.watching.watch_report import WatchReport
from neuraltypes.watching.window import Window


class EnoughSteps(BaseException):
    """Ends a program after its last step. A trainer that retries after an `Exception` does not catch it."""


class Watcher:
    """Opens and closes the windows in which a program is watched. Between them, it only counts steps."""

    def __init__(self, report: WatchReport, compiled: bool, last_step: int | None) -> None:
        self.report, self.thread, self.last_step = report, threading.get_ident(), last_step
        self._compiled = compiled
        self._schedule, self._rules = Schedule(), LoopRules(report)
        self._evaluations = Evaluations(report, self._rules.unoptimised.held, self._evaluating)
        self._compiled_steps = CompiledSteps(report, self._after_compiled_step)
        self._attached = ExitStack()
        self._first_step_calls: dict[CodeType, Subscription] = {}
        """Subscriptions to the calls that announce a first step: building or clearing an optimizer."""
        self._window: Window | None = None
        self._waiting: Subscription | None = None
        self._is_stepping = False
        self._quiet_until = 0
        """Steps before this one need no more than counting."""

    def attach(self) -> None:
        self._attached.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._attached.enter_context(register_optimizer_step_post_hook(self._after_step))
        self._attached.enter_context(self._evaluations.awaited())
        self._attached.callback(self._compiled_steps.close)
        self._attached.callback(self._close)
        if not self.report.steps:
            self._attached.callback(self._stop_expecting)
            codes = Optimizer.__init__.__code__, inspect.unwrap(Optimizer.zero_grad).__code__
            self._first_step_calls = {code: on_calls(code, self._expect_step) for code in codes}
            self._open(START)

    def detach(self) -> None:
        self._attached.close()

    def conclude(self) -> None:
        """Report the findings that had to wait for the end of the block."""
        self._rules.overflows.conclude()
        self._rules.judge(is_final=True)

    def settle(self) -> None:
        if self._window:
            self._window.engine.settle()

    def abandon(self) -> None:
        """Detach in a forked child, which reports nothing."""
        self.report.add = lambda finding, warn=True: None  # type: ignore[method-assign]
        self.detach()

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return None
        self._is_stepping = True
        if self._window and self._is_on_our_thread():
            return self._window.stepping(optimizer, args, kwargs)
        return None

    @never_compiled
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Count a step. If one optimizer's step calls another's, that counts once."""
        if is_dynamo_compiling() or not self._is_stepping:
            return
        self._is_stepping = False
        steps = self.report.steps = self.report.steps + 1
        if steps >= self._quiet_until or self._schedule.groups.get(id(optimizer)) != len(
            optimizer.param_groups
        ):
            self._plan_next(optimizer, steps)

    def _plan_next(self, optimizer: Optimizer, steps: int) -> None:
        rules, schedule, window = self._rules, self._schedule, self._window
        self._stop_expecting()
        rules.unreached.check_awaited(optimizer)
        if is_new := schedule.is_new(optimizer):
            rules.unoptimised.hold(optimizer)
        watched = window is not None and window.covers_step
        if watched:
            self.report.watched_steps.append(steps)
            self._compiled_steps.learn(optimizer)
        if self.last_step and steps >= self.last_step:
            rules.unreached.is_selective = True  # The rest of the program may be for another task's head.
            raise EnoughSteps
        if watched or is_new or schedule.is_waiting or steps >= schedule.due:
            worked = window is None or not window.budget.is_untouched
            goes_on = schedule.stepped(optimizer, steps, watched, worked)
        else:
            goes_on = False
        if goes_on or window:
            self._change(self._open_for_step if goes_on else self._close)
        if goes_on and self._window and self._is_on_our_thread():
            rules.applied(optimizer)
        self._quiet_until = 0 if goes_on or rules.unreached.awaited or self.last_step else schedule.due
        if watched:
            rules.judge()

    def _after_compiled_step(self, optimizer: Optimizer) -> None:
        if self._window is None:  # In a window it ran eagerly, and so has not stepped this time.
            self._is_stepping = True
            self._after_step(optimizer, (), {})

    def _evaluating(self) -> bool:
        """Open a window for an evaluation, and tell whether that was needed."""
        if self._window or self._waiting or threading.get_ident() != self.thread:
            return False
        self._change(lambda: self._open(START, covers_step=False))
        return True

    def _expect_step(self, frame: FrameType) -> None:
        """Watch the whole first step, even if it is long or a long preparation has closed the window."""
        if self._is_on_our_thread():
            self._first_step_calls.pop(frame.f_code).remove()
            self._change(lambda: self._open(FIRST_STEP))

    def _stop_expecting(self) -> None:
        while self._first_step_calls:
            self._first_step_calls.popitem()[1].remove()

    def _open_for_step(self) -> None:
        self._open(STEP)

    def _open(self, limits: Limits, covers_step: bool = True) -> None:
        self._quiet_until = 0
        if self._window:
            self._window.renew(Budget(limits))
        elif self._compiled_steps.is_inside:
            self._compiled_steps.afterwards = lambda: self._open(limits, covers_step)
        elif not _is_capturing():
            window = Window(self._rules, self._evaluations, self.report.ignored, self._compiled, self._cut)
            window.covers_step, self._window = covers_step, window
            window.open(Budget(limits))

    def _close(self) -> None:
        self._stop_waiting()
        window, self._window = self._window, None
        if window:
            window.close()

    def _cut(self) -> None:
        if self._waiting is None:
            self._change(self._close)

    def _is_on_our_thread(self) -> bool:
        return threading.get_ident() == self.thread and not is_in_backward()

    def _change(self, change: Callable[[], None]) -> None:
        """Open or close a window, as soon as torch would not undo that.

        Torch restores its stack of modes after a backward pass and after a mode's `__torch_function__`.
        """

        def is_possible(frame: FrameType) -> bool:
            names = (each.f_code.co_name for each, _ in traceback.walk_stack(frame))
            return self._is_on_our_thread() and "__torch_function__" not in names

        def attempt(frame: FrameType) -> None:
            if is_users(frame) and is_possible(frame):
                self._stop_waiting()
                change()

        self._stop_waiting()
        if is_possible(sys._getframe()):
            change()
        elif threading.get_ident() == self.thread or is_in_backward():
            self._waiting = on_lines(attempt)

    def _stop_waiting(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting:
            waiting.remove()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
