"""`trace`: one forward pass in which types follow the tensors."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from neuraltypes.checking.switches import is_typecheck_enabled
from neuraltypes.graph.flow.following import Following
from neuraltypes.graph.flow.module_calls import Calls
from neuraltypes.graph.flow.recording import Recording
from neuraltypes.graph.flow.result import Trace
from neuraltypes.inputs import GuessError, example_inputs
from neuraltypes.running.arguments import arguments_for, device_of, explaining_misfit
from neuraltypes.running.isolation import isolated
from neuraltypes.running.meta_device import without_weights
from neuraltypes.running.nests import tensors_in
from neuraltypes.running.subject import unwrapped


def trace(model: nn.Module | Callable[..., Any], inputs: Any = None) -> Trace:
    """Run `model` once, following types through its operations, and return all that was found.

    `model` is a module, or one of its methods. In `inputs`, a tuple is positional, a dict is keywords, and
    anything else is one argument; the default is `example_inputs(model)`. The model, the inputs and the
    random state are left as they were. What the model raises is passed on, unless a violation came first.
    """
    model = unwrapped(model) if isinstance(model, nn.Module) else model
    module = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    if not isinstance(module, nn.Module):
        raise TypeError(f"trace takes an nn.Module or one of its methods, not a {type(model).__name__}")
    if not is_typecheck_enabled():
        raise RuntimeError("trace would find nothing, since type checks are switched off")
    inputs = traceable_inputs(model) if inputs is None else inputs
    home = device_of(module)
    if home and home.type != "meta" and any(tensor.is_meta for _, tensor in tensors_in(inputs)):
        with torch.device("meta"):
            return without_weights(module, lambda: _traced(model, module, inputs))
    return _traced(model, module, inputs)


def _traced(model: Callable[..., Any], module: nn.Module, inputs: Any) -> Trace:
    arguments = arguments_for(module, inputs)
    function = module.forward if model is module else model
    recording = Recording()
    calls, error = Calls(recording, module), None
    try:
        with explaining_misfit(function, arguments), isolated(module), calls.watching(), Following(recording):
            calls.run(model, *arguments)
    except Exception as raised:
        if not recording.violations:
            raise
        error = raised
    return Trace(tuple(recording.violations), tuple(recording.connections), error, recording.outside.steps)


def traceable_inputs(model: Callable[..., Any], sizes: Mapping[str, int] | None = None) -> dict[str, Any]:
    """Return `example_inputs`, also for a model that cannot run because of a violation that a trace shows."""
    try:
        return example_inputs(model, sizes)
    except GuessError as error:
        with suppress(Exception):  # With no violation, the trace only meets the cause of `error` again.
            if trace(model, error.inputs).violations:
                return error.inputs
        raise
