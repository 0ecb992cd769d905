"""What `trace` and `watch` report, as plain data."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from neuraltypes.checking.messages import Side
from neuraltypes.running.text import printable

type Checked = Literal["meaning", "shape", "nothing"]

RULE_NAMES = (
    "meaning",
    "loss input",
    "broadcast",
    "scrambled axes",
    "attention mask",
    "values",
    "not finite",
    "randomness in evaluation",
    "not optimised",
    "no gradient",
    "stale gradient",
)


def laid_out(headline: str, details: Iterable[tuple[str, str | None]]) -> str:
    """Return a message in the layout of the checker's errors. Empty details are left out."""
    lines = (f"  {label:<9} {text}" for label, text in details if text)
    return "\n".join(map(printable, (headline, *lines)))


@dataclass(frozen=True)
class Finding:
    """Something that is probably a bug, at one place in a program. It prints as a message.

    Args:
        rule: The name of the rule that found it, such as `"loss input"`.
        problem: What is wrong, in one line.
        evidence: Pairs of a short label and a fact, such as `("got", "(32, 10) ProbsType")`.
        hint: The usual fix.
        location: The file and line of the user's code.
        module: The path of the module in its model. It is `""` for the model itself, and outside it.

    Examples:
        >>> from neuraltypes.graph.flow import Finding
        >>> print(Finding("broadcast", "sub grows (8, 1) to (8, 8)", hint="squeeze it", location="a.py:3"))
        broadcast: sub grows (8, 1) to (8, 8)
          hint      squeeze it
          at        a.py:3
    """

    rule: str
    problem: str
    evidence: tuple[tuple[str, str], ...] = ()
    hint: str = ""
    location: str | None = None
    module: str = ""

    @property
    def message(self) -> str:
        """The whole finding as text."""
        details = (*self.evidence, ("in", self.module), ("hint", self.hint), ("at", self.location))
        return laid_out(f"{self.rule}: {self.problem}", details)

    def to_dict(self) -> dict[str, Any]:
        """Return the finding in a form that `json.dumps` takes."""
        return {**asdict(self), "evidence": dict(self.evidence), "message": self.message}

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Violation:
    """A value that breaks a declaration, or an operation that breaks a rule. It prints as a message.

    Examples:
        >>> import torch
        >>> from neuraltypes import trace
        >>> [violation] = trace(lambda x: (x[:, :1] - torch.rand(4)).mean(), torch.rand(4, 2)).violations
        >>> violation.rule, violation.consumer
        ('broadcast', 'sub')
    """

    producer: str | None
    """The module or function that gave the tensor its type, or `None` if the tensor comes from none."""
    operations: tuple[str, ...]
    """The operations between the producer and the consumer."""
    consumer: str
    """A module's path in the model, such as `blocks.3.attention`, or else a function's name."""
    module: str
    """The path of the consumer, or of the module around it. It is `""` for the model itself."""
    side: Side
    port: str | None
    problem: str
    hint: str
    location: str | None
    """The file and line of the call."""
    message: str = field(repr=False)
    rule: str = "meaning"
    """The name of the rule that found it, such as `"loss input"`."""

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Connection:
    """The path of one tensor from one port to the next.

    Examples:
        >>> import torch
        >>> from neuraltypes import trace
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.ReLU())
        >>> [(each.consumer, each.tensor) for each in trace(model, torch.rand(2, 3)).connections]
        [('0', '(2, 3)'), ('1', '(2, 5)'), ('Sequential', '(2, 5)')]
    """

    producer: str | None
    operations: tuple[str, ...]
    consumer: str
    side: Side
    """`"output"` if the consumer returns the tensor."""
    port: str
    tensor: str
    """Its axes, sizes and meaning, such as `(B=2, T=5, V=27) LogitsType`."""
    checked: Checked
    violation: Violation | None = None
    order_checked: bool = False
    """Whether the names of its axes were known, and their order was compared with the consumer's."""
