"""The shape grammar: from `"B T {self.width}"` to a `Dim` for each axis."""

import functools
import re
from dataclasses import dataclass

from neuraltypes.types.axes import AxisKind, AxisKindAbstract
from neuraltypes.types.formulas import Formula, Lookup, operands, parse_formula


@dataclass(frozen=True, slots=True)
class Dim:
    """What is declared about one axis, or about a run of axes if it is `variadic`."""

    text: str
    kind: AxisKindAbstract = AxisKind.Any
    name: str | None = None
    """The name that this axis binds, or must agree with. It starts with `*` if the dim is variadic."""
    formula: Formula | None = None
    """The size that this axis must have. A fixed size is a plain `int`."""
    variadic: bool = False
    broadcast: bool = False
    """Whether a size of 1 passes too."""


@dataclass(eq=False, repr=False)
class Layout:
    """A shape in the form that the walks use. It is worked out once for each type."""

    rank: int | None = None
    """The exact rank, if there is one."""
    variadic: tuple[Dim, int, int] | None = None
    """The dim that covers a run of axes, with the numbers of axes before and after it."""
    axes: tuple[tuple[Dim, int], ...] = ()
    """Every other dim with its axis, which counts from the end if the dim follows a variadic one."""
    sized: tuple[tuple[Dim, int], ...] = ()
    """Those of `axes` whose size matters."""
    formulas: tuple[Dim, ...] = ()
    """The dims whose size is computed, and not fixed."""
    lookups: tuple[Lookup, ...] = ()
    """The `{...}` in those."""
    names: frozenset[str] = frozenset()
    """The names that it binds, or uses in a formula."""


def layout_of(dims: tuple[Dim, ...]) -> Layout:
    variadic, axes, sized, formulas, lookups, names = None, [], [], [], [], set()
    for at, dim in enumerate(dims):
        if dim.name is not None:
            names.add(dim.name)
        if dim.variadic:
            variadic = dim, at, len(dims) - at - 1
            continue
        axis = dim, at - len(dims) if variadic else at
        axes.append(axis)
        if dim.name is not None or dim.formula is not None:
            sized.append(axis)
        if dim.formula is not None and not isinstance(dim.formula, int):
            formulas.append(dim)
            lookups += [part for part in operands(dim.formula) if isinstance(part, Lookup)]
            names |= {part for part in operands(dim.formula) if isinstance(part, str)}
    rank = None if variadic else len(dims)
    return Layout(rank, variadic, (*axes,), (*sized,), (*formulas,), (*lookups,), frozenset(names))


_AXIS = re.compile(r"(?P<marks>[#*_?]*)(?:[^=]*=(?P<more_marks>[#*_?]*))?(?P<body>.*)")
_NAME_WITH_KIND = re.compile(r"([BTDCHW])(_\w+)?")


@functools.lru_cache(maxsize=4096)
def parse_shape(shape: str, *, kinds: bool = True) -> tuple[Dim, ...]:
    """Return the dims of `shape`, or raise `ValueError`. Without `kinds`, `B` is a name like any other."""
    dims = []
    for text in shape.split():
        try:
            dims.append(_parse_axis(text, kinds))
        except ValueError as error:
            raise ValueError(f"bad axis {text[:60]!r} in shape {shape[:200]!r}: {error}") from None
    if sum(dim.variadic for dim in dims) > 1:
        raise ValueError(f"bad shape {shape[:200]!r}: it may have only one '...' or '*name'")
    return tuple(dims)


@functools.lru_cache(maxsize=4096)
def _parse_axis(text: str, kinds: bool) -> Dim:
    if text == "...":
        return Dim(text, variadic=True)
    if "," in text and "(" not in text:
        raise ValueError("separate axes with spaces, not commas")
    match = _AXIS.fullmatch(text)
    assert match  # Every part of the pattern is optional.
    marks, body = match["marks"] + (match["more_marks"] or ""), match["body"]
    if "?" in marks:
        raise ValueError("jaxtyping's '?' axes are not supported")
    if len(set(marks)) < len(marks):
        raise ValueError("each of '#', '*' and '_' may be used once")
    variadic, broadcast, anonymous = "*" in marks, "#" in marks, "_" in marks

    if anonymous:
        if broadcast or (body and not body.isidentifier()):
            raise ValueError("an axis that starts with '_' is not checked, so it takes only a name")
        return Dim(text, variadic=variadic)
    if body.isidentifier():
        if variadic:
            return Dim(text, name=f"*{body}", variadic=True, broadcast=broadcast)
        letter = _NAME_WITH_KIND.fullmatch(body) if kinds else None
        return Dim(text, AxisKind.from_str(letter[1]) if letter else AxisKind.Any, body, broadcast=broadcast)
    if variadic:
        raise ValueError("'*' must be followed by a name")
    if re.fullmatch(r"-\d+", body):
        raise ValueError("a size cannot be negative; '_' stands for any size")
    return Dim(text, formula=parse_formula(body), broadcast=broadcast)
