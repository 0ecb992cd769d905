"""The `typecheck` decorator, and its methods that turn checks on and off."""

from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any, TypeVar, overload

from neuraltypes.checking import switches
from neuraltypes.checking.decorating.callables import check_function
from neuraltypes.checking.decorating.classes import check_class
from neuraltypes.checking.decorating.descriptors import check_member
from neuraltypes.checking.site import UNSET, TypeState
from neuraltypes.types.neural_type import NeuralType

F = TypeVar("F", bound="Callable[..., Any] | classmethod[Any, ..., Any] | property")
Types = Mapping[str, Any] | TypeState | None

_DECLARATIONS = (TypeState, dict, type(None), list, tuple, NeuralType, Mapping)


class Typecheck:
    """Checks the arguments and the result of each call against their declared types, and tags the result.

    Write `@typecheck` or `@typecheck(...)` on a function, a method, a property or a class. For each side, the
    types come from the first of these that has any: the decorator's arguments, the annotations, or the
    `input_types` and `output_types` of a `Typing` instance. A violation raises `NeuralTypeError`.

    On a class it checks the methods and properties that have annotations, and the constructor of a
    dataclass, an attrs class or a pydantic model.

    Args:
        input_types: The type of each argument, by name. `None` leaves the arguments unchecked.
        output_types: The type of each output, by name. `None` leaves the result unchecked.
        ignore_collections: Let the tensors of those two dicts be at any depth of lists and tuples.
        plain: Also check the annotations that declare no array, such as `n: int`.

    Returns:
        The checked function or class. A function that declares nothing is returned as it is.

    Examples:
        >>> from typing import Annotated
        >>> import torch
        >>> from neuraltypes import spec, typecheck
        >>> @typecheck
        ... def pool(x: Annotated[torch.Tensor, spec("B T")]) -> Annotated[torch.Tensor, spec("B")]:
        ...     return x.mean(1)
        >>> pool(torch.ones(2, 5))
        tensor([1., 1.])
    """

    TypeState = TypeState

    @overload
    def __call__(self, function: F, /, *, plain: bool = ...) -> F: ...
    @overload
    def __call__(
        self,
        input_types: Types = ...,
        output_types: Types = ...,
        ignore_collections: bool = ...,
        *,
        plain: bool = ...,
    ) -> Callable[[F], F]: ...
    def __call__(
        self,
        input_types: Any = UNSET,
        output_types: Any = UNSET,
        ignore_collections: Any = False,
        *,
        plain: bool = False,
    ) -> Any:
        if type(input_types) is not FunctionType and isinstance(input_types, _DECLARATIONS):
            options = {"input_types": input_types, "output_types": output_types}
            return partial(decorate, **options, ignore_collections=ignore_collections, plain=plain)
        return decorate(
            input_types, output_types=output_types, ignore_collections=ignore_collections, plain=plain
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


def decorate(target: Any, **options: Any) -> Any:
    """Do what `@typecheck(**options)` does."""
    if type(target) is FunctionType:
        return check_function(target, **options)
    if isinstance(target, type):
        return check_class(target, **options)
    return check_member(target, check_function, **options)
