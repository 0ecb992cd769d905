"""What `watch` has found."""

import json
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from neuraltypes.graph.flow.findings import Finding
from neuraltypes.running.text import aligned, counted
from neuraltypes.types.exceptions import NeuralTypeWarning
from neuraltypes.watching.ignoring import Ignored


class WatchReport:
    """The findings of a `watch` block, one for each rule and place. It prints as a table.

    Attributes:
        steps: How many times an optimizer has stepped.
        watched_steps: The numbers of the steps that were watched, counted from 1.

    Examples:
        >>> import neuraltypes
        >>> with neuraltypes.watch() as report:
        ...     pass
        >>> report.ok, report.findings
        (True, [])
        >>> print(report)
        0 findings. Watched 0 of 0 optimizer steps.
    """

    def __init__(self, ignored: Ignored, outer: WatchReport | None = None) -> None:
        self.steps = 0
        self.watched_steps: list[int] = []
        self.ignored = ignored
        self.failing = False
        """True once an exception is leaving the block. A warning that is an error must not replace it."""
        self._outer = outer
        self._findings: dict[tuple[str, str | None], Finding] = {}
        self._warned: set[tuple[str, str | None]] = set()
        self._provisional: list[tuple[str, str | None]] = []

    @property
    def findings(self) -> list[Finding]:
        """The findings so far, in the order in which they were made."""
        return [*self._findings.values()]

    @property
    def ok(self) -> bool:
        """True if nothing was found."""
        return not self._findings

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data."""
        findings = [finding.to_dict() for finding in self.findings]
        steps = {"steps": self.steps, "watched_steps": [*self.watched_steps]}
        return {"ok": self.ok, "findings": findings, **steps}

    def to_json(self) -> str:
        """Return `to_dict()` as JSON."""
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        rows = [(each.rule, each.location or "-", each.module or "-", each.problem) for each in self.findings]
        table = f"{aligned([('rule', 'at', 'in', 'problem'), *rows])}\n\n" if rows else ""
        watched = f"{len(self.watched_steps)} of {counted(self.steps, 'optimizer step')}"
        return f"{table}{counted(len(rows), 'finding')}. Watched {watched}."

    __repr__ = __str__

    def add(self, finding: Finding, warn: bool = True) -> None:
        """Keep a finding and warn of it, unless it is ignored or its rule has one at that place."""
        key = finding.rule, finding.location
        if key in self._findings or self.ignored(finding):
            return
        self._findings[key] = finding
        if self._outer:
            self._outer.add(finding, warn=False)
        if warn and key not in self._warned:
            self._warned.add(key)
            file, _, line = (finding.location or "<unknown>:0").rpartition(":")
            with suppress(*[NeuralTypeWarning] * self.failing):
                warnings.warn_explicit(finding.message, NeuralTypeWarning, file, int(line))

    def revise(self, findings: Iterable[Finding]) -> None:
        """Replace the findings of the last call, which the steps since may have disproved."""
        while self._provisional:
            self.withdraw(self._provisional.pop())
        for finding in findings:
            if (key := (finding.rule, finding.location)) not in self._findings:
                self._provisional.append(key)
                self.add(finding)

    def withdraw(self, key: tuple[str, str | None]) -> None:
        """Remove the finding of a rule at a location, if there is one."""
        self._findings.pop(key, None)
        if self._outer:
            self._outer.withdraw(key)
