"""The events of the engine. `trace` builds a graph from them, and `watch` only passes alarms on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from neuraltypes.checking.messages import Side
from neuraltypes.graph.flow.detectors.alarms import Alarm, Conflict
from neuraltypes.graph.flow.findings import Checked
from neuraltypes.graph.flow.tracking.flows import REPORTED, Flow
from neuraltypes.graph.flow.tracking.known_types import Known, describe, refined, renamed
from neuraltypes.graph.flow.tracking.operations import Operation
from neuraltypes.graph.flow.tracking.steps import End, Join, Step
from neuraltypes.running.text import abridged


@dataclass(slots=True)
class Arrival:
    """A tensor at a port, with the verdict on it."""

    port: str
    flow: Flow
    after: Known
    """The type that the tensor has after the port."""
    checked: Checked = "nothing"
    conflict: Conflict | None = None
    stated: Known | None = None
    """What the port declares."""
    order_checked: bool = False

    def declare(self, stated: Known) -> None:
        """Apply the port's type. After a violation it replaces the old one, so the fault is reported once."""
        self.stated = stated
        self.after = (renamed if self.conflict else refined)(stated, self.flow.known)

    def passed(self, step: Step, side: Side, known: Known) -> Flow:
        """Return the flow after the port. The port is the type's producer if it names or changes it."""
        stated, found = self.stated, self.flow.known
        declared = stated is not None and (
            (side == "output" and stated.elements is not None)
            or known.elements is not found.elements
            or (known.axes != found.axes and [a.kind for a in known.axes] != [a.kind for a in found.axes])
        )
        flow = self.flow.retyped(known, End(step, side, self.port, known, self.flow.shape), declared)
        if self.conflict:
            flow.traits |= REPORTED
        return flow


class Listener:
    """Keeps the stack of the steps that are running. A subclass says what becomes of a conflict."""

    def __init__(self) -> None:
        self.outside = Step("")
        self.running = [self.outside]

    def alarm(self, alarm: Alarm) -> None:
        """Handle what a detector has found at an operation."""
        raise NotImplementedError

    def problems(self, step: Step, side: Side, problems: Iterable[tuple[str | None, Conflict]]) -> None:
        """Handle the checker's errors that concern no tensor, each with its port if it has one."""
        raise NotImplementedError

    def begin(self, step: Step, arrivals: Sequence[Arrival]) -> None:
        """Start a step inside the one that is running."""
        self.running.append(step)

    def finish(self, arrivals: Sequence[Arrival]) -> None:
        """End the step that is running."""
        self.running.pop()

    def joined(self, operation: str, carrier: Flow, operands: Sequence[Flow]) -> End | Join | None:
        """Return the origin of a result with several operands."""
        return carrier.origin

    def loss(self, operation: Operation, result: Flow) -> End | None:
        """Handle a call of one of torch's losses. Return its output port if it is recorded as a step."""
        return None

    def order_checked(self) -> None:
        """Record that a layer has compared the order of its input's axes."""


def evidence(conflict: Conflict, flow: Flow | None, is_about_its_type: bool = True) -> list[tuple[str, str]]:
    """Return the lines of a message that say where a tensor comes from, and what is wrong with it."""
    source, operations = flow.producer() if flow else (None, ())
    made = next((each for each in flow.history() if each.location), None) if flow else None
    is_made = made is not None and made.operation in operations[:1] and source is None
    lines = {
        "from": f"{made.operation} at {made.location}" if made and is_made else source and str(source),
        "through": abridged(operations[is_made:]),
        "expected": conflict.expected,
        "got": conflict.got or (flow and is_about_its_type and describe(flow.known, flow.shape)),
    }
    return [(label, text) for label, text in lines.items() if text]


def headline(alarm: Alarm, title: str) -> str:
    """Return a text such as `nll_loss: input holds ProbsType, not LogprobsType`."""
    return f"{title}: {alarm.port + ' ' if alarm.port else ''}{alarm.conflict.problem}"


def subject_at(side: Side, port: str | None) -> str:
    """Return the words for a port, such as `input 'x'`."""
    return f"{side} {port!r}" if port else ""
