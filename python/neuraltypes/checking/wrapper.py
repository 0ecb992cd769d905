"""Generates the function that stands in for a checked one.

It has to be a real Python function, or `torch.compile`, export, TorchScript and fx refuse it. It has the
original's parameters, so that Python binds the arguments once and no dict is built for them.
"""

import ast
import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from types import CellType, CodeType, FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from neuraltypes.checking.bridge import entry_of
from neuraltypes.checking.site import SITE, Site

# Dynamo cannot resume inside `try`. After a graph break in the function it therefore leaves this frame to
# Python, where the call is checked in full, and compiles the function by itself.
# `if 0` keeps the original's free variables, since TorchScript looks names up in this function's closure.
_TEMPLATE = """
def scope(_nt_site, _nt_entry, _nt_compiling, {free}):
    {async_}def wrapper{parameters}:
        if 0: ({free})
        try:
            {fast_path}
            _nt_walk = _nt_site.enter(({positional}), {{{keywords}}})
            return _nt_site.leave(_nt_walk, {await_}_nt_site.function({passed}))
        except _nt_site.Error as _nt_walk:
            _nt_site.hide_frames(_nt_walk)
            raise
"""
_FAST_PATH = "if not _nt_compiling(): return _nt_entry({passed})"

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
    template = _compile(shape, source.co_freevars, inspect.iscoroutinefunction(function))
    # A code object of its own, or Dynamo would count all checked functions against one recompile limit.
    code = template.replace(
        co_name=source.co_name, co_filename=source.co_filename, co_firstlineno=source.co_firstlineno
    )
    cells = dict(zip(source.co_freevars, original.__closure__ or (), strict=True))
    cells |= {
        "_nt_site": CellType(site),
        "_nt_entry": CellType(entry_of(site).call),
        "_nt_compiling": CellType(is_dynamo_compiling),
    }
    wrapper = FunctionType(
        code, original.__globals__, closure=tuple(cells[name] for name in code.co_freevars)
    )
    if exact:
        wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    functools.update_wrapper(wrapper, function)
    setattr(wrapper, SITE, site)
    return wrapper


@functools.lru_cache(maxsize=256)
def _compile(shape: _Shape, free: tuple[str, ...], is_async: bool) -> CodeType:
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
    source = _TEMPLATE.format(
        free=", ".join(free),
        parameters=inspect.Signature([Parameter(name, kind) for name, kind in shape]),
        fast_path=_FAST_PATH.format(passed=", ".join(passed)) if not is_async else "",
        positional=" ".join(positional),
        keywords=", ".join(keywords),
        passed=", ".join(passed),
        async_="async " * is_async,
        await_="await " * is_async,
    )
    # With everything on its first line, a traceback shows the wrapper as the user's `@typecheck` line.
    tree = ast.parse(source)
    for node in ast.walk(tree):
        vars(node).update(lineno=1, end_lineno=1, col_offset=-1, end_col_offset=-1)
    code = compile(tree, "<typecheck>", "exec", dont_inherit=True)
    for _ in ("scope", "wrapper"):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code
