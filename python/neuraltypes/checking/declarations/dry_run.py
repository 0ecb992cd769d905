"""Learns what a property reads, by running its code on proxies.

The code runs with globals, cells and arguments of our making, so all that it can reach is a literal, a copy
of a container, or a `_Proxy`. A proxy records each attribute that is read, and runs each Python function in
the same way. Whatever else is tried on it, such as a write or a call of `time.time`, ends the run before it
has any effect.
"""

import opcode
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn, cast

import torch

from neuraltypes.checking.declarations import guards
from neuraltypes.checking.declarations.guards import DICTS, LITERALS, SEQUENCES, Fact, Source, Step
from neuraltypes.checking.plan import ABSENT
from neuraltypes.types.interning import Interned, is_ours, own_init

# Past these limits, repeating the reads would cost more than running the property.
_MAX_READS = 256
_MAX_ITEMS = 256

_HARMLESS = {
    id(harmless)
    for harmless in (
        *(bool, int, float, str, tuple, list, dict, OrderedDict, set, frozenset, range, slice),
        *(len, zip, enumerate, reversed, sorted, map, filter, iter, next),
        *(min, max, sum, any, all, abs, round, getattr, hasattr),
    )
}
"""These reach an object only through its proxy, so the code gets them as they are."""

_OPERATIONS: dict[str, tuple[Any, ...]] = {
    "__eq__": (operator.eq,),
    "__ne__": (operator.ne, "__eq__"),
    "__hash__": (hash,),
    "__bool__": (bool, "__len__"),
    "__str__": (str, "__repr__"),
    "__format__": (format, "__str__", "__repr__"),
}
"""What a proxy may pass on to its object, each with the methods that Python falls back on."""
_REFUSED = (
    *("__repr__", "__delattr__", "__len__", "__iter__", "__next__", "__contains__", "__getitem__"),
    *("__setitem__", "__index__", "__float__", "__lt__", "__le__", "__gt__", "__ge__", "__add__", "__mul__"),
)


class Opaque(BaseException):
    """The code does something that guards cannot stand for."""


class DryRun:
    """The reads that have been recorded for one instance."""

    def __init__(self, instance: Any) -> None:
        self.steps: list[Step] = []
        self.values: list[Any] = [instance]
        """The instance, then what each step found."""
        self.facts: dict[Hashable, Fact] = {}
        self._shadows: dict[int, tuple[Any, Any]] = {}
        self._read: dict[Hashable, Any] = {}
        self._containers: dict[Hashable, Hashable] = {}
        self._drafts: dict[int, Any] = {}
        self._unchanged: list[Callable[[], bool]] = []

    def evaluate(self, source: Any) -> Any:
        """Return a copy of the instance's attribute of this name, or of this dict. Raises `Opaque`."""
        self._containers.clear()
        try:
            shadow = self.attribute(self.values[0], source) if type(source) is str else self._found(source)
            result = self._plain(shadow)
        except Exception as error:
            raise Opaque from error
        if not all(test() for test in self._unchanged):
            raise Opaque
        return result

    def close(self) -> None:
        """Break the cycles with the proxies, which would keep the instance alive until the collector runs."""
        vars(self).clear()

    def refuse(self) -> NoReturn:
        raise Opaque

    # Between real values and their shadows, which are what the code sees

    def _shadow(self, value: Any) -> Any:
        cls = type(value)
        if cls in LITERALS or value is ABSENT or id(value) in _HARMLESS:
            return value
        if id(value) not in self._shadows:  # One shadow for each object, so that `is` works.
            if _is_plain(value) and (cls in SEQUENCES or cls in DICTS):
                shadow = _copy(value, self._shadow)
                self._keep_unchanged(lambda: shadow)
            else:
                shadow = (_MappingProxy if issubclass(cls, Mapping) else _SequenceProxy)(self, value)
            self._shadows[id(value)] = value, shadow
        return self._shadows[id(value)][1]

    def _plain(self, shadow: Any) -> Any:
        """Return the real value for a shadow, which must not hold anything that can change."""
        value = _copy(shadow, _real)
        return value if _is_plain(value) else self.refuse()

    def _keep_unchanged(self, read: Callable[[], Any]) -> None:
        """A write that went to a copy would be a side effect, which guards cannot repeat."""
        before = guards.key_of(read())
        self._unchanged.append(lambda: guards.key_of(read()) == before)

    def _require_distinct(self, shadow: Any, place: Hashable) -> None:
        """Guards know a list or dict by its contents, so they cannot tell if two equal ones are the same."""
        if (
            type(shadow) in (list, *DICTS)
            and self._containers.setdefault(guards.key_of(shadow), place) != place
        ):
            self.refuse()

    # Recording

    def _fact(self, fact: Fact, *about: Any) -> Any:
        self.facts.setdefault(about, fact)
        return fact.expected if len(self.facts) <= _MAX_READS else self.refuse()

    def _entry(self, namespace: dict[str, Any], name: str) -> Any:
        return self._fact(guards.entry_fact(namespace, name), id(namespace), name)

    def _part(self, owner: FunctionType | type, name: str) -> Any:
        return self._fact(guards.attribute_fact(owner, name), id(owner), name)

    def _inherited(self, cls: type, name: str, after: type | None = None) -> Any:
        return self._fact(guards.class_fact(cls, name, after), id(cls), name, id(after))

    def _found(self, value: Any) -> Any:
        """Return the shadow of a value that a fact vouches for. What is inside it may still change."""
        if type(value) is dict and _is_plain(value) and all(map(_is_frozen, value.values())):
            self._fact(guards.contents_fact(value), id(value))
            self._require_distinct(self._shadow(value), id(value))
        elif not _is_frozen(value):
            return self._step(Source.OBJECT, value, 0, lambda: value)
        return self._shadow(value)

    def _step(self, source: Source, operand: Any, owner: int, read: Callable[[], Any]) -> Any:
        place = Step(source, operand, owner).place
        if place not in self._read:
            try:
                value = read()
            except Exception:  # noqa: BLE001
                self.refuse()
            is_plain = _is_plain(value)
            self.steps.append(Step(source, operand, owner, by_class=not is_plain))
            self.values.append(_copy(value) if is_plain else value)
            self._read[place] = self._shadow(value)
        self._require_distinct(self._read[place], place)
        return self._read[place] if len(self.steps) <= _MAX_READS else self.refuse()

    # What the code does with a proxy

    def attribute(self, owner: Any, name: str) -> Any:
        found = self._attribute(owner, name)
        if found is ABSENT:
            raise AttributeError(name)
        return found

    def _attribute(self, owner: Any, name: str) -> Any:
        cls = type(owner)
        if name == "__class__":  # `match` asks for it, and would take a proxy for a mismatch.
            self.refuse()
        if id(owner) in self._drafts:
            return vars(owner)[name] if name in vars(owner) else self.refuse()
        if cls is super:
            return self._bind(
                self._inherited(owner.__self_class__, name, owner.__thisclass__), owner.__self__
            )
        if cls is ModuleType and name in vars(owner):
            return self._found(self._entry(vars(owner), name))
        is_property = type(guards.inherited(cls, name)) is property
        if is_property and self._inherited(cls, "__getattribute__") is object.__getattribute__:
            return self._bind(self._inherited(cls, name), owner)
        if not any(value is owner for value in self.values):
            self._step(Source.OBJECT, owner, 0, lambda: owner)
        number = next(number for number, value in enumerate(self.values) if value is owner)
        return self._step(Source.ATTRIBUTE, sys.intern(name), number, partial(getattr, owner, name, ABSENT))

    def _bind(self, member: Any, owner: Any) -> Any:
        """Return what a member of a class gives for an instance."""
        if isinstance(owner, type):
            self.refuse()
        if type(member) is FunctionType:
            return partial(self.call, member, self._shadow(owner))
        if type(member) is not property:
            return self.refuse() if hasattr(type(member), "__get__") else self._found(member)
        try:
            return self.call(member.fget, self._shadow(owner))
        except AttributeError:  # Python would go on to `__getattr__`.
            self.refuse()

    def assign(self, owner: Any, name: str, shadow: Any) -> None:
        if id(owner) not in self._drafts or hasattr(type(getattr(type(owner), name, None)), "__set__"):
            self.refuse()
        vars(owner)[name] = shadow

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is FunctionType:
            return self._call_function(own_init(function), args, kwargs)
        if type(function) is MethodType:
            unbound, receiver = (self.attribute(function, part) for part in ("__func__", "__self__"))
            return unbound(receiver, *args, **kwargs)
        if type(function) is type and issubclass(function, Interned):
            return self._construct(function, args, kwargs)
        if function is super:
            frame = sys._getframe(2)
            args = args or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
            return self._shadow(super(*map(_real, args)))
        if function is type and len(args) == 1:
            return self._shadow(type(_real(args[0])))
        if function is isinstance:
            classes = self._plain(args[1] if type(args[1]) is tuple else args[1:])
            return self._is_instance(_real(args[0]), classes)
        return self.refuse()

    def _is_instance(self, value: Any, classes: tuple[type, ...]) -> Any:
        cls = type(value)
        poses = self._inherited(cls, "__class__") is not vars(object)["__class__"]
        if poses or any(type(other).__instancecheck__ is not type.__instancecheck__ for other in classes):
            self.refuse()
        return self._fact(guards.subclass_fact(cls, classes), id(cls), *map(id, classes))

    def _call_function(self, function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if args and id(_real(args[0])) in self._drafts and is_ours(function):
            return self._call_ours(partial(function, _real(args[0])), args[1:], kwargs)

        code, scope = self._part(function, "__code__"), _Globals(partial(self._global, function))
        if _handles_exceptions(code):  # A proxy can raise one where the real object would not.
            self.refuse()
        cells = tuple(map(self._cell, code.co_freevars, function.__closure__ or ()))
        self._keep_unchanged(lambda: [*scope, *map(guards.cell_contents, cells)])
        copy = FunctionType(code, scope, closure=cells)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                setattr(copy, name, self._found(self._part(function, name)))
        return copy(*args, **kwargs)

    def _global(self, function: FunctionType, name: str) -> Any:
        for namespace in (function.__globals__, cast(Any, function).__builtins__):
            value = self._entry(namespace, name) if type(namespace) is dict else self.refuse()
            if value is not ABSENT:
                return self._found(value)
        return self.refuse()

    def _cell(self, name: str, cell: CellType) -> CellType:
        value = guards.cell_contents(cell)
        if name == "__class__":  # Only the class statement sets it.
            shadow = self._shadow(value)
        elif _is_constant(value):
            shadow = self._shadow(self._fact(guards.cell_fact(cell), id(cell)))
        else:
            shadow = self._step(Source.CELL, cell, 0, lambda: value)
        return CellType() if shadow is ABSENT else CellType(shadow)

    def _construct(self, cls: type[Interned], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Build a type, after making sure that nothing but its arguments and recorded reads decide it."""
        if not all(is_ours(self._part(cls, name)) for name in ("__new__", "__setattr__")):
            self.refuse()
        init = own_init(self._part(cls, "__init__"))
        if not is_ours(init):
            draft = object.__new__(cls)
            self._drafts[id(draft)] = draft
            self.call(init, self._shadow(draft), *args, **kwargs)
        return self._shadow(self._call_ours(cls, args, kwargs))

    def _call_ours(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._plain(args), self._plain(kwargs)
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, type) and issubclass(argument, Interned):  # `spec` will call it.
                self.call(argument)
        return function(*args, **kwargs)

    def operate(self, name: str, owner: Any, *others: Any) -> Any:
        """Compare, hash, print or test an object, if its class does that in a way that cannot change."""
        operation, *fallbacks = _OPERATIONS[name]
        methods = {used: self._inherited(type(owner), used) for used in (name, *fallbacks)}
        if _is_constant(owner):
            written = [method for method in methods.values() if type(method) is FunctionType]
            if all(is_ours(method) or method.__module__ == "enum" for method in written):
                return operation(owner, *self._plain(others))
        elif all(method is getattr(object, used, ABSENT) for used, method in methods.items()):
            if name == "__bool__":
                return True
            if name in ("__eq__", "__ne__"):
                return NotImplemented  # Python then compares the proxies by identity.
        return self.refuse()


class _Globals(dict[str, Any]):
    """Globals that hold nothing, so that every read of one comes here. Without builtins, `import` fails."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})
        self._read = read

    def __missing__(self, name: str) -> Any:
        return self._read(name)


class _Proxy:
    """Stands for any object that is neither a literal nor a copied container."""

    def __init__(self, run: DryRun, value: Any) -> None:
        object.__setattr__(self, "held", (run, value))

    def __getattribute__(self, name: str) -> Any:
        run, value = _held(self)
        return run.attribute(value, name)

    def __setattr__(self, name: str, shadow: Any) -> None:
        run, value = _held(self)
        run.assign(value, name, shadow)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run, value = _held(self)
        return run.call(value, *args, **kwargs)


def _held(proxy: _Proxy) -> tuple[DryRun, Any]:
    return object.__getattribute__(proxy, "held")  # type: ignore[no-any-return]


def _special_method(name: str) -> Callable[..., Any]:
    def method(proxy: _Proxy, *others: Any) -> Any:
        run, value = _held(proxy)
        return run.operate(name, value, *others) if name in _OPERATIONS else run.refuse()

    return method


for _name in (*_OPERATIONS, *_REFUSED):
    setattr(_Proxy, _name, _special_method(_name))


# `match` skips a pattern for a sequence or a mapping without asking the value. These make it ask.
@Sequence.register
class _SequenceProxy(_Proxy): ...


@Mapping.register
class _MappingProxy(_Proxy): ...


def _handles_exceptions(code: CodeType) -> bool:
    inner = (part for part in code.co_consts if isinstance(part, CodeType))
    return opcode.opmap["PUSH_EXC_INFO"] in code.co_code[::2] or any(map(_handles_exceptions, inner))


def _real(shadow: Any) -> Any:
    return _held(shadow)[1] if issubclass(type(shadow), _Proxy) else shadow


def _copy(value: Any, convert: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    cls = type(value)
    if cls in DICTS:
        return cls({_copy(key, convert): _copy(item, convert) for key, item in value.items()})
    return cls([_copy(item, convert) for item in value]) if cls in SEQUENCES else convert(value)


def _is_plain(value: Any) -> bool:
    """Tell whether a value is a literal, a constant, or a small container of those."""
    pending = [value]
    for item in pending:
        cls = type(item)
        if cls in SEQUENCES or cls is dict or (cls is OrderedDict and len(pending) == 1):
            if len(pending) + len(item) > _MAX_ITEMS:
                return False
            pending += [*item, *item.values()] if cls in DICTS else item
        elif not _is_frozen(item):
            return False
    return True


def _is_frozen(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_frozen, value))
    return type(value) in LITERALS or value is ABSENT or _is_constant(value)


def _is_constant(value: Any) -> bool:
    """Tell whether guards know the value by its identity. They know any other object by its class."""
    if type(value) is BuiltinFunctionType:
        return type(value.__self__) is ModuleType  # Or else it is a bound method.
    return issubclass(type(value), (type, FunctionType, ModuleType, Interned, Enum, torch.dtype))
