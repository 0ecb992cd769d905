"""`export`."""

import dataclasses
import keyword
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx._pytree import register_pytree_flatten_spec
from torch.utils import _pytree as pytree

from neuraltypes.graph.exporting.capture import capturing
from neuraltypes.running.arguments import Arguments


def export(model: Callable[..., Any], inputs: Any = None) -> ExportedProgram:
    """Return the program of a module, method or function in evaluation mode, for any sizes that it declares.

    Axes of one name share a symbol. Fixed sizes, and those that the weights fix, stay static. `inputs` is
    a tuple of arguments, a dict of keywords or one argument; by default it is `example_inputs(model)`.
    The model is left as it was.
    """
    with capturing(model, inputs) as capture:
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
            return result

        given = Arguments(example.args, {name: example.kwargs[port] for name, port in keywords.items()})
        program = capture.trace(forward, names, given)
    program.__class__ = _Program
    vars(program)["_as_traced"] = partial(_as_traced, dict(zip(ports, names, strict=True)), count)
    return program


class _Program(ExportedProgram):
    """Its module takes arguments by position or by name. torch's insists on the way of the example."""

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
                register_pytree_flatten_spec(cls, _fields)  # torch 2.6 forgets this half.
            _register_dataclasses(leaf)


def _fields(record: Any, _: Any) -> list[Any]:
    return pytree.SUPPORTED_NODES[type(record)].flatten_fn(record)[0]


def _as_traced(names: dict[str, str], count: int, _: nn.Module, args: Any, kwargs: Any) -> Any:
    given = dict(zip(names, args, strict=False)) | kwargs
    if given.keys() != names.keys() or len(args) + len(kwargs) != len(names):
        got = ", ".join([f"{len(args)} by position", *map(repr, kwargs)])
        raise TypeError(f"the program takes the inputs {list(names)}, but got {got}")
    ports = list(names)
    return tuple(given[port] for port in ports[:count]), {names[port]: given[port] for port in ports[count:]}
