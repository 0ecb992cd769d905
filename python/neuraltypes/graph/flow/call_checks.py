"""The checker's walk, made to carry on past a fault and to tell what it met."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from neuraltypes.checking.faults import Fault, Problem
from neuraltypes.checking.messages import Side
from neuraltypes.checking.plan import Choice, Leaf, Port, leaves
from neuraltypes.checking.site import Site
from neuraltypes.checking.walk import Walk
from neuraltypes.graph.flow.conflicts import Conflict
from neuraltypes.running.nests import tensors_in


class Sighting(NamedTuple):
    """One tensor in one port."""

    path: str
    tensor: Tensor
    leaves: tuple[Leaf, ...] = ()
    """What is declared about it, if its shape fits. In a union, that may be any of several things."""
    objection: Conflict | None = None
    """The checker's."""


type Problems = list[tuple[str | None, Conflict]]
"""The checker's objections that belong to no tensor, each with its port if it has one."""


class Survey(Walk):
    """The check of one call. `inputs` and `outputs` give each tensor on their side, and all the faults."""

    def __init__(self, site: Site, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__(site.plan(args[0] if args else None), args, kwargs)
        self._site = site
        self._side: Side = "input"
        # By port and value, since a formula that had to wait makes the walk go round twice.
        self._found: dict[tuple[str, int], tuple[list[Sighting], list[Fault]]] = {}
        self._met: dict[int, tuple[tuple[Leaf, ...], Fault | None]] = {}
        self._unions = 0
        self._alternatives: tuple[Leaf, ...] = ()

    def inputs(self) -> tuple[list[Sighting], Problems]:
        return self._findings(self.check_inputs())

    def outputs(self, result: Any) -> tuple[list[Sighting], Problems]:
        self._side, self._found = "output", {}
        return self._findings(None if self.plan.outputs is None else self.check_outputs(result))

    def _findings(self, last: Fault | None) -> tuple[list[Sighting], Problems]:
        sightings, faults = [], []
        for seen, others in self._found.values():
            sightings += seen
            faults += others
        return sightings, [
            (fault.port.name + fault.path if fault.port else None, self._explained(fault))
            for fault in filter(None, (*faults, last))
        ]

    def _explained(self, fault: Fault) -> Conflict:
        error = self._site.error(fault, self, self._side)
        verb = "pass" if self._side == "input" else "return"
        hint = error.hint or f"{verb} {error.expected}, or correct the declaration"
        return Conflict(str(error.problem), hint, error.expected, error.got)

    def _port(self, port: Port, value: Any) -> None:
        if port.node is None and isinstance(value, nn.Module):
            return
        met = self._met = {}
        other = super()._port(port, value)
        if other and isinstance(other.value, Tensor):
            met[id(other.value)], other = (tuple(leaves(other.node)), other), None
        faults = {address: fault for address, (_, fault) in met.items() if fault}
        sightings = []
        for path, tensor in tensors_in(value, port.name):
            declared, fault = met.get(id(tensor), ((), None))
            if fault:
                faults.pop(id(tensor), None)
                fault.port, fault.path = port, path.removeprefix(port.name)
                declared = declared if fault.problem is Problem.TAG else ()
            sightings.append(Sighting(path, tensor, declared, self._explained(fault) if fault else None))
        for fault in faults.values():  # Only the plan knows how to reach these tensors, as in a set.
            fault.port = port
        self._found[port.name, id(value)] = sightings, [*faults.values(), *filter(None, [other])]

    def _leaf(self, leaf: Leaf, value: Any, depth: int, level: int = 0) -> Fault | None:
        fault = super()._leaf(leaf, value, depth, level)
        if not isinstance(value, Tensor) or (fault and self._unions):
            return fault
        fitting = [each for each in self._alternatives if each.rank in (None, value.ndim)]
        declared, earlier = self._met.get(id(value), ((), None))
        self._met[id(value)] = (*declared, *(fitting or (leaf,))), earlier or fault
        return None

    def _choice(self, node: Choice, value: Any, depth: int) -> Fault | None:
        outer = self._alternatives
        self._unions, self._alternatives = self._unions + 1, outer or _alternatives(node)
        fault = super()._choice(node, value, depth)
        self._unions, self._alternatives = self._unions - 1, outer
        return fault


@functools.lru_cache(maxsize=256)
def _alternatives(union: Choice) -> tuple[Leaf, ...]:
    """The walk takes the first arm that fits, but an untagged tensor may belong to a later one."""
    return tuple(leaves(union)) if sum(bool(leaves(arm)) for arm in union.arms) > 1 else ()
