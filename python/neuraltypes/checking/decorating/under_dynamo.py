"""Checks a function that is defined, and decorated, inside code that `torch.compile` is tracing."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling

from neuraltypes.checking import calls, tracing
from neuraltypes.checking.declarations.functions import kind_of
from neuraltypes.checking.site import SITE
from neuraltypes.torch_internals.dynamo_frames import at_trace_time
from neuraltypes.types.exceptions import NeuralTypeError

if TYPE_CHECKING:
    from neuraltypes.torch_internals.dynamo_variables import Tracer, Variable


def check_in_trace(function: Any, check: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Return a wrapper that Dynamo can trace. It cannot trace `check`, so that gets a copy of `function`."""
    python_call = at_trace_time(_python_call, function, check, options)
    if python_call is None:
        return function

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _nt_state: Any
        try:  # As in `wrapper.py`, a graph break then leaves this frame to Python.
            if not is_dynamo_compiling():
                _nt_state = calls.python_begin(python_call.site)(*args, **kwargs)
                return _nt_state.finish(function(*args, **kwargs))
            _nt_state = tracing.enter(python_call, args, kwargs)
            return tracing.leave(_nt_state, function(*args, **kwargs))
        except NeuralTypeError:  # noqa: TRY203
            raise

    return wrapper


def _python_call(tracer: Tracer, function: Variable, check: Variable, options: Variable) -> Any:
    copy = tracer.copy_without_closure(function)
    if copy is None or kind_of(copy):
        return None
    site = getattr(tracer.constant(check)(copy, **tracer.constant(options)), SITE, None)
    if site is None:
        return None
    site.scoped = True  # The body may call `check`: the copy has no closure, so that is not known.
    return calls.python_call(site)
