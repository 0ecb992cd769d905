"""What a trace reports, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

from neuraltypes.checking.messages import Side

type Checked = Literal["meaning", "shape", "nothing"]


@dataclass(frozen=True)
class Violation:
    """A value that breaks a declaration, or that a torch function should not get. It prints as a message."""

    producer: str | None
    """The module or function that gave the tensor its type, or `None` if the tensor comes from none."""
    operations: tuple[str, ...]
    """What the tensor has gone through since."""
    consumer: str
    """A module's path in the model, such as `blocks.3.attention`, or else a function's name."""
    module: str
    """The path of the consumer, or of the module around it. The model's own is `""`."""
    side: Side
    port: str | None
    problem: str
    hint: str
    location: str | None
    """The file and line of the call."""
    message: str = field(repr=False)

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Connection:
    """One tensor's way to a port, from the last port that it passed."""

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
