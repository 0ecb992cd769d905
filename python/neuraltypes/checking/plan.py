"""The plan: the one form into which annotations and dicts of types are all translated.

A plan has a port for each argument and output, and each port has a tree of nodes. The C++ walk copies
these classes field by field in `csrc/plan.cpp`.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from itertools import combinations
from typing import Any, dataclass_transform

import torch

from neuraltypes.checking.checksums import Allowance
from neuraltypes.types.formulas import Lookup
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.types.shapes import Dim

MAX_DEPTH = 64
"""How deep containers may nest."""
MAX_VALUES = 4_000_000
"""How many values the containers of a call's inputs, or of its outputs, may hold. Shared ones count again."""

ABSENT: Any = object()
"""Stands for an argument or field that is not there."""
KEYWORD_ONLY = sys.maxsize
"""The position of a port that has none."""


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def immutable[T](cls: type[T]) -> type[T]:
    """Make a dataclass that only mypy holds to be frozen, since a frozen one is slow to define and build."""
    cls.__repr__ = _repr  # type: ignore[method-assign]
    return dataclass(eq=False, repr=False)(cls)


def _repr(self: Any) -> str:
    """Serve all classes here, since each method that `dataclass` generates adds to the time of the import."""
    parts = (f"{part.name}={getattr(self, part.name)!r}" for part in fields(self) if part.repr)
    return f"{type(self).__name__}({', '.join(parts)})"


class _Node:
    @property
    def children(self) -> tuple[Node | None, ...]:
        return ()


@immutable
class Leaf(_Node):
    """A tensor or array, inside `depth` lists or tuples."""

    type: NeuralType
    depth: int = 0
    any_depth: bool = False
    cls: Any = None
    """The class that the array must have, if any."""
    tags: bool = True
    """Whether tags are read and set."""
    dtype_verdicts: dict[torch.dtype, bool] = field(default_factory=dict, init=False, repr=False)
    """Whether it takes each dtype that the Python walk has met."""

    # These are the fields of its type's `Layout`.
    rank: int | None = field(init=False, repr=False)
    variadic: tuple[Dim, int, int] | None = field(init=False, repr=False)
    axes: tuple[tuple[Dim, int], ...] = field(init=False, repr=False)
    sized: tuple[tuple[Dim, int], ...] = field(init=False, repr=False)
    formulas: tuple[Dim, ...] = field(init=False, repr=False)
    lookups: tuple[Lookup, ...] = field(init=False, repr=False)
    names: frozenset[str] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        vars(self).update(vars(self.type.layout))


@lru_cache(maxsize=4096)
def shared_leaf(declared: NeuralType) -> Leaf:
    """Return a leaf that all ports of this type share, since a codebase uses a type many times."""
    return Leaf(declared)


class _Container(_Node):
    @cached_property
    def plain(self) -> bool:
        """Whether it declares no array. If so, a value that is costly to inspect, or too large, passes."""
        return not leaves(self)  # type: ignore[arg-type]


@immutable
class Repeated(_Container):
    """A collection, or with `keyed` a mapping, whose items are all alike."""

    cls: Any
    item: Node | None
    keyed: bool = False
    key: Node | None = None
    """What the keys of a mapping must be."""

    @property
    def children(self) -> tuple[Node | None, ...]:
        return (self.item,)


class FieldName(str):
    """A name that a path shows as `.name`, and not as `['name']`."""

    __slots__ = ()


@immutable
class Field:
    """One part of a tuple or a record."""

    name: str
    node: Node | None
    required: bool = True

    @cached_property
    def step(self) -> FieldName:
        return FieldName(self.name)


@immutable
class Positional(_Container):
    """A tuple of a fixed length. A `NamedTuple` has names for its fields, and is a record."""

    cls: Any
    fields: tuple[Field, ...]
    shared: frozenset[str] = frozenset()
    """As in `Record`."""

    @property
    def children(self) -> tuple[Node | None, ...]:
        return tuple([part.node for part in self.fields])


@immutable
class Record(_Container):
    """A dataclass or the like, or with `keyed` a `TypedDict`. It lists the fields that declare something.

    Each value of a record is checked in a scope of its own.
    """

    cls: Any
    fields: tuple[Field, ...]
    keyed: bool = False
    shared: frozenset[str] = frozenset()
    """The names of sizes that belong to the scope around the record instead."""
    unpacked: bool = False
    """Whether it describes `**kwargs` as a whole. The plan then has a port for each field instead."""

    @property
    def children(self) -> tuple[Node | None, ...]:
        return tuple([part.node for part in self.fields])


@immutable
class Choice(_Node):
    """A union. A call passes if any choice of arms fits all of it."""

    arms: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node | None, ...]:
        return self.arms

    @cached_property
    def unless_none(self) -> Node | None:
        """The `X` of an `X | None`."""
        first, *others = self.arms
        is_none = type(first) is Instance and first.classes == (type(None),)
        return others[0] if is_none and len(others) == 1 else None

    @cached_property
    def overlaps(self) -> bool:
        """Whether one value may fit two arms that bind or tag it differently."""
        return any(_overlap(*pair, tags=True) for pair in combinations(self.arms, 2))

    @cached_property
    def sizes_overlap(self) -> bool:
        """Whether one value may fit two arms that bind it differently."""
        return self.overlaps and any(_overlap(*pair, tags=False) for pair in combinations(self.arms, 2))


@immutable
class Instance(_Node):
    """A plain annotation, such as `None` or `int`."""

    classes: tuple[type, ...]
    values: tuple[Any, ...] | None = None
    """Of a `Literal`: the value must equal one of these."""
    bases: tuple[type, ...] | None = None
    """Of a `type[...]`: the value must be a subclass of one of these."""


@dataclass(eq=False, repr=False)
class Recursion(_Node):
    """The place where a record or alias contains itself. `target` is set as soon as that is complete."""

    target: Node | None = None

    @property
    def children(self) -> tuple[Node | None, ...]:
        return (self.target,)


@immutable
class Unresolved(_Node):
    """An annotation that could not be evaluated. Every value passes."""

    text: str
    reason: str


@immutable
class Undeclared(_Node):
    """An argument that NeMo-spelled `input_types` do not list, and that therefore may not be passed."""


type Node = Leaf | Repeated | Positional | Record | Choice | Instance | Recursion | Unresolved | Undeclared


@immutable
class Port:
    """One argument or output."""

    name: str
    node: Node | None
    """`None` leaves the value alone."""
    position: int = KEYWORD_ONLY
    required: bool = False
    default: Any = ABSENT


@dataclass(eq=False, repr=False)
class Plan:
    """All that is declared about one call."""

    inputs: tuple[Port, ...]
    """Every named parameter, `self` included, then any declared port that the signature does not name."""
    outputs: tuple[Port, ...] | None
    """`None` if nothing is declared about the result."""
    unpack: bool = False
    """Whether a returned tuple is split among the output ports, as for a dict of types but no annotation."""
    more_positional: Port | None = None
    """Applies to each of `*args` from its position on."""
    more_keywords: Port | None = None
    """Applies to each of `**kwargs` that no other port names."""
    yields: Node | None = None
    """What a generator yields. Each item is checked by `Walk.check_value`."""

    allowance: Allowance = field(init=False, repr=False)
    output_tags: int = field(init=False, repr=False)
    """How many different tags the outputs, and what is yielded, can get."""
    lone_container: bool = field(init=False, repr=False)
    """Whether a returned list or tuple belongs, whole, to the only output port."""

    __repr__ = _repr

    def __post_init__(self) -> None:
        self.allowance = Allowance()
        results = [port.node for port in self.outputs or ()]
        only = results[0] if len(results) == 1 else None
        self.lone_container = type(only) is Leaf and (only.depth > 0 or only.type.is_void)
        if self.yields:
            results.append(self.yields)
        self.output_tags = len({id(leaf.type) for node in results for leaf in leaves(node) if leaf.tags})

    @cached_property
    def by_name(self) -> Mapping[str, Port]:
        return {port.name: port for port in self.inputs}

    @cached_property
    def every_input(self) -> tuple[Port, ...]:
        """`inputs`, and the ports for `*args` and `**kwargs`."""
        return (*self.inputs, *filter(None, (self.more_positional, self.more_keywords)))

    @cached_property
    def required_outputs(self) -> int:
        return sum(port.required for port in self.outputs or ())

    @cached_property
    def plain_inputs(self) -> PlainPorts | None:
        by_position = all(port.position == at for at, port in enumerate(self.inputs))
        return _plain(self.inputs) if by_position else None

    @cached_property
    def plain_outputs(self) -> PlainPorts | None:
        return _plain(self.outputs or ()) if self.unpack else None


type PlainPorts = tuple[tuple[int, int | None, Any, Any], ...]
"""For the shortcut: the index, rank, type and default of each port, if none declares more than those."""


def _plain(ports: tuple[Port, ...]) -> PlainPorts | None:
    plain: list[tuple[int, int | None, Any, Any]] = []
    for index, port in enumerate(ports):
        match port.node:
            case None:
                plain.append((index, None, None, port.default))
            case Leaf(type=NeuralType(strict=False) as declared, rank=int(rank), sized=(), depth=0):
                plain.append((index, rank, declared, port.default))
            case _:
                return None
    return tuple(plain)


_NO_ARRAYS = {type(None), bool, int, float, complex, str, bytes, torch.SymInt, torch.SymFloat, torch.SymBool}


def _overlap(first: Node, second: Node, *, tags: bool) -> bool:
    """Tell whether a value that holds an array may fit both nodes, with different outcomes."""
    if any(isinstance(node, Instance) and _NO_ARRAYS.issuperset(node.classes) for node in (first, second)):
        return False
    match first, second:
        case Leaf(), Leaf():
            alike = not tags or first.type.elements_type == second.type.elements_type
            if alike and first.type.dims == second.type.dims:
                return False
            return first.rank == second.rank or None in (first.rank, second.rank)
        case (Leaf() as leaf, _Container()) | (_Container(), Leaf() as leaf):
            return not leaf.type.strict
        case _Container(), _Container():
            one, other = (Mapping if getattr(each, "keyed", False) else each.cls for each in (first, second))
            return issubclass(one, other) or issubclass(other, one)
    return bool(leaves(first) or leaves(second))


def is_record(node: Node | None) -> bool:
    """Tell whether the values of a node have a scope of their own."""
    return type(node) is Record or (type(node) is Positional and node.cls is not tuple)


def descendants(node: Node | None, *, into_records: bool = True) -> Iterator[Node]:
    """Yield `node` and each node below it. A node that contains itself comes once."""
    waiting: list[Any] = [node]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        yield node
        if type(node) is not Leaf:  # One leaf may serve several places, and counts for each.
            seen.add(node)
            if into_records or not is_record(node):
                waiting += node.children[::-1]


def leaves(node: Node | None, *, into_records: bool = True) -> list[Leaf]:
    """Return the leaves below `node`, in the order of their declaration."""
    if type(node) is Leaf:
        return [node]
    if node is None:
        return []
    return [below for below in descendants(node, into_records=into_records) if type(below) is Leaf]
