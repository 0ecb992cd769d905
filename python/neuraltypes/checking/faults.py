"""What a walk finds. A fault is cheap, since a union may discard it: only the last one gets a message."""

import reprlib
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from neuraltypes.checking.plan import FieldName, Leaf, Node, Port

type Place = tuple[Any, ...]
"""Where a value is in a call: its `Port`, then the keys, positions and field names that lead to it."""


class Problem(Enum):
    """What is wrong with a value. The comment on a member says what `Fault.detail` holds.

    The later the member, the nearer the value came to fitting. A union that fails reports its nearest arm.
    """

    TOO_DEEP = auto()
    TOO_MANY = auto()
    OUTPUT_COUNT = auto()  # How many values were returned.
    UNDECLARED = auto()
    MISSING = auto()
    CLASS = auto()
    VALUE = auto()
    KEY = auto()  # The key.
    LENGTH = auto()
    NO_ARM = auto()
    DEPTH = auto()  # How many lists were around the value.
    RANK = auto()
    DTYPE = auto()
    FORMULA = auto()  # The dim, and the exception from evaluating it.
    SIZE = auto()  # The dim, its actual size and the size that it should have.
    TAG = auto()  # The tensor's type.


class Bound(NamedTuple):
    """The size that a name has."""

    size: Any
    """A number, or a tuple of them for a variadic name."""
    place: Place
    """The value that bound it."""
    broadcast: bool = False
    """Whether a variadic name may still grow by broadcasting."""


@dataclass(eq=False, repr=False)
class Fault:
    """A value that does not fit its node."""

    problem: Problem
    node: Node | None
    value: Any
    place: Place = ()
    detail: Any = None
    sizes: dict[str, Bound] = field(default_factory=dict)
    """The sizes that were bound in the value's scope."""

    @property
    def port(self) -> Port | None:
        return self.place[0] if self.place else None


class Visit(NamedTuple):
    """A value that reached a leaf, or a fault that belongs to no leaf."""

    place: Place
    value: Any
    leaves: tuple[Leaf, ...]
    """The leaf that the value reached. In a union, the leaf of each arm that fits."""
    fault: Fault | None = None

    @property
    def port(self) -> Port | None:
        return self.place[0] if self.place else None

    @property
    def steps(self) -> tuple[Any, ...]:
        """The keys, positions and field names that lead from the port to the value."""
        return self.place[1:]

    @property
    def path(self) -> str:
        return place_text(self.place)


def place_text(place: Place) -> str:
    """Return a text such as `batch[2].mask`."""
    return place[0].name + "".join(map(_step_text, place[1:])) if place else ""


def key_text(key: Any) -> str:
    """Show a number or a string. Any other key could be a tensor, or have a `repr` that is slow or fails."""
    if isinstance(key, Enum):
        return f"{type(key).__name__}.{key.name}"
    return reprlib.repr(key) if isinstance(key, int | str) else f"<{key.__class__.__name__}>"


def _step_text(step: Any) -> str:
    return f".{step}" if type(step) is FieldName else f"[{key_text(step)}]"
