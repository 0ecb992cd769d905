"""One call of a torch function, and the name under which its rule is found."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MethodWrapperType
from typing import Any

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Operation:
    """What a rule may look at. A method's `args` start with its tensor, as those of a function do."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    shape: Sequence[Any]
    """The shape of the first tensor, before the operation."""
    result: Tensor
    """If the operation gives several tensors, the rule is asked about each."""

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        """Return an argument that may be given by position or under one of `names`."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    def dims(self, position: int, *names: str) -> list[int]:
        """Return an argument that names no axis, one or several, as a list that counts from the left."""
        given = self.argument(position, *names)
        listed = () if given is None else given if isinstance(given, Sequence) else (given,)
        return [int(dim) % max(len(self.shape), 1) for dim in listed]


@functools.lru_cache(maxsize=4096)
def name_of(function: Callable[..., Any]) -> str:
    """Return one name for all spellings: `mul` for `torch.mul`, `x.mul_` and `x * y`.

    A custom operator is `library::name`, and any other function from outside torch is `module.name`.
    """
    if isinstance(function, MethodWrapperType):  # The getter or setter of an attribute such as `.mT`.
        name = getattr(function.__self__, "__name__", function.__name__)
        return name if function.__name__ == "__get__" else f"set_{name}"
    name = getattr(function, "__name__", type(function).__name__)
    module = getattr(function, "__module__", None) or "torch"
    if module.startswith("torch._ops."):
        library, name = module.removeprefix("torch._ops."), name.partition(".")[0]
        if library != "aten":
            return f"{library}::{name}"
    elif module.partition(".")[0] != "torch":
        return f"{module}.{name}"
    return name.strip("_").removeprefix("special_")
