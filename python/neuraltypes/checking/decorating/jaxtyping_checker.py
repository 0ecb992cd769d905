"""Serves as the checker of `@jaxtyped(typechecker=...)`, and so of jaxtyping's own import hook.

jaxtyping does not hand over the user's function. It generates empty ones with the same signature, and calls
them before and after it. It expects the checker to leave the sizes where its `isinstance` looks for them.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from neuraltypes.checking.bridge import entry_of
from neuraltypes.checking.site import Site


def is_made_by_jaxtyping(function: Any) -> bool:
    """Such a function has made-up globals, which hold only its annotations `T0`, `T1`... and its defaults."""
    names = getattr(function, "__globals__", ())
    return "T0" in names and "default0" in names and "__name__" not in names


def check_for_jaxtyping(site: Site) -> Callable[..., Any]:
    """Return the checked function, which shares its sizes with jaxtyping."""
    site.hooked = site.scoped = True
    site.asks_instance = False
    begin, function = entry_of(site).begin, site.function

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        pending = begin(*args, **kwargs)
        single, variadic, *_ = sys.modules["jaxtyping._storage"].get_shape_memo()
        for name, (size, _, broadcast, *_) in pending.bound().items():
            if name.startswith("*"):
                variadic.setdefault(name[1:], (broadcast, size))
            else:
                single.setdefault(name, size)
        return pending.finish(function(*args, **kwargs))

    return checked
