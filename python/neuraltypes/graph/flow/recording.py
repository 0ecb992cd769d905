"""Builds the graph and the list of violations while the model runs."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import FrameType

from neuraltypes.checking.messages import Side
from neuraltypes.graph.flow.conflicts import Conflict
from neuraltypes.graph.flow.findings import Checked, Connection, Violation
from neuraltypes.graph.flow.flows import Flow, Flows, Join
from neuraltypes.graph.flow.known_types import Known, describe, refined
from neuraltypes.graph.flow.steps import Edge, End, Step
from neuraltypes.running.text import abridged, is_users, printable


@dataclass(slots=True)
class Arrival:
    """A tensor at a port, with the verdict on it."""

    port: str
    flow: Flow | None
    shape: Sequence[int | None]
    checked: Checked = "nothing"
    conflict: Conflict | None = None
    stated: Known | None = None
    """What the port declares."""

    @property
    def known(self) -> Known | None:
        return self.flow.known if self.flow else None

    @property
    def beyond(self) -> Known | None:
        """The type past the port. After a violation it is the port's own, so that one report is enough."""
        if self.conflict:
            return self.stated
        return self.known if self.stated is None else refined(self.stated, self.known)

    def passed(self, step: Step, side: Side, known: Known | None) -> Flow:
        """Return the flow past the port. The port is the type's producer if it names or changes it."""
        named = side == "output" and self.stated is not None and self.stated.elements is not None
        declared = self.stated is not None and (named or _substance(known) != _substance(self.known))
        return Flow(known, End(step, side, self.port, known, self.shape), self.flow, None, declared)


def _substance(known: Known | None) -> object:
    return known and (known.elements, [axis.kind for axis in known.axes])


class Recording:
    """The steps so far, and those of them that are still running."""

    def __init__(self) -> None:
        self.flows = Flows()
        self.outside = Step("")
        self.running = [self.outside]
        self.connections: list[Connection] = []
        self.violations: list[Violation] = []

    def begin(self, step: Step, arrivals: Iterable[Arrival]) -> None:
        """Start a step inside the one that is running. The model's own inputs count if they are checked."""
        for arrival in arrivals:
            if len(self.running) > 1 or arrival.checked != "nothing":
                step.inputs.append(self._edge(arrival, End(step, "input", arrival.port)))
        self.running[-1].steps.append(step)
        self.running.append(step)

    def finish(self, arrivals: Iterable[Arrival]) -> None:
        """End the step that is running. The inside of one that called nothing is left out."""
        step = self.running[-1]
        for arrival in arrivals:
            if arrival.conflict or step.steps or len(self.running) == 2:
                step.outputs.append(self._edge(arrival, End(step, "output", arrival.port)))
        self.running.pop()

    def operation(self, name: str, arrivals: Iterable[Arrival]) -> End:
        """Make a step of a torch function, and return its output."""
        step = Step(name)
        self.begin(step, arrivals)
        self.running.pop()
        return End(step, "output")

    def problems(self, step: Step, side: Side, problems: Iterable[tuple[str | None, Conflict]]) -> None:
        """Report violations that belong to no tensor, each with its port if it has one."""
        for port, conflict in problems:
            step.problems.append(f"{side} {port!r} {conflict.problem}" if port else conflict.problem)
            self._violation(End(step, side, port or ""), None, (), conflict)

    def _edge(self, arrival: Arrival, target: End) -> Edge:
        flow, violation = arrival.flow, None
        tensor = describe(arrival.known if arrival.conflict else arrival.beyond, tuple(arrival.shape))
        if arrival.conflict:
            conflict = arrival.conflict._replace(got=arrival.conflict.got or tensor)
            violation = self._violation(target, *_producer(flow), conflict)
        source, operations = self._source(flow.origin) if flow else None, _operations(flow)
        if source and source.shape is None and not operations:  # Only now is an operation's result seen.
            source.known, source.shape = arrival.known, arrival.shape
        return self._connect(source, operations, target, tensor, arrival.checked, violation)

    def _connect(
        self,
        source: End | None,
        operations: tuple[str, ...],
        target: End,
        tensor: str,
        checked: Checked,
        violation: Violation | None = None,
    ) -> Edge:
        producer, consumer = source.step.name if source else None, target.step.name
        connection = Connection(
            producer, operations, consumer, target.side, target.port, tensor, checked, violation
        )
        self.connections.append(connection)
        return Edge(source, target, connection)

    def _source(self, origin: End | Join | None) -> End | None:
        """Return the port that stands for an origin. Where outputs were joined, that takes a new step."""
        if not isinstance(origin, Join):
            return origin
        if origin.end is None:
            ends = _ends(origin)
            origin.end = ends[0]
            if len(ends) > 1:
                step = Step(origin.operation)
                for end in ends:
                    tensor = "" if end.shape is None else describe(end.known, tuple(end.shape))
                    step.inputs.append(self._connect(end, (), End(step, "input"), tensor, "nothing"))
                self.running[-1].steps.append(step)
                origin.end = End(step, "output")
        return origin.end

    def _violation(
        self,
        target: End,
        source: End | None,
        operations: tuple[str, ...],
        conflict: Conflict,
    ) -> Violation:
        step, side, port = target.step, target.side, target.port
        inside = step.kind == "operation" and self.running[-1] is not self.outside
        title = f"{step.title} in {self.running[-1].title}" if inside else step.title
        subject = "" if not port else "input " if port == side else f"{side} {port!r} "
        location = _location()
        lines = {
            "from": source and _describe_end(source),
            "through": abridged(operations),
            "expected": conflict.expected,
            "got": conflict.got,
            "hint": conflict.hint,
            "at": location,
        }
        details = (f"  {label:<10}{text}" for label, text in lines.items() if text)
        message = "\n".join(map(printable, (f"{title}: {subject}{conflict.problem}", *details)))
        producer = source.step.name if source else None
        module = next((each.path for each in (step, *reversed(self.running)) if each.path), "")
        violation = Violation(
            producer,
            operations,
            step.name,
            module,
            side,
            port or None,
            conflict.problem,
            conflict.hint,
            location,
            message,
        )
        self.violations.append(violation)
        return violation


def _ends(join: Join) -> list[End]:
    """Return the ports that a join draws on, through any joins that have not become steps."""
    ends: dict[End, None] = {}
    waiting: list[End | Join] = [join]
    seen = set()
    while waiting:
        origin = waiting.pop()
        if not isinstance(origin, Join):
            ends[origin] = None
        elif origin.end is not None:
            ends[origin.end] = None
        elif origin not in seen:
            seen.add(origin)
            waiting += reversed(origin.origins)
    return list(ends)


def _operations(flow: Flow | None) -> tuple[str, ...]:
    """Return what the tensor has gone through since its origin."""
    operations = []
    while flow and flow.operation and flow.before and flow.origin is flow.before.origin:
        operations.append(flow.operation)
        flow = flow.before
    return tuple(reversed(operations))


def _producer(last: Flow | None) -> tuple[End | None, tuple[str, ...]]:
    """Return the port that gave the tensor its type, and the operations since.

    If operations made the type out of nothing, it is the first port after them or else the last before.
    """
    operations: list[str] = []
    passed: End | None = None
    for flow in last.history() if last else ():
        origin = flow.origin.end if isinstance(flow.origin, Join) else flow.origin
        if flow.declared:
            return origin, tuple(reversed(operations))
        if flow.known is None:
            operations += reversed(_operations(flow)) if flow is last else ()
            return passed or origin, tuple(reversed(operations))
        if flow.operation:
            operations.append(flow.operation)
        elif origin and origin.side == "output":
            passed = origin
    return passed, tuple(reversed(operations))


def _describe_end(end: End) -> str:
    named = end.port not in ("", "return", end.side)
    return end.step.title + (f", {end.side} {end.port!r}" if named else ", input" * (end.side == "input"))


def _location() -> str | None:
    """Return the innermost line of the model's own code that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == "neuraltypes.graph.flow.trace":
            break
        if is_users(frame):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None
