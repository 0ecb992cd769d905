"""Which axes of a call's tensors are batch and time, and which tensors hold lengths."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from neuraltypes.checking.plan import Leaf, Plan
from neuraltypes.running.arguments import Arguments
from neuraltypes.running.nests import Internal, Path, path_text
from neuraltypes.running.roles import (
    LENGTH_WORDS,
    LENGTHS,
    PADDING_WORDS,
    dims_by_axis,
    meaning_of,
    role_of,
    words,
)
from neuraltypes.running.subject import Subject, output_leaves
from neuraltypes.types.axes import AxisKind
from neuraltypes.types.elements import MaskType, VoidType
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.types.shapes import Dim

_UNKNOWN = Dim("_")

Role = Literal["data", "lengths", "mask"]


@dataclass(frozen=True)
class Layout:
    """What is known about the axes of one tensor."""

    name: str
    shape: torch.Size
    dims: tuple[Dim, ...]
    """One for each axis."""
    role: Role
    typed: bool
    """Whether the role is certain: it is declared, or the port has a type and a name that leaves no doubt."""
    batch: tuple[int, ...]
    """Several if the tensor has several, or if any of them could be the one."""
    time: tuple[int, ...]

    @property
    def batch_is_guessed(self) -> bool:
        return any(self.dims[axis] is _UNKNOWN for axis in self.batch)

    @property
    def open_axes(self) -> list[int]:
        """The axes that could be time for all that is declared."""
        kinds = [dim.kind for dim in self.dims]
        return [at for at, kind in enumerate(kinds) if at not in self.batch and kind is AxisKind.Any]

    def along(self, axes: tuple[int, ...], chosen: Tensor) -> Tensor:
        """Return a mask that broadcasts to the tensor, true where `chosen` is true along each of `axes`."""
        mask = chosen.new_ones([1] * len(self.shape))
        for axis in axes:
            mask = mask & chosen.view([-1 if at == axis else 1 for at in range(len(self.shape))])
        return mask

    def before(self, axis: int, counts: Tensor) -> Tensor:
        """Return a mask that is true for the first `counts[sample]` steps of `axis`."""
        rank = range(len(self.shape))
        steps = torch.arange(self.shape[axis], device="cpu").view([-1 if at == axis else 1 for at in rank])
        mask = torch.ones([1] * len(rank), dtype=torch.bool, device="cpu")
        for batch in self.batch:
            mask = mask & (steps < counts.view([-1 if at == batch else 1 for at in rank]))
        return mask if self.batch else steps < counts.min()


@dataclass(frozen=True)
class Batch:
    """The batch of a call."""

    size: int
    name: str | None
    assumed: bool
    """Whether no input declares it, so that it is the first axis of the first input."""


def find_batch(inputs: Mapping[str, Slot]) -> Batch | None:
    slots = [slot for slot in inputs.values() if _is_plain(slot) and slot.tensor.ndim]
    for slot in slots:
        for dim, size in zip(_dims(slot), slot.tensor.shape, strict=True):
            if _is_batch(dim) and not (dim.broadcast and size == 1):
                return Batch(size, dim.name, assumed=False)
    if slots and _could_be_batch(first := _dims(slots[0])[0]):
        return Batch(len(slots[0].tensor), first.name, assumed=True)
    return None


def lay_out(
    slots: Mapping[str, Slot], batch: Batch | None, side: Literal["input", "output"]
) -> dict[str, Layout]:
    """Return the layout of each tensor."""
    layouts: dict[str, Layout] = {}
    for name, slot in slots.items():
        dims = _dims(slot)
        if not _is_plain(slot):
            continue
        role, typed = _role(name, slot)
        is_first = not any(layout.batch for layout in layouts.values())
        axes = () if batch is None else _batch_axes(slot, dims, batch, side, is_first)
        time = tuple(at for at, dim in enumerate(dims) if role_of(dim) is AxisKind.Time)
        layouts[name] = Layout(name, slot.tensor.shape, dims, role, typed, axes, time)
    return layouts


def _batch_axes(
    slot: Slot, dims: tuple[Dim, ...], batch: Batch, side: str, is_first: bool
) -> tuple[int, ...]:
    fitting = [at for at, size in enumerate(slot.tensor.shape) if size == batch.size]
    declared = [at for at, dim in enumerate(dims) if _is_batch(dim) or (dim.name and dim.name == batch.name)]
    if declared:
        return tuple(at for at in declared if at in fitting)
    possible = tuple(at for at in fitting if dims[at] is _UNKNOWN)
    if 0 in possible and batch.assumed and is_first:
        return (0,)
    return possible if side == "output" or 0 in possible else ()


def _dims(slot: Slot) -> tuple[Dim, ...]:
    if slot.type is None or slot.type.dims is None:
        return (_UNKNOWN,) * slot.tensor.ndim
    dims = dims_by_axis(slot.type.dims, slot.tensor.ndim)
    return tuple(_UNKNOWN if _could_be_batch(dim) and (dim.variadic or not dim.name) else dim for dim in dims)


def _is_batch(dim: Dim) -> bool:
    return role_of(dim) is AxisKind.Batch


def _could_be_batch(dim: Dim) -> bool:
    return role_of(dim) is AxisKind.Any and dim.formula is None


def _is_plain(slot: Slot) -> bool:
    tensor = slot.tensor
    return tensor.layout is torch.strided and not (slot.internal or tensor.is_nested or tensor.is_quantized)


def _role(name: str, slot: Slot) -> tuple[Role, bool]:
    declared, rank, named = slot.type, slot.tensor.ndim, set(words(name))
    meaning = VoidType() if declared is None else meaning_of(declared, name)
    is_open = declared is None or isinstance(declared.elements_type, VoidType)
    if rank == 1 and (isinstance(meaning, LENGTHS) or (is_open and LENGTH_WORDS & named)):
        return "lengths", isinstance(meaning, LENGTHS)
    if isinstance(meaning, MaskType) or (is_open and "mask" in named):
        # A bare `mask` may as well choose the steps to hide, or those to score.
        return "mask", isinstance(meaning, MaskType) and (not is_open or bool(PADDING_WORDS & named))
    return "data", True


class Slot(NamedTuple):
    """One tensor among a call's arguments, or in its result."""

    tensor: Tensor
    type: NeuralType | None
    internal: bool
    """Whether it belongs to a `PackedSequence`, a cache or the like, where axes cannot be guessed."""


def input_slots(subject: Subject, arguments: Arguments) -> dict[str, Slot]:
    """Return the tensors of a call by name, in the order in which `map_tensors` meets them."""
    return _slots(subject.leaves_of(arguments))


def output_slots(plan: Plan | None, result: Any) -> dict[str, Slot]:
    """Return the tensors of a result by name."""
    return _slots(output_leaves(plan, result))


def _slots(leaves: Iterable[tuple[Path, Tensor, Leaf | None]]) -> dict[str, Slot]:
    return {
        path_text(path): Slot(tensor, leaf.type if leaf else None, Internal in map(type, path))
        for path, tensor, leaf in leaves
    }
