"""The one place that decides what an axis or a port is for, also where only its name says so."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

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


def roles_named(names: Sequence[str]) -> list[AxisKindAbstract]:
    """Return `role_named` for each axis of one shape. In a shape such as `a b c`, `b` is not the batch."""
    are_letters = ("a", "b") in pairwise(names)
    return [AxisKind.Any if are_letters and name == "b" else role_named(name) for name in names]


def batch_dims(shapes: Sequence[Sequence[Dim]]) -> list[Dim]:
    """Return the dims that the shapes of one call declare as the batch, by their kind or their name."""
    are_letters = any(("a", "b") in pairwise(dim.name for dim in shape) for shape in shapes)
    dims = (dim for shape in shapes for dim in shape if not (are_letters and dim.name == "b"))
    return [dim for dim in dims if role_of(dim) is AxisKind.Batch]


def could_be_batch(dim: Dim) -> bool:
    """Tell whether a leading axis is taken for the batch, in a call that declares none."""
    return role_of(dim) is AxisKind.Any and dim.formula is None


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
    """Split a name in snake case or camel case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


type Role = Literal["data", "ids", "labels", "lengths", "mask", "positions", "segments", "geometry"]
"""What a tensor is to a model. `geometry` is the size or place of images or other parts of the input."""

type Medium = Literal["image", "sound"]

CACHES = ("past_key_values", "cache", "cache_params", "kv_cache", "presents", "mems")
"""The usual names of a decoder's cache, as an argument and as an output."""
CACHED_STEPS = ("start_pos", "offset", "past_length")
"""The usual names of an argument that says how many steps the cache holds."""


class UsualPort(NamedTuple):
    """What the name of an argument says about it."""

    role: Role
    shapes: tuple[str, ...]
    """Its likely axes, in order. `U` is the time of a decoder."""
    medium: Medium | None = None


_USUAL_PORTS = {
    r"((input|token|src|source|text)_)?(ids|tokens)|idx": UsualPort("ids", ("B T",)),
    r"decoder_input_ids|(tgt|target)_(ids|tokens)": UsualPort("ids", ("B U",)),
    r"pixel_values|images?|imgs?": UsualPort("data", ("B C H W",), "image"),
    r"input_values|waveforms?|audio": UsualPort("data", ("B T",), "sound"),
    r"input_features": UsualPort("data", ("B T D", "B D T")),
    r"inputs_embeds|hidden_states": UsualPort("data", ("B T D",)),
    r"decoder_attention_mask": UsualPort("mask", ("B U",)),
    r"(attention|attn)_mask|(\w+_)?padding_mask|mask": UsualPort("mask", ("B T",)),
    r"(\w+_)?(lengths?|lens)": UsualPort("lengths", ("B",)),
    r"labels?|targets?": UsualPort("labels", ("B U", "B T", "B")),
    r"position_ids|positions|pos_ids": UsualPort("positions", ("B T",)),
    r"(segment|seg|document|doc|sequence|seq)_(ids?|idx)": UsualPort("segments", ("B T",)),
    r"image_(grid_thw|sizes)": UsualPort("geometry", ("B N",), "image"),
    r"(mm_)?token_type_ids": UsualPort("geometry", ("B T",)),
}


def usual_port(name: str) -> UsualPort | None:
    """Return what a name such as `input_ids` or `batch['attention_mask']` says, if it is a usual one."""
    name = own_name(name)
    return next((usual for pattern, usual in _USUAL_PORTS.items() if re.fullmatch(pattern, name)), None)


def own_name(path: str) -> str:
    """Return the last name in a path, as `mask` in `batch['mask']`."""
    return "".join(re.findall(r"[A-Za-z_]\w*", path)[-1:])


def role_of_port(name: str, declared: NeuralType | None, tensor: Tensor) -> Role:
    """Return what a tensor is for: by its declared meaning, or else by its name and its dtype."""
    meaning = VoidType() if declared is None else declared.elements_type
    is_open, named = isinstance(meaning, VoidType), set(words(own_name(name)))
    if tensor.ndim == 1 and (isinstance(meaning, LENGTHS) or (is_open and LENGTH_WORDS & named)):
        return "lengths"
    if isinstance(meaning, MaskType) or (is_open and named & {"mask", "masks"}):
        return "mask"
    if tensor.dtype not in INTEGERS:
        return "data"
    if (usual := usual_port(name)) and usual.role in ("labels", "positions", "segments", "geometry"):
        return usual.role
    if named & {"label", "labels"} or name == "y":
        return "labels"
    return "ids"


def is_about_padding(name: str, declared: NeuralType | None = None) -> bool:
    """Tell whether a mask is about padding. One that is just called `mask` may select steps for a loss."""
    is_declared = declared is not None and isinstance(declared.elements_type, MaskType)
    return is_declared or not PADDING_WORDS.isdisjoint(words(own_name(name)))


def stem_of(name: str) -> frozenset[str]:
    """Return the words that name the sequence of a mask or of lengths, as `src` in `src_lengths`."""
    own = LENGTH_WORDS | PADDING_WORDS | {"mask", "key"}
    return frozenset(word.removesuffix("s") for word in words(name) if word not in own)


def is_named_for(lengths: str, sequence: str) -> bool:
    """Tell whether the names pair up, as `src_lengths` and `src` do."""
    stem = stem_of(lengths)
    return bool(stem) and stem <= {word.removesuffix("s") for word in words(sequence)}


def sign_of_mask(name: str) -> bool | None:
    """Return what a mask of this name surely holds at valid steps. A `padding_mask` may hold either."""
    name = own_name(name)
    return True if name.endswith("attention_mask") else False if name.endswith("key_padding_mask") else None


def is_for_decoder(name: str, *, surely: bool = False) -> bool:
    """Tell whether a port belongs to a decoder. With `surely`, `target` does not count: it may be labels."""
    return not {"decoder", "dec", "tgt", "trg", *(() if surely else ("target", "targets"))}.isdisjoint(
        words(own_name(name))
    )


def is_graph(name: str, tensor: Tensor) -> bool:
    """Tell whether a tensor holds the edges of one graph. The rows of the other inputs are then its nodes."""
    return tensor.ndim == 2 and own_name(name) in ("edge_index", "adj", "adj_t", "adjacency")


def is_cache(name: str) -> bool:
    """Tell whether a path leads into a decoder's cache."""
    return any(word in CACHES for word in re.findall(r"\w+", name))


def cache_in(result: Any, argument: str) -> Any:
    """Return the cache in a result: the part that is named for it, or else the last that could be one."""
    if isinstance(result, list | tuple) and not hasattr(result, argument):
        parts = [part for part in result[1:] if part is not None]
        return next(reversed([part for part in parts if not isinstance(part, Tensor)] or parts), None)
    for name in argument, *CACHES, "state":
        part = result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)
        if part is not None:
            return part
    return None


def is_bookkeeping(name: str) -> bool:
    """Tell whether an optional argument is a flag, a mask, a cache or the like, and not another input."""
    usual = usual_port(name)
    is_aid = usual is not None and usual.role in ("mask", "lengths", "positions", "segments")
    return is_aid or is_cache(name) or bool(re.match(r"(output|return|use|cache)_|\w*inputs_embeds", name))


def special_tokens(configs: Iterable[object]) -> dict[str, set[int]]:
    """Return the special token ids in transformers-style configs, by kinds such as `pad` and `eos`."""
    found: dict[str, set[int]] = {}
    for config in configs:
        for name, value in getattr(config, "__dict__", {}).items():
            if match := re.fullmatch(r"(\w+)_token_(id|index)", name):
                tokens = value if isinstance(value, list | tuple) else [value]
                found.setdefault(match[1], set()).update(token for token in tokens if type(token) is int)
            elif name.endswith("_config") or hasattr(value, "get_text_config"):
                found = special_tokens([value]) | {kind: ids for kind, ids in found.items() if ids}
    return found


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
