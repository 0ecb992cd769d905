"""What a walk finds. It becomes a message only if it turns out to be the verdict."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from neuraltypes.checking.plan import Node, Port


class Problem(Enum):
    """The comment on each says what `Fault.detail` holds."""

    MISSING = auto()
    UNDECLARED = auto()
    UNRESOLVED = auto()
    OUTPUT_COUNT = auto()  # How many values were returned.
    CLASS = auto()
    LENGTH = auto()
    NO_ARM = auto()
    DEPTH = auto()  # How many lists were around the value.
    TOO_DEEP = auto()
    TOO_MANY = auto()
    RANK = auto()
    DTYPE = auto()
    SIZE = auto()  # The dim, its actual size and the size that it should have.
    FORMULA = auto()  # The dim, and the exception from evaluating it.
    TAG = auto()  # The tensor's type.


@dataclass
class Fault:
    problem: Problem
    node: Node | None
    value: Any
    detail: Any = None
    path: str = ""
    """The way from the port to the value, such as `[2].mask`."""
    port: Port | None = None
    sizes: dict[str, Any] = field(default_factory=dict)
    """The bindings at the time, which an arm of a union then takes back."""

    def inside(self, step: str) -> Fault:
        """Put one more step in front of the path."""
        self.path = step + self.path
        return self
