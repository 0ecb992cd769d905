"""Notices writes to a tensor, through whichever view they are made."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def storage_of(tensor: Tensor) -> int | None:
    """Return a number that a tensor shares with its views, and with its `.data`."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except RuntimeError, ValueError:  # It is sparse, or wraps another.
        return None


class BeforeWrites(TorchDispatchMode):
    """Runs each action once, just before an operator writes to the storage of the action's tensor."""

    supports_higher_order_operators = True

    def __init__(self, actions: Iterable[tuple[Tensor, Callable[[], None]]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._waiting: dict[int | None, list[Callable[[], None]]] = defaultdict(list)
        for tensor, action in actions:
            self._waiting[storage_of(tensor)].append(action)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for at, name in _written_by(func):
            target = args[at] if at < len(args) else kwargs.get(name)
            for tensor in target if isinstance(target, list | tuple) else (target,):
                for action in self._waiting.pop(storage_of(tensor), ()) if isinstance(tensor, Tensor) else ():
                    action()
        return func(*args, **kwargs)


@functools.cache
def _written_by(operator: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that the operator's schema says it changes."""
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else ()
    return [
        (at, each.name) for at, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write
    ]
