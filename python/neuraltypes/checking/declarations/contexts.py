"""The context in which an annotation is read: the names it can use, and the annotations around it."""

import sys
from annotationlib import type_repr
from collections.abc import Mapping
from typing import Any, get_origin

from neuraltypes.checking.plan import Recursion
from neuraltypes.types.neural_type import NeuralType


class Context:
    """A context is never changed: `but` returns a copy with changes.

    Args:
        globals: The globals of postponed annotations.
        locals: The other names that they may use.
        plain: Whether annotations that say nothing about arrays count too.
        like_jaxtyping: Whether a record that only jaxtyping annotates is judged by its class alone.
    """

    variables: Mapping[Any, tuple[Any, Context]] = {}
    """The arguments of the generic record or alias that is being read."""
    declared: NeuralType | None = None
    """The type in an enclosing `Annotated`, as in `Annotated[Tensor | None, spec(...)]`."""
    shared: frozenset[str] = frozenset()
    """The names in each enclosing `shares(...)`."""
    in_union = False
    """Whether this is a member of a union, where plain classes are needed to tell the members apart."""
    enclosing: Mapping[Any, Recursion] = {}
    """The enclosing records and aliases, which are still being read."""

    def __init__(
        self,
        globals: dict[str, Any],
        locals: Mapping[str, Any],
        plain: bool = False,
        like_jaxtyping: bool = False,
    ) -> None:
        self.globals, self.locals, self.plain, self.like_jaxtyping = globals, locals, plain, like_jaxtyping

    @property
    def checks_classes(self) -> bool:
        """Whether a class that is no array, such as `int`, gets a node."""
        return self.plain or self.in_union

    def but(self, **changes: Any) -> Context:
        changed = object.__new__(Context)
        vars(changed).update(vars(self), **changes)
        return changed

    def in_module_of(self, owner: Any) -> Context:
        """Return the context for the annotations that a class or alias was written with."""
        module = sys.modules.get(owner.__module__)
        scope = vars(module) if module else self.globals
        names = dict(self.locals) if scope is self.globals else {}
        if isinstance(owner, type):  # Aliases in its body count. The defaults of its fields do not.
            names |= {name: value for name, value in vars(owner).items() if get_origin(value)}
        names |= {parameter.__name__: parameter for parameter in getattr(owner, "__type_params__", ())}
        return self.but(globals=scope, locals=names | {owner.__name__: owner})


class InContext:
    """An annotation that was written somewhere else, such as that of an inherited field."""

    def __init__(self, annotation: Any, context: Context) -> None:
        self.annotation, self.context = annotation, context

    def __repr__(self) -> str:
        return type_repr(self.annotation)
