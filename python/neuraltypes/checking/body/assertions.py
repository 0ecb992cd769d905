"""`check` and `sizes`, and their relatives for local variables and for jaxtyping's `isinstance`."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from torch.compiler import is_dynamo_compiling

from neuraltypes import extension
from neuraltypes.checking import switches
from neuraltypes.checking.body import expectations, traced
from neuraltypes.checking.body.frames import STATE, call_around
from neuraltypes.checking.calls import hide_frames
from neuraltypes.checking.site import ValuePlan
from neuraltypes.torch_internals.dynamo_frames import never_compiled
from neuraltypes.types.exceptions import NeuralTypeError


@never_compiled
def check[T](value: T, declared: Any) -> T:
    """Check a value against the sizes of the call that this is written in, and return it.

    A name that is new is bound for the rest of the call, so later checks and the result must agree with it.
    Outside of a checked function, the value is checked by itself.

    Args:
        value: A tensor or an array, or a nest of them if `declared` is an annotation that says so.
        declared: A shape such as `"b t d"`, a `spec`, or an annotation such as `Float[Tensor, "b t d"]`.

    Returns:
        `value` itself.

    Raises:
        NeuralTypeError: If the value does not fit.

    Examples:
        >>> from typing import Annotated
        >>> import torch
        >>> from neuraltypes import check, spec, typecheck
        >>> @typecheck
        ... def split_heads(x: Annotated[torch.Tensor, spec("b t d")]):
        ...     return check(x.unflatten(-1, (2, -1)).transpose(1, 2), "b 2 t d//2")
        >>> split_heads(torch.zeros(3, 5, 8)).shape
        torch.Size([3, 2, 5, 4])
    """
    if not switches.checks.on:
        return value
    if is_dynamo_compiling():
        traced.check(value, declared)
        return value
    try:
        _require(sys._getframe(1), expectations.plan_for_check(declared), value)
    except NeuralTypeError as error:
        hide_frames(error)
        raise
    return value


@never_compiled
def sizes() -> dict[str, Any]:
    """Return the sizes that the call that this is written in has bound so far.

    Returns:
        A new dict of sizes by name. A run of axes such as `*batch` has a tuple, and keeps its star. The dict
        is empty outside of a checked function.

    Examples:
        >>> from typing import Annotated
        >>> import torch
        >>> from neuraltypes import sizes, spec, typecheck
        >>> @typecheck
        ... def show(x: Annotated[torch.Tensor, spec("*batch t d")]):
        ...     return sizes()
        >>> show(torch.zeros(2, 3, 5, 8)) == {"*batch": (2, 3), "t": 5, "d": 8}
        True
    """
    if is_dynamo_compiling():
        return traced.sizes()
    frame = sys._getframe(1)
    pending = call_around(frame, frame.f_code)
    return {name: bound[0] for name, bound in pending.bound().items()} if pending else {}


@never_compiled
def check_variable[T](value: T, annotation: Callable[[], Any], name: str, plain: bool) -> T:
    """Check the value that is being assigned to an annotated local variable, and return it."""
    if not switches.checks.on:
        return value
    if is_dynamo_compiling():
        traced.check_variable(value, annotation, name, plain)
    elif expected := expectations.plan_for_variable(annotation, name, plain):  # type: ignore[arg-type]
        _require(sys._getframe(1), expected, value)
    return value


@never_compiled
def is_instance(value: Any, cls: Any, /) -> bool:
    """`isinstance`, where jaxtyping's annotations see the sizes of the call that this is written in."""
    if is_dynamo_compiling():
        return traced.is_instance(value, cls)
    if type(cls) is type or not expectations.jaxtyping_parts(cls):
        return isinstance(value, cls)
    frame = sys._getframe(1)
    return _fits(call_around(frame, frame.f_code), value, cls)


def _fits(pending: Any, value: Any, cls: Any) -> bool:
    if pending and (expected := expectations.plan_for_isinstance(cls)):
        if pending.passes(expected.native, value):
            return True
        if walk := pending.in_python().walk:
            return walk.check_value(expected.plan, value) is None
    parts = expectations.jaxtyping_parts(cls)
    return (
        isinstance(value, cls)
        if parts in ((), (cls,))
        else any(_fits(pending, value, each) for each in parts)
    )


def _require(frame: FrameType, expected: ValuePlan, value: Any) -> None:
    pending = call_around(frame, frame.f_code)
    if pending is None:
        name = frame.f_code.co_qualname.rpartition("<locals>.")[2]
        return expectations.require(expectations.lone_walk(), expected, value, name)
    pending.site.warn_of(expected.unresolved)
    if not pending.passes(expected.native, value) and (walk := pending.in_python().walk):
        expectations.require(walk, expected, value, pending.site.name(walk.args))


@never_compiled
def _native_plan(plan_for: Callable[..., ValuePlan | None], *declaration: Any) -> Any:
    expected = plan_for(*declaration)
    return None if expected is None or expected.unresolved else expected.native


if extension.LOADED:
    extension.native.route_checks(
        (check, partial(_native_plan, expectations.plan_for_check)),
        (check_variable, partial(_native_plan, expectations.plan_for_variable)),
        STATE,
    )
