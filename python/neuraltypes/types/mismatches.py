"""Says why a port rejects a type, and what usually fixes it."""

import functools
from itertools import product

from neuraltypes.types import elements
from neuraltypes.types.axes import AxisKind
from neuraltypes.types.comparison import ACCEPTED, same_class
from neuraltypes.types.comparison import NeuralTypeComparisonResult as Result
from neuraltypes.types.neural_type import NeuralType, compare_kinds

_CONVERSIONS = {
    (elements.LogitsType, elements.LogprobsType): "log_softmax(dim=-1)",
    (elements.LogitsType, elements.ProbsType): "softmax(dim=-1)",
    (elements.ProbsType, elements.LogprobsType): "log()",
    (elements.ProbsType, elements.LogitsType): "log()",
    (elements.LogprobsType, elements.ProbsType): "exp()",
    (elements.TokenDurationType, elements.TokenLogDurationType): "log()",
    (elements.TokenLogDurationType, elements.TokenDurationType): "exp()",
}
_H_IS_HEIGHT = "H is a height: for a hidden size or heads, use a lower-case name"


@functools.lru_cache(maxsize=256)
def explain_mismatch(port: NeuralType, tag: NeuralType, name: str) -> tuple[str, str | None]:
    """Return what is wrong with the tensor called `name`, as a phrase that follows it, and a hint if any."""
    axes = compare_kinds(port.dims, tag.dims)
    if axes is Result.TRANSPOSE_SAME:
        return "has its axes in another order", _reordering(port, tag, name)
    wanted, actual = port.elements_type, tag.elements_type
    comparison = wanted.compare(actual)
    if axes is not Result.SAME or comparison in ACCEPTED or isinstance(actual, elements.VoidType):
        has_h = any(dim.text == "H" for dim in (*(port.dims or ()), *(tag.dims or ())))
        return "has other axes", _H_IS_HEIGHT if has_h and port.strict else None
    if comparison is Result.SAME_TYPE_INCOMPATIBLE_PARAMS:
        ours, theirs = wanted.type_parameters, actual.type_parameters
        differing = elements.conflicting_parameters(wanted, actual) or sorted(ours.keys() ^ theirs.keys())
        if differing:
            key = differing[0]
            hint = f"resample it to {ours[key]} Hz" if key == "freq" and key in ours else None
            return f"has {key}={theirs.get(key)!r}, not {key}={ours.get(key)!r}", hint
    if same_class(type(wanted), type(actual)):
        return f"has the fields {actual.fields}, not {wanted.fields}", None
    if repr(wanted) == repr(actual):
        ours_in, theirs_in = (
            f"{type(each).__module__}.{type(each).__qualname__}" for each in (wanted, actual)
        )
        return f"holds {theirs_in}, which is another class than {ours_in}", None
    hints = (
        f"{name}.{method}"
        for (source, target), method in _CONVERSIONS.items()
        if isinstance(actual, source) and isinstance(wanted, target)
    )
    general = ", which is more specific" if comparison is Result.LESS else ""
    return f"holds {actual!r}, not {wanted!r}{general}", next(hints, None)


def _reordering(port: NeuralType, tag: NeuralType, name: str) -> str | None:
    """Return the `transpose` or `permute` that puts the tag's axes in the port's order."""
    if port.axes is None or tag.axes is None:
        return None
    wanted, unused = dict(enumerate(port.axes)), dict(enumerate(tag.axes))
    order = list(wanted)
    # Pair axes of the same kind first, then those with no kind. In each round, prefer those that stay put.
    for same_kind, in_place in product((True, False), repeat=2):
        for position, index in product(list(wanted), list(unused)):
            free = position in wanted and index in unused and (position == index or not in_place)
            if free and (not same_kind or wanted[position].kind == unused[index].kind is not AxisKind.Any):
                order[position] = index
                del wanted[position], unused[index]
    moved = [position for position, index in enumerate(order) if position != index]
    method, arguments = ("transpose", moved) if len(moved) == 2 else ("permute", order)
    return f"{name}.{method}({', '.join(map(str, arguments))})"
