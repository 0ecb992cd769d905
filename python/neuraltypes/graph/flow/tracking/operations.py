"""One call of a torch function, and the name under which its rule is found."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MethodWrapperType
from typing import Any

from torch import Tensor

from neuraltypes.graph.flow.tracking.flows import Flow
from neuraltypes.graph.flow.tracking.known_types import Known, Shape


@dataclass(slots=True)
class Operation:
    """One call of a torch function, as a rule sees it.

    Args:
        name: The name of the operation, such as `"mul"`.
        args: Its positional arguments. Those of a method start with its tensor, as those of a function do.
        kwargs: Its keyword arguments.
        tensors: The tensors among the arguments, in order.
        operands: The `known` type and the `shape` that each of these had before the call.
        shape: The shape that the first tensor had before the call.
        result: The tensor that the call gave. If it gave several, the rule is asked about each.
        result_shape: The shape of `result`.
        position: The place of `result` among the tensors that the call gave.

    Examples:
        >>> from neuraltypes.graph.flow import Known, Operation
        >>> def cumulative(known: Known, operation: Operation) -> Known | None:
        ...     return Known(known.axes) if operation.dims(1, "dim") else None
    """

    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    tensors: list[Tensor]
    operands: list[Flow]
    shape: Shape
    result: Tensor = None  # type: ignore[assignment]  # It is set once the call is made.
    result_shape: Shape = ()
    position: int = 0

    def flow_of(self, value: Any) -> Flow | None:
        """Return what is known about one of the arguments, or `None` if that is no tensor."""
        for tensor, flow in zip(self.tensors, self.operands, strict=True):
            if tensor is value:
                return flow
        return None

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        """Return an argument that may be given by position or under one of `names`."""
        if position < len(self.args):
            return self.args[position]
        for name in names:
            if name in self.kwargs:
                return self.kwargs[name]
        return default

    def dims(self, position: int, *names: str) -> list[int]:
        """Return an argument that names no axis, one or several, as a list that counts from the left."""
        given = self.argument(position, *names)
        listed = () if given is None else given if isinstance(given, (tuple, list)) else (given,)
        return [int(dim) % max(len(self.shape), 1) for dim in listed]


type Rule = Callable[[Known, Operation], Known | None]
"""Takes what is known about an operation's first tensor, and returns what is known about its result."""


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
