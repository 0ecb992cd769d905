"""Checks a call while `torch.compile` traces it, and carries tags in and out of the compiled code.

The ordinary Python walk runs on Dynamo's fake tensors, so nothing is added to the graph. During a trace, tags
are set on the fake tensors, whose versions start at 0 and move as the real ones will.

Guards and compiled code can reach a real tensor only through its attributes. So a tag enters a trace through
a property that a guard reads (`_import_rejected_tag`), and leaves through one that the compiled code assigns
after its graph (`_export_tag`).
"""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from neuraltypes.checking import switches, tags
from neuraltypes.checking.checksums import Allowance
from neuraltypes.checking.faults import Fault
from neuraltypes.checking.messages import Side
from neuraltypes.checking.plan import (
    ABSENT,
    Instance,
    Leaf,
    Plan,
    Port,
    Undeclared,
    Unresolved,
    descendants,
    leaves,
)
from neuraltypes.checking.site import Site
from neuraltypes.checking.walk import Walk
from neuraltypes.torch_internals.dynamo_frames import at_trace_time, call_with_locals, never_compiled
from neuraltypes.torch_internals.version_counters import stamp
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.types.neural_type import NeuralType

if TYPE_CHECKING:
    from neuraltypes.torch_internals.dynamo_variables import Tracer, Variable

# Attributes of a fake tensor.
_IMPORTED = "_neural_tag_source"
"""The address of the last value that the traced code assigned to `neural_type`."""
_PASSED_THROUGH = "_neural_tag_passed_through"
"""For an input of the graph: its latest tag, and the types that functions have returned it as."""


class TracedTypeError(NeuralTypeError, AssertionError):
    """Dynamo lets an `AssertionError` through, and would wrap any other error in one of its own."""


@dataclass(eq=False, repr=False)
class Call:
    """A checked call that is being traced."""

    site: Site
    token: Variable
    """What `enter` returned. It is kept alive because its address is the key of this call."""
    is_checked: bool
    """False while checks are off. The call then only binds sizes, for a body that calls `sizes()`."""
    walk: Any = None
    untouched: list[tuple[Variable, int]] = field(default_factory=list)
    """The arguments that are not checked, with their stamps. Reading one would add a needless guard."""
    arguments: dict[str, Variable] = field(default_factory=dict)
    """Those of `untouched` that have a name."""
    tensors: dict[int, tuple[Variable, torch.Tensor]] = field(default_factory=dict)
    """The tensors that came in, or that the body has checked, by the address of their fakes."""
    semantic_checks: switches.Switch = field(default_factory=switches.Switch)

    def resume(self, tracer: Tracer) -> None:
        """Have the tensors that `tracer` comes across count as inputs of this call."""

        def note(variable: Variable, fake: torch.Tensor) -> None:
            _import_assigned_tag(tracer, variable, fake)
            self.tensors[id(fake)] = variable, fake

        tracer.on_tensor = note
        self.semantic_checks.on = tracer.flag(switches.semantic_checks, "on")

    def show_arguments(self, tracer: Tracer, plan: Plan) -> None:
        """Give the walk those untouched arguments that a `{...}` in `plan` reads."""
        for name in _looked_up(plan) & self.arguments.keys():
            position = self.walk.plan.by_name[name].position
            value = tracer.view(self.arguments[name], guard_text=True)
            if position < len(self.walk.args):
                self.walk.args[position] = value
            else:
                self.walk.kwargs[name] = value


_output_types: dict[str, tuple[tuple[NeuralType, ...], bool, Allowance]] = {}
"""The types of each output of a graph, and whether the graph made it, by a key in the compiled code."""


def enter(*token: Any) -> tuple[Any, ...]:
    """Check the arguments of a traced call, and return the token that stands for the call.

    The token is the `python_call` of the function, the positional arguments, and the keywords if it has any.
    """
    at_trace_time(_enter, token)
    return token


def leave(token: tuple[Any, ...], result: Any) -> Any:
    """Check and tag the result of a traced call."""
    at_trace_time(_leave, token, result)
    return result


def yielded(token: tuple[Any, ...], item: Any) -> Any:
    """Check and tag an item of a traced generator."""
    at_trace_time(_yielded, token, item)
    return item


def call_of(tracer: Tracer, token: Variable | None) -> Call | None:
    """Return the call for which `enter` gave this token, while it is being traced."""
    return tracer.memo.get(id(token))


def _enter(tracer: Tracer, token: Variable) -> None:
    from neuraltypes.checking.declarations.traced_properties import traced_sides  # Only Dynamo needs it.

    python_call, args, *kwargs = tracer.unpack(token)
    call = Call(tracer.real(python_call).site, token, tracer.flag(switches.checks, "on"))
    if not (call.is_checked or call.site.tells_sizes):
        return
    call.resume(tracer)
    positional = tracer.unpack(args)
    try:
        instance = tracer.view(positional[0]) if positional and call.site.is_method else None
        plan = call.site.plans.plan_from(
            *traced_sides(tracer, call.site.plans.sources(instance.__class__), instance)
        )
    except NeuralTypeError as error:
        raise TracedTypeError(*error.args) from None
    looked_up = _looked_up(plan)

    def view(port: Port | None, variable: Variable) -> Any:
        """Return what the walk sees of an argument. It skips one that it sees as the port's default."""
        if port is not None and (port.name in looked_up or _names_values(port)):
            return tracer.view(variable, guard_text=True)
        if port is None or _takes_anything(port):
            fake = tracer.fake_so_far(variable)
            call.untouched.append((variable, 0 if fake is None else stamp(fake)))
            if port is not None and port.name in plan.by_name:
                call.arguments[port.name] = variable
            return None if port is None or port.default is ABSENT else port.default
        return port.default if tracer.is_value(variable, port.default) else tracer.view(variable)

    by_position = {port.position: port for port in plan.inputs}
    values = [view(by_position.get(at, plan.more_positional), item) for at, item in enumerate(positional)]
    keywords = tracer.unpack_keywords(*kwargs) if kwargs else {}
    call.walk = Walk(
        plan,
        values if instance is None else [instance, *values[1:]],
        {name: view(plan.by_name.get(name, plan.more_keywords), item) for name, item in keywords.items()},
    )
    call.walk.before_input = lambda fake, leaf: _import_rejected_tag(
        tracer, call.tensors.get(id(fake), (None,))[0], fake, leaf.type
    )
    call.walk.guard = not tracer.exporting
    call.walk.semantic_checks = call.semantic_checks
    if call.is_checked:
        _raise(call, call.walk.check_inputs(), "input")
    else:
        call.walk.visit_inputs()  # Only to bind the sizes.
    tracer.memo[id(token)] = call


def _leave(tracer: Tracer, token: Any, result: Any) -> None:
    call = tracer.memo.pop(id(token), None)
    if call is not None and call.walk.plan.outputs is not None:
        _check_output(tracer, call, result, call.walk.check_outputs)


def _yielded(tracer: Tracer, token: Any, item: Any) -> None:
    if (call := call_of(tracer, token)) and (expected := call.site.yields):
        call.show_arguments(tracer, expected.plan)
        _check_output(tracer, call, item, partial(call.walk.check_value, expected.plan))


def on_enter(context: Any) -> None:
    """The `comptime` hook that does what `enter` does, for the token in a wrapper's variable."""
    call_with_locals(context, _enter, "_nt_state")


def on_leave(context: Any) -> None:
    """The `comptime` hook that does what `leave` does."""
    call_with_locals(context, _leave, "_nt_state", "_nt_result")


def _check_output(tracer: Tracer, call: Call, result: Any, check: Callable[[Any], Fault | None]) -> None:
    if not call.is_checked:
        return
    for variable, at_entry in call.untouched:
        if (fake := tracer.fake_so_far(variable)) is not None:
            call.walk.seen.setdefault(id(fake), at_entry)
    outputs = []

    def note(variable: Variable, fake: torch.Tensor) -> None:
        _import_assigned_tag(tracer, variable, fake)
        outputs.append((variable, fake, vars(fake).get(tags.KEY)))

    declared: dict[int, list[NeuralType]] = defaultdict(list)
    call.walk.after_output = lambda fake, leaf: declared[id(fake)].append(leaf.type)
    tracer.on_tensor = note
    _raise(call, check(tracer.view(result)), "output")
    for variable, fake, before in outputs:
        earlier = _passed_through_as(fake, before)
        if tracer.is_input(variable) and earlier is not None and stamp(fake) == 0 and id(fake) in declared:
            # It comes from outside the graph, as an argument or a buffer does, and may have an older tag.
            tag = vars(fake)[tags.KEY] = vars(fake)[tags.KEY]._replace(counts=False)
            vars(fake)[_PASSED_THROUGH] = tag, tuple(dict.fromkeys((*earlier, *declared.pop(id(fake)))))
        if vars(fake).get(tags.KEY) is not before:
            _export_tag(tracer, variable, fake)


def _raise(call: Call, fault: Fault | None, side: Side) -> None:
    if fault:
        error = call.site.error(fault, call.walk, side)
        error.__class__ = TracedTypeError
        raise error


def _takes_anything(port: Port) -> bool:
    """Tell whether the port passes every value, so that its argument need not be read.

    That includes an undeclared argument with a default, since a trace cannot tell whether it was passed.
    """
    match port.node:
        case Leaf(type=declared):
            return declared.is_void
        case Undeclared():
            return port.default is not ABSENT
    return port.node is None or isinstance(port.node, Unresolved)


def _names_values(port: Port) -> bool:
    """Tell whether the port has a `Literal`, so that the verdict depends on which string it gets."""
    return any(isinstance(node, Instance) and node.values is not None for node in descendants(port.node))


def _looked_up(plan: Plan) -> set[str]:
    """Return the arguments that the `{...}` of a plan read."""
    return {
        name
        for port in (*plan.every_input, *(plan.outputs or ()))
        for leaf in leaves(port.node)
        for lookup in leaf.lookups
        for name in lookup.arguments
    }


def _import_assigned_tag(tracer: Tracer, variable: Variable, fake: torch.Tensor) -> None:
    """Give a fake tensor the tag that the traced code has set, unless it may have been changed since."""
    assigned = tracer.assigned(variable, "neural_type")
    if assigned is not None and vars(fake).get(_IMPORTED) != id(assigned):
        vars(fake)[_IMPORTED] = id(assigned)
        tags.set_tag(fake, tracer.constant(assigned) if stamp(fake) == 0 else None)


def _passed_through_as(fake: torch.Tensor, tag: tags.Tag | None) -> tuple[NeuralType, ...] | None:
    """Return the types that the trace has returned a tensor as, or `None` if `tag` replaces the real one."""
    noted, types = vars(fake).get(_PASSED_THROUGH, (None, ()))
    return () if tag is None else types if tag is noted else None


def _import_rejected_tag(tracer: Tracer, variable: Variable, fake: torch.Tensor, port: NeuralType) -> None:
    """Give a fake tensor the tag that the real one came in with, if `port` rejects that.

    The guard is then on the verdict, so one graph serves every tag that passes.
    """
    # At any version but 0, the traced code may have changed the tensor since it came in.
    passed_through = _passed_through_as(fake, vars(fake).get(tags.KEY))
    if variable is None or passed_through is None or stamp(fake) != 0:
        return

    def rejected(tensor: torch.Tensor) -> NeuralType | None:
        live = tags.rejected_type(tensor, port)
        return live if live and all(tags.says_no_more(each, live) for each in passed_through) else None

    name = f"_neural_tag_rejected_by_{'_'.join(str(id(each)) for each in (port, *passed_through))}"
    if not hasattr(torch.Tensor, name):
        setattr(torch.Tensor, name, property(never_compiled(rejected)))
    if live := tracer.attribute(variable, name):
        tags.set_tag(fake, live)


def _export_tag(tracer: Tracer, variable: Variable, fake: torch.Tensor) -> None:
    """Have the real tensor tagged after the graph has run, unless the rest of the graph changes it."""
    key = os.urandom(16).hex()  # Random, since compiled code may be saved and loaded in another process.

    def record_final_tag() -> None:
        tag = vars(fake).get(tags.KEY)
        if tag and tag.stamp == stamp(fake) and isinstance(tag.neural_type, NeuralType):
            _output_types[key] = _passed_through_as(fake, tag) or (tag.neural_type,), tag.counts, Allowance()

    # An in-place operation gives Dynamo a new variable, but the caller's tensor is the input's variable.
    for each in (variable, *(tracer.inputs_with(fake) if stamp(fake) else ())):
        tracer.assign_afterwards(each, "_neural_tag_out", key)
    tracer.when_finished(record_final_tag)


@never_compiled
def _tag_output(tensor: torch.Tensor, key: str) -> None:
    if recorded := _output_types.get(key):
        (types, is_new, allowance), now = recorded, stamp(tensor)
        outputs = [(tensor, now, each) for each in types]
        tags.tag_outputs(outputs, {} if is_new else {id(tensor): now}, 0, allowance)


torch.Tensor._neural_tag_out = property(lambda tensor: None, _tag_output)  # type: ignore[attr-defined]
