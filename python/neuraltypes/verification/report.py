"""What `verify` returns."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from neuraltypes.running.text import aligned, printable

Index = tuple[int | None, ...]
"""A place in a tensor. `None` stands for a whole axis."""


@dataclass(frozen=True)
class Witness:
    """Where a check failed. What does not apply is `None`.

    Examples:
        >>> import torch
        >>> from neuraltypes import verify
        >>> report = verify(torch.nn.Softmax(dim=0), torch.randn(4, 3))
        >>> witness = report.results["batch_independence"].witness
        >>> witness.input, witness.input_index
        ('input', (0, None))
    """

    output: str | None = None
    output_index: Index | None = None
    input: str | None = None
    input_index: Index | None = None
    parameters: tuple[str, ...] = ()
    module: str | None = None
    """The first submodule at fault, as `get_submodule` takes it: `""` is the model itself."""


@dataclass(frozen=True)
class Result:
    """The verdict of one check. A check of your own may return one.

    Examples:
        >>> from neuraltypes.verification import Result
        >>> Result("skipped", "the model has no decoder").status
        'skipped'
    """

    status: Literal["passed", "failed", "skipped"]
    reason: str = ""
    """What was covered, what went wrong, or why the check could not see anything."""
    witness: Witness | None = None
    notes: tuple[str, ...] = ()
    """What was assumed or set aside."""


@dataclass(frozen=True, repr=False)
class Report:
    """The result of each check, by name. It prints as a table.

    Examples:
        >>> import torch
        >>> from neuraltypes import verify
        >>> report = verify(torch.nn.Linear(3, 2), torch.randn(4, 3))
        >>> report.ok, report.results["finite"].status
        (True, 'passed')
    """

    results: Mapping[str, Result]
    required: tuple[str, ...] = ()
    """The checks that were asked for by name."""
    notes: tuple[str, ...] = ()
    """What was guessed about the inputs, which of them were made up, and what was accepted."""

    @property
    def problems(self) -> dict[str, Result]:
        """The checks that failed, and those that were required and saw nothing. If none saw anything, all."""
        if all(result.status == "skipped" for result in self.results.values()):
            return dict(self.results)
        return {
            name: result
            for name, result in self.results.items()
            if result.status == "failed" or (result.status == "skipped" and name in self.required)
        }

    @property
    def ok(self) -> bool:
        """Whether no check failed, each that was asked for by name saw something, and at least one did."""
        return bool(self.results) and not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def raise_if_failed(self) -> None:
        """Raise `VerificationError`, with the rows of the `problems`, unless the report is `ok`."""
        if not self.ok:
            raise VerificationError(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON's types."""
        plain: dict[str, Any] = json.loads(self.to_json())
        return plain

    def to_json(self) -> str:
        results = {name: asdict(result) for name, result in self.results.items()}
        return json.dumps(
            {"ok": self.ok, "results": results, "required": self.required, "notes": self.notes}, indent=2
        )

    def __repr__(self) -> str:
        rows = [("check", "status", "detail")]
        for name, result in self.results.items():
            first, *more = [*(result.reason.splitlines() or [""]), *(f"note: {n}" for n in result.notes)]
            rows += [(name, result.status, first), *(("", "", line) for line in more)]
        unseen = [name for name, result in self.problems.items() if result.status == "skipped"]
        verdict = [f"not ok: {', '.join(unseen)} saw nothing"] if unseen else []
        return "\n".join([aligned(rows), *(f"note: {printable(note)}" for note in self.notes), *verdict])


class VerificationError(RuntimeError):
    """A model failed a check. `report` has all the results.

    Examples:
        >>> import torch
        >>> from neuraltypes import verify
        >>> verify(torch.nn.Softmax(dim=0), torch.randn(4, 3)).raise_if_failed()
        Traceback (most recent call last):
        neuraltypes.verification.report.VerificationError: the model failed verification
        ...
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        problems = self.report.problems
        return f"the model failed verification\n{Report(problems, self.report.required, self.report.notes)}"


def place(port: str, index: Index) -> str:
    """Return text such as `x[1, :, 4]`."""
    return f"{port}[{', '.join(':' if at is None else str(at) for at in index)}]" if index else port
