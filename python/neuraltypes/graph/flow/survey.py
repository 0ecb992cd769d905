"""The checker's walk, made to carry on past a fault and to tell what it met."""

import functools
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from neuraltypes.checking.arrays import field_names
from neuraltypes.checking.faults import Fault
from neuraltypes.checking.plan import MAX_DEPTH, Choice, Leaf, Plan, Port, leaves
from neuraltypes.checking.walk import Walk


class Sighting(NamedTuple):
    """One tensor in one port."""

    path: str
    tensor: Tensor
    leaves: tuple[Leaf, ...] = ()
    """What is declared about it. In a union, that may be any of several things."""
    fault: Fault | None = None


class Survey(Walk):
    """After `check_inputs` or `check_outputs`, `sightings` gives all that the check has come across."""

    def __init__(self, plan: Plan, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__(plan, args, kwargs)
        # By port and value, since a formula that had to wait makes the walk go round twice.
        self._found: dict[tuple[str, int], tuple[list[Sighting], Fault | None]] = {}
        self._met: dict[int, tuple[tuple[Leaf, ...], Fault | None]] = {}
        self._unions = 0
        self._alternatives: tuple[Leaf, ...] = ()

    def sightings(self) -> tuple[list[Sighting], list[Fault]]:
        """Return the tensors, and the faults that belong to none of them; and start afresh."""
        found, self._found = self._found.values(), {}
        return [each for seen, _ in found for each in seen], [fault for _, fault in found if fault]

    def _port(self, port: Port, value: Any) -> None:
        if port.node is None and isinstance(value, nn.Module):
            return
        met = self._met = {}
        other = super()._port(port, value)
        if other and isinstance(other.value, Tensor):
            met[id(other.value)], other = (tuple(leaves(other.node)), other), None
        seen = []
        for path, tensor in tensors_in(value):
            declared, fault = met.get(id(tensor), ((), None))
            if fault:
                fault.port, fault.path = port, path
            seen.append(Sighting(port.name + path, tensor, declared, fault))
        # A tensor that only the plan knows how to reach, such as one in a set, still has its fault reported.
        for hidden in met.keys() - {id(each.tensor) for each in seen} if len(met) > 1 or not seen else ():
            if fault := met[hidden][1]:
                fault.port, other = port, other or fault
        self._found[port.name, id(value)] = seen, other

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


def tensors_in(value: Any, path: str = "", around: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in lists, tuples, mappings and dataclasses, with a path such as `[2].mask`."""
    if isinstance(value, Tensor):
        yield path, value
        return
    parts: list[tuple[str, Any]]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        parts = [(f".{name}", item) for name, item in zip(value._fields, value, strict=True)]
    elif isinstance(value, (list, tuple)):
        parts = [
            (f"[{at}]", item) for at, item in enumerate(value) if not isinstance(item, (int, float, str))
        ]
    elif isinstance(value, dict):
        parts = [(f"[{reprlib.repr(key)}]", item) for key, item in value.items()]
    else:
        parts = [(f".{name}", getattr(value, name, None)) for name in field_names(value)]
    if parts and id(value) not in around and len(around) < MAX_DEPTH:
        for step, item in parts:
            yield from tensors_in(item, path + step, (*around, id(value)))
