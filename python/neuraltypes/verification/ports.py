"""Gives each tensor of a call its name, and the type that a plan declares for it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from neuraltypes.checking.arrays import field_names
from neuraltypes.checking.plan import Node, Plan, Port, Undeclared
from neuraltypes.checking.site import SITE, Site
from neuraltypes.graph.arguments import Arguments, Path
from neuraltypes.graph.declared import Subject, leaves_in, subject_of
from neuraltypes.types.neural_type import NeuralType

Types = Mapping[str, Any]


class Slot(NamedTuple):
    """One tensor among a call's arguments, or in its result."""

    tensor: Tensor
    type: NeuralType | None
    packed: bool
    """Whether it is part of a `PackedSequence`, where no axis is the batch."""


def described(model: nn.Module, input_types: Types | None, output_types: Types | None) -> Subject:
    """Return what `model` declares, with the given types in the place of its own."""
    subject = subject_of(model)
    sides = {"input_types": input_types, "output_types": output_types}
    given: dict[str, Any] = {side: types for side, types in sides.items() if types is not None}
    if not given:
        return subject
    parameters = subject.parameters
    if all(part.kind not in (part.VAR_POSITIONAL, part.VAR_KEYWORD) for part in parameters.values()):
        for name in (input_types or {}).keys() - parameters.keys():
            raise ValueError(f"input_types has {name!r}, but {subject.name} takes {', '.join(parameters)}")
    function = getattr(subject.function, "__func__", subject.function)
    site: Site = getattr(function, SITE, None) or Site(function)
    plan = replace(site, **given).plan(model)

    def relaxed(port: Port) -> Port:
        """Whoever describes someone else's model need not list all of its arguments."""
        return replace(port, node=None) if isinstance(port.node, Undeclared) else port

    plan = replace(
        plan,
        inputs=tuple(map(relaxed, plan.inputs)),
        more_positional=plan.more_positional and relaxed(plan.more_positional),
        more_keywords=plan.more_keywords and relaxed(plan.more_keywords),
    )
    return subject_of(model, plan)


def input_slots(subject: Subject, arguments: Arguments) -> dict[str, Slot]:
    """Return the tensors of a call by name, in the order in which `map_tensors` meets them."""
    named, slots = subject.named(arguments), {}
    for (port, *path), tensor, leaf in subject.leaves_of(arguments):
        name, packed = _named(port, named[port], tuple(path))
        slots[name] = Slot(tensor, leaf.type if leaf else None, packed)
    return slots


def output_slots(plan: Plan | None, result: Any) -> dict[str, Slot]:
    """Return the tensors of a result by name."""
    slots = {}
    for port, node, value in _shares(plan, result):
        for path, tensor, leaf in leaves_in(node, value, ()):
            name, packed = _named(port, value, path)
            slots[name] = Slot(tensor, leaf.type if leaf else None, packed)
    return slots


def _shares(plan: Plan | None, result: Any) -> list[tuple[str, Node | None, Any]]:
    """Share a result out among the output ports. Unlike the checker, keep what no port covers."""
    if plan is None or not plan.outputs:
        return [("output", None, result)]
    ports = plan.outputs
    if not plan.unpack:
        return [("output", ports[0].node, result)]
    if isinstance(result, Tensor) or (isinstance(result, list | tuple) and plan.lone_container):
        return [(ports[0].name, ports[0].node, result)]
    if isinstance(result, list | tuple):
        ports += tuple(Port(f"output[{at}]", None) for at in range(len(ports), len(result)))
        return [(port.name, port.node, value) for port, value in zip(ports, result, strict=False)]
    parts = (
        result if isinstance(result, Mapping) else {n: getattr(result, n, None) for n in field_names(result)}
    )
    nodes = {port.name: port.node for port in ports}
    return [(str(name), nodes.get(name), value) for name, value in parts.items()]


def _named(name: str, value: Any, path: Path) -> tuple[str, bool]:
    """Return a name such as `batch['x'][0].mask`, and whether it leads into a `PackedSequence`."""
    packed = False
    for key in path:
        packed = isinstance(value, PackedSequence)
        if isinstance(key, str) and not isinstance(value, Mapping):
            name, value = f"{name}.{key}", getattr(value, key)
        else:
            name, value = (
                name + (f".{value._fields[key]}" if hasattr(value, "_fields") else f"[{key!r}]"),
                value[key],
            )
    return name, packed
