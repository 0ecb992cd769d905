"""The graph that a trace builds: its steps, their ports, and the edges between these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from neuraltypes.checking.messages import Side
from neuraltypes.graph.flow.findings import Connection
from neuraltypes.graph.flow.tracking.known_types import Known


@dataclass(eq=False, slots=True)
class Step:
    """One call of a module, a checked function or a loss; or an operation that joins several outputs."""

    function: str
    """Such as `Encoder.forward`, `Linear` or `add`."""
    path: str = ""
    """Where the module is in the model, such as `blocks.3.attention`."""
    kind: Literal["typed", "untyped", "operation"] = "operation"
    steps: list[Step] = field(default_factory=list)
    """The steps that it called, in order."""
    inputs: list[Edge] = field(default_factory=list)
    outputs: list[Edge] = field(default_factory=list)
    """The edges that reach its output ports from inside. A step that called nothing has only faulty ones."""
    problems: list[str] = field(default_factory=list)
    """Its violations that belong to no tensor, such as a missing argument."""

    @property
    def name(self) -> str:
        return self.path or self.function

    @property
    def title(self) -> str:
        return f"{self.path} ({self.function})" if self.path else self.function


@dataclass(eq=False, slots=True)
class End:
    """One port of one step."""

    step: Step
    side: Side
    port: str = ""
    known: Known | None = None
    shape: Sequence[int | None] | None = None
    """The shape of the tensor that left the port, if one has. `known` is its type."""

    def __str__(self) -> str:
        if self.port not in ("", "return", self.side):
            return f"{self.step.title}, {self.side} {self.port!r}"
        return self.step.title + ", input" * (self.side == "input")


@dataclass(eq=False, slots=True)
class Join:
    """An operation on tensors from several origins. It becomes a step only if its result reaches a port."""

    operation: str
    origins: list[End | Join]
    end: End | None = None


class Edge(NamedTuple):
    source: End | None
    """`None` for a tensor that comes from no port, such as a parameter or a new one."""
    target: End
    connection: Connection
