"""Runs our code as plain Python, both while Dynamo traces and between its graphs."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])

_eval_frame: Any = torch._C._dynamo.eval_frame
_outcome = threading.local()


def not_compiled_itself(function: F) -> F:
    """Keep Dynamo from compiling `function` when eager code calls it. What it calls may be compiled."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        actions = _eval_frame._FrameAction.SKIP, _eval_frame._FrameAction.DEFAULT
        _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(*actions))
    else:
        _eval_frame.skip_code(function.__code__)
    return function


def never_compiled(function: F) -> F:
    """Keep Dynamo from compiling `function`, and all that it calls, when eager code calls it.

    Between two graphs Dynamo tries to compile every frame that starts. `torch.compiler.disable` would
    stop that too, but it imports Dynamo and adds a microsecond to each call.
    """
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        skip = _eval_frame._FrameAction.SKIP
        _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
        return function

    # torch 2.6 can skip a frame, but not the frames below it.
    @functools.wraps(function)
    def unhooked(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        hook = _eval_frame.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _eval_frame.set_eval_frame(hook)

    return cast(F, not_compiled_itself(unhooked))


def at_trace_time(function: Callable[..., Any], *arguments: Any) -> None:
    """From traced code, call `function(tracer, *variables)` once, now. The compiled code has no such call.

    `tracer` is a `variables.Tracer`, and the variables are Dynamo's stand-ins for `arguments`.
    """
    from torch._dynamo.comptime import comptime

    comptime(_call)


def constant_at_trace_time(function: Callable[..., Any], *arguments: Any) -> Any:
    """Like `at_trace_time`, and the traced code gets the result, as a constant."""
    at_trace_time(function, *arguments)
    return _neuraltypes_constant()


def _call(context: Any) -> None:
    from neuraltypes.dynamo.variables import Tracer

    tracer = Tracer(context)
    function = context.get_local("function").as_python_constant()
    _outcome.value = function(tracer, *tracer.unpack(tracer.local("arguments")))


def _neuraltypes_constant() -> Any:
    return vars(_outcome).pop("value")


# What `torch.compiler.assume_constant_result` does, less the import of Dynamo.
_neuraltypes_constant._dynamo_marked_constant = True  # type: ignore[attr-defined]
