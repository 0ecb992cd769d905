"""Follows axes and meanings through a program. These names serve to read a trace, and to add rules."""

from neuraltypes.graph.flow.findings import Connection, Finding, Violation
from neuraltypes.graph.flow.result import Trace
from neuraltypes.graph.flow.tracking.elementwise import keep
from neuraltypes.graph.flow.tracking.known_types import Axis, Known
from neuraltypes.graph.flow.tracking.operations import Operation, Rule
from neuraltypes.graph.flow.tracking.rules import RULES

__all__ = [
    "RULES",
    "Axis",
    "Connection",
    "Finding",
    "Known",
    "Operation",
    "Rule",
    "Trace",
    "Violation",
    "keep",
]
