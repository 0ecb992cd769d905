"""No declared type may be violated."""

from neuraltypes.checking import switches
from neuraltypes.checking.messages import Side, error_for
from neuraltypes.checking.plan import leaves
from neuraltypes.checking.site import SITE
from neuraltypes.checking.walk import Walk
from neuraltypes.graph.flow.trace import trace
from neuraltypes.running.arguments import Arguments, arguments_for
from neuraltypes.running.isolation import isolated
from neuraltypes.running.subject import Subject, root_of
from neuraltypes.verification.report import Result, Witness

_SHOWN = 3


def declared_types(subject: Subject, arguments: Arguments, *, given: bool) -> Result:
    """Trace the model. `given` says that `subject` has types which the model does not know about."""
    if not switches.checks.on:
        return Result("skipped", "type checks are switched off")
    # A decorator checks its own types during the trace. Any others need a pass of their own.
    ports = (*subject.plan.every_input, *(subject.plan.outputs or ())) if subject.plan else ()
    declares_arrays = any(leaves(port.node) for port in ports)
    is_unenforced = declares_arrays and (given or not hasattr(subject.function, SITE))
    walk = Walk(subject.plan, (*subject.bound, *arguments.args), arguments.kwargs) if subject.plan else None
    if walk and given and (failure := _failure(subject, walk, "input")):
        return failure

    traced = trace(subject.call, arguments)
    if violations := traced.violations:
        messages = list(dict.fromkeys(map(str, violations)))
        more = [f"and {len(messages) - _SHOWN} more: see trace(model)"] if len(messages) > _SHOWN else []
        first = violations[0]
        witness = _witness(first.side, first.port, first.module)
        return Result("failed", "\n".join([*messages[:_SHOWN], *more]), witness)

    if walk and is_unenforced:
        args, kwargs = arguments_for(root_of(subject.call), arguments)
        with isolated(subject.call, beside=arguments.objects):
            result = subject.call(*args, **kwargs)
        if given and walk.plan.unpack and isinstance(result, tuple) and not walk.plan.lone_container:
            result = result[: len(walk.plan.outputs or ())]
        if failure := _failure(subject, walk, "input") or _failure(subject, walk, "output", result):
            return failure
    coverage = traced.coverage
    if coverage["meaning"] or coverage["shape"]:
        return Result(
            "passed", "connections: {meaning} checked for meaning, {shape} for shape only".format(**coverage)
        )
    if declares_arrays:
        return Result("passed", "the model's own ports")
    return Result("skipped", "the model declares no types")


def _failure(subject: Subject, walk: Walk, side: Side, result: object = None) -> Result | None:
    if side == "output" and walk.plan.outputs is None:
        return None
    if fault := walk.check_inputs() if side == "input" else walk.check_outputs(result):
        error = error_for(fault, walk.plan, subject.name, side)
        return Result("failed", str(error), _witness(side, error.path, ""))
    return None


def _witness(side: str | None, port: str | None, module: str | None) -> Witness:
    return Witness(output=port, module=module) if side == "output" else Witness(input=port, module=module)
