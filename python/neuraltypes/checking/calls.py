"""Checks a call in Python: every call without the extension, and otherwise each that C++ does not pass."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from neuraltypes.checking import observing, shortcut, switches
from neuraltypes.checking.plan import Plan
from neuraltypes.checking.site import Site
from neuraltypes.checking.tags import clock
from neuraltypes.checking.walk import Walk
from neuraltypes.torch_internals.dynamo_frames import never_compiled, not_compiled_itself


@never_compiled
def python_call(site: Site) -> Callable[..., Any]:
    """Return a function that checks a call of `site.function` and makes it. It has `site` as an attribute."""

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
        if plan.outputs is None or shortcut.pass_outputs(plan, result, seen, started):
            return result
        return adopt(site, plan, args, kwargs, {}, seen, started).finish(result)

    vars(call).update(site=site, tells_sizes=site.tells_sizes)
    return call


not_compiled_itself(python_call(Site(print)))  # This marks the code object, which every `call` shares.


class Pending:
    """A call whose arguments have been checked, and whose result is still to come.

    The wrapper keeps one for a coroutine, a generator, or a function whose body uses the call's sizes. Its
    twin in `csrc/pending.cpp` has the same methods, and gives way to this class at the first value that the
    C++ walk does not pass.
    """

    __slots__ = ("checks_result", "site", "walk")

    def __init__(self, site: Site, walk: Walk | None, *, checks_result: bool = True) -> None:
        self.site, self.walk, self.checks_result = site, walk, checks_result

    def passes(self, native_plan: Any, value: Any) -> bool:
        """Tell whether the C++ walk passes one more value. Here it has no part, so it never does."""
        return False

    def in_python(self) -> Pending:
        """Return the same call on the Python walk."""
        return self

    def bound(self) -> Mapping[str, tuple[Any, Any, bool]]:
        """Return each name that the call has bound, with its size, its port and whether it may broadcast."""
        known = {} if self.walk is None else self.walk.sizes.known()
        return {name: self.walk.sizes.options[0][name] for name in known}  # type: ignore[union-attr]

    @never_compiled
    def finish(self, result: Any) -> Any:
        """Check and tag the result, and return it."""
        return _leave(self.site, self.walk, result) if self.walk and self.checks_result else result


@never_compiled
def python_begin(site: Site) -> Callable[..., Pending]:
    """Return a function that checks the arguments of a call that its caller will make."""
    return partial(_begin, site)


@never_compiled
def _begin(site: Site, /, *args: Any, **kwargs: Any) -> Pending:
    if not (switches.checks.on or site.tells_sizes):
        return Pending(site, None)
    plan = site.plan(args[0] if args else None)
    # While a tool observes, the wrapper goes on to call `python_call`, which does the checking.
    if not switches.checks.on or not (site.suspends or switches.unobserved.on):
        walk = Walk(plan, args, kwargs)
        walk.visit_inputs()  # Only to bind the sizes.
        return Pending(site, walk, checks_result=False)
    walk = _enter(site, plan, args, kwargs)
    if site.suspends:
        walk.suspend()
    return Pending(site, walk)


@never_compiled
def yielded(pending: Pending, item: Any) -> Any:
    """Check and tag an item of a generator, and return it."""
    site = pending.site
    expected = site.yields if switches.checks.on else None
    if expected and not pending.passes(expected.native, item):
        pending = pending.in_python()
        if (
            pending.walk
            and pending.checks_result
            and (fault := pending.walk.check_value(expected.plan, item))
        ):
            raise site.error(fault, pending.walk, "output")
    return item


class Yields:
    """Stands in for a generator after `yield from`, and hands each item to `check` on its way out."""

    def __init__(self, generator: Any, check: Callable[[Any, Any], Any], call: Any) -> None:
        self.generator, self.check, self.call = generator, check, call

    def __iter__(self) -> Yields:
        return self

    @not_compiled_itself
    def __next__(self) -> Any:
        return self.check(self.call, next(self.generator))

    @not_compiled_itself
    def send(self, value: Any) -> Any:
        return self.check(self.call, self.generator.send(value))

    def throw(self, *error: Any) -> Any:
        return self.check(self.call, self.generator.throw(*error))

    def close(self) -> None:
        self.generator.close()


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
def adopt(
    site: Site,
    plan: Plan,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    bound: Mapping[str, tuple[Any, str, bool]],
    seen: dict[int, int],
    started: int,
) -> Pending:
    """Take over a call from the C++ walk or the shortcut, which passed its inputs but not a later value."""
    walk = Walk(plan, args, kwargs)
    walk.seen, walk.started = seen, started
    walk.sizes.adopt(bound)
    return Pending(site, walk)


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
