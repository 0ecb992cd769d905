"""Reads `input_types` and `output_types`, and learns what they depend on."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

from neuraltypes.checking.plan import ABSENT, MAX_DEPTH
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.types.neural_type import NeuralType

if TYPE_CHECKING:  # They are imported when first needed. A program with only annotations never needs them.
    from neuraltypes.checking.declarations.dry_run import DryRun
    from neuraltypes.checking.declarations.guards import Guards

type Declared = tuple[tuple[str, NeuralType, int], ...]
"""A dict of types, frozen: the name, the type and the depth of lists of each port."""


class Attribute(Enum):
    """Where a `Typing` instance declares a side."""

    INPUTS = "input_types"
    OUTPUTS = "output_types"


def freeze(types: Any) -> Declared | None:
    """Return a dict of types in its hashable form, or raise `NeuralTypeError` if it is not one."""
    if types is None:
        return None
    if not isinstance(types, (dict, Mapping)):
        raise NeuralTypeError(
            f"input_types and output_types must be a dict of ports or None, not a {type(types).__name__}"
        )
    ports = []
    for name, declared in types.items():
        depth = 0
        while isinstance(declared, (list, tuple)) and len(declared) == 1 and depth < MAX_DEPTH:
            declared, depth = declared[0], depth + 1
        if not isinstance(declared, NeuralType) or not isinstance(name, str):
            cls = type(declared)
            raise NeuralTypeError(
                f"port {name!r} must be a NeuralType from neuraltypes, or a list of exactly one, "
                f"not this {cls.__module__}.{cls.__qualname__}"
            )
        ports.append((name, declared, depth))
    return tuple(ports)


class Lesson(NamedTuple):
    """While `guards` hold and their steps find `values`, the two sides are `sides`."""

    guards: Guards
    values: list[Any]
    sides: tuple[Any, ...]
    """`ABSENT` for a side that has to be evaluated at every call."""


def learn(instance: Any, sources: Sequence[Any], declared: Sequence[Any]) -> Lesson:
    """Find out what the two sides depend on.

    Args:
        instance: The first argument of the call.
        sources: For each side, the `Attribute` that declares it, the decorator's argument, or `ABSENT` for a
            side that is not to be learnt.
        declared: What each side has just evaluated to. A dry run that gives anything else is not believed.
    """
    from neuraltypes.checking.declarations.dry_run import DryRun
    from neuraltypes.checking.declarations.guards import Guards

    with closing(DryRun(instance)) as run:
        sides: list[Any] = []
        for source, types in zip(sources, declared, strict=True):
            if any(source is fixed for fixed in (None, ..., ABSENT)):
                sides.append(source)
            elif (found := _confirmed(run, source, types)) is not ABSENT:
                sides.append(found)
            else:  # Start again, so that the guards hold none of the reads of this side.
                index = len(sides)
                return learn(instance, [*sources[:index], ABSENT, *sources[index + 1 :]], declared)
        return Lesson(Guards(run.steps, run.facts), run.values, tuple(sides))


def _confirmed(run: DryRun, source: Any, types: Any) -> Any:
    """Return a private copy of `types` if a dry run of `source` gives the same, or else `ABSENT`."""
    from neuraltypes.checking.declarations.dry_run import Opaque

    with suppress(Opaque, NeuralTypeError):
        found = run.evaluate(source.value if type(source) is Attribute else source)
        if freeze(found) == freeze(types):
            return None if found is None else dict(found)
    return ABSENT
