"""Generates the function that stands in for a checked one.

It has to be a real Python function, or `torch.compile`, export, TorchScript and fx refuse it. It has the
original's parameters, so that Python binds the arguments once and no dict is built for them.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, CO_VARARGS, CO_VARKEYWORDS
from itertools import batched
from types import CellType, CodeType, FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from neuraltypes import extension
from neuraltypes.checking import calls, switches, tracing
from neuraltypes.checking.bridge import entry_of
from neuraltypes.checking.declarations.functions import kind_of
from neuraltypes.checking.site import SITE, Site
from neuraltypes.types.exceptions import NeuralTypeError

__all__ = ["NeuralTypeError", "calls", "make_wrapper", "switches", "tracing"]

# - The wrapper has the user's globals, so it reaches this module through the cell `_nt`. Its cells hold only
#   modules and functions, because Dynamo can trace those however it came by the wrapper.
# - Dynamo cannot resume inside `try`. So if the function has a graph break, Dynamo leaves the wrapper to
#   Python, which checks the call in full, and compiles only the function.
# - `if 0` keeps the original's free variables, since TorchScript looks names up in the wrapper's closure.
# - `check` and `sizes` find the current call in the wrapper's variable `_nt_state`.
_TEMPLATE = """
def scope({own}, {free}):
    {async_}def wrapper({parameters}):
        if 0: ({free} {own})
        try:{body}
        except _nt.NeuralTypeError as _nt_state:
            if not _nt_IS_TRACED(): _nt.calls.hide_frames(_nt_state)
            raise
"""
# This spells out `tracing.enter` and `tracing.leave`, since each frame and each instruction slows Dynamo.
_TRACED = """
            from neuraltypes.torch_internals.dynamo_frames import comptime as _nt_comptime
            _nt_state = _nt_call, {arguments}
            _nt_comptime(_nt_ENTER)
            _nt_result = _nt_function({passed})
            _nt_comptime(_nt_LEAVE)
            return _nt_result"""
_BODY = (
    """
            if not _nt_IS_TRACED(): return {entered}"""
    + _TRACED
)
_SCOPED_BODY = (
    """
            if not _nt_IS_TRACED():
                _nt_state = {entered}
                return _nt_state.finish(
                    (_nt_function if _nt.switches.unobserved.on else _nt_call)({passed}))"""
    + _TRACED
)
_GENERATOR_BODY = """
            if not _nt_IS_TRACED():
                _nt_state = {entered}
                return _nt_state.finish((
                    yield from _nt.calls.Yields(_nt_function({passed}), _nt.calls.yielded, _nt_state)))
            _nt_state = _nt.tracing.enter(_nt_call, {arguments})
            return _nt.tracing.leave(_nt_state, (
                yield from _nt.calls.Yields(_nt_function({passed}), _nt.tracing.yielded, _nt_state)))"""
_ASYNC_BODY = """
            _nt_state = {entered}
            if _nt_state is None: return await _nt_function({passed})
            return _nt_state.finish(await _nt_function({passed}))"""
# An asynchronous generator has no `yield from`, so this spells it out.
_ASYNC_GENERATOR_BODY = """
            _nt_state = {entered}
            _nt_items = _nt_function({passed})
            _nt_next = _nt_items.asend(None)
            while True:
                try: _nt_item = [_nt.calls.yielded(_nt_state, await _nt_next)]
                except StopAsyncIteration: return
                except _nt.NeuralTypeError: await _nt_items.aclose(); raise
                try: _nt_next = _nt_items.asend((yield _nt_item.pop()))
                except GeneratorExit: await _nt_items.aclose(); raise
                except BaseException as _nt_item: _nt_next = _nt_items.athrow(_nt_item)"""
_BODIES = {
    CO_COROUTINE: _ASYNC_BODY,
    CO_GENERATOR: _GENERATOR_BODY,
    CO_ASYNC_GENERATOR: _ASYNC_GENERATOR_BODY,
}
"""A generator or coroutine gets a wrapper of its own kind, since `torch.no_grad()` and others test that."""

_SHARED_CELLS = tuple(
    map(CellType, (sys.modules[__name__], tracing.on_enter, is_dynamo_compiling, tracing.on_leave))
)
"""All wrappers have these very cells, so Dynamo guards on each once, however many wrappers it traces."""
_FREE_NAMES = ("_nt", "_nt_ENTER", "_nt_IS_TRACED", "_nt_LEAVE", "_nt_call", "_nt_entry", "_nt_function")
"""The names of the shared cells, then those of a wrapper's own. They are sorted, as Python sorts them."""

_DYNAMO_ATTRIBUTES = ("_torchdynamo_", "get_compiler_config")


_VARIADIC = CO_VARARGS | CO_VARKEYWORDS
_TAKES_ANYTHING = (lambda *_nt_args, **_nt_kwargs: None).__code__


def make_wrapper(site: Site) -> Callable[..., Any]:
    """Return a function that checks each call and passes it on to `site.function`."""
    function: Any = site.function
    # Another decorator may treat a keyword unlike a positional argument, so it gets what the caller wrote.
    exact = type(function) is FunctionType and not (
        hasattr(function, "__wrapped__") or hasattr(function, "__signature__")
    )
    original = function if exact else inspect.unwrap(function)
    if type(original) is not FunctionType:
        original = make_wrapper  # Any function will do to lend its globals.
    source = original.__code__
    body = _BODIES.get(kind_of(function), _SCOPED_BODY if site.scoped else _BODY)
    entry = entry_of(site)
    closure = (
        *(original.__closure__ or ()),
        *_SHARED_CELLS,
        CellType(calls.python_call(site)),
        CellType(entry.call if body is _BODY else entry.begin),
        CellType(function),
    )
    code = _code_for(source, source if exact else _TAKES_ANYTHING, body)
    wrapper = FunctionType(code, original.__globals__, None, None, closure)
    if exact:
        wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    functools.update_wrapper(wrapper, function)
    if len(wrapper.__dict__) > 1:  # It has more than `__wrapped__`.
        # If it kept the attributes of a compiled function, Dynamo would skip it and call the original.
        for name in [name for name in vars(wrapper) if name.startswith(_DYNAMO_ATTRIBUTES)]:
            delattr(wrapper, name)
    if wrapper.__annotate__ is None:  # `update_wrapper` copies only annotations that are deferred.
        wrapper.__annotations__ = getattr(function, "__annotations__", {})
    setattr(wrapper, SITE, site)
    site.wrapper = weakref.ref(wrapper)
    if extension.LOADED and body is _BODY:
        extension.native.route_wrapper(wrapper)
    return wrapper


def _code_for(source: CodeType, takes: CodeType, body: str) -> CodeType:
    """Return code with the name, place and free variables of `source`, and the parameters of `takes`.

    Each wrapper needs a code object of its own, or Dynamo would count them all against one recompile limit.
    """
    free, keyword_only = source.co_freevars, takes.co_kwonlyargcount
    template, count, own_names = _compile(
        takes.co_argcount, takes.co_posonlyargcount, keyword_only, takes.co_flags & _VARIADIC, len(free), body
    )
    names, constants = takes.co_varnames[:count], template.co_consts
    if keyword_only:  # Their names are among the constants.
        constants = _renamed(constants, dict(zip(template.co_varnames, names, strict=False)))
    return template.replace(
        co_varnames=names + own_names,
        co_freevars=free + _FREE_NAMES,
        co_consts=constants,
        co_name=source.co_name,
        co_qualname=source.co_qualname,
        co_filename=source.co_filename,
        co_firstlineno=source.co_firstlineno,
    )


def _renamed(part: Any, names: dict[str, str]) -> Any:
    return tuple(_renamed(each, names) for each in part) if type(part) is tuple else names.get(part, part)


@functools.lru_cache(maxsize=256)
def _compile(
    positional_count: int, positional_only: int, keyword_only: int, flags: int, free_count: int, body: str
) -> tuple[CodeType, int, tuple[str, ...]]:
    """Return code with made-up names, how many parameters it has, and the names of its other variables."""
    positional = [f"_nt_p{index}" for index in range(positional_count)]
    keywords = [f"_nt_k{index}" for index in range(keyword_only)]
    rest = ["*_nt_args"] if flags & CO_VARARGS else []
    options = ["**_nt_kwargs"] if flags & CO_VARKEYWORDS else []
    parameters = [*positional, *(rest or ["*"] * bool(keywords)), *keywords, *options]
    if positional_only:
        parameters.insert(positional_only, "/")
    passed = [*positional, *rest, *(f"{name}={name}" for name in keywords), *options]
    entered = f"_nt_entry({', '.join(passed)})"
    if options:  # A call with `**` builds a tuple and a dict, even for no keyword.
        entered += f" if _nt_kwargs else _nt_entry({', '.join(passed[:-1])})"
    by_position = "".join(f"{name}," for name in (*positional, *rest))
    by_name = ", ".join([*(f"{name!r}: {name}" for name in keywords), *options])
    arguments = f"({by_position}), {{{by_name}}}" if by_name else f"({by_position})"
    source = _TEMPLATE.format(
        # Python sorts free variables by name, and `_code_for` relies on these coming first.
        free="".join(f"_f{index:06}, " for index in range(free_count)),
        own=", ".join(_FREE_NAMES),
        parameters=", ".join(parameters),
        async_="async " * (body in (_ASYNC_BODY, _ASYNC_GENERATOR_BODY)),
        body=body.format(entered=entered, passed=", ".join(passed), arguments=arguments),
    )
    code = compile(source, "<typecheck>", "exec", dont_inherit=True)
    for _ in ("scope", "wrapper"):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return _on_first_line(code), len(passed), code.co_varnames[len(passed) :]


def _on_first_line(code: CodeType) -> CodeType:
    """Put every instruction on the first line, so that a traceback shows the user's `@typecheck` line.

    Moving the nodes of the syntax tree would triple the time to compile it. The table's format is described
    in CPython's `InternalDocs/code_objects.md`: each entry here is of the kind "no column info", covers up
    to 8 code units, and adds 0 to the line.
    """
    entries = (bytes((0xE8 + len(units) - 1, 0)) for units in batched(code.co_code[::2], 8, strict=False))
    return code.replace(co_linetable=b"".join(entries))
