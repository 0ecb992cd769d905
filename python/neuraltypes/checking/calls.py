"""A checked call on the Python walk: every call without the extension, and those that it hands over."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from neuraltypes.checking import observing, shortcut, switches
from neuraltypes.checking.plan import Plan
from neuraltypes.checking.site import Site
from neuraltypes.checking.tags import clock
from neuraltypes.checking.walk import Walk
from neuraltypes.torch_internals.dynamo_frames import never_compiled, not_compiled_itself


@never_compiled
def python_call(site: Site) -> Callable[..., Any]:
    """Return a function that checks a call of `site.function` and makes it. It has `site` as an attribute."""

    @not_compiled_itself
    def call(*args: Any, **kwargs: Any) -> Any:
        if not switches.checks.on:
            return site.function(*args, **kwargs)
        if not switches.unobserved.on and (observer := observing.current.observer):
            return observer(site, args, kwargs)
        plan = site.plan(args[0] if args else None)
        seen = None if kwargs else shortcut.pass_inputs(plan, args)
        if seen is None:
            return _leave(site, _enter(site, plan, args, kwargs), site.function(*args, **kwargs))
        started = clock[0]
        result = site.function(*args)
        if plan.outputs is None or shortcut.pass_outputs(plan, result, seen, clock[0] == started):
            return result
        return resume(site, plan, args, kwargs, {}, seen, started, result)

    call.site = site  # type: ignore[attr-defined]
    return call


class Pending(NamedTuple):
    """The call of a coroutine, between its arguments and its awaited result."""

    site: Site
    walk: Walk | None

    @never_compiled
    def finish(self, result: Any) -> Any:
        return result if self.walk is None else _leave(self.site, self.walk, result)


@never_compiled
def python_begin(site: Site) -> Callable[..., Pending]:
    """Return a function that checks the arguments of a call that its caller will make and await."""
    return partial(_begin, site)


@never_compiled
def _begin(site: Site, /, *args: Any, **kwargs: Any) -> Pending:
    if not switches.checks.on:
        return Pending(site, None)
    return Pending(site, _enter(site, site.plan(args[0] if args else None), args, kwargs))


@never_compiled
def _enter(site: Site, plan: Plan, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Walk:
    walk = Walk(plan, args, kwargs)
    if fault := walk.check_inputs():
        raise site.error(fault, walk, "input")
    return walk


@never_compiled
def _leave(site: Site, walk: Walk, result: Any) -> Any:
    """Check and tag the result of a call, and return it."""
    if walk.plan.outputs is not None and (fault := walk.check_outputs(result)):
        raise site.error(fault, walk, "output")
    return result


@never_compiled
def resume(
    site: Site,
    plan: Plan,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    bound: Mapping[str, tuple[Any, str, bool]],
    seen: dict[int, int],
    started: int,
    result: Any,
) -> Any:
    """Finish a call for the C++ walk or the shortcut, which passed its inputs but not its result."""
    walk = Walk(plan, args, kwargs)
    walk.seen, walk.started = seen, started
    walk.sizes.adopt(bound)
    return _leave(site, walk, result)


@never_compiled
def hide_frames(error: BaseException) -> None:
    """Cut the checker's frames off the end of a traceback, so that it ends in the user's code."""
    last = entry = error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_globals.get("__name__", "").startswith("neuraltypes."):
            last = entry
        entry = entry.tb_next
    if last is not None:
        last.tb_next = None
