"""Runs our code as plain Python, both while Dynamo traces and between its graphs."""

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_eval_frame: Any = torch._C._dynamo.eval_frame
_constants = ModuleType(f"{__name__}.constants")
_latest = threading.local()


def not_compiled_itself[F: Callable[..., Any]](function: F) -> F:
    """Keep Dynamo from compiling `function` when eager code calls it. What it calls may be compiled."""
    actions = _eval_frame._FrameAction.SKIP, _eval_frame._FrameAction.DEFAULT
    _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(*actions))
    return function


def never_compiled[F: Callable[..., Any]](function: F) -> F:
    """Keep Dynamo from compiling `function`, and all that it calls, when eager code calls it.

    Between two graphs Dynamo tries to compile every frame that starts. `torch.compiler.disable` would
    stop that too, but it imports Dynamo and adds a microsecond to each call.
    """
    skip = _eval_frame._FrameAction.SKIP
    _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
    return function


def at_trace_time(function: Callable[..., Any], *arguments: Any) -> None:
    """From traced code, call `function(tracer, *variables)` once, now. The compiled code has no such call.

    `tracer` is a `variables.Tracer`, and the variables are Dynamo's stand-ins for `arguments`.
    """
    from torch._dynamo.comptime import comptime

    comptime(_call)


def constant_at_trace_time(function: Callable[..., Any], *arguments: Any) -> Any:
    """Like `at_trace_time`, and the traced code gets the result, as a constant."""
    at_trace_time(_keep, function, *arguments)
    # Dynamo takes a literal from nowhere, but can use an object only if guards have a way to reach it.
    return getattr(_constants, _name_of_constant())


def _call(context: Any) -> None:
    from neuraltypes.torch_internals.dynamo_variables import Tracer

    tracer = Tracer(context)
    function = context.get_local("function").as_python_constant()
    function(tracer, *tracer.unpack(tracer.local("arguments")))


def _keep(tracer: Any, function: Any, *variables: Any) -> None:
    constant = function.as_python_constant()(tracer, *variables)
    _latest.name = f"at_{id(constant)}"
    setattr(_constants, _latest.name, constant)


def _name_of_constant() -> str:
    return str(_latest.name)


# What `torch.compiler.assume_constant_result` does, less the import of Dynamo.
_name_of_constant._dynamo_marked_constant = True  # type: ignore[attr-defined]
