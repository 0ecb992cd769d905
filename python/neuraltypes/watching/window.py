"""One stretch of a program in which every operation, module call and backward pass is seen."""

import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from neuraltypes.graph.flow.engine import Engine
from neuraltypes.graph.flow.places import user_frame
from neuraltypes.torch_internals.autograd_engine import BACKWARD_PASS, is_in_backward, roots_of, unobserved
from neuraltypes.torch_internals.call_events import Callback, on_calls
from neuraltypes.torch_internals.compiled_regions import COMPILED_CALL, Stances, needs_compiling
from neuraltypes.torch_internals.dynamo_frames import never_compiled, not_compiled_itself
from neuraltypes.watching.called_modules import outermost_caller
from neuraltypes.watching.choices import random_states
from neuraltypes.watching.evaluations import Evaluations
from neuraltypes.watching.ignoring import Ignored
from neuraltypes.watching.loop_rules import LoopRules
from neuraltypes.watching.schedule import START, Budget

_MOST_SKIPS = 64
"""How often a step that a scaler skips renews the budget, while the scaler looks for its scale."""


class Window:
    """Passes events to the rules from `open` to `close`. It calls `cut` when it has used up its budget."""

    def __init__(
        self,
        rules: LoopRules,
        evaluations: Evaluations,
        ignored: Ignored,
        compiled: bool,
        cut: Callable[[], None],
    ) -> None:
        self._rules, self._evaluations, self._compiled, self._cut = rules, evaluations, compiled, cut
        self.engine = Engine(
            rules.found, ignores=ignored, on_operation=self._operation, sound_lines=rules.sound_lines
        )
        self.budget = Budget(START)
        self.covers_step = True
        """Whether it has been open since the last step."""
        self._thread = threading.get_ident()
        self._opened, self._stances = ExitStack(), Stances()
        self._compiled_calls: dict[int, bool] = {}
        """For the `id` of each frame of a compiled call that is running, whether it runs eagerly."""
        self._caller: nn.Module | None = None
        self._random_states: object = None
        """`random_states()` at the start of the running pass, if a parameter is waiting for a gradient."""
        self._backward_frames: list[int] = []
        self._skips = 0
        self._is_open = self._is_evaluating = self._is_in_step = False

    def open(self, budget: Budget) -> None:
        self._is_open = True
        self._opened.callback(self._rules.window_closes)
        self._opened.callback(self.engine.stop)
        self._opened.callback(self._leave_compiled_calls)
        self._opened.callback(
            on_calls(COMPILED_CALL, self._compiled_call_starts, self._compiled_call_ends).remove
        )
        self._follow(nn.Module._call_impl, self._module_starts, self._module_ends)
        self._follow(Optimizer.zero_grad, self._clearing)
        self._follow(nn.Module.zero_grad, self._clearing)
        self._follow(GradScaler.scale, self._scaling)
        self._follow(GradScaler.update, self._scaler_updates)
        self._follow(torch.cuda.CUDAGraph.capture_begin, lambda _: self._cut())  # Nothing may be read in it.
        self._opened.callback(on_calls(BACKWARD_PASS, self._backward_starts, self._backward_ends).remove)
        self.budget = budget
        self.engine.start()

    def renew(self, budget: Budget) -> None:
        """Stay open for the next step."""
        self.budget, self.covers_step, self._is_evaluating = budget, True, False
        self._resume()

    def close(self) -> None:
        self._is_open, self._caller = False, None
        self._opened.close()

    def _follow(self, function: Any, started: Callback, ended: Callback | None = None) -> None:
        """Subscribe to the calls that our thread makes outside a backward pass, which may repeat them."""

        def ours(callback: Callback) -> Callback:
            return lambda frame: threading.get_ident() != self._thread or is_in_backward() or callback(frame)

        code = getattr(inspect.unwrap(function), "__code__", function)
        self._opened.callback(on_calls(code, ours(started), ended and ours(ended)).remove)

    def _operation(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        if not self.budget.allows_operation():
            self._cut()
        else:
            self._rules.operation(function, args, user_frame(skip=2))

    def _module_starts(self, frame: FrameType) -> None:
        module, running = frame.f_locals["self"], self._rules.running
        if not running:
            if not self._allows_pass(module):
                self._cut()
                return
            self._caller = outermost_caller()
            self._random_states = random_states() if self._rules.unreached.cases else None
        running.append(id(module))
        self._rules.step.modules.add(module, None if self._caller is module else self._caller)

    def _module_ends(self, frame: FrameType) -> None:
        if running := self._rules.running:  # The window may have opened inside the call.
            running.pop()
            if not running and self._random_states and self._random_states != random_states():
                self._rules.step.draws_one_number = True
        if not running:
            self._caller = None

    def _allows_pass(self, model: nn.Module) -> bool:
        self._is_evaluating |= self._evaluations.is_first(model)
        if self.budget.limits is not START and (model.training or not self._is_evaluating):
            return True
        has_left_evaluation = not self.covers_step and model.training and self.budget.has_evaluated(model)
        return not has_left_evaluation and self.budget.allows_pass(model)

    def _backward_starts(self, frame: FrameType) -> None:
        """A reentrant checkpoint starts a pass inside a pass, which on a GPU is on autograd's thread."""
        is_nested = is_in_backward()
        is_ours = bool(self._backward_frames) if is_nested else threading.get_ident() == self._thread
        if not is_ours:
            return
        if (roots := roots_of(frame)) is None:
            self._rules.differentiating()
        else:
            if not is_nested:
                self.engine.settle()
            self._rules.backward_starts(roots, is_outermost=not is_nested)
            self._backward_frames.append(id(frame))

    def _backward_ends(self, frame: FrameType) -> None:
        if self._backward_frames[-1:] == [id(frame)]:
            self._backward_frames.pop()
            self._rules.backward_ends(is_outermost=not self._backward_frames)
            if not self._backward_frames and not self.budget.allows_backward():
                self._cut()

    def _clearing(self, frame: FrameType) -> None:
        self._rules.clearing(frame.f_locals["self"])

    def _scaling(self, frame: FrameType) -> None:
        self._rules.overflows.is_scaled |= frame.f_locals["self"].is_enabled()

    def _scaler_updates(self, frame: FrameType) -> None:
        scaler = frame.f_locals["self"]
        if scaler.is_enabled():
            self.engine.settle()
            with unobserved():
                self._rules.overflows.scaler_updates(scaler.get_scale)
            self._skips += 1
            if self._skips <= _MOST_SKIPS:
                self.budget = Budget(self.budget.limits)

    def _compiled_call_starts(self, frame: FrameType) -> None:
        """A checkpoint repeats a call in the backward pass, where it has to run as it did at first."""
        if threading.get_ident() == self._thread or is_in_backward():
            is_eager = self._compiled and all(self._compiled_calls.values()) and not needs_compiling(frame)
            self._compiled_calls[id(frame)] = is_eager
            self._stances.enter(is_eager)
            if not is_eager and not is_in_backward():
                self.engine.stop()

    def _compiled_call_ends(self, frame: FrameType) -> None:
        if self._compiled_calls.pop(id(frame), None) is not None:
            self._stances.leave()
            if not self._is_in_step and not is_in_backward():
                self._resume()

    def _leave_compiled_calls(self) -> None:
        while self._compiled_calls:
            self._compiled_calls.popitem()
            self._stances.leave()

    def stepping(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Judge a step that is starting, and leave the optimizer's own arithmetic alone.

        With a closure, the gradients are ready only after its first call. Then this returns the step's
        arguments with a closure that watches that call.
        """
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure) or isinstance(closure, nn.Module):
            self._applying(optimizer)
            return None
        self._pause()
        calls = count()

        @not_compiled_itself
        def watched(*args: Any, **kwargs: Any) -> Any:
            if next(calls):
                return closure(*args, **kwargs)
            self._resume()
            loss = closure(*args, **kwargs)
            self._applying(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched}

    def _pause(self) -> None:
        self._is_in_step = True
        self.engine.stop()

    @never_compiled
    def _resume(self) -> None:
        self._is_in_step = False
        if self._is_open and all(self._compiled_calls.values()):
            self.engine.start()

    @never_compiled
    def _applying(self, optimizer: Optimizer) -> None:
        self._pause()
        is_skipped = getattr(optimizer, "found_inf", False)  # A scaler leaves that to a fused optimizer.
        if self._is_open and self.covers_step and not is_skipped:
            self._rules.applying(optimizer)
