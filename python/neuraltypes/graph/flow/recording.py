"""Builds the graph and the list of violations while a traced model runs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from neuraltypes.checking.messages import Side
from neuraltypes.graph.flow.detectors.alarms import Alarm, Conflict
from neuraltypes.graph.flow.detectors.loss_input import TAKES
from neuraltypes.graph.flow.detectors.registry import PAIRINGS
from neuraltypes.graph.flow.findings import Checked, Connection, Violation, laid_out
from neuraltypes.graph.flow.listeners import Arrival, Listener, evidence, headline, subject_at
from neuraltypes.graph.flow.places import Place, user_location
from neuraltypes.graph.flow.tracking.flows import Flow
from neuraltypes.graph.flow.tracking.known_types import covers, describe
from neuraltypes.graph.flow.tracking.operations import Operation
from neuraltypes.graph.flow.tracking.steps import Edge, End, Join, Step


class Recording(Listener):
    """The steps so far, and those of them that are still running."""

    def __init__(self) -> None:
        super().__init__()
        self.connections: list[Connection] = []
        self.violations: list[Violation] = []
        self._named_inputs: dict[Step, list[tuple[int, int]]] = {}
        """For each running untyped step, the indices of its named inputs in `inputs` and `connections`."""
        self._faulty: tuple[Flow | None, Step] | None = None
        """The tensor that the latest alarm was about, and the step that was made for it."""

    def begin(self, step: Step, arrivals: Sequence[Arrival]) -> None:
        """An input of the model itself counts as a connection only if it is checked."""
        for arrival in arrivals:
            if len(self.running) > 1 or arrival.checked != "nothing":
                step.inputs.append(self._edge(arrival, End(step, "input", arrival.port)))
                if step.kind == "untyped" and arrival.flow.known.is_named:
                    places = len(step.inputs) - 1, len(self.connections) - 1
                    self._named_inputs.setdefault(step, []).append(places)
        self.running[-1].steps.append(step)
        self.running.append(step)

    def finish(self, arrivals: Sequence[Arrival]) -> None:
        """A step that called no other gets edges only to its faulty outputs."""
        step = self.running[-1]
        for arrival in arrivals:
            if arrival.conflict or step.steps or len(self.running) == 2:
                step.outputs.append(self._edge(arrival, End(step, "output", arrival.port)))
        self._named_inputs.pop(self.running.pop(), None)

    def order_checked(self) -> None:
        step = self.running[-1]
        for among_inputs, among_all in self._named_inputs.pop(step, ()):
            checked = self.connections[among_all] = replace(self.connections[among_all], order_checked=True)
            step.inputs[among_inputs] = step.inputs[among_inputs]._replace(connection=checked)

    def joined(self, operation: str, carrier: Flow, operands: Sequence[Flow]) -> End | Join | None:
        origins = [*{flow.origin: None for flow in operands if flow.origin}]
        return Join(operation, origins) if len(origins) > 1 else origins[0] if origins else None

    def loss(self, operation: Operation, result: Flow) -> End | None:
        if operation.name not in TAKES or len(operation.operands) < 2:
            return None
        ports = ("log_probs", "targets") if operation.name == "ctc_loss" else ("input", "target")
        arrivals = [
            Arrival(port, flow, flow.known) for port, flow in zip(ports, operation.operands, strict=False)
        ]
        if covers(TAKES[operation.name][0], arrivals[0].flow.known.elements):
            arrivals[0].checked = "meaning"
        caller = self.running[-1]
        if (
            self._faulty
            and self._faulty[0] is arrivals[0].flow
            and self._faulty[1].function == operation.name
        ):
            step = self._faulty[1]
            step.inputs.append(self._edge(arrivals[1], End(step, "input", ports[1])))
        elif caller.kind == "typed" and not caller.steps:
            return None  # The ports of a typed loss already show what it gets.
        else:
            self.begin(step := Step(operation.name), arrivals)
            self.running.pop()
        return End(step, "output")

    def alarm(self, alarm: Alarm) -> None:
        """Make a step of the operation at fault."""
        step, caller = Step(alarm.operation), self.running[-1]
        is_inside = caller is not self.outside and caller.function != alarm.operation
        title = (
            f"{step.title} in {caller.title}"
            if is_inside and alarm.place.module.startswith(caller.path)
            else step.title
        )
        side, _, port = alarm.port.partition(" ") if "'" in alarm.port else ("input", "", alarm.port)
        target = End(step, "output" if side == "output" else "input", port.strip("'"))
        violation = self._violation(alarm, title, target)
        if alarm.flow is None:
            step.problems.append(alarm.conflict.problem)
        else:
            arrival = Arrival(target.port, alarm.flow, alarm.flow.known, "meaning")
            step.inputs.append(self._edge(arrival, End(step, "input", target.port), violation))
        caller.steps.append(step)
        self._faulty = alarm.flow, step

    def problems(self, step: Step, side: Side, problems: Iterable[tuple[str | None, Conflict]]) -> None:
        for port, conflict in problems:
            step.problems.append(f"{subject_at(side, port)} {conflict.problem}".lstrip())
            self._at_port(End(step, side, port or ""), conflict, None)

    def _edge(self, arrival: Arrival, target: End, violation: Violation | None = None) -> Edge:
        flow = arrival.flow
        tensor = describe(flow.known if arrival.conflict else arrival.after, flow.shape)
        if arrival.conflict:
            violation = self._at_port(target, arrival.conflict, flow)
        source, operations = self._source(flow.origin), flow.operations()
        if (
            source and source.shape is None and not operations
        ):  # The result of a join or a loss was not known yet.
            source.known, source.shape = flow.known, flow.shape
        return self._connect(
            source, operations, target, tensor, arrival.checked, arrival.order_checked, violation
        )

    def _connect(
        self,
        source: End | None,
        operations: tuple[str, ...],
        target: End,
        tensor: str,
        checked: Checked,
        order_checked: bool,
        violation: Violation | None = None,
    ) -> Edge:
        producer, consumer = source.step.name if source else None, target.step.name
        connection = Connection(
            producer,
            operations,
            consumer,
            target.side,
            target.port,
            tensor,
            checked,
            violation,
            order_checked,
        )
        self.connections.append(connection)
        return Edge(source, target, connection)

    def _source(self, origin: End | Join | None) -> End | None:
        """Return the port that stands for an origin. A join of several ports becomes a step first."""
        if not isinstance(origin, Join):
            return origin
        if origin.end is None:
            ends = _ends(origin)
            origin.end = next(iter(ends))
            if len(ends) > 1:
                step = Step(origin.operation)
                for end, operation in ends.items():
                    known, shape = end.known, end.shape
                    tensor = "" if known is None or shape is None else describe(known, shape)
                    is_compared = known is not None and known.is_named and operation in PAIRINGS
                    step.inputs.append(
                        self._connect(end, (), End(step, "input"), tensor, "nothing", is_compared)
                    )
                self.running[-1].steps.append(step)
                origin.end = End(step, "output")
        return origin.end

    def _at_port(self, target: End, conflict: Conflict, flow: Flow | None) -> Violation:
        module = next((each.path for each in (target.step, *reversed(self.running)) if each.path), "")
        subject = subject_at(target.side, target.port)
        alarm = Alarm(conflict, target.step.name, subject, flow, Place(user_location(), module))
        return self._violation(alarm, target.step.title, target)

    def _violation(self, alarm: Alarm, title: str, target: End) -> Violation:
        conflict, flow, (location, module) = alarm.conflict, alarm.flow, alarm.place
        details = (*evidence(conflict, flow, bool(alarm.port)), ("hint", conflict.hint), ("at", location))
        source, operations = flow.producer() if flow else (None, ())
        violation = Violation(
            source.step.name if source else None,
            operations,
            target.step.name,
            module,
            target.side,
            target.port or None,
            conflict.problem,
            conflict.hint,
            location,
            laid_out(headline(alarm, title), details),
            conflict.rule,
        )
        self.violations.append(violation)
        return violation


def _ends(join: Join) -> dict[End, str]:
    """Return the ports that feed a join, each with the operation that it enters.

    Earlier joins that have not become steps are looked through.
    """
    ends: dict[End, str] = {}
    waiting: list[tuple[End | Join, str]] = [(join, "")]
    seen = set()
    while waiting:
        origin, operation = waiting.pop()
        if not isinstance(origin, Join):
            ends.setdefault(origin, operation)
        elif origin.end is not None:
            ends.setdefault(origin.end, operation)
        elif origin not in seen:
            seen.add(origin)
            waiting += ((each, origin.operation) for each in reversed(origin.origins))
    return ends
