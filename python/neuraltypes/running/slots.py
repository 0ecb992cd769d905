"""Gives each tensor of a call its name, and the type that a plan declares for it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from neuraltypes.checking.plan import Leaf, Plan
from neuraltypes.running.arguments import Arguments
from neuraltypes.running.nests import Internal, Path, path_text
from neuraltypes.running.subject import Subject, output_leaves
from neuraltypes.types.neural_type import NeuralType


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
