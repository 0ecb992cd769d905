"""Remembers which modules a step has called, so that their parameters can be named."""

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, nn

from neuraltypes.graph.flow.places import running_modules, user_location

_OWN_ATTRIBUTES = frozenset(vars(nn.Module()))
_SCALARS = frozenset({int, float, bool, str, type(None)})


@dataclass(slots=True)
class Call:
    """The first call of a module in a step."""

    module: weakref.ref[nn.Module]
    kind: str
    caller: weakref.ref[nn.Module] | None
    """The outermost module that had a method running."""
    location: str | None
    parameters: dict[str, int]
    """The `id` of each of its own parameters, by name."""
    count: int = 1


class Owner(NamedTuple):
    """Where a parameter lives. It refers to the model, so it is not kept beyond a step."""

    parameter: Tensor
    """It may be a plain tensor that requires a gradient."""
    name: str
    """Such as `blocks.3.norm.weight`."""
    root: nn.Module
    """The module that the name starts from."""
    module: nn.Module
    holder: str | None
    """`"list"` or the like, if the model keeps it in a plain container and so does not know of it."""

    @property
    def model(self) -> str:
        return type(getattr(self.root, "_orig_mod", self.root)).__name__


class CalledModules:
    """The modules that were called since the last step."""

    def __init__(self) -> None:
        self.calls: dict[int, Call] = {}

    def add(self, module: nn.Module, caller: nn.Module | None) -> None:
        call = self.calls.get(id(module))
        if call and call.module() is module:
            call.count += 1
            return
        own = {name: id(each) for name, each in module._parameters.items() if each is not None}
        self.calls[id(module)] = Call(
            weakref.ref(module),
            type(module).__name__,
            None if caller is None else weakref.ref(caller),
            user_location() if own else None,
            own,
        )

    def call_of(self, module: nn.Module) -> Call | None:
        call = self.calls.get(id(module))
        return call if call and call.module() is module else None

    def path_of(self, key: int) -> str:
        """Return the path of the module with that `id` below its caller, or `""`."""
        call = self.calls.get(key)
        caller = call.caller() if call and call.caller else None
        paths = () if caller is None else caller.named_modules()
        return next((_joined("", path) for path, module in paths if id(module) == key), "")

    def owners(self) -> dict[int, Owner]:
        """Return the owner of each parameter of these modules and of their callers, by its `id`."""
        owners: dict[int, Owner] = {}
        seen: set[int] = set()
        for call in self.calls.values():
            for model in (call.caller() if call.caller else None, call.module()):
                if model is not None and id(model) not in seen:
                    for owner in _owners_in(model, seen):
                        owners.setdefault(id(owner.parameter), owner)
        return owners


def _owners_in(model: nn.Module, seen: set[int]) -> Iterator[Owner]:
    """Yield the registered parameters first, so that one which is also in a plain list counts as such."""
    waiting: deque[tuple[str, nn.Module, str | None]] = deque([("", model, None)])
    while waiting:
        prefix, top, holder = waiting.popleft()
        modules = [each for each in top.named_modules(prefix=prefix) if id(each[1]) not in seen]
        seen.update(id(module) for _, module in modules)
        for path, module in modules:
            for key, parameter in module._parameters.items():
                if parameter is not None:
                    yield Owner(parameter, _joined(path, key), model, module, holder)
        for path, module in modules:
            for key, container in [*vars(module).items()]:
                if key in _OWN_ATTRIBUTES or type(container) in _SCALARS:
                    continue
                if type(container) is Tensor and container.requires_grad and container.is_leaf:
                    yield Owner(container, _joined(path, key), model, module, holder)
                for step, item in _held_in(container):
                    if isinstance(item, nn.Module):
                        waiting.append((_joined(path, key + step), item, type(container).__name__))
                    else:
                        yield Owner(item, _joined(path, key + step), model, module, type(container).__name__)


def _held_in(container: Any, depth: int = 2) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    """Yield the modules and parameters near the start of a plain container, which may be a vocabulary.

    It goes by `type`, since `isinstance` would run a proxy's own code.
    """
    kind = type(container)
    if depth and issubclass(kind, list | tuple | dict):
        for key, item in islice(
            dict.items(container) if issubclass(kind, dict) else enumerate(container), 256
        ):
            if issubclass(type(item), nn.Module) or type(item) is nn.Parameter:
                yield f".{key}", item
            elif type(item) not in _SCALARS:
                yield from ((f".{key}{step}", part) for step, part in _held_in(item, depth - 1))


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}".lstrip(".").replace("_orig_mod.", "")


def outermost_caller() -> nn.Module | None:
    """Return the outermost module that has a method running, such as Lightning's `training_step`."""
    return next(iter(deque(running_modules(), maxlen=1)), None)
