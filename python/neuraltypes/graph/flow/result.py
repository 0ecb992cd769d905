"""What `trace` returns, as data, as a table and as a picture."""

import html
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from neuraltypes.graph.flow.drawing.folding import Folded, fold
from neuraltypes.graph.flow.drawing.picture import draw
from neuraltypes.graph.flow.findings import Connection, Violation
from neuraltypes.graph.flow.tracking.steps import End, Step
from neuraltypes.running.text import aligned, counted


@dataclass(frozen=True, repr=False, eq=False)
class Trace:
    """The findings of one forward pass. It prints as a table, and a notebook shows its picture too.

    Examples:
        >>> import torch
        >>> from neuraltypes import trace
        >>> result = trace(torch.nn.Linear(3, 5), torch.rand(2, 3))
        >>> result.ok, result.coverage
        (True, {'meaning': 0, 'shape': 0, 'nothing': 1})
    """

    violations: tuple[Violation, ...]
    connections: tuple[Connection, ...]
    error: Exception | None
    """What the model raised after a violation, if anything. The trace ends there."""
    _steps: Sequence[Step]

    @property
    def ok(self) -> bool:
        return not self.violations

    @property
    def coverage(self) -> dict[str, int]:
        """How many connections were checked for `"meaning"`, for `"shape"` only, and for `"nothing"`."""
        counts = Counter(connection.checked for connection in self.connections)
        return {"meaning": counts["meaning"], "shape": counts["shape"], "nothing": counts["nothing"]}

    @property
    def order_coverage(self) -> float:
        """The share of the connections at which the order of the axes was checked."""
        return sum(each.order_checked for each in self.connections) / max(len(self.connections), 1)

    def to_dict(self) -> dict[str, Any]:
        """Return the findings in a form that `json.dumps` takes."""
        return {
            "ok": self.ok,
            "violations": [*map(asdict, self.violations)],
            "connections": [*map(asdict, self.connections)],
            "coverage": self.coverage,
            "order_coverage": self.order_coverage,
            "error": self._error_text if self.error else None,
        }

    @property
    def _error_text(self) -> str:
        return f"{type(self.error).__name__}: {self.error}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Draw the picture with Graphviz. The suffix gives the format, such as `.svg`, `.png` or `.dot`."""
        path = Path(path)
        path.write_bytes(draw(fold(self._steps), path.suffix.removeprefix(".").lower()))

    def __repr__(self) -> str:
        coverage = self.coverage
        summary = (
            f"{counted(len(self.connections), 'connection')}: {coverage['meaning']:,} checked for meaning, "
            f"{coverage['shape']:,} for shape only, {coverage['nothing']:,} not at all. "
            f"{counted(len(self.violations), 'violation')}."
        )
        repeats = Counter(map(str, self.violations))
        messages = (text + (f"\n  ({times} times)" if times > 1 else "") for text, times in repeats.items())
        ending = f"The pass ended with {self._error_text}" if self.error else ""
        return "\n\n".join(filter(None, (_table(fold(self._steps)), summary, *messages, ending)))

    def _repr_html_(self) -> str:
        text = f"<pre>{html.escape(str(self))}</pre>"
        try:
            svg = draw(fold(self._steps), "svg").decode()
        except (ModuleNotFoundError, FileNotFoundError) as missing:
            return f"{text}<p>No picture: {html.escape(str(missing))}</p>"
        return svg[svg.index("<svg") :] + text


def _table(folded: Folded) -> str:
    def place(end: End, source: bool) -> str:
        """Return the step's name, and the port's too unless it is the step's only input or output."""
        name = folded.box_of[end.step].name
        if source == (end.side == "input"):
            return f"{name} ({end.side if end.port in (end.side, 'return') else f'{end.side} {end.port}'})"
        return name if end.port in ("", end.side, "return") else f"{name} ({end.port})"

    rows = [("from", "to", "tensor", "checked", "")]
    for (source, target, found), *others in folded.edges():
        notes = f"x{len(others) + 1}" if others else "", "VIOLATION" if found.violation else ""
        start = place(source, True) if source else "-"
        rows.append((start, place(target, False), found.tensor, found.checked, " ".join(filter(None, notes))))
    return aligned(rows)
