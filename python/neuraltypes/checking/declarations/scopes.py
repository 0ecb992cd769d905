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

    This avoids `__annotations__`, which caches its values. A name that is about to be rebound would keep its
    old value there, as a method's own class does when a notebook cell is run twice.
    """
    if annotate := getattr(target, "__annotate__", None):
        try:
            return annotate(Format.VALUE)  # type: ignore[no-any-return]
        except Exception:  # noqa: BLE001
            return call_annotate_function(annotate, Format.FORWARDREF, owner=target)
    return get_annotations(target, format=Format.FORWARDREF)


def local_names(target: Any, annotations: Mapping[str, Any], owner: type | None = None) -> dict[str, Any]:
    """Return what the postponed annotations of `target` may need from the scopes around it.

    Call this while `target` is being decorated, since those scopes are found among the running frames. The
    body of `owner`, a class that is being decorated with its methods, has already finished.
    """
    if str not in map(type, annotations.values()) or not (used := _names_in(annotations)):
        return {}
    names: dict[str, Any] = {}
    if owner is not None:  # A method called `list` or `float` does not hide the builtin.
        names = _needed({name: each for name, each in vars(owner).items() if not _is_descriptor(each)}, used)
    scopes = getattr(target, "__qualname__", "").replace(".<locals>", "").split(".")[:-1]
    # Holding this function's own frame would make a cycle, and keep the variables of every caller alive.
    frame: FrameType | None = sys._getframe(1)
    while scopes and frame is not None:
        if (name := frame.f_code.co_name) in scopes:
            names = _needed(frame.f_locals, used) | names
            while scopes.pop() != name:  # The scopes inside this one have finished.
                pass
        frame = frame.f_back
    return names


def _needed(variables: Mapping[str, Any], used: set[str]) -> dict[str, Any]:
    return {parameter.__name__: parameter for parameter in variables.get("__type_params__", ())} | {
        name: value
        for name, value in variables.items()
        if name in used or (type(value) is not FunctionType and _may_be_in_annotation(value))
    }


def _is_descriptor(value: Any) -> bool:
    return hasattr(type(value), "__get__")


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
