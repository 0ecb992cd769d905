"""Follows types through one forward pass. These names serve to read a trace, and to add rules to it."""

from neuraltypes.graph.flow.findings import Connection, Violation
from neuraltypes.graph.flow.known_types import Axis, Known
from neuraltypes.graph.flow.operations import Operation
from neuraltypes.graph.flow.result import Trace
from neuraltypes.graph.flow.rules import RULES, Rule, keep

__all__ = ["RULES", "Axis", "Connection", "Known", "Operation", "Rule", "Trace", "Violation", "keep"]
