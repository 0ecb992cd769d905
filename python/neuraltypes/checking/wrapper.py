"""Generates the function that stands in for a checked one.

It has to be a real Python function, or `torch.compile`, export, TorchScript and fx refuse it. It has the
original's parameters, so that Python binds the arguments once and no dict is built for them.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Callable
from inspect import Parameter
from types import CellType, CodeType, FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from neuraltypes.checking import calls, tracing
from neuraltypes.checking.bridge import entry_of
from neuraltypes.checking.site import SITE, Site
from neuraltypes.types.exceptions import NeuralTypeError

__all__ = ["NeuralTypeError", "calls", "is_dynamo_compiling", "make_wrapper", "tracing"]

# The wrapper has the user's globals, so it reaches this module as `_nt`. Its cells hold only modules and
# functions, which Dynamo can trace wherever it has found the wrapper.
# Dynamo cannot resume inside `try`. After a graph break in the function it therefore leaves this frame to
# Python, where the call is checked in full, and compiles the function by itself.
# `if 0` keeps the original's free variables, since TorchScript looks names up in this function's closure.
_TEMPLATE = """
def scope(_nt, _nt_entry, _nt_call, _nt_function, {free}):
    {async_}def wrapper{parameters}:
        if 0: ({free})
        try:{body}
        except _nt.NeuralTypeError as _nt_state:
            if not _nt.is_dynamo_compiling(): _nt.calls.hide_frames(_nt_state)
            raise
"""
_BODY = """
            if not _nt.is_dynamo_compiling(): return {checked_call}
            _nt_state = _nt.tracing.enter(_nt_call, {arguments})
            return _nt.tracing.leave(_nt_state, _nt_function({passed}))"""
_GENERATOR_BODY = """
            return (yield from (_nt_function if _nt.is_dynamo_compiling() else _nt_entry)({passed}))"""
_ASYNC_BODY = """
            return _nt_entry({passed}).finish(await _nt_function({passed}))"""

_PLACE = [
    name for name in ("co_name", "co_qualname", "co_filename", "co_firstlineno") if hasattr(CodeType, name)
]
_DYNAMO_MARKS = ("_torchdynamo_", "get_compiler_config")
_Shape = tuple[tuple[str, Any], ...]
_ANYTHING: _Shape = (("_nt_args", Parameter.VAR_POSITIONAL), ("_nt_kwargs", Parameter.VAR_KEYWORD))


def make_wrapper(site: Site) -> Callable[..., Any]:
    """Return a function that checks each call and passes it on to `site.function`."""
    function: Any = site.function
    original = inspect.unwrap(function)
    if not inspect.isfunction(original):
        original = make_wrapper  # Any function will do to lend its globals.
    # Another decorator may treat a keyword unlike a positional argument, so it gets what the caller wrote.
    exact = function is original and not hasattr(function, "__signature__")
    shape = tuple((p.name, p.kind) for p in site.signature.parameters.values()) if exact else _ANYTHING

    source = original.__code__
    body, entry = _body_for(function), entry_of(site)
    template = _compile(tuple(kind for _, kind in shape), len(source.co_freevars), body)
    code = _renamed(template, [*(name for name, _ in shape), *source.co_freevars])
    # A code object of its own, or Dynamo would count all checked functions against one recompile limit.
    code = code.replace(**{name: getattr(source, name) for name in _PLACE})
    cells = dict(zip(source.co_freevars, original.__closure__ or (), strict=True))
    cells |= {
        "_nt": CellType(sys.modules[__name__]),
        "_nt_entry": CellType(entry.begin if body is _ASYNC_BODY else entry.call),
        "_nt_call": CellType(calls.python_call(site)),
        "_nt_function": CellType(function),
    }
    wrapper = FunctionType(
        code, original.__globals__, closure=tuple(cells[name] for name in code.co_freevars)
    )
    if exact:
        wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    functools.update_wrapper(wrapper, function)
    # With the marks of a compiled function, Dynamo would go straight past the wrapper.
    wrapper.__dict__ = {
        name: value for name, value in vars(wrapper).items() if not name.startswith(_DYNAMO_MARKS)
    }
    setattr(wrapper, SITE, site)
    return wrapper


def _body_for(function: Any) -> str:
    """Decorators such as `torch.no_grad()` look at the kind of a function, so the wrapper has the same."""
    if inspect.iscoroutinefunction(function):
        return _ASYNC_BODY
    return _GENERATOR_BODY if inspect.isgeneratorfunction(function) else _BODY


def _renamed(template: CodeType, names: list[str]) -> CodeType:
    real = {f"_nt_{index}": name for index, name in enumerate(names)}

    def rename(part: Any) -> Any:
        return tuple(map(rename, part)) if isinstance(part, tuple) else real.get(part, part)

    return template.replace(
        co_varnames=rename(template.co_varnames),
        co_freevars=rename(template.co_freevars),
        co_consts=rename(template.co_consts),  # The names of keyword arguments are among them.
    )


@functools.lru_cache(maxsize=256)
def _compile(kinds: tuple[Any, ...], free_count: int, body: str) -> CodeType:
    """Return code whose parameters, then free variables, are `_nt_0`, `_nt_1`..., to be shared."""
    names = [f"_nt_{index}" for index in range(len(kinds) + free_count)]
    shape, free = list(zip(names, kinds, strict=False)), names[len(kinds) :]
    positional, keywords, passed = [], [], []
    for name, kind in shape:
        if kind is Parameter.KEYWORD_ONLY:
            keywords.append(f"{name!r}: {name}")
            passed.append(f"{name}={name}")
        elif kind is Parameter.VAR_KEYWORD:
            keywords.append(f"**{name}")
            passed.append(f"**{name}")
        else:
            passed.append(f"*{name}" if kind is Parameter.VAR_POSITIONAL else name)
            positional.append(f"{passed[-1]},")
    checked_call = f"_nt_entry({', '.join(passed)})"
    if Parameter.VAR_KEYWORD in kinds:  # A call with `**` builds a tuple and a dict, even for no keyword.
        checked_call += f" if {shape[-1][0]} else _nt_entry({', '.join(passed[:-1])})"
    source = _TEMPLATE.format(
        free=", ".join(free),
        parameters=inspect.Signature([Parameter(name, kind) for name, kind in shape]),
        async_="async " * (body is _ASYNC_BODY),
        body=body.format(
            checked_call=checked_call,
            passed=", ".join(passed),
            arguments=f"({' '.join(positional)}), {{{', '.join(keywords)}}}",
        ),
    )
    # With everything on its first line, a traceback shows the wrapper as the user's `@typecheck` line.
    tree = ast.parse(source)
    for node in ast.walk(tree):
        vars(node).update(lineno=1, end_lineno=1, col_offset=-1, end_col_offset=-1)
    code = compile(tree, "<typecheck>", "exec", dont_inherit=True)
    for _ in ("scope", "wrapper"):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code
