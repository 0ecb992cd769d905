"""`typecheck`, the decorator and the home of the switches."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from neuraltypes.checking import switches
from neuraltypes.checking.declarations.scopes import local_names
from neuraltypes.checking.site import UNSET, Site, TypeState
from neuraltypes.checking.wrapper import make_wrapper
from neuraltypes.types.neural_type import NeuralType

F = TypeVar("F", bound="Callable[..., Any] | classmethod[Any, ..., Any]")
Types = Mapping[str, Any] | TypeState | None


class Typecheck:
    """Checks the arguments and the result of each call against their declared types, and tags the result.

    Write `@typecheck` or `@typecheck(...)` on a function, a method or a dataclass. For each side, the types
    come from the first of these that has any: the decorator's `input_types` or `output_types`, where `None`
    turns the side off; the annotations; the attributes of those names on a `Typing` instance.
    `ignore_collections` lets tensors be at any depth of lists and tuples. A violation raises
    `NeuralTypeError`.
    """

    TypeState = TypeState

    @overload
    def __call__(self, function: F, /) -> F: ...
    @overload
    def __call__(
        self, input_types: Types = ..., output_types: Types = ..., ignore_collections: bool = ...
    ) -> Callable[[F], F]: ...
    def __call__(
        self, input_types: Any = UNSET, output_types: Any = UNSET, ignore_collections: Any = False
    ) -> Any:
        if not isinstance(input_types, Mapping | TypeState | NeuralType | list | tuple | None):
            return _decorate(input_types)
        return lambda target: _decorate(
            target, input_types=input_types, output_types=output_types, ignore_collections=ignore_collections
        )

    @staticmethod
    def set_typecheck_enabled(enabled: bool = True) -> None:
        """Turn all checking and tagging on or off, for every thread."""
        switches.checks.on = bool(enabled)

    @staticmethod
    def disable_checks() -> switches.HeldOff:
        """Turn all checking off inside a `with` block or a decorated function."""
        return switches.HeldOff(switches.checks)

    @staticmethod
    def set_semantic_check_enabled(enabled: bool = True) -> None:
        """Turn the comparison of tags on or off. Shapes and dtypes are still checked, and outputs tagged."""
        switches.semantic_checks.on = bool(enabled)

    @staticmethod
    def disable_semantic_checks() -> switches.HeldOff:
        """Turn the comparison of tags off inside a `with` block or a decorated function."""
        return switches.HeldOff(switches.semantic_checks)

    @staticmethod
    def enable_wrapping(enabled: bool = True) -> None:
        """Like `set_typecheck_enabled`; and while it is off, `@typecheck` returns functions as they are."""
        switches.checks.on = switches.wrapping.on = bool(enabled)


typecheck = Typecheck()


def _decorate(target: Any, **options: Any) -> Any:
    if switches.DISABLED_FOR_GOOD or not switches.wrapping.on:
        return target
    if isinstance(target, staticmethod | classmethod):
        return type(target)(_decorate(target.__func__, static=isinstance(target, staticmethod), **options))
    if not callable(target) or (isinstance(target, type) and not dataclasses.is_dataclass(target)):
        raise TypeError(
            f"@typecheck goes on a function, a method or a dataclass, not on {target!r}. "
            "Write it above @dataclass, and below @property."
        )
    if isinstance(target, type):
        site = Site(target.__init__, record=target, local_names=local_names(target), **options)  # type: ignore[misc]
        target.__init__ = make_wrapper(site)  # type: ignore[misc]
        return target
    return make_wrapper(Site(target, local_names=local_names(target), **options))
