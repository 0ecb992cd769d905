"""What `verify` returns."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from neuraltypes.running.text import aligned

Index = tuple[int | None, ...]
"""A place in a tensor. `None` stands for a whole axis."""


@dataclass(frozen=True)
class Witness:
    """Where a check failed. What does not apply is `None`."""

    output: str | None = None
    output_index: Index | None = None
    input: str | None = None
    input_index: Index | None = None
    parameters: tuple[str, ...] = ()
    module: str | None = None
    """The first submodule at fault, as `get_submodule` takes it: `""` is the model itself."""


@dataclass(frozen=True)
class Result:
    """The verdict of one check."""

    status: Literal["passed", "failed", "skipped"]
    reason: str = ""
    """What was covered, what went wrong, or why the check could not see anything."""
    witness: Witness | None = None
    notes: tuple[str, ...] = ()
    """What was assumed or set aside."""


@dataclass(frozen=True, repr=False)
class Report:
    """The result of each check, by name. It prints as a table."""

    results: Mapping[str, Result]

    @property
    def ok(self) -> bool:
        """Whether no check failed. A skipped check does not count."""
        return all(result.status != "failed" for result in self.results.values())

    def __bool__(self) -> bool:
        return self.ok

    def raise_if_failed(self) -> None:
        """Raise `VerificationError`, with the rows of the failed checks, if there are any."""
        if not self.ok:
            raise VerificationError(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON's types."""
        plain: dict[str, Any] = json.loads(self.to_json())
        return plain

    def to_json(self) -> str:
        results = {name: asdict(result) for name, result in self.results.items()}
        return json.dumps({"ok": self.ok, "results": results}, indent=2)

    def __repr__(self) -> str:
        rows = [("check", "status", "detail")]
        for name, result in self.results.items():
            first, *more = [*(result.reason.splitlines() or [""]), *(f"note: {n}" for n in result.notes)]
            rows += [(name, result.status, first), *(("", "", line) for line in more)]
        return aligned(rows)


class VerificationError(RuntimeError):
    """A model failed a check. `report` has all the results."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        failed = {name: result for name, result in self.report.results.items() if result.status == "failed"}
        return f"the model failed verification\n{Report(failed)}"


def place(port: str, index: Index) -> str:
    """Return text such as `x[1, :, 4]`."""
    return f"{port}[{', '.join(':' if at is None else str(at) for at in index)}]" if index else port
