"""Tells what a port holds, also where only its name says so."""

import re

import torch

from neuraltypes.types.elements import ElementType, LabelsType, Length, LengthsType, MaskType, VoidType
from neuraltypes.types.neural_type import NeuralType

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
