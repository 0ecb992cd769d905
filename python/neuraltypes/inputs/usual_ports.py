"""Types for the arguments that declare none, but have a name that says enough, such as `input_ids`."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from neuraltypes.checking.plan import Leaf, leaves
from neuraltypes.running.roles import Medium, Role, UsualPort, is_about_padding, role_of, usual_port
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

_MEANINGS: dict[Role | Medium, type[ElementType]] = {
    "ids": LabelsType,
    "labels": LabelsType,
    "lengths": LengthsType,
    "mask": MaskType,
    "positions": Positions,
    "segments": OneSegment,
    "image": ImageValue,
    "sound": AudioSignal,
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
    found = _lookup(needed)
    if not typed:
        optional = _lookup([name for name, part in untyped.items() if part.default is None])
        if not any(map(_is_main, found.values())):
            # Optional ones, as `input_ids` and `inputs_embeds`, are alternatives.
            found |= dict([(name, usual) for name, usual in optional.items() if _is_main(usual)][:1])
        found |= {name: usual for name, usual in optional.items() if found and _is_wanted(name, usual)}
    if not found:
        yield subject
        return
    plan = subject.plan or subject_of(subject.call, input_types={}).plan
    assert plan
    decodes = any(usual.shapes == ("B U",) for usual in found.values())
    choices = [_readings(name, usual, decodes) for name, usual in found.items()]
    for chosen in itertools.product(*choices):
        types = {name: _type_of(reading, subject) for name, reading in zip(found, chosen, strict=True)}
        ports = (
            replace(port, node=Leaf(types[port.name])) if port.name in types else port for port in plan.inputs
        )
        yield replace(subject, plan=replace(plan, inputs=tuple(ports)))


def _lookup(names: list[str]) -> dict[str, UsualPort]:
    """A required `token_type_ids` gets zeros, as segment ids do."""
    usual = {name: usual_port("segment_ids" if name == "token_type_ids" else name) for name in names}
    return {name: port for name, port in usual.items() if port and port.role != "geometry"}


def _is_main(usual: UsualPort) -> bool:
    return usual.role in ("ids", "data") and usual.shapes != ("B U",)


def _is_wanted(name: str, usual: UsualPort) -> bool:
    """Some arguments are passed even where they have a default, since a check of the padding needs them."""
    if usual.role == "mask":
        return is_about_padding(name)
    return usual.role == "lengths" or usual.shapes == ("B U",)


def _readings(name: str, usual: UsualPort, decodes: bool) -> list[_Reading]:
    """A tokenizer gives an attention mask of integers."""
    dtypes = [torch.int64, None] if re.search(r"(attention|attn)_mask", name) else [None]
    shapes = [shape for shape in usual.shapes if decodes or shape != "B U"]
    return [(shape, _MEANINGS.get(usual.medium or usual.role), dtype) for shape in shapes for dtype in dtypes]


def _type_of(reading: _Reading, subject: Subject) -> NeuralType:
    """The batch and time axes take the names that the declared arguments have for them."""
    shape, meaning, dtype = reading
    dims = [dim for port in subject.ports for leaf in leaves(port.node) for dim in leaf.type.dims or ()]
    names = {role_of(dim): dim.name for dim in reversed(dims) if dim.name and not dim.variadic}
    own = {"B": names.get(AxisKind.Batch, "B"), "T": names.get(AxisKind.Time, "T")}
    return spec(" ".join(own.get(axis, axis) for axis in shape.split()), meaning, dtype=dtype)
