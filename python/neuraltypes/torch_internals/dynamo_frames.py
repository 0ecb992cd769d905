"""Runs our code as plain Python, both while Dynamo traces and between its graphs.

All of this rests on private interfaces. Where a release of torch has changed one, the model still compiles:
what was to run at trace time is left out, and one warning says so.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

comptime: Callable[[Callable[[Any], None]], None]
"""Dynamo's `comptime`, which runs a hook at trace time. It is imported when it is first looked up."""

_causes: list[str] = []
"""Why the warning was given, if it has been."""
_results = ModuleType(f"{__name__}.results")
_this = sys.modules[__name__]
"""This module. Only an attribute lookup, and not a global one, runs `__getattr__`."""


def __getattr__(name: str) -> Any:
    if name != "comptime":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:  # Importing Dynamo takes seconds, so it waits until now.
        from neuraltypes.torch_internals.dynamo_variables import comptime
    except (ImportError, AttributeError) as error:
        _warn(error)
        return _leave_out
    return globals().setdefault(name, comptime)


def _leave_out(hook: Callable[[Any], None]) -> None:
    pass


def _warn(cause: BaseException | None) -> None:
    if not _causes:
        _causes.append(repr(cause))
        warnings.warn(
            "the compiled part of this model is unchecked, because neuraltypes cannot work with the "
            f"internals of torch.compile in torch {torch.__version__} ({cause!r}). Calls outside compiled "
            "code are still checked. A newer neuraltypes may support this torch.",
            RuntimeWarning,
            stacklevel=1,
        )


def _skip(function: Callable[..., Any], *, callees: bool) -> None:
    # If this interface has changed, Dynamo tries to compile the function, which only wastes time.
    with contextlib.suppress(AttributeError, TypeError):
        frames: Any = torch._C._dynamo.eval_frame
        actions = (
            frames._FrameAction.SKIP,
            frames._FrameAction.SKIP if callees else frames._FrameAction.DEFAULT,
        )
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*actions))


def not_compiled_itself[F: Callable[..., Any]](function: F) -> F:
    """Keep Dynamo from compiling `function` when eager code calls it. What it calls may be compiled."""
    _skip(function, callees=False)
    return function


def never_compiled[F: Callable[..., Any]](function: F) -> F:
    """Keep Dynamo from compiling `function`, and all that it calls, when eager code calls it.

    Between two graphs Dynamo tries to compile every frame that starts. `torch.compiler.disable` would
    stop that too, but it imports Dynamo and adds a microsecond to each call.
    """
    _skip(function, callees=True)
    return function


def constant_result(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """From traced code, call a function on constants once, now. This works where `at_trace_time` does not."""
    # Dynamo can use an object only if guards can reach it, so the result goes through a module's attribute.
    return getattr(_results, _name_of_result(function, *args, **kwargs))


@never_compiled
def _name_of_result(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    result = function(*args, **kwargs)
    setattr(_results, name := f"at_{id(result)}", result)
    return name


# What `torch.compiler.assume_constant_result` does, less the import of Dynamo.
_name_of_result._dynamo_marked_constant = True  # type: ignore[attr-defined]


def graph_break() -> None:
    """From traced code, end the graph here."""
    torch._dynamo.graph_break()


def call_with_locals(context: Any, function: Callable[..., Any], *names: str) -> None:
    """From a `comptime` hook, call `function(tracer, *variables)` with these locals of the traced frame."""
    from neuraltypes.torch_internals.dynamo_variables import InterfaceChanged, Tracer

    try:
        tracer = Tracer(context)
        function(tracer, *map(tracer.local, names))
    except InterfaceChanged as error:
        _warn(error.__cause__)


def at_trace_time(function: Callable[..., Any], *arguments: Any) -> Any:
    """From traced code, call `function(tracer, *variables)` once, now. The compiled code has no such call.

    `tracer` is a `dynamo_variables.Tracer`, and the variables are Dynamo's stand-ins for `arguments`. The
    traced code gets the result as a constant, or `None` if the call had to be left out.
    """
    results: list[Any] = []
    _this.comptime(_call_hook)
    return results[0] if results else None


def _call(tracer: Any, function: Any, arguments: Any, results: Any) -> None:
    result = tracer.constant(function)(tracer, *tracer.unpack(arguments))
    if result is not None:
        tracer.call_method(results, "append", tracer.reach(result))


def _call_hook(context: Any) -> None:
    call_with_locals(context, _call, "function", "arguments", "results")
