"""Gives the axes that share a name one symbol.

Every axis is traced as `Dim.AUTO` and tied from inside the trace. A named `Dim` would have to know in
advance which sizes the weights fix and what each stride demands, and fails the export otherwise.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from neuraltypes.running.arguments import Arguments
from neuraltypes.running.nests import Path
from neuraltypes.running.roles import dims_by_axis
from neuraltypes.running.subject import Subject
from neuraltypes.types.axes import AxisKind
from neuraltypes.types.formulas import Lookup, evaluate
from neuraltypes.types.shapes import Dim

_MAX_OPERATIONS = 24
"""The most operations in one guard on undeclared sizes. Strides and pooling need fewer."""


@dataclass(frozen=True)
class Axis:
    """One declared axis of an input."""

    path: Path
    position: int
    dim: Dim
    size: Any
    """An `int`, or a `SymInt` in a trace."""
    name: str | None
    """The name that ties it to other axes, if any."""


def axes_of(subject: Subject, arguments: Arguments) -> list[Axis]:
    """Return the declared axes of a call's tensors, in order."""
    axes = []
    for path, tensor, leaf in subject.leaves_of(arguments):
        dims = dims_by_axis(leaf.type.dims, tensor.ndim) if leaf and leaf.type.dims else []
        for at, (dim, size) in enumerate(zip(dims, tensor.shape, strict=False)):
            # In NeMo's spelling a label is no size: two T axes often differ, and two B axes hardly ever.
            name = dim.name or ("B" if dim.kind is AxisKind.Batch and dim.formula is None else None)
            if name and dim.variadic:
                name += f"[{sum(later is dim for later in dims[at + 1 :])}]"  # Runs line up from the right.
            axes.append(Axis(path, at, dim, size, name))
    return axes


def tie_sizes(subject: Subject, example: Arguments, traced: Arguments) -> None:
    """Tell the tracer which sizes are equal, if they are in `example`. The checker reports any others."""
    for (size, wanted), (symbol, wanted_symbol) in zip(
        _equations(subject, example), _equations(subject, traced), strict=True
    ):
        if size == wanted and isinstance(wanted, int):
            torch._check(symbol == wanted_symbol)


def _equations(subject: Subject, arguments: Arguments) -> Iterator[tuple[Any, Any]]:
    """Yield the size of each axis with what its declaration makes it, or with `None`."""
    axes = axes_of(subject, arguments)
    # The first axis of a name binds it, but one that may broadcast only if no other does.
    bound = {axis.name: axis.size for axis in sorted(axes, key=lambda axis: axis.dim.broadcast)[::-1]}
    every = subject.plan.inputs if subject.plan else ()
    values = {port.name: port.default for port in every} | subject.named(arguments)
    values |= {port.name: instance for port, instance in zip(every, subject.bound, strict=False)}

    def value_of(operand: str | Lookup) -> Any:
        if isinstance(operand, str):
            return bound[operand]
        return operand.function(*(values[name] for name in operand.arguments))

    for axis in axes:
        wanted = bound[axis.name] if axis.name else None
        if axis.dim.formula is not None:
            with suppress(KeyError):  # Only an output binds one of its names.
                wanted = evaluate(axis.dim.formula, value_of)
        yield axis.size, wanted


def is_fixed(size: Any) -> bool:
    """Tell whether a size of a finished trace is a constant."""
    return isinstance(size, int) or size.node.expr.is_number


class GuardTooLong(BaseException):
    """Ends a trace, with the axes at fault as its arguments. A model's `except Exception` cannot catch it."""


class GuardLimit(TorchFunctionMode):
    """Raises `GuardTooLong` once the tracer's guards on the sizes of these axes grow long.

    Cutting an image into padded windows, as Swin does, makes guards that take minutes to simplify, and
    that most other sizes then fail. A size that nobody asked to be free is not worth that.
    """

    def __init__(self, sizes: dict[tuple[Path, int], Any]) -> None:
        super().__init__()
        nodes = {axis: size.node for axis, size in sizes.items() if not is_fixed(size)}
        self._symbols = {axis: node.expr for axis, node in nodes.items()}
        self._guards: list[Any] = next((node.shape_env.guards for node in nodes.values()), [])
        self._seen = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `torch.cond` compiles its branches, and any mode with them.
        if not torch.compiler.is_dynamo_compiling():
            for guard in self._guards[self._seen :]:
                axes = [axis for axis, symbol in self._symbols.items() if guard.expr.has(symbol)]
                if axes and guard.expr.count_ops() > _MAX_OPERATIONS:
                    raise GuardTooLong(*axes)
            self._seen = len(self._guards)
        return func(*args, **kwargs or {})
