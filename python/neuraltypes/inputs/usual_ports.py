"""Types for the arguments that declare none, but have a name that says enough, such as `input_ids`."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from neuraltypes.checking.plan import Leaf, leaves
from neuraltypes.running.roles import role_of
from neuraltypes.running.subject import Subject, subject_of
from neuraltypes.types.axes import AxisKind
from neuraltypes.types.elements import (
    AudioSignal,
    ElementType,
    ImageValue,
    IntType,
    LabelsType,
    LengthsType,
    MaskType,
)
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.types.strict import spec


class Positions(IntType):
    def example(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.arange(shape[-1]).expand(shape).contiguous()


class OneSegment(IntType):
    def example(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.zeros(shape, dtype=torch.long)


type _Reading = tuple[str, type[ElementType] | None, torch.dtype | None]

_MAIN: dict[str, list[_Reading]] = {
    r"((input|token|src|source|text)_)?(ids|tokens)|idx": [("B T", LabelsType, None)],
    r"pixel_values|images?|imgs?": [("B C H W", ImageValue, None)],
    r"input_values|waveforms?|audio": [("B T", AudioSignal, None)],
    r"input_features": [("B T D", None, None), ("B D T", None, None)],
    r"inputs_embeds|hidden_states": [("B T D", None, None)],
}
"""What a model computes on. Each name has its likely readings, in order."""
_BESIDE: dict[str, list[_Reading]] = {
    r"(attention|attn)_mask": [("B T", MaskType, torch.int64), ("B T", MaskType, None)],
    r"(\w+_)?padding_mask": [("B T", MaskType, None)],
    r"decoder_input_ids|(tgt|target)_(ids|tokens)": [("B U", LabelsType, None)],
    r"decoder_attention_mask": [("B U", MaskType, torch.int64), ("B U", MaskType, None)],
    r"(\w+_)?(lengths?|lens)": [("B", LengthsType, None)],
}
"""These are passed even where they have a default, since a check of the padding needs them."""
_IF_NEEDED: dict[str, list[_Reading]] = {
    r"labels?|targets?": [(shape, LabelsType, None) for shape in ("B U", "B T", "B")],
    r"mask": [("B T", MaskType, None)],
    r"position_ids": [("B T", Positions, None)],
    r"token_type_ids|segment_ids": [("B T", OneSegment, None)],
}


def readings_of(subject: Subject) -> Iterator[Subject]:
    """Yield `subject` with each likely set of types for its undeclared arguments, or else as it is."""
    typed = {port.name for port in subject.ports if leaves(port.node)}
    untyped = {
        name: part
        for name, part in subject.parameters.items()
        if name not in typed and part.kind in (part.POSITIONAL_OR_KEYWORD, part.KEYWORD_ONLY)
        if part.annotation not in (int, float, bool, str)
    }
    needed = [name for name, part in untyped.items() if part.default is part.empty]
    found = _lookup(needed, _MAIN | _BESIDE | _IF_NEEDED)
    if not typed:
        optional = [name for name, part in untyped.items() if part.default is None]
        if not _lookup(needed, _MAIN):  # Optional ones, as `input_ids` and `inputs_embeds`, are alternatives.
            found |= dict(itertools.islice(_lookup(optional, _MAIN).items(), 1))
        found |= _lookup(optional, _BESIDE) if found else {}
    if not found:
        yield subject
        return
    plan = subject.plan or subject_of(subject.call, input_types={}).plan
    assert plan
    decodes = any(readings[0][0] == "B U" for readings in _lookup(list(found), _BESIDE).values())
    choices = [[each for each in readings if decodes or each[0] != "B U"] for readings in found.values()]
    for chosen in itertools.product(*choices):
        types = {name: _type_of(reading, subject) for name, reading in zip(found, chosen, strict=True)}
        ports = (
            replace(port, node=Leaf(types[port.name])) if port.name in types else port for port in plan.inputs
        )
        yield replace(subject, plan=replace(plan, inputs=tuple(ports)))


def _lookup(names: list[str], table: dict[str, list[_Reading]]) -> dict[str, list[_Reading]]:
    return {name: table[usual] for name in names for usual in table if re.fullmatch(usual, name)}


def _type_of(reading: _Reading, subject: Subject) -> NeuralType:
    """The batch and time axes take the names that the declared arguments have for them."""
    shape, meaning, dtype = reading
    dims = [dim for port in subject.ports for leaf in leaves(port.node) for dim in leaf.type.dims or ()]
    names = {role_of(dim): dim.name for dim in reversed(dims) if dim.name and not dim.variadic}
    own = {"B": names.get(AxisKind.Batch, "B"), "T": names.get(AxisKind.Time, "T")}
    return spec(" ".join(own.get(axis, axis) for axis in shape.split()), meaning, dtype=dtype)
