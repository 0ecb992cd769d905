"""Judges each tensor at the ports of a checked call, and gives it the type that the port declares."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from neuraltypes.checking import switches
from neuraltypes.checking.faults import Fault, Problem, Visit
from neuraltypes.checking.messages import Side, describe_node, error_for
from neuraltypes.checking.plan import Leaf, Plan
from neuraltypes.checking.site import Site
from neuraltypes.checking.walk import Walk
from neuraltypes.graph.flow.detectors import meaning, value_ranges
from neuraltypes.graph.flow.detectors.alarms import Conflict
from neuraltypes.graph.flow.following import Following, unfollowed
from neuraltypes.graph.flow.listeners import Arrival
from neuraltypes.graph.flow.places import is_built
from neuraltypes.graph.flow.tracking.flows import Flow
from neuraltypes.graph.flow.tracking.known_types import Known, LogWeights, agreed, covers, stated_by
from neuraltypes.graph.flow.tracking.steps import End, Step
from neuraltypes.running.nests import tensors_in

type SavedFlows = dict[int, tuple[Tensor, Flow, int]]
"""The arguments of a call by `id`, each with the flow and stamp that it had in the caller."""


class PortValue(NamedTuple):
    """A tensor that was found in an argument or a result."""

    path: str
    tensor: Tensor
    leaves: tuple[Leaf, ...] = ()
    """Its declarations, if its shape fits them. A union may give several."""
    error: Conflict | None = None
    """The error that the ordinary checker found in it."""


def undeclared(values: Iterable[tuple[str, Any]]) -> list[PortValue]:
    """Return the tensors in some named values, about which nothing is declared."""
    return [PortValue(*found) for name, value in values for found in tensors_in(value, name)]


class Ports:
    """Checks the arguments and results of calls, and reports each call to the listener as a step."""

    def __init__(self, following: Following, sees_undeclared: bool = False) -> None:
        self._following, self._flows, self._listener = following, following.flows, following.listener
        self._sees_undeclared = sees_undeclared

    def checked_call(self, site: Site, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call a checked function. This replaces the ordinary checker while the engine runs."""
        owner = args[0] if args else None
        with unfollowed():
            path = self._following.monitor.places.path_of(owner) if is_built(owner) else ""
            step, plan = Step(site.name(args), path, "typed"), site.plan(owner)
        return self.call(step, Walk(plan, args, kwargs), lambda: site.function(*args, **kwargs))

    def call(self, step: Step, walk: Walk, function: Callable[[], Any]) -> Any:
        """Check the arguments of `walk`, call `function`, and check its result."""
        with unfollowed():
            values = self._values_at_ports(step, "input", walk.plan, walk.visit_inputs())
            if self._sees_undeclared:
                values = _completed(values, _by_port(walk))
            saved = self.enter(step, values)
        try:
            result = function()
            with unfollowed():
                # These are read before the walk tags them.
                tensors = tensors_in(result) if walk.plan.outputs is not None else ()
                untagged = {id(tensor): self._flows.get(tensor) for _, tensor in tensors}
                values = self._values_at_ports(step, "output", walk.plan, walk.visit_outputs(result))
                if self._sees_undeclared:
                    values = _completed(values, [("output", result)])
        except BaseException:
            self.leave(saved, [])
            raise
        with unfollowed():
            self.leave(saved, values, untagged)
        return result

    def _values_at_ports(self, step: Step, side: Side, plan: Plan, visits: list[Visit]) -> list[PortValue]:
        values = []
        for visit in visits:
            fault = visit.fault
            error = _explained(fault, plan, step, side) if fault else None
            if isinstance(visit.value, Tensor) and visit.place:
                fits = fault is None or fault.problem is Problem.TAG
                values.append(PortValue(visit.path, visit.value, visit.leaves if fits else (), error))
            elif error:
                self._listener.problems(step, side, [(visit.path or None, error)])
        return values

    def enter(self, step: Step, values: list[PortValue]) -> SavedFlows:
        """Begin a step. Until it ends, each argument has the type that its port declares."""
        flows = self._flows
        arrivals = [_arrival(each, flows.get(each.tensor), meaning.at_input) for each in values]
        self._listener.begin(step, arrivals)
        saved: SavedFlows = {}
        inside: dict[int, Known] = {}
        for value, arrival in zip(values, arrivals, strict=True):
            tensor = value.tensor
            saved[id(tensor)] = tensor, arrival.flow, flows.stamp(tensor)
            flows.set(tensor, arrival.passed(step, "input", _shared(inside, tensor, arrival.after)))
        self._judge_values(step, "input", values, arrivals)
        return saved

    def leave(
        self, saved: SavedFlows, values: list[PortValue], untagged: Mapping[int, Flow] | None = None
    ) -> None:
        """End the running step. If the checker has tagged its outputs, `untagged` has their earlier flows."""
        flows, step = self._flows, self._listener.running[-1]
        arrivals = []
        for each in values:
            flow = (untagged and untagged.get(id(each.tensor))) or flows.get(each.tensor)
            inputs = (flows.get(tensor) for tensor, _, _ in saved.values())
            arrivals.append(_arrival(each, flow, functools.partial(_at_output, step, flow, inputs)))
        self._listener.finish(arrivals)
        if not self._following.is_active:
            return
        outside = {
            address: flows.set(tensor, flow).known
            for address, (tensor, flow, then) in saved.items()
            if flows.stamp(tensor) == then
        }
        for value, arrival in zip(values, arrivals, strict=True):
            tensor = value.tensor
            flows.set(tensor, arrival.passed(step, "output", _shared(outside, tensor, arrival.after)))
        self._judge_values(step, "output", values, arrivals)

    def _judge_values(self, step: Step, side: Side, values: list[PortValue], arrivals: list[Arrival]) -> None:
        if step.kind != "typed" or not switches.semantic_checks.on:
            return
        monitor, declared = self._following.monitor, []
        for value, arrival in zip(values, arrivals, strict=True):
            if arrival.stated and not arrival.conflict:
                declared.append(value_ranges.Declared(value.path, value.tensor, arrival.stated, arrival.flow))
                for suspicion in arrival.flow.suspicions:
                    if arrival.stated.is_named:
                        suspicion.at_port(monitor)
        value_ranges.at_ports(step.function, side, declared, monitor)


def _explained(fault: Fault, plan: Plan, step: Step, side: Side) -> Conflict:
    error = error_for(fault, plan, step.function, side)
    verb = "pass" if side == "input" else "return"
    hint = error.hint or f"{verb} {error.expected}, or correct the declaration"
    return Conflict(str(error.problem), hint, error.expected, error.got, error=error)


def _by_port(walk: Walk) -> list[tuple[str, Any]]:
    """Return the arguments of a call by name. A module is no input."""
    names = [port.name for port in walk.plan.inputs if port.position < len(walk.args)]
    named = [*zip(names, walk.args, strict=False), ("args", walk.args[len(names) :]), *walk.kwargs.items()]
    return [(name, value) for name, value in named if not isinstance(value, nn.Module)]


def _completed(values: list[PortValue], arguments: list[tuple[str, Any]]) -> list[PortValue]:
    """Add the tensors of a call that no declaration covers."""
    seen = {id(each.tensor) for each in values}
    others = [each for each in arguments if id(each[1]) not in seen]
    return values + [each for each in undeclared(others) if id(each.tensor) not in seen] if others else values


def _shared(held: dict[int, Known], tensor: Tensor, known: Known) -> Known:
    """Return what all the types of one tensor agree on, since it may be in several ports at once."""
    held[id(tensor)] = agreed(held.get(id(tensor), known), known)
    return held[id(tensor)]


def _arrival(value: PortValue, flow: Flow, judge: Callable[[Known, Known, str], Conflict | None]) -> Arrival:
    """Return the checker's verdict on a tensor or, if that lets it pass, the verdict of `judge`."""
    path, _, leaves, error = value
    found = flow.known
    arrival = Arrival(path, flow, found)
    if error:
        arrival.conflict, arrival.checked = error, "shape"
    if not leaves:
        return arrival
    is_judged, rank = switches.semantic_checks.on, len(flow.shape)
    stated = stated_by(leaves[0].type, rank)
    if len(leaves) > 1 or not _is_as_stated(stated, found):
        options = [stated_by(leaf.type, rank) for leaf in leaves]
        if is_judged and not error:
            verdicts = [judge(each, found, "result" if path == "return" else path) for each in options]
            if verdicts[0] and all(verdicts):
                arrival.conflict = verdicts[0]._replace(expected=" | ".join(map(describe_node, leaves)))
            else:
                options = [each for each, verdict in zip(options, verdicts, strict=True) if not verdict]
        stated = functools.reduce(agreed, options)
    arrival.declare(stated)
    arrival.order_checked = is_judged and found.is_named and stated.is_named
    if arrival.conflict or (is_judged and stated.elements and covers(stated.elements, found.elements)):
        arrival.checked = "meaning"
    elif any(leaf.type.dims is not None for leaf in leaves):
        arrival.checked = "shape"
    return arrival


def _is_as_stated(stated: Known, found: Known) -> bool:
    """Most tensors arrive with exactly the type that the port declares, and need no further check."""
    if stated.elements is not found.elements:
        return False
    for ours, theirs in zip(stated.axes, found.axes, strict=True):
        if theirs.normalised or (theirs.label and ours[:2] != theirs[:2]):
            return False
    return True


def _is_own_input(flow: Flow, step: Step) -> bool:
    """Tell whether a result has the meaning that one of the arguments was declared to have."""
    origin, elements = flow.origin, flow.known.elements
    if elements is None or not isinstance(origin, End) or origin.step is not step or origin.known is None:
        return False
    return origin.known.elements is elements or isinstance(elements, LogWeights)


def _at_output(
    step: Step, flow: Flow, inputs: Iterable[Flow], stated: Known, found: Known, name: str
) -> Conflict | None:
    if _is_own_input(flow, step):  # A function may scale or shift its argument, and declare a new meaning.
        found = Known(found.axes)
    return meaning.at_output(stated, found, name) or meaning.lost_batch(stated, flow, inputs)
