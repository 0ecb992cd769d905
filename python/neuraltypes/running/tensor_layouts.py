"""Names the tensors of a call, and applies the rules of `roles` to each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from neuraltypes.checking.plan import Leaf, Plan
from neuraltypes.running.arguments import Arguments
from neuraltypes.running.nests import Internal, Path, path_text
from neuraltypes.running.roles import (
    Role,
    batch_dims,
    could_be_batch,
    dims_by_axis,
    is_about_padding,
    is_cache,
    is_graph,
    own_name,
    role_of,
    role_of_port,
)
from neuraltypes.running.subject import Subject, output_leaves
from neuraltypes.types.axes import AxisKind
from neuraltypes.types.elements import VoidType
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.types.shapes import Dim

_UNKNOWN = Dim("_")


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


@dataclass(frozen=True)
class Layout:
    """What is known about the axes of one tensor."""

    name: str
    shape: torch.Size
    dims: tuple[Dim, ...]
    """One for each axis."""
    role: Role
    role_is_guessed: bool
    """Whether the role comes from the name or the dtype, since no meaning is declared."""
    tells_padding: bool
    """Whether it holds lengths, or is a mask that is about padding."""
    batch: tuple[int, ...]
    """The batch axes. There are several in a matrix of pairs, or while several axes have the batch size."""
    time: tuple[int, ...]
    hides_with: float | None = None
    """For a mask that is added to scores, its value at the padding, such as `-inf`. Valid steps have 0."""
    rows_per_sample: int = 1
    """How many entries of the batch axis each sample has. It is more than 1 for an image's patches."""
    has_choices: bool = False
    """Whether axis 1 holds several sequences for each sample, as in `(batch, choices, time)`."""

    @property
    def is_content(self) -> bool:
        """Whether a model computes on it. Any other tensor, such as a mask, only describes the content."""
        return self.role in ("data", "ids", "labels")

    @property
    def batch_is_guessed(self) -> bool:
        return any(self.dims[axis] is _UNKNOWN for axis in self.batch)

    @property
    def open_axes(self) -> list[int]:
        """The axes that could be time, since they have no declared kind."""
        kinds = [dim.kind for dim in self.dims]
        return [at for at, kind in enumerate(kinds) if at not in self.batch and kind is AxisKind.Any]

    def along(self, axes: tuple[int, ...], chosen: Tensor) -> Tensor:
        """Return a mask that broadcasts to the tensor, true where `chosen` is true along each of `axes`."""
        mask = chosen.new_ones([1] * len(self.shape))
        chosen = chosen.repeat_interleave(self.rows_per_sample) if axes == self.batch else chosen
        for axis in axes:
            mask = mask & chosen.view([-1 if at == axis else 1 for at in range(len(self.shape))])
        return mask

    def at_steps(self, axis: int, chosen: Tensor) -> Tensor:
        """Return a mask that broadcasts to the tensor, true where `chosen[sample, step]` is along `axis`."""
        if not self.batch:
            return self.along((axis,), chosen.all(0))
        mask = chosen.new_ones([1] * len(self.shape))
        for batch in self.batch:
            sizes = [{batch: len(chosen), axis: chosen.shape[1]}.get(at, 1) for at in range(len(self.shape))]
            mask = mask & (chosen if batch < axis else chosen.T).reshape(sizes)
        return mask

    def by_step(self, tensor: Tensor) -> Tensor:
        """Return the tensor on the CPU with the axes (batch, time, rest), and one row if it has no batch."""
        front = (*self.batch[:1], self.time[0])
        moved = tensor.movedim(front, tuple(range(len(front)))).cpu()
        return moved.reshape(len(moved) if self.batch else 1, tensor.shape[self.time[0]], -1)


@dataclass(frozen=True)
class Batch:
    """The batch of a call."""

    size: int
    name: str | None
    assumed: bool
    """Whether no input declares it, so that it is the first axis of the first input."""


def find_batch(inputs: Mapping[str, Slot]) -> Batch | None:
    """Return the declared batch, or else a guess at it, or `None` if the call has none."""
    slots = {name: slot for name, slot in inputs.items() if _is_plain(name, slot) and slot.tensor.ndim}
    if "image_grid_thw" in map(own_name, slots):  # Then `pixel_values` has a row for each patch.
        slots = {name: slot for name, slot in slots.items() if own_name(name) != "pixel_values"}
    declared = batch_dims([_dims(slot) for slot in slots.values()])
    for slot in slots.values():
        for dim, size in zip(_dims(slot), slot.tensor.shape, strict=True):
            if dim in declared and not (dim.broadcast and size == 1):
                return Batch(size, dim.name, assumed=False)
    if any(is_graph(name, slot.tensor) for name, slot in inputs.items()):
        return None
    if not slots or not could_be_batch(first := _dims(slot := next(iter(slots.values())))[0]):
        return None
    # The layers of `torch.nn` take time first, and yet their lengths and padding masks have the batch first.
    sizes = {
        len(other.tensor)
        for name, other in slots.items()
        if name.endswith("key_padding_mask") or role_of_port(name, other.type, other.tensor) == "lengths"
    }
    shape = slot.tensor.shape
    is_time_first = slot.type is None and len(shape) > 1 and shape[0] not in sizes and shape[1] in sizes
    return Batch(slot.tensor.shape[is_time_first], first.name, assumed=True)


def lay_out(
    slots: Mapping[str, Slot], batch: Batch | None, side: Literal["input", "output"]
) -> dict[str, Layout]:
    """Return the layout of each tensor."""
    layouts: dict[str, Layout] = {}
    is_time_first = False
    for name, slot in slots.items():
        if not _is_plain(name, slot):
            continue
        dims, role = _dims(slot), role_of_port(name, slot.type, slot.tensor)
        is_first = not any(layout.batch for layout in layouts.values())
        if batch and batch.assumed and is_first and side == "input":
            is_time_first = slot.tensor.ndim > 1 and len(slot.tensor) != batch.size == slot.tensor.shape[1]
        is_second = is_time_first and role in ("data", "ids", "labels") and slot.tensor.ndim > 1
        layouts[name] = Layout(
            name,
            slot.tensor.shape,
            dims,
            role,
            slot.type is None or isinstance(slot.type.elements_type, VoidType),
            role == "lengths" or (role == "mask" and is_about_padding(name, slot.type)),
            () if batch is None else _batch_axes(slot, batch, side, is_first, int(is_second)),
            tuple(at for at, dim in enumerate(dims) if role_of(dim) is AxisKind.Time),
        )
    if batch and side == "input":
        layouts |= _patches_by_sample(slots, layouts, batch)
    return layouts


def _patches_by_sample(
    slots: Mapping[str, Slot], layouts: Mapping[str, Layout], batch: Batch
) -> dict[str, Layout]:
    """Find the batch in `pixel_values` that list the patches of all images, as Qwen2-VL's do.

    That needs one image for each sample, all of one size.
    """
    names = {own_name(name): name for name in layouts}
    if not {"pixel_values", "image_grid_thw"} <= names.keys():
        return {}
    grids, patches = slots[names["image_grid_thw"]].tensor, layouts[names["pixel_values"]]
    if grids.is_meta or grids.shape != (batch.size, 3) or not batch.size:
        return {}
    count, *others = grids.prod(1).tolist()
    if set(others) - {count} or patches.shape[:1] != (batch.size * count,):
        return {}
    return {patches.name: replace(patches, batch=(0,), rows_per_sample=count)}


def _batch_axes(slot: Slot, batch: Batch, side: str, is_first: bool, usual: int) -> tuple[int, ...]:
    dims = _dims(slot)
    fitting = [at for at, size in enumerate(slot.tensor.shape) if size == batch.size]
    called = [] if batch.assumed and batch.name else batch_dims([dims])
    declared = [at for at, dim in enumerate(dims) if dim in called or (dim.name and dim.name == batch.name)]
    if declared:
        return tuple(at for at in declared if at in fitting)
    possible = tuple(at for at in fitting if dims[at] is _UNKNOWN)
    if side == "output":
        return possible
    if usual not in possible:
        return ()
    return (usual,) if batch.assumed and is_first else possible


def _dims(slot: Slot) -> tuple[Dim, ...]:
    if slot.type is None or slot.type.dims is None:
        return (_UNKNOWN,) * slot.tensor.ndim
    dims = dims_by_axis(slot.type.dims, slot.tensor.ndim)
    return tuple(_UNKNOWN if could_be_batch(dim) and (dim.variadic or not dim.name) else dim for dim in dims)


def _is_plain(name: str, slot: Slot) -> bool:
    tensor = slot.tensor
    is_opaque = slot.internal or (slot.type is None and is_cache(name))
    return tensor.layout is torch.strided and not (is_opaque or tensor.is_nested or tensor.is_quantized)
