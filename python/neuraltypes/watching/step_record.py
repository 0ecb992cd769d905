"""What has been seen since the last optimizer step."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from neuraltypes.watching.called_modules import CalledModules, Owner


@dataclass
class StepRecord:
    """The evidence of one step. It holds only weak references to tensors and modules."""

    modules: CalledModules = field(default_factory=CalledModules)
    backward_passes: int = 0
    reached: set[int] = field(default_factory=set)
    """The `id` of each leaf that a backward pass has reached."""
    unoptimised: weakref.WeakValueDictionary[int, Tensor] = field(default_factory=weakref.WeakValueDictionary)
    """The reached parameters that are in no optimizer that has stepped."""
    flattened: dict[int, tuple[str, str | None]] = field(default_factory=dict)
    """The flat operation, such as `round`, and its line, for each leaf that is reached only through one."""
    nonzero: set[int] = field(default_factory=set)
    """The parameters that had a gradient other than zero after a backward pass."""
    cuts: dict[int, tuple[str, str | None]] = field(default_factory=dict)
    """The operation, such as `detach`, and its line, that cut a suspect's result off from the graph."""
    routed: bool = False
    """Whether a module has read a tensor's values in Python, as a router does to pick its experts."""
    draws_one_number: bool = False
    """Whether a module has drawn a single random number, as it does to skip a layer or drop a condition."""
    losses_finite: bool = True

    def with_gradients(self, owners: Mapping[int, Owner]) -> Iterator[Tensor]:
        """Yield those of `unoptimised` and of the parameters in `owners` that have a gradient now."""
        parameters = {key: owner.parameter for key, owner in owners.items()} | dict(self.unoptimised)
        return (each for each in parameters.values() if each.is_leaf and each.grad is not None)
