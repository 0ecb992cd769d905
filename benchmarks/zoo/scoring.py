"""Runs each tool on a program of the zoo, and says what it reported."""

import warnings
from collections.abc import Callable
from contextlib import suppress

import torch

from benchmarks.zoo import axes, leaks, losses, numerics, optimisation, typed  # noqa: F401 - They fill ENTRIES.
from benchmarks.zoo.program import ENTRIES, Entry, Program
from neuraltypes import NeuralTypeError, verify, watch

__all__ = ["ENTRIES", "TOOLS", "reports", "watched"]


def checked(train: Callable[[], object]) -> list[str]:
    """An index out of range ends a program with torch's own error, which is no finding of ours."""
    try:
        with suppress(IndexError):
            train()
    except NeuralTypeError:
        return ["declared type"]
    return []


def watched(train: Callable[[], object]) -> list[str]:
    with watch() as report:
        errors = checked(train)
    return errors + [finding.rule for finding in report.findings]


def verified(program: Program) -> list[str]:
    with suppress(IndexError):
        report = verify(program.model, program.inputs, causal=program.causal)
        return [name for name, result in report.results.items() if result.status == "failed"]
    return []


TOOLS: dict[str, Callable[[Program], list[str]]] = {
    "checker": lambda program: checked(program.train),
    "watch": lambda program: watched(program.train),
    "verify": verified,
}


def reports(tool: str, entry: Entry) -> list[str]:
    """Return the rules or checks by which `tool` objects. On a sound program, each is a false alarm."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return sorted(set(TOOLS[tool](entry.build())))
