"""The engine as `watch` uses it: it can start and stop anywhere in a program, and builds no graph."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from types import FrameType

import torch
from torch import nn

from neuraltypes.checking.messages import Side
from neuraltypes.checking.observing import observed_by
from neuraltypes.graph.flow.detectors.alarms import Alarm, Conflict
from neuraltypes.graph.flow.findings import Finding, laid_out
from neuraltypes.graph.flow.following import Following, OnOperation
from neuraltypes.graph.flow.listeners import Arrival, Listener, evidence, headline, subject_at
from neuraltypes.graph.flow.places import Place, user_location
from neuraltypes.graph.flow.ports import Ports
from neuraltypes.graph.flow.tracking.steps import Step
from neuraltypes.torch_internals import mode_stack
from neuraltypes.torch_internals.call_events import on_calls
from neuraltypes.types.exceptions import NeuralTypeError

_FUSED = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention
"""Any torch function mode turns off their fused inference kernel, which would change their results.

So the engine takes its mode off the stack for a call that may use that kernel.
"""


class Engine:
    """Follows the tensors of one thread between `start` and `stop`, and reports what the rules find.

    It changes no value, gradient or random draw, and keeps no tensor alive.

    Args:
        report: Called with each finding, every time that it occurs.
        raises: Whether a violated port raises `NeuralTypeError`, in place of being reported. An error
            of the ordinary checker is always raised.
        ignores: Tells which findings are neither raised nor reported.
        on_operation: Called with each torch function and its arguments before it runs. Reads of
            metadata, such as `shape`, are left out.
        sound_lines: The set to use as `Monitor.sound_lines`, so that it outlasts this engine.

    Examples:
        >>> import torch
        >>> from neuraltypes.graph.flow.engine import Engine
        >>> found = []
        >>> engine = Engine(found.append)
        >>> engine.start()
        >>> loss = (torch.rand(8, 1) - torch.rand(8)).square().mean()
        >>> engine.stop()
        >>> [finding.rule for finding in found]
        ['broadcast']
    """

    def __init__(
        self,
        report: Callable[[Finding], None],
        raises: bool = True,
        ignores: Callable[[Finding], bool] | None = None,
        on_operation: OnOperation | None = None,
        sound_lines: set[tuple[str, str | None]] | None = None,
    ) -> None:
        self._reporter = _Reporter(report, raises, ignores or (lambda finding: False))
        self._mode = Following(self._reporter, on_operation)
        if sound_lines is not None:
            self._mode.monitor.sound_lines = sound_lines
        self._ports = Ports(self._mode)
        self._observing = ExitStack()
        self._thread: int | None = None
        self._fused_frame: int | None = None
        self._is_on_stack = False
        """Whether the mode is on torch's stack. If `stop` is called inside an operation, it stays there."""

    def start(self) -> None:
        """Start following, unless it is running already. This does not work inside a backward pass."""
        if self._mode.is_active:
            return
        self._thread, self._fused_frame, self._mode.is_active = threading.get_ident(), None, True
        self._observing.enter_context(observed_by(self._ports.checked_call))
        for layer in _FUSED:
            self._observing.callback(
                on_calls(layer.forward.__code__, self._before_fused_call, self._after_fused_call).remove
            )
        swaps = on_calls(torch.utils.swap_tensors.__code__, self._forget_swapped)
        self._observing.callback(swaps.remove)
        self._push()

    def _forget_swapped(self, frame: FrameType) -> None:
        """`Module.to` and `load_state_dict` may swap tensors, which fails for one with a weak reference."""
        for tensor in frame.f_locals.values():
            self._mode.flows.forget(tensor)

    def _push(self) -> None:
        if not self._is_on_stack:
            mode_stack.insert_mode(self._mode)
            self._is_on_stack = True

    def _before_fused_call(self, frame: FrameType) -> None:
        if threading.get_ident() == self._thread and self._is_on_stack and _may_fuse(frame.f_locals["self"]):
            self._is_on_stack = not mode_stack.remove_mode(self._mode)
            self._fused_frame = None if self._is_on_stack else id(frame)

    def _after_fused_call(self, frame: FrameType) -> None:
        if id(frame) == self._fused_frame:
            self._fused_frame = None
            self._push()

    def settle(self) -> None:
        """Report the findings that were deferred. This synchronises with the device once."""
        self._mode.settle()

    def stop(self) -> None:
        """Settle, forget all tensors, and leave torch and the checker as they were."""
        mode = self._mode
        mode.is_active = False
        self._observing.close()
        self._is_on_stack = self._is_on_stack and not mode_stack.remove_mode(mode)
        try:
            mode.settle()
        finally:
            mode.flows.clear()
            mode.monitor.places.clear()


def _may_fuse(layer: nn.Module) -> bool:
    if layer.training or (torch.is_grad_enabled() and any(each.requires_grad for each in layer.parameters())):
        return False
    return any(isinstance(each, nn.MultiheadAttention) and each.batch_first for each in layer.modules())


class _Reporter(Listener):
    def __init__(
        self, report: Callable[[Finding], None], raises: bool, ignores: Callable[[Finding], bool]
    ) -> None:
        super().__init__()
        self._report, self._raises, self._ignores = report, raises, ignores

    def alarm(self, alarm: Alarm) -> None:
        if not self._ignores(finding := _finding(alarm)):
            self._report(finding)

    def problems(self, step: Step, side: Side, problems: Iterable[tuple[str | None, Conflict]]) -> None:
        for _, conflict in problems:
            if conflict.error:
                raise conflict.error

    def begin(self, step: Step, arrivals: Sequence[Arrival]) -> None:
        self._judge(step, "input", arrivals)
        self.running.append(step)

    def finish(self, arrivals: Sequence[Arrival]) -> None:
        self._judge(self.running.pop(), "output", arrivals)

    def _judge(self, step: Step, side: Side, arrivals: Sequence[Arrival]) -> None:
        for arrival in arrivals:
            if (conflict := arrival.conflict) is None:
                continue
            if conflict.error:
                raise conflict.error
            place = Place(user_location(), step.path)
            finding = _finding(
                Alarm(conflict, step.function, subject_at(side, arrival.port), arrival.flow, place)
            )
            if self._ignores(finding):
                continue
            if self._raises:
                raise _error(finding, conflict, step, side, arrival.port)
            self._report(finding)


def _finding(alarm: Alarm) -> Finding:
    conflict, (location, module) = alarm.conflict, alarm.place
    facts = tuple(evidence(conflict, alarm.flow, is_about_its_type=bool(alarm.port)))
    return Finding(conflict.rule, headline(alarm, alarm.operation), facts, conflict.hint, location, module)


def _error(finding: Finding, conflict: Conflict, step: Step, side: Side, path: str) -> NeuralTypeError:
    details = (*finding.evidence, ("in", finding.module), ("hint", finding.hint), ("at", finding.location))
    error, facts = NeuralTypeError(laid_out(finding.problem, details)), dict(finding.evidence)
    error.function, error.side, error.path = step.function, side, path
    error.port = path.partition(".")[0].partition("[")[0]
    error.problem, error.hint = conflict.problem, conflict.hint
    error.expected, error.got = facts.get("expected"), facts.get("got")
    vars(error)["finding"] = finding
    return error
