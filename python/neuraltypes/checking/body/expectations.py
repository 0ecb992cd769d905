"""Builds the plans for `check`, local variables and `isinstance`, and checks a value against one."""

import functools
from annotationlib import type_repr
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, Union, get_args

from neuraltypes.checking.declarations.annotations import read_annotation
from neuraltypes.checking.declarations.contexts import Context
from neuraltypes.checking.messages import error_for
from neuraltypes.checking.plan import Leaf, Node, Plan, Unresolved, leaves
from neuraltypes.checking.site import ValuePlan
from neuraltypes.checking.walk import Walk
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.types.formulas import operands
from neuraltypes.types.shapes import Dim
from neuraltypes.types.strict import spec

_MAX_PLANS = 4096
_variable_plans: dict[int, tuple[CodeType, ValuePlan | None]] = {}
"""The plans of local variables, by the address of the code of the lambda that returns the annotation."""


def plan_for_check(declared: Any) -> ValuePlan:
    """Return the plan for the second argument of `check`."""
    try:
        hash(declared)
    except TypeError:
        return _plan_for_check.__wrapped__(declared)
    return _plan_for_check(declared)


@functools.lru_cache(maxsize=_MAX_PLANS, typed=True)
def _plan_for_check(declared: Any) -> ValuePlan:
    node = Leaf(spec(declared)) if isinstance(declared, str) else read_annotation(declared, Context({}, {}))
    if node is None:
        raise TypeError(f"check() takes a shape such as 'b t', a spec or an annotation, not {declared!r}")
    return ValuePlan.of(node, "value")


def _is_jaxtypings(cls: Any) -> bool:
    return type(cls).__module__ == "jaxtyping._array_types"


def jaxtyping_parts(cls: Any) -> tuple[Any, ...]:
    """Return the classes in the second argument of `isinstance`, or nothing if none is jaxtyping's."""
    if type(cls) is not tuple and type(cls) is not Union:  # type: ignore[comparison-overlap]
        return (cls,) if _is_jaxtypings(cls) else ()
    parts = cls if type(cls) is tuple else get_args(cls)
    return parts if any(map(jaxtyping_parts, parts)) else ()


def plan_for_isinstance(cls: Any) -> ValuePlan | None:
    """Return the plan for one of jaxtyping's annotations, or `None` if only jaxtyping can judge it."""
    try:
        return _plan_for_check(cls) if _is_jaxtypings(cls) else None
    except NeuralTypeError:
        return None


def plan_for_variable(annotation: FunctionType, name: str, plain: bool) -> ValuePlan | None:
    """Return the plan for a local variable, whose annotation is the result of a lambda."""
    code = annotation.__code__
    if known := _variable_plans.get(id(code)):
        return known[1]
    if code.co_freevars:  # It uses other variables, so it may differ each time.
        return plan_for_annotation(annotation, annotation.__globals__, name, plain)
    if len(_variable_plans) >= _MAX_PLANS:
        _variable_plans.clear()
    plan = plan_for_annotation(annotation, annotation.__globals__, name, plain)
    _variable_plans[id(code)] = code, plan
    return plan


def plan_for_annotation(
    evaluate: Callable[[], Any], scope: dict[str, Any], name: str, plain: bool
) -> ValuePlan | None:
    """Return the plan for a local variable, or `None` if its annotation declares nothing."""
    text = f"of {name!r}"
    node: Node | None
    try:
        annotation = evaluate()
        text = type_repr(annotation)
        node = read_annotation(annotation, Context(scope, {}, plain=plain, like_jaxtyping=True))
    except Exception as error:  # noqa: BLE001 - Python itself never evaluates it.
        node = Unresolved(text, f"{type(error).__name__}: {error}")
    return ValuePlan.of(node, name) if node else None


def lone_walk(*, guard: bool = False) -> Walk:
    """Return the walk for a value that belongs to no checked call."""
    return Walk(Plan((), None), (), {}, guard=guard)


def require(walk: Walk, expected: ValuePlan, value: Any, function: str, *, whole: bool = True) -> None:
    """Raise unless the value fits.

    An unbound name in a formula is an error too, if the walk has the sizes of the `whole` call.
    """
    if fault := walk.check_value(expected.plan, value):
        raise error_for(fault, expected.plan, function, "local")
    formulas = [dim for dim in _dims(expected.plan) if dim.formula is not None] if whole else []
    for dim in formulas:
        # A name of an argument that is `None` in this call is no mistake.
        known = {
            *walk.sizes.known(),
            *(each.name for plan in (walk.plan, expected.plan) for each in _dims(plan)),
        }
        for name in operands(dim.formula or 0):
            if isinstance(name, str) and name not in known:
                raise NeuralTypeError(
                    f"{function}: the axis {dim.text} uses {name!r}, which nothing has bound"
                )


def _dims(plan: Plan) -> list[Dim]:
    return [dim for port in plan.every_input for leaf in leaves(port.node) for dim in leaf.type.dims or ()]
