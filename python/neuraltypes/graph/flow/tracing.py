"""`trace`: one forward pass in which types follow the tensors."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from neuraltypes.checking.site import SITE
from neuraltypes.checking.switches import is_typecheck_enabled
from neuraltypes.graph.arguments import arguments_for, device_of
from neuraltypes.graph.flow.calls import Calls
from neuraltypes.graph.flow.following import Following
from neuraltypes.graph.flow.recording import Recording
from neuraltypes.graph.flow.result import Trace
from neuraltypes.graph.isolation import isolated


def trace(model: nn.Module | Callable[..., Any], inputs: Any = None) -> Trace:
    """Run `model` once, following types through its operations, and return all that was found.

    `model` is a module, or one of its methods. In `inputs`, a tuple is positional, a dict is keywords, and
    anything else is one argument; the default is `example_inputs(model)`. The model, the inputs and the random
    state are left as they were. An exception from the model is passed on, unless a violation came before it.
    """
    module = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    if not isinstance(module, nn.Module):
        raise TypeError(f"trace takes an nn.Module or one of its methods, not a {type(model).__name__}")
    if not is_typecheck_enabled():
        raise RuntimeError("trace would find nothing, since type checks are switched off")
    if inputs is None:
        from neuraltypes.graph.examples import example_inputs

        inputs = example_inputs(model, device=device_of(module))
    args, kwargs = arguments_for(module, inputs)

    recording = Recording()
    calls, error = Calls(recording, module), None
    try:
        with isolated(module), _uncompiled(), calls.watching(), Following(recording):
            if hasattr(module.forward if model is module else model, SITE):
                model(*args, **kwargs)
            else:
                method = "" if model is module else f".{model.__name__}"
                calls.unchecked(model, type(module).__name__ + method, args, kwargs)
    except Exception as raised:
        if not recording.violations:
            raise
        error = raised
    return Trace(tuple(recording.violations), tuple(recording.connections), error, recording.outside.steps)


def _uncompiled() -> AbstractContextManager[Any]:
    """Compiled code makes no calls that could be seen. Without Dynamo there is none, and importing it is slow."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
