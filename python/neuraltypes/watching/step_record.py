"""What has been seen since the last optimizer step."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from neuraltypes.watching.called_modules import CalledModules, Owner


@dataclass
class StepRecord:
    """It refers to no tensor and no module, except weakly."""

    modules: CalledModules = field(default_factory=CalledModules)
    backward_passes: int = 0
    reached: set[int] = field(default_factory=set)
    """The `id` of each leaf that a backward pass has reached."""
    strays: weakref.WeakValueDictionary[int, Tensor] = field(default_factory=weakref.WeakValueDictionary)
    """Those of them that are parameters, and in no optimizer that has stepped."""
    flattened: dict[int, tuple[str, str | None]] = field(default_factory=dict)
    """The flat operation, such as `round`, and its line, for each leaf that is reached only through one."""
    nonzero: set[int] = field(default_factory=set)
    """The parameters that had a gradient other than zero after a backward pass."""
    cuts: dict[int, tuple[str, str | None]] = field(default_factory=dict)
    """The operation, such as `detach`, and its line, that cut a suspect's result off from the graph."""
    routed: bool = False
    """Whether a module has read a tensor's values in Python, as a router does to pick its experts."""
    draws_lots: bool = False
    """Whether a module has drawn a single random number, as it does to skip a layer or drop a condition."""
    losses_finite: bool = True

    def with_gradients(self, owners: Mapping[int, Owner]) -> Iterator[Tensor]:
        """Yield the strays and the parameters of the called modules, if they have a gradient now."""
        parameters = {key: owner.parameter for key, owner in owners.items()} | dict(self.strays)
        return (each for each in parameters.values() if each.is_leaf and each.grad is not None)
