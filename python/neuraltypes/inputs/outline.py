"""Lays out the arguments of a call, with a blank in the place of each tensor."""

import collections
import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import EnumMeta
from functools import cached_property
from typing import Any, Literal, get_args, get_origin

from neuraltypes.checking import plan as nodes
from neuraltypes.checking.declarations.annotations import annotations_of
from neuraltypes.checking.declarations.contexts import Context
from neuraltypes.checking.plan import ABSENT, Leaf, Node, Port, descendants, leaves
from neuraltypes.running.nests import Path
from neuraltypes.running.subject import Subject
from neuraltypes.signatures import signature_of
from neuraltypes.types.formulas import Lookup, operands
from neuraltypes.types.shapes import Dim, parse_shape

ITEMS = 2
"""How many items a list, a tuple of any length or a mapping gets."""

_PLAIN: dict[str, Callable[[], Any]] = {
    "int": lambda: 1,
    "float": lambda: 1.0,
    "bool": bool,
    "str": lambda: "text",
    **{cls.__name__: cls for cls in (list, tuple, dict, set)},
}


@dataclass(frozen=True, eq=False)
class Blank:
    """One tensor that is to be made."""

    path: Path
    leaf: Leaf
    item: int | None
    """Its position in the nearest list, if it is in one."""

    @cached_property
    def name(self) -> str:
        """The port and the fields that lead to it. The items of a list share one name."""
        return ".".join(step for step in self.path if isinstance(step, str))

    @cached_property
    def dims(self) -> tuple[Dim, ...]:
        return parse_shape("...") if self.leaf.type.dims is None else self.leaf.type.dims


type Filling = Callable[[Blank], Any]
type Builder = Callable[[Filling], Any]


@dataclass
class Outline:
    blanks: list[Blank] = field(default_factory=list)
    builders: dict[str, Builder] = field(default_factory=dict)
    """Each makes one argument, given a function that fills a blank."""
    numbers: list[str] = field(default_factory=list)
    """The arguments that are sizes themselves, as `n` is in `{n}`."""


def outline_of(subject: Subject) -> Outline:
    """Return the outline of a call that passes each mandatory port, or raise `ValueError`."""
    outline, parameters = Outline(), subject.parameters
    mandatory = {name for name, p in parameters.items() if p.default is p.empty}
    wanted = [port for port in subject.ports if leaves(port.node) and _is_wanted(port, mandatory)]
    wanted = wanted or _first_group([port for port in subject.ports if leaves(port.node)])
    if not wanted or not _are_keywords(subject, [port.name for port in wanted]):
        raise ValueError(f"{subject.name} does not declare inputs that can be passed by name")
    for port in subject.ports:
        if port in wanted:
            outline.builders[port.name] = _builder(port.node, (port.name,), None, outline.blanks, ())
        elif port.name not in mandatory:
            pass
        elif port.name in _sizing_arguments(subject):
            outline.numbers.append(port.name)
        elif make := _plain(parameters[port.name].annotation):
            outline.builders[port.name] = _constant(make)
        else:
            raise ValueError(
                f"{subject.name} needs {port.name!r}, but declares no tensor and no default for it. "
                "Give it one of those, or define input_example()."
            )
    return outline


def _are_keywords(subject: Subject, names: list[str]) -> bool:
    try:
        subject.signature.bind_partial(**dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _is_wanted(port: Port, mandatory: set[str]) -> bool:
    if port.default is ABSENT:
        return port.required or port.name in mandatory
    # NeMo's modules write `length=None` for ports that are not optional.
    return port.default is None and isinstance(port.node, Leaf) and not port.node.type.optional


def _first_group(ports: list[Port]) -> list[Port]:
    """Where every port is optional they tend to be alternatives, so take `signal` and `signal_length`."""
    return [port for port in ports if port.name.startswith(ports[0].name)]


def _sizing_arguments(subject: Subject) -> set[str]:
    """Return the names in each `{...}` that is only arithmetic."""
    assert subject.plan
    ports = (*subject.plan.inputs, *(subject.plan.outputs or ()))
    return {
        name
        for port in ports
        for leaf in leaves(port.node)
        for dim, _ in leaf.sized
        for operand in operands(dim.formula or 0)
        if isinstance(operand, Lookup)
        for name in operand.arguments
        if not re.search(rf"\b{name}[.\[]|len\({name}\)", operand.text)
    }


def _plain(annotation: Any) -> Callable[[], Any] | None:
    """Return what makes a value for an annotation that is about no tensor, if it is a simple one."""
    if get_origin(annotation) is Literal:
        return lambda: get_args(annotation)[0]
    if isinstance(annotation, EnumMeta):
        return lambda: next(iter(annotation))
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation).removeprefix("typing.")
    if re.search(r"^Optional\[|\| None$", text):
        return lambda: None
    return _PLAIN.get(text.partition("[")[0].lower())


def _constant(make: Callable[[], Any] | None) -> Builder:
    return lambda _: make() if make else None


def _builder(
    node: Node | None, path: Path, item: int | None, blanks: list[Blank], opened: tuple[Node, ...]
) -> Builder:
    """`opened` holds the recursive types that `node` is inside of. Each is entered once."""

    def below(child: Node | None, step: Any, position: int | None = item) -> Builder:
        return _builder(child, (*path, step), position, blanks, opened)

    def recurses(child: Node | None) -> bool:
        return any(part in opened for part in descendants(child))

    match node:
        case Leaf(depth=0):
            blanks.append(blank := Blank(path, node, item))
            return lambda fill: fill(blank)
        case Leaf():
            inner = nodes.Repeated(list, dataclasses.replace(node, depth=node.depth - 1))
            return _builder(inner, path, item, blanks, opened)
        case nodes.Repeated():
            count = 0 if recurses(node.item) else ITEMS
            items = [below(node.item, at, at) for at in range(count)]
            return lambda fill: _collection(node, [build(fill) for build in items])
        case nodes.Positional(cls=cls, fields=fields):
            parts = [
                below(part.node, part.name or at) if part.node else _plain_field(cls, part.name)
                for at, part in enumerate(fields)
            ]
            make = getattr(cls, "_make", cls)
            return lambda fill: make(build(fill) for build in parts)
        case nodes.Record(cls=cls, fields=fields):
            declared = {part.name: part for part in fields if part.required or not recurses(part.node)}
            named = {name: below(part.node, name) for name, part in declared.items() if _takes(cls, name)}
            named |= {name: _plain_field(cls, name) for name in _mandatory(cls) if name not in named}
            return lambda fill: cls(**{name: build(fill) for name, build in named.items()})
        case nodes.Choice(arms=arms):
            arm = min(arms, key=lambda arm: (recurses(arm), not leaves(arm)))
            return _builder(arm, path, item, blanks, opened)
        case nodes.Recursion(target=target) if node not in opened:
            return _builder(target, path, item, blanks, (*opened, node))
        case nodes.Recursion():
            raise ValueError(f"the type of {path[0]!r} always contains itself, so no value has it")
        case nodes.Instance(classes=classes):
            return _constant(_plain(classes[0]))
    return _constant(None)


def _collection(node: nodes.Repeated, items: list[Any]) -> Any:
    if node.keyed:
        entries = {f"key{at}": item for at, item in enumerate(items)}
        if issubclass(node.cls, collections.defaultdict):
            return node.cls(None, entries)
        return entries if inspect.isabstract(node.cls) else node.cls(entries)
    if inspect.isabstract(node.cls):
        return items if isinstance(items, node.cls) else set(items)
    return node.cls(items)


def _takes(record: type, name: str) -> bool:
    return not dataclasses.is_dataclass(record) or name in signature_of(record).parameters


def _mandatory(record: Any) -> list[str]:
    if not dataclasses.is_dataclass(record):
        return sorted(record.__required_keys__)
    return [name for name, p in signature_of(record).parameters.items() if p.default is p.empty]  # type: ignore[arg-type]


def _plain_field(record: Any, name: str) -> Builder:
    defaults: Mapping[str, Any] = getattr(record, "_field_defaults", {})
    if name in defaults:
        return _constant(lambda: defaults[name])
    annotation = annotations_of(record, Context({}, {})).get(name, (None,))[0]
    return _constant(_plain(getattr(annotation, "__forward_arg__", annotation)))
