"""Takes tensors through the ports of a call: judges each, and gives it the type that it has beyond."""

import functools
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from neuraltypes.checking import switches
from neuraltypes.checking.arrays import shape_of
from neuraltypes.checking.messages import describe_node
from neuraltypes.graph.flow import conflicts
from neuraltypes.graph.flow.call_checks import Sighting
from neuraltypes.graph.flow.conflicts import Conflict
from neuraltypes.graph.flow.flows import Flow
from neuraltypes.graph.flow.known_types import Known, agreed, covers, stated_by
from neuraltypes.graph.flow.recording import Arrival, Recording
from neuraltypes.graph.flow.steps import End, Step

type Lent = dict[int, tuple[Tensor, Flow | None, int]]
"""A call's tensors by address, each with the flow and the stamp that it has for the caller."""
type _Judge = Callable[[Known, Known, str], Conflict | None]


def enter(recording: Recording, step: Step, sightings: list[Sighting]) -> Lent:
    """Begin a step. Inside it, its tensors come from its ports and have the types of these."""
    flows = recording.flows
    arrivals = [_arrival(each, flows.get(each.tensor), conflicts.at_input) for each in sightings]
    recording.begin(step, arrivals)
    lent: Lent = {}
    inside: dict[int, Known | None] = {}
    for sighting, arrival in zip(sightings, arrivals, strict=True):
        tensor = sighting.tensor
        lent[id(tensor)] = tensor, arrival.flow, flows.stamp(tensor)
        flows.set(tensor, arrival.passed(step, "input", _shared(inside, tensor, arrival.beyond)))
    return lent


def leave(
    recording: Recording,
    lent: Lent,
    sightings: list[Sighting],
    untagged: Mapping[int, Flow | None] | None = None,
) -> None:
    """End the running step. If the checker has tagged its outputs, `untagged` has their flows from before."""
    flows, step = recording.flows, recording.running[-1]
    arrivals = []
    for each in sightings:
        flow = flows.get(each.tensor) if untagged is None else untagged.get(id(each.tensor))
        judge = conflicts.at_output if each.leaves and not _is_own_input(flow, step) else None
        arrivals.append(_arrival(each, flow, judge))
    recording.finish(arrivals)

    outside = {
        address: flows.set(tensor, flow or Flow(None, None)).known
        for address, (tensor, flow, then) in lent.items()
        if flows.stamp(tensor) == then
    }
    for sighting, arrival in zip(sightings, arrivals, strict=True):
        tensor = sighting.tensor
        known = None if isinstance(tensor, nn.Parameter) else _shared(outside, tensor, arrival.beyond)
        flows.set(tensor, arrival.passed(step, "output", known))


def _shared(held: dict[int, Known | None], tensor: Tensor, known: Known | None) -> Known | None:
    """If others hold this very tensor under another type, either is right, so only what they share counts."""
    held[id(tensor)] = agreed(held.get(id(tensor), known), known)
    return held[id(tensor)]


def _arrival(sighting: Sighting, flow: Flow | None, judge: _Judge | None) -> Arrival:
    """Return the checker's verdict on a tensor or, if that lets it pass, the verdict of `judge`."""
    path, tensor, leaves, objection = sighting
    arrival = Arrival(path, flow, () if nn.parameter.is_lazy(tensor) else shape_of(tensor) or ())
    if objection:
        arrival.conflict, arrival.checked = objection, "shape"
    if not leaves:
        return arrival
    options = [stated_by(leaf.type, len(arrival.shape)) for leaf in leaves]
    found = arrival.known if switches.semantic_checks.on else None
    if found and judge and not objection and options[0] is not found:
        verdicts = [judge(stated, found, "result" if path == "return" else path) for stated in options]
        if verdicts[0] and all(verdicts):
            arrival.conflict = verdicts[0]._replace(expected=" | ".join(map(describe_node, leaves)))
        else:
            options = [stated for stated, verdict in zip(options, verdicts, strict=True) if not verdict]
    stated = arrival.stated = functools.reduce(agreed, options[1:], options[0])  # type: ignore[arg-type]
    if arrival.conflict or (found and stated.elements and covers(stated.elements, found.elements)):
        arrival.checked = "meaning"
    elif any(leaf.type.dims is not None for leaf in leaves):
        arrival.checked = "shape"
    return arrival


def _is_own_input(flow: Flow | None, step: Step) -> bool:
    """Tell whether a result is an argument, at most copied or scaled. A function may say what that is now."""
    if flow is None or flow.known is None or not isinstance(flow.origin, End) or flow.origin.step is not step:
        return False
    entered = flow.origin.known
    return entered is not None and (entered.axes, entered.inferred) == (flow.known.axes, flow.known.inferred)
