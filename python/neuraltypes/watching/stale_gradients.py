"""The rule "stale gradient": a gradient that was applied, is not cleared, and is applied again."""

import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from neuraltypes.watching.measuring import gradient_sizes, local_part, local_storage, parameters_of


class _Mark(NamedTuple):
    """The last known state of a gradient that was applied and has not been cleared since."""

    storage: weakref.ref[UntypedStorage]
    version: int
    size: float
    """Its magnitude, which also shows a write through `.data`."""
    added_to: bool


class StaleGradients:
    """Follows each applied gradient until it is cleared or applied again.

    A change between a step and the next backward pass counts as clearing, since a program that decays or
    overwrites its gradients does so on purpose. A change after that pass is clipping or unscaling.
    """

    def __init__(self) -> None:
        self._marks = weakref.WeakKeyDictionary[Optimizer, dict[int, _Mark]]()
        self._just_applied = weakref.WeakSet[Optimizer]()
        """The optimizers that have stepped since the last backward pass."""

    def forget(self) -> None:
        self._marks.clear()
        self._just_applied.clear()

    def applied(self, optimizer: Optimizer) -> None:
        self._marks[optimizer] = _marks_of(parameters_of(optimizer), added_to=False)
        self._just_applied.add(optimizer)

    def before_backward(self) -> None:
        self._just_applied.clear()
        for optimizer in [*self._marks]:
            marked = self._marked(optimizer)
            self._keep_uncleared(optimizer, marked, gradient_sizes(marked))

    def after_backward(self) -> None:
        for optimizer, marks in [*self._marks.items()]:
            changed = [each for each in self._marked(optimizer) if _has_changed(each, marks[id(each)])]
            marks.update(_marks_of(changed, added_to=True))

    def stale(self, optimizer: Optimizer, sizes: Mapping[int, float]) -> list[Tensor]:
        """Return the parameters whose gradients, of these sizes, are about to be applied again."""
        if optimizer not in self._marks:
            return []
        self._keep_uncleared(optimizer, self._marked(optimizer), sizes)
        # One that no backward pass has added to may have been overwritten with the same values.
        marks, is_repeated = self._marks[optimizer], optimizer in self._just_applied
        return [each for each in self._marked(optimizer) if is_repeated or marks[id(each)].added_to]

    def _marked(self, optimizer: Optimizer) -> list[Tensor]:
        marks = self._marks[optimizer]
        return [each for each in parameters_of(optimizer) if id(each) in marks] if marks else []

    def _keep_uncleared(self, optimizer: Optimizer, marked: list[Tensor], sizes: Mapping[int, float]) -> None:
        marks, kept = self._marks[optimizer], {}
        for parameter in marked:
            mark, size = marks[id(parameter)], sizes.get(id(parameter))
            gradient = local_part(parameter.grad)
            if not size or gradient is None or local_storage(gradient) is not mark.storage():
                continue
            if mark.added_to or (size == mark.size and gradient._version == mark.version):
                kept[id(parameter)] = mark
        self._marks[optimizer] = kept


def _has_changed(parameter: Tensor, mark: _Mark) -> bool:
    gradient = local_part(parameter.grad)
    if gradient is None:
        return False
    return gradient._version != mark.version or local_storage(gradient) is not mark.storage()


def _marks_of(parameters: Iterable[Tensor], added_to: bool) -> dict[int, _Mark]:
    parameters = [*parameters]
    sizes = gradient_sizes(parameters)
    gradients = ((id(each), local_part(each.grad)) for each in parameters if sizes.get(id(each)))
    return {
        key: _Mark(weakref.ref(local_storage(gradient)), gradient._version, sizes[key], added_to)
        for key, gradient in gradients
        if gradient is not None
    }
