"""Passes the commonest call without the extension, at less than half the cost of a `Walk`.

That call has ordinary tensors, by position, for ports that declare only a rank and a meaning. Like the C++
walk, this never rejects: whatever it does not pass goes to the `Walk`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from neuraltypes.checking.plan import Plan
from neuraltypes.checking.tags import KEY, Tag, accepts, tag_outputs
from neuraltypes.torch_internals.dynamo_frames import never_compiled
from neuraltypes.torch_internals.execution_state import is_transforming
from neuraltypes.torch_internals.version_counters import UNKNOWN


@never_compiled
def pass_inputs(plan: Plan, args: Sequence[Any]) -> dict[int, int] | None:
    """Return `Walk.seen` if the arguments pass."""
    ports = plan.plain_inputs
    if ports is None or len(ports) != len(args) or is_transforming():
        return None
    seen = {}
    for position, rank, declared, default in ports:
        value = args[position]
        if type(value) is not Tensor:
            if value is not default and (declared is not None or issubclass(type(value), Tensor)):
                return None
            continue
        try:
            seen[id(value)] = value._version
        except RuntimeError:  # An inference tensor has none.
            return None
        if declared is not None:
            tag = getattr(value, KEY, None)
            tag_fits = type(tag) is not Tag or tag[0] is declared or not tag[2] or accepts(declared, tag[0])
            if value.ndim != rank or not tag_fits:
                return None
    return seen


@never_compiled
def pass_outputs(plan: Plan, result: Any, seen: dict[int, int], started: int) -> bool:
    """Tell whether the result passes, and tag it if so."""
    ports, values = plan.plain_outputs, result if type(result) is tuple else (result,)
    if ports is None or len(ports) != len(values):
        return False
    outputs = []
    for position, rank, declared, _ in ports:
        value = values[position]
        if type(value) is not Tensor or value.ndim != rank:
            return False
        try:
            now = value._version  # As `stamp` would find, since the inputs passed outside any transform.
        except RuntimeError:
            now = UNKNOWN
        outputs.append((value, now, declared))
    tag_outputs(outputs, seen, started, plan.allowance)
    return True
