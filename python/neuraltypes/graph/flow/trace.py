"""`trace`: one forward pass in which types follow the tensors."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from neuraltypes.checking.observing import observed_by
from neuraltypes.checking.site import SITE
from neuraltypes.checking.switches import is_typecheck_enabled
from neuraltypes.checking.walk import Walk
from neuraltypes.graph.flow.following import Following
from neuraltypes.graph.flow.module_calls import UntypedCalls
from neuraltypes.graph.flow.ports import Ports
from neuraltypes.graph.flow.recording import Recording
from neuraltypes.graph.flow.result import Trace
from neuraltypes.graph.flow.tracking.steps import Step
from neuraltypes.inputs import GuessError, example_inputs
from neuraltypes.running.arguments import Arguments, arguments_for, device_of, explaining_misfit
from neuraltypes.running.isolation import isolated
from neuraltypes.running.meta_device import without_weights
from neuraltypes.running.nests import tensors_in
from neuraltypes.running.subject import Subject, Types, root_of, subject_of


def trace(
    model: Callable[..., Any],
    inputs: Any = None,
    *,
    input_types: Types | None = None,
    output_types: Types | None = None,
) -> Trace:
    """Run a model once, following axes and meanings through its operations, and report every violation.

    The model, the inputs and the random state are left as they were. What the model raises is passed on,
    unless a violation came first.

    Args:
        model: A module, one of its methods, or a function.
        inputs: A tuple is positional, a dict is keywords, and anything else is one argument. The default
            is `example_inputs(model)`.
        input_types: Types for some of the arguments, by name, in place of those that the model declares.
        output_types: The same for its results.

    Returns:
        The violations, and each connection with how far it was checked.

    Examples:
        >>> import torch
        >>> from torch.nn.functional import cross_entropy
        >>> from neuraltypes import trace
        >>> def loss(scores, labels):
        ...     return cross_entropy(scores.softmax(-1), labels)
        >>> [violation] = trace(loss, (torch.randn(4, 3), torch.tensor([0, 1, 2, 0]))).violations
        >>> violation.rule, violation.problem
        ('loss input', 'holds probabilities, not logits')
    """
    subject = subject_of(model, input_types=input_types, output_types=output_types)
    if not is_typecheck_enabled():
        raise RuntimeError("trace would find nothing, since type checks are switched off")
    if inputs is None:
        inputs = traceable_inputs(model, input_types=input_types)
    module, is_given = root_of(subject.call), (input_types, output_types) != (None, None)
    home = device_of(module)
    if home and home.type != "meta" and any(tensor.is_meta for _, tensor in tensors_in(inputs)):
        with torch.device("meta"):
            return without_weights(module, lambda: _traced(subject, is_given, module, inputs))
    return _traced(subject, is_given, module, inputs)


def _traced(subject: Subject, is_given: bool, module: nn.Module, inputs: Any) -> Trace:
    arguments = arguments_for(module, inputs)
    recording, error = Recording(), None
    following = Following(recording)
    following.is_active = True
    places = following.monitor.places
    places.add(module)
    ports = Ports(following, sees_undeclared=True)
    calls = UntypedCalls(ports, places)
    try:
        with (
            explaining_misfit(subject.function, arguments),
            isolated(subject.call, beside=arguments.objects),
            observed_by(ports.checked_call),
            calls.inside(module),
            following,
        ):
            following.note_result(_run(subject, is_given, arguments, ports, calls))
    except Exception as raised:
        following.settle()
        if not recording.violations:
            raise
        error = raised
    following.settle()
    return Trace(tuple(recording.violations), tuple(recording.connections), error, recording.outside.steps)


def _run(subject: Subject, is_given: bool, arguments: Arguments, ports: Ports, calls: UntypedCalls) -> Any:
    """Make the call as the outermost step."""
    model, function, (args, kwargs) = subject.call, subject.function, arguments
    if is_given and subject.plan:
        walk = Walk(subject.plan, (*subject.bound, *args), kwargs)
        return ports.call(Step(subject.name, kind="typed"), walk, lambda: model(*args, **kwargs))
    if hasattr(function, SITE):
        return model(*args, **kwargs)
    name = getattr(model, "__qualname__", type(model).__name__).rpartition("<locals>.")[2]
    return calls.run(name, model, function, args, kwargs)


def traceable_inputs(
    model: Callable[..., Any], sizes: Mapping[str, int] | None = None, *, input_types: Types | None = None
) -> dict[str, Any]:
    """Return `example_inputs`. If the model fails on them because of a violation, return them anyway."""
    try:
        return example_inputs(model, sizes, input_types=input_types)
    except GuessError as error:
        with suppress(Exception):  # With no violation, the trace fails for the same reason again.
            violations = trace(model, error.inputs, input_types=input_types).violations
            # The other rules may object to the guessed values, which are not the model's fault.
            if any(each.rule == "meaning" for each in violations):
                return error.inputs
        raise
