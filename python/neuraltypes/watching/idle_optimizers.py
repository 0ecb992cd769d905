"""The rule "not optimised" for an optimizer that exists, but whose `step` is never called."""

import gc
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from torch.optim import Optimizer

from neuraltypes.watching.called_modules import Owner
from neuraltypes.watching.measuring import fingerprints, parameters_of
from neuraltypes.watching.suspects import Cause, Suspect, suspect

_NEVER_STEPS = Cause(
    "their gradients are cleared, and their optimizer never steps", "call optimizer.step() after backward()"
)


def in_any_optimizer() -> set[int]:
    """Return the `id` of each parameter of each optimizer that exists. This reads the whole heap."""
    classes = _classes_below(Optimizer)
    optimizers = (each for each in gc.get_objects() if type(each) in classes and "param_groups" in vars(each))
    return {id(parameter) for each in optimizers for parameter in parameters_of(each)}


def _classes_below(base: type) -> set[type]:
    return {base}.union(*map(_classes_below, base.__subclasses__()))


@dataclass(slots=True)
class _Case:
    suspect: Suspect
    fingerprint: float
    clearings: int = 0


class IdleOptimizers:
    """Tracks the parameters whose gradients are cleared repeatedly while their values stay the same."""

    def __init__(self) -> None:
        self._cases: dict[int, _Case] = {}
        self._updated_by_hand: set[int] = set()
        self.wasted: set[int] = set()
        """The `id` of each leaf of a backward pass that `zero_grad` followed with no step in between."""

    @cached_property
    def waiting(self) -> set[int]:
        """The `id` of each parameter that had an optimizer when this was first read."""
        return in_any_optimizer()

    def clearing(
        self, parameters: Sequence[Tensor], owners: Mapping[int, Owner], location: str | None
    ) -> None:
        """Record that the gradients of `parameters` are about to be cleared."""
        marks = fingerprints(each for each in parameters if each.grad is not None)
        for parameter in parameters:
            if (key := id(parameter)) in marks:
                accused = suspect(parameter, owners.get(key), location, _NEVER_STEPS)
                case = self._cases.setdefault(key, _Case(accused, marks[key]))
                case.clearings += 1
        if any(self._cases[key].fingerprint != mark for key, mark in marks.items()):
            self._updated_by_hand.update(marks)

    def suspects(self, stepped: Container[int], is_long_run: bool) -> list[Suspect]:
        """Return the suspects, given the parameters of the optimizers that have stepped.

        A generator gets gradients from each step of its critic, and a short run may end before its turn.
        """
        return [
            case.suspect
            for key, case in self._cases.items()
            if case.clearings >= 2 and (is_long_run or key in self.wasted)
            if key not in stepped and key not in self._updated_by_hand
        ]
