"""How a detector reports: at once, after reading values, or after seeing how a tensor is used."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neuraltypes.graph.flow.places import Place, Places
from neuraltypes.graph.flow.tracking.flows import Flow
from neuraltypes.graph.flow.tracking.known_types import describe
from neuraltypes.graph.flow.tracking.operations import Operation
from neuraltypes.types.exceptions import NeuralTypeError

_transforming = torch._C._are_functorch_transforms_active


class Conflict(NamedTuple):
    """What is wrong with a tensor or an operation."""

    problem: str
    """A phrase that follows the name of the tensor or of the operation."""
    hint: str
    expected: str | None = None
    got: str | None = None
    rule: str = "meaning"
    error: NeuralTypeError | None = None
    """The checker's own error, if it is the checker that objects."""


class Alarm(NamedTuple):
    """A conflict at one place in the program. It holds no tensor."""

    conflict: Conflict
    operation: str
    """The name of the torch function, or of the checked function."""
    port: str
    """The name of the argument, or `""` if the conflict is about the whole operation."""
    flow: Flow | None
    place: Place


class Reading(NamedTuple):
    """A few statistics of a tensor, which may still be on a device, and the function that judges them."""

    numbers: Tensor
    verdict: Callable[..., Conflict | None]
    """Takes the numbers as its arguments."""


NO_CONFLICT = Conflict("", "")
"""The placeholder in an alarm whose conflict will come from a `Reading`."""


def shown(flow: Flow) -> str:
    return describe(flow.known, flow.shape)


def has_values(tensor: Any) -> bool:
    """Tell whether a rule may compute with a tensor. With a subclass, that could be a collective call."""
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or _transforming())
        and tensor.numel() > 0
        and tensor.untyped_storage().nbytes() > 0  # FSDP frees the memory under a tensor that it keeps.
        and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def is_on_cpu(tensor: Tensor) -> bool:
    """Tell whether a tensor's values can be read without waiting for a device."""
    return tensor.is_cpu


class Monitor:
    """The state that the detectors share while the engine runs."""

    def __init__(self, report: Callable[[Alarm], None]) -> None:
        self.report = report
        self.sound_lines: set[tuple[str, str | None]] = set()
        """Pairs of a rule and a line that has run with sizes which do not fit that rule.

        If the sizes fit later, as in a last batch or for one length of a sequence, that is chance.
        """
        self.places = Places()
        self.on_order_checked: Callable[[], None] = lambda: None
        """Called when a rule has compared the order of named axes with the order that a layer takes."""
        self.unless_cleared: list[Suspicion] = []
        """The suspicions that `settle` confirms, unless a later operation clears them."""
        self.paired_with_itself: set[Flow] = set()
        """The tensors that were broadcast against themselves since the last `settle`."""
        self._waiting: list[tuple[Reading, Alarm]] = []

    def alarm(
        self, operation: Operation, conflict: Conflict, port: str = "", flow: Flow | None = None
    ) -> Alarm:
        """Return an alarm at the line that is running."""
        return Alarm(conflict, operation.name, port, flow, self.places.here())

    def report_at(
        self, operation: Operation, conflict: Conflict, port: str = "", flow: Flow | None = None
    ) -> None:
        """Report a conflict at the line that is running."""
        self.report(self.alarm(operation, conflict, port, flow))

    def judge(self, reading: Reading, operation: str, port: str, flow: Flow | None) -> None:
        """Report what a reading shows, if anything, at the line that is running."""
        if not is_on_cpu(reading.numbers) or reading.verdict(*reading.numbers.tolist()):
            self.report_if(reading, Alarm(NO_CONFLICT, operation, port, flow, self.places.here()))

    def report_if(self, reading: Reading, alarm: Alarm) -> None:
        """Report the conflict that a reading shows, if any: at once on the CPU, and else in `settle`."""
        if is_on_cpu(reading.numbers):
            self._read(reading, alarm)
        else:
            self._waiting.append((reading, alarm))

    def settle(self) -> None:
        """Report what was deferred. Only the first read has to wait for the device."""
        suspicions, self.unless_cleared = self.unless_cleared, []
        for suspicion in suspicions:
            suspicion.confirm(self)
        self.paired_with_itself.clear()
        waiting, self._waiting = self._waiting, []
        for reading, alarm in waiting:
            self._read(reading, alarm)

    def _read(self, reading: Reading, alarm: Alarm) -> None:
        if conflict := reading.verdict(*reading.numbers.tolist()):
            self.report(alarm._replace(conflict=conflict))


@dataclass(eq=False)
class Suspicion:
    """An alarm that travels with a tensor, until its use shows whether it is a bug.

    Many sound idioms start as a bug does. `[B, 1] - [B]` is a mistake if it is averaged, and a matrix of
    distances if its minimum is taken.
    """

    alarm: Alarm | None
    """`None` once it has been reported or cleared."""
    reading: Reading | None = field(default=None, kw_only=True)
    """Values that must also show the bug. They are read only once the suspicion is confirmed."""

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        """Look at an operation on the tensor, and return the suspicion that its result inherits, if any."""
        raise NotImplementedError

    def at_port(self, monitor: Monitor) -> None:
        """Called when the tensor reaches a port that declares its axes."""

    def confirm(self, monitor: Monitor) -> None:
        alarm, self.alarm = self.alarm, None
        if alarm and self.reading:
            monitor.report_if(self.reading, alarm)
        elif alarm:
            monitor.report(alarm)


type Guard = Callable[[Operation, Monitor], None]
"""Looks at an operation before it runs, because its kernel would fail on what the guard looks for."""

type Detector = Callable[[Operation, Flow, Monitor], Suspicion | None]
"""Looks at an operation and at the flow of its result. It reports to the monitor, or returns a suspicion."""
