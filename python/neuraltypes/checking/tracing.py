"""Checks a call while `torch.compile` traces it, and carries tags in and out of the compiled code.

The ordinary Python walk runs on Dynamo's fake tensors, so the graph gets no node and the compiled code no
call. Inside a trace a tag sits on the fake tensor, whose version moves as the real one's will.
"""

import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from neuraltypes.checking import switches, tags
from neuraltypes.checking.faults import Fault
from neuraltypes.checking.messages import Side
from neuraltypes.checking.plan import Plan, Port, leaves
from neuraltypes.checking.site import Site
from neuraltypes.checking.stamps import stamp
from neuraltypes.checking.walk import Walk
from neuraltypes.dynamo.frames import at_trace_time, never_compiled
from neuraltypes.types.errors import NeuralTypeError

if TYPE_CHECKING:
    from neuraltypes.dynamo.variables import Tracer, Variable

_IMPORTED = "_neural_tag_source"


class TracedTypeError(NeuralTypeError, AssertionError):
    """Dynamo lets an `AssertionError` through, and would wrap any other error in one of its own."""


@dataclass
class _Call:
    site: Site
    walk: Any = None
    untouched: list["Variable"] = field(default_factory=list)
    """Arguments that nothing is declared about. Looking at one would add a guard for it."""


_calls: dict[int, _Call] = {}
"""The calls that are being traced, by the address of their token."""
_promised: dict[str, tags.Tag] = {}
"""The tags that compiled code gives to its outputs, by the key that it was compiled with."""


def enter(python_call: Any, args: Any, kwargs: Any) -> list[None] | None:
    """Dynamo traces this to have the arguments of a call checked. It returns what `leave` needs."""
    if not switches.checks.on:
        return None
    token: list[None] = []
    at_trace_time(_enter, token, python_call, args, kwargs, switches.semantic_checks.on)
    return token


def leave(token: list[None] | None, result: Any) -> Any:
    """Dynamo traces this to have the result of a call checked and tagged."""
    if token is not None:
        at_trace_time(_leave, token, result)
    return result


def _enter(tracer: "Tracer", token: Any, python_call: Any, args: Any, kwargs: Any, semantic: Any) -> None:
    tracer.constant(semantic)  # The walk reads the switch itself; this guards on it.
    call = _calls[id(token)] = _Call(python_call.realize().fn.site)
    tracer.when_finished(lambda: _calls.pop(id(token), None))
    tracer.on_tensor = lambda variable, fake: _import_tag(tracer, variable, fake)
    positional = tracer.unpack(args)
    instance = tracer.view(positional[0]) if positional and call.site.is_method else None
    try:
        plan = call.site.plan(instance, lambda _, name: tracer.constant(tracer.call(getattr, instance, name)))
    except NeuralTypeError as error:
        raise TracedTypeError(*error.args) from None
    looked_up = _looked_up(plan)

    def view(port: Port | None, variable: "Variable") -> Any:
        if port is None or (port.node is None and port.name not in looked_up):
            call.untouched.append(variable)
            return None
        return port.default if tracer.is_value(variable, port.default) else tracer.view(variable)

    by_position = {port.position: port for port in plan.inputs}
    values = [view(by_position.get(at, plan.more_positional), item) for at, item in enumerate(positional)]
    keywords = tracer.unpack_keywords(kwargs)
    call.walk = Walk(
        plan,
        values if instance is None else [instance, *values[1:]],
        {name: view(plan.by_name.get(name, plan.more_keywords), item) for name, item in keywords.items()},
    )
    call.walk.guard = not tracer.exporting
    _raise(call, call.walk.check_inputs(), "input")


def _leave(tracer: "Tracer", token: Any, result: Any) -> None:
    call = _calls.pop(id(token), None)
    if call is None or call.walk.plan.outputs is None:
        return
    for variable in call.untouched:
        if variable.is_realized() and isinstance(fake := tracer.view(variable), torch.Tensor):
            call.walk.seen[id(fake)] = stamp(fake)
    outputs = []

    def note(variable: "Variable", fake: torch.Tensor) -> None:
        _import_tag(tracer, variable, fake)
        outputs.append((variable, fake, vars(fake).get(tags.KEY)))

    tracer.on_tensor = note
    _raise(call, call.walk.check_outputs(tracer.view(result)), "output")
    for variable, fake, before in outputs:
        if vars(fake).get(tags.KEY) is not before:
            _export_tag(tracer, variable, fake)


def _raise(call: _Call, fault: Fault | None, side: Side) -> None:
    if fault:
        error = call.site.error(fault, call.walk, side)
        error.__class__ = TracedTypeError
        raise error


def _looked_up(plan: Plan) -> set[str]:
    """Return the arguments that the `{...}` of a plan read."""
    return {
        name
        for port in (*plan.every_input, *(plan.outputs or ()))
        for leaf in leaves(port.node)
        for lookup in leaf.lookups
        for name in lookup.arguments
    }


def _import_tag(tracer: "Tracer", variable: "Variable", fake: torch.Tensor) -> None:
    """Give a fake tensor the tag that the real one came in with, or that the traced code has set."""
    if tracer.was_assigned(variable, "neural_type"):
        assigned = tracer.call(getattr, variable, "neural_type")
        if vars(fake).get(_IMPORTED) != id(assigned):
            vars(fake)[_IMPORTED] = id(assigned)
            tags.set_tag(fake, tracer.constant(assigned))
    elif variable.source is not None and tags.KEY not in vars(fake) and stamp(fake) == 0:
        # At any other version, the traced code may have changed the tensor since it came in.
        live = tracer.attribute(variable, "_neural_tag_in")
        if live is not None:
            tags.set_tag(fake, live)


def _export_tag(tracer: "Tracer", variable: "Variable", fake: torch.Tensor) -> None:
    """Have the real tensor tagged after the graph has run, unless the rest of the graph changes it."""
    key = uuid.uuid4().hex

    def settle() -> None:
        tag = vars(fake)[tags.KEY]
        if tag.stamp == stamp(fake):
            _promised[key] = tag

    tracer.assign_afterwards(variable, "_neural_tag_out", key)
    tracer.when_finished(settle)


@never_compiled
def _redeem(tensor: torch.Tensor, key: str) -> None:
    if tag := _promised.get(key):
        vars(tensor)[tags.KEY] = tag._replace(stamp=stamp(tensor))


# Guards and compiled code reach a tensor only through its attributes.
torch.Tensor._neural_tag_in = property(never_compiled(tags.live_type))  # type: ignore[attr-defined]
torch.Tensor._neural_tag_out = property(lambda tensor: None, _redeem)  # type: ignore[attr-defined]
