"""What a declaration read while it was evaluated, in a form that can be read again at each call.

There are two kinds of reads. A `Fact` is about a module's globals, a class, a function or a dict. CPython
reports changes to those, so the C++ core tests facts again only after a change (`csrc/watchers.h`). A `Step`
reads anything else, such as an attribute of `self`. Steps are repeated at every call, and the values that
they find are the key under which a plan is stored. `csrc/guards.cpp` repeats them in the same way.
"""

import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch

from neuraltypes.checking.plan import ABSENT

LITERALS = frozenset({type(None), bool, int, float, str})
SEQUENCES = frozenset({tuple, list, torch.Size})
DICTS = frozenset({dict, OrderedDict})


class Source(IntEnum):
    OBJECT = 0
    CELL = 1
    ATTRIBUTE = 2


class Step(NamedTuple):
    """One read. The values of a call are numbered: 0 is the instance, and each step adds the next."""

    source: Source
    operand: Any
    """The object itself, the cell, or the name of the attribute."""
    owner: int = 0
    """The number of the value that has the attribute."""
    by_class: bool = False
    """Whether only the class of the result matters, and which earlier value it is the same object as."""

    @property
    def place(self) -> Hashable:
        return self.source, self.operand if self.source is Source.ATTRIBUTE else id(self.operand), self.owner


class Fact(NamedTuple):
    """The claim that `read()` gives `expected`."""

    read: Callable[[], Any]
    expected: Any
    subject: Any = None
    """The dict, or the class or a weak reference to it, that must be watched. All functions are watched."""
    name: str | None = None
    """The one entry of the dict that matters, if not all do."""


def entry_fact(namespace: dict[str, Any], name: str) -> Fact:
    return Fact(partial(namespace.get, name, ABSENT), namespace.get(name, ABSENT), namespace, name)


def contents_fact(entries: dict[Any, Any]) -> Fact:
    before = dict(entries)  # It also keeps the values alive, so that their addresses stay theirs.
    key = key_of(before)
    return Fact(lambda: key_of(entries) == key and before, before, entries)


def attribute_fact(owner: FunctionType | type, name: str) -> Fact:
    return Fact(
        partial(getattr, owner, name), getattr(owner, name), owner if isinstance(owner, type) else None
    )


def class_fact(cls: type, name: str, after: type | None = None) -> Fact:
    """Return the fact of what `cls` inherits under `name`, from the bases that follow `after` if given."""
    # The class is held weakly, because torch's parametrizations make classes that hold their module.
    reference, start = weakref.ref(cls), cls.__mro__.index(after) + 1 if after else 0

    def inherited() -> Any:
        for base in getattr(reference(), "__mro__", ())[start:]:
            if name in base.__dict__:
                return base.__dict__[name]
        return ABSENT

    found = inherited()
    is_plain = after is None and getattr(cls, name, ABSENT) is found  # Then `getattr` is a quicker test.
    return Fact(
        partial(getattr, weakref.proxy(cls), name, ABSENT) if is_plain else inherited, found, reference
    )


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def key_of(value: Any) -> Hashable:
    """Return a key that is equal for equal literals and containers, and otherwise for the same object."""
    cls = type(value)
    if cls in LITERALS:
        return cls, value.hex() if cls is float else value
    if cls in SEQUENCES or cls in DICTS:
        return cls, *map(key_of, value.items() if cls in DICTS else value)
    return id(value)


class Guards:
    """The reads of one path through a declaration."""

    def __init__(self, steps: Sequence[Step], facts: dict[Hashable, Fact]) -> None:
        self.steps = tuple(steps)
        self._facts = tuple(facts.values())
        self._outline = [(step.place, step.by_class) for step in steps], [*facts]
        self._reads = [fact.read for fact in facts.values()]
        self._expected = [fact.expected for fact in facts.values()]

    def same_as(self, other: Guards) -> bool:
        """Tell whether `other`, which was recorded just now, makes the same reads and has the same facts."""
        return self._outline == other._outline and self.hold()

    def subjects(self) -> list[tuple[Any, str | None]]:
        """Return the dicts and classes to watch, each with the name of its `Fact`."""
        return [
            (fact.subject() if type(fact.subject) is weakref.ref else fact.subject, fact.name)
            for fact in self._facts
        ]

    def hold(self) -> bool:
        """Tell whether all the facts are still true."""
        try:
            return all(map(operator.is_, map(operator.call, self._reads), self._expected))
        except ReferenceError:
            return False

    def key_for(self, instance: Any) -> Hashable:
        """Repeat the steps, and return the key of what they find, or `None` if one fails."""
        if not self.steps:
            return ()
        values = [instance]
        try:
            for source, operand, owner, _ in self.steps:
                if source is Source.ATTRIBUTE:
                    values.append(getattr(values[owner], operand, ABSENT))
                else:
                    values.append(cell_contents(operand) if source is Source.CELL else operand)
            return self.key_of_values(values)
        except Exception:  # noqa: BLE001 - The declaration may not make this read at all on its present path.
            return None

    def key_of_values(self, values: Sequence[Any]) -> Hashable:
        addresses = [*map(id, values)]
        return tuple(
            (weakref.ref(type(value)), addresses.index(id(value))) if step.by_class else key_of(value)
            for step, value in zip(self.steps, values[1:], strict=True)
        )
