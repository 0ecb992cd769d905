"""Finds the functions inside the members of a class: in descriptors, and under other decorators."""

import functools
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from neuraltypes.checking.site import SITE, UNSET


def check_member(member: Any, check: Callable[..., Any], **options: Any) -> Any:
    """Apply `check` to a function, or to those inside a descriptor such as a property or a class method."""
    if isinstance(member, (staticmethod, classmethod)):
        function = check(member.__func__, static=isinstance(member, staticmethod), **options)
        return member if function is member.__func__ else _with_attributes_of(member, type(member)(function))
    if isinstance(member, functools.singledispatchmethod):
        for cls, function in list(member.dispatcher.registry.items()):
            member.dispatcher.register(cls, check_member(function, check, **options))
        return member
    if not isinstance(member, (property, functools.cached_property, functools.partialmethod)):
        return check(member, **options)

    options["asks_instance"] = False  # The instance's types describe `forward`, and are often properties.
    if isinstance(member, property):
        return _check_property(member, check, options)
    if (checked := check_member(member.func, check, **options)) is not member.func:
        member = _with_attributes_of(member, object.__new__(type(member)))
        member.func = checked
    return member


def _check_property(member: property, check: Callable[..., Any], options: dict[str, Any]) -> property:
    of_others = options | {"input_types": UNSET, "output_types": UNSET}  # Dicts describe the getter.
    getter = member.fget and check(member.fget, **options)
    setter, deleter = (each and check(each, **of_others) for each in (member.fset, member.fdel))
    if (getter, setter, deleter) == (member.fget, member.fset, member.fdel):
        return member
    checked = property.__new__(type(member))  # A subclass's constructor may take other arguments.
    property.__init__(checked, getter, setter, deleter, member.__doc__)
    return _with_attributes_of(member, checked)


def _with_attributes_of[T](original: Any, replacement: T) -> T:
    getattr(replacement, "__dict__", {}).update(getattr(original, "__dict__", {}))
    return replacement


def check_under_decorators(outer: Any, check: Callable[[Any], Any]) -> bool:
    """Have the decorators of a method call `check(method)` in its place, and tell whether they now do.

    A decorator may change what a method takes or returns, so its annotations are only sure to hold inside.
    That can be reached if each decorator is an ordinary closure around the next function.
    """
    inner = getattr(outer, "__wrapped__", None)
    if type(outer) is not FunctionType or type(inner) is not FunctionType:
        return False
    cells = [cell for cell in outer.__closure__ or () if _holds(cell, inner)]
    if not cells or [name for name, value in vars(outer).items() if value is inner] != ["__wrapped__"]:
        return False
    if not hasattr(inner, "__wrapped__"):
        inner = vars(outer)["__wrapped__"] = check(inner)
        for cell in cells:
            cell.cell_contents = inner
    elif not check_under_decorators(inner, check):
        return False
    if hasattr(inner, SITE):
        setattr(outer, SITE, getattr(inner, SITE))  # As `functools.wraps` would have done.
    return True


def _holds(cell: CellType, value: Any) -> bool:
    with suppress(ValueError):  # The cell is empty.
        return cell.cell_contents is value
    return False
