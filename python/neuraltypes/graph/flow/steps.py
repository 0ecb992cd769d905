"""The graph that a trace builds: its steps, their ports, and the edges between these."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from neuraltypes.graph.flow.findings import Connection


@dataclass(eq=False, slots=True)
class Step:
    """One call of a module, a checked function or a loss; or an operation that joins several outputs."""

    function: str
    """Such as `Encoder.forward`, `Linear` or `add`."""
    path: str = ""
    """Where the module is in the model, such as `blocks.3.attention`."""
    kind: Literal["typed", "untyped", "operation"] = "operation"
    steps: list["Step"] = field(default_factory=list)
    """What it called, in order."""
    inputs: list["Edge"] = field(default_factory=list)
    outputs: list["Edge"] = field(default_factory=list)
    """The edges that reach its output ports from inside. A step that called nothing has only faulty ones."""
    problems: list[str] = field(default_factory=list)
    """Its violations that belong to no tensor, such as a missing argument."""

    @property
    def name(self) -> str:
        return self.path or self.function

    @property
    def title(self) -> str:
        return f"{self.path} ({self.function})" if self.path else self.function


class End(NamedTuple):
    """One port of one step."""

    step: Step
    side: Literal["input", "output"]
    port: str = ""


class Edge(NamedTuple):
    source: End | None
    """`None` for a tensor that comes from no port, such as a parameter or a new one."""
    target: End
    connection: Connection
