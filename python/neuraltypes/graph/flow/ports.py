"""Judges each tensor at the ports of a checked call, and gives it the type that the port declares."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuraltypes.checking import switches
from neuraltypes.checking.faults import Fault, Problem, Visit
from neuraltypes.checking.messages import Side, describe_node, error_for
from neuraltypes.checking.plan import Leaf, Plan
from neuraltypes.checking.site import Site
from neuraltypes.checking.walk import Walk
from neuraltypes.graph.flow.detectors import meaning, value_ranges
from neuraltypes.graph.flow.detectors.alarms import Conflict
from neuraltypes.graph.flow.following import Following
from neuraltypes.graph.flow.listeners import Arrival
from neuraltypes.graph.flow.places import is_built
from neuraltypes.graph.flow.tracking.flows import Flow
from neuraltypes.graph.flow.tracking.known_types import Known, LogWeights, agreed, covers, stated_by
from neuraltypes.graph.flow.tracking.steps import End, Step
from neuraltypes.running.nests import tensors_in

type Lent = dict[int, tuple[Tensor, Flow, int]]
"""A call's tensors by address, each with the flow and the stamp that it has for the caller."""

unfollowed = torch._C.DisableTorchFunction
"""Keeps the engine's own looks at tensors from being followed."""


class Sighting(NamedTuple):
    """One tensor in one port."""

    path: str
    tensor: Tensor
    leaves: tuple[Leaf, ...] = ()
    """What is declared about it, if its shape fits. In a union, that may be any of several things."""
    objection: Conflict | None = None
    """The checker's."""


def undeclared(values: Iterable[tuple[str, Any]]) -> list[Sighting]:
    """Return the tensors in some named values, about which nothing is declared."""
    return [Sighting(*found) for name, value in values for found in tensors_in(value, name)]


class Ports:
    """Makes a step of each call that it is shown."""

    def __init__(self, following: Following, sees_undeclared: bool = False) -> None:
        self._following, self._flows, self._listener = following, following.flows, following.listener
        self._sees_undeclared = sees_undeclared

    def checked_call(self, site: Site, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Check and make a call of a checked function, in the checker's place."""
        owner = args[0] if args else None
        with unfollowed():
            path = self._following.monitor.places.path_of(owner) if is_built(owner) else ""
            step, plan = Step(site.name(args), path, "typed"), site.plan(owner)
        return self.call(step, Walk(plan, args, kwargs), lambda: site.function(*args, **kwargs))

    def call(self, step: Step, walk: Walk, function: Callable[[], Any]) -> Any:
        """Check the arguments of `walk`, call `function`, and check its result."""
        with unfollowed():
            sightings = self._sightings(step, "input", walk.plan, walk.visit_inputs())
            if self._sees_undeclared:
                sightings = _completed(sightings, _by_port(walk))
            lent = self.enter(step, sightings)
        try:
            result = function()
            with unfollowed():
                # These are read before the walk tags them.
                tensors = tensors_in(result) if walk.plan.outputs is not None else ()
                untagged = {id(tensor): self._flows.get(tensor) for _, tensor in tensors}
                sightings = self._sightings(step, "output", walk.plan, walk.visit_outputs(result))
                if self._sees_undeclared:
                    sightings = _completed(sightings, [("output", result)])
        except BaseException:
            self.leave(lent, [])
            raise
        with unfollowed():
            self.leave(lent, sightings, untagged)
        return result

    def _sightings(self, step: Step, side: Side, plan: Plan, visits: list[Visit]) -> list[Sighting]:
        sightings = []
        for visit in visits:
            fault = visit.fault
            objection = _explained(fault, plan, step, side) if fault else None
            if isinstance(visit.value, Tensor) and visit.place:
                fits = fault is None or fault.problem is Problem.TAG
                sightings.append(Sighting(visit.path, visit.value, visit.leaves if fits else (), objection))
            elif objection:
                self._listener.problems(step, side, [(visit.path or None, objection)])
        return sightings

    def enter(self, step: Step, sightings: list[Sighting]) -> Lent:
        """Begin a step. Inside it, its tensors come from its ports and have the types of these."""
        flows = self._flows
        arrivals = [_arrival(each, flows.get(each.tensor), meaning.at_input) for each in sightings]
        self._listener.begin(step, arrivals)
        lent: Lent = {}
        inside: dict[int, Known] = {}
        for sighting, arrival in zip(sightings, arrivals, strict=True):
            tensor = sighting.tensor
            lent[id(tensor)] = tensor, arrival.flow, flows.stamp(tensor)
            flows.set(tensor, arrival.passed(step, "input", _shared(inside, tensor, arrival.beyond)))
        self._judge_values(step, "input", sightings, arrivals)
        return lent

    def leave(
        self, lent: Lent, sightings: list[Sighting], untagged: Mapping[int, Flow] | None = None
    ) -> None:
        """End the running step. If the checker has tagged its outputs, `untagged` has their earlier flows."""
        flows, step = self._flows, self._listener.running[-1]
        arrivals = []
        for each in sightings:
            flow = (untagged and untagged.get(id(each.tensor))) or flows.get(each.tensor)
            inputs = (flows.get(tensor) for tensor, _, _ in lent.values())
            arrivals.append(_arrival(each, flow, functools.partial(_at_output, step, flow, inputs)))
        self._listener.finish(arrivals)
        if not self._following.is_active:
            return
        outside = {
            address: flows.set(tensor, flow).known
            for address, (tensor, flow, then) in lent.items()
            if flows.stamp(tensor) == then
        }
        for sighting, arrival in zip(sightings, arrivals, strict=True):
            tensor = sighting.tensor
            flows.set(tensor, arrival.passed(step, "output", _shared(outside, tensor, arrival.beyond)))
        self._judge_values(step, "output", sightings, arrivals)

    def _judge_values(
        self, step: Step, side: Side, sightings: list[Sighting], arrivals: list[Arrival]
    ) -> None:
        if step.kind != "typed" or not switches.semantic_checks.on:
            return
        monitor, declared = self._following.monitor, []
        for sighting, arrival in zip(sightings, arrivals, strict=True):
            if arrival.stated and not arrival.conflict:
                declared.append(
                    value_ranges.Declared(sighting.path, sighting.tensor, arrival.stated, arrival.flow)
                )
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


def _completed(sightings: list[Sighting], values: list[tuple[str, Any]]) -> list[Sighting]:
    """Add the tensors of a call that no declaration covers."""
    seen = {id(each.tensor) for each in sightings}
    others = [each for each in values if id(each[1]) not in seen]
    return (
        sightings + [each for each in undeclared(others) if id(each.tensor) not in seen]
        if others
        else sightings
    )


def _shared(held: dict[int, Known], tensor: Tensor, known: Known) -> Known:
    """If others hold this very tensor under another type, either is right, so only what they share counts."""
    held[id(tensor)] = agreed(held.get(id(tensor), known), known)
    return held[id(tensor)]


def _arrival(
    sighting: Sighting, flow: Flow, judge: Callable[[Known, Known, str], Conflict | None]
) -> Arrival:
    """Return the checker's verdict on a tensor or, if that lets it pass, the verdict of `judge`."""
    path, _, leaves, objection = sighting
    found = flow.known
    arrival = Arrival(path, flow, found)
    if objection:
        arrival.conflict, arrival.checked = objection, "shape"
    if not leaves:
        return arrival
    is_judged, rank = switches.semantic_checks.on, len(flow.shape)
    stated = stated_by(leaves[0].type, rank)
    if len(leaves) > 1 or not _is_as_stated(stated, found):
        options = [stated_by(leaf.type, rank) for leaf in leaves]
        if is_judged and not objection:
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
    """Most tensors arrive with the very type that the port declares, and need no judging."""
    if stated.elements is not found.elements:
        return False
    for ours, theirs in zip(stated.axes, found.axes, strict=True):
        if theirs.normalised or (theirs.label and ours[:2] != theirs[:2]):
            return False
    return True


def _is_own_input(flow: Flow, step: Step) -> bool:
    """Tell whether a result has the meaning with which an argument came in."""
    origin, elements = flow.origin, flow.known.elements
    if elements is None or not isinstance(origin, End) or origin.step is not step or origin.known is None:
        return False
    return origin.known.elements is elements or isinstance(elements, LogWeights)


def _at_output(
    step: Step, flow: Flow, inputs: Iterable[Flow], stated: Known, found: Known, name: str
) -> Conflict | None:
    if _is_own_input(flow, step):  # A function may say what its argument means once it is scaled or shifted.
        found = Known(found.axes)
    return meaning.at_output(stated, found, name) or meaning.lost_batch(stated, flow, inputs)
