"""What a declaration read while it was evaluated, in a form that can be read again at each call.

There are two kinds of reads. A `Fact` is about a module's globals, a class, a function or a dict. CPython
reports changes to those, so the C++ core tests facts again only after a change (`csrc/watchers.h`). A `Step`
reads anything else, such as an attribute of `self`. Steps are repeated at every call, and the values that
they find are the key under which a plan is stored. `csrc/guards.cpp` repeats them in the same way.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from functools import cached_property, lru_cache
from keyword import iskeyword
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from neuraltypes.checking.plan import ABSENT
from neuraltypes.torch_internals.dynamo_frames import never_compiled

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
    """The claim that an expression gives `expected`."""

    expression: str
    """Python source, with `{0}`, `{1}` and so on for the `operands`."""
    operands: tuple[Any, ...]
    expected: Any
    subject: Any = None
    """The dict, cell or class, or a weak reference to the class, to watch. All functions are watched."""
    name: str | None = None
    """The one entry of the dict that matters, if not all do."""


def entry_fact(namespace: dict[str, Any], name: str) -> Fact:
    expression = "{0}[{1}]" if name in namespace else "{0}.get({1}, ABSENT)"
    return Fact(expression, (namespace, name), namespace.get(name, ABSENT), namespace, name)


def cell_fact(cell: CellType) -> Fact:
    return Fact("{0}.cell_contents", (cell,), cell.cell_contents, cell)


def contents_fact(entries: dict[Any, Any]) -> Fact:
    before = dict(entries)  # It keeps the values alive, so that their addresses stay theirs.
    return Fact("key_of({0}) == {1}", (entries, key_of(before), before), True, entries)


def attribute_fact(owner: FunctionType | type, name: str) -> Fact:
    return Fact(f"{{0}}.{name}", (owner,), getattr(owner, name), owner if isinstance(owner, type) else None)


def class_fact(cls: type, name: str, after: type | None = None) -> Fact:
    """Return the fact of what `cls` inherits under `name`, from the bases that follow `after` if given."""
    # The class is held weakly, because torch's parametrizations make classes that hold their module.
    reference, found = weakref.ref(cls), inherited(cls, name, after)
    if getattr(super(after, cls) if after else cls, name, ABSENT) is not found:  # Such as a class method.
        expression = "inherited({0}(), {1}, {2})"
    else:
        owner = "super({2}, {0}())" if after else "{0}()"
        is_spelt_out = found is not ABSENT and name.isidentifier() and not iskeyword(name)
        expression = f"{owner}.{name}" if is_spelt_out else f"getattr({owner}, {{1}}, ABSENT)"
    return Fact(expression, (reference, name, after), found, reference)


def subclass_fact(cls: type, classes: tuple[type, ...]) -> Fact:
    reference = weakref.ref(cls)
    return Fact("issubclass({0}(), {1})", (reference, classes), issubclass(cls, classes), reference)


def inherited(cls: type, name: str, after: type | None = None) -> Any:
    """Return what a class holds or inherits under `name`, without running any descriptor."""
    bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    return next((vars(base)[name] for base in bases if name in vars(base)), ABSENT)


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def key_of(value: Any) -> Hashable:
    """Return a key that is equal for equal literals and containers, and otherwise for the same object."""
    cls: Any = type(value)
    if cls in LITERALS:
        return cls, value.hex() if cls is float else value
    if cls in SEQUENCES or cls in DICTS:
        return cls, *map(key_of, value.items() if cls in DICTS else value)
    return id(value)


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """Return the code of the one function in `source`."""
    return next(part for part in compile(source, "<guards>", "exec").co_consts if isinstance(part, CodeType))


class Guards:
    """The reads of one path through a declaration."""

    def __init__(self, steps: Sequence[Step], facts: dict[Hashable, Fact]) -> None:
        self.steps = tuple(steps)
        self._facts = tuple(facts.values())
        self.cells = [(fact.subject, fact.expected) for fact in self._facts if type(fact.subject) is CellType]
        """CPython does not report changes to cells, so the C++ core compares these at every call."""
        self._outline = [(step.place, step.by_class) for step in steps], [*facts]

    def same_as(self, other: Guards) -> bool:
        """Tell whether `other`, which was recorded just now, makes the same reads and has the same facts."""
        return self._outline == other._outline and self.hold()

    @never_compiled
    def subjects(self) -> list[tuple[Any, str | None]]:
        """Return the dicts and classes to watch, each with the name of its `Fact`."""
        return [
            (fact.subject() if type(fact.subject) is weakref.ref else fact.subject, fact.name)
            for fact in self._facts
            if type(fact.subject) is not CellType
        ]

    @cached_property
    def hold(self) -> Callable[[], bool]:
        """Tells whether all the facts are still true.

        Without the extension it runs at every call, and one expression is four times as quick as a loop.
        """
        names: dict[str, Any] = {"ABSENT": ABSENT, "inherited": inherited, "key_of": key_of}

        def name(value: Any) -> str:
            names[made_up := f"_{len(names)}"] = value
            return made_up

        tests = "".join(
            f" and ({fact.expression.format(*map(name, fact.operands))}) is {name(fact.expected)}"
            for fact in self._facts
        )
        source = f"def hold():\n try: return True{tests}\n except Exception: return False"
        hold: Callable[[], bool] = FunctionType(_compiled(source).replace(), names)
        return hold

    @never_compiled
    def still_hold(self) -> bool:
        """`hold`, for the C++ core, which may be called between two compiled graphs."""
        return self.hold()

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
