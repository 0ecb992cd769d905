"""`export`."""

import dataclasses
import keyword
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from neuraltypes.graph.exporting.capture import capturing
from neuraltypes.running.arguments import Arguments
from neuraltypes.running.subject import Types, leaves_in

_RETURNABLE = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, str)


def export(
    model: Callable[..., Any], inputs: Any = None, *, input_types: Types | None = None
) -> ExportedProgram:
    """Export a model in evaluation mode with `torch.export`, for any size of its free axes.

    Axes of one name share a symbol. Declared numbers, and sizes that the weights fix, stay static. If the
    model fixes a batch or time axis, there is a warning. The model is left as it was.

    Args:
        model: A module, a bound method or a function.
        inputs: A tuple of arguments, a dict of keywords, or one argument. By default they are generated.
        input_types: Types by argument name, in the place of those that the model declares.

    Returns:
        The program. Its `module()` takes arguments by position or by name.

    Examples:
        >>> import torch
        >>> from neuraltypes import export, spec
        >>> program = export(torch.nn.Linear(8, 2), input_types={"input": spec("B D")})
        >>> program.module()(torch.ones(100, 8)).shape
        torch.Size([100, 2])
    """
    with capturing(model, inputs, input_types) as capture:
        example = capture.example
        _register_dataclasses(example)
        ports, count = list(capture.subject.named(example)), len(example.args)
        if len(ports) != count + len(example.kwargs):
            raise TypeError(f"{capture.subject.name} got an argument both by position and by name")
        names = [_identifier(port, at) for at, port in enumerate(ports)]
        keywords = dict(zip(names[count:], ports[count:], strict=True))

        def forward(*args: Any, **kwargs: Any) -> Any:
            result = capture.call(Arguments(args, {keywords[name]: kwargs[name] for name in kwargs}))
            _register_dataclasses(result)
            return _opened(result)

        given = Arguments(example.args, {name: example.kwargs[port] for name, port in keywords.items()})
        program = capture.trace(forward, names, given)
    program.__class__ = _Program
    vars(program)["_as_traced"] = partial(_as_traced, dict(zip(ports, names, strict=True)), count)
    return program


class _Program(ExportedProgram):
    """Its module takes arguments by position or by name. torch's takes them only as the example gave them."""

    _as_traced: Callable[..., Any]

    def module(self, *args: Any, **options: Any) -> Any:
        module = super().module(*args, **options)
        module.register_forward_pre_hook(self._as_traced, prepend=True, with_kwargs=True)
        return module


def _identifier(port: str, position: int) -> str:
    return port if port.isidentifier() and not keyword.iskeyword(port) else f"input_{position}"


def _register_dataclasses(value: Any) -> None:
    """torch looks inside only the dataclasses that it has been told of."""
    for leaf in pytree.tree_leaves(value):
        cls = type(leaf)
        if dataclasses.is_dataclass(cls):
            if cls not in pytree.SUPPORTED_NODES:
                name = f"{cls.__module__}.{cls.__qualname__}"
                torch.export.register_dataclass(cls, serialized_type_name=name)
            _register_dataclasses(leaf)


def _opened(result: Any) -> Any:
    """An object that torch cannot look into, such as a cache, becomes a dict of its tensors by path."""

    def is_closed(leaf: Any) -> bool:
        return hasattr(leaf, "__dict__") and not isinstance(leaf, _RETURNABLE)

    def tensors(leaf: Any) -> dict[str, torch.Tensor]:
        return {".".join(map(str, path)): tensor for path, tensor, _ in leaves_in(None, leaf, ())}

    return pytree.tree_map_only(is_closed, tensors, result) if pytree.tree_any(is_closed, result) else result


def _as_traced(names: dict[str, str], count: int, _: nn.Module, args: Any, kwargs: Any) -> Any:
    given = dict(zip(names, args, strict=False)) | kwargs
    if given.keys() != names.keys() or len(args) + len(kwargs) != len(names):
        got = ", ".join([f"{len(args)} by position", *map(repr, kwargs)])
        raise TypeError(f"the program takes the inputs {list(names)}, but got {got}")
    ports = list(names)
    return tuple(given[port] for port in ports[:count]), {names[port]: given[port] for port in ports[count:]}
