"""Finds what the names in a postponed annotation stand for, when they are not globals."""

import functools
import inspect
import sys
from annotationlib import Format, call_annotate_function, get_annotations
from collections.abc import Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, get_origin


def annotations_so_far(target: Any) -> dict[str, Any]:
    """Return the annotations of a function or class that is being decorated.

    `__annotations__` would remember them. A name that is about to be bound again, such as that of a
    method's own class in a notebook cell that is run twice, would then keep its old meaning.
    """
    if annotate := getattr(target, "__annotate__", None):
        try:
            return annotate(Format.VALUE)  # type: ignore[no-any-return]
        except Exception:  # noqa: BLE001
            return call_annotate_function(annotate, Format.FORWARDREF, owner=target)
    return get_annotations(target, format=Format.FORWARDREF)


def local_names(target: Any, annotations: Mapping[str, Any]) -> dict[str, Any]:
    """Call this while `target` is being decorated, to keep what it may need from the scopes around it."""
    names: dict[str, Any] = {}
    if str not in map(type, annotations.values()):
        return names
    scopes, used = getattr(target, "__qualname__", "").split(".")[:-1], _names_in(annotations)
    # This function's own frame would make a cycle, which would keep the variables of every caller alive.
    frame: FrameType | None = sys._getframe(1)
    while used and scopes and frame is not None:
        if scopes[-1] == "<locals>":
            scopes.pop()
            continue
        if frame.f_code.co_name == scopes[-1]:
            names = {
                name: value
                for name, value in frame.f_locals.items()
                if name in used or (type(value) is not FunctionType and _may_be_in_annotation(value))
            } | names
            scopes.pop()
        frame = frame.f_back
    return names


def _may_be_in_annotation(value: Any) -> bool:
    """The fields of a local record may name any type, module or number, and none of those is large."""
    return isinstance(value, (type, ModuleType, int)) or get_origin(value) is not None


def _names_in(annotations: Mapping[str, Any]) -> set[str]:
    return {name for text in annotations.values() if isinstance(text, str) for name in _names_in_text(text)}


@functools.lru_cache(maxsize=4096)
def _names_in_text(text: str) -> tuple[str, ...]:
    try:
        return compiled(text.strip("'\"")).co_names
    except SyntaxError:
        return ()


@functools.lru_cache(maxsize=4096)
def compiled(text: str) -> CodeType:
    """Return the code that evaluates a postponed annotation."""
    text = text.lstrip(" \t")
    # Only `*args` can have an annotation that starts with a star, and that is no expression by itself.
    return compile(f"({text},)[0]" if text.startswith("*") else text, "<string>", "eval", dont_inherit=True)


def is_in_class(function: Any) -> bool:
    """Tell whether a function was defined in the body of a class."""
    scope = getattr(function, "__qualname__", "").rpartition(".")[0]
    return scope != "" and not scope.endswith("<locals>")


def defining_function(function: Any) -> Any:
    """Return the function whose annotations `inspect.signature` gives for this callable."""
    if type(function) is FunctionType and not hasattr(function, "__wrapped__"):
        return function
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return defining_function(function.func)
    return function if inspect.isroutine(function) else inspect.unwrap(type(function).__call__)


def with_local_owner(names: Mapping[str, Any], method: Any) -> Mapping[str, Any]:
    """Add the class of a method to `names`, if it is local to a function and the annotations name it.

    The class did not exist when the method was decorated, and the function that defined it has returned.
    """
    if "<locals>" not in getattr(method, "__qualname__", ""):
        return names
    owner, _, name = method.__qualname__.rpartition(".")
    short = owner.rpartition(".")[2]
    if short not in _names_in(annotations_so_far(method)):
        return names
    waiting, found = [object], set[int]()
    while waiting:
        cls = waiting.pop()
        if cls.__qualname__ == owner and inspect.unwrap(vars(cls).get(name, cls)) is method:
            return {**names, short: cls}
        subclasses = [below for below in type.__subclasses__(cls) if id(below) not in found]
        found.update(map(id, subclasses))
        waiting += subclasses
    return names
