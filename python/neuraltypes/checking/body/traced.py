"""The checks of `assertions.py` while `torch.compile` traces them. They leave nothing in the graph."""

import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from neuraltypes.checking import tracing
from neuraltypes.checking.body import expectations
from neuraltypes.checking.body.frames import STATE, call_around, is_written_in
from neuraltypes.checking.site import ValuePlan
from neuraltypes.torch_internals.dynamo_frames import at_trace_time, graph_break
from neuraltypes.types.exceptions import NeuralTypeError

if TYPE_CHECKING:
    from neuraltypes.torch_internals.dynamo_variables import Tracer, Variable


def check(value: Any, declared: Any) -> None:
    at_trace_time(_check, value, declared)


def check_variable(value: Any, annotation: Callable[[], Any], name: str, plain: bool) -> None:
    at_trace_time(_check_variable, value, annotation, name, plain)


def sizes() -> dict[str, Any]:
    found: dict[str, Any] = {}
    if not at_trace_time(_fill, found):
        graph_break()  # The body needs its sizes, so the call is left to Python.
    return found


def is_instance(value: Any, cls: Any) -> bool:
    if at_trace_time(_is_ours, cls):
        return at_trace_time(_fits, value, cls)  # type: ignore[no-any-return]
    return isinstance(value, cls)


def _call(tracer: Tracer, *, needed: bool) -> tracing.Call | None:
    """Return the traced call whose body is being traced.

    If the call began outside of this graph, its sizes are known only at run time, so the graph breaks here.
    Where that is forbidden, a check that is not `needed` for a result does without them.
    """
    code, *_ = next(frame for frame in tracer.frames() if not frame[1].startswith("neuraltypes."))
    for _, _, variables in tracer.frames():
        call = tracing.call_of(tracer, variables.get(STATE))
        if call and is_written_in(code, call.site):
            call.resume(tracer)
            return call
    if call_around(sys._getframe(), code) and (needed or tracer.may_break()):
        tracer.break_graph("the sizes of this checked call were bound before the graph began")
    return None


def _check(tracer: Tracer, value: Variable, declared: Variable) -> None:
    _require(tracer, expectations.plan_for_check(tracer.constant(declared)), value)


def _check_variable(tracer: Tracer, value: Variable, annotation: Variable, *options: Variable) -> None:
    name, plain = map(tracer.constant, options)
    evaluate = tracer.real_function(annotation)
    if expected := expectations.plan_for_annotation(evaluate, tracer.globals_of(annotation), name, plain):
        _require(tracer, expected, value)


def _require(tracer: Tracer, expected: ValuePlan, value: Variable) -> None:
    call = _call(tracer, needed=False)
    try:
        if call is None:
            walk = expectations.lone_walk(guard=not tracer.exporting)
            expectations.require(walk, expected, tracer.view(value), "check", whole=False)
        else:
            call.site.warn_of(expected.unresolved)
            call.show_arguments(tracer, expected.plan)
            expectations.require(call.walk, expected, tracer.view(value), call.site.name(call.walk.args))
    except NeuralTypeError as error:
        error.__class__ = tracing.TracedTypeError
        raise


def _is_ours(tracer: Tracer, cls: Variable) -> bool:
    classes = tracer.constant(cls)
    return bool(expectations.jaxtyping_parts(classes) and _call(tracer, needed=True))


def _fits(tracer: Tracer, value: Variable, cls: Variable) -> bool:
    call = _call(tracer, needed=True)
    assert call is not None

    def fits(part: Any) -> bool:
        if expected := expectations.plan_for_isinstance(part):
            call.show_arguments(tracer, expected.plan)
            return call.walk.check_value(expected.plan, tracer.view(value)) is None
        parts = expectations.jaxtyping_parts(part)
        if parts in ((), (part,)):
            return bool(tracer.constant(tracer.call(isinstance, value, part)))
        return any(map(fits, parts))

    return fits(tracer.constant(cls))


def _fill(tracer: Tracer, found: Variable) -> bool:
    """Put the call's sizes in the traced dict `found`. The result tells `sizes` that this has run."""
    if (call := _call(tracer, needed=True)) is None:
        return True

    def variable_for(size: Any) -> Any:
        """The traced code can get a symbolic size only from a tensor that has it."""
        if isinstance(size, tuple):
            return tracer.call(_as_tuple, *map(variable_for, size))
        if not isinstance(size, torch.SymInt):
            return size
        for variable, fake in call.tensors.values():
            for axis, each in enumerate(fake.shape):
                if isinstance(each, torch.SymInt) and each.node.expr == size.node.expr:
                    return tracer.call(operator.getitem, tracer.call(getattr, variable, "shape"), axis)
        return int(size)

    for name, size in call.walk.sizes.known().items():
        tracer.call_method(found, "__setitem__", name, variable_for(size))
    return True


def _as_tuple(*items: Any) -> tuple[Any, ...]:
    return items
