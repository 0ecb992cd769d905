"""Finds the checked call whose body a frame belongs to."""

import functools
from types import CodeType, FrameType
from typing import Any

from neuraltypes.checking.declarations.scopes import defining_function
from neuraltypes.checking.site import Site

STATE = "_nt_state"
"""The variable in which a wrapper keeps its call."""


def call_around(frame: FrameType | None, code: CodeType) -> Any:
    """Return the nearest `Pending` call above `frame` of the function in which `code` is written, if any."""
    if frame and frame.f_code is code and (caller := frame.f_back) and STATE in caller.f_code.co_varnames:
        pending: Any = caller.f_locals.get(STATE)
        return pending if hasattr(pending, "site") else None
    while frame is not None:
        if STATE in frame.f_code.co_varnames:
            pending = frame.f_locals.get(STATE)
            if hasattr(pending, "site") and is_written_in(code, pending.site):
                return pending
        frame = frame.f_back
    return None


def is_written_in(code: CodeType, site: Site) -> bool:
    """Tell whether `code` is part of the site's function. Compare lines, since Dynamo rewrites code."""
    body = getattr(defining_function(site.function), "__code__", None)
    if body is None or not site.scoped or body.co_filename != code.co_filename:
        return False
    return body.co_firstlineno <= code.co_firstlineno <= _last_line(body)


@functools.lru_cache(maxsize=1024)
def _last_line(code: CodeType) -> int:
    inner = (_last_line(each) for each in code.co_consts if type(each) is CodeType)
    return max(code.co_firstlineno, *(line or 0 for _, _, line in code.co_lines()), *inner)
