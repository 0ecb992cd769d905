from collections.abc import Callable
from typing import Any, Self, final, type_check_only

import torch

from neuraltypes.checking import plan
from neuraltypes.checking.site import Site

@final
class Entry:
    """The calls of one checked function."""

    def __new__(cls, site: Site, /) -> Self: ...
    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Check a call of the site's function, and make it."""
    def begin(self, /, *args: Any, **kwargs: Any) -> Any:
        """Check the arguments of a call that the caller will make. See `calls.Pending`."""

@type_check_only
class _Pybind11Type(type): ...

@final
class Plan(metaclass=_Pybind11Type):
    """A plan, copied into the form that the C++ walk reads."""

    def __init__(self, plan: plan.Plan) -> None: ...

def route_wrapper(wrapper: Callable[..., Any]) -> None:
    """Let the calls of a wrapper go straight to its entry, without a frame."""

def route_checks(of_check: tuple[Any, Any], of_variable: tuple[Any, Any], state: str) -> None:
    """Let `check` and `check_variable` pass a value in C++. A wrapper has its call in the variable `state`.

    Each comes with a function that takes its other arguments, and returns a `Plan` or `None`.
    """

def set_immutable_classes(classes: tuple[type, ...]) -> None:
    """Let remembered constructors compare arguments of these classes by identity."""

def memoize_constructor(cls: type, on: bool) -> None:
    """Have calls of `cls` remembered, or not. If so, equal arguments must build the same immutable object."""

def attribute_path(names: tuple[str, ...]) -> Callable[[Any], Any]:
    """Like `operator.attrgetter`, but it finds a submodule without running `nn.Module.__getattr__`."""

def use_module_getattr(function: Callable[..., Any]) -> None:
    """Name `nn.Module.__getattr__`."""

def use_torch(tensor: type, parameter: type, slow_stamp: Callable[[torch.Tensor], int]) -> None:
    """Name torch's classes, and the function that stamps a tensor which cannot be read directly."""

def use_layout(found: dict[str, int] | None) -> None:
    """Read tensors at these offsets or, given `None`, through the public getters."""

def direct_sizes(tensor: torch.Tensor) -> list[int] | None:
    """Return the sizes as they are read directly, or `None` if this tensor cannot be."""

def stamp(tensor: torch.Tensor) -> int:
    """Return a number that changes when `tensor` is changed in place."""

def configure(**objects: Any) -> None:
    """Hand over the objects that `csrc/runtime.h` lists."""
