"""The one place that decides what an axis or a port is for, also where only its name says so."""

import functools
import re
from collections.abc import Sequence

import torch

from neuraltypes.types.axes import AxisKind, AxisKindAbstract
from neuraltypes.types.elements import ElementType, LabelsType, Length, LengthsType, MaskType, VoidType
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.types.shapes import Dim

SPATIAL = (AxisKind.Height, AxisKind.Width)

_USUAL_NAMES = {
    AxisKind.Batch: re.compile(r"b|bs|bsz|batch\w*"),
    AxisKind.Time: re.compile(r"[tlsu]\d?|[tl]_\w+|time\w*|seq\w*|(\w+_)?(len|length|frames|steps|samples)"),
    AxisKind.Height: re.compile(r"h|height"),
    AxisKind.Width: re.compile(r"w|width"),
}


def role_of(dim: Dim) -> AxisKindAbstract:
    """Return the kind of an axis or, if it has none, the kind that its name usually stands for."""
    if dim.kind is not AxisKind.Any:
        return AxisKind.Time if dim.kind is AxisKind.Sequence else dim.kind
    return role_named(dim.name or dim.text)


@functools.lru_cache(maxsize=1024)
def role_named(name: str) -> AxisKindAbstract:
    """Return the kind that the name of an axis usually stands for."""
    word = name.lstrip("*#_").partition("=")[0].lower()
    return next((kind for kind, usual in _USUAL_NAMES.items() if usual.fullmatch(word)), AxisKind.Any)


def dims_by_axis(dims: Sequence[Dim], rank: int) -> list[Dim]:
    """Return the dim of each axis of a tensor. A variadic one comes once for each axis that it covers."""
    return [dim for dim in dims for _ in range(rank - len(dims) + 1 if dim.variadic else 1)]


INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
LENGTHS = (LengthsType, Length)
LENGTH_WORDS = frozenset({"len", "lens", "length", "lengths"})
PADDING_WORDS = frozenset({"padding", "pad", "attention", "attn"})
"""With one of these in its name, a mask is about padding."""

_LAST_WORDS: dict[str, ElementType] = {
    **dict.fromkeys(LENGTH_WORDS, LengthsType()),
    **dict.fromkeys(["mask", "masks"], MaskType()),
    **dict.fromkeys(["ids", "indices", "label", "labels", "tokens"], LabelsType()),
}


def words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", name.lower())


def meaning_of(declared: NeuralType, name: str) -> ElementType:
    """Return the declared meaning or, where the spelling has none, the one that the port's name suggests."""
    meaning = declared.elements_type
    is_open = isinstance(meaning, VoidType) and not hasattr(meaning, "example")
    takes_whole = declared.dtypes is None or any(each in declared.dtypes for each in (*INTEGERS, torch.bool))
    if not (is_open and takes_whole):
        return meaning
    usual = _LAST_WORDS.get("".join(words(name)[-1:]), meaning)
    # With a third axis, `tokens` are embeddings.
    return usual if len(declared.dims or ()) < 3 or usual is MaskType() else meaning


def marks_padding(name: str) -> bool:
    """Tell whether a mask of this name is true at the padding, as a `key_padding_mask` of `torch.nn` is."""
    return "padding_mask" in name or words(name)[-1:] in (["pad"], ["padding"], ["padded"])
